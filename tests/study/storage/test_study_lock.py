"""The study lock between hosts that share a file system with no common `flock`."""

import errno
import fcntl
import platform

import pytest

from study.storage.status import StudyStatus
from study.storage.store import StoreReader
from study.storage.store_writer import StoreWriter
from tests.trainables.storage.test_path_lock import lock_in_other_process, set_claim_age
from trainables.errors import InputError
from trainables.storage import path_lock


@pytest.fixture
def store(tmp_path, monkeypatch):
    def raise_unsupported(*_arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    (tmp_path / "store" / "runs").mkdir(parents=True)
    return StoreReader(tmp_path)


def test_study_on_other_host_is_rejected_while_it_runs_and_resumes_after_kill(store, monkeypatch, capsys):
    monkeypatch.setattr("study.storage.store_writer.LOCK_TIMEOUT_SECONDS", 0)
    with lock_in_other_process(store.lock_path, "host2") as driver:
        assert store.is_running()
        with pytest.raises(InputError, match="already running on host2"), StoreWriter(store):
            pass
        driver.kill()
    capsys.readouterr()
    set_claim_age(store.root, path_lock.CLAIM_TIMEOUT_SECONDS - 0.7)
    with StoreWriter(store):
        assert store.is_running()
    assert "has stopped on host2" in capsys.readouterr().out
    assert not store.is_running()


def test_suspended_driver_stops_writing_after_takeover(store, monkeypatch):
    with StoreWriter(store) as suspended_writer:
        set_claim_age(store.root, 31)
        monkeypatch.setattr(platform, "node", lambda: "host2")
        with StoreWriter(store) as new_writer:
            new_writer.save_status(StudyStatus("new"))
            with pytest.raises(InputError, match="took over"):
                suspended_writer.save_status(StudyStatus("suspended"))
    assert store.read_status().name == "new"
