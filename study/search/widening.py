"""Computes a wider, valid range for a setting whose best value is at a bound of its range."""

import math
from functools import lru_cache
from typing import Any, Literal

from optuna.distributions import CategoricalDistribution

from study.config.validation import get_setting_bounds
from study.config.yaml_io import format_inline_yaml
from study.planning.search_space import dump_range
from study.search.groups import SearchGroup

LOG_FACTOR = 3  # by which a bound of a log range moves
LINEAR_FRACTION = 0.5  # of a linear range's width, by which a bound moves


@lru_cache(maxsize=256)  # every update of a study's status asks again
def format_widening_overrides(group: SearchGroup, name: str, bound: Literal["low", "high"]) -> list[str]:
    """Return the `--set` assignments that move the range's `bound` outward, or [] if no such value is valid."""
    if (raw_range := _widen_range(group, name, bound)) is None:
        return []
    block_names = dict.fromkeys(cell.range_blocks[name] for cell in group.cells if name in cell.space)
    return [f"{block_name}.{name}={format_inline_yaml(raw_range)}" for block_name in block_names]


def _widen_range(group: SearchGroup, name: str, bound: Literal["low", "high"]) -> object:
    """Return the range in the study file's format. A list of values gets one more, at the spacing of its last two."""
    raw_range: Any = dump_range(group.space[name])
    is_list = isinstance(group.space[name], CategoricalDistribution)
    if is_list:
        end, neighbor = sorted(raw_range, reverse=bound == "high")[:2]
        target = end * end / neighbor if min(end, neighbor) > 0 else 2 * end - neighbor
    else:
        end, direction = raw_range[bound], 1 if bound == "high" else -1
        step = direction * LINEAR_FRACTION * (raw_range["high"] - raw_range["low"])
        target = end * LOG_FACTOR**direction if raw_range.get("log") else end + step
    minimum, maximum = _get_limits(group, name)
    target = min(max(target, minimum, 0 if end > 0 else -math.inf), maximum)
    for fraction in (1, 1 / 2, 1 / 4, 1 / 8):  # a limit may be exclusive, or depend on the data
        value = end + fraction * (target - end)
        value = round(value) if isinstance(end, int) else float(f"{value:.3g}")
        is_wider = value > end if bound == "high" else value < end
        is_on_scale = is_list or value > 0 or not raw_range.get("log")
        if is_wider and is_on_scale and group.get_identity(group.initial_settings | {name: value}) is not None:
            return sorted([*raw_range, value]) if is_list else raw_range | {bound: value}
    return None


def _get_limits(group: SearchGroup, name: str) -> tuple[float, float]:
    """Return the limits that the setting declares for its valid values."""
    settings_class = next(cell.base.find_settings_class(name) for cell in group.cells if name in cell.space)
    assert settings_class
    limits = get_setting_bounds(settings_class, name)
    return limits.get("ge", limits.get("gt", -math.inf)), limits.get("le", limits.get("lt", math.inf))
