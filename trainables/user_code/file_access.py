"""The files that a custom method reads, as Python's audit events report them."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from trainables.user_code.module_lookup import is_installed

# Libraries read these on a method's behalf, and their content differs between machines.
SYSTEM_DIRECTORIES = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", "~/.cache", "~/.config")
CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME", "STUDY_CACHE")
RELATIVE_PATH_ADVICE = (
    "a run has a temporary working directory, so use an absolute path, such as Path(__file__).parent / {!r}"
)


@dataclass
class FileAccesses:
    """The paths that a custom method has opened for reading and for writing."""

    read_paths: list[str] = field(default_factory=list)
    written_paths: set[str] = field(default_factory=set)

    def add_path(self, path: str, *, is_written: bool) -> None:
        if is_written:
            self.written_paths.add(path)
        else:
            self.read_paths.append(path)

    def list_read_paths(self) -> list[Path]:
        """Return each absolute path that was read and not written, in the order of reading."""
        return [
            Path(source_from_cache(name) if Path(name).parent.name == "__pycache__" and name.endswith(".pyc") else name)
            for name in dict.fromkeys(self.read_paths)
            if os.path.isabs(name) and name not in self.written_paths  # noqa: PTH117
        ]


def is_user_file(path: Path) -> bool:
    """Return whether `path` is a file that belongs to neither the system, an installed package nor a cache."""
    names = [*SYSTEM_DIRECTORIES, *filter(None, map(os.environ.get, CACHE_VARIABLES))]
    excluded_directories = [os.path.realpath(os.path.expanduser(name)) for name in names]  # noqa: PTH111
    path = path.resolve()
    return not any(map(path.is_relative_to, excluded_directories)) and not is_installed(path) and path.is_file()


_current_accesses: ContextVar[FileAccesses | None] = ContextVar("file_accesses", default=None)


@contextmanager
def record_file_accesses(accesses: FileAccesses | None) -> Iterator[None]:
    """Record this thread's file accesses in `accesses`, or suspend recording if it is None.

    While recording, reading a relative path raises FileNotFoundError, as it would in a worker.
    """
    if accesses is not None:
        _install_audit_hook()
    token = _current_accesses.set(accesses)
    try:
        yield
    finally:
        _current_accesses.reset(token)


@contextmanager
def explain_relative_paths() -> Iterator[None]:
    """Add the fix to a FileNotFoundError, unless its path is absolute."""
    try:
        yield
    except FileNotFoundError as error:
        name = os.fsdecode(error.filename or "")
        if Path(name).is_absolute() or "__file__" in str(error):
            raise
        explained = FileNotFoundError(f"{str(error).rstrip('.')}; {RELATIVE_PATH_ADVICE.format(name or 'NAME')}")
        raise explained.with_traceback(error.__traceback__) from None


@cache
def _install_audit_hook() -> None:
    """Python cannot remove an audit hook, so one is installed once. It does nothing outside `record_file_accesses`."""
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or (accesses := _current_accesses.get()) is None or isinstance(arguments[0], int):
        return
    name, is_written = os.fsdecode(arguments[0]), bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if not (is_written or Path(name).is_absolute() or name in accesses.written_paths) and Path(name).is_file():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    accesses.add_path(name, is_written=is_written)
