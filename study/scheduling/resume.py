"""Restores a `Scheduler` from the journal and the runs in a store. Nothing here writes to the store."""

from functools import partial

from analysis.metrics import GroundTruth
from study.planning.plan import Plan
from study.scheduling.job_queue import Job
from study.scheduling.scheduler import Scheduler
from study.scheduling.shard import Shard
from study.scoring.scorer import ScoredRun, StoreScorer
from study.storage.journal_file import read_journal
from study.storage.store import StoreReader


def create_scorer(plan: Plan, store: StoreReader) -> StoreScorer:
    """Return a scorer that uses the plan's target labels, which the store may not have yet."""
    return StoreScorer(store, get_ground_truths(plan))


def restore_scheduler(plan: Plan, scorer: StoreScorer, shard: Shard | None = None) -> Scheduler:
    return Scheduler(plan, read_journal(scorer.store.journal_path), partial(_find_stored_run, scorer), shard)


def get_ground_truths(plan: Plan) -> dict[str, GroundTruth]:
    """Return the labels of each labeled target, by digest."""
    return {
        task.ground_truth_digest: task.ground_truth
        for task in plan.resolver.task_loader.list_tasks()
        if task.ground_truth_digest and task.ground_truth
    }


def _find_stored_run(scorer: StoreScorer, job: Job) -> ScoredRun | None:
    scored_run = scorer.read_scored_run(job.run, job.configuration.scoring, job.rung_step)
    if scored_run is None or scored_run.result.status == "failed":
        return None
    is_later_step_accepted = job.accepts_later_step and scored_run.result.steps_done > job.until
    return scored_run if is_later_step_accepted or job.is_finished_by(scored_run.result) else None
