"""Digests of image files, cached by path, size and timestamps so that unchanged files are not read again."""

import json
from collections.abc import Sequence
from pathlib import Path

from trainables.data.parallel import map_in_parallel, track_progress
from trainables.errors import InputError
from trainables.storage.atomic_write import write_atomically
from trainables.storage.cache import get_cache_path, read_json_entry, wrap_cache_write_errors
from trainables.storage.digests import compute_digest, compute_file_digest
from trainables.storage.integrity import get_stamp


def compute_file_digests(files: Sequence[Path], origin: Path) -> list[str]:
    """Return the digest of each file. `origin`, the directory or list file of `files`, identifies the cache entry."""
    cache_path = get_cache_path("digests", f"{compute_digest(str(origin))}.json")
    key_to_digest = read_json_entry(cache_path) or {}
    keys = [_get_file_key(file) for file in files]
    if new_indices := [index for index, key in enumerate(keys) if key not in key_to_digest]:
        digests = track_progress(
            map_in_parallel(_hash_file, [files[index] for index in new_indices]),
            len(new_indices),
            f"Reading {len(new_indices):,} files of {origin.name}",
        )
        key_to_digest |= {keys[index]: digest for digest, index in zip(digests, new_indices, strict=True)}
        with wrap_cache_write_errors():
            write_atomically(cache_path, json.dumps({key: key_to_digest[key] for key in keys}))
    return [key_to_digest[key] for key in keys]


def _get_file_key(file: Path) -> str:
    try:
        return f"{file}:{get_stamp(file)}"
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}") from error


def _hash_file(file: Path) -> str:
    try:
        return compute_file_digest(file)
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}") from error
