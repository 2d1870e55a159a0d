"""Builds a cell's Optuna distributions from the ranges in `search.space` and `sensitivity`."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from itertools import product
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from search_spaces.built_in import DEFAULT_SPACE, SEARCH_SUBSTITUTES, get_built_in_range
from search_spaces.sampling import list_grid_values
from study.config.merge import TASK_SETTINGS, RawSettings, get_equivalent_names, merge_settings
from study.config.schema import IntervalConfig
from study.config.validation import validate_setting
from study.config.yaml_io import format_inline_yaml
from study.planning.configuration import Configuration, ConfigurationResolver
from trainables.errors import InputError, prefix_errors

SearchSpace = dict[str, BaseDistribution]


def iter_range_bounds(*spaces: SearchSpace) -> Iterator[RawSettings]:
    """Yield `{name: value}` for both bounds of each numeric range, and for every choice of a categorical one."""
    for space in spaces:
        for name, distribution in space.items():
            for value in list_grid_values(distribution, 2):
                yield {name: value}


def iter_size_corners(space: SearchSpace) -> Iterator[RawSettings]:
    """Yield every combination of the bounds of the settings that determine a run's memory.

    A trial changes all settings at once, so the largest run is at one of these corners.
    """
    names = [name for name in ("backbone", "image_size", "batch_size") if name in space]
    if len(names) > 1:
        for values in product(*(list_grid_values(space[name], 2) for name in names)):
            yield dict(zip(names, values, strict=True))


def dump_range(distribution: BaseDistribution) -> list[Any] | dict[str, Any]:
    """Return `distribution` in the format of the study file."""
    if isinstance(distribution, CategoricalDistribution):
        return list(distribution.choices)
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    return {"low": distribution.low, "high": distribution.high} | ({"log": True} if distribution.log else {})


def get_declared_ranges(settings_class: type) -> dict[str, Any]:
    """Return the ranges that a method declares with `setting(low=..., high=...)` or `setting(choices=...)`."""
    return {field.name: field.metadata["range"] for field in fields(settings_class) if field.metadata.get("range")}


def build_default_ranges(base: Configuration, raw_settings: RawSettings) -> dict[str, str]:
    """Return the `search.space` to use when the study file has none.

    It has the settings of `DEFAULT_SPACE` and those with a declared range, except any that the method does not use
    or that `raw_settings` fixes.
    """
    names = [name for name in DEFAULT_SPACE if _get_built_in_distribution(name, base)]
    names += get_declared_ranges(base.method.Settings)
    return {
        name: "default"
        for name in names
        if name in base.values.keys() - base.ineffective_settings
        and not get_equivalent_names(name) & raw_settings.keys()
    }


def build_cell_space(
    ranges: Mapping[str, Any],
    block_names: Mapping[str, str],
    base: Configuration,
    raw_settings: RawSettings,
    resolver: ConfigurationResolver,
) -> SearchSpace:
    """Return the distributions of the `ranges` that affect this cell, after validating every bound and choice.

    Args:
        block_names: The key of the block that has each range, such as `search.space`, for error messages.
    """
    space: SearchSpace = {}
    keys = {}  # by the names of `space`
    optimizers = _list_searched_optimizers(ranges, block_names, base)
    for name, raw_range in ranges.items():
        with prefix_errors(key := f"{block_names[name]}.{name}"):
            if name in (*TASK_SETTINGS, "method"):
                raise InputError(f"different tasks or methods are compared in a grid; move {name} to `grid`")
            if settings_class := base.find_settings_class(name):
                name, distribution = _parse_distribution(name, raw_range, settings_class, base, optimizers)
                if duplicates := get_equivalent_names(name) & space.keys():
                    raise InputError(f"{min(duplicates)} already has a range for the same quantity; remove one of them")
                space[name], keys[name] = distribution, key
    used_names = set(base.values)
    for bound in iter_range_bounds(space):
        with prefix_errors(keys[next(iter(bound))]):
            used_names |= resolver.resolve_settings(merge_settings(raw_settings, bound)).values.keys()
    return {name: distribution for name, distribution in space.items() if name in used_names}


def _list_searched_optimizers(
    ranges: Mapping[str, Any], block_names: Mapping[str, str], base: Configuration
) -> Collection[object]:
    """Return the optimizers that trials combine with the other ranges. A sensitivity sweep combines none."""
    if block_names.get("optimizer", "sensitivity") == "sensitivity" or base.method.Settings.is_shadowed("optimizer"):
        return ()
    with prefix_errors(f"{block_names['optimizer']}.optimizer"):
        _, distribution = _parse_distribution("optimizer", ranges["optimizer"], base.method.Settings, base)
    return list_grid_values(distribution)


def _get_built_in_distribution(
    name: str, base: Configuration, optimizers: Collection[object] = ()
) -> BaseDistribution | None:
    """A setting that a custom method adds has no built-in range, even if a built-in setting has the same name."""
    settings = base.build_run_spec(0).settings
    if settings.is_shadowed(name):
        return None
    method_modules = [
        settings_class.__module__.removeprefix("trainables.methods.")
        for settings_class in base.method.Settings.__mro__
        if settings_class.__module__.startswith("trainables.methods.")
    ]
    return get_built_in_range(
        method_modules,
        name,
        base.task.min_domain_size,
        optimizers=optimizers or [settings.get_recipe().optimizer],
        steps=settings.steps,
    )


def _parse_distribution(
    name: str, raw_range: Any, settings_class: type, base: Configuration, optimizers: Collection[object] = ()
) -> tuple[str, BaseDistribution]:
    """Return the name of the setting to vary, which may be a substitute for `name`, and its distribution."""
    if raw_range in ("default", None):
        raw_range = get_declared_ranges(settings_class).get(name)
    if raw_range is None:
        name = SEARCH_SUBSTITUTES.get(name, name)
        if (distribution := _get_built_in_distribution(name, base, optimizers)) is None:
            raise InputError("no built-in range applies; specify a list of values, or {low: ..., high: ...}")
        return name, distribution
    if isinstance(raw_range, dict):
        interval = IntervalConfig.from_mapping(raw_range)
        low, high = (validate_setting(settings_class, name, bound) for bound in (interval.low, interval.high))
        if type(low) not in (int, float):
            raise InputError(f"{name} is not numeric, so its range should be a list of values")
        distribution_class = IntDistribution if isinstance(low, int) else FloatDistribution
        return name, distribution_class(low, high, log=interval.log)
    if not isinstance(raw_range, list) or not raw_range:
        raise InputError(
            f"the range is {format_inline_yaml(raw_range)}, but it should be default, a list of values, "
            "or {low: ..., high: ...}"
        )
    choices = [validate_setting(settings_class, name, value) for value in raw_range]
    if len(set(choices)) < len(choices):
        raise InputError(f"the range is {format_inline_yaml(raw_range)}, but no value may be repeated")
    return name, CategoricalDistribution(choices)
