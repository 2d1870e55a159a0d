"""`Domain`: a set of images with their class names, sorted by the digests of the images."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainables.data.class_names import sort_class_names
from trainables.errors import InputError
from trainables.storage.digests import compute_bytes_digest

ImageSource = NDArray[np.uint8] | Path  # decoded pixels, or an image file


class LabelError(InputError):
    """A domain's directories or labels are not usable as classes. For a target, the cause may be that it has none."""


@dataclass(frozen=True, eq=False)
class Domain:
    """The images and labels of a source or a target. A *row* is an index into `images`, `digests` and `labels`."""

    name: str
    images: Sequence[ImageSource]
    digests: Sequence[str]  # the digest of each image, in ascending order
    labels: NDArray[np.str_]  # the class name of each image; all empty if the domain is unlabeled
    original_indices: Sequence[int]  # the index of each image before sorting by digest
    origin: Path | None = None  # the directory or list file that it was loaded from
    bit_depth: int | None = None  # the significant bits of images with more than 8 bits per sample, if there are any
    warnings: tuple[str, ...] = ()

    # Set only for pooled sources: the domains whose cached arrays contain the rows of this one.
    parts: tuple["Domain", ...] = ()

    # Set only for a directory.
    inner_classes: tuple[str, ...] = ()  # subdirectory names that recur in the class directories
    unreadable_directories: tuple[str, ...] = ()  # siblings of the class directories, with data files but no images

    # Set only for a list file.
    list_root: Path | None = None  # the directory that the listed paths are relative to
    listed_labels: Sequence[tuple[int, str]] = ()  # (line number, label) of each image, indexed by original index

    # Set only for a numbered list, that is, a list file with integer labels.
    numbers: Mapping[str, int] = field(default_factory=dict)  # the label of each class
    only_numbers: bool = False  # True if the classes are named by their labels, because no directories name them
    directories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the directory names of each class

    @property
    def decoding_key(self) -> bytes:
        """The encoding of `bit_depth` in digests. It is empty for 16 bits, to keep the digests of release 0.1.0."""
        return b"" if self.bit_depth in (None, 16) else f"/{self.bit_depth} bits".encode()

    @cached_property
    def classes(self) -> list[str]:
        return sort_class_names(set(self.labels.tolist()) - {""})

    @cached_property
    def digest(self) -> str:
        """The digest of the images. It does not depend on the labels."""
        return compute_bytes_digest("".join(self.digests).encode() + self.decoding_key)

    def get_image_path(self, row: int) -> str:
        """Return the path of an image file, or `NAME/INDEX` for a domain that is one array, such as `mnist`."""
        image = self.images[row]
        return str(image) if isinstance(image, Path) else f"{self.name}/{self.original_indices[row]:06d}"

    def rename_classes(self, new_names: Mapping[str, str]) -> "Domain":
        """Return a copy with the classes renamed. Classes that get the same name are merged."""
        if all(name == new_name for name, new_name in new_names.items()):
            return self
        directories: dict[str, tuple[str, ...]] = defaultdict(tuple)
        for name, directory_names in self.directories.items():
            directories[new_names.get(name, name)] += directory_names
        return replace(
            self,
            labels=np.array([new_names.get(label, label) for label in self.labels.tolist()]),
            numbers={new_names.get(name, name): number for name, number in self.numbers.items()},
            directories=dict(directories),
        )

    def select_rows(self, rows: list[int]) -> "Domain":
        classes = set(self.labels[rows].tolist())
        return replace(
            self,
            images=[self.images[row] for row in rows],
            digests=[self.digests[row] for row in rows],
            labels=self.labels[rows],
            original_indices=[self.original_indices[row] for row in rows],
            numbers={name: number for name, number in self.numbers.items() if name in classes},
            directories={name: names for name, names in self.directories.items() if name in classes},
        )


def build_domain(name: str, images: Sequence[ImageSource], digests: Sequence[str], labels: Sequence[str]) -> Domain:
    """Sort the images by digest, so that their order does not depend on file names and does not leak the labels."""
    class_to_index = {label: index for index, label in enumerate(sort_class_names(labels))}
    order = np.lexsort((np.array([class_to_index[label] for label in labels]), np.array(digests))).tolist()
    return Domain(name, [images[i] for i in order], [digests[i] for i in order], np.array(labels)[order], order)


def compute_array_digests(images: NDArray[np.uint8]) -> list[str]:
    return [compute_bytes_digest(image.tobytes()) for image in images]


def build_domain_from_arrays(
    name: str, images: NDArray[np.uint8], labels: NDArray[np.integer], digests: Sequence[str] | None = None
) -> Domain:
    """`digests` is the result of `compute_array_digests`, if the caller has it."""
    return build_domain(name, list(images), digests or compute_array_digests(images), list(map(str, labels.tolist())))
