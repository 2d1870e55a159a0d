"""Parses and applies `--set` overrides, which take precedence over the top level, the grid and the search."""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any

from study.config.exclusions import find_unmatched_key, is_same_label
from study.config.merge import ALTERNATIVES, get_base_name, get_equivalent_names, wrap_in_list
from study.config.schema import StudyConfig, StudySettings, matches_method
from study.config.yaml_io import parse_yaml
from trainables.data.catalog import list_domain_pairs
from trainables.errors import InputError, prefix_errors


def parse_overrides(assignments: Iterable[str], option: str = "--set") -> dict[str, Any]:
    """Parse `KEY=VALUE` strings, whose values are YAML. `option` is the flag that error messages name."""
    overrides = {}
    for assignment in assignments:
        with prefix_errors(f"{option} {assignment}"):
            key, separator, value = assignment.partition("=")
            if not separator or not key.strip() or not value.strip():
                raise InputError("write it as KEY=VALUE")
            overrides[key.strip()] = parse_yaml(value)
    return overrides


def apply_overrides(document: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `document` with `overrides` applied, and without references to the cells that they remove."""
    result = copy.deepcopy(dict(document))
    for key, value in overrides.items():
        with prefix_errors(f"--set {key}"):
            if key.partition(".")[0] in StudyConfig.model_fields:
                _assign_dotted_key(result, key, value)
            else:
                _override_setting(result, key, value)
    if isinstance(rules := result.get("exclude"), list) and "exclude" not in overrides:
        # Drop a rule that only matched removed cells. A rule that never matched stays, and is rejected later.
        result["exclude"] = [
            rule
            for rule in rules
            if not isinstance(rule, dict) or find_unmatched_key(rule, document) or not find_unmatched_key(rule, result)
        ]
    if isinstance(search := result.get("search"), dict) and isinstance(search.get("across"), list):
        removed_names = [axis for axis in document.get("grid") or [] if axis not in (result.get("grid") or [])]
        search["across"] = [axis for axis in search["across"] if axis not in removed_names]
    if isinstance(search, dict) and not any(key.startswith("search.method_spaces") for key in overrides):
        _remove_stale_method_spaces(search, list_method_references(document), list_method_references(result))
    if isinstance(report := result.get("report"), dict) and not any(key.startswith("report") for key in overrides):
        _remove_stale_report_names(report, document, result)
    return result


def list_method_references(document: Mapping[str, Any]) -> list[str]:
    """Return the values of `method` that the cells of a study file can have, including the default."""
    grid = document["grid"] if isinstance(document.get("grid"), dict) else {}
    references = [document.get("method") or StudySettings.method]
    for name, axis in grid.items():
        if isinstance(axis, dict):
            values = [preset.get("method") if isinstance(preset, dict) else None for preset in axis.values()]
        else:
            values = wrap_in_list(axis) if name == "method" else []
        if any(values):
            references = values if all(values) else references + values
    return [reference for reference in references if isinstance(reference, str)]


def _remove_stale_method_spaces(search: dict[str, Any], original_methods: list[str], methods: list[str]) -> None:
    """Remove the ranges of the methods that the overrides removed. A key that never matched is rejected later."""
    if isinstance(spaces := search.get("method_spaces"), dict):
        search["method_spaces"] = {
            key: ranges
            for key, ranges in spaces.items()
            if any(matches_method(str(key), method) for method in methods)
            or not any(matches_method(str(key), method) for method in original_methods)
        }


def _remove_stale_report_names(
    report: dict[str, Any], original_document: Mapping[str, Any], updated_document: Mapping[str, Any]
) -> None:
    """Remove from `report` the axes and labels that the overrides removed from the grid."""

    def list_grid_names(document: Mapping[str, Any]) -> set[str]:
        grid = document.get("grid")
        names: list[Any] = []
        if isinstance(grid, dict):
            for name, axis in grid.items():
                names += [name, *axis] if isinstance(axis, list | dict) else [name, axis]
        return set(map(str, names))

    removed_names = list_grid_names(original_document) - list_grid_names(updated_document)
    for key in ("rows", "columns", "baseline"):
        if isinstance(value := report.get(key), dict):
            report[key] = {
                name: baseline for name, baseline in value.items() if not {name, str(baseline)} & removed_names
            }
        elif isinstance(value, list):
            report[key] = [name for name in value if str(name) not in removed_names]
        elif str(value) in removed_names:
            del report[key]
    if isinstance(labels := report.get("labels"), dict):
        report["labels"] = {name: label for name, label in labels.items() if name not in removed_names}


def _assign_dotted_key(block: dict[str, Any], key: str, value: Any, *, parent: str = "") -> None:
    """Assign `value` to a nested key such as `search.trials`, in place. None deletes the key.

    `parent` is the key of `block`, or `space` for any block of ranges.
    """
    head, dot, remainder = key.partition(".")
    if parent == "method_spaces" and (match := re.fullmatch(r"(.*\.py:\w+)(\.?)(.*)", key)):
        head, dot, remainder = match.groups()
    if not dot or key in block or (parent == "grid" and get_base_name(key) == "classes"):
        if parent == "space" and value is not None:
            block.pop(ALTERNATIVES.get(key, ""), None)
        block[key] = value
        if value is None:
            del block[key]
    elif value is not None or head in block:
        has_ranges = head in ("space", "sensitivity") or parent == "method_spaces"
        if block.get(head) is None:
            block[head] = {}
        elif has_ranges and isinstance(names := block[head], list | str):
            block[head] = dict.fromkeys([names] if isinstance(names, str) else map(str, names), "default")
        if not isinstance(block[head], dict):
            raise InputError(f"{head} is not a block, so it has no key {remainder}")
        _assign_dotted_key(block[head], remainder, value, parent="space" if has_ranges else head)


def _override_setting(document: dict[str, Any], key: str, value: Any) -> None:
    """Set the run setting `key` to `value` in every cell, by removing it from the grid, presets and search."""
    grid, search = (block if isinstance(block := document.get(name), dict) else {} for name in ("grid", "search"))
    is_new_pair_axis = key == "pair" and (isinstance(value, list) or value in list(list_domain_pairs()))
    if key in grid and not is_new_pair_axis:
        _collapse_axis(grid, key, value)
        return
    if key in ("source", "target") and isinstance(pairs := grid.get("pair"), dict):
        grid["pair"] = {
            label: pair
            for label, pair in pairs.items()
            if isinstance(pair, dict) and is_same_label(pair.get(key), value)
        }
        if grid["pair"]:
            document[key] = value  # applies if a later override removes the axis
            return
        del grid["pair"]
    presets = [preset for axis in grid.values() if isinstance(axis, dict) for preset in axis.values()]
    replaced_names = get_equivalent_names(key)
    if key != get_base_name(key):  # one part of `classes`; the other parts are unchanged
        replaced_names.remove("classes")
        for settings in (*presets, *({"classes": item} for item in grid.get("classes") or [])):
            if isinstance(settings, dict) and isinstance(settings.get("classes"), dict):
                _assign_dotted_key(settings, key, value)
    method_spaces, trials = search.get("method_spaces"), search.get("initial_trials")
    search_blocks = [search.get("space"), *wrap_in_list(trials)]
    if isinstance(method_spaces, dict):
        search_blocks += method_spaces.values()
    for block in (grid, *search_blocks, *presets):
        if isinstance(block, dict | list):
            names = [name for name in block if isinstance(name, str) and {name, get_base_name(name)} & replaced_names]
            for name in names:
                if isinstance(block, dict):
                    del block[name]
                else:
                    block.remove(name)
    if value is not None:
        document.pop(ALTERNATIVES.get(get_base_name(key), ""), None)
    _assign_dotted_key(document, key, value)


def _collapse_axis(grid: dict[str, Any], name: str, value: Any) -> None:
    """Reduce the axis `name` to the single value or preset `value`. None removes the axis."""
    if value is None:
        del grid[name]
    elif isinstance(axis := grid[name], dict) and not isinstance(value, dict):
        grid[name] = {label: preset for label, preset in axis.items() if is_same_label(label, value)}
        if not grid[name]:
            raise InputError(f"the axis {name} has no preset {value}; its presets are {', '.join(axis)}")
    else:
        grid[name] = [value]
