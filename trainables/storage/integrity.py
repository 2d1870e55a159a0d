"""Detecting damaged files, such as those that an interrupted copy leaves. This module does not import torch."""

import io
import json
import os
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load

from trainables.storage.array_dict import ArrayDict

CHECKSUM_KEY = "crc32"  # in the metadata of a safetensors file, of the bytes after its header
BLOCK_BYTES = 2**20
MIN_ZEROED_VALUES = 8
MAX_HEADER_BYTES = 10**8  # the limit of safetensors


class ChecksumVerifier:
    """Computes the checksum of a safetensors file that arrives in chunks."""

    def __init__(self) -> None:
        self._header = bytearray()  # including the 8 bytes of its length
        self._checksum = 0

    def add_chunk(self, chunk: memoryview) -> None:
        while chunk and (missing_count := self._get_header_end() - len(self._header)):
            self._header += chunk[:missing_count]
            chunk = chunk[missing_count:]
        self._checksum = zlib.crc32(chunk, self._checksum)

    @property
    def has_valid_checksum(self) -> bool:
        """Whether the header states the checksum of the bytes that followed it."""
        try:
            return _read_header_checksum(io.BytesIO(self._header)) == f"{self._checksum:08x}"
        except (ValueError, AttributeError, OverflowError, RecursionError):
            return False

    def _get_header_end(self) -> int:
        return 8 if len(self._header) < 8 else 8 + min(int.from_bytes(self._header[:8], "little"), MAX_HEADER_BYTES)


def get_stamp(path: Path) -> str:
    """Return a value that changes whenever the file is written, so that an unchanged file is read only once."""
    return format_stamp(path.stat())


def format_stamp(status: os.stat_result) -> str:
    # The change time also moves when a tool restores the modification time.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def compute_checksum(file: BinaryIO) -> str:
    """Return the CRC-32 of the rest of `file`."""
    checksum = 0
    while block := file.read(BLOCK_BYTES):
        checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def add_checksum(content: bytes) -> bytes:
    """Return the safetensors file `content` with a checksum in its metadata."""
    header_end = 8 + int.from_bytes(content[:8], "little")
    header, tensor_bytes = json.loads(content[8:header_end]), memoryview(content)[header_end:]
    header.setdefault("__metadata__", {})[CHECKSUM_KEY] = f"{zlib.crc32(tensor_bytes):08x}"
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    return b"".join([len(encoded).to_bytes(8, "little"), encoded, tensor_bytes])


def read_checksum(path: Path) -> str | None:
    """Return the checksum that a safetensors file states. A file of release 0.1.0 has none."""
    with path.open("rb") as file:
        return _read_header_checksum(file)


def is_intact_safetensors(path: Path) -> bool:
    """Check the header, the size and the checksum, if there is one."""
    try:
        # The checksum and the tensors come from one file object, because the driver may replace `path` meanwhile.
        with path.open("rb") as file, safe_open(path, "np"):
            expected = _read_header_checksum(file)
            return expected is None or compute_checksum(file) == expected
    except (OSError, SafetensorError, ValueError):
        return False


def parse_safetensors(content: bytes) -> ArrayDict | None:
    """Return the arrays of the safetensors file `content`, or None if it is damaged."""
    try:
        arrays, expected = load(content), _read_header_checksum(file := io.BytesIO(content))
    except (SafetensorError, ValueError, KeyError):
        return None
    return arrays if expected is None or compute_checksum(file) == expected else None


def _read_header_checksum(file: BinaryIO) -> str | None:
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    checksum: str | None = header.get("__metadata__", {}).get(CHECKSUM_KEY)
    return checksum


def has_zeroed_range(values: NDArray[np.float32]) -> bool:
    """Return whether the exact zeros form one long range. In valid outputs they are scattered, or fill the array."""
    indices = np.flatnonzero(values == 0)
    return MIN_ZEROED_VALUES <= len(indices) < values.size and bool(indices[-1] - indices[0] + 1 == len(indices))


def read_npz(path: Path) -> ArrayDict | None:
    """Return the arrays, or None if the file is missing or damaged. The zip format has a checksum for each array."""
    try:
        with path.open("rb") as file, np.load(file) as archive:
            arrays = dict(archive)
    except Exception:  # zipfile, zlib and NumPy's header parser raise unrelated exception types
        return None
    arrays.pop("allow_pickle", None)  # under NumPy 2.0 and 2.1, release 0.1.0 stored this argument as an array
    return arrays if arrays and all(isinstance(array, np.ndarray) for array in arrays.values()) else None
