"""Resolves `extends`, with which a study file or a preset inherits the run settings of another file."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from study.config.merge import TASK_SETTINGS, RawSettings, get_equivalent_names
from study.config.schema import StudyConfig
from study.config.selection_record import inherit_selection_records
from study.config.yaml_io import format_inline_yaml
from trainables.errors import InputError, prefix_errors

# The settings of a study's data and scale. A preset does not inherit those that the top level specifies, so that an
# exported configuration is compared on the same task and budget as the other presets.
TOP_LEVEL_PRECEDENCE_SETTINGS = {
    *TASK_SETTINGS,
    "steps",
    "images_seen",
    "backbone",
    "weights",
    "pretrained",
    "freeze",
    "image_size",
}
FileReader = Callable[[Path], Mapping[str, Any]]


def resolve_extends(document: Mapping[str, Any], read_parent: FileReader, inherited_names: set[str]) -> dict[str, Any]:
    """Return `document` with each `extends` replaced by the settings that it inherits.

    An inherited setting is overridden by the block's local keys. In a preset, it is also overridden by the other axes,
    and by the top level if it is in `TOP_LEVEL_PRECEDENCE_SETTINGS`.

    Args:
        read_parent: Returns the content of an extended file, with that file's `extends` already resolved.
        inherited_names: Receives the names of the settings that only extended files specify.
    """
    grid = document.get("grid")
    axes = grid if isinstance(grid, dict) else {}
    presets_by_axis = {
        name: [preset for preset in axis.values() if isinstance(preset, dict)]
        for name, axis in axes.items()
        if isinstance(axis, dict)
    }
    names_by_axis = {
        name: [key for preset in presets_by_axis[name] for key in preset] if name in presets_by_axis else [name]
        for name in axes
    }
    parents: list[Mapping[str, Any]] = []

    def inherit_settings(block: Mapping[str, Any], overriding_names: Collection[str]) -> RawSettings:
        local_settings = {key: value for key, value in block.items() if key != "extends"}
        if (parent_path := block.get("extends")) is None:
            return local_settings
        if not isinstance(parent_path, str):
            raise InputError(
                f"extends is {format_inline_yaml(parent_path)}, but it should be the path of one study file"
            )
        with prefix_errors(f"extends {parent_path}"):
            parents.append(parent := read_parent(Path(parent_path)))
            parent_settings = {key: value for key, value in parent.items() if key not in StudyConfig.model_fields}
        # A dotted key changes one part of `classes`, and inherits the others.
        overridden_names = {
            name for key in (*local_settings, *overriding_names) if "." not in key for name in get_equivalent_names(key)
        }
        target = local_settings.get("target", document.get("target"))
        if "target" in overridden_names and parent_settings.get("target") != target:
            overridden_names |= {"target_labels", "unlabeled_target"}  # they describe the extended file's target
        if "target" in overriding_names:  # a preset from a pilot study is compared on the other presets' images
            overridden_names.add("max_images_per_class")
        if "method" in overridden_names and local_settings.get("method") != parent_settings.get("method"):
            overridden_names.add("unlabeled_threshold")  # another method's unknown score can have another scale
        parent_settings = {key: value for key, value in parent_settings.items() if key not in overridden_names}
        inherited_names.update(parent_settings.keys() - {key for keys in names_by_axis.values() for key in keys})
        return parent_settings | local_settings

    result = inherit_settings(document, [])
    if presets_by_axis:
        result["grid"] = dict(axes)
    for name in presets_by_axis:
        overriding_names = [
            *(key for key in document if key in TOP_LEVEL_PRECEDENCE_SETTINGS),
            *(key for axis, keys in names_by_axis.items() if axis != name for key in keys),
        ]
        result["grid"][name] = {
            label: inherit_settings(preset, overriding_names) if isinstance(preset, dict) else preset
            for label, preset in axes[name].items()
        }
    return inherit_selection_records(result, parents)


def remove_settings(document: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return `document` without the settings in `names`, at the top level and in every preset."""

    def filter_block(block: Any) -> Any:
        return {key: value for key, value in block.items() if key not in names} if isinstance(block, dict) else block

    result: dict[str, Any] = filter_block(dict(document))
    if names and result.get("grid"):
        result["grid"] = {
            name: {label: filter_block(preset) for label, preset in axis.items()} if isinstance(axis, dict) else axis
            for name, axis in result["grid"].items()
        }
    return result
