"""Validates the entries of `search.initial_trials` against the search space of each cell."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from search_spaces.sampling import find_nearest_value, is_in_range
from study.config.merge import RawSettings, merge_settings
from study.config.validation import validate_setting
from study.config.yaml_io import format_inline_yaml
from study.planning.configuration import Configuration, ConfigurationResolver
from study.planning.search_space import SearchSpace, dump_range
from trainables.errors import InputError, format_suggestion, prefix_errors


def format_entry_key(index: int) -> str:
    return f"search.initial_trials[{index}]"


def parse_initial_trials(
    entries: Sequence[Mapping[str, Any]],
    space: SearchSpace,
    base: Configuration,
    raw_settings: RawSettings,
    resolver: ConfigurationResolver,
) -> list[RawSettings]:
    """Return the validated values of each entry, without the settings that `space` does not have."""
    trials = []
    defaults = {name: find_nearest_value(space[name], base.input_values.get(name)) for name in space}
    for index, entry in enumerate(entries):
        with prefix_errors(format_entry_key(index)):
            values = {
                name: validate_setting(base.find_settings_class(name), name, value)
                for name, value in entry.items()
                if name in space
            }
            if values and not find_value_outside(space, values):
                resolver.resolve_settings(merge_settings(raw_settings, defaults, values))
            trials.append(values)
    return trials


def find_value_outside(space: SearchSpace, values: RawSettings) -> str | None:
    """Return the name of a setting whose value is not in its range, if there is one."""
    return next((name for name, value in values.items() if not is_in_range(space[name], value)), None)


def check_entry_is_used(
    index: int,
    entry: Mapping[str, Any],
    cells: Sequence[tuple[str, SearchSpace, RawSettings]],
    add_warning: Callable[[str], None],
) -> None:
    """Reject an entry with a value that no search trains, and warn about each method that skips the entry.

    Args:
        cells: The method, the space, and the result of `parse_initial_trials` for this entry, of each cell.
    """
    key, used_names, skip_reasons = format_entry_key(index), set[str](), {}
    searched_names = {name for _, space, _ in cells for name in space}
    for name, value in entry.items():
        if name not in searched_names:
            raise InputError(
                f"{key}: {name} is {format_inline_yaml(value)}, but {name} is not in the search space"
                f"{format_suggestion(name, searched_names)}"
            )
    for method, space, values in cells:
        if outside_name := find_value_outside(space, values):
            skip_reasons[method] = (
                f"{outside_name} is {format_inline_yaml(entry[outside_name])}, but its range for {method} is "
                f"{format_inline_yaml(dump_range(space[outside_name]))}"
            )
        else:
            used_names |= values.keys()
    for reason in skip_reasons.values():
        if used_names != entry.keys():
            raise InputError(f"{key}: {reason}; change the value, or widen the range")
        add_warning(f"{key}: {reason}, so that search skips this trial.")
