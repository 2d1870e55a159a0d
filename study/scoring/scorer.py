"""The one scorer: it resolves a run's rejection threshold and computes its metrics. It imports no torch."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from analysis import metrics
from analysis.metrics import GroundTruth
from study.scoring import threshold as threshold_fitting
from study.storage.manifest import ScoringConfig
from study.storage.store import StoredResult, StoreReader
from trainables.storage.digests import compute_digest, compute_file_digest
from trainables.storage.run_directory import RunOutputs, RunResult


class RunScores(NamedTuple):
    """The result of `score_run`."""

    metrics: dict[str, float]  # by column of runs.csv
    threshold: float  # an image is predicted as unknown if its unknown score is above this


@dataclass(frozen=True)
class ScoredRun:
    """A run's result, and its scores under one `ScoringConfig`. A failed or diverged run has no scores."""

    result: RunResult
    scores: dict[str, float] = field(default_factory=dict)  # by column of runs.csv
    threshold: float | None = None  # that `scores` were computed with; `result.threshold` is the method's


def score_run(
    outputs: RunOutputs, ground_truth: GroundTruth | None, scoring_config: ScoringConfig, *, method_threshold: float
) -> RunScores:
    """Return the metrics of `outputs` and the threshold used. No other code interprets `reject_threshold`."""
    if scoring_config.threshold is None or scoring_config.threshold == "consensus":
        threshold = method_threshold
    elif scoring_config.threshold == "none":
        threshold = math.inf
    elif scoring_config.threshold == "fitted":
        assert ground_truth is not None
        rows = np.flatnonzero(ground_truth.select) - len(ground_truth.labels)  # the labels are those of the last rows
        threshold = threshold_fitting.fit_threshold(
            outputs.logits[rows], outputs.unknown_scores[rows], ground_truth.labels[rows], scoring_config.metric
        )
    else:
        threshold = scoring_config.threshold
    scores = metrics.compute_scores(outputs.logits, outputs.unknown_scores, threshold, ground_truth, outputs.mined)
    return RunScores(scores, threshold)


class StoreScorer:
    """Applies `score_run` to the runs of a store, and caches the scores in the store's index."""

    def __init__(self, store: StoreReader, ground_truths: Mapping[str, GroundTruth] | None = None) -> None:
        """`ground_truths` has target labels by digest. Any others are read from the store."""
        self.store, self._ground_truths = store, ground_truths or {}
        self._final_runs: dict[tuple[str, ScoringConfig], ScoredRun] = {}

    def read_scored_run(self, run: str, scoring_config: ScoringConfig, step: int | None = None) -> ScoredRun | None:
        """Score the result that `StoreReader.find_result` gives. Return None if a file is missing or damaged."""
        key = run, scoring_config
        if step is None and key in self._final_runs:
            return self._final_runs[key]
        stored = self.store.find_result(run, step)
        scored_run = self._score_result(run, stored, scoring_config) if stored else None
        if step is None and scored_run and scored_run.result.is_final:
            self._final_runs[key] = scored_run
        return scored_run

    def find_ground_truth(self, digest: str) -> GroundTruth | None:
        return self._ground_truths.get(digest) or self.store.find_ground_truth(digest)

    def _score_result(self, run: str, stored: StoredResult, scoring_config: ScoringConfig) -> ScoredRun | None:
        result, ground_truth = stored.result, None
        if result.threshold is None:
            return ScoredRun(result)
        if digest := scoring_config.ground_truth_digest:
            ground_truth = self.find_ground_truth(digest)
            if ground_truth is None:
                return None
        # `train_seconds` distinguishes this training of the run from an earlier one whose directory was deleted.
        run_key = [run, result.steps_done, result.train_seconds, result.threshold]
        key = json.dumps([*run_key, *vars(scoring_config).values(), self.code_digest])
        if (index_entry := self.store.score_index.get_entry(key)) is None:
            outputs = stored.directory.read_outputs()
            scores, threshold = score_run(outputs, ground_truth, scoring_config, method_threshold=result.threshold)
            self.store.score_index.add_entry(key, index_entry := scores | {"threshold": threshold})
        scores = dict(index_entry)
        threshold = scores.pop("threshold")
        return ScoredRun(result, scores, threshold)

    @cached_property
    def code_digest(self) -> str:
        """Part of each index key, so that runs are scored again after an edit to the code that scores them."""
        paths = metrics.__file__, threshold_fitting.__file__, __file__
        return compute_digest([compute_file_digest(Path(path)) for path in paths])
