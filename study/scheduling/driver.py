"""Connects a `Scheduler` to the workers and the store: it opens jobs, and stores their results and its decisions."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from study.planning.plan import Plan
from study.scheduling.job_queue import Job
from study.scheduling.metadata import build_initial_manifest
from study.scheduling.monitoring.curve_monitor import CurveMonitor
from study.scheduling.resume import create_scorer, get_ground_truths, restore_scheduler
from study.scheduling.retry_policy import MAX_ATTEMPTS, MAX_NODE_LOSSES
from study.scheduling.shard import Shard
from study.scheduling.time_estimate import TimeEstimator
from study.scoring.label_free import compute_label_free_scores, ensure_neighborhoods
from study.scoring.scorer import ScoredRun
from study.storage.manifest import Manifest
from study.storage.store_writer import StoreWriter
from trainables.preparation.artifacts.registry import ArtifactRegistry
from trainables.preparation.cache_builder import populate_cache
from trainables.preparation.serialized_spec import SerializedRunSpec
from trainables.runtime.failures import FailureKind
from trainables.storage.job_files import RejectedDataError
from trainables.storage.job_service.service import JobFileService, OpenedJob
from trainables.storage.run_directory import RunDirectory, RunResult
from trainables.storage.run_progress import read_progress
from trainables.training.job import JobRequest, JobResult, JobUpdate

MAX_UPDATES_PER_SECOND = 16  # from all running jobs, so that periodic messages do not delay results


@dataclass
class _Assignment:
    """The state of a job between `Driver.get_next_job` and its end."""

    directory: RunDirectory
    opened: OpenedJob
    is_exclusive: bool
    error: str | None = None  # see `JobUpdate.error`


class Driver:
    """The source of jobs for an executor. Each call saves the scheduler's new decisions before it returns."""

    def __init__(self, plan: Plan, writer: StoreWriter, shard: Shard | None = None) -> None:
        self.plan, self.store, self._writer = plan, writer.reader, writer
        self._artifacts = ArtifactRegistry()
        self.files = JobFileService(self._artifacts.read_chunks)
        writer.call_before_unlock(self.files.close_all_jobs)
        self._scorer = create_scorer(plan, self.store)
        self.scheduler = restore_scheduler(plan, self._scorer, shard)
        self._initial_manifest = build_initial_manifest(plan, self.scheduler.metadata)
        self._time_estimator = TimeEstimator()
        self._monitor = CurveMonitor(self._scorer, self.scheduler.metadata, with_tensorboard=plan.config.tensorboard)
        self._cached_inputs: set[object] = set()
        self._verified_runs: set[str] = set()
        self._assignments: dict[Job, _Assignment] = {}
        for task in plan.resolver.task_loader.list_tasks():
            writer.save_arrays(f"images/{self._initial_manifest.images[task.name]}", {"paths": task.paths})
        for digest, ground_truth in get_ground_truths(plan).items():
            writer.save_ground_truth(digest, ground_truth)
        # An earlier driver may have died between storing a result and deleting its checkpoint.
        for entry in self.scheduler.entries:
            if entry.phase == "search":
                writer.delete_step_checkpoints(entry.runs[entry.seeds[0]])
        self._apply_changes()

    def ensure_queued_job(self) -> bool:
        """Return whether a job can start now."""
        has_job = self.scheduler.ensure_queued_job()
        self._apply_changes()  # scoring a label-free pool can add jobs
        return has_job or self.scheduler.ensure_queued_job()

    def get_next_job(self, *, is_exclusive: bool = False) -> Job | None:
        """Return the scheduler's next job, with its inputs in the cache and its files open to a worker."""
        if not is_exclusive and not self.scheduler.stop_reason:
            self.ensure_queued_job()
        if (job := self.scheduler.get_next_job(is_exclusive=is_exclusive)) is None:
            return None
        if job.configuration.cache_key not in self._cached_inputs:  # a trial may have another `image_size`
            populate_cache([(job.configuration.task.task, job.spec)])
            self._cached_inputs.add(job.configuration.cache_key)
        directory = self._prepare_directory(job)
        image_count = job.configuration.task.task.predicted_image_count
        opened = self.files.open_job(directory, job.spec.identity, job.spec.settings.steps, image_count)
        self._assignments[job] = _Assignment(directory, opened, is_exclusive)
        self._time_estimator.start_job(job, directory.read_result(), read_progress(directory.path))
        self._monitor.add_run(job.run)
        return job

    def create_request(self, job: Job) -> JobRequest:
        """Return the message that makes a worker train `job`, which `get_next_job` has returned."""
        opened = self._assignments[job].opened
        return JobRequest(
            opened.job_id,
            SerializedRunSpec(job.spec, self._artifacts),
            job.until,
            keep_weights=self.scheduler.should_retain_weights(job),
            record_curve=self.plan.config.learning_curves,
            has_checkpoint=opened.has_checkpoint,
            has_curve=opened.has_curve,
            min_update_seconds=len(self._assignments) / MAX_UPDATES_PER_SECOND,
        )

    def handle_job_update(self, job: Job, update: JobUpdate) -> None:
        assignment = self._assignments[job]
        assignment.error = update.error
        self.files.append_log(assignment.opened.job_id, update.log_text)
        if update.progress:
            with suppress(RejectedDataError):  # no result depends on the progress
                self.files.save_progress(assignment.opened.job_id, update.progress)
                self._time_estimator.record_progress(job, update.progress)

    def handle_job_result(self, job: Job, job_result: JobResult) -> None:
        """Store the job's result and pass it to the scheduler, or retry a paused job like that of a lost node."""
        self.files.append_log(job_id := self._assignments[job].opened.job_id, job_result.log_text)
        if job_result.result is None:
            self.handle_lost_job(job, is_node_lost=True)
            return
        with self._end_assignment(job) as assignment:
            directory = assignment.directory
            result = self.files.commit_result(job_id, job_result.result, job_result.files)
            # The result is of a later step if the run resumed from a checkpoint after `job.until`.
            if result.status != "failed" and not job.is_finished_by(result):
                if self.scheduler.retry_job(job, directory.get_checkpoint_time()):
                    return
                result = self._commit_failure(assignment, f"Its worker did not stop at step {job.until:,}.")
        failure = job_result.failure if result.status == "failed" else None
        self._finish_job(job, directory, result, failure, was_shared=job_result.was_shared)

    def requeue_job(self, job: Job, log_text: str = "") -> None:
        """Requeue a job that could not train for a reason that is not its own. No limit applies to this."""
        with self._end_assignment(job) as assignment:
            self.files.append_log(assignment.opened.job_id, log_text)
            self.scheduler.requeue_job(job, is_exclusive=assignment.is_exclusive)

    def handle_lost_job(self, job: Job, *, was_shared: bool = False, is_node_lost: bool = False) -> None:
        """Retry a job whose worker died, or whose node left the cluster. Its run fails if that recurs too often."""
        with self._end_assignment(job) as assignment:
            scheduler, checkpoint_time = self.scheduler, assignment.directory.get_checkpoint_time()
            if is_node_lost:
                if scheduler.retry_job_of_lost_node(job, checkpoint_time, is_exclusive=assignment.is_exclusive):
                    return
                error = (
                    f"Its node or connection was lost {MAX_NODE_LOSSES} times without a new checkpoint. "
                    "Check the network, and whether the run exhausts a node's memory."
                )
            else:
                if scheduler.retry_job(job, checkpoint_time, was_shared=was_shared):
                    return
                error = assignment.error or (
                    f"Its worker died {MAX_ATTEMPTS} times. Check its log, and whether the machine ran out of memory."
                )
            result = self._commit_failure(assignment, error)
        self._finish_job(job, assignment.directory, result)

    def score_final_pools(self) -> None:
        """If every job has finished, compute the label-free scores of the entries outside the searches."""
        self.scheduler.request_final_pools()
        self._apply_changes()

    def update_curves(self) -> None:
        """Score new points of learning curves and write them for TensorBoard, within a time limit. Call it often."""
        self._monitor.update_runs(self.scheduler.entries, self.scheduler.unfinished_runs)

    def flush_curves(self) -> None:
        """Do the work that `update_curves` has postponed. Call it after `score_final_pools`, which sets thresholds."""
        self._monitor.flush_runs(self.scheduler.entries, self.scheduler.unfinished_runs)

    def estimate_seconds_left(self) -> float | None:
        scheduler = self.scheduler
        return self._time_estimator.estimate_seconds(scheduler.list_unfinished_jobs(), scheduler.estimate_future_runs())

    def build_manifest(self) -> Manifest:
        scheduler = self.scheduler
        return replace(self._initial_manifest, entries=scheduler.entries, searches=scheduler.list_search_infos())

    @contextmanager
    def _end_assignment(self, job: Job) -> Iterator[_Assignment]:
        assignment = self._assignments.pop(job)
        try:
            self._writer.check_lock()  # the driver that took over may have stored a later result of this run
            yield assignment
        finally:
            self.files.close_job(assignment.opened.job_id)

    def _commit_failure(self, assignment: _Assignment, error: str) -> RunResult:
        return self.files.commit_result(assignment.opened.job_id, RunResult("failed", error=error), {})

    def _finish_job(
        self,
        job: Job,
        directory: RunDirectory,
        result: RunResult,
        failure: FailureKind | None = None,
        *,
        was_shared: bool = False,
    ) -> None:
        if directory.path != self.store.get_run_directory(job.run).path:
            directory.delete_checkpoint()  # no job continues from a step directory
        scored_run = None
        if result.threshold is not None:
            scored_run = self._scorer.read_scored_run(job.run, job.configuration.scoring, job.rung_step)
        self._time_estimator.finish_job(job, result)
        self.scheduler.handle_job_result(job, scored_run or ScoredRun(result), failure, was_shared=was_shared)
        self._apply_changes()

    def _prepare_directory(self, job: Job) -> RunDirectory:
        """Return the run's directory, or a step directory if the run has passed the job's step without stopping there.

        That is the case if a study without early stopping, or with another first rung, has trained the same run.
        """
        self._writer.check_lock()
        directory = self.store.get_run_directory(job.run)
        if job.run not in self._verified_runs:  # once for each run, because this reads the checkpoint
            self._verified_runs.add(job.run)
            self._writer.discard_damaged_files(job.run, directory)
        if job.rung_step is not None and (result := directory.read_result()) and result.steps_done > job.until:
            directory = directory.get_step_directory(job.until)
            self._writer.discard_damaged_files(job.run, directory)
        return directory

    def _apply_changes(self) -> None:
        scheduler, writer = self.scheduler, self._writer
        for pool in scheduler.list_unscored_pools():
            neighborhoods = ensure_neighborhoods(writer, pool.configuration)
            scheduler.handle_pool_scores(pool, compute_label_free_scores(self._scorer, pool, neighborhoods))
        # The deletions are last: a decision must be stored before its files are deleted, and a copied run has weights.
        writer.save_journal(scheduler.journal.content)
        writer.save_pending_changes()
        for run, step in scheduler.pop_obsolete_checkpoints().items():
            writer.delete_checkpoint(run, max_step=step)
        for run in scheduler.pop_obsolete_weights():
            writer.delete_weights(run)
