"""The cache that every run and study on the machine shares. Its entries are named by content."""

import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, get_args

import numpy as np

from trainables.errors import InputError
from trainables.storage.array_dict import ArrayDict
from trainables.storage.atomic_write import replace_atomically, write_atomically
from trainables.storage.cache_lease import LEASE_DIRECTORY, read_leased_entries, record_entry
from trainables.storage.digests import compute_digest
from trainables.storage.integrity import compute_checksum, get_stamp, is_intact_safetensors, read_npz
from trainables.storage.path_lock import CLAIM_SUFFIX_PATTERN, PathLock

SYNC_INTERVAL_BYTES = 2**27

CacheCategory = Literal[
    "pixels",
    "features",
    "members",
    "weights",
    "digests",
    "checked",
    "sizes",
    "inspections",
    "checksums",
    "prefixes",
    "fetched",
    "digits",
]
_SHORT_DIGEST, _LONG_DIGEST = "[0-9a-f]{20}", "[0-9a-f]{32}"
_ENTRY_NAMES: dict[CacheCategory, tuple[str, str]] = {  # the regular expression of the stem, and the suffix
    "pixels": (f"{_LONG_DIGEST}-[0-9]+(?:-{_SHORT_DIGEST})?", ".npy"),
    "features": (f"{_LONG_DIGEST}-{_SHORT_DIGEST}", ".npy"),
    "members": (f"{_LONG_DIGEST}-{_LONG_DIGEST}", ".npz"),
    "weights": (_SHORT_DIGEST, ".safetensors"),
    "digests": (_SHORT_DIGEST, ".json"),
    "checked": (_LONG_DIGEST, ""),
    "prefixes": (_SHORT_DIGEST, ".json"),
    "sizes": (_SHORT_DIGEST, ".json"),
    "inspections": (_LONG_DIGEST, ".json"),
    "checksums": (_SHORT_DIGEST, ".json"),
    "fetched": (_SHORT_DIGEST, ""),
    "digits": (_SHORT_DIGEST, ".npz"),
}


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "uda-study"
    return Path(os.environ.get("STUDY_CACHE") or default).expanduser().absolute()


def get_cache_path(category: CacheCategory, name: str) -> Path:
    """Return the path of an entry, and add the entry to this process's leases."""
    record_entry(path := get_cache_directory() / category / name)
    return path


def get_cache_size() -> int:
    """Return the total size of the entries in bytes."""
    return sum(path.stat().st_size for path, _ in _list_files())


def clear_cache() -> None:
    """Delete the entries that no running study uses. STUDY_CACHE may name a directory that contains other files."""
    leased_entries = read_leased_entries(get_cache_directory())
    for path, entry_name in _list_files():
        is_being_written = PathLock(get_cache_directory() / f"{entry_name}.lock").is_held()
        if entry_name not in leased_entries and not is_being_written:
            path.unlink(missing_ok=True)
    for name in (*get_args(CacheCategory), LEASE_DIRECTORY):
        with suppress(OSError):  # it is absent, or not empty
            (get_cache_directory() / name).rmdir()


def _list_files() -> Iterator[tuple[Path, str]]:
    """Yield each file that uda-study wrote, with the name of its entry. That includes locks and partial files."""
    for category, (stem, suffix) in _ENTRY_NAMES.items():
        pattern = re.compile(
            rf"(?:\.[0-9a-f]{{8}}\.)?({stem})(?:{re.escape(suffix)}|\.lock(?:{CLAIM_SUFFIX_PATTERN})?)"
        )
        for path in (get_cache_directory() / category).glob("*"):
            if (match := pattern.fullmatch(path.name)) and path.is_file():
                yield path, f"{category}/{match[1]}"


@contextmanager
def wrap_cache_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"the cache, {get_cache_directory()}, cannot be written to ({error}); "
            "set STUDY_CACHE to a writable directory"
        ) from error


def read_json_entry(path: Path) -> Any:
    """Return the parsed entry, or None if it is missing or damaged. A damaged entry is deleted."""
    try:
        return json.loads(path.read_bytes())
    except OSError:
        return None
    except ValueError:
        _print_damage(path)
        with suppress(OSError):  # the cache may be read-only
            path.unlink()
        return None


def read_npz_entry(path: Path) -> ArrayDict | None:
    """Return the arrays of an entry, or None if it is missing or damaged."""
    if not os.access(path, os.R_OK):
        return None
    if (arrays := read_npz(path)) is None:
        _print_damage(path)
    return arrays


def is_intact(path: Path) -> bool:
    """Compare an entry with its recorded checksum. An entry that is unchanged since the last comparison is not read."""
    record = read_json_entry(_get_checksum_path(path))
    try:
        if record and record["stamp"] == get_stamp(path):
            return True
        actual = _compute_record(path)
    except FileNotFoundError:
        return False
    is_valid = record["checksum"] == actual["checksum"] if record else _is_well_formed(path)
    if not is_valid:
        return False
    with suppress(OSError):  # the cache may be read-only
        write_atomically(_get_checksum_path(path), json.dumps(actual))
    return True


def get_checksum(path: Path) -> str | None:
    """Return the CRC-32 of an entry, or None if it is missing or damaged."""
    if not is_intact(path):
        return None
    record = read_json_entry(_get_checksum_path(path)) or _compute_record(path)  # a read-only cache may have none
    return str(record["checksum"])


def has_checksum(path: Path, checksum: str) -> bool:
    """Return whether an entry has the CRC-32 `checksum`. An entry that is unchanged since its record is not read."""
    record = read_json_entry(_get_checksum_path(path))
    try:
        if record and record["stamp"] == get_stamp(path):
            return bool(record["checksum"] == checksum)
        actual = _compute_record(path)
    except OSError:
        return False
    if actual["checksum"] == checksum:
        with suppress(OSError):  # the cache may be read-only
            write_atomically(_get_checksum_path(path), json.dumps(actual))
    return actual["checksum"] == checksum


def record_checksum(path: Path, checksum: str) -> None:
    """Record the CRC-32 of an entry that the caller has just written."""
    write_atomically(_get_checksum_path(path), json.dumps({"stamp": get_stamp(path), "checksum": checksum}))


@contextmanager
def lock_for_writing(path: Path) -> Iterator[PathLock]:
    """Exclude other writers of an entry, in any thread or process, and delete the partial files of killed ones."""
    with PathLock(path.with_suffix(".lock")) as lock:
        for partial_path in path.parent.glob(f".*.{path.name}"):
            partial_path.unlink(missing_ok=True)
        yield lock


@contextmanager
def lock_cache_entry(path: Path) -> Iterator[bool]:
    """Yield True if the entry is missing or damaged, in which case the caller must write it inside the block.

    The entry is locked while it is written, so a second process waits for the first and then gets False.
    """
    if is_intact(path):
        yield False
        return
    with wrap_cache_write_errors(), lock_for_writing(path) as lock:
        if is_intact(path):
            yield False
            return
        if path.exists():
            _print_damage(path)
            path.unlink()
        try:
            yield True
        except OSError:
            if not lock.is_lost():
                raise
            # This process was suspended, so another host took the lock, and writes the entry instead.
            lock.release()
            lock.acquire()
            if not is_intact(path):
                raise
        record = read_json_entry(_get_checksum_path(path))
        if not record or record["stamp"] != get_stamp(path):  # `create_array_file` records its own checksum
            record_checksum(path, _compute_record(path)["checksum"])


def _get_checksum_path(entry: Path) -> Path:
    return get_cache_path("checksums", f"{compute_digest([entry.parent.name, entry.name])}.json")


def _compute_record(entry: Path) -> dict[str, str]:
    with entry.open("rb") as file:
        return {"stamp": get_stamp(entry), "checksum": compute_checksum(file)}


def _is_well_formed(entry: Path) -> bool:
    """Validate the file format of an entry that has no recorded checksum, such as one that release 0.1.0 wrote."""
    if entry.suffix == ".safetensors":
        return is_intact_safetensors(entry)
    if entry.suffix == ".npz":
        return read_npz(entry) is not None
    try:
        np.load(entry, mmap_mode="r") if entry.suffix == ".npy" else json.loads(entry.read_bytes())
    except Exception:  # NumPy's header parser raises several types
        return False
    return True


def _print_damage(entry: Path) -> None:
    print(f"The cache entry {entry} is damaged, so it will be rebuilt.", flush=True)


class ArrayWriter:
    """The output stream of `create_array_file`. It computes the checksum and syncs to disk while rows are produced."""

    def __init__(self, file: BinaryIO, sync_executor: Executor) -> None:
        self.checksum = 0
        self._file, self._sync_executor = file, sync_executor
        self._unsynced_bytes = 0
        self._sync: Future[None] | None = None

    def write(self, content: bytes) -> None:
        self.checksum = zlib.crc32(content, self.checksum)
        self._unsynced_bytes += self._file.write(content)
        if self._unsynced_bytes >= SYNC_INTERVAL_BYTES and (self._sync is None or self._sync.done()):
            self.wait_for_sync()
            self._sync, self._unsynced_bytes = self._sync_executor.submit(os.fsync, self._file.fileno()), 0

    def wait_for_sync(self) -> None:
        """Raise the error of the latest background sync, if any. The kernel does not report it to a later one."""
        if self._sync:
            self._sync.result()


@contextmanager
def create_array_file(path: Path, shape: tuple[int, ...], dtype: type[np.generic]) -> Iterator[ArrayWriter]:
    """Yield a writer that appends rows to an .npy file, so that the entire array is never in memory."""
    required_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    free_bytes = shutil.disk_usage(path.parent).free
    if required_bytes > free_bytes:
        raise InputError(
            f"the cache needs {required_bytes / 1e9:.1f} GB more, but {get_cache_directory()} has "
            f"{free_bytes / 1e9:.1f} GB free; set STUDY_CACHE to a directory on a larger disk"
        )
    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        ThreadPoolExecutor(1) as sync_executor,
    ):
        writer = ArrayWriter(file, sync_executor)
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(writer, header)
        yield writer
        writer.wait_for_sync()
    record_checksum(path, f"{writer.checksum:08x}")
