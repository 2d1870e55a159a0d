"""Decides which job runs next. This module does no I/O and does not use Ray: `driver` connects it to the store."""

from collections.abc import Container
from dataclasses import dataclass

from optuna.storages import JournalStorage

from analysis.metadata import SearchInfo
from analysis.ranking import is_candidate_phase
from search_spaces.sampling import list_grid_values
from study.config.merge import RawSettings
from study.planning.configuration import Configuration
from study.planning.plan import Cell, Plan
from study.scheduling.circuit_breaker import CircuitBreaker
from study.scheduling.entries import create_entry, create_jobs
from study.scheduling.finalists import list_further_jobs
from study.scheduling.job_queue import FindStoredRun, Job, JobQueue
from study.scheduling.metadata import build_metadata, build_search_info
from study.scheduling.retry_policy import RetryPolicy
from study.scheduling.scheduled_runs import count_runs_by_phase, describe_running_runs, list_scheduled_runs
from study.scheduling.shard import Shard
from study.scheduling.trial import Trial, TrialStatus
from study.scheduling.trial_scheduler import TrialScheduler
from study.scheduling.weight_retention import WeightRetentionPolicy
from study.scoring.label_free import LabelFreePool
from study.scoring.ranking import Ranker
from study.scoring.scorer import ScoredRun
from study.search.groups import build_search_groups
from study.search.journal import InMemoryJournal
from study.search.pruner import RungLevel
from study.storage.manifest import ManifestEntry, Phase
from study.storage.status import StudyStatus
from trainables.errors import InputError
from trainables.runtime.failures import FailureKind
from trainables.storage.run_directory import RunResult


@dataclass(frozen=True)
class _EntryRequest:
    """The jobs of an entry outside a search, which are all known from the start."""

    entry: ManifestEntry
    jobs: list[Job]
    is_exportable: bool
    trial_entry: ManifestEntry | None  # for a `confirm` entry, that of the trial that it confirms


@dataclass(frozen=True)
class _TrialRequest:
    """The jobs of a trial's current rung."""

    search: TrialScheduler
    trial: Trial


class Scheduler:
    """The state of a study's cells and searches, in memory.

    The caller takes jobs from `get_next_job`, and passes their results to `handle_job_result` in any order. While a
    job is running, its result may lead to more jobs. The caller also does the I/O that the scheduler asks for:

    - It saves `journal`.
    - It deletes the files of the runs from `pop_obsolete_weights` and `pop_obsolete_checkpoints`.
    - It scores the pools from `list_unscored_pools`, and passes the scores to `handle_pool_scores`.
    """

    def __init__(
        self,
        plan: Plan,
        journal_content: bytes = b"",
        find_stored_run: FindStoredRun = lambda job: None,
        shard: Shard | None = None,
    ) -> None:
        """`journal_content` and `find_stored_run` resume a study: a job with a stored result is not queued."""
        if shard and any(cell.space for cell in plan.cells):
            raise InputError(
                "--shard splits a grid, but a search needs one driver; to run it on several nodes, pass --address"
            )
        self.plan, self._shard, self._find_stored_run = plan, shard, find_stored_run
        self.metadata = build_metadata(plan)
        self.journal = InMemoryJournal(journal_content)
        self.entries: list[ManifestEntry] = []
        # The request of a speculative job is None.
        self._queue: JobQueue[_EntryRequest | _TrialRequest | None] = JobQueue(self._find_and_record_stored_run)
        self._ranker = Ranker(self.metadata, self._queue.get_scored_run)
        self._circuit_breaker = CircuitBreaker()
        self._retry_policy = RetryPolicy()
        self._weight_retention = WeightRetentionPolicy()
        self._pruned_runs: dict[str, int] = {}  # with the step at which each was pruned
        self._unscored_pools: list[LabelFreePool] = []

        for cell in plan.cells:
            self._add_entry(cell, "default" if cell.space else "grid")
            if not cell.space:
                self._add_sensitivity_entries(cell, {})
        storage = JournalStorage(self.journal)
        self.searches = [TrialScheduler(group, storage) for group in build_search_groups(plan, storage)]
        for search in self.searches:
            for trial in search.trials:
                self._add_trial(search, trial)

    @property
    def stop_reason(self) -> str | None:
        """Why no more jobs are given out, if a failure has stopped the study."""
        return self._circuit_breaker.stop_reason

    @property
    def is_searching(self) -> bool:
        return not all(search.is_finished for search in self.searches)

    @property
    def has_exclusive_job(self) -> bool:
        """Whether a job that must not share its GPU is queued."""
        return self._queue.has_queued_job(is_exclusive=True)

    def ensure_queued_job(self) -> bool:
        """Queue a job if there is none, and return whether one is queued.

        The search with the least progress starts a trial. If none can, a likely finalist starts a further seed.
        """
        while not self._queue.has_queued_job():
            if open_searches := [search for search in self.searches if search.can_start_trial]:
                search = min(open_searches, key=TrialScheduler.get_priority)
                if trial := search.start_trial():
                    self._add_trial(search, trial)
                else:
                    self._advance_search(search)
            elif job := next(filter(None, map(TrialScheduler.start_speculative_job, self.searches)), None):
                self._queue.submit_jobs(None, [job])
            else:
                return False
        return True

    def get_next_job(self, *, is_exclusive: bool = False) -> Job | None:
        """Return None if no job can start now. With `is_exclusive`, return only a job that must not share its GPU."""
        if self.stop_reason or not (self.has_exclusive_job if is_exclusive else self.ensure_queued_job()):
            return None
        return self._queue.pop_job(is_exclusive=is_exclusive)

    def handle_job_result(
        self, job: Job, scored_run: ScoredRun, failure: FailureKind | None = None, *, was_shared: bool = False
    ) -> None:
        """`was_shared` means that other jobs ran on the same GPU. After a GPU error, the job is then retried alone."""
        result, method = scored_run.result, job.configuration.method_label
        if failure and failure.is_gpu_error and was_shared:
            self._queue.requeue_job(job, is_exclusive=True)
            return
        self._circuit_breaker.record_result(method, result, is_out_of_memory=failure is FailureKind.GPU_OUT_OF_MEMORY)
        for request in self._queue.finish_job(job, scored_run):
            if isinstance(request, _TrialRequest):
                self._advance_trial(request.search, request.trial)
                self._advance_search(request.search)
            elif request:
                self._advance_entry(request)
        if result.status == "failed" and not self._circuit_breaker.has_finished_run(method):
            self._queue.reverse_order()  # the error may affect only the cells at one end of the grid

    def requeue_job(self, job: Job, *, is_exclusive: bool = False) -> None:
        """Requeue a job at no cost to its attempts."""
        self._queue.requeue_job(job, is_exclusive=is_exclusive)

    def retry_job_of_lost_node(self, job: Job, checkpoint_time: int, *, is_exclusive: bool = False) -> bool:
        """Do what `retry_job` does, but with a separate count, whose limit is MAX_NODE_LOSSES."""
        if not self._retry_policy.record_node_loss(job.run, checkpoint_time):
            return False
        self.requeue_job(job, is_exclusive=is_exclusive)
        return True

    def retry_job(self, job: Job, checkpoint_time: int, *, was_shared: bool = False) -> bool:
        """Requeue a job that ended without a result, and return True.

        Return False after MAX_ATTEMPTS with the same `checkpoint_time`. The caller then reports a `failed` result.
        """
        if not self._retry_policy.record_worker_loss(job.run, checkpoint_time, was_shared=was_shared):
            return False
        self.requeue_job(job, is_exclusive=self._retry_policy.needs_exclusive_worker(job.run))
        return True

    def should_retain_weights(self, job: Job) -> bool:
        return self._weight_retention.should_retain(job.run)

    def pop_obsolete_weights(self) -> set[str]:
        """Return the runs whose weights have become unnecessary since the last call."""
        return self._weight_retention.pop_discarded_runs()

    def pop_obsolete_checkpoints(self) -> dict[str, int]:
        """Return the runs that were pruned since the last call and that no job continues, each with its last step."""
        runs, self._pruned_runs = self._pruned_runs, {}
        return {run: step for run, step in runs.items() if run not in self._queue.unfinished_jobs}

    def list_unscored_pools(self) -> list[LabelFreePool]:
        """Return the pools that need label-free scores before the study can continue."""
        return list(self._unscored_pools)

    def request_final_pools(self) -> None:
        """If every job has finished, add a pool of all entries for each task that is compared without labels."""
        if self._queue.unfinished_jobs or self._shard:
            return
        for pool in self._group_by_task(self.entries):
            if self.plan.needs_label_free_scores(pool.configuration.task):
                self._unscored_pools.append(pool)

    def handle_pool_scores(self, pool: LabelFreePool, scores: list[dict[int, float]]) -> None:
        """`scores` has the label-free scores of each entry of `pool`, by seed."""
        self._unscored_pools.remove(pool)
        is_trial_pool = all(entry.phase == "search" for entry in pool.entries)
        for entry, entry_scores in zip(pool.entries, scores, strict=True):
            if is_trial_pool or entry.phase != "search":  # a trial keeps the scores that it was ranked by
                entry.label_free = entry_scores
        if is_trial_pool and not self._unscored_pools:
            for search in self.searches:
                self._finish_search(search)

    def get_status(self) -> StudyStatus:
        """Return the status, without the fields that depend on a clock."""
        results = self._queue.get_finished_results()
        runs = list_scheduled_runs(self.entries, [trial for search in self.searches for trial in search.trials])
        search_infos = self.list_search_infos()
        return StudyStatus(
            name=self.metadata.name,
            phases=count_runs_by_phase(runs, results),
            finished_run_count=len(results),
            remaining_run_count=len(self._queue.unfinished_jobs) + self.count_unscheduled_runs(),
            is_searching=self.is_searching,
            best=self._ranker.describe_best(self.entries, search_infos),
            leading_trial=self._ranker.describe_leading_trial(self.entries, search_infos),
            failures={run: result.reason or "" for run, result in results.items() if result.status == "failed"},
            running=describe_running_runs(runs, self._queue.get_running_runs(), self.metadata),
            score_name="label_free_score" if self.plan.is_label_free else "select_score",
        )

    def list_search_infos(self) -> list[SearchInfo]:
        return [build_search_info(search) for search in self.searches]

    def list_finished_results(self) -> list[RunResult]:
        return list(self._queue.get_finished_results().values())

    @property
    def unfinished_runs(self) -> Container[str]:
        """The hashes of the runs that have a queued or running job."""
        return self._queue.unfinished_jobs

    def list_unfinished_jobs(self) -> list[tuple[Job, RunResult | None]]:
        """Return each queued or running job, with its run's result at an earlier rung."""
        return [(job, self._queue.latest_results.get(run)) for run, job in self._queue.unfinished_jobs.items()]

    def list_remaining_runs(self) -> list[tuple[Configuration, int]]:
        """Return an upper bound of the runs to train, as run counts of representative configurations."""
        return [(job.configuration, 1) for job in self._queue.unfinished_jobs.values()] + self._list_unscheduled_runs()

    def count_unscheduled_runs(self) -> int:
        """Return an upper bound of the runs that have no job yet, because they depend on a search's results."""
        return sum(run_count for _, run_count in self._list_unscheduled_runs())

    def estimate_future_runs(self) -> list[tuple[Configuration, float]]:
        """Return the expected counts of the runs that have no job yet, with the usual effect of early stopping."""
        future_runs = []
        for search in self.searches:
            if search.is_finished:
                continue
            cells = search.group.cells
            best = search.best_trial.configurations if search.best_trial else [cell.base for cell in cells]
            future_runs += search.estimate_future_runs()
            future_runs += zip(best, map(self._count_runs_after_search, cells), strict=True)
        return future_runs

    def _find_and_record_stored_run(self, job: Job) -> ScoredRun | None:
        if scored_run := self._find_stored_run(job):
            self._circuit_breaker.record_result(job.configuration.method_label, scored_run.result)
        return scored_run

    def _add_entry(
        self,
        cell: Cell,
        phase: Phase,
        *changes: RawSettings,
        varied: str | None = None,
        trial_entry: ManifestEntry | None = None,
    ) -> None:
        """Schedule the reported seeds of the cell's settings with `changes` applied."""
        configuration = self.plan.resolve_configuration(cell, *changes)
        seeds = shard_seeds = self.plan.config.seeds
        if self._shard:
            shard_seeds = [seed for seed in seeds if self._shard.contains_run(configuration.build_run_spec(seed).hash)]
        if not shard_seeds:
            return
        self.entries.append(entry := create_entry(cell, phase, configuration, seeds))
        entry.varied, entry.stopped = varied, shard_seeds != seeds
        jobs = create_jobs(entry, configuration, shard_seeds)
        is_exportable = is_candidate_phase(phase, has_search=self.metadata.has_search) and shard_seeds[0] == seeds[0]
        if is_exportable or phase == "default":  # the defaults may be the best trial
            self._weight_retention.add_reference(jobs[0].run)
        self._advance_entry(_EntryRequest(entry, jobs, is_exportable, trial_entry))

    def _add_sensitivity_entries(self, cell: Cell, center_settings: RawSettings) -> None:
        """Schedule the center point, and the points that differ from it in one setting."""
        if not cell.sensitivity:
            return
        self._add_entry(cell, "sensitivity", center_settings)
        identities = {self.plan.resolve_configuration(cell, center_settings).identity}
        for name, distribution in cell.sensitivity.items():
            values = list_grid_values(distribution)
            if self.plan.config.sensitivity.get(name, "default") in ("default", None):
                values.append(self.plan.get_default_value(cell, name))
            for value in values:
                if value is None:
                    continue
                identity = self.plan.resolve_configuration(cell, center_settings, {name: value}).identity
                if identity not in identities:
                    identities.add(identity)
                    self._add_entry(cell, "sensitivity", center_settings, {name: value}, varied=name)

    def _advance_entry(self, request: _EntryRequest) -> None:
        """Submit the entry's jobs. If all have finished, rank the entry."""
        if self._queue.submit_jobs(request, request.jobs) is None:
            return
        first_run = request.jobs[0].run
        if request.entry.phase == "default":  # its search may have finished while it was training
            self._weight_retention.discard_unreferenced(first_run)
        if request.is_exportable:
            candidate = self._ranker.build_candidate(request.entry, request.trial_entry)
            self._weight_retention.retain_best(candidate, first_run)

    def _add_trial(self, search: TrialScheduler, trial: Trial) -> None:
        self.entries += trial.entries
        self._advance_trial(search, trial)
        self._advance_search(search)

    def _advance_trial(self, search: TrialScheduler, trial: Trial) -> None:
        """Move the trial from rung to rung until it ends, or has to wait for a job or for other trials."""
        while trial.is_training:
            is_promoted = search.has_early_stopping and trial.state.level > RungLevel.PARTIAL_RUN
            scored_runs = self._queue.submit_jobs(_TrialRequest(search, trial), trial.state.jobs, is_urgent=is_promoted)
            if scored_runs is None:
                return
            search.handle_rung_results(trial, scored_runs)
        if trial.state.status in (TrialStatus.PRUNED, TrialStatus.DIVERGED):
            self._pruned_runs.update((job.run, job.until) for job in trial.state.jobs)
            if trial.state.level is RungLevel.ONE_SEED:  # an earlier `study run` may have paused a speculative job
                self._pruned_runs.update((job.run, job.until) for job in list_further_jobs(trial))

    def _advance_search(self, search: TrialScheduler) -> None:
        """Apply the decisions on pending trials that are due, and finish the search if all of its trials have ended."""
        while decided_trials := search.decide_pending_trials():
            for trial in decided_trials:
                self._advance_trial(search, trial)
        if not search.is_training_finished:
            return
        if not self.plan.is_label_free:
            self._finish_search(search)
        elif all(other.is_training_finished for other in self.searches):
            # The label-free searches of a task share one pool, so that their scores are comparable.
            self._unscored_pools = self._group_by_task(
                [
                    trial.entries[cell_index]
                    for other in self.searches
                    for cell_index in range(len(other.group.cells))
                    for trial in other.trials
                ]
            )

    def _finish_search(self, search: TrialScheduler) -> None:
        """Schedule the `confirm` and `sensitivity` entries of the best trial."""
        search.finish_search()
        if (best_trial := search.best_trial) is None:
            return
        first_seed = self.plan.config.seeds[0]
        for cell, trial_entry in zip(search.group.cells, best_trial.entries, strict=True):
            self._add_entry(cell, "confirm", best_trial.proposal.settings, trial_entry=trial_entry)
            self._add_sensitivity_entries(cell, best_trial.proposal.settings)
            self._weight_retention.remove_reference(cell.base.build_run_spec(first_seed).hash)
        for trial in search.trials:
            if trial.score is not None:  # an earlier `study run` with a smaller budget may have confirmed it
                for configuration in trial.configurations:
                    self._weight_retention.discard_unreferenced(configuration.build_run_spec(first_seed).hash)

    def _group_by_task(self, entries: list[ManifestEntry]) -> list[LabelFreePool]:
        pools: dict[str, LabelFreePool] = {}
        for entry in entries:
            configuration = self.plan.cells[entry.cell].base
            pools.setdefault(configuration.task.name, LabelFreePool(configuration, [])).entries.append(entry)
        return list(pools.values())

    def _list_unscheduled_runs(self) -> list[tuple[Configuration, int]]:
        return [
            (cell.base, search.count_unscheduled_runs() + self._count_runs_after_search(cell))
            for search in self.searches
            if not search.is_finished
            for cell in search.group.cells
        ]

    def _count_runs_after_search(self, cell: Cell) -> int:
        """Return an upper bound of the cell's `confirm` and `sensitivity` runs."""
        point_count = sum(len(list_grid_values(distribution)) + 1 for distribution in cell.sensitivity.values())
        return (1 + point_count) * len(self.plan.config.seeds)
