import numpy as np
import pytest

from analysis.label_free import (
    RunPredictions,
    compute_cluster_agreement,
    compute_consensus,
    compute_neighborhoods,
    compute_otsu_threshold,
    compute_pseudo_labels,
)
from analysis.metrics import UNKNOWN, compute_metrics

RANDOM = np.random.default_rng(0)
GROUPS = np.arange(300) % 6  # the last two are unknown
FEATURES = (4 * np.eye(8)[GROUPS] + RANDOM.normal(size=(300, 8)) / 2).astype(np.float32)
LABELS = np.where(GROUPS < 4, GROUPS, UNKNOWN)


def build_noisy_run(noise, seed):
    random = np.random.default_rng(seed)
    logits = np.eye(6)[GROUPS][:, :4] + random.normal(0, noise, (300, 4))
    return logits, RunPredictions(logits.argmax(1), (LABELS == UNKNOWN) + random.normal(0, noise, 300) > 0.5)


@pytest.mark.parametrize("seed", range(5))
def test_otsu_threshold_minimizes_within_group_variance(seed):
    values = np.random.default_rng(seed).beta(0.5, 1 + seed, 60)
    variances = {
        threshold: sum(group.var() * len(group) for group in (values[values <= threshold], values[values > threshold]))
        for threshold in np.sort(values)[:-1]
    }
    assert compute_otsu_threshold(values) == min(variances, key=variances.get)


def test_neighbors_are_nearest_by_centered_cosine_similarity():
    centered = FEATURES - FEATURES.mean(0)
    cosines = centered @ centered[7] / np.linalg.norm(centered, axis=1)
    assert set(compute_neighborhoods(FEATURES, 4).neighbors[7]) == set(np.argsort(-cosines)[1:11])


def test_noisy_pool_recovers_labels_and_consensus_equals_h_score():
    pool = [build_noisy_run(0.2 + seed / 20, seed) for seed in range(20)]
    labels = compute_pseudo_labels(pool, compute_neighborhoods(FEATURES, 4))
    assert (labels == LABELS).mean() > 0.98
    for logits, predictions in pool:
        assert compute_consensus(predictions, labels) == pytest.approx(
            compute_metrics(logits, predictions.rejected, 0.5, labels)["h_score"]
        )


def test_consensus_is_zero_if_pool_rejects_nothing():
    logits, predictions = build_noisy_run(0.1, 0)
    predictions_without_rejection = RunPredictions(predictions.classes, np.zeros(300, bool))
    assert (
        compute_consensus(
            predictions_without_rejection,
            compute_pseudo_labels([(logits, predictions_without_rejection)], compute_neighborhoods(FEATURES, 4)),
        )
        == 0
    )


def test_cluster_agreement_falls_with_errors_and_with_rejections():
    neighborhoods, no_rejections = compute_neighborhoods(FEATURES, 6), np.zeros(300, bool)
    correct_score, incorrect_score = (
        compute_cluster_agreement(RunPredictions(classes, no_rejections), neighborhoods)
        for classes in (GROUPS, np.sort(GROUPS))
    )
    assert correct_score > 70 > 10 > incorrect_score
    assert compute_cluster_agreement(RunPredictions(GROUPS, GROUPS < 3), neighborhoods) == pytest.approx(
        correct_score / 2
    )
