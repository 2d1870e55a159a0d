"""Detection of byte-identical images: under two labels of one domain, or in two domains."""

from collections import defaultdict
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from trainables.data.domain import Domain
from trainables.data.task import Subset
from trainables.errors import InputError
from trainables.storage.digests import compute_bytes_digest

LabelConflicts = Literal["error", "drop", "keep"]
MAX_LISTED_CONFLICTS = 50


def resolve_label_conflicts(domain: Domain, policy: LabelConflicts) -> tuple[Domain, str | None]:
    """Apply the `label_conflicts` policy to the images that have two labels. Return the domain and a warning."""
    if not (conflicts := _find_label_conflicts(domain)):
        return domain, None
    summary = f"{len(conflicts):,} {'image is' if len(conflicts) == 1 else 'images are'} under more than one label"
    if policy == "keep":
        return domain, f"In {domain.name}, {summary}. Every label is used."
    remaining_rows = np.setdiff1d(np.arange(len(domain.digests)), np.concatenate(conflicts))
    if policy == "drop" and len(remaining_rows):
        return domain.select_rows(remaining_rows.tolist()), f"In {domain.name}, {summary}. Such images are excluded."
    details = sorted(_describe_conflict(domain, rows) for rows in conflicts)
    if len(details) > MAX_LISTED_CONFLICTS:
        details[MAX_LISTED_CONFLICTS:] = [f"and {len(details) - MAX_LISTED_CONFLICTS:,} more"]
    raise InputError(
        f"{domain.origin or domain.name}: {summary}. Correct the labels, or set `label_conflicts: drop` to exclude "
        "such images, or `label_conflicts: keep` to use them under every label:\n  " + "\n  ".join(details)
    )


def _find_label_conflicts(domain: Domain) -> list[list[int]]:
    """Return the rows of each image that has several labels. Copies are adjacent, because rows are in digest order."""
    digest_to_rows: dict[str, set[int]] = defaultdict(set)
    for row, (digest, next_digest) in enumerate(pairwise(domain.digests)):
        if digest == next_digest:
            digest_to_rows[digest] |= {row, row + 1}
    digest_to_rows.pop(compute_bytes_digest(b""), None)  # empty files are reported as unreadable
    return [
        sorted(rows, key=domain.original_indices.__getitem__)
        for rows in digest_to_rows.values()
        if len({domain.numbers.get(name, name) for name in domain.labels[list(rows)].tolist()}) > 1
    ]


def _describe_conflict(domain: Domain, rows: list[int]) -> str:
    paths = list(dict.fromkeys(map(domain.get_image_path, rows)))[:5]
    if not domain.listed_labels:
        return " is identical to ".join(paths)
    labels = (domain.listed_labels[domain.original_indices[row]] for row in rows[:5])
    return f"{' = '.join(paths)} has the label " + ", and ".join(f"{label} on line {line}" for line, label in labels)


def find_overlap(subset: Subset, other: Subset) -> NDArray[np.bool_]:
    """Return a mask of the images of `subset` that are also in `other`."""
    other_digests = {other.domain.digests[row] for row in other.rows.tolist()}
    return np.array([subset.domain.digests[row] in other_digests for row in subset.rows.tolist()], bool)
