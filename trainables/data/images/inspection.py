"""Inspection of a domain's image files, to find their bit depth and the files that have several pages."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from trainables.data.domain import Domain
from trainables.data.images.decoding import find_max_value
from trainables.data.images.image_file import JPEG_SIGNATURE, open_image
from trainables.data.parallel import map_in_parallel
from trainables.storage.atomic_write import write_atomically
from trainables.storage.cache import get_cache_path, read_json_entry

DARK_FRACTION = 1 / 16  # an image is nearly black if all its samples are below this fraction of the range


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect_files`, in which a file is identified by its index.

    The field names are the keys of a cached JSON file.
    """

    max_values: list[tuple[int, int]]  # the index and the largest sample of each file with more than 8 bits per sample
    multi_page_indices: list[int]
    is_complete: bool  # False if a file could not be read; decoding reports the cause

    @property
    def bit_depth(self) -> int | None:
        """The smallest even number of bits, from 8, that can represent every sample. None if all files have 8 bits."""
        if not self.max_values:
            return None
        bit_count = max(255, *(value for _, value in self.max_values)).bit_length()
        return bit_count + bit_count % 2

    def format_warnings(self, name: str, files: Sequence[object], bit_depth: int | None) -> list[str]:
        """Return warnings about a `bit_depth` other than 16, about nearly black images, and about ignored pages."""
        warnings = []
        if bit_depth and self.max_values:
            white_level = 2**bit_depth - 1
            if bit_depth != 16:
                warnings.append(f"{name} is read as {bit_depth}-bit data: {white_level:,} is white.")
            dark_count = sum(value < white_level * DARK_FRACTION for _, value in self.max_values)
            if dark_count > len(self.max_values) / 2:
                index, max_value = max(self.max_values, key=lambda pair: pair[1])
                warnings.append(
                    f"{dark_count:,} images of {name} are nearly black at {bit_depth} bits. "
                    f"Its largest value is {max_value:,}, in {files[index]}."
                )
        if count := len(self.multi_page_indices):
            subject = "1 file" if count == 1 else f"{count:,} files"
            warnings.append(
                f"{name} has {subject} with several pages or frames, such as {files[self.multi_page_indices[0]]}. "
                "Only the first page of each is used."
            )
        return warnings


def inspect_files(files: Sequence[Path]) -> Inspection:
    max_values, multi_page_indices, is_complete = [], [], True
    for index, properties in enumerate(map_in_parallel(_inspect_file, files)):
        max_value, is_multi_page = properties or (None, False)
        is_complete &= properties is not None
        if max_value is not None:
            max_values.append((index, max_value))
        if is_multi_page:
            multi_page_indices.append(index)
    return Inspection(max_values, multi_page_indices, is_complete)


def inspect_domain(domain: Domain) -> tuple[Domain, list[str]]:
    """Return the domain with its `bit_depth`, and warnings for the user. The inspection is cached by content."""
    if not isinstance(domain.images[0], Path):
        return domain, []
    path = get_cache_path("inspections", f"{domain.digest}.json")
    if record := read_json_entry(path):
        inspection = Inspection(**record)
    else:
        inspection = inspect_files([file for file in domain.images if isinstance(file, Path)])
        if inspection.is_complete:
            with suppress(OSError):  # the cache may be read-only
                write_atomically(path, json.dumps(asdict(inspection)))
    warnings = inspection.format_warnings(domain.name, domain.images, inspection.bit_depth)
    return replace(domain, bit_depth=inspection.bit_depth), warnings


def _inspect_file(path: Path) -> tuple[int | None, bool] | None:
    """Return the result of `find_max_value` and whether the file has several pages, or None if it is unreadable."""
    try:
        with path.open("rb") as file:
            if (signature := file.read(2)) == JPEG_SIGNATURE:  # always 8 bits, and other frames are previews
                return None, False
            content = signature + file.read()
        return find_max_value(content), _has_several_pages(content)
    except Exception:  # Pillow's decoders raise many different types
        return None


def _has_several_pages(content: bytes) -> bool:
    with suppress(Exception):  # the first page may be readable even if the second is not
        return bool(getattr(open_image(content), "is_animated", False))
    return False
