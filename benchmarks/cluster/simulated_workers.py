"""Workers that sleep instead of training, and many of them in one process. Import this only after Ray has started."""

import inspect
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, Self
from unittest import mock

import numpy as np
import ray
from ray.actor import ActorClass
from ray.tune.execution.class_cache import _ActorClassCache

from benchmarks.fake_runs import RNG, build_fake_curve
from trainables.runtime.job_file_client import MAX_ATTACHMENT_BYTES
from trainables.storage.file_service import FileKey, FileService
from trainables.storage.run_directory import CURVE_NAME, OUTPUTS_NAME, RunOutputs, RunResult, serialize_arrays
from trainables.storage.run_progress import RunProgress
from trainables.training.job import JobRequest, JobResult, JobUpdate
from trainables.training.runner import PROGRESS_SECONDS
from trainables.tune import RunTrainable

PROCESS_COUNT = 2


@dataclass(frozen=True)
class SimulatedRun:
    """The duration and the files of every run."""

    seconds: float
    curves: list[bytes]  # one for each progress interval; the last is the complete curve
    outputs: bytes


def build_simulated_run(seconds: float, image_count: int, class_count: int, steps: int) -> SimulatedRun:
    logits = RNG.standard_normal((image_count, class_count), np.float32)
    outputs = RunOutputs(logits, RNG.random(image_count, np.float32), {"classification": RNG.random(steps)})
    curve_count = max(1, round(seconds / PROGRESS_SECONDS))
    curves = [build_fake_curve(outputs, steps * (index + 1) // curve_count, steps) for index in range(curve_count)]
    return SimulatedRun(
        seconds, [serialize_arrays(curve.to_arrays()) for curve in curves], serialize_arrays(outputs.to_arrays())
    )


class SleepingWorker:
    """A `Worker` with one slot, which sends the messages and files of a real run at the same times."""

    has_log_text, node_error = False, None

    def __init__(self, files: FileService, run: SimulatedRun) -> None:
        self.busy_intervals: list[tuple[float, float]] = []  # in `time.monotonic`, which all processes share
        self._files, self._run, self._stop_event = files, run, threading.Event()
        self._requests: deque[JobRequest] = deque()
        self._updates: deque[JobUpdate] = deque(maxlen=1)
        self._upload_thread = ThreadPoolExecutor(1)

    @property
    def is_idle(self) -> bool:
        return not self._requests

    has_free_slot = is_idle

    @property
    def is_stopping(self) -> bool:
        return self._stop_event.is_set()

    def request_stop(self) -> None:
        self._stop_event.set()

    def submit_job(self, request: JobRequest) -> None:
        self._requests.append(request)

    def collect_updates(self) -> list[JobUpdate]:
        return [self._updates.pop()] if self._updates else []

    def poll_jobs(self) -> list[JobResult]:
        job_result = self._execute_job(self._requests[0])
        self._requests.popleft()
        return [job_result]

    def _execute_job(self, request: JobRequest) -> JobResult:
        run, job_id, steps, start_time = self._run, request.job_id, request.until, time.monotonic()
        self.busy_intervals.append((start_time, start_time + run.seconds))
        upload: Future[None] | None = None
        curve_seconds = 0.0
        for index, curve in enumerate(run.curves, 1):
            seconds = run.seconds * index / len(run.curves)
            if self._stop_event.wait(start_time + seconds - time.monotonic()):
                return JobResult(job_id, None)
            if index < len(run.curves):
                progress = RunProgress("simulated", steps * index // len(run.curves), steps, seconds)
                self._updates.append(JobUpdate(job_id, progress))
                if (upload is None or upload.done()) and seconds - curve_seconds >= request.min_update_seconds:
                    curve_seconds = seconds
                    upload = self._upload_thread.submit(self._files.write_chunks, FileKey(job_id, CURVE_NAME), [curve])
        if upload:
            upload.result()
        files = {CURVE_NAME: run.curves[-1], OUTPUTS_NAME: run.outputs}
        if len(run.outputs) > MAX_ATTACHMENT_BYTES:
            self._files.write_chunks(FileKey(job_id, OUTPUTS_NAME), [files.pop(OUTPUTS_NAME)])
        return JobResult(job_id, RunResult("complete", steps, run.seconds, 0.5), files=files)


class SimulatedTrainable(RunTrainable):
    """The real trainable, with a `SleepingWorker`."""

    def __new__(cls, *_args: object, **_options: object) -> Self:
        """Install no signal handler, because this is not the main thread."""
        self = object.__new__(cls)
        self._is_report_due = threading.Event()
        return self

    def __init__(self, run: SimulatedRun, **options: Any) -> None:
        self._run = run
        super().__init__(**options)

    def _create_worker(self, config: Any) -> Any:
        self.worker = SleepingWorker(self._files, self._run)
        return self.worker


class WorkerProcess:
    """A Ray actor that contains many trainables. Each call of one of them is still a separate Ray task."""

    def __init__(self, run: SimulatedRun) -> None:
        self._run = run
        self._trainables: dict[int, SimulatedTrainable] = {}

    async def create_trainable(self, index: int, options: dict[str, Any]) -> None:
        self._trainables[index] = SimulatedTrainable(self._run, **options)

    async def call_trainable(self, index: int, method_name: str, *arguments: object, **options: object) -> Any:
        result = getattr(self._trainables[index], method_name)(*arguments, **options)
        return await result if inspect.isawaitable(result) else result

    async def get_process_id(self) -> int:
        return os.getpid()

    async def list_busy_intervals(self) -> list[list[tuple[float, float]]]:
        """Return the intervals of each worker that has started."""
        workers = [trainable.worker for trainable in self._trainables.values() if hasattr(trainable, "worker")]
        return [worker.busy_intervals for worker in workers if worker.busy_intervals]


class _TrainableHandle:
    """What Tune and the driver use in place of the handle of a separate actor."""

    def __init__(self, process: Any, index: int, options: dict[str, Any]) -> None:
        self._process, self._index = process, index
        creation_reference = process.create_trainable.remote(index, options)
        self.__ray_ready__ = SimpleNamespace(remote=lambda: creation_reference)

    def __getattr__(self, method_name: str) -> SimpleNamespace:
        if method_name.startswith("_"):
            raise AttributeError(method_name)
        return SimpleNamespace(remote=partial(self._process.call_trainable.remote, self._index, method_name))


@contextmanager
def simulate_workers(run: SimulatedRun) -> Iterator[list[Any]]:
    """Make Tune create its actors inside `PROCESS_COUNT` instances of `WorkerProcess`, and yield their handles."""
    process_class: Any = ray.remote(num_cpus=0, max_concurrency=100_000)(WorkerProcess)  # type: ignore[call-overload]
    processes, indices = [process_class.remote(run) for _ in range(PROCESS_COUNT)], itertools.count()
    ray.get([process.get_process_id.remote() for process in processes])

    def create_handle(**options: Any) -> _TrainableHandle:
        return _TrainableHandle(processes[(index := next(indices)) % PROCESS_COUNT], index, options)

    actor_class = mock.Mock(ActorClass)
    actor_class.options.return_value.remote = create_handle
    with mock.patch.object(_ActorClassCache, "get", return_value=actor_class):
        yield processes
