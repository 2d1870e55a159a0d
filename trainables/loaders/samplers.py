"""The samplers of each step's source and target indices. A batch depends only on the seed and the step."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from trainables.runtime.rng import create_rng


class BalancedSampler:
    """A sampler of source images with replacement, in which every class is equally likely."""

    def __init__(self, labels: NDArray[np.int64], seed: int) -> None:
        self._seed = seed
        self._indices_by_class = np.argsort(labels, kind="stable")
        _, self._starts, self._counts = np.unique(labels[self._indices_by_class], return_index=True, return_counts=True)

    def sample_batch(self, step: int, batch_size: int) -> NDArray[np.int64]:
        rng = create_rng(self._seed, "source", step)
        classes = rng.integers(len(self._counts), size=batch_size)
        positions: NDArray[np.int64] = self._starts[classes] + rng.integers(self._counts[classes])
        return self._indices_by_class[positions]


def sample_shuffled_batch(image_count: int, seed: int, step: int, batch_size: int) -> NDArray[np.int64]:
    """Return the target indices of `step`. Each epoch has a new permutation, and drops its incomplete last batch."""
    epoch, batch_index = divmod(step, image_count // batch_size)
    return _get_permutation(image_count, seed, epoch)[batch_index * batch_size : (batch_index + 1) * batch_size]


@lru_cache(maxsize=32)  # one entry for each run in the process
def _get_permutation(image_count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return create_rng(seed, "target", epoch).permutation(image_count)
