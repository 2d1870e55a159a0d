"""Selects values from Optuna distributions: evenly spaced values, nearest values and Sobol points."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution


def list_grid_values(distribution: BaseDistribution, count: int = 5) -> list[Any]:
    """Return every choice, or up to `count` rounded values from low to high, evenly spaced on the range's scale."""
    if isinstance(distribution, CategoricalDistribution):
        return list(distribution.choices)
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    low, high = distribution.low, distribution.high
    interior_values = (np.geomspace if distribution.log else np.linspace)(low, high, count)[1:-1].tolist()
    rounded_values = [
        round(value) if isinstance(distribution, IntDistribution) else float(f"{value:.3g}")
        for value in interior_values
    ]
    return sorted({low, high, *(find_nearest_value(distribution, value) for value in rounded_values)})


def find_nearest_value(distribution: BaseDistribution, value: Any) -> Any:
    """Return `value` if `distribution` contains it, and otherwise the nearest value or the first choice."""
    if isinstance(distribution, CategoricalDistribution):
        choices: tuple[Any, ...] = distribution.choices
        if isinstance(value, int | float) and all(isinstance(choice, int | float) for choice in choices):
            return min(choices, key=lambda choice: abs(choice - value))
        return value if value in choices else choices[0]
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    return distribution.low if value is None else min(max(value, distribution.low), distribution.high)


def is_in_range(distribution: BaseDistribution, value: Any) -> bool:
    return bool(find_nearest_value(distribution, value) == value)


def is_logarithmic(distribution: BaseDistribution | None) -> bool:
    return isinstance(distribution, FloatDistribution | IntDistribution) and distribution.log


def compute_relative_position(distribution: BaseDistribution, value: Any) -> float | None:
    """Return the position of `value` on the range's scale, from 0 to 1.

    For a categorical distribution, return None unless it has at least three choices, all numeric.
    """
    if isinstance(distribution, CategoricalDistribution):
        numbers = sorted(number for number in distribution.choices if type(number) in (int, float))  # type: ignore[type-var]
        return numbers.index(value) / (len(numbers) - 1) if len(numbers) == len(distribution.choices) > 2 else None
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    low, high, value = (
        math.log(number) if distribution.log else number for number in (distribution.low, distribution.high, value)
    )
    return float((value - low) / (high - low))


def sample_sobol_point(space: Mapping[str, BaseDistribution], seed: int, index: int) -> dict[str, Any]:
    """Return the point at `index` of a scrambled Sobol sequence over `space`.

    Optuna's QMCSampler samples randomly until a trial has finished, so its points would depend on worker timing.
    """
    from scipy.stats import qmc

    fractions = qmc.Sobol(len(space), seed=seed).random_base2(index.bit_length())[index].tolist()
    return {
        name: _compute_quantile(distribution, fraction)
        for (name, distribution), fraction in zip(space.items(), fractions, strict=True)
    }


def _compute_quantile(distribution: BaseDistribution, fraction: float) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[int(fraction * len(distribution.choices))]
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    low, high = distribution.low, distribution.high
    value = low * (high / low) ** fraction if distribution.log else low + (high - low) * fraction
    return find_nearest_value(distribution, round(value) if isinstance(distribution, IntDistribution) else value)
