"""Assigns jobs to workers. This module does not use Ray: `tune_executor` connects it to Tune."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from study.execution.signals import GracefulShutdown
from study.scheduling.driver import Driver
from study.scheduling.job_queue import Job
from trainables.errors import InputError
from trainables.training.job import JobRequest, JobResult, WorkerReport


@dataclass
class _WorkerState:
    slot_count: int
    jobs: dict[str, Job] = field(default_factory=dict)  # by job id
    is_exclusive: bool = False  # it has one job, which must not share the device
    has_reported: bool = False
    is_stopping: bool = False
    node: str | None = None  # known from its first report


class Dispatcher:
    """Tracks the jobs of each worker, and passes their results to the driver."""

    def __init__(
        self,
        driver: Driver,
        shutdown: GracefulShutdown,
        slot_count: int,
        job_limit: int | None,
        notify: Callable[[str], None],
    ) -> None:
        """`slot_count` limits the jobs of one worker, and `job_limit` those of all workers."""
        self._driver, self._shutdown, self._job_limit = driver, shutdown, job_limit
        self.slot_count = slot_count  # a change applies to the workers that are added afterwards
        self._failed_nodes: set[str] = set()  # the ids of the nodes whose workers get no more jobs
        self._notify = notify
        self._notices: set[str] = set()
        self._workers: dict[str, _WorkerState] = {}

    @property
    def worker_count(self) -> int:
        return len(self._workers)

    def add_worker(self, worker_id: str) -> JobRequest | None:
        """Add a worker and return its first job. Return None and add no worker if there is no job for a new one."""
        # An idle worker needs no start-up time.
        if any(not worker.jobs and self._is_usable(worker) for worker in self._workers.values()):
            return None
        if request := self._assign_job(worker := _WorkerState(self.slot_count)):
            self._workers[worker_id] = worker
        return request

    def handle_report(self, worker_id: str, report: WorkerReport) -> None:
        """Updates and results are ignored unless their job is assigned to this worker."""
        worker = self._workers[worker_id]
        worker.has_reported, worker.node = True, report.node
        worker.is_stopping |= report.is_stopping
        if report.notice and report.notice not in self._notices:
            self._notices.add(report.notice)
            self._notify(report.notice)
        if error := self._driver.files.error:
            self._shutdown.request_stop(error)
        if report.node_error:
            self._failed_nodes.add(report.node)
        for update in report.updates:
            if job := worker.jobs.get(update.job_id):
                with self._stop_on_error():
                    self._driver.handle_job_update(job, update)
        for job_result in report.results:
            self._end_job(worker, job_result)
        if report.node_error and not report.is_stopping:  # the worker has failed to start
            for job_id in list(worker.jobs):
                self._end_job(worker, JobResult(job_id, None))

    def accepts_jobs(self, worker_id: str) -> bool:
        """Return False once the worker is stopping, or its node has an error."""
        return self._is_usable(self._workers[worker_id])

    def refill_worker(self, worker_id: str, *, has_free_slot: bool) -> JobRequest | None:
        worker = self._workers[worker_id]
        if not self._is_usable(worker):
            return None
        if worker.jobs and not (has_free_slot and self.has_free_slot(worker_id)):
            return None
        return self._assign_job(worker)

    def update_curves(self) -> None:
        with self._stop_on_error():
            self._driver.update_curves()

    def has_jobs(self, worker_id: str) -> bool:
        return bool(self._workers[worker_id].jobs)

    def has_free_slot(self, worker_id: str) -> bool:
        """Return whether the worker's jobs allow another. Its report says whether its memory does."""
        worker = self._workers[worker_id]
        return not worker.is_exclusive and len(worker.jobs) < worker.slot_count

    def is_result_expected(self) -> bool:
        """Return whether a started worker has a job, whose result may lead to more jobs."""
        return any(worker.jobs and worker.has_reported for worker in self._workers.values())

    @property
    def is_searching(self) -> bool:
        return self._driver.scheduler.is_searching

    def remove_worker(self, worker_id: str, *, is_node_lost: bool = False) -> None:
        """Remove a worker whose process has ended, and retry the jobs that it still has.

        That costs each job an attempt, unless the worker was stopping, its node has an error, or `is_node_lost`.
        """
        worker = self._workers.pop(worker_id)
        if self._shutdown.is_requested:
            return
        is_node_lost |= not self._is_usable(worker)
        for job in worker.jobs.values():
            with self._stop_on_error():
                if is_node_lost and not worker.has_reported:  # it may never have started
                    self._driver.requeue_job(job)
                else:
                    self._driver.handle_lost_job(job, was_shared=len(worker.jobs) > 1, is_node_lost=is_node_lost)

    def _is_usable(self, worker: _WorkerState) -> bool:
        return not worker.is_stopping and worker.node not in self._failed_nodes

    def _assign_job(self, worker: _WorkerState) -> JobRequest | None:
        job_count = sum(len(state.jobs) for state in self._workers.values())
        if self._shutdown.is_requested or (self._job_limit and job_count >= self._job_limit):
            return None
        worker.is_exclusive = not worker.jobs and self._driver.scheduler.has_exclusive_job
        with self._stop_on_error():
            if job := self._driver.get_next_job(is_exclusive=worker.is_exclusive):
                request = self._driver.create_request(job)
                worker.jobs[request.job_id] = job
                return request
        return None

    def _end_job(self, worker: _WorkerState, job_result: JobResult) -> None:
        if job := worker.jobs.pop(job_result.job_id, None):
            with self._stop_on_error():
                if job_result.result is None and worker.node in self._failed_nodes:
                    self._driver.requeue_job(job, job_result.log_text)
                else:
                    self._driver.handle_job_result(job, job_result)

    @contextmanager
    def _stop_on_error(self) -> Iterator[None]:
        """Stop gracefully after an error or a `stop_reason`. Tune would end the runs without a checkpoint."""
        try:
            yield
        except (InputError, OSError) as error:
            self._shutdown.request_stop(error)
        if self._driver.scheduler.stop_reason:
            self._shutdown.request_stop()
