"""The file names of exports. They depend only on the names of tasks and variants, never on scores."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from analysis.metadata import StudyMetadata, format_exact_value
from trainables.storage.digests import compute_digest

MAX_STEM_BYTES = 120
DIGEST_LENGTH = 6
SEPARATORS = r"\s,.:/()=-"

TaskVariant = tuple[str, str]


def build_variant_stems(
    metadata: StudyMetadata, where: Mapping[str, Any], matching_cells: list[int]
) -> tuple[dict[TaskVariant, str], set[str]]:
    """Return the file stem of each task and variant that matches `where`, and the stems of those that do not.

    If `where` excludes only part of a variant's cells, the best configuration can differ from that of a full export,
    so the stem includes the condition.
    """
    cell_groups = [(cell.task, cell.variant) for cell in metadata.cells]
    matching_indices = set(matching_cells)
    descriptions: dict[TaskVariant, tuple[str, ...]] = {
        cell_groups[index]: cell_groups[index] for index in matching_indices
    }
    filtering_axes: dict[TaskVariant, set[str]] = {}
    labels = metadata.cells[matching_cells[0]].labels
    for index, group in enumerate(cell_groups):
        if index not in matching_indices and group in descriptions:
            cell_labels = metadata.cells[index].labels
            filtering_axes.setdefault(group, set()).update(axis for axis in where if cell_labels[axis] != labels[axis])
    for group, axes in filtering_axes.items():
        descriptions[group] += tuple(f"{axis}={format_exact_value(labels[axis])}" for axis in sorted(axes))
    stems = build_file_stems({*cell_groups, *descriptions.values()})
    return (
        {group: stems[description] for group, description in descriptions.items()},
        {stems[group] for group in set(cell_groups) - descriptions.keys()},
    )


def build_file_stems(descriptions: Iterable[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """Map each tuple of names to a distinct file stem with no dot. If slugs collide, each gets a digest as a suffix."""
    slugs = {description: _build_slug(description) for description in descriptions}
    counts = Counter(slugs.values())
    return {
        description: slug if counts[slug] == 1 else _append_digest(slug, description)
        for description, slug in slugs.items()
    }


def _build_slug(description: tuple[str, ...]) -> str:
    """Return the lowercase words joined by hyphens, with a digest if that drops more than case and separators."""
    text = unicodedata.normalize("NFKC", " ".join(description)).casefold().replace("→", "to").replace("+", " plus ")
    slug_bytes = "-".join(re.findall(r"\w+", text)).encode()
    slug = slug_bytes[-MAX_STEM_BYTES:].decode(errors="ignore").lstrip("-")
    is_lossy = len(slug_bytes) > MAX_STEM_BYTES or re.search(rf"[^\w{SEPARATORS}]", text)
    return _append_digest(slug, description) if is_lossy else slug


def _append_digest(slug: str, description: tuple[str, ...]) -> str:
    return f"{slug}-{compute_digest(description)[:DIGEST_LENGTH]}"
