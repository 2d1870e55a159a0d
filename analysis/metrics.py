"""The metrics of one run's predictions, and the columns of runs.csv.

A `Metric` returns a fraction. `compute_metrics` and `compute_scores` return percentages.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

UNKNOWN = -1  # the label of a target image whose class is not in the source, and the prediction for a rejected image
UNSCORED = -2  # the label of a target image that is also a training image of the source


@dataclass(frozen=True)
class LabeledPredictions:
    """The input of a metric: one run's outputs and the true labels, for N images."""

    logits: NDArray[np.float32]  # N × source classes
    unknown_scores: NDArray[np.float32]  # one per image; higher means more likely unknown
    labels: NDArray[np.int64]  # an index into the source classes, or UNKNOWN
    is_known: NDArray[np.bool_]  # the label is a source class
    is_correct: NDArray[np.bool_]  # the prediction, after rejection, equals the label
    is_class_correct: NDArray[np.bool_]  # the prediction, without rejection, equals the label


@dataclass(frozen=True)
class Metric:
    """An entry of METRIC_REGISTRY. It is not computed for images that lack the classes that it needs."""

    label: str  # in tables and figures
    compute: Callable[[LabeledPredictions], float]  # returns a fraction; higher is better
    needs_known_classes: bool = False
    needs_unknown_classes: bool = False


def compute_mean_recall(is_correct: NDArray[np.bool_], labels: NDArray[np.int64]) -> float:
    """Return the accuracy of each class in `labels`, averaged with equal weights."""
    class_indices = labels - UNKNOWN  # `bincount` takes no negative value
    image_counts = np.bincount(class_indices)
    is_present = image_counts > 0
    return float((np.bincount(class_indices, is_correct)[is_present] / image_counts[is_present]).mean())


def compute_h_score(is_correct: NDArray[np.bool_], labels: NDArray[np.int64], scale: float = 1) -> float:
    """Return the harmonic mean of the known and the unknown accuracy, from 0 to `scale`."""
    is_known = labels != UNKNOWN
    known_accuracy = compute_mean_recall(is_correct[is_known], labels[is_known])
    unknown_accuracy = float(is_correct[~is_known].mean())
    accuracy_sum = known_accuracy + unknown_accuracy
    return 2 * scale * known_accuracy * unknown_accuracy / accuracy_sum if accuracy_sum else 0.0


def _compute_accuracy(run: LabeledPredictions) -> float:
    return float(run.is_correct.mean())


def _compute_closed_accuracy(run: LabeledPredictions) -> float:
    return float(run.is_class_correct[run.is_known].mean())


def _compute_known_accuracy(run: LabeledPredictions) -> float:
    return compute_mean_recall(run.is_correct[run.is_known], run.labels[run.is_known])


def _compute_unknown_accuracy(run: LabeledPredictions) -> float:
    return float(run.is_correct[~run.is_known].mean())


def _compute_auroc(run: LabeledPredictions) -> float:
    """Return the probability that an unknown image has a higher unknown score than a known image.

    scikit-learn has this metric, but importing it takes a second.
    """
    return _compute_curve_area(run, run.is_known)


def _compute_ucr(run: LabeledPredictions) -> float:
    """Return the universal classification rate: the AUROC in which a misclassified known image never counts."""
    return _compute_closed_accuracy(run) if run.is_known.all() else _compute_curve_area(run, run.is_class_correct)


def _compute_curve_area(run: LabeledPredictions, is_counted: NDArray[np.bool_]) -> float:
    """Return the fraction of (known, unknown) image pairs whose known image is counted and has the lower score."""
    # `searchsorted` is several times faster if its queries are sorted too.
    counted_scores, unknown_image_scores = (np.sort(run.unknown_scores[mask]) for mask in (is_counted, ~run.is_known))
    # The mean of the two insertion points counts a tie as one half.
    rank_sums = sum(np.searchsorted(counted_scores, unknown_image_scores, tie_rule) for tie_rule in ("left", "right"))
    return float(np.mean(rank_sums) / 2 / np.count_nonzero(run.is_known))


# To add a metric, add an entry here. The order is that of the columns of runs.csv.
METRIC_REGISTRY = {
    "accuracy": Metric("Accuracy", _compute_accuracy),
    "closed_accuracy": Metric("Accuracy without rejection", _compute_closed_accuracy, needs_known_classes=True),
    "known_accuracy": Metric("Known accuracy", _compute_known_accuracy, needs_known_classes=True),
    "unknown_accuracy": Metric("Unknown accuracy", _compute_unknown_accuracy, needs_unknown_classes=True),
    "class_accuracy": Metric("Class accuracy", lambda run: compute_mean_recall(run.is_correct, run.labels)),
    "h_score": Metric(
        "H-score",
        lambda run: compute_h_score(run.is_correct, run.labels),
        needs_known_classes=True,
        needs_unknown_classes=True,
    ),
    "auroc": Metric("AUROC", _compute_auroc, needs_known_classes=True, needs_unknown_classes=True),
    "ucr": Metric("UCR", _compute_ucr, needs_known_classes=True),
}
METRICS = {name: metric.label for name, metric in METRIC_REGISTRY.items()}
OPEN_SET_METRICS = tuple(name for name, metric in METRIC_REGISTRY.items() if metric.needs_unknown_classes)
# The labels of the metrics in `analysis.label_free`, which are computed for a pool of runs.
LABEL_FREE_METRICS = {"consensus": "Consensus (no labels)", "cluster_agreement": "Cluster agreement (no labels)"}
METRIC_NAMES = METRICS | LABEL_FREE_METRICS

# The prefix of a score's column, for each part of the target.
PARTS = {"all": "", "select": "select_", "test": "test_"}
SCORE_COLUMNS = [prefix + name for prefix in PARTS.values() for name in ("score", *METRICS)]
SCORE_COLUMNS += ["label_free_score", "rejected", "mined", "mined_unknown", "mined_purity"]
# The columns that are computed for each point of a learning curve.
CURVE_METRIC_COLUMNS = [*(PARTS[part] + name for part in ("all", "test") for name in METRICS), "rejected"]
# The columns of runs.csv that are neither axes, settings nor scores. Only the ID_COLUMNS precede the settings.
ID_COLUMNS = ("run", "cell", "configuration")
BOOKKEEPING_COLUMNS = (
    *ID_COLUMNS,
    *("unscaled_lr", "seed", "phase", "trial", "proposer", "first_rung_score", "varied"),
    *("status", "steps_done", "train_seconds", "run_precision", "metric", "run_threshold"),
)


@dataclass(frozen=True)
class GroundTruth:
    """The target's labels, and its split into a select part and a test part. The field names are stored keys."""

    labels: NDArray[np.int64]  # an index into the source classes, UNKNOWN or UNSCORED
    select: NDArray[np.bool_]  # the select part; the other scored images are the test part

    def get_mask(self, part: str) -> NDArray[np.bool_]:
        """Return the mask of `part`, which is a key of PARTS. An UNSCORED image is in no part."""
        is_scored: NDArray[np.bool_] = self.labels != UNSCORED
        return {"all": is_scored, "select": self.select, "test": is_scored & ~self.select}[part]


def build_ground_truth(
    classes: NDArray[np.str_],
    known: tuple[str, ...],
    select_fraction: float,
    unscored: NDArray[np.bool_] | None = None,
) -> GroundTruth:
    """Convert each image's class name in `classes` to an index into `known`, and split the images.

    The first `select_fraction` of each class is the select part. A class of two or more images is in both parts.
    If the test part would have no known image, or none of the unknown ones, its scores would be undefined. Every
    scored image is then in the select part.
    """
    class_to_index = {name: index for index, name in enumerate(known)}
    names, groups = np.unique(classes, return_inverse=True)
    labels = np.array([class_to_index.get(name, UNKNOWN) for name in names.tolist()], np.int64)[groups]
    if unscored is not None:
        labels[unscored] = UNSCORED
    is_scored, is_known, is_unknown = labels != UNSCORED, labels >= 0, labels == UNKNOWN

    # A class of one image cannot be split, so such classes are pooled.
    is_singleton = np.bincount(groups[is_scored], minlength=len(names))[groups] == 1
    groups[is_unknown & is_singleton] = len(names)
    if is_unknown.any() and is_singleton[is_known].all():
        groups[is_known] = len(names) + 1

    is_select = np.zeros(len(classes), bool)
    for group in np.unique(groups[is_scored]):
        indices = np.flatnonzero(is_scored & (groups == group))
        is_select[indices[: max(1, min(round(select_fraction * len(indices)), len(indices) - 1))]] = True
    if select_fraction == 1 or any(mask.any() and is_select[mask].all() for mask in (is_known, is_unknown)):
        return GroundTruth(labels, is_scored)
    return GroundTruth(labels, is_select)


def compute_predictions(
    logits: NDArray[np.float32], unknown_scores: NDArray[np.float32], threshold: float
) -> NDArray[np.int64]:
    return np.where(unknown_scores > threshold, UNKNOWN, logits.argmax(1))


def compute_metrics(
    logits: NDArray[np.float32], unknown_scores: NDArray[np.float32], threshold: float, labels: NDArray[np.int64]
) -> dict[str, float]:
    """Return each metric that is defined for these images, in percent."""
    if len(labels) == 0:
        return {}
    is_known, is_class_correct = labels != UNKNOWN, logits.argmax(1) == labels
    is_correct = np.where(unknown_scores > threshold, ~is_known, is_class_correct)
    run = LabeledPredictions(logits, unknown_scores, labels, is_known, is_correct, is_class_correct)
    has_known, has_unknown = run.is_known.any(), not run.is_known.all()
    return {
        name: 100 * metric.compute(run)
        for name, metric in METRIC_REGISTRY.items()
        if (has_known or not metric.needs_known_classes) and (has_unknown or not metric.needs_unknown_classes)
    }


def compute_scores(
    logits: NDArray[np.float32],
    unknown_scores: NDArray[np.float32],
    threshold: float,
    ground_truth: GroundTruth | None,
    mined: NDArray[np.bool_] | None = None,
) -> dict[str, float]:
    """Return the metrics of each part of the target, and the rejection and mining statistics, by column name.

    `ground_truth` describes the last rows of `logits`: the held-out images if there are any, or else all rows.
    """
    scores = {"rejected": 100 * float((unknown_scores > threshold).mean())}
    if mined is not None:
        scores["mined"] = int(mined.sum())
    if ground_truth is None:
        return scores
    labels = ground_truth.labels
    if mined is not None and len(mined) == len(logits):  # no image is held out, so `labels` aligns with `mined`
        scores["mined_unknown"] = int((labels[mined] == UNKNOWN).sum())
        if scored_count := int((mined & ground_truth.get_mask("all")).sum()):
            scores["mined_purity"] = 100 * scores["mined_unknown"] / scored_count
    logits, unknown_scores = logits[-len(labels) :], unknown_scores[-len(labels) :]
    for part, prefix in PARTS.items():
        mask = ground_truth.get_mask(part)
        metrics = compute_metrics(logits[mask], unknown_scores[mask], threshold, labels[mask])
        scores |= {prefix + name: value for name, value in metrics.items()}
    return scores


def add_score_columns(scores: dict[str, float], metric: str | None, label_free_score: float) -> dict[str, float]:
    """Return `scores` with `label_free_score` and the `score` columns, which repeat the values of `metric`."""
    scores = scores | {"label_free_score": label_free_score}
    if metric in LABEL_FREE_METRICS:  # it is not split into parts, and selection uses it
        return scores | {"score": label_free_score, "select_score": label_free_score}
    return scores | {f"{prefix}score": scores.get(f"{prefix}{metric}", math.nan) for prefix in PARTS.values()}
