"""The worker that interleaves several runs on one device, from a single host thread.

A GPU time-slices between processes, but the streams of one process overlap.
On a CPU the same code runs with one slot.
"""

import gc
import time
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from trainables.errors import InputError
from trainables.preparation.artifacts.registry import ArtifactRegistry
from trainables.preparation.serialized_spec import SerializedRunSpec
from trainables.run_spec import RunSpec
from trainables.runtime.coroutines import POLL_SECONDS, Condition, Coroutine
from trainables.runtime.device import DeviceConfig, configure_device
from trainables.storage.file_service import FileService
from trainables.storage.job_service.service import JobFileService
from trainables.storage.run_directory import RunDirectory, RunResult
from trainables.training.job import JobRequest, JobResult, JobUpdate
from trainables.training.memory_budget import MemoryBudget, get_memory_key
from trainables.training.run_context import RunContext, Slot
from trainables.training.runner import Runner
from trainables.training.trainer import DeviceResources, Trainer

MAX_CUDA_SLOTS = 31  # torch has 32 streams, and a trainer outside a worker uses one
SOLE_JOB_SLICE_SECONDS = 0.05  # a context switch after every step would slow the shortest steps by 10%


@dataclass(eq=False)
class _ActiveJob:
    runner: Runner
    coroutine: Coroutine[JobResult]
    condition: Condition | None = None
    was_shared: bool = False


class Worker:
    """Runs up to `slot_count` jobs at once. With `fit_to_memory`, it runs only as many as fit on its GPU.

    It reads and writes files only through `files`. One thread calls its methods, unless they specify otherwise.
    """

    def __init__(
        self,
        device_config: DeviceConfig,
        files: FileService,
        slot_count: int = 1,
        *,
        fit_to_memory: bool = False,
    ) -> None:
        self.is_stopping = False
        self.node_error: str | None = None  # why this node cannot train; the worker is then stopping
        self._device_config, self._files = device_config, files
        self._is_cuda = device_config.device.type == "cuda"
        self._slot_count = min(slot_count, MAX_CUDA_SLOTS) if self._is_cuda else slot_count
        self._resources = DeviceResources()
        self._budget = MemoryBudget() if fit_to_memory and self._is_cuda else None
        self._measured_stages: set[Hashable] = set()
        self._free_slots: list[Slot] = []
        self._pending: deque[JobRequest] = deque()
        self._active: list[_ActiveJob] = []

    @property
    def is_idle(self) -> bool:
        return not self._pending and not self._active

    @property
    def has_free_slot(self) -> bool:
        """Whether another job with the memory needs of the latest one would start immediately."""
        specs = self._get_active_specs()
        return not (self._pending or self.is_stopping) and self._can_run(specs + specs[-1:])

    @property
    def trainers(self) -> list[Trainer]:
        return [job.runner.trainer for job in self._active if job.runner.trainer]

    @property
    def has_log_text(self) -> bool:
        """Whether `collect_updates` would return output of a run. Any thread may read this."""
        return any(job.runner.context.log.has_text for job in self._active.copy())

    def collect_updates(self) -> list[JobUpdate]:
        """Return the progress and output of the active jobs since the last call. One other thread may call this."""
        return [update for job in self._active.copy() if (update := job.runner.collect_update())]

    def request_stop(self) -> None:
        """Make every job save a checkpoint and end as paused. Any thread or signal handler may call this."""
        self.is_stopping = True

    def submit_job(self, request: JobRequest) -> None:
        self._pending.append(request)

    def poll_jobs(self) -> list[JobResult]:
        """Resume each job that can continue, and return the results of those that end.

        An exception means that this process cannot train any more, as after a device-side assertion.
        """
        if self._pending and self.is_stopping:
            return [JobResult(self._pending.popleft().job_id, None) for _ in range(len(self._pending))]
        if self._pending and self._can_run([*self._get_active_specs(), self._pending[0].spec]):
            self._start_job(self._pending.popleft())
        ready_jobs = [job for job in self._active if job.condition is None or job.condition()]
        if not ready_jobs:
            time.sleep(POLL_SECONDS)
        results = [result for result in map(self._resume_job, ready_jobs) if result]
        if results and self._is_cuda:
            del ready_jobs
            gc.collect()  # a network has reference cycles, and the next job needs its memory
        return results

    def run_jobs(self, requests: Iterable[JobRequest]) -> list[JobResult]:
        """Block until all `requests` have ended, and return their results in the order that they ended."""
        self._pending.extend(requests)
        results = []
        while not self.is_idle:
            results += self.poll_jobs()
        return results

    def _get_active_specs(self) -> list[SerializedRunSpec]:
        return [job.runner.request.spec for job in self._active]

    def _can_run(self, specs: list[SerializedRunSpec]) -> bool:
        return len(specs) <= self._slot_count and (self._budget is None or self._budget.can_fit(specs))

    def _start_job(self, request: JobRequest) -> None:
        specs = *self._get_active_specs(), request.spec
        self._resources.data_cache.retain_arrays({path for spec in specs for path in spec.list_local_paths()})
        slot = self._acquire_slot(request.spec)
        resources = replace(self._resources, graph_pool=slot.graph_pool)
        runner = Runner(
            request, self._device_config, resources, RunContext(slot), self._files, lambda: self.is_stopping
        )
        self._active.append(_ActiveJob(runner, runner.execute_job()))
        for job in self._active:
            job.was_shared |= len(self._active) > 1

    def _acquire_slot(self, spec: SerializedRunSpec) -> Slot:
        """Return a free slot, preferably one whose previous run had the same shapes as `spec`.

        Free slots with other shapes release their memory. If no job is active, all but the returned slot do.
        """
        key = get_memory_key(spec)
        self._free_slots.sort(key=lambda slot: slot.shape_key == key)
        stale_slots = [slot for slot in self._free_slots if slot.shape_key not in (None, key)]
        if not self._active:
            stale_slots += [slot for slot in self._free_slots[:-1] if slot.shape_key == key]
        for slot in stale_slots:
            slot.graph_pool.discard_memory()
            slot.shape_key = None
        if stale_slots and self._is_cuda:
            torch.cuda.empty_cache()
        slot = self._free_slots.pop() if self._free_slots else Slot(self._device_config.device)
        slot.shape_key = key
        return slot

    def _resume_job(self, job: _ActiveJob) -> JobResult | None:
        runner, slot = job.runner, job.runner.context.slot
        try:
            with runner.context.activate_state():
                job.condition = next(job.coroutine)
                deadline = time.monotonic() + (SOLE_JOB_SLICE_SECONDS if len(self._active) == 1 else 0)
                while job.condition is None and time.monotonic() < deadline:
                    job.condition = next(job.coroutine)
        except StopIteration as stop:
            if slot.stream:
                slot.stream.synchronize()  # a failed run may have steps in flight; this raises if CUDA is unusable
            if runner.trainer:
                runner.trainer.release_graph()
            self._active.remove(job)
            self._free_slots.append(slot)
            self.node_error = self.node_error or runner.node_error
            if runner.node_error or runner.is_driver_unreachable:
                self.request_stop()
            job_result: JobResult = stop.value
            return replace(job_result, was_shared=job.was_shared, log_text=runner.context.log.pop_text())
        self._measure_memory(runner)
        return None

    def _measure_memory(self, runner: Runner) -> None:
        trainer, spec, stream = runner.trainer, runner.request.spec, runner.context.slot.stream
        if not (self._budget and stream and trainer and trainer.graphed_step and trainer.graphed_step.is_warm):
            return
        stage, stages = trainer.method.stage, trainer.stages
        # A frozen backbone stores no activations, so such a stage does not predict the memory of later ones.
        if (key := (get_memory_key(spec), stage)) not in self._measured_stages and not stages[stage].backbone_frozen:
            self._measured_stages.add(key)
            self._budget.measure_device(self._resources.data_cache.byte_count)
            self._budget.measure_stream(spec, stream, has_later_stage=stage < len(stages) - 1)


class LocalDriver:
    """Stores the jobs of a `Worker` in this process, in run directories that belong to no study."""

    def __init__(self) -> None:
        self._artifacts = ArtifactRegistry()
        self.files = JobFileService(self._artifacts.read_chunks)

    def create_request(self, spec: RunSpec, directory: Path, until: int | None = None) -> JobRequest:
        """Return a job that resumes from `directory`, and by default trains to the end of its schedule."""
        job_id, has_checkpoint, has_curve = self.files.open_job(
            RunDirectory(directory), spec.identity, spec.settings.steps
        )
        serialized_spec, until = SerializedRunSpec(spec, self._artifacts), until or spec.settings.steps
        return JobRequest(job_id, serialized_spec, until, has_checkpoint=has_checkpoint, has_curve=has_curve)

    def store_result(self, job_result: JobResult) -> RunResult | None:
        """Return the stored result, or None if the job was paused."""
        try:
            self.files.append_log(job_result.job_id, job_result.log_text)
            return job_result.result and self.files.commit_result(
                job_result.job_id, job_result.result, job_result.files
            )
        finally:
            self.files.close_job(job_result.job_id)


def execute_run(spec: RunSpec, directory: Path, until: int | None = None, *, keep_weights: bool = False) -> RunResult:
    """Run one job in this process, by default to the end of its schedule. A final result in `directory` is reused."""
    run_directory, driver = RunDirectory(directory), LocalDriver()
    if (stored := run_directory.read_result()) and stored.is_final and run_directory.has_intact_outputs(stored):
        return stored
    worker = Worker(configure_device(), driver.files)
    [job_result] = worker.run_jobs([replace(driver.create_request(spec, directory, until), keep_weights=keep_weights)])
    torch.cuda.empty_cache()
    if (result := driver.store_result(job_result)) is None:
        raise driver.files.error or InputError(f"this machine cannot train: {worker.node_error}")
    return result
