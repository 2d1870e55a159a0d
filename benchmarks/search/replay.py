"""Runs a search on the stored curves of `curves.py`, in place of training."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.search.curves import SEED_COUNT, build_task_plan, list_configurations, list_evaluation_steps
from search_spaces.sampling import compute_relative_position
from study.planning.plan import Plan
from study.planning.search_space import SearchSpace
from study.scheduling.job_queue import Job
from study.scheduling.scheduler import Scheduler
from study.scoring.scorer import ScoredRun, score_run
from study.storage.manifest import ScoringConfig
from trainables.storage.run_directory import RunOutputs, RunResult

HELD_OUT_SEED_INDEX = SEED_COUNT - 1  # a search trains on the other seeds, and its result is measured on this one


@dataclass(frozen=True)
class SearchResult:
    """The outcome of one replayed search. Costs are in units of one complete run."""

    test_score: float  # of the selected configuration, on the held-out seed
    cost: float
    duration: float = math.nan
    model_trial_count: float = math.nan


class CurveTable:
    """The stored curves of one task. A row is a configuration."""

    def __init__(self, task_name: str, directory: Path) -> None:
        self._task_name, self._directory = task_name, directory
        plan = build_task_plan(task_name, directory)
        self._space, self._ground_truth = plan.cells[0].space, plan.cells[0].base.task.ground_truth
        self.steps = list_evaluation_steps(plan.cells[0].base.values["steps"])
        self.configurations = list_configurations(plan)
        self.positions = np.array([self.compute_position(settings) for settings in self.configurations])
        self._curves = [dict(np.load(directory / task_name / f"{row}.npz")) for row in range(len(self.positions))]
        self._scored_runs: dict[tuple[int, int, int, ScoringConfig], ScoredRun] = {}

    def build_plan(self, overrides: Mapping[str, Any]) -> Plan:
        """Return the plan of a search over the built-in ranges, with one reported seed."""
        ranges = {f"search.space.{name}": "default" for name in self._space}
        return build_task_plan(self._task_name, self._directory, {"seeds": 1, **ranges, **overrides})

    def compute_position(self, settings: Mapping[str, Any]) -> list[float | None]:
        return [compute_relative_position(distribution, settings[name]) for name, distribution in self._space.items()]

    def get_scored_run(self, row: int, seed: int, step: int, scoring_config: ScoringConfig) -> ScoredRun:
        if (key := (row, seed, step, scoring_config)) not in self._scored_runs:
            self._scored_runs[key] = self._score_run(*key)
        return self._scored_runs[key]

    def _score_run(self, row: int, seed: int, step: int, scoring_config: ScoringConfig) -> ScoredRun:
        curves, index = self._curves[row], (seed, self.steps.index(step))
        outputs = RunOutputs(curves["logits"][index], curves["unknown_scores"][index], {})
        if not np.isfinite(outputs.unknown_scores).all():
            return ScoredRun(RunResult("diverged", step))
        method_threshold = float(curves["threshold"][seed])
        result = RunResult("complete" if step == self.steps[-1] else "stopped", step, step, method_threshold)
        return ScoredRun(
            result, *score_run(outputs, self._ground_truth, scoring_config, method_threshold=method_threshold)
        )


class ReplayedObjective:
    """Maps each proposal of one search to the nearest row in its space that the search has not used.

    A row that was used twice would repeat its noise too, which real neighbors do not, and would penalize a sampler that
    concentrates its proposals. `sampler_seed` rotates the table's seeds, so that each is held out equally often.
    """

    def __init__(self, table: CurveTable, space: SearchSpace, scoring_config: ScoringConfig, sampler_seed: int) -> None:
        self._table, self._space, self._scoring_config, self._rotation = table, space, scoring_config, sampler_seed
        self._rows: dict[tuple[Any, ...], int] = {}
        self._is_available = np.array([self._is_in_space(settings) for settings in table.configurations])

    def get_scored_run(self, settings: Mapping[str, Any], seed_index: int, step: int) -> ScoredRun:
        seed = (seed_index + self._rotation) % SEED_COUNT
        return self._table.get_scored_run(self._find_row(settings), seed, step, self._scoring_config)

    def get_select_score(self, settings: Mapping[str, Any], seed_index: int, step: int) -> float:
        """A diverged run scores 0."""
        return self.get_scored_run(settings, seed_index, step).scores.get("select_h_score", 0.0)

    def get_test_score(self, settings: Mapping[str, Any]) -> float:
        return self.get_scored_run(settings, HELD_OUT_SEED_INDEX, self._table.steps[-1]).scores.get("test_h_score", 0.0)

    def _is_in_space(self, settings: Mapping[str, Any]) -> bool:
        positions = [compute_relative_position(self._space[name], value) for name, value in settings.items()]
        return all(position is not None and 0 <= position <= 1 for position in positions)

    def _find_row(self, settings: Mapping[str, Any]) -> int:
        if (key := tuple(settings[name] for name in self._space)) not in self._rows:
            if not self._is_available.any():
                raise ValueError(f"the search has used all {len(self._rows)} rows in its space; use fewer trials")
            distances = np.square(self._table.positions - self._table.compute_position(settings)).sum(1)
            self._rows[key] = row = int(np.where(self._is_available, distances, np.inf).argmin())
            self._is_available[row] = False
        return self._rows[key]


def replay_search(table: CurveTable, plan: Plan, sampler_seed: int, slot_count: int = 1) -> SearchResult:
    """Run the product's scheduler on `slot_count` simulated slots, each of which trains one step per unit of time."""
    assert plan.config.search
    search_config = plan.config.search.model_copy(update={"sampler_seed": sampler_seed})
    scheduler = Scheduler(replace(plan, config=plan.config.model_copy(update={"search": search_config})))
    objective = ReplayedObjective(table, plan.cells[0].space, plan.cells[0].base.scoring, sampler_seed)
    seed_indices = {seed: index for index, seed in enumerate(search_config.seed_list)} | {0: HELD_OUT_SEED_INDEX}
    running_jobs: list[tuple[int, int, Job, ScoredRun]] = []  # a heap, by end time
    trained_steps: dict[str, int] = {}
    time, search_steps, job_numbers = 0, 0, count()
    while True:
        while len(running_jobs) < slot_count and (job := scheduler.get_next_job()):
            step_count, trained_steps[job.run] = job.until - trained_steps.get(job.run, 0), job.until
            if job.spec.seed in search_config.seed_list:
                search_steps += step_count
            scored_run = objective.get_scored_run(job.configuration.values, seed_indices[job.spec.seed], job.until)
            heapq.heappush(running_jobs, (time + step_count, next(job_numbers), job, scored_run))
        if not running_jobs:
            break
        time, _, job, scored_run = heapq.heappop(running_jobs)
        scheduler.handle_job_result(job, scored_run)
    (search,) = scheduler.searches
    assert search.best_trial
    return SearchResult(
        test_score=objective.get_test_score(search.best_trial.proposal.settings),
        cost=search_steps / table.steps[-1],
        duration=time / table.steps[-1],
        model_trial_count=sum(trial.proposal.proposer == "model" for trial in search.trials),
    )
