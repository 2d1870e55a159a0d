"""The study file that produced a directory's results. Its `study.yaml` may have been edited since then."""

from pathlib import Path
from typing import Any

from study.config.yaml_io import format_yaml, read_yaml
from study.storage.manifest import Manifest
from study.storage.path_settings import PATH_SETTINGS
from study.storage.provenance import read_provenance


def format_executed_study(directory: Path, manifest: Manifest) -> str:
    """Return the study file as it was run, but with the current `report` block, which is the one that a report uses."""
    current_content, provenance = read_yaml(directory / "study.yaml"), read_provenance(directory)
    content = provenance.content if provenance else _restore_from_manifest(current_content, manifest)
    content = {key: value for key, value in content.items() if key != "report"}
    if "report" in current_content:
        content["report"] = current_content["report"]
    return (directory / "study.yaml").read_text("utf-8-sig") if content == current_content else format_yaml(content)


def _restore_from_manifest(current_content: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
    """Return `current_content` with the manifest's seeds, top-level settings and axes, other than axes of presets.

    This is the fallback for a directory that has no provenance file.
    """
    metadata, content = manifest.metadata, dict(current_content)
    entries = [entry for entry in manifest.entries if entry.phase in ("grid", "default")]
    grid_setting_names = {name.partition(".")[0] for axis in metadata.axes for name in axis.settings}
    for name in metadata.settings.keys() - grid_setting_names - {*PATH_SETTINGS, "classes"}:
        values = [entry.raw_settings[name] for entry in entries if name in entry.raw_settings]
        if values:
            content[name] = values[0]
        elif any(name in entry.values for entry in entries):
            content.pop(name, None)
    if isinstance(grid := content.get("grid"), dict):
        content["grid"] = grid = {axis.name: grid.get(axis.name) for axis in metadata.axes}
        for axis in metadata.axes:
            if axis.settings == [axis.name] and all(axis.name in entry.raw_settings for entry in entries):
                values_by_text = {
                    str(entry.raw_settings[axis.name]): entry.raw_settings[axis.name] for entry in entries
                }
                grid[axis.name] = list(values_by_text.values())
    if current_content.get("seeds", 3) not in (len(metadata.seeds), metadata.seeds):
        content["seeds"] = metadata.seeds
    return content
