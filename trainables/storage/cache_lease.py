"""Leases on the cache entries that running studies use, which prevent `clear_cache` from deleting them."""

import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trainables.storage.path_lock import PathLock

LEASE_DIRECTORY = "leases"

_leases: dict[Path, set[str]] = {}  # this process's lease files, and the entries that each lists


@contextmanager
def lease_entries(get_cache_directory: Callable[[], Path]) -> Iterator[None]:
    """Lease each entry whose path is requested inside this block. A lease lasts as long as its lock is held."""
    path = get_cache_directory() / LEASE_DIRECTORY / f"{uuid.uuid4().hex}.lease"
    with ExitStack() as stack:
        with suppress(OSError):  # a read-only cache has no leases
            stack.callback(_remove_lease, path)
            stack.enter_context(_get_lock(path))
            path.touch()
            _leases[path] = set()
            stack.callback(_leases.pop, path)
        yield


def record_entry(entry_path: Path) -> None:
    """Add an entry to every active lease of this process."""
    name = f"{entry_path.parent.name}/{entry_path.stem}"
    for path, names in _leases.copy().items():  # another thread may start or end a lease
        if name not in names:
            names.add(name)
            with suppress(OSError), path.open("a", encoding="utf-8") as file:  # the disk may be full
                print(name, file=file)


def read_leased_entries(cache_directory: Path) -> set[str]:
    """Return the leased entries as `category/stem`, and remove the leases of studies that were killed."""
    names = set()
    for path in (cache_directory / LEASE_DIRECTORY).glob("*.lease"):
        if not re.fullmatch("[0-9a-f]{32}", path.stem):
            continue
        if _get_lock(path).is_held():
            with suppress(FileNotFoundError):  # its study has just ended
                names |= set(path.read_text("utf-8").split())
        else:
            _remove_lease(path)
    return names


def _get_lock(lease_path: Path) -> PathLock:
    return PathLock(lease_path.with_suffix(".lock"))


def _remove_lease(path: Path) -> None:
    with suppress(OSError):  # the cache may be read-only
        path.unlink(missing_ok=True)
        _get_lock(path).delete_files()
