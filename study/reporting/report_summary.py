"""What a command prints of a report. It is stored, so that an unchanged report can be printed without pandas."""

from dataclasses import dataclass

MAX_PRINTED_ROWS = 100


@dataclass(frozen=True)
class ReportSummary:
    """The texts of a report that `study.commands.console.print_report` takes."""

    header: list[str]
    rows: list[list[str]]  # the first MAX_PRINTED_ROWS of the results table
    row_count: int
    caption: str
    findings: list[str]
    cautions: list[str]
    page: str  # the path of the HTML file
