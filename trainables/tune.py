"""The trainable that Ray Tune runs on each GPU or core. No other module of this package imports Ray."""

import asyncio
import os
import signal
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue
from types import FrameType
from typing import Any, Self

import ray
from ray import tune

from trainables.errors import InputError
from trainables.kernels.validation import get_fallback_notice
from trainables.runtime.device import check_gpu_is_visible, configure_device
from trainables.runtime.node_check import NodeCheck
from trainables.runtime.process import hide_gpus, preload_modules
from trainables.storage.file_proxy import FileProxy
from trainables.training.job import JobRequest, JobResult, WorkerReport
from trainables.training.worker import Worker

# A worker reports as soon as it starts, a job ends or a slot becomes free, and otherwise at these intervals, or
# at its latest job's `min_update_seconds` if that is longer.
REPORT_SECONDS, LOG_REPORT_SECONDS = 2.0, 0.5
MAX_BLOCKING_CALLS = 32  # more than the driver makes at once: a report, a poll and its limit of chunks per node


@dataclass(frozen=True, repr=False)
class WorkerConfig:
    """The options that the driver passes to every `RunTrainable`. See `Worker` for their meaning."""

    node_check: NodeCheck
    uses_gpu: bool
    slot_count: int
    fit_to_memory: bool


class RunTrainable(tune.Trainable):
    """A Tune actor that wraps one `Worker`, for any method.

    A Tune trial starts with one job, and the driver submits more. The worker runs in a separate thread, so that
    training continues while the driver is busy. A run's failure is a result, so a trial error in Tune means that the
    process was lost. This is an asyncio actor, so that the driver can call it while Tune waits for `train`.
    """

    _is_report_due: threading.Event
    _worker: Worker | None = None
    _is_stop_requested = False
    _has_ended = False

    def __new__(cls, *_args: object, **_options: object) -> Self:
        """Install the SIGTERM handler: Ray runs no other method of an asyncio actor in the main thread."""
        self = super().__new__(cls)
        self._is_report_due = threading.Event()
        signal.signal(signal.SIGTERM, self._handle_sigterm)
        # `multiprocessing.Pool.terminate` waits until SIGTERM has ended its forked processes.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # Ray's processes inherit a mask that blocks it
        return self

    def setup(self, config: dict[str, Any]) -> None:
        self._files = FileProxy()
        self._thread_pool = ThreadPoolExecutor(MAX_BLOCKING_CALLS)
        self._node_id = ray.get_runtime_context().get_node_id()
        self._requests: SimpleQueue[JobRequest] = SimpleQueue()
        self._results: deque[JobResult] = deque()
        self._startup_error: str | None = None
        self._error: BaseException | None = None
        self._is_error_reported = False
        self._submitted_count = 0
        # The number of requests that the worker thread has received, or None while it has no free slot. A free slot is
        # reported only if this equals `_submitted_count`, because a request that is still queued would fill it.
        self._free_slot_request_count: int | None = None
        self._first_request: JobRequest = config["job"]
        self.submit_job(self._first_request)
        self.request_report()
        threading.Thread(target=self._run_worker, args=[config["worker"]], daemon=True).start()

    def cleanup(self) -> None:
        self._has_ended = True
        self._files.close()

    def submit_job(self, request: JobRequest) -> None:
        self._submitted_count += 1
        self._min_report_seconds = request.min_update_seconds
        self._requests.put(request)

    def request_report(self) -> None:
        self._is_report_due.set()

    def request_stop(self) -> None:
        self._is_stop_requested = True
        if self._worker:
            self._worker.request_stop()
        self.request_report()

    @ray.method(enable_task_events=False)  # Ray keeps a task's arguments in memory until it has sent its events
    async def call_file_proxy(self, method_name: str, *arguments: object) -> Any:
        """Call one of the methods that `FileProxy` has for the driver."""
        return await asyncio.wrap_future(self._thread_pool.submit(getattr(self._files, method_name), *arguments))

    async def train(self) -> dict[str, Any]:
        """Return the next report. The base class would add the whole config to it, which the driver does not need."""
        return await asyncio.wrap_future(self._thread_pool.submit(self.step))

    def step(self) -> dict[str, Any]:
        if self._is_error_reported:
            raise RuntimeError("the worker cannot continue") from self._error
        deadline = time.monotonic() + REPORT_SECONDS
        timeout = max(LOG_REPORT_SECONDS, self._min_report_seconds)
        while not self._is_report_due.wait(timeout):
            if time.monotonic() >= deadline or (self._worker and self._worker.has_log_text):
                break
            timeout = LOG_REPORT_SECONDS
        self._is_report_due.clear()
        return {"report": self._create_report()}

    def _create_report(self) -> WorkerReport:
        self._is_error_reported = self._error is not None  # this last report has the traceback
        if not (worker := self._worker):
            return WorkerReport(node=self._node_id, node_error=self._startup_error)
        results = [self._results.popleft() for _ in range(len(self._results))]
        return WorkerReport(
            results,
            has_free_slot=self._free_slot_request_count == self._submitted_count and not self._error,
            notice=get_fallback_notice(),
            updates=worker.collect_updates(),
            is_stopping=worker.is_stopping,
            node=self._node_id,
            node_error=worker.node_error,
        )

    def _handle_sigterm(self, signal_number: int, _frame: FrameType | None) -> None:
        if self._has_ended:  # Ray also sends SIGTERM to end the process
            os._exit(128 + signal_number)
        self.request_stop()

    def _run_worker(self, config: WorkerConfig) -> None:
        try:
            try:
                self._worker = worker = self._create_worker(config)
            except InputError as error:
                self._startup_error = str(error)
            else:
                if self._is_stop_requested:
                    worker.request_stop()
                self._run_jobs(worker)
        except BaseException as error:
            self._error = error
        self.request_report()

    def _run_jobs(self, worker: Worker) -> None:
        request_count = 0
        while True:
            while worker.is_idle or not self._requests.empty():
                worker.submit_job(self._requests.get())
                request_count += 1
            results = worker.poll_jobs()
            self._results.extend(results)
            previous_count = self._free_slot_request_count
            self._free_slot_request_count = request_count if worker.has_free_slot else None
            if results or self._free_slot_request_count not in (None, previous_count):
                self.request_report()

    def _create_worker(self, config: WorkerConfig) -> Worker:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # a method's child processes inherit this mask
        sys.breakpointhook = lambda *_args, **_options: None  # a breakpoint left from --debug would block forever
        if not config.uses_gpu:
            hide_gpus()  # Ray hides no GPU from an actor that requested none
        if node_error := config.node_check.find_error():
            raise InputError(node_error)
        if config.uses_gpu:
            check_gpu_is_visible()
        settings = self._first_request.spec.common_settings
        needs_timm = settings.backbone != "small" and not settings.freeze
        preload_modules(*(["timm"] if needs_timm else []))  # the collection after each run then skips the libraries
        return Worker(configure_device(), self._files, config.slot_count, fit_to_memory=config.fit_to_memory)
