"""Scores the predictions that a run stored before its last step, by the same rules as its final predictions."""

import base64
import math
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from analysis.metrics import CURVE_METRIC_COLUMNS, UNKNOWN, GroundTruth
from study.scoring.scorer import StoreScorer, score_run
from study.storage.manifest import ScoringConfig
from trainables.storage.digests import compute_digest, compute_file_digest
from trainables.storage.run_curve import RunCurve
from trainables.storage.run_directory import RunOutputs

POINT_COLUMNS = ("step", "subsample_size", *CURVE_METRIC_COLUMNS)
POINT_DTYPE = np.dtype("<f4")  # it represents every step up to MAX_STEPS exactly

PointScores = NDArray[np.float32]  # a row for each point, with POINT_COLUMNS


class CurveScorer:
    """Scores the curves of a store's runs, and caches those of finished jobs in `store/curves.jsonl`."""

    def __init__(self, scorer: StoreScorer) -> None:
        self._scorer, self._store = scorer, scorer.store

    def read_point_scores(
        self, run: str, steps_done: int, train_seconds: float, scoring_config: ScoringConfig
    ) -> PointScores:
        """Return the scores of the points before the run's result at `steps_done`."""
        # `train_seconds` distinguishes this training of the run from an earlier one whose directory was deleted.
        key = " ".join(map(str, [run, steps_done, train_seconds, *vars(scoring_config).values(), self.code_digest]))
        if (encoded_scores := self._store.curve_index.get_entry(key)) is None:
            curve = self._store.read_curve(run, steps_done)
            scores = self.score_points(curve, range(steps_done), scoring_config) if curve else np.empty(0, POINT_DTYPE)
            encoded_scores = base64.b64encode(scores.tobytes()).decode()
            if curve or not self._store.get_run_directory(run).curve_path.exists():  # a damaged file can be restored
                self._store.curve_index.add_entry(key, encoded_scores)
        return np.frombuffer(base64.b64decode(encoded_scores), POINT_DTYPE).reshape(-1, len(POINT_COLUMNS))

    def score_points(self, curve: RunCurve, steps: range, scoring_config: ScoringConfig) -> PointScores:
        """Score the points at `steps`. A `fitted` threshold is fitted at each, on the subsample's select part."""
        subsample_labels, rows = None, []
        if digest := scoring_config.ground_truth_digest:
            ground_truth = self._scorer.find_ground_truth(digest)
            assert ground_truth  # the driver has the labels, and a report has no scored run without them
            subsample_labels = GroundTruth(ground_truth.labels[curve.indices], ground_truth.select[curve.indices])
            is_fitted = scoring_config.threshold == "fitted"
            if is_fitted and _list_select_groups(subsample_labels) != _list_select_groups(ground_truth):
                # A threshold that is fitted on one group would accept or reject every image.
                return np.empty((0, len(POINT_COLUMNS)), POINT_DTYPE)
        for point in (point for point in curve.points if point.step in steps):
            one_hot_logits = (point.classes[:, None] == np.arange(point.classes.max() + 1)).astype(np.float32)
            outputs = RunOutputs(one_hot_logits, point.unknown_scores, {})
            scores = score_run(outputs, subsample_labels, scoring_config, method_threshold=point.threshold).metrics
            rows.append(
                [point.step, len(curve.indices), *(scores.get(name, math.nan) for name in CURVE_METRIC_COLUMNS)]
            )
        return np.array(rows, POINT_DTYPE).reshape(-1, len(POINT_COLUMNS))

    @cached_property
    def code_digest(self) -> str:
        """Part of each cache key, so that curves are scored again after an edit to the code that scores them."""
        return compute_digest([self._scorer.code_digest, compute_file_digest(Path(__file__))])


def _list_select_groups(ground_truth: GroundTruth) -> set[bool]:
    """Return which of known (False) and unknown (True) images the select part contains."""
    return set((ground_truth.labels[ground_truth.select] == UNKNOWN).tolist())
