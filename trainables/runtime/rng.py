"""Random number generators that depend only on (seed, name, step).

Two methods with one seed therefore get the same batches and views, and a checkpoint needs no generator state.
Changing a `name` changes the random numbers, and so the results of existing runs.
"""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def create_rng(seed: int, name: str, step: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode()), step])


def seed_torch(seed: int, name: str, step: int = 0) -> None:
    """Seed torch's global generators, which weight initialization and dropout use."""
    derived_seed = int(create_rng(seed, name, step).integers(2**62))
    torch.default_generator.manual_seed(derived_seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(derived_seed)


def seed_global_generators(seed: int, name: str, step: int = 0) -> None:
    """Seed torch's generators, and those of `random` and NumPy, which a custom method may use."""
    seed_torch(seed, name, step)
    random.seed(derived_seed := torch.initial_seed())
    np.random.seed(derived_seed % 2**32)


@contextmanager
def fork_torch_rng(seed: int, name: str) -> Iterator[None]:
    """Seed torch for a block that builds modules on the CPU, so that adding a module changes no other's weights."""
    with torch.random.fork_rng(devices=[]):
        seed_torch(seed, name)
        yield
