"""A driver that is interrupted while it stores a result must not change the results that are already stored."""

import errno
from unittest import mock

import numpy as np
import pytest

from study.scheduling.driver import Driver
from study.storage.store import StoreReader
from study.storage.store_writer import StoreWriter
from tests.studies import load_plan, write_study
from trainables.errors import InputError
from trainables.storage import run_directory
from trainables.storage.job_service.service import JobFileService
from trainables.storage.run_directory import OUTPUTS_NAME, RunOutputs, RunResult, serialize_arrays
from trainables.training.job import JobResult


def create_outputs(logit):
    return RunOutputs(np.full((3, 2), logit, np.float32), np.ones(3, np.float32), {})


def test_rung_keeps_its_outputs_if_result_of_later_step_cannot_be_written(tmp_path):
    store, files = StoreReader(tmp_path), JobFileService()
    directory = store.get_run_directory("1a")
    directory.save_result(RunResult("stopped", 2, threshold=0.5), create_outputs(2))
    job_id = files.open_job(directory, {}, total_steps=9).job_id
    attachments = {OUTPUTS_NAME: serialize_arrays(create_outputs(9).to_arrays())}
    full_disk = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(run_directory, "write_atomically", side_effect=full_disk), pytest.raises(OSError):  # noqa: PT011
        files.commit_result(job_id, RunResult("complete", 9, threshold=0.5), attachments)
    stored = store.find_result("1a", 2)
    assert (stored.result.steps_done, stored.directory.read_outputs().logits.max()) == (2, 2)


def test_driver_that_lost_its_lock_changes_no_run(tmp_path):
    with StoreWriter(store := StoreReader(tmp_path / "out")) as writer:
        driver = Driver(load_plan(write_study(tmp_path, seeds=2)), writer)
        job = driver.get_next_job()
        [claim_path] = store.lock_path.parent.glob("*.claim")
        claim_path.unlink()  # as a driver on another host does when it takes over
        directory = store.get_run_directory(job.run)
        directory.save_result(expected := RunResult("complete", job.until, threshold=0.5), create_outputs(1))
        with pytest.raises(InputError, match="took over"):
            driver.handle_job_result(job, JobResult(driver.create_request(job).job_id, RunResult("failed")))
        with pytest.raises(InputError, match="took over"):
            driver.get_next_job()
    assert (directory.read_result(), list(store.runs_path.iterdir())) == (expected, [directory.path])
