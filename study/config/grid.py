"""Parses the axes of `grid`, and expands them into cells."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from analysis.metrics import BOOKKEEPING_COLUMNS, SCORE_COLUMNS
from study.config.domains.names import assign_domain_names, join_source_names
from study.config.exclusions import matches_rule
from study.config.merge import (
    TASK_SETTINGS,
    RawSettings,
    get_base_name,
    get_equivalent_names,
    merge_settings,
    wrap_in_list,
)
from study.config.yaml_io import format_inline_yaml
from trainables.errors import InputError

MAX_CELLS = 20_000


@dataclass(frozen=True)
class GridAxis:
    """One key of `grid`: a list of values of one setting, or named presets of settings."""

    name: str
    points: list[tuple[Any, RawSettings]]  # (label, settings) pairs
    has_presets: bool

    @property
    def setting_names(self) -> list[str]:
        return list(dict.fromkeys(name for _, settings in self.points for name in settings))

    @property
    def is_task_axis(self) -> bool:
        """Whether the axis changes only the task, and no setting of the method or of training."""
        return bool(self.setting_names) and all(get_base_name(name) in TASK_SETTINGS for name in self.setting_names)


@dataclass(frozen=True)
class GridCell:
    """One combination of axis values, with its settings merged but not yet validated."""

    labels: dict[str, Any]  # by axis name
    raw_settings: RawSettings


def parse_axes(grid: Mapping[str, Any]) -> list[GridAxis]:
    sizes = [len(values) if isinstance(values, list | dict) else 1 for values in grid.values()]
    if (cell_count := math.prod(sizes)) > MAX_CELLS:
        raise InputError(
            f"the grid has {cell_count:,} cells, and the limit is {MAX_CELLS:,}; use `search` for some of the settings"
        )
    axes = [_parse_axis(name, values) for name, values in grid.items()]
    for first, second in itertools.permutations(axes, 2):
        for name in first.setting_names:
            if get_equivalent_names(name) & set(second.setting_names):
                raise InputError(f"{name} is set by two axes of the grid, {first.name} and {second.name}")
    return axes


def _parse_axis(name: str, values: Any) -> GridAxis:
    if values is None or values in ([], {}):
        raise InputError(f"grid.{name} is empty, but an axis needs at least one value")
    if name == "seeds" or name in BOOKKEEPING_COLUMNS or name in SCORE_COLUMNS:
        advice = "list seeds at the top level, as `seeds`" if name.startswith("seed") else "rename the axis"
        raise InputError(f"an axis cannot be called {name}; {advice}")
    if isinstance(values, dict) and (name != "classes" or all(isinstance(value, dict) for value in values.values())):
        for label, preset in values.items():
            if not isinstance(preset, dict | None):
                raise InputError(
                    f"grid.{name}.{label} is {format_inline_yaml(preset)}, but an axis is a list, or named presets "
                    "of settings"
                )
        return GridAxis(name, [(label, preset or {}) for label, preset in values.items()], has_presets=True)
    value_list = wrap_in_list(values)
    has_pools = name == "source" and any(isinstance(value, list) for value in value_list)
    labels = _label_sources(value_list) if has_pools else list(map(_label_value, value_list))
    if len(set(labels)) < len(labels):
        raise InputError(f"grid.{name} is {format_inline_yaml(value_list)}, but no value may be repeated")
    # An absolute path is labeled by its file name, unless that makes two labels equal.
    file_names = [
        Path(label).name if isinstance(label, str) and Path(label).is_absolute() else label for label in labels
    ]
    labels = file_names if len(set(file_names)) == len(file_names) else labels
    return GridAxis(
        name, [(label, {name: value}) for label, value in zip(labels, value_list, strict=True)], has_presets=False
    )


def _label_value(value: Any) -> Any:
    return value if isinstance(value, str | int | float) else format_inline_yaml(value)


def _label_sources(values: list[Any]) -> list[Any]:
    """Return labels such as `a` and `a + b`."""
    pools = [list(map(str, wrap_in_list(value))) for value in values]
    names = assign_domain_names({source for pool in pools for source in pool})
    return [join_source_names(names[source] for source in pool) for pool in pools]


def build_grid_cells(
    top_level_settings: RawSettings,
    axes: list[GridAxis],
    exclude: list[RawSettings],
    warn: Callable[[str], None] | None = None,
) -> list[GridCell]:
    """Return the product of `axes`, without the cells that `exclude` matches or whose source is their target."""
    cells = []
    for points in itertools.product(*(axis.points for axis in axes)):
        labels = {axis.name: label for axis, (label, _) in zip(axes, points, strict=True)}
        raw_settings = merge_settings(top_level_settings, *(settings for _, settings in points))
        if not any(matches_rule(rule, labels, raw_settings) for rule in exclude):
            cells.append(GridCell(labels, raw_settings))
    if not cells:
        raise InputError("exclude leaves no cell; remove or restrict one of its rules")
    valid_cells = [cell for cell in cells if not _is_source_also_target(cell.raw_settings)]
    if not valid_cells:
        return cells  # loading the task raises the error
    if warn and (omitted_count := len(cells) - len(valid_cells)):
        warn(f"Cells whose source is also their target are left out: {omitted_count:,} of the grid's {len(cells):,}.")
    return valid_cells


def _is_source_also_target(settings: RawSettings) -> bool:
    return "source" in settings and settings.get("target") in wrap_in_list(settings["source"])
