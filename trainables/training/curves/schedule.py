"""The steps at which a run predicts the target, and the images that it predicts. No timer influences either."""

from typing import NamedTuple

import numpy as np

from trainables.feed import Indices
from trainables.runtime.rng import create_rng

POINT_COUNT = 10  # including the evaluation after the last step
MIN_IMAGES, MAX_IMAGES = 32, 1024
COST_FRACTION = 0.025  # of the run's forward passes; the rest of the 5% limit is for each point's fixed cost


class CurveSchedule(NamedTuple):
    """The result of `plan_curve`."""

    steps: frozenset[int]  # each is above 0 and below the run's last step
    indices: Indices  # sorted


def plan_curve(*, steps: int, training_cost: int, min_interval: int, image_count: int, seed: int) -> CurveSchedule:
    """Return the largest subsample within the budget. A run that cannot afford MIN_IMAGES at each point has fewer.

    Runs with the same seed get prefixes of the same permutation, so their curves are paired.

    Args:
        training_cost: The cost of all steps, in forward passes of one image.
        min_interval: The minimum number of steps between two points.
        image_count: The number of images that the final evaluation scores.
    """
    image_budget = int(COST_FRACTION * (training_cost + image_count))
    sample_size = min(max(image_budget // (POINT_COUNT - 1), MIN_IMAGES), MAX_IMAGES, image_count)
    interval_count = min(POINT_COUNT, image_budget // sample_size + 1, steps // min_interval)
    return CurveSchedule(
        frozenset(steps * index // interval_count for index in range(1, interval_count)),
        np.sort(create_rng(seed, "curve").permutation(image_count)[:sample_size]),
    )
