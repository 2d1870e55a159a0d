import math

import numpy as np
import pytest

from analysis.metrics import UNKNOWN, GroundTruth, compute_metrics
from study.scoring.scorer import score_run
from study.scoring.threshold import FITTED_METRICS, ScoreCurve, fit_threshold
from study.storage.manifest import ScoringConfig
from trainables.storage.run_directory import RunOutputs


def generate_predictions(seed, image_count=400, unknown_fraction=0.5, separation=2.0):
    """Return logits, unknown scores and labels. The classes differ in size, and the scores are Gaussian."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(4, image_count, p=[0.55, 0.3, 0, 0.15])
    logits = rng.normal(size=(image_count, 4)) + 2.5 * np.eye(4)[labels]
    labels[rng.permutation(image_count)[: round(unknown_fraction * image_count)]] = UNKNOWN
    unknown_scores = rng.normal(size=image_count) + separation * (labels == UNKNOWN)
    return logits.astype(np.float32), unknown_scores.astype(np.float32), labels


@pytest.mark.parametrize("metric", FITTED_METRICS)
@pytest.mark.parametrize("seed", range(3))
def test_score_curve_equals_metric_at_every_threshold(metric, seed):
    logits, scores, labels = generate_predictions(seed, 60)
    scores = (2 * scores).round() / 2  # ties, also with the thresholds
    thresholds = np.arange(-5, 7, 0.25)
    expected = [compute_metrics(logits, scores, threshold, labels)[metric] for threshold in thresholds]
    assert 100 * ScoreCurve(logits, scores, labels, metric).compute_exact(thresholds) == pytest.approx(expected)


@pytest.mark.parametrize("metric", FITTED_METRICS)
@pytest.mark.parametrize("unknown_fraction", [0.05, 0.15, 0.5, 0.8])
@pytest.mark.parametrize("separation", [1, 4])
def test_fitted_threshold_is_near_best_on_new_images(metric, unknown_fraction, separation):
    curve = ScoreCurve(*generate_predictions(99, 20_000, unknown_fraction, separation), metric)
    fits = [fit_threshold(*generate_predictions(seed, 400, unknown_fraction, separation), metric) for seed in range(8)]
    regret = curve.compute_exact(curve.scores).max() - curve.compute_exact(np.array(fits)).mean()
    assert regret < 0.015


@pytest.mark.parametrize("metric", FITTED_METRICS)
@pytest.mark.parametrize("unknown_count", [10, 50, 90])
def test_separated_scores_give_middle_of_gap(metric, unknown_count):
    labels, scores = np.where(np.arange(100) < 100 - unknown_count, 0, UNKNOWN), np.arange(100, dtype=np.float32)
    assert fit_threshold(np.zeros((100, 1), np.float32), scores, labels, metric) == 99.5 - unknown_count


@pytest.mark.parametrize("unknown_count", [1, 5, 95])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_few_separated_images_give_threshold_inside_gap(unknown_count, noise):
    labels = np.where(np.arange(100) < unknown_count, UNKNOWN, 0)
    scores = ((labels == UNKNOWN) + noise * np.random.default_rng(0).random(100)).astype(np.float32)
    assert 0.25 < fit_threshold(np.zeros((100, 1), np.float32), scores, labels, "h_score") < 0.85


def test_closed_set_rejects_nothing():
    assert fit_threshold(*generate_predictions(0, unknown_fraction=0), "accuracy") == math.inf


@pytest.mark.parametrize("metric", ["auroc", "closed_accuracy", "known_accuracy", "unknown_accuracy"])
def test_metric_without_trade_off_is_fitted_for_h_score(metric):
    predictions = generate_predictions(0, unknown_fraction=0.15)
    assert fit_threshold(*predictions, metric) == fit_threshold(*predictions, "h_score")
    assert fit_threshold(*predictions, metric) < fit_threshold(*predictions, "accuracy")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(40))
def test_degenerate_predictions_give_a_number(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 6)
    scores = rng.choice([0, 0, 1, np.inf, np.nan], size).astype(np.float32)
    logits, labels = rng.random((size, 2), np.float32), rng.integers(UNKNOWN, 2, size)
    assert not math.isnan(fit_threshold(logits, scores, labels, FITTED_METRICS[seed % 3]))


def test_fit_reads_only_select_part_of_held_out_rows():
    logits, scores, labels = generate_predictions(0)
    ground_truth = GroundTruth(labels[100:], np.arange(300) % 3 == 0)
    run = score_run(
        RunOutputs(logits, scores, {}), ground_truth, ScoringConfig("0a", "fitted", "accuracy"), method_threshold=9
    )
    assert run.threshold == fit_threshold(logits[100::3], scores[100::3], labels[100::3], "accuracy")
