"""Dictionaries of named arrays: the format of checkpoints, outputs and a step's sampled inputs."""

from collections.abc import Mapping
from typing import Any, TypeVar

from numpy.typing import NDArray

T = TypeVar("T")
ArrayDict = dict[str, NDArray[Any]]


def add_prefix(prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    return {prefix + name: array for name, array in arrays.items()}


def filter_by_prefix(prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    """Return the entries whose name starts with `prefix`, with that prefix removed."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
