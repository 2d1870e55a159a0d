"""`Task`: the source and target images that a class split selects.

This module separates the target's labels from the training data: only the source's `Subset` has class indices.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainables.data.domain import Domain
from trainables.data.splits import Split
from trainables.storage.atomic_write import replace_atomically
from trainables.storage.cache import get_cache_path, lock_cache_entry
from trainables.storage.digests import compute_bytes_digest


@dataclass(frozen=True, eq=False)
class Subset:
    """The rows of a domain that a task uses."""

    domain: Domain
    rows: NDArray[np.int64]
    labels: NDArray[np.int64] | None = None  # indices into `Split.known`; None except for a source

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def digest(self) -> str:
        """The digest of the selected images and of `labels`. It is part of a run's hash."""
        images = "".join(self.domain.digests[row] for row in self.rows.tolist()).encode() + self.domain.decoding_key
        return compute_bytes_digest(images + (b"" if self.labels is None else self.labels.astype("<i8").tobytes()))

    @property
    def indices_path(self) -> Path:
        """The cache entry from which workers read `rows` and `labels`."""
        return get_cache_path("members", f"{self.domain.digest}-{self.digest}.npz")

    def cache_indices(self) -> None:
        with lock_cache_entry(self.indices_path) as is_missing:
            if is_missing:
                with replace_atomically(self.indices_path) as temporary_path:
                    labels = {} if self.labels is None else {"labels": self.labels}
                    np.savez(temporary_path, rows=self.rows, **labels)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Task:
    """A domain adaptation problem: a class split, and the images of each domain that it selects."""

    split: Split
    source: Subset
    target: Subset
    held_out: Subset | None = None  # the images of `target_labels`, which are predicted but not trained on

    @property
    def subsets(self) -> list[Subset]:
        """The source, the target and, if there is one, `held_out`. The last subset is the one that is scored."""
        return [self.source, self.target, *([self.held_out] if self.held_out else [])]

    @property
    def predicted_subsets(self) -> list[Subset]:
        """All subsets but the source, in the order of a run's outputs."""
        return self.subsets[1:]

    @property
    def predicted_image_count(self) -> int:
        return sum(map(len, self.predicted_subsets))

    @property
    def true_classes(self) -> NDArray[np.str_] | None:
        """The class name of each image of the scored subset, or None if it is unlabeled. Use it only for scoring."""
        scored = self.subsets[-1]
        return scored.domain.labels[scored.rows] if scored.domain.classes else None


def build_task(source: Domain, target: Domain, split: Split, held_out: Domain | None = None) -> Task:
    def build_target_subset(domain: Domain) -> Subset:
        # Unlabeled images have the label "", and are all selected.
        return Subset(domain, np.flatnonzero(np.isin(domain.labels, ("", *split.shared, *split.unknown))))

    rows = np.flatnonzero(np.isin(source.labels, split.known))
    class_to_index = {name: index for index, name in enumerate(split.known)}
    labels = np.array([class_to_index[name] for name in source.labels[rows].tolist()], np.int64)
    held_out_subset = build_target_subset(held_out) if held_out else None
    return Task(split, Subset(source, rows, labels), build_target_subset(target), held_out_subset)
