"""The content of an exported study file, which trains one configuration."""

import math
from pathlib import Path
from typing import Any

from study.config.selection_record import SelectionRecord, get_labeled_target
from study.config.yaml_io import format_yaml, read_yaml
from study.reporting.snapshot import StudySnapshot
from study.storage.manifest import ManifestEntry
from study.storage.path_settings import map_paths
from trainables.errors import InputError


def list_selection_records(
    snapshot: StudySnapshot, entry: ManifestEntry, *, has_alternatives: bool
) -> list[dict[str, Any]]:
    """Return an export's `selected_on`: the study's records, and one per target whose labels selected `entry`.

    `has_alternatives` is whether `entry` was ranked against another candidate of its task.
    """
    metadata, records = snapshot.metadata, list(snapshot.metadata.selected_on)
    searched_cells = {
        cell for search in snapshot.manifest.searches if entry.cell in search.cells for cell in search.cells
    }
    if metadata.label_free or not (searched_cells or has_alternatives):
        return records
    entries = [other for other in snapshot.entries if other.cell in searched_cells] or [entry]
    labeled_entries = {other.cell: other for other in entries if other.scoring.ground_truth_digest}
    for cell, cell_entry in labeled_entries.items():
        record = SelectionRecord(
            target=get_labeled_target(cell_entry.raw_settings),
            select_fraction=metadata.select_fraction,
            image_digests=metadata.tasks[metadata.cells[cell].task].select_digests,
            max_images_per_class=metadata.tasks[metadata.cells[cell].task].max_images_per_class,
        ).model_dump(exclude_defaults=True)
        if record not in records:
            records.append(record)
    return records


def _get_threshold_settings(snapshot: StudySnapshot, entry: ManifestEntry) -> dict[str, Any]:
    """Return the rule that scored `entry`. A fitted one comes with the exported model's threshold."""
    if entry.scoring.threshold is None:
        return {"reject_threshold": "method"} if "reject_threshold" in entry.raw_settings else {}
    if entry.scoring.threshold != "fitted":
        return {"reject_threshold": entry.scoring.threshold}
    threshold = snapshot.get_threshold(entry, snapshot.metadata.seeds[0])
    return {"reject_threshold": "fitted", "unlabeled_threshold": threshold if math.isfinite(threshold) else "none"}


def build_study_content(snapshot: StudySnapshot, entry: ManifestEntry) -> dict[str, Any]:
    """Return a study that trains only `entry`, on the reported seeds."""
    metadata = snapshot.metadata
    content = entry.raw_settings | {
        "method": entry.raw_settings.get("method", entry.values["method"]),
        **_get_threshold_settings(snapshot, entry),
        "seeds": metadata.seeds,
        "metric": entry.metric if entry.scoring.ground_truth_digest else None,
        "select_fraction": metadata.select_fraction,
        "report": {"part": "test" if metadata.select_fraction < 1 else "all"},
    }
    return {key: value for key, value in content.items() if value is not None}


def has_content(path: Path, expected: dict[str, Any]) -> bool:
    """Return whether the file is `format_yaml(expected)`, ignoring directories, which change when a study moves."""
    try:
        actual = read_yaml(path)
    except InputError:
        return False

    def remove_directories(content: dict[str, Any]) -> dict[str, Any]:
        return map_paths(content, lambda _, value: Path(value).name)

    has_generated_format = path.read_bytes() == format_yaml(actual).encode()  # false if a user added a comment
    return has_generated_format and remove_directories(actual) == remove_directories(expected)
