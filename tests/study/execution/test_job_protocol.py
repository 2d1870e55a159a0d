"""A real worker, dispatcher and driver in one process, with injected faults. Each message is pickled, as in Ray."""

import errno
import os
import pickle
from unittest import mock

import numpy as np
import pytest
import torch

from study.execution.dispatcher import Dispatcher
from study.scheduling.driver import Driver
from study.scheduling.retry_policy import MAX_ATTEMPTS, MAX_NODE_LOSSES
from study.storage.store import StoreReader
from study.storage.store_writer import StoreWriter
from tests.studies import load_plan, write_study
from trainables.runtime import job_file_client, log_buffer
from trainables.runtime.device import DeviceConfig
from trainables.runtime.failures import FailureKind, classify_failure
from trainables.storage.run_directory import RunDirectory
from trainables.training import runner
from trainables.training.job import JobUpdate, WorkerReport
from trainables.training.trainer import Trainer
from trainables.training.worker import Worker, execute_run

STEPS = 8


class Cluster:
    """A study of one run. A worker's id is also that of its node."""

    def __init__(self, driver):
        self.driver, self.shutdown = driver, mock.Mock(is_requested=False)
        self.dispatcher, self.workers = Dispatcher(driver, self.shutdown, 1, None, print), {}
        [(self.job, _)] = driver.scheduler.list_unfinished_jobs()
        self.directory = driver.store.get_run_directory(self.job.run)

    def start_worker(self, worker_id, files=None):
        self.workers[worker_id] = worker = Worker(DeviceConfig(torch.device("cpu")), files or self.driver.files)
        message = pickle.dumps(self.dispatcher.add_worker(worker_id))
        assert os.fsencode(self.driver.store.directory) not in message
        worker.submit_job(pickle.loads(message))
        return worker

    def send_report(self, worker_id, results=()):
        worker = self.workers[worker_id]
        state = {"is_stopping": worker.is_stopping, "node": worker_id, "node_error": worker.node_error}
        report = WorkerReport(list(results), updates=worker.collect_updates(), **state)
        self.dispatcher.handle_report(worker_id, pickle.loads(pickle.dumps(report)))

    def finish_job(self, worker_id):
        self.send_report(worker_id, self.workers[worker_id].run_jobs([]))

    def list_statuses(self):
        return [result.status for result in self.driver.scheduler.list_finished_results()]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setattr("trainables.training.worker.SOLE_JOB_SLICE_SECONDS", 0)
    monkeypatch.setattr(runner, "PROGRESS_SECONDS", 0)
    with StoreWriter(StoreReader(tmp_path / "out")) as writer:
        yield Cluster(Driver(load_plan(write_study(tmp_path, seeds=1, steps=STEPS)), writer))


def train_until(worker, step):
    while not worker.trainers or worker.trainers[0].step < step:
        assert worker.poll_jobs() == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="a run is bit-reproducible only on a CPU")
def test_run_that_moves_between_workers_has_identical_outputs(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(job_file_client, "CHUNK_BYTES", 10_000)
    train_until(preempted := cluster.start_worker("preempted"), 2)
    preempted.request_stop()
    cluster.finish_job("preempted")
    assert cluster.directory.read_checkpoint()["step"] == 2
    assert cluster.dispatcher.refill_worker("preempted", has_free_slot=True) is None

    train_until(partitioned := cluster.start_worker("partitioned"), 4)
    cluster.dispatcher.remove_worker("partitioned", is_node_lost=True)
    replacement = cluster.start_worker("replacement")
    monkeypatch.setattr(runner, "CHECKPOINT_SECONDS", 0)
    assert [job_result.result for job_result in partitioned.run_jobs([])] == [None]
    assert cluster.directory.read_checkpoint()["step"] == 2

    with mock.patch.object(Trainer, "_launch_step", autospec=True, side_effect=Trainer._launch_step) as launch_step:
        cluster.send_report("replacement", replacement.run_jobs([]))
    assert (launch_step.call_count, cluster.list_statuses()) == (STEPS - 2, ["complete"])
    execute_run(cluster.job.spec, expected_path := tmp_path / "expected", keep_weights=True)
    expected = RunDirectory(expected_path)
    np.testing.assert_equal(vars(cluster.directory.read_outputs()), vars(expected.read_outputs()))
    assert {path.name for path in cluster.directory.path.iterdir()} == {path.name for path in expected_path.iterdir()}


def test_lost_nodes_use_no_attempts_but_crashes_do(cluster):
    for is_node_lost in [True] * 2 * MAX_ATTEMPTS + [False] * MAX_ATTEMPTS:
        assert cluster.list_statuses() == []
        request = cluster.dispatcher.add_worker("a")
        update = JobUpdate(request.job_id, error="RuntimeError: device-side assert")
        cluster.dispatcher.handle_report("a", WorkerReport(updates=[update]))
        cluster.dispatcher.remove_worker("a", is_node_lost=is_node_lost)
    assert cluster.directory.read_result().reason == "RuntimeError: device-side assert"


def test_run_fails_if_no_worker_can_ever_finish_it(cluster):
    for worker_id in map(str, range(MAX_NODE_LOSSES)):
        assert cluster.list_statuses() == []
        cluster.start_worker(worker_id).request_stop()
        cluster.finish_job(worker_id)
    assert cluster.list_statuses() == ["failed"]


def test_full_disks_of_nodes_are_reported_and_do_not_fail_run(cluster, monkeypatch):
    monkeypatch.setattr("study.scheduling.retry_policy.MAX_NODE_LOSSES", 2)
    nodes = list("abcd")
    with mock.patch.object(runner, "build_trainer", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        for node in nodes:
            cluster.start_worker(node)
            cluster.finish_job(node)
    assert all("disk is full" in cluster.workers[node].node_error for node in nodes)
    assert not any(map(cluster.dispatcher.accepts_jobs, nodes))
    cluster.start_worker("intact")
    cluster.finish_job("intact")
    assert (cluster.list_statuses(), cluster.shutdown.request_stop.call_count) == (["complete"], 0)


def test_full_disk_of_driver_stops_study_and_blames_no_node(cluster, monkeypatch):
    monkeypatch.setattr(runner, "CHECKPOINT_SECONDS", 0)
    train_until(cluster.start_worker("a"), 1)
    with mock.patch("os.fsync", side_effect=(error := OSError(errno.ENOSPC, "No space left on device"))):
        cluster.finish_job("a")
    cluster.shutdown.request_stop.assert_called_with(error)
    assert (cluster.workers["a"].node_error, cluster.directory.read_result()) == (None, None)
    assert cluster.dispatcher.accepts_jobs("a")


def test_worker_stops_if_driver_is_unreachable_but_not_if_method_raises_connection_error(cluster, monkeypatch):
    monkeypatch.setattr(runner, "CHECKPOINT_SECONDS", 0)
    files = mock.Mock(wraps=cluster.driver.files, **{"write_chunks.side_effect": ConnectionError})
    disconnected = cluster.start_worker("disconnected", files)
    cluster.finish_job("disconnected")
    assert (disconnected.is_stopping, cluster.list_statuses()) == (True, [])
    monkeypatch.setattr(Trainer, "_launch_step", mock.Mock(side_effect=ConnectionError))
    connected = cluster.start_worker("connected")
    cluster.finish_job("connected")
    assert (connected.is_stopping, cluster.list_statuses()) == (False, ["failed"])


def test_result_from_worker_that_does_not_have_the_job_is_ignored(cluster):
    job_results = cluster.start_worker("a").run_jobs([])
    cluster.dispatcher.remove_worker("a")
    cluster.start_worker("b")
    cluster.send_report("b", job_results)
    assert (cluster.directory.read_result(), cluster.dispatcher.has_jobs("b")) == (None, True)


def test_progress_and_end_of_output_reach_store_while_run_trains(cluster, monkeypatch):
    launch_step = Trainer._launch_step
    monkeypatch.setattr(log_buffer, "MAX_BUFFER_BYTES", 14)
    monkeypatch.setattr(Trainer, "_launch_step", lambda trainer: print("step", trainer.step) or launch_step(trainer))
    train_until(cluster.start_worker("a"), 4)
    cluster.send_report("a")
    store, run = cluster.driver.store, cluster.job.run
    assert store.read_progress(run).step == 3
    assert store.find_log(run).read_text() == "\n[14 bytes of output are omitted]\nstep 2\nstep 3\n"
    cluster.finish_job("a")
    assert (store.find_log(run).read_text().splitlines()[-1], store.read_progress(run)) == ("step 7", None)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("any message"), FailureKind.GPU_OUT_OF_MEMORY),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), FailureKind.GPU_OUT_OF_MEMORY),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"), FailureKind.GPU),
        (ValueError("this method needs CUDA, or it runs out of memory"), FailureKind.RUN),
    ],
)
def test_failure_is_classified_by_exception_type(error, expected):
    assert classify_failure(error) is expected
