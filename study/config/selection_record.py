"""The `selected_on` key, which records the labeled target images on which an exported configuration was selected.

An export writes it, `extends` inherits it, and a study that scores the same images reports their test part.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import Field

from study.config.validation import BaseConfig

DEFAULT_SELECT_FRACTION = 0.3
SAMPLE_SIZE = 8  # image digests per record
DIGEST_LENGTH = 12  # characters stored per digest


class SelectionRecord(BaseConfig):
    """One entry of `selected_on`: a target, and the fraction of it that was used for selection."""

    target: str  # the `target_labels` setting, or else `target`
    select_fraction: float = Field(gt=0, le=1)
    image_digests: str = ""  # a sample of the select part, which identifies a copy or a subset at another path
    max_images_per_class: int | None = Field(None, ge=1)  # set if `select_fraction` was taken of a subsample

    def compute_overlap_fraction(self, max_images_per_class: int | None, max_class_size: int) -> float:
        """Return the largest fraction of a class that was used for selection, in a subsample or else in the target.

        A subsample has the first images of each class, as the select part does, so more of it has been used.
        `max_class_size` is the size of the complete target's largest class.
        """
        if max_images_per_class is None:
            return self.select_fraction
        size_ratio = min(self.max_images_per_class or max_class_size, max_class_size) / max_images_per_class
        return min(1, self.select_fraction * max(1, size_ratio))

    def matches_target(self, target: str, digests: Iterable[str]) -> bool:
        sample = set(self.image_digests.split())
        return target == self.target or any(digest[:DIGEST_LENGTH] in sample for digest in digests)


def sample_digests(digests: Iterable[str]) -> str:
    """Return the value of `image_digests` for the image digests of a select part."""
    return " ".join(digest[:DIGEST_LENGTH] for digest in sorted(set(digests))[:SAMPLE_SIZE])


def get_labeled_target(settings: Mapping[str, Any]) -> str:
    return str(settings.get("target_labels") or settings.get("target"))


def inherit_selection_records(document: Mapping[str, Any], parents: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Return `document` with the `selected_on` records of the files that it extends.

    If it has no `select_fraction`, it inherits the largest, so that its test part has no image used for selection.
    """
    inherited = [record for parent in parents for record in _read_records(parent)]
    if not inherited:
        return dict(document)
    records = _read_records({"selected_on": document.get("selected_on") or []})
    for record in inherited:
        if record not in records:
            records.append(record)
    result = {**document, "selected_on": [record.model_dump(exclude_defaults=True) for record in records]}
    fraction = max(record.select_fraction for record in records)
    if result.get("select_fraction") is None and DEFAULT_SELECT_FRACTION < fraction < 1:
        result["select_fraction"] = fraction
    return result


class _SelectionRecords(BaseConfig):
    selected_on: list[SelectionRecord]


def _read_records(document: Mapping[str, Any]) -> list[SelectionRecord]:
    records = document.get("selected_on")
    if records is None and _is_legacy_export(document):
        records = [{"target": get_labeled_target(document), "select_fraction": document["select_fraction"]}]
    return list(_SelectionRecords.from_mapping({"selected_on": records or []}).selected_on)


def _is_legacy_export(document: Mapping[str, Any]) -> bool:
    """Release 0.1.0 wrote no `selected_on`, but every export of a labeled target has these keys."""
    has_export_keys = {"target", "seeds", "metric", "select_fraction"} <= document.keys()
    return has_export_keys and document.get("report") == {"part": "test"}
