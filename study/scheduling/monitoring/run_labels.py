"""The name and the hyperparameters under which TensorBoard lists a run."""

import re

from analysis.metadata import StudyMetadata, format_exact_value
from study.storage.manifest import ManifestEntry
from trainables.storage.digests import compute_digest

MAX_COMPONENT_BYTES = 200  # file systems allow 255
HASH_LENGTH = 8


def format_run_name(metadata: StudyMetadata, entry: ManifestEntry, seed: int) -> str:
    """Return a relative path, such as `amazon → webcam/dance/trial 3, seed 1000, 5f0c21aa`."""
    parts = [f"seed {seed}", entry.runs[seed][:HASH_LENGTH]]
    if entry.phase == "search":
        parts.insert(0, f"trial {entry.trial}")
    elif entry.varied:
        parts.insert(0, f"{entry.varied} = {format_exact_value(entry.values.get(entry.varied))}")
    elif entry.phase != "grid":
        parts.insert(0, entry.phase)
    components = metadata.cells[entry.cell].task, metadata.format_series_name(entry.cell), ", ".join(parts)
    return "/".join(map(_sanitize_component, components))


def collect_hyperparameters(metadata: StudyMetadata, entry: ManifestEntry, seed: int) -> dict[str, object]:
    values = metadata.cells[entry.cell].labels | entry.values
    values |= {"seed": seed, "phase": entry.phase, "trial": entry.trial}
    return {name: value for name, value in values.items() if value is not None}


def _sanitize_component(text: str) -> str:
    component = re.sub(r'[\\/:*?"<>|\x00-\x1f]|^\.|^$', "_", text)
    if len(encoded := component.encode(errors="replace")) > MAX_COMPONENT_BYTES:
        return f"{encoded[:MAX_COMPONENT_BYTES].decode(errors='ignore')}…{compute_digest(text)[:HASH_LENGTH]}"
    return component
