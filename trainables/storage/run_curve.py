"""The content of a run's `curve.safetensors`: its intermediate predictions and mean losses. No result depends on it."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from trainables.storage.array_dict import ArrayDict, add_prefix, filter_by_prefix

MAX_LOSS_WINDOWS, MIN_LOSS_WINDOW_STEPS = 100, 10


class CurvePoint(NamedTuple):
    """The predictions for the S images of a run's subsample, after `step` steps."""

    step: int
    threshold: float  # the method's, at this step
    classes: NDArray[np.int32]  # S: the index of the largest logit
    unknown_scores: NDArray[np.float32]  # S


class MeanLosses(NamedTuple):
    """The mean of each loss term over consecutive windows of steps."""

    steps: NDArray[np.int64]  # the number of completed steps at the end of each window
    terms: ArrayDict  # NaN in a window that does not have the term


@dataclass(frozen=True)
class RunCurve:
    """What a run has recorded so far."""

    indices: NDArray[np.int64]  # of the subsample: into the held-out images if there are any, or else into the target
    points: list[CurvePoint]
    losses: MeanLosses

    def to_arrays(self) -> ArrayDict:
        columns = {name: np.array([getattr(point, name) for point in self.points]) for name in CurvePoint._fields}
        arrays = {"indices": self.indices, "loss_steps": self.losses.steps}
        return arrays | add_prefix("point/", columns) | add_prefix("loss/", self.losses.terms)

    @classmethod
    def from_arrays(cls, arrays: ArrayDict) -> Self:
        rows = zip(*(arrays[f"point/{name}"] for name in CurvePoint._fields), strict=True)
        points = [CurvePoint(int(step), float(threshold), *predictions) for step, threshold, *predictions in rows]
        return cls(arrays["indices"], points, MeanLosses(arrays["loss_steps"], filter_by_prefix("loss/", arrays)))


def compute_mean_losses(losses: ArrayDict, total_steps: int) -> MeanLosses:
    """Average the `losses` of each step so far. An incomplete window is omitted, so a mean never changes later."""
    window_steps = max(MIN_LOSS_WINDOW_STEPS, math.ceil(total_steps / MAX_LOSS_WINDOWS))
    starts = np.arange(0, total_steps, window_steps)
    end_steps = np.minimum(starts + window_steps, total_steps)
    end_steps = end_steps[end_steps <= min(map(len, losses.values()), default=0)]
    if not len(end_steps):
        return MeanLosses(end_steps, {})
    terms = {}
    for name, history in losses.items():
        values, window_starts = history[: end_steps[-1]].astype(np.float32), starts[: len(end_steps)]
        is_present = ~np.isnan(values)
        with np.errstate(invalid="ignore", over="ignore"):
            sums = np.add.reduceat(np.where(is_present, values, 0), window_starts)
            terms[name] = (sums / np.add.reduceat(is_present, window_starts, dtype=int)).astype(np.float32)
    return MeanLosses(end_steps, terms)
