"""Validates `search.method_spaces`, and merges a method's ranges over those of `search.space`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from search_spaces.built_in import SEARCH_SUBSTITUTES
from study.config.merge import RawSettings, get_equivalent_names
from study.config.schema import SearchConfig, StudySettings, matches_method
from study.config.validation import get_field_names
from study.config.yaml_io import format_inline_yaml
from study.planning.configuration import Configuration
from study.planning.method_loader import MethodLoader
from study.planning.search_space import build_default_ranges
from trainables.errors import InputError, format_suggestion

if TYPE_CHECKING:
    from study.planning.plan import Cell


def check_method_space_names(
    search: SearchConfig, references: Iterable[str], method_loader: MethodLoader, grid_names: set[str]
) -> None:
    """Reject a key that is none of the methods in `references`, and a setting that its method cannot search."""
    methods = {reference: method_loader.load_method(reference) for reference in references}
    for key, ranges in search.method_spaces.items():
        if not (matches := [method for reference, method in methods.items() if matches_method(key, reference)]):
            raise InputError(
                f"search.method_spaces.{key} is {format_inline_yaml(ranges)}, but {key} is not a method of this study"
                f"{format_suggestion(key, [Path(reference).name for reference in methods])}"
            )
        valid_names = get_field_names(StudySettings) | get_field_names(matches[0].method_class.Settings)
        for name, raw_range in ranges.items():
            prefix = _format_range_key(key, name, raw_range)
            if name not in valid_names:
                raise InputError(f"{prefix}, but {key} has no setting {name}{format_suggestion(name, valid_names)}")
            if get_equivalent_names(name) & grid_names:
                raise InputError(f"{prefix}, but {name} is also in the grid; remove it from one of them")


def merge_ranges(
    search: SearchConfig, base: Configuration, raw_settings: RawSettings
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a cell's raw ranges, and for each the key of the block in which the study file would change it."""
    reference = raw_settings.get("method", StudySettings.method)
    if search.space is None:  # adding a range to `search.space` would remove the other default ranges
        ranges: dict[str, Any] = build_default_ranges(base, raw_settings)
        keys = [key for key in search.method_spaces if matches_method(key, reference)] or [Path(reference).name]
        block_names = dict.fromkeys(ranges, f"search.method_spaces.{keys[-1]}")
    else:
        ranges, block_names = dict(search.space), dict.fromkeys(search.space, "search.space")
    for key, method_ranges in search.method_spaces.items():
        if matches_method(key, reference):
            replaced_names = {other for name in method_ranges for other in get_equivalent_names(name) - {name}}
            ranges = {name: value for name, value in ranges.items() if name not in replaced_names} | method_ranges
            block_names |= dict.fromkeys(method_ranges, f"search.method_spaces.{key}")
    return ranges, block_names


def group_searched_cells(search: SearchConfig, cells: Iterable["Cell"]) -> dict[object, list["Cell"]]:
    """Return the cells that have a search space, by their `SearchConfig.get_search_labels`."""
    groups: dict[object, list[Cell]] = {}
    for cell in cells:
        if cell.space:
            groups.setdefault(search.get_search_labels(cell.labels), []).append(cell)
    return groups


def check_method_spaces_are_used(search: SearchConfig, cells: Sequence["Cell"]) -> None:
    """Reject a range that has no effect, or that differs between cells that share one search."""
    cells_by_search = group_searched_cells(search, cells)
    for key, ranges in search.method_spaces.items():
        method_cells = [
            cell for cell in cells if matches_method(key, cell.raw_settings.get("method", StudySettings.method))
        ]
        for name, raw_range in ranges.items():
            prefix, names = _format_range_key(key, name, raw_range), {name, SEARCH_SUBSTITUTES.get(name, name)}
            if method_cells and not any(names & cell.space.keys() for cell in method_cells):
                raise InputError(f"{prefix}, but {key} does not use {name} with these settings")
            for cell in method_cells:
                for other in cells_by_search.get(search.get_search_labels(cell.labels), []):
                    if _has_other_range(other, cell, names & cell.space.keys()):
                        raise InputError(
                            f"{prefix}, but {other.base.method_label} has another range, and search.across makes both "
                            f"share one search; move {name} to search.space, or remove that axis from search.across"
                        )


def _has_other_range(other: "Cell", cell: "Cell", names: Iterable[str]) -> bool:
    """Cells of one method differ only in the batch sizes that fit their data, which a shared search resolves."""
    return other.base.method_label != cell.base.method_label and any(
        name in other.base.values and other.space.get(name) != cell.space[name] for name in names
    )


def _format_range_key(key: str, name: str, raw_range: object) -> str:
    return f"search.method_spaces.{key}.{name} is {format_inline_yaml(raw_range)}"
