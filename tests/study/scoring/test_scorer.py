import math

import numpy as np
import pytest

from analysis.metrics import UNKNOWN, GroundTruth
from study.scoring.scorer import StoreScorer, score_run
from study.storage.manifest import ScoringConfig
from study.storage.store import StoreReader
from study.storage.store_writer import StoreWriter
from trainables.storage.run_directory import RunOutputs, RunResult

GROUND_TRUTH = GroundTruth(np.array([0, 1, UNKNOWN, UNKNOWN]), np.ones(4, bool))
OUTPUTS = RunOutputs(np.eye(2, dtype=np.float32)[[0, 1, 0, 1]], np.array([0.1, 0.3, 0.6, 0.9], np.float32), {})


@pytest.mark.parametrize(
    ("reject_threshold", "expected_threshold", "expected_accuracy"),
    [(None, 0.5, 100), (0.2, 0.2, 75), (0.0, 0.0, 50), ("none", math.inf, 50)],
)
def test_stored_scores_and_threshold_equal_those_of_score_run(
    reject_threshold, expected_threshold, expected_accuracy, tmp_path
):
    scoring_config = ScoringConfig("0a", reject_threshold)
    metrics, threshold = score_run(OUTPUTS, GROUND_TRUTH, scoring_config, method_threshold=0.5)
    assert (threshold, metrics["accuracy"]) == (expected_threshold, expected_accuracy)

    with StoreWriter(store := StoreReader(tmp_path)) as writer:
        writer.save_ground_truth("0a", GROUND_TRUTH)
        store.get_run_directory("1b").save_result(RunResult("complete", 9, 1.0, 0.5), OUTPUTS)
        computed = StoreScorer(store).read_scored_run("1b", scoring_config)
    from_index = StoreScorer(store := StoreReader(tmp_path)).read_scored_run("1b", scoring_config)
    assert not store.score_index.unsaved_entries
    assert (computed.scores, computed.threshold) == (from_index.scores, from_index.threshold) == (metrics, threshold)


def test_run_is_scored_at_requested_step_or_else_latest_step(tmp_path):
    directory = (store := StoreReader(tmp_path)).get_run_directory("1b")
    directory.save_result(RunResult("stopped", 2, 1.0, 0.0), OUTPUTS)
    directory.save_result(RunResult("complete", 9, 4.0, 0.5), OUTPUTS)
    scorer = StoreScorer(store, {"0a": GROUND_TRUTH})
    scored_runs = [scorer.read_scored_run("1b", ScoringConfig("0a"), step) for step in (None, 2, 5)]
    assert [(run.result.steps_done, run.scores["accuracy"]) for run in scored_runs] == [(9, 100), (2, 50), (9, 100)]
