"""Merges layers of raw settings, such as the top level, a cell's axis values and a trial's values."""

from collections.abc import Mapping
from typing import Any

from trainables.errors import InputError

RawSettings = dict[str, Any]

# Both settings of a pair specify the same quantity. Either one in a later layer replaces both in earlier layers.
_ALTERNATIVE_PAIRS = {"steps": "images_seen", "rho": "rho_fraction", "setting": "classes"}
ALTERNATIVES = _ALTERNATIVE_PAIRS | {second: first for first, second in _ALTERNATIVE_PAIRS.items()}

# The settings that define the task, as opposed to the method and its training.
TASK_SETTINGS = (
    *("source", "target", "target_labels", "setting", "classes"),
    *("match_classes", "unlabeled_target", "class_level", "label_conflicts", "max_images_per_class"),
)


def wrap_in_list(value: Any) -> list[Any]:
    """Return the items of a value that is either a list or a single item, such as `source` or an axis."""
    return list(value) if isinstance(value, list | tuple) else [value]


def get_equivalent_names(name: str) -> set[str]:
    """Return `name`, its base name and its alternative: the names that conflict with it."""
    base_name = get_base_name(name)
    return {name, base_name, ALTERNATIVES.get(base_name, base_name)}


def get_base_name(name: str) -> str:
    """Return `classes` for a dotted key such as `classes.unknown`, and otherwise `name`."""
    return "classes" if name.startswith("classes.") else name


def merge_settings(*layers: Mapping[str, Any]) -> RawSettings:
    """Merge `layers` in order. A later value overrides an earlier one, and None resets a setting to its default."""
    result: RawSettings = {}
    for layer in layers:
        # Dotted keys come last, because they update the `classes` of their layer.
        for name, value in sorted(layer.items(), key=lambda item: "." in item[0]):
            if name != get_base_name(name):
                previous_classes = result.get("classes")
                if not isinstance(previous_classes, dict):
                    previous_classes = {}
                name, value = "classes", previous_classes | {name.partition(".")[2]: value}
            if value is None:
                result.pop(name, None)
                continue
            if layer.get(alternative := ALTERNATIVES.get(name, "")) is not None:
                raise InputError(f"{name} and {alternative} specify the same quantity; remove one of them")
            result.pop(alternative, None)
            result[name] = value
    return result
