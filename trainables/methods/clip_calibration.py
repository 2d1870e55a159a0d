"""The temperature of `clip_distillation`'s teacher. It is fitted on the source, with half of the classes as unknown."""

import numpy as np
from numpy.typing import NDArray

from trainables.methods.clip_classifier import CLIP_TEMPERATURE
from trainables.runtime.rng import create_rng

Array = NDArray[np.floating]

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.001, 1.0
GRID_SIZE, GRID_LEVELS = 13, 3  # each level spans two intervals of the previous one; the last has a spacing of 1.6%
SPLIT_COUNT, BIN_COUNT, MAX_IMAGES = 16, 15, 8192


def fit_temperature(cosines: Array, labels: NDArray[np.int64]) -> float:
    """Return the temperature with the lowest mean calibration loss over random splits of the classes.

    A split needs two known classes and one other, so with two classes the result is CLIP's temperature.

    Args:
        cosines: Of each source image to each class's text embedding, N × K.
    """
    class_count = cosines.shape[1]
    if class_count < 3:
        return CLIP_TEMPERATURE
    rng = create_rng(0, "calibration")
    rows = rng.permutation(len(labels))[:MAX_IMAGES]
    cosines, labels = cosines[rows], labels[rows]
    classes = cosines.mean(0).argsort()  # this order does not depend on the classes' numbering
    splits = []
    for _ in range(SPLIT_COUNT):
        known_classes = rng.permutation(classes)[: max(2, (class_count - 1) // 2)]
        new_indices = np.full(class_count, -1)
        new_indices[known_classes] = np.arange(len(known_classes))
        splits.append((cosines[:, known_classes], new_indices[labels]))
    low, high = MIN_TEMPERATURE, MAX_TEMPERATURE
    for _ in range(GRID_LEVELS):  # the binning makes the loss discontinuous, which misleads a line search
        grid = np.geomspace(low, high, GRID_SIZE).tolist()
        losses = [sum(compute_calibration_loss(values / t, indices) for values, indices in splits) for t in grid]
        best = int(np.argmin(losses))
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, GRID_SIZE - 1)]
    return float(grid[best])


def compute_calibration_loss(logits: Array, labels: NDArray[np.int64]) -> float:
    """Return the sum of three terms. A label of −1 marks an image of none of the J classes of `logits`.

    They are the known images' cross-entropy and expected calibration error, and the others' mean confidence − 1/J.
    """
    logits = logits - logits.max(1, keepdims=True)
    confidences, is_known = 1 / np.exp(logits).sum(1), labels >= 0
    label_logits, known_confidences = logits[is_known, labels[is_known]], confidences[is_known]
    bins = np.minimum((known_confidences * BIN_COUNT).astype(int), BIN_COUNT - 1)
    bin_errors = np.bincount(bins, known_confidences - (label_logits == 0))
    known_loss = np.abs(bin_errors).sum() - (label_logits + np.log(known_confidences)).sum()
    unknown_loss = (confidences[~is_known] - 1 / logits.shape[1]).sum()
    return float(known_loss / max(is_known.sum(), 1) + unknown_loss / max((~is_known).sum(), 1))
