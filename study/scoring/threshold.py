"""Fits a run's rejection threshold to labeled images, for `reject_threshold: fitted`.

The exact maximum of the score overfits few labels, so the score is smoothed first: over the images' ranks, or over
their unknown scores if there are few known or few unknown images. benchmarks/search/threshold.py measures both.
"""

import math

import numpy as np
from numpy.typing import NDArray

from analysis.metrics import UNKNOWN

# The metrics that trade accepted known images against rejected unknown ones. Any other metric ignores the threshold,
# or is highest if all or no images are rejected, so the threshold is fitted for the H-score instead.
FITTED_METRICS = ("h_score", "accuracy", "class_accuracy")
QUANTILE_COUNT = 201
MIN_GROUP_SIZE = 10  # fewer known or unknown images are often separated by chance, so their ranks are not used
MAX_RANK_BANDWIDTH = 0.1  # the standard deviation of the kernel over ranks, as a fraction of the images
RANK_BANDWIDTH_FACTOR = 0.75  # multiplies 1 - AUROC, so that a sharp maximum is smoothed less
SCORE_BANDWIDTH_FACTOR = 1.5  # multiplies the within-group standard deviation and (image count) ** (-1 / 3)

FloatArray = NDArray[np.float64]


class ScoreCurve:
    """A metric of FITTED_METRICS as a function of the threshold, for images that are both known and unknown."""

    def __init__(
        self, logits: NDArray[np.float32], unknown_scores: NDArray[np.float32], labels: NDArray[np.int64], metric: str
    ) -> None:
        order = np.argsort(unknown_scores, kind="stable")
        self.scores, labels = unknown_scores[order].astype(np.float64), labels[order]
        self.is_unknown, self.is_correct = labels == UNKNOWN, logits.argmax(1)[order] == labels
        self._is_harmonic = metric == "h_score"
        # An image's weight is its contribution to the metric, or for the H-score to the known or unknown accuracy.
        groups = np.zeros_like(labels) if metric == "accuracy" else labels - UNKNOWN
        group_sizes = np.bincount(groups)
        group_count = np.count_nonzero(group_sizes)
        divisors = np.where(self.is_unknown, 1, group_count - 1) if self._is_harmonic else group_count
        self._weights = 1 / (group_sizes[groups] * divisors)

    def compute_exact(self, thresholds: FloatArray) -> FloatArray:
        """Return the metric at each threshold, as a fraction."""
        accepted_counts = np.searchsorted(self.scores, thresholds, "right")
        known, unknown = (np.append(0, np.cumsum(self._weights * mask)) for mask in (self.is_correct, self.is_unknown))
        return self._combine_terms(known[accepted_counts], unknown[-1] - unknown[accepted_counts])

    def find_rank_smoothed_maximum(self, bandwidth: float) -> float:
        """Return the best quantile of the scores, after smoothing the metric over quantiles with a Gaussian kernel."""
        ranks = np.linspace(0, 1, QUANTILE_COUNT)
        thresholds = np.quantile(self.scores, ranks)
        offsets = np.linspace(-1, 1, 2 * QUANTILE_COUNT - 1)
        kernel = np.exp(-0.5 * (offsets / max(bandwidth, 1e-6)) ** 2)
        # Padding with zeros would penalize rejecting few images, which maximizes accuracy if few are unknown.
        padded_values = np.pad(self.compute_exact(thresholds), QUANTILE_COUNT - 1, "edge")
        best_quantile = thresholds[np.convolve(padded_values, kernel, "valid").argmax()]
        # The midpoint of two adjacent scores, so that a rounding error in a later prediction does not cross it.
        accepted_count = np.searchsorted(self.scores, best_quantile, "right")
        return float(self.scores[accepted_count - 1 : accepted_count + 1].mean())

    def find_score_smoothed_maximum(self) -> float:
        """Return the best threshold if each image's unknown score had logistic noise."""
        scores = self.scores
        quantiles = np.quantile(scores, np.linspace(0, 1, QUANTILE_COUNT // 2))
        thresholds = np.union1d(quantiles, np.linspace(scores[0], scores[-1], QUANTILE_COUNT // 2))
        groups = scores[self.is_unknown], scores[~self.is_unknown]
        std = math.sqrt(sum(len(group) * group.var() for group in groups) / len(scores))

        def sum_weights(mask: NDArray[np.bool_], sign: int) -> FloatArray:
            """Return the expected weight of `mask` below (`sign` 1) or above (`sign` -1) each threshold."""
            bandwidth = max(SCORE_BANDWIDTH_FACTOR * std * max(1, mask.sum()) ** (-1 / 3), 1e-12)
            distances = sign * (thresholds[:, None] - scores[mask]) / bandwidth
            return np.asarray((1 + np.tanh(distances)) / 2 @ self._weights[mask])

        values = self._combine_terms(sum_weights(self.is_correct, 1), sum_weights(self.is_unknown, -1))
        best_thresholds = thresholds[values >= values.max() - 1e-9]  # several in a wide gap between the groups
        return float(best_thresholds[len(best_thresholds) // 2])

    def _combine_terms(self, known: FloatArray, unknown: FloatArray) -> FloatArray:
        return 2 * known * unknown / np.maximum(known + unknown, 1e-12) if self._is_harmonic else known + unknown


def fit_threshold(
    logits: NDArray[np.float32], unknown_scores: NDArray[np.float32], labels: NDArray[np.int64], metric: str | None
) -> float:
    """Return the threshold for `metric` on these images. If none is unknown, it is infinite and rejects nothing."""
    is_finite = np.isfinite(unknown_scores)  # the threshold cannot change the prediction of any other image
    logits, unknown_scores, labels = logits[is_finite], unknown_scores[is_finite], labels[is_finite]
    if not (labels == UNKNOWN).any():
        return math.inf
    curve = ScoreCurve(logits, unknown_scores, labels, metric if metric in FITTED_METRICS else "h_score")
    known_scores, correct_scores = curve.scores[~curve.is_unknown], curve.scores[curve.is_correct]
    unknown_image_scores = curve.scores[curve.is_unknown]
    if len(known_scores) == 0:
        return float(curve.scores[0])
    if min(len(known_scores), len(unknown_image_scores)) < MIN_GROUP_SIZE:
        return curve.find_score_smoothed_maximum()
    if len(correct_scores) and correct_scores[-1] < unknown_image_scores[0]:  # the gap maximizes every metric
        return float(correct_scores[-1] + unknown_image_scores[0]) / 2
    auroc = np.searchsorted(known_scores, unknown_image_scores).mean() / len(known_scores)
    rank_bandwidth = min(MAX_RANK_BANDWIDTH, RANK_BANDWIDTH_FACTOR * (1 - auroc))
    return curve.find_rank_smoothed_maximum(rank_bandwidth)
