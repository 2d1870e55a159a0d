"""The console output of `study run`, `study report` and `study status`."""

import shutil
import sys
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from study.reporting.report_summary import MAX_PRINTED_ROWS, ReportSummary
from study.storage.code_changes import describe_code_changes
from study.storage.status import StudyStatus
from study.storage.store import StoreReader

MAX_PRINTED_FAILURES = 5


def create_console() -> Console:
    """Return a console that does not parse markup, which user text may resemble, and does not wrap lines in a log."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 10_000
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, width=width, force_jupyter=False)


def print_report(console: Console, report: ReportSummary) -> None:
    table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in report.header:
        table.add_column(Text(name), overflow="fold")
    for row in report.rows:
        table.add_row(*map(Text, row))
    console.print(table)
    lines = [report.caption]
    if report.row_count > len(report.rows):
        lines.append(f"report/results.csv has all {report.row_count:,} rows.")
    lines += [*report.findings[:MAX_PRINTED_ROWS], *report.cautions[:MAX_PRINTED_ROWS], f"Report: {report.page}"]
    console.print("\n".join(lines))


def print_status(console: Console, directory: Path) -> None:
    store = StoreReader(directory)
    status, is_running = store.read_status(), store.is_running()
    if is_running and status.is_preparing:
        console.print(f"{status.name}: preparing its images, features and weights")
        return
    state = "running" if is_running else "not running" if status.remaining_run_count else "finished"
    console.print(f"{status.name}: {state}, {status.format_run_counts()} done")
    for line in describe_code_changes(directory):
        console.print(line)
    for phase, counts in status.phases.items():
        listed_counts = ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))
        console.print(f"  {phase:<12}{listed_counts or 'the same runs as another phase'}")
    if status.best:
        console.print(f"Best {status.score_name} so far: {status.best}")
    if status.leading_trial:
        console.print(f"Best {status.score_name} on one seed, among the undecided trials: {status.leading_trial}")
    if is_running:
        if status.pending_resources:
            console.print(f"Waiting for {status.pending_resources}")
        for message in status.node_errors:
            console.print(message)
        if status.runs_per_hour and status.seconds_left:
            console.print(f"{status.runs_per_hour:,.1f} runs an hour, {status.format_time_left()}")
        for line in describe_running_jobs(store, status):
            console.print(line)
    print_failures(console, store, status)


def describe_progress(status: StudyStatus) -> str:
    """Return one line with the run counts, the remaining time and the best scores."""
    description = status.format_run_counts()
    if status.pending_resources:
        description += f", waiting for {status.pending_resources}"
    if status.seconds_left:
        description += f", {status.format_time_left()}"
    if status.best:
        description += f", best {status.score_name} {status.best}"
    if status.leading_trial:
        description += f", best on one seed {status.leading_trial}"
    return description


def describe_running_jobs(store: StoreReader, status: StudyStatus, max_count: int | None = None) -> list[str]:
    """Return an indented line for each of the first `max_count` runs on a worker."""
    lines = []
    for run, description in list(status.running.items())[:max_count]:
        if progress := store.read_progress(run):
            line = f"  {description}: on {progress.location}, step {progress.step:,} of {progress.steps:,}"
            if progress.train_seconds:
                line += f", {progress.step / progress.train_seconds:,.1f} steps a second"
            lines.append(line)
        else:
            lines.append(f"  {description}: starting")
    return lines


def print_failures(console: Console, store: StoreReader, status: StudyStatus) -> None:
    for run, reason in list(status.failures.items())[:MAX_PRINTED_FAILURES]:
        console.print(f"Run {run} failed: {reason}")
        if log_path := store.find_log(run):
            console.print(f"  Its log: {log_path}")
    if len(status.failures) > MAX_PRINTED_FAILURES:
        console.print(f"{len(status.failures) - MAX_PRINTED_FAILURES} more runs failed; the report lists them.")
