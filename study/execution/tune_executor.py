"""Runs a driver's jobs on workers that Ray Tune manages. Import this module only after Ray has started."""

import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.execution import class_cache
from ray.tune.experiment import Trial
from ray.tune.progress_reporter import TrialProgressCallback
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from study.execution.cluster.capacity import ClusterCapacity, WorkerRequest
from study.execution.cluster.node_monitor import NodeMonitor, wait_for_allocation
from study.execution.cluster.status import ProgressCallback
from study.execution.cluster.worker_tracker import WorkerTracker
from study.execution.dispatcher import Dispatcher
from study.execution.file_server import FileServer
from study.execution.placement import plan_placement
from study.execution.resources import ResourceOptions
from study.execution.signals import GracefulShutdown
from study.scheduling.driver import Driver
from trainables.errors import InputError
from trainables.runtime.node_check import NodeCheck, get_versions
from trainables.training.job import WorkerReport
from trainables.tune import RunTrainable, WorkerConfig

ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune's handler would exit with status 0
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # a study resumes from its store, never from Tune's state
    "TUNE_MAX_PENDING_TRIALS_PG": "100000",  # the searcher applies a limit that follows the node count
    "RAY_AIR_NEW_OUTPUT": "0",
}
NODE_UPDATE_SECONDS = 2
NODE_ID_LABEL = "ray.io/node-id"


class _WorkerSearcher(Searcher):
    """Starts one Tune trial for each worker that has a job, up to the cluster's `worker_limit`."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        file_server: FileServer,
        capacity: ClusterCapacity,
        tracker: WorkerTracker,
        create_config: Callable[[bool, int], WorkerConfig],
        shutdown: GracefulShutdown,
        on_change: ProgressCallback,
    ) -> None:
        """The arguments of `create_config` are `uses_gpu` and `slot_count`."""
        super().__init__()
        self._dispatcher, self._capacity, self._tracker = dispatcher, capacity, tracker
        self._create_config, self._shutdown, self._on_change = create_config, shutdown, on_change
        self._update_time = -math.inf
        self.canceled_ids: set[str] = set()  # the pending workers whose trials the scheduler must stop
        self._file_server = file_server
        self._actors: dict[str, Any] = {}  # of the workers that have reported
        self._stopped_ids: set[str] = set()
        # The workers that got no job at their last report: those without any job, and those with a free slot.
        self._idle_ids: dict[str, None] = {}
        self._free_slot_ids: dict[str, None] = {}

    @property
    def is_stop_requested(self) -> bool:
        return self._shutdown.is_requested

    def suggest(self, trial_id: str) -> Any:
        dispatcher = self._dispatcher
        if time.monotonic() - self._update_time > NODE_UPDATE_SECONDS:
            self._update_time = time.monotonic()
            self._shutdown.install_handlers()  # Tune has replaced them
            self._update_cluster()
        if self.is_stop_requested:
            for worker_id in self._actors.keys() - self._stopped_ids:
                self.stop_worker(worker_id)
        self._refill_available_workers()
        if dispatcher.worker_count < self._capacity.worker_limit and (job := dispatcher.add_worker(trial_id)):
            self._tracker.add_worker(trial_id)
            self._on_change()
            request = self._capacity.request
            config = self._create_config(request.resources.uses_gpu, request.slot_count)
            return {"worker": config, "job": job, "placement_group": _build_placement_group(request)}
        return None if dispatcher.worker_count else Searcher.FINISHED

    def exchange_jobs(self, trial_id: str, actor: Any, report: WorkerReport) -> bool:
        """Handle a worker's report, and submit its next job. Return whether its Tune trial continues."""
        dispatcher = self._dispatcher
        if trial_id not in self._actors:
            self._actors[trial_id] = actor
            self._file_server.add_worker(trial_id, actor, report.node)
        self._remove_available_worker(trial_id)
        dispatcher.handle_report(trial_id, report)
        self._tracker.handle_report(trial_id, report.node, report.node_error)
        if report.node_error:
            self._update_time = -math.inf  # exclude the node before the next worker is requested
        is_stopped = self.is_stop_requested or trial_id in self._stopped_ids
        accepts_jobs = dispatcher.accepts_jobs(trial_id) and not is_stopped
        if accepts_jobs and not self._refill_worker(trial_id, has_free_slot=report.has_free_slot):
            if not dispatcher.has_jobs(trial_id):
                self._idle_ids[trial_id] = None
            elif report.has_free_slot and dispatcher.has_free_slot(trial_id):
                self._free_slot_ids[trial_id] = None
        dispatcher.update_curves()  # after the worker has its next job
        # An idle worker is kept while more jobs are possible: a new one would have to import torch, and to autotune
        # on a GPU. If it does end, `suggest` starts another when there is a job.
        if dispatcher.has_jobs(trial_id) or not accepts_jobs:
            return dispatcher.has_jobs(trial_id)
        is_reusable = self._capacity.request.resources.uses_gpu or dispatcher.is_searching
        has_unplaced_job = self._tracker.find_unplaced_worker(is_urgent=True) is not None
        return has_unplaced_job or (is_reusable and dispatcher.is_result_expected())

    def stop_worker(self, worker_id: str) -> None:
        """Make a worker that has reported save its checkpoints and end."""
        self._stopped_ids.add(worker_id)
        self._remove_available_worker(worker_id)
        self._actors[worker_id].request_stop.remote()

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        self._actors.pop(trial_id, None)
        self._remove_available_worker(trial_id)
        self._file_server.remove_worker(trial_id)
        is_lost = error and self._dispatcher.has_jobs(trial_id) and not self.is_stop_requested
        self._tracker.remove_worker(trial_id, is_lost=is_lost)
        if is_lost:  # its jobs are requeued when its node has been checked
            self._update_time = -math.inf
        else:  # it has jobs only if it was canceled, which must not cost them an attempt
            self._dispatcher.remove_worker(trial_id, is_node_lost=True)

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its searcher for `Tuner.restore`, which is never used."""
        return {}

    def _update_cluster(self) -> None:
        try:
            self._capacity.update_capacity()
        except InputError as error:
            self._shutdown.request_stop(error)
        self._dispatcher.slot_count = self._capacity.request.slot_count
        for worker_id, is_node_lost in self._tracker.pop_lost_workers(should_wait=not self.is_stop_requested).items():
            self._dispatcher.remove_worker(worker_id, is_node_lost=is_node_lost)
        for worker_id in self._tracker.list_obsolete_workers():
            if worker_id not in self._actors:
                self.canceled_ids.add(worker_id)
            elif worker_id not in self._stopped_ids:
                self.stop_worker(worker_id)
        self._on_change(self._tracker.update_status())

    def _refill_worker(self, worker_id: str, *, has_free_slot: bool) -> bool:
        if request := self._dispatcher.refill_worker(worker_id, has_free_slot=has_free_slot):
            self._actors[worker_id].submit_job.remote(request)
            self._on_change()
        return request is not None

    def _refill_available_workers(self) -> None:
        """Submit new jobs as soon as they exist, so that waiting workers do not have to poll for them."""
        for worker_ids in (self._idle_ids, self._free_slot_ids):
            while worker_ids and self._refill_worker(worker_id := next(iter(worker_ids)), has_free_slot=True):
                del worker_ids[worker_id]
        has_free_slot = bool(self._idle_ids or self._free_slot_ids)
        if has_free_slot and (unplaced_id := self._tracker.find_unplaced_worker(is_urgent=bool(self._idle_ids))):
            self.canceled_ids.add(unplaced_id)  # a waiting worker gets its job at the next call
        elif self._idle_ids and not self._dispatcher.is_result_expected():
            for worker_id in self._idle_ids:
                self._actors[worker_id].request_report.remote()  # a trial can end only at a report
            self._idle_ids.clear()

    def _remove_available_worker(self, worker_id: str) -> None:
        self._idle_ids.pop(worker_id, None)
        self._free_slot_ids.pop(worker_id, None)


class _WorkerScheduler(FIFOScheduler):
    """Passes each report to the searcher, which by itself could neither reach a trial's actor nor stop the trial."""

    def __init__(self, searcher: _WorkerSearcher) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._searcher = searcher

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        """Stop the pending trials that are canceled, or all after a stop request. Tune starts the others in order."""
        searcher = self._searcher
        if searcher.is_stop_requested or searcher.canceled_ids:
            for trial in list(tune_controller.get_live_trials()):
                is_canceled = searcher.is_stop_requested or trial.trial_id in searcher.canceled_ids
                if is_canceled and trial.status == Trial.PENDING:
                    tune_controller.stop_trial(trial)
            searcher.canceled_ids.clear()

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        should_continue = self._searcher.exchange_jobs(
            trial.trial_id, trial.temporary_state.ray_actor, result["report"]
        )
        return self.CONTINUE if should_continue else self.STOP


class _SilentProgressCallback(TrialProgressCallback):
    """Replaces Tune's callback, which prints a line for a canceled trial even with `verbose=0`."""

    def on_trial_complete(self, *_args: Any, **_info: Any) -> None:
        pass


def run_jobs(
    driver: Driver,
    resource_options: ResourceOptions,
    scratch_directory: Path,
    on_change: ProgressCallback,
    notify: Callable[[str], None],
) -> None:
    os.environ.update(ENVIRONMENT)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # the driver retries a lost worker's jobs
    if resource_options.address:
        wait_for_allocation()
    else:
        _disable_runtime_environment()
    node_check = NodeCheck(get_versions())
    monitor = NodeMonitor(node_check if resource_options.address else None, notify)
    capacity = ClusterCapacity(monitor, resource_options, partial(plan_placement, driver, resource_options), notify)
    with GracefulShutdown() as shutdown, closing(FileServer(driver.files)) as file_server:
        searcher = _WorkerSearcher(
            Dispatcher(driver, shutdown, capacity.request.slot_count, resource_options.workers, notify),
            file_server,
            capacity,
            WorkerTracker(monitor, capacity, notify),
            partial(WorkerConfig, node_check, fit_to_memory=resource_options.runs_per_gpu is None),
            shutdown,
            on_change,
        )
        _run_tuner(searcher, scratch_directory)


def _disable_runtime_environment() -> None:
    """Tune passes environment variables to its actors, so Ray would start new processes instead of the preloaded ones.

    Local workers inherit the driver's variables anyway.
    """
    class_cache.DEFAULT_ENV_VARS.clear()
    class_cache.ENV_VARS_TO_PROPAGATE.clear()


def _build_placement_group(request: WorkerRequest) -> tune.PlacementGroupFactory:
    excluded_ids = ",".join(sorted(request.excluded_node_ids))
    label_selectors = [{NODE_ID_LABEL: f"!in({excluded_ids})"}] if excluded_ids else None
    return tune.PlacementGroupFactory([request.resources.get_request()], bundle_label_selector=label_selectors)


def _run_tuner(searcher: _WorkerSearcher, scratch_directory: Path) -> None:
    tune.Tuner(
        tune.with_resources(RunTrainable, itemgetter("placement_group")),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=_WorkerScheduler(searcher),
            num_samples=-1,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="workers",
            storage_path=str(scratch_directory),  # it contains pickles, so it is outside the study directory
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            callbacks=[_SilentProgressCallback()],
            verbose=0,
        ),
    ).fit()
