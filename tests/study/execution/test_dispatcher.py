"""The dispatcher with a real driver. The tests simulate the workers."""

import numpy as np
import pytest

from study.execution.dispatcher import Dispatcher
from study.execution.signals import GracefulShutdown
from study.scheduling.driver import Driver
from study.storage.store import StoreReader
from study.storage.store_writer import StoreWriter
from tests.studies import load_plan, write_study
from trainables.runtime.failures import FailureKind
from trainables.storage.run_directory import OUTPUTS_NAME, RunOutputs, RunResult, serialize_arrays
from trainables.training.job import JobResult, WorkerReport


@pytest.fixture
def create_dispatcher(tmp_path):
    def build_dispatcher(slot_count, job_limit=None, notify=print, **content):
        driver = Driver(load_plan(write_study(tmp_path, **content)), writer)
        return Dispatcher(driver, GracefulShutdown(), slot_count, job_limit, notify), driver.scheduler

    with StoreWriter(StoreReader(tmp_path / "out")) as writer:
        yield build_dispatcher


def fill_worker(dispatcher, worker_id, first_request=None):
    requests = [first_request] if first_request else []
    while request := dispatcher.refill_worker(worker_id, has_free_slot=True):
        requests.append(request)
    return requests


def start_worker(dispatcher, worker_id):
    request = dispatcher.add_worker(worker_id)
    return fill_worker(dispatcher, worker_id, request) if request else []


def finish_job(dispatcher, worker_id, request, failure=None, *, was_shared=True):
    zeros = np.zeros((1797, 5), np.float32)
    result = RunResult("failed", error="injected") if failure else RunResult("complete", request.until, 1, 1)
    files = {OUTPUTS_NAME: serialize_arrays(RunOutputs(zeros, zeros[:, 0], {}).to_arrays())}
    dispatcher.handle_report(worker_id, WorkerReport([JobResult(request.job_id, result, failure, was_shared, files)]))


def get_run(request):
    with request.spec.load_spec() as spec:
        return spec.hash


def test_jobs_are_limited_by_slots_memory_and_the_total(create_dispatcher):
    dispatcher, _ = create_dispatcher(slot_count=3, job_limit=5, seeds=9)
    first_request = dispatcher.add_worker("a")
    assert dispatcher.refill_worker("a", has_free_slot=False) is None
    assert len(fill_worker(dispatcher, "a", first_request)) == 3
    assert [len(start_worker(dispatcher, worker_id)) for worker_id in "bc"] == [2, 0]
    finish_job(dispatcher, "a", first_request)
    assert (len(fill_worker(dispatcher, "a")), dispatcher.worker_count) == (1, 2)


def test_out_of_memory_run_fails_only_after_exclusive_retry(create_dispatcher):
    dispatcher, scheduler = create_dispatcher(slot_count=2, seeds=4)
    large_request, other_request = start_worker(dispatcher, "a")
    finish_job(dispatcher, "a", large_request, FailureKind.GPU_OUT_OF_MEMORY)
    finish_job(dispatcher, "a", other_request)
    (retried_request,) = fill_worker(dispatcher, "a")
    finish_job(dispatcher, "a", retried_request, FailureKind.GPU_OUT_OF_MEMORY, was_shared=False)
    assert list(scheduler.get_status().failures) == [get_run(large_request)]
    assert len(fill_worker(dispatcher, "a")) == 2


@pytest.mark.parametrize("seed", range(5))
def test_only_the_run_that_crashes_its_worker_fails(seed, create_dispatcher):
    dispatcher, scheduler = create_dispatcher(slot_count=4, seeds=12)
    random = np.random.default_rng(seed)
    crashing_run, workers = random.choice([job.run for job, _ in scheduler.list_unfinished_jobs()]), {}
    for _ in range(1000):
        worker_id = str(random.integers(3))
        requests = workers.pop(worker_id, None)
        requests = requests + fill_worker(dispatcher, worker_id) if requests else start_worker(dispatcher, worker_id)
        if not requests:
            continue
        request = requests.pop(random.integers(len(requests)))
        if get_run(request) != crashing_run:
            finish_job(dispatcher, worker_id, request)
        if get_run(request) == crashing_run or not requests:
            dispatcher.remove_worker(worker_id)
        else:
            workers[worker_id] = requests
    status = scheduler.get_status()
    assert (list(status.failures), status.phases) == ([crashing_run], {"grid": {"complete": 11, "failed": 1}})


def test_notice_of_several_workers_is_printed_once(create_dispatcher):
    dispatcher, _ = create_dispatcher(slot_count=1, notify=(lines := []).append)
    for worker_id in "ab":
        dispatcher.add_worker(worker_id)
        for _ in range(2):
            dispatcher.handle_report(worker_id, WorkerReport(notice="no compiler"))
    assert lines == ["no compiler"]


def test_idle_worker_gets_next_job_instead_of_new_worker(create_dispatcher):
    dispatcher, _ = create_dispatcher(slot_count=1, seeds=2)
    (request,), (lost_request,) = (start_worker(dispatcher, worker_id) for worker_id in "ab")
    finish_job(dispatcher, "a", request)
    assert fill_worker(dispatcher, "a") == []
    dispatcher.remove_worker("b")
    assert dispatcher.add_worker("c") is None
    assert [get_run(request) for request in fill_worker(dispatcher, "a")] == [get_run(lost_request)]
