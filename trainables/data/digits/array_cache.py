"""A cache of the digit domains' arrays, so that a later command neither parses nor hashes their images."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL
from numpy.typing import NDArray

from trainables.data.domain import Domain, build_domain_from_arrays, compute_array_digests
from trainables.storage.atomic_write import replace_atomically
from trainables.storage.cache import get_cache_path, read_npz_entry
from trainables.storage.digests import compute_digest, compute_file_digest
from trainables.storage.integrity import get_stamp

LabeledImages = tuple[NDArray[np.uint8], NDArray[np.integer]]


def load_array_domain(name: str, read_arrays: Callable[..., LabeledImages], files: Sequence[Path]) -> Domain:
    """Return the domain of `read_arrays(*files)`.

    That call is repeated only if one of `files`, the function's module, or the version of NumPy or Pillow has changed.
    """
    code_key = [compute_file_digest(Path(inspect.getfile(read_arrays))), np.__version__, PIL.__version__]
    file_keys = [[str(file.absolute()), get_stamp(file)] for file in files]
    path = get_cache_path("digits", f"{compute_digest([name, code_key, file_keys])}.npz")
    if (arrays := read_npz_entry(path)) and arrays.keys() == {"images", "labels", "digests"}:
        return build_domain_from_arrays(name, arrays["images"], arrays["labels"], arrays["digests"].tolist())
    images, labels = read_arrays(*files)
    digests = compute_array_digests(images)
    domain = build_domain_from_arrays(name, images, labels, digests)
    with suppress(OSError), replace_atomically(path) as temporary_path:  # the cache may be read-only
        np.savez(temporary_path, images=images, labels=labels, digests=digests)
    return domain
