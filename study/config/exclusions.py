"""Matches the rules of `exclude` against a cell's axis labels and settings."""

from collections.abc import Mapping
from typing import Any

from study.config.merge import wrap_in_list
from trainables.data.class_names import normalize_name


def is_same_label(first: object, second: object) -> bool:
    """Compare labels as text. `amazon->dslr` matches `amazon → dslr`, and the number 1 matches a preset named "1"."""
    if isinstance(first, list) and isinstance(second, list):  # pooled sources, which have no order
        return sorted(map(str, first)) == sorted(map(str, second))
    if isinstance(first, str) and "→" in first:
        return normalize_name(first) == normalize_name(str(second).replace("->", "→"))
    return first == second or str(first) == str(second)


def matches_rule(rule: Mapping[str, Any], labels: Mapping[str, Any], raw_settings: Mapping[str, Any]) -> bool:
    """Return whether every key of `rule` matches a label or a setting. A list in `rule` matches any of its values."""
    return all(_has_value(labels, key, value) or _has_value(raw_settings, key, value) for key, value in rule.items())


def find_unmatched_key(rule: Mapping[str, Any], document: Mapping[str, Any]) -> str | None:
    """Return the first key of `rule` whose value appears nowhere in `document`, or None."""
    blocks = [document]
    if isinstance(grid := document.get("grid"), dict):
        for name, axis in grid.items():
            if isinstance(axis, dict):
                blocks += [{name: label} for label in axis]
                blocks += [preset for preset in axis.values() if isinstance(preset, dict)]
            else:
                blocks += [{name: label} for label in wrap_in_list(axis)]
    for key, value in rule.items():
        if not any(_has_value(block, key, value) for block in blocks):
            return key
    return None


def _has_value(block: Mapping[str, Any], key: str, expected: Any) -> bool:
    return key in block and any(is_same_label(block[key], value) for value in wrap_in_list(expected))
