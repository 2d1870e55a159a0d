"""The lock on file systems whose `flock` works, fails, or excludes nothing, as a node-local one does between hosts."""

import errno
import fcntl
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from study.reporting.output_files import sync_output_files
from trainables.storage import path_lock
from trainables.storage.atomic_write import replace_atomically, write_atomically
from trainables.storage.cache import clear_cache, get_cache_directory, get_cache_path, lock_cache_entry
from trainables.storage.cache_lease import lease_entries
from trainables.storage.path_lock import LockHeldError, PathLock

ENTRY_NAME = f"{'a' * 20}.json"
# Takes a lock under another host name, with a `flock` that is local to that host, and holds it until stdin closes.
HOLDER_SCRIPT = """
import fcntl, pathlib, platform, sys
from trainables.storage import path_lock
host = sys.argv[2] or platform.node()
fcntl.flock, platform.node, path_lock.HEARTBEAT_INTERVAL_SECONDS = lambda *_: None, lambda: host, 0.02
with path_lock.PathLock(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(params=["working", "node_local", errno.ENOSYS, errno.ENOLCK, 524])
def any_flock(request, monkeypatch):
    def fake_flock(*_arguments):
        if request.param != "node_local":
            raise OSError(request.param, os.strerror(request.param))

    if request.param != "working":
        monkeypatch.setattr(fcntl, "flock", fake_flock)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STUDY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(path_lock, "MAX_POLL_INTERVAL_SECONDS", 0.02)


@contextmanager
def lock_in_other_process(path, host=""):
    command = [sys.executable, "-c", HOLDER_SCRIPT, path, host]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def set_claim_age(directory, seconds):
    for path in directory.glob("*.claim"):
        os.utime(path, (time.time() - seconds,) * 2)


def test_concurrent_increments_are_not_lost(tmp_path, any_flock):
    (counter_path := tmp_path / "counter").write_text("0")

    def increment_counter(seed):
        with PathLock(tmp_path / "lock"):
            count = int(counter_path.read_text())
            time.sleep(random.Random(seed).uniform(0, 0.002))
            counter_path.write_text(str(count + 1))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(increment_counter, range(30)))
    assert counter_path.read_text() == "30"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["counter", "lock"]


def test_holder_on_this_host_is_detected_until_it_is_killed(tmp_path, any_flock):
    lock = PathLock(tmp_path / "original" / "lock")
    with lock_in_other_process(lock.path) as holder:
        assert lock.is_held()
        with pytest.raises(LockHeldError):
            lock.acquire(0)
        assert not PathLock(shutil.copytree(lock.path.parent, tmp_path / "copy") / "lock").is_held()
        holder.kill()
    assert not lock.is_held()
    lock.acquire(0, on_wait=pytest.fail)
    lock.release()


def test_holder_on_other_host_is_detected_until_its_claim_expires(tmp_path, any_flock):
    lock, awaited_hosts = PathLock(tmp_path / "lock"), []
    with lock_in_other_process(lock.path, "host2") as holder:
        with pytest.raises(LockHeldError) as error:
            lock.acquire(0)
        assert error.value.host == "host2"
        holder.kill()
    set_claim_age(tmp_path, 20)
    assert lock.is_held()

    def expire_claim(host):
        awaited_hosts.append(host)
        set_claim_age(tmp_path, 31)
        assert not lock.is_held()

    lock.acquire(0, on_wait=expire_claim)
    lock.release()
    assert awaited_hosts == ["host2"]
    assert [path.name for path in tmp_path.iterdir()] == ["lock"]


def test_holder_with_only_flock_is_detected(tmp_path):
    """Release 0.1.0 writes no claim."""
    lock = PathLock(tmp_path / "lock")
    with lock.path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert lock.is_held()
        with pytest.raises(LockHeldError):
            lock.acquire(0)


def test_cache_entry_is_written_once_and_only_abandoned_partial_file_is_deleted(any_flock):
    path, is_writing = get_cache_path("digests", ENTRY_NAME), threading.Event()
    write_atomically(path.with_name(f".0123abcd.{path.name}"), "abandoned")

    def fill_entry():
        with lock_cache_entry(path) as is_missing:
            if is_missing:
                with replace_atomically(path) as partial_path:
                    partial_path.write_text("[1]")
                    is_writing.set()
                    clear_cache()
                    time.sleep(0.05)
            return is_missing

    with ThreadPoolExecutor(2) as pool:
        first_writer = pool.submit(fill_entry)
        assert is_writing.wait(30)
        assert (pool.submit(fill_entry).result(), first_writer.result()) == (False, True)
    assert (path.read_text(), list(path.parent.glob(".*"))) == ("[1]", [])


def test_suspended_writer_uses_entry_of_host_that_took_its_lock(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    path = get_cache_path("digests", ENTRY_NAME)
    with lock_cache_entry(path), replace_atomically(path) as partial_path:
        partial_path.write_text("[1]")
        set_claim_age(path.parent, 31)
        monkeypatch.setattr(path_lock.platform, "node", lambda: "host2")
        with lock_cache_entry(path) as is_missing:
            assert is_missing
            write_atomically(path, "[2]")
    assert path.read_text() == "[2]"


def test_leased_entry_survives_clearing(any_flock):
    with lease_entries(get_cache_directory):
        write_atomically(path := get_cache_path("digests", ENTRY_NAME), "[]")
        clear_cache()
        assert path.exists()
    clear_cache()
    assert list(get_cache_directory().iterdir()) == []


def test_report_files_are_written_after_killed_report(tmp_path, any_flock):
    with lock_in_other_process(tmp_path / "store" / "report.files.lock") as holder:
        holder.kill()
    sync_output_files(tmp_path / "report", {"results.csv": "a"})
    assert (tmp_path / "report" / "results.csv").read_text() == "a"
    assert not list(tmp_path.glob("store/*.claim"))
