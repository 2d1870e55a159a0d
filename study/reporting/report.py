"""`study report`: the CSV files, figures, tables and HTML page of the runs that have finished."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from matplotlib.figure import Figure

from analysis.cautions import list_cautions
from analysis.comparison.tables import build_comparison_tables
from analysis.figures.all_charts import build_all_charts
from analysis.figures.chart import Chart, RenderedChart
from analysis.figures.fonts import describe_missing_glyphs
from analysis.findings import describe_proposers, describe_selection, list_findings
from analysis.formats import format_csv, format_markdown
from analysis.html_report import HtmlReport, RunFailure, render_notebook_html
from analysis.latex.floats import describe_unsupported_characters, format_latex_figure, format_latex_table
from analysis.paper_tables import build_paper_tables
from analysis.results import StudyResults
from analysis.selection import build_ranking_frame
from analysis.tables import (
    Table,
    build_best_settings_table,
    build_class_count_table,
    build_gain_table,
    build_result_table,
    define_class_split,
)
from study.config.report_options import override_width
from study.reporting.curve_table import format_curve_csv
from study.reporting.executed_study import format_executed_study
from study.reporting.forked_tasks import start_tasks
from study.reporting.garbage_collection import pause_garbage_collection
from study.reporting.output_files import find_table_path, sync_output_files, wrap_permission_errors
from study.reporting.report_summary import MAX_PRINTED_ROWS, ReportSummary
from study.reporting.snapshot import StudySnapshot
from study.storage.code_changes import describe_code_changes
from trainables.storage.atomic_write import write_atomically

if TYPE_CHECKING:
    import optuna

MAX_NEGATIVE_GRIDS = 12  # in addition to those of the exported configurations
# The tables that follow the paper tables and the comparison on the page. A function returns None if it has no data.
TABLE_BUILDERS = (build_best_settings_table, build_gain_table, build_class_count_table, build_result_table)


@dataclass(frozen=True, eq=False)
class Report:
    """The content of a study's report, as `study.run` and `study.report` return it."""

    runs: pd.DataFrame  # runs.csv
    summary: pd.DataFrame  # summary.csv
    curves: pd.DataFrame  # curves.csv
    findings: list[str]
    cautions: list[str]
    tables: dict[str, Table]  # by file stem; a table's `text` is a data frame of strings
    page: Path  # the HTML file
    has_missing_fonts: bool  # if so, `cautions` names them
    _charts: list[Chart]
    _results: StudyResults

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """The figures by file stem. One whose files another process rendered is drawn now."""
        return {chart.name: chart.figure for chart in self._charts}

    @cached_property
    def searches(self) -> "dict[str, optuna.Study]":
        """The searches by name. They are in memory, so changing one changes no file."""
        from study.reporting.searches import build_optuna_studies  # it imports Optuna

        return build_optuna_studies(self._results)

    @property
    def table(self) -> Table:
        """The table of every cell's scores, which the command prints."""
        return self.tables["results"]

    @property
    def directory(self) -> Path:
        """The study's output directory."""
        return self.page.parent.parent

    def build_summary(self) -> ReportSummary:
        text = self.table.display_text
        rows, caption = text.to_numpy()[:MAX_PRINTED_ROWS].tolist(), self.table.caption
        return ReportSummary(list(text.columns), rows, len(text), caption, self.findings, self.cautions, str(self.page))

    def __getstate__(self) -> dict[str, Any]:
        """`_charts` and `_results` have functions that cannot be pickled, so their products replace them."""
        return vars(self) | {"figures": self.figures, "searches": self.searches, "_charts": [], "_results": None}

    def __repr__(self) -> str:
        return f"<Report of {len(self.runs):,} runs: {self.page}>"

    def _repr_html_(self) -> str:
        figure_names = ", ".join([chart.name for chart in self._charts] or self.figures)
        attributes = {"tables": ", ".join(self.tables), "figures": figure_names or "none", "page": self.page}
        table = self.tables.get("table_score", self.table)
        return render_notebook_html(table, [*self.findings, *self.cautions], attributes)


@pause_garbage_collection()
def write_report(snapshot: StudySnapshot, metric: str | None = None, width: str | float | None = None) -> Report:
    """Write the three CSV files and `report/`. `metric` and `width` replace the study's in `report/` only."""
    directory, study_results = snapshot.store.directory, snapshot.results
    results = override_width(snapshot.get_results(metric), width, "--width")
    # The CSV files are written first, so that an error in a figure cannot prevent them.
    frames = {"runs.csv": study_results.runs, "summary.csv": study_results.summary}
    with start_tasks([partial(format_csv, frame) for frame in frames.values()]) as get_csv_texts:
        try:
            with wrap_permission_errors(directory):
                curves_path = find_table_path(directory / "curves.csv", b"run,step,")  # 0.1.0 did not reserve the name
                write_atomically(curves_path, format_curve_csv(study_results.curves))
            charts = build_all_charts(results)
        finally:
            with wrap_permission_errors(directory):
                for name, text in zip(frames, get_csv_texts(), strict=True):
                    write_atomically(directory / name, text)
    with start_tasks([partial(_render_chart_fields, chart) for chart in charts]) as get_chart_fields:
        tables, findings, cautions = _build_tables(results), list_findings(results), list_cautions(results)
        negative_grids, latex_files = _load_negative_grids(snapshot), _format_latex_files(results, tables, charts)
        files = _format_data_files(tables, charts, negative_grids) | latex_files
        code_changes, study_text = describe_code_changes(directory), format_executed_study(directory, snapshot.manifest)
        rendered_charts = {
            chart.name: RenderedChart(**fields) for chart, fields in zip(charts, get_chart_fields(), strict=True)
        }
    for name, rendered_chart in rendered_charts.items():
        files |= {f"{name}.{extension}": content for extension, content in rendered_chart.files.items()}
    font_cautions = describe_missing_glyphs(rendered_charts.values())
    cautions = [*code_changes, *cautions, *font_cautions, *describe_unsupported_characters(latex_files)]
    page = HtmlReport(
        name=snapshot.metadata.name,
        findings=findings,
        cautions=cautions,
        charts=charts,
        chart_images={name: rendered_chart.files["png"] for name, rendered_chart in rendered_charts.items()},
        negative_grids=negative_grids,
        tables=tables,
        failures=_list_failures(snapshot),
        reproduction_sections={
            "Model selection": [describe_selection(study_results), *describe_proposers(study_results)],
            "Data": snapshot.metadata.data_descriptions,
            "Hardware and versions": _describe_environments(snapshot),
        },
        study_text=study_text,
    )
    page_path = sync_output_files(directory / "report", files | {"index.html": page.render_html()})["index.html"]
    return _build_report(
        study_results, tables, charts, findings, cautions, page_path, has_missing_fonts=bool(font_cautions)
    )


@pause_garbage_collection()
def load_report(snapshot: StudySnapshot, summary: ReportSummary) -> Report:
    """Return what `write_report` did when it gave `summary`, but write no file and draw no figure."""
    results = snapshot.get_results(None)
    tables, charts = _build_tables(results), build_all_charts(results)
    return _build_report(snapshot.results, tables, charts, summary.findings, summary.cautions, Path(summary.page))


def _build_report(
    results: StudyResults,
    tables: list[Table],
    charts: list[Chart],
    findings: list[str],
    cautions: list[str],
    page: Path,
    *,
    has_missing_fonts: bool = False,
) -> Report:
    return Report(
        runs=results.runs,
        summary=results.summary.copy(),  # the charts read the original when they are drawn
        curves=results.curves,
        findings=findings,
        cautions=cautions,
        tables={table.name: table for table in tables},
        page=page,
        has_missing_fonts=has_missing_fonts,
        _charts=charts,
        _results=results,
    )


def _render_chart_fields(chart: Chart) -> dict[str, Any]:
    return vars(chart.render_files())


def _build_tables(results: StudyResults) -> list[Table]:
    tables = [*build_paper_tables(results), *build_comparison_tables(results)]
    tables += filter(None, (build_table(results) for build_table in TABLE_BUILDERS))
    return [define_class_split(table, results.options.names) for table in tables]


def _format_data_files(
    tables: list[Table], charts: list[Chart], negative_grids: dict[str, bytes]
) -> dict[str, str | bytes]:
    """Return the CSV, Markdown and JPEG files by name."""
    files: dict[str, str | bytes] = {
        f"negatives_{number}.jpg": image for number, image in enumerate(negative_grids.values(), 1)
    }
    files |= {f"{chart.name}.csv": format_csv(chart.data) for chart in charts}
    for table in tables:
        files[f"{table.name}.csv"] = format_csv(table.text)
        files[f"{table.name}.md"] = format_markdown(table)
    return files


def _format_latex_files(results: StudyResults, tables: list[Table], charts: list[Chart]) -> dict[str, str]:
    """Return the files by name. A figure's float has another extension, so that `*.tex` needs only booktabs."""
    width, study_name = results.options.width, results.metadata.name
    return {f"{table.name}.tex": format_latex_table(table, width, study_name) for table in tables} | {
        f"{chart.name}.ltx": format_latex_figure(chart.name, chart.caption, width, study_name) for chart in charts
    }


def _load_negative_grids(snapshot: StudySnapshot) -> dict[str, bytes]:
    """Return one seed's image grid of negatives, by cell name, for the first cells and for each exported cell."""
    runs, ranking = snapshot.results.runs, build_ranking_frame(snapshot.results)
    runs = runs[runs["phase"].isin(["grid", "confirm"]) & (runs["mined"] > 0)].drop_duplicates("cell")
    is_exported = runs["cell"].isin(ranking.loc[ranking["is_selected"], "cell"])
    runs = runs[is_exported | runs["cell"].isin(runs["cell"][:MAX_NEGATIVE_GRIDS])]
    paths = {
        snapshot.results.options.names.format_full_name(cell): snapshot.store.get_run_directory(run_hash).negatives_path
        for cell, run_hash in zip(runs["cell"], runs["run"], strict=True)
    }
    return {name: path.read_bytes() for name, path in paths.items() if path.is_file() and not path.is_symlink()}


def _list_failures(snapshot: StudySnapshot) -> list[RunFailure]:
    runs, failures = snapshot.results.runs, []
    for row in runs[runs["status"].isin(["failed", "diverged"])].drop_duplicates("run").to_dict("records"):
        result = snapshot.run_results[row["run"]]
        phase = f"trial {row['trial']}" if row["phase"] == "search" else row["phase"]
        description = f"{snapshot.results.options.names.format_full_name(row['cell'])} ({phase}, seed {row['seed']})"
        failures.append(RunFailure(row["run"], description, result.reason or "", result.error))
    return failures


def _describe_environments(snapshot: StudySnapshot) -> list[str]:
    """Return a line per distinct training environment, the total training time, and the driver's package versions."""
    results = snapshot.run_results.values()
    run_counts = Counter(tuple(result.environment.items()) for result in results if result.environment)
    lines = [
        f"{run_count:,} runs: " + ", ".join(f"{name} {value}" for name, value in environment)
        for environment, run_count in run_counts.items()
    ]
    lines.append(f"Total training time: {sum(result.train_seconds for result in results) / 3600:.3g} hours.")
    lines.append(", ".join(f"{name} {version}" for name, version in snapshot.manifest.packages.items()))
    return lines
