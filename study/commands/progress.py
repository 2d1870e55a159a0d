"""Progress reports during `study run`: a bar on a terminal, lines in a log, and the files for `study status`."""

import math
import os
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from study.commands.child_process import HIDE_PROGRESS_VARIABLE
from study.commands.console import describe_progress
from study.execution.cluster.status import ClusterStatus
from study.scheduling.driver import Driver
from study.storage.status import StudyStatus
from study.storage.store_writer import StoreWriter

LOG_INTERVAL_SECONDS = 15
MAX_TIME_FRACTION = 0.02  # of the driver's time; an update can be skipped, because the store has all of its inputs


class ProgressReporter:
    """Updates the manifest, the status file and the console. As a context manager, it shows the progress bar."""

    def __init__(self, driver: Driver, writer: StoreWriter, console: Console) -> None:
        self._driver, self._writer, self._console = driver, writer, console
        description_column = TextColumn("{task.description}", markup=False)
        self._bar = Progress(BarColumn(12), description_column, console=console, transient=True)
        self._logs_progress = not (console.is_terminal or os.environ.get(HIDE_PROGRESS_VARIABLE))
        self._task_id = self._bar.add_task("")
        self._start_time, self._next_update_time, self._last_log_time = time.monotonic(), 0.0, -math.inf
        self._cluster_status = ClusterStatus()
        self._initial_finished_count = len(driver.scheduler.list_finished_results())

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        self.update_progress()
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._console.is_terminal:
            self._bar.stop()
        self._cluster_status = ClusterStatus()
        with suppress(OSError) if error else nullcontext():  # a second error must not hide the first
            self._console.print(f"{self.save_progress().format_run_counts()} done.")

    def update_progress(self, cluster_status: ClusterStatus | None = None) -> None:
        """Save and show the progress, unless that would exceed MAX_TIME_FRACTION."""
        self._cluster_status = cluster_status or self._cluster_status
        if (now := time.monotonic()) < self._next_update_time:
            return
        status = self.save_progress()
        description = describe_progress(status)
        self._bar.update(
            self._task_id, description=description, completed=status.finished_run_count, total=status.total_run_count
        )
        is_log_due = now - self._last_log_time >= LOG_INTERVAL_SECONDS
        if self._logs_progress and is_log_due and status.remaining_run_count:
            self._console.print(description)
            self._last_log_time = now
        self._next_update_time = now + (time.monotonic() - now) / MAX_TIME_FRACTION

    def save_progress(self) -> StudyStatus:
        self._writer.save_manifest(self._driver.build_manifest())
        self._writer.save_status(status := self._build_status())
        return status

    def save_preparing(self) -> None:
        """Mark the study as populating the cache. The manifest is not saved yet, because that step may fail."""
        self._writer.save_status(replace(self._build_status(), is_preparing=True))

    def _build_status(self) -> StudyStatus:
        status = self._driver.scheduler.get_status()
        new_run_count = status.finished_run_count - self._initial_finished_count
        return replace(
            status,
            runs_per_hour=3600 * new_run_count / (time.monotonic() - self._start_time) if new_run_count > 0 else None,
            seconds_left=self._driver.estimate_seconds_left(),
            pending_resources=self._cluster_status.pending_resources,
            node_errors=self._cluster_status.node_errors,
        )
