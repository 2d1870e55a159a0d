"""The outputs that `study run` ends with: `best/`, the CSV files and `report/`. Current ones are not written again.

The modules that write them import pandas and matplotlib, so they are imported only if they are needed.
"""

from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING

from study.reporting.output_record import InputState, OutputRecord
from study.reporting.report_summary import ReportSummary
from study.storage.store import StoreReader

if TYPE_CHECKING:
    from study.reporting.report import Report
    from study.reporting.snapshot import StudySnapshot


class OutputUpdater:
    """Updates the outputs of a study whose manifest `study run` has just written."""

    def __init__(self, store: StoreReader) -> None:
        self._store, inputs = store, InputState(store.directory)
        self._export_record = OutputRecord(inputs, "best", ["best"])
        self._report_record = OutputRecord(inputs, "report", ["report", "runs.csv", "summary.csv", "curves*.csv"])

    def update_exports(self) -> None:
        if not self._export_record.read_value():
            from study.reporting.export.best_directory import write_exports

            write_exports(self._snapshot, {})
            self._export_record.save_value(True)

    def update_report(self) -> ReportSummary:
        return self._read_summary() or self._write_report().build_summary()

    def get_report(self) -> "Report":
        """Do what `update_report` does, and return the complete report."""
        from study.reporting.report import load_report

        summary = self._read_summary()
        return load_report(self._snapshot, summary) if summary else self._write_report()

    def _read_summary(self) -> ReportSummary | None:
        value = self._report_record.read_value()
        return ReportSummary(**value) if value else None

    def _write_report(self) -> "Report":
        from study.reporting.report import write_report

        report = write_report(self._snapshot)
        options, manifest = self._snapshot.results.options, self._snapshot.manifest
        # The record covers neither the installed fonts, nor a file that was edited after the manifest copied it.
        is_manifest_current = (options.style, options.published_scores) == (manifest.style, manifest.published)
        if is_manifest_current and not report.has_missing_fonts:
            self._report_record.save_value(asdict(report.build_summary()))
        return report

    @cached_property
    def _snapshot(self) -> "StudySnapshot":
        from study.reporting.snapshot import StudySnapshot

        return StudySnapshot(self._store)
