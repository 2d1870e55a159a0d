"""Measures rules that fit the rejection threshold, on the predictions that `benchmarks.search.curves` has stored.

The first table gives each rule's regret: the best test score at any threshold, minus that at the rule's threshold. It
covers the better half of a task's configurations. The second compares thresholds in label-free searches.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from analysis.label_free import (
    MAX_IMAGES,
    FeatureNeighborhoods,
    compute_consensus,
    compute_neighborhoods,
    compute_pseudo_labels,
)
from analysis.metrics import UNKNOWN, GroundTruth, compute_scores
from benchmarks.search.curves import DESIGN_TASKS, TASKS, build_task_plan
from study.scoring.label_free import build_predictions, fit_consensus_threshold
from study.scoring.threshold import MAX_RANK_BANDWIDTH, ScoreCurve, fit_threshold
from trainables.preparation.feature_cache import load_untrained_features
from trainables.storage.run_directory import RunOutputs

UNKNOWN_FRACTIONS = {"5% unknown": 0.05, "15% unknown": 0.15, "80% unknown": 0.8}
LABEL_CASES = ("all", "40 labels", *UNKNOWN_FRACTIONS)
POOL_SIZE, POOL_COUNT = 24, 10
SEARCH_SEED_COUNT = 2  # the other seeds are the reported ones

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class StoredRun:
    """A run's predictions at its last step, and its method's threshold."""

    logits: NDArray[np.float32]
    unknown_scores: NDArray[np.float32]
    threshold: float

    @property
    def outputs(self) -> RunOutputs:
        return RunOutputs(self.logits, self.unknown_scores, {})

    def select_images(self, indices: Indices) -> "StoredRun":
        return StoredRun(self.logits[indices], self.unknown_scores[indices], self.threshold)


def load_configurations(directory: Path) -> list[list[StoredRun]]:
    """Return the runs of each configuration that diverged on no seed."""
    configurations = []
    for path in sorted(directory.glob("*.npz"), key=lambda path: int(path.stem)):
        with np.load(path) as arrays:
            logits, scores, thresholds = arrays["logits"][:, -1], arrays["unknown_scores"][:, -1], arrays["threshold"]
        if np.isfinite(scores).all():
            configurations.append([StoredRun(*run) for run in zip(logits.copy(), scores, thresholds, strict=True)])
    return configurations


def sample_images(labels: Indices, mask: NDArray[np.bool_], case: str, rng: np.random.Generator) -> Indices:
    """Return a random subset of `mask` with the size or the fraction of unknown images that `case` names."""
    known, unknown = (rng.permutation(np.flatnonzero(mask & group)) for group in (labels >= 0, labels == UNKNOWN))
    if case == "40 labels":
        known, unknown = known[:20], unknown[:20]
    elif fraction := UNKNOWN_FRACTIONS.get(case):
        unknown = unknown[: max(1, round(len(known) * fraction / (1 - fraction)))]
        known = known[: round(len(unknown) * (1 - fraction) / fraction)]
    return np.concatenate([known, unknown])


def measure_regrets(runs: list[StoredRun], ground_truth: GroundTruth) -> Iterator[dict[str, Any]]:
    labels, is_test, rng = ground_truth.labels, ground_truth.get_mask("test"), np.random.default_rng(0)

    def compute_best_score(run: StoredRun) -> float:
        curve = ScoreCurve(run.logits[is_test], run.unknown_scores[is_test], labels[is_test], "h_score")
        return float(curve.compute_exact(curve.scores).max())

    better_runs = sorted(runs, key=compute_best_score)[len(runs) // 2 :]
    for run, metric, is_separated, case in product(better_runs, ("h_score", "accuracy"), (False, True), LABEL_CASES):
        scores = run.unknown_scores + is_separated * 1.01 * np.ptp(run.unknown_scores) * (labels == UNKNOWN)
        select = sample_images(labels, ground_truth.select, case, rng)
        # Only accuracy depends on the test part's fraction of unknown images.
        is_thinned = metric == "accuracy" and case in UNKNOWN_FRACTIONS
        test = sample_images(labels, is_test, case if is_thinned else "all", rng)
        select_curve, test_curve = (
            ScoreCurve(run.logits[part], scores[part], labels[part], metric) for part in (select, test)
        )
        start_time = time.process_time()
        fitted = fit_threshold(run.logits[select], scores[select], labels[select], metric)
        milliseconds = 1000 * (time.process_time() - start_time)
        midpoints = (select_curve.scores[1:] + select_curve.scores[:-1]) / 2
        thresholds = {
            "exact": midpoints[select_curve.compute_exact(midpoints).argmax()],
            "ranks": select_curve.find_rank_smoothed_maximum(MAX_RANK_BANDWIDTH),
            "scores": select_curve.find_score_smoothed_maximum(),
            "fitted": fitted,
        }
        best_score = test_curve.compute_exact(test_curve.scores).max()
        regrets = 100 * (best_score - test_curve.compute_exact(np.array(list(thresholds.values()))))
        row = {"metric": metric, "separated": is_separated, "labels": case}
        yield row | dict(zip(thresholds, regrets, strict=True)) | {"milliseconds": milliseconds}


def measure_pool(
    pool: list[list[StoredRun]], ground_truth: GroundTruth, neighborhoods: FeatureNeighborhoods
) -> dict[str, float]:
    """Return the selected trial's mean test H-score on the reported seeds, for each threshold rule."""
    trials = [runs[:SEARCH_SEED_COUNT] for runs in pool]
    votes = ((run.logits, build_predictions(run.outputs, run.threshold)) for runs in trials for run in runs)
    pseudo_labels = compute_pseudo_labels(votes, neighborhoods)

    def get_threshold(runs: list[StoredRun], rule: str) -> float:
        fitted = fit_consensus_threshold([run.outputs for run in runs], pseudo_labels) if rule == "consensus" else None
        return runs[0].threshold if fitted is None else fitted

    def compute_trial_score(runs: list[StoredRun], rule: str) -> float:
        threshold = get_threshold(runs, rule)
        return sum(compute_consensus(build_predictions(run.outputs, threshold), pseudo_labels) for run in runs)

    scores = {}
    for rule in ("method", "consensus"):
        runs = pool[np.argmax([compute_trial_score(trial, rule) for trial in trials])][SEARCH_SEED_COUNT:]
        threshold = get_threshold(runs, rule)
        run_scores = [compute_scores(run.logits, run.unknown_scores, threshold, ground_truth) for run in runs]
        scores[rule] = float(np.mean([metrics["test_h_score"] for metrics in run_scores]))
    return scores


def measure_label_free(
    configurations: list[list[StoredRun]], ground_truth: GroundTruth, features: NDArray[np.float32]
) -> Iterator[dict[str, Any]]:
    labels, rng = ground_truth.labels, np.random.default_rng(0)
    for case, _ in product(("all", "15% unknown", "80% unknown"), range(POOL_COUNT)):
        images = sample_images(labels, ground_truth.get_mask("all"), case, rng)
        neighborhoods = compute_neighborhoods(features[images], configurations[0][0].logits.shape[1])
        trials = [0, *rng.permutation(np.arange(1, len(configurations)))[: POOL_SIZE - 1]]
        pool = [[run.select_images(images) for run in configurations[trial]] for trial in trials]
        scores = measure_pool(pool, GroundTruth(labels[images], ground_truth.select[images]), neighborhoods)
        yield {"target": case, **scores, "gain": scores["consensus"] - scores["method"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(DESIGN_TASKS))
    options = parser.parse_args()
    regret_rows: list[dict[str, Any]] = []
    pool_rows: list[dict[str, Any]] = []
    for task_name in options.tasks:
        base = build_task_plan(task_name, options.directory).cells[0].base
        ground_truth, spec = base.task.ground_truth, base.build_run_spec(0)
        assert ground_truth
        configurations = load_configurations(options.directory / task_name)
        features = load_untrained_features(base.task.task.target, spec.settings, spec.initial_weights, MAX_IMAGES)
        regret_rows += measure_regrets([runs[0] for runs in configurations], ground_truth)
        pool_rows += [row | {"task": task_name} for row in measure_label_free(configurations, ground_truth, features)]
    regrets, pools = pd.DataFrame(regret_rows), pd.DataFrame(pool_rows)
    print(regrets.groupby(["metric", "separated", "labels"], sort=False).mean().round(1).to_string())
    print(pools.groupby(["target", "task"], sort=False).mean().round(1).to_string())
    gains = pools["gain"].to_numpy(float)
    standard_error = gains.std(ddof=1) / np.sqrt(len(gains))
    print(f"Gain of the consensus threshold: {gains.mean():.1f} ± {standard_error:.1f} (standard error)")


if __name__ == "__main__":
    main()
