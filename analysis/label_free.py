"""Metrics that need no target labels, computed from runs' predictions and the target's untrained features.

`consensus` is for targets with unknown classes, and `cluster_agreement` for targets without. Neither ranks runs
correctly on the other type of target. scikit-learn and SciPy are imported on first use, because they load slowly.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from analysis.metrics import UNKNOWN, compute_h_score

MAX_IMAGES = 10_000  # of a larger target, only the first images in digest order are used
NEIGHBOR_COUNT = 10
SMOOTHING_ITERATIONS = 3
MIN_POOL_SIZE = 16  # configurations, for `consensus`; measured by benchmarks/quality/label_free_pool.py


@dataclass(frozen=True)
class FeatureNeighborhoods:
    """The nearest neighbors and the k-means cluster of each target image, by its features before training."""

    neighbors: NDArray[np.int64]  # N × NEIGHBOR_COUNT image indices
    clusters: NDArray[np.int64]  # N cluster indices, with at most two clusters per source class


@dataclass(frozen=True)
class RunPredictions:
    """One run's most probable class for each image, and whether it rejects the image as unknown."""

    classes: NDArray[np.int64]
    rejected: NDArray[np.bool_]

    @property
    def predictions(self) -> NDArray[np.int64]:
        return np.where(self.rejected, UNKNOWN, self.classes)


def compute_neighborhoods(features: NDArray[np.float32], class_count: int) -> FeatureNeighborhoods:
    from sklearn.cluster import KMeans
    from sklearn.neighbors import NearestNeighbors
    from sklearn.preprocessing import normalize

    unit_vectors = normalize(features - features.mean(0))
    neighbor_count = min(NEIGHBOR_COUNT, len(unit_vectors) - 1)
    neighbors = NearestNeighbors(n_neighbors=neighbor_count).fit(unit_vectors).kneighbors(return_distance=False)
    cluster_count = min(2 * class_count, len(np.unique(unit_vectors, axis=0)))
    clusters = KMeans(cluster_count, n_init=3, random_state=0).fit_predict(unit_vectors)
    return FeatureNeighborhoods(neighbors.astype(np.int64), clusters.astype(np.int64))


def compute_pseudo_labels(
    pool: Iterable[tuple[NDArray[np.float32], RunPredictions]], neighborhoods: FeatureNeighborhoods
) -> NDArray[np.int64]:
    """Return pseudo-labels from `pool`, which has the logits and the predictions of each run.

    An image gets the class with the highest mean probability, or UNKNOWN if many runs reject it and its neighbors.
    """
    from scipy.special import softmax

    probability_sums, rejection_counts, run_count = np.zeros(1), np.zeros(1), 0
    for logits, predictions in pool:
        probability_sums = probability_sums + softmax(logits, axis=1)
        rejection_counts = rejection_counts + predictions.rejected
        run_count += 1
    rejected_fractions = rejection_counts / run_count
    for _ in range(SMOOTHING_ITERATIONS):
        rejected_fractions = (rejected_fractions + rejected_fractions[neighborhoods.neighbors].mean(1)) / 2
    is_unknown = rejected_fractions > compute_otsu_threshold(rejected_fractions)
    return np.where(is_unknown, UNKNOWN, probability_sums.argmax(1))


def compute_otsu_threshold(values: NDArray[np.float64]) -> float:
    """Return the threshold that splits `values` into two groups with the least within-group variance."""
    sorted_values = np.sort(values)
    lower_counts = np.arange(1, len(sorted_values))
    upper_counts, lower_sums = lower_counts[::-1], sorted_values.cumsum()[:-1]
    mean_differences = lower_sums / lower_counts - (sorted_values.sum() - lower_sums) / upper_counts
    return float(sorted_values[(lower_counts * upper_counts * mean_differences**2).argmax()])


def compute_consensus(run: RunPredictions, pseudo_labels: NDArray[np.int64]) -> float:
    """Return the run's H-score against `pseudo_labels` in percent, or 0 if they are all known or all unknown."""
    is_known = pseudo_labels != UNKNOWN
    if is_known.all() or not is_known.any():
        return 0.0
    return compute_h_score(run.predictions == pseudo_labels, pseudo_labels, scale=100)


def compute_cluster_agreement(run: RunPredictions, neighborhoods: FeatureNeighborhoods) -> float:
    """Return the normalized mutual information between the run's classes and the clusters, in percent.

    It is scaled by the fraction of images that the run accepts, because on a closed set every rejection is an error.
    """
    from sklearn.metrics import normalized_mutual_info_score

    return float(100 * normalized_mutual_info_score(neighborhoods.clusters, run.classes) * (1 - run.rejected.mean()))
