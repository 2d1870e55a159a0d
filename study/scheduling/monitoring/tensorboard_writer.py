"""Derives `DIR/tensorboard/` from the store: a directory with one event file for each row of runs.csv."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from analysis.metadata import StudyMetadata
from analysis.metrics import METRICS, PARTS
from study.scheduling.monitoring.event_file import FILE_PATTERN, EventFile
from study.scheduling.monitoring.run_labels import collect_hyperparameters, format_run_name
from study.scoring.curve_scorer import POINT_COLUMNS, CurveScorer, PointScores
from study.scoring.scorer import ScoredRun
from study.storage.manifest import ManifestEntry, ScoringConfig
from study.storage.store import StoreReader
from trainables.storage.digests import compute_digest
from trainables.storage.run_curve import MeanLosses


@dataclass
class _RunLog:
    """An event file that this process is appending to, and the last steps that it has."""

    file: EventFile
    scoring: ScoringConfig
    score_step: int = 0
    loss_step: int = 0


class TensorBoardWriter:
    """Appends to a run's file while it trains. A file that is unfinished, outdated or damaged is written again."""

    def __init__(self, store: StoreReader, scorer: CurveScorer, metadata: StudyMetadata) -> None:
        self._store, self._scorer, self._metadata = store, scorer, metadata
        self._root = store.directory / "tensorboard"
        self._logs: dict[str, _RunLog] = {}  # of the unfinished runs, by name

    def write_unfinished_run(self, entry: ManifestEntry, seed: int) -> None:
        if (curve := self._store.read_curve(entry.runs[seed], entry.rung_step)) is None:
            return
        log, end_step = self._open_log(entry, seed), entry.rung_step or entry.values["steps"]
        self._append_losses(log, curve.losses, end_step)
        scores = self._scorer.score_points(curve, range(log.score_step + 1, end_step), entry.scoring)
        self._append_scores(log, entry, _list_score_rows(scores))

    def write_finished_run(self, entry: ManifestEntry, seed: int, scored_run: ScoredRun, points: PointScores) -> None:
        name, result = format_run_name(self._metadata, entry, seed), scored_run.result
        rows = [*_list_score_rows(points), scored_run.scores | {"step": result.steps_done}]
        content = [result.status, result.train_seconds, entry.metric, self._get_score_prefix(entry), scored_run.scores]
        content_digest = compute_digest([*content, len(points), collect_hyperparameters(self._metadata, entry, seed)])
        if name not in self._logs and self._is_current(name, content_digest):
            return
        log = self._open_log(entry, seed)
        if losses := self._store.read_mean_losses(entry.runs[seed], result.steps_done, entry.values["steps"]):
            self._append_losses(log, losses, result.steps_done or entry.values["steps"])
        self._append_scores(log, entry, rows)
        log.file.end_session(is_success=result.threshold is not None)
        del self._logs[name]
        record = [content_digest, log.file.path.name, log.file.path.stat().st_size]
        self._store.curve_index.add_entry(f"tensorboard/{name}", record)

    def remove_obsolete_runs(self, entries: Iterable[ManifestEntry]) -> None:
        """Delete this program's event files for the runs that the study no longer has."""
        names = {format_run_name(self._metadata, entry, seed) for entry in entries for seed in entry.runs}
        for directory in list(self._root.glob("*/*/*")):
            if directory.relative_to(self._root).as_posix() in names or not (
                paths := list(directory.glob(FILE_PATTERN))
            ):
                continue
            for path in paths:
                path.unlink()
            with suppress(OSError):  # the directory is not empty
                for parent in (directory, directory.parent, directory.parent.parent):
                    parent.rmdir()

    def _is_current(self, name: str, content_digest: str) -> bool:
        if (record := self._store.curve_index.get_entry(f"tensorboard/{name}")) is None:
            return False
        stored_digest, file_name, size = record
        path = self._root / name / file_name
        return bool(stored_digest == content_digest and path.exists() and path.stat().st_size == size)

    def _open_log(self, entry: ManifestEntry, seed: int) -> _RunLog:
        name = format_run_name(self._metadata, entry, seed)
        log = self._logs.get(name)
        if log is None or log.scoring != entry.scoring or not log.file.path.exists():
            file = EventFile(self._root / name, collect_hyperparameters(self._metadata, entry, seed))
            log = self._logs[name] = _RunLog(file, entry.scoring)
        return log

    def _get_score_prefix(self, entry: ManifestEntry) -> str:
        """Return the test part's prefix if the labels of the select part choose or fit anything."""
        is_selecting = self._metadata.has_search or self._metadata.is_preselected or entry.scoring.threshold == "fitted"
        return PARTS["test" if is_selecting and self._metadata.get_cell_task(entry.cell).has_test_part else "all"]

    def _append_scores(self, log: _RunLog, entry: ManifestEntry, rows: Iterable[Mapping[str, float]]) -> None:
        prefix = self._get_score_prefix(entry)
        columns = {prefix + name: prefix + name for name in METRICS} | {"rejected": "rejected"}
        columns[f"{prefix}score"] = f"{prefix}{entry.metric}"
        scalars = [
            (int(row["step"]), {f"target/{tag}": row.get(column, math.nan) for tag, column in columns.items()})
            for row in rows
            if row["step"] > log.score_step
        ]
        log.file.append_scalars(scalars)
        log.score_step = scalars[-1][0] if scalars else log.score_step

    def _append_losses(self, log: _RunLog, losses: MeanLosses, end_step: int) -> None:
        terms = {f"loss/{name}": values.tolist() for name, values in losses.terms.items()}
        scalars = [
            (step, {tag: values[index] for tag, values in terms.items()})
            for index, step in enumerate(losses.steps.tolist())
            if log.loss_step < step <= end_step
        ]
        log.file.append_scalars(scalars)
        log.loss_step = scalars[-1][0] if scalars else log.loss_step


def _list_score_rows(points: PointScores) -> list[dict[str, float]]:
    return [dict(zip(POINT_COLUMNS, row, strict=True)) for row in points.tolist()]
