"""Assembling a pooled domain's cached array from those of its parts, so that no image is processed twice."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainables.data.domain import Domain
from trainables.storage.cache import create_array_file


def write_pooled_array(domain: Domain, part_paths: Sequence[Path], path: Path) -> None:
    """Write the row of each image of `domain` to `path`. `part_paths` has the array of each of `domain.parts`."""
    arrays = [np.load(part_path, mmap_mode="r") for part_path in part_paths]
    locations = {
        digest: (array, row)
        for part, array in zip(domain.parts, arrays, strict=True)
        for row, digest in enumerate(part.digests)
    }
    with create_array_file(path, (len(domain.digests), *arrays[0].shape[1:]), arrays[0].dtype.type) as file:
        for digest in domain.digests:
            array, row = locations[digest]
            file.write(array[row].tobytes())
