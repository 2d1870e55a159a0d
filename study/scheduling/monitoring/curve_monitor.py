"""Decides when the driver scores learning curves and writes event files, so that neither delays a job."""

import time
from collections import deque
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

from analysis.metadata import StudyMetadata
from study.scoring.curve_scorer import CurveScorer
from study.scoring.entry_threshold import apply_consensus_threshold
from study.scoring.scorer import StoreScorer
from study.storage.manifest import ManifestEntry

POLL_SECONDS = 2.0
SLICE_SECONDS = 0.03  # for which one update may delay a worker's report
MAX_TIME_FRACTION = 0.1  # of the driver's time; `flush_runs` does the remaining work after the last job


class CurveMonitor:
    """Polls each run from the start of its first job until its result is final or its trial is pruned."""

    def __init__(self, scorer: StoreScorer, metadata: StudyMetadata, *, with_tensorboard: bool) -> None:
        self._scorer, self._curve_scorer = scorer, CurveScorer(scorer)
        self._writer = None
        if with_tensorboard:
            from study.scheduling.monitoring.tensorboard_writer import TensorBoardWriter  # it imports protobuf

            self._writer = TensorBoardWriter(scorer.store, self._curve_scorer, metadata)
        self._monitored_runs: set[str] = set()
        self._queue: deque[tuple[ManifestEntry, int]] = deque()  # with a seed
        self._next_update_time = self._next_poll_time = 0.0

    def add_run(self, run: str) -> None:
        self._monitored_runs.add(run)

    def update_runs(self, entries: Sequence[ManifestEntry], unfinished_runs: Container[str]) -> None:
        """Do the work that is due, within MAX_TIME_FRACTION. `unfinished_runs` have a queued or running job."""
        if (start_time := time.monotonic()) < self._next_update_time:
            return
        if not self._queue and start_time >= self._next_poll_time:
            runs, self._monitored_runs = self._monitored_runs, set()
            self._queue.extend((entry, seed) for entry in entries for seed, run in entry.runs.items() if run in runs)
            self._next_poll_time = start_time + POLL_SECONDS
        while self._queue and time.monotonic() < start_time + SLICE_SECONDS:
            self._update_run(*self._queue.popleft(), unfinished_runs)
        self._next_update_time = start_time + (time.monotonic() - start_time) / MAX_TIME_FRACTION

    def flush_runs(self, entries: Sequence[ManifestEntry], unfinished_runs: Container[str]) -> None:
        """Update every run of the study, including those that an earlier driver trained."""
        for entry in entries:
            for seed in entry.runs:
                self._update_run(entry, seed, unfinished_runs)
        if self._writer:
            with self._disable_writer_on_error():
                self._writer.remove_obsolete_runs(entries)

    def _update_run(self, entry: ManifestEntry, seed: int, unfinished_runs: Container[str]) -> None:
        run, entry, scored_run = entry.runs[seed], apply_consensus_threshold(entry), None
        if run not in unfinished_runs:
            scored_run = self._scorer.read_scored_run(run, entry.scoring, entry.rung_step)
        if scored_run and (scored_run.result.status != "stopped" or entry.stopped):
            result = scored_run.result
            points = self._curve_scorer.read_point_scores(run, result.steps_done, result.train_seconds, entry.scoring)
            if self._writer:
                with self._disable_writer_on_error():
                    self._writer.write_finished_run(entry, seed, scored_run, points)
        else:
            self.add_run(run)
            if self._writer:
                with self._disable_writer_on_error():
                    self._writer.write_unfinished_run(entry, seed)

    @contextmanager
    def _disable_writer_on_error(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            self._writer = None
            print(f"Writing TensorBoard event files failed ({error}). The study continues without them.", flush=True)
