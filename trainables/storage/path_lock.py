"""An exclusive lock between processes that also works where `flock` is unsupported, or is local to each host.

A holder takes `flock` on the lock file if it can. It also creates a claim file with a unique name beside the lock file,
and has the lock only if it then finds no other live claim. Of two concurrent claimants, at least one sees the other.
A claim from this host is live while its process exists. Any other claim is live while a heartbeat updates its mtime.

`filelock` is not used, because its fallback for ENOSYS is a marker that never expires for another host.
"""

import glob
import json
import os
import platform
import random
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

HEARTBEAT_INTERVAL_SECONDS = 2.0
CLAIM_TIMEOUT_SECONDS = 30.0
MAX_POLL_INTERVAL_SECONDS = 0.5
CLAIM_SUFFIX_PATTERN = r"\.[0-9a-f]{8}\.claim"  # follows the name of the lock file

_jitter = random.SystemRandom()  # the global generator is seeded by runs


class LockHeldError(Exception):
    """A live process has the lock. `host` is its host name, if that is known."""

    def __init__(self, host: str | None) -> None:
        self.host = host


@dataclass(frozen=True)
class _Claim:
    path: Path
    host: str | None
    mtime: float
    is_process_alive: bool | None  # None if this process cannot inspect the claimant

    def is_live(self, current_time: float) -> bool:
        if self.is_process_alive is None:
            return current_time - self.mtime < CLAIM_TIMEOUT_SECONDS
        return self.is_process_alive


class PathLock:
    """The lock that the file `path` names. As a context manager, it waits without a timeout. It is not reentrant."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._claim_path: Path | None = None
        self._release_stack = ExitStack()

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *_exception_info: object) -> None:
        self.release()

    def acquire(self, timeout_seconds: float = float("inf"), on_wait: Callable[[str], object] | None = None) -> None:
        """Wait for the lock, and raise `LockHeldError` after `timeout_seconds` if its holder is alive.

        For a holder on another host, the wait continues until its next heartbeat, or until its claim expires.

        Args:
            on_wait: Called once with the holder's host name, if the wait continues after `timeout_seconds`.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        deadline, poll_interval = time.monotonic() + timeout_seconds, 0.02
        first_mtimes: dict[Path, float] = {}
        while True:
            has_flock_holder, claims = self._try_acquire()
            if self._claim_path:
                return
            confirmed_claims = [
                claim
                for claim in claims
                if claim.is_process_alive or first_mtimes.setdefault(claim.path, claim.mtime) != claim.mtime
            ]
            if time.monotonic() >= deadline:
                if has_flock_holder or confirmed_claims:
                    raise LockHeldError(next((claim.host for claim in confirmed_claims or claims), None))
                if on_wait:
                    on_wait(claims[0].host or "an unknown host")
                    on_wait = None
            time.sleep(_jitter.uniform(poll_interval / 2, poll_interval))
            poll_interval = min(2 * poll_interval, MAX_POLL_INTERVAL_SECONDS)

    def release(self) -> None:
        self._claim_path = None
        self._release_stack.close()

    def is_lost(self) -> bool:
        """Return whether another host took the lock because this holder's heartbeat stopped, as in a suspension."""
        return self._claim_path is not None and not self._claim_path.exists()

    def is_held(self) -> bool:
        """Return whether any process has the lock. This writes nothing."""
        with suppress(OSError), self.path.open("rb") as file:
            if _is_flock_contended(file.fileno(), is_shared=True):
                return True
        return any(claim.is_live(time.time()) for claim in self._read_claims())

    def delete_files(self) -> None:
        """Delete the files of a lock that no process holds."""
        for path in (*self._list_claim_paths(), self.path):
            path.unlink(missing_ok=True)

    def _try_acquire(self) -> tuple[bool, list[_Claim]]:
        """Make one attempt. Return whether another process has `flock`, and the claims that prevent acquisition."""
        with ExitStack() as stack:
            if _is_flock_contended(stack.enter_context(self.path.open("ab")).fileno(), is_shared=False):
                return True, self._read_claims()
            claim_path = self.path.with_name(f"{self.path.name}.{uuid.uuid4().hex[:8]}.claim")
            stack.callback(_delete_claim, claim_path)
            _write_claim(claim_path)
            current_time = claim_path.stat().st_mtime  # by the file server's clock, which also dates the other claims
            other_claims = [claim for claim in self._read_claims() if claim.path != claim_path]
            if live_claims := [claim for claim in other_claims if claim.is_live(current_time)]:
                return False, live_claims
            for claim in other_claims:
                _delete_claim(claim.path)
            stop_event = threading.Event()
            stack.callback(stop_event.set)
            threading.Thread(target=_send_heartbeats, args=(claim_path, stop_event), daemon=True).start()
            self._claim_path, self._release_stack = claim_path, stack.pop_all()
            return False, []

    def _list_claim_paths(self) -> list[Path]:
        return list(self.path.parent.glob(f"{glob.escape(self.path.name)}.{'[0-9a-f]' * 8}.claim"))

    def _read_claims(self) -> list[_Claim]:
        return [claim for path in self._list_claim_paths() if (claim := _read_claim(path))]


def _is_flock_contended(descriptor: int, *, is_shared: bool) -> bool:
    """Try to take `flock`, which closing `descriptor` releases. Return True only if another process has it."""
    try:
        import fcntl

        fcntl.flock(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:  # Windows has no fcntl; a file system may give ENOSYS, ENOLCK or errno 524
        return isinstance(error, BlockingIOError | PermissionError)
    return False


def _write_claim(path: Path) -> None:
    with path.open("x", encoding="utf-8") as file:
        record = {
            "host": platform.node(),
            "process_table": _get_process_table_id(),
            "pid": os.getpid(),
            "start_time": _read_start_time(os.getpid()),
            "inode": os.fstat(file.fileno()).st_ino,  # a copy of the claim has another
        }
        json.dump(record, file)


def _read_claim(path: Path) -> _Claim | None:
    """Return None if the claim was deleted. One that is incomplete or unreadable is judged by its mtime."""
    try:
        try:
            with path.open("rb") as file:  # NFS refreshes its cached mtime when a file is opened
                status, content = os.fstat(file.fileno()), file.read()
        except PermissionError:
            status, content = path.stat(), b""
    except OSError:  # ENOENT, or ESTALE on NFS
        return None
    try:
        record, is_alive = json.loads(content), None
        if record["start_time"] and record["process_table"] and record["process_table"] == _get_process_table_id():
            is_alive = record["inode"] == status.st_ino and record["start_time"] == _read_start_time(record["pid"])
        return _Claim(path, record["host"], status.st_mtime, is_alive)
    except (ValueError, KeyError, TypeError):
        return _Claim(path, None, status.st_mtime, None)


def _delete_claim(path: Path) -> None:
    with suppress(OSError):  # it is already deleted, or another user owns it in a sticky directory
        path.unlink()


def _send_heartbeats(claim_path: Path, stop_event: threading.Event) -> None:
    while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
        with suppress(OSError):
            os.utime(claim_path)


def _get_process_table_id() -> str | None:
    """Return an ID that is equal for processes that see each other in /proc, or None if there is no /proc."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()
        return f"{platform.node()} {boot_id} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}"
    except OSError:
        return None


def _read_start_time(pid: int) -> int | None:
    """Return the start time of a process, which distinguishes reuses of `pid`, or None if it has exited."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return None if state in (b"Z", b"X") else int(fields[18])
