"""The search algorithms that uda-study's is compared with, each on one slot."""

import bisect
import statistics
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import optuna

from benchmarks.search.replay import CurveTable, ReplayedObjective, SearchResult
from study.execution.local_ray import import_ray
from study.planning.plan import Plan
from study.search.pruner import compute_first_rung_fraction, compute_first_rung_step


def replay_three_rungs(table: CurveTable, plan: Plan, sampler_seed: int, trial_count: int = 30) -> SearchResult:
    """Run the algorithm of release 0.1.0: TPE after 8 random trials, and three asynchronous rungs."""
    cell, final_step = plan.cells[0], table.steps[-1]
    objective = ReplayedObjective(table, cell.space, cell.base.scoring, sampler_seed)
    first_fraction = compute_first_rung_fraction(cell.base.build_run_spec(0))
    first_step = compute_first_rung_step(first_fraction, final_step)
    rungs = [_Rung(fraction) for fraction in ((1 / 4, 1 / 4) if first_fraction > 0.5 else (2 / 5, 1 / 3))]
    sampler = optuna.samplers.TPESampler(seed=sampler_seed, n_startup_trials=8, multivariate=True)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.enqueue_trial(table.configurations[0])
    step_count, complete_trials = 0, []
    for _ in range(trial_count):
        trial = study.ask(cell.space)
        score, trial_steps = objective.get_select_score(trial.params, 0, first_step), first_step
        if rungs[0].decide_promotion(score):
            score, trial_steps = objective.get_select_score(trial.params, 0, final_step), final_step
            if rungs[1].decide_promotion(score):
                score = statistics.fmean(
                    objective.get_select_score(trial.params, seed, final_step) for seed in range(3)
                )
                trial_steps = 3 * final_step
                complete_trials.append((score, trial.params))
        study.tell(trial, score)
        step_count += trial_steps
    _, best_settings = max(complete_trials, key=lambda pair: pair[0])
    return SearchResult(objective.get_test_score(best_settings), step_count / final_step)


class _Rung:
    def __init__(self, promotion_fraction: float) -> None:
        self._promotion_fraction, self._promoted_count = promotion_fraction, 0
        self._scores: list[float] = []

    def decide_promotion(self, score: float) -> bool:
        rank = len(self._scores) + 1 - bisect.bisect_left(self._scores, score)
        bisect.insort(self._scores, score)
        quota = self._promotion_fraction * len(self._scores)
        is_promoted = rank == 1 or (rank <= quota and self._promoted_count < quota)
        self._promoted_count += is_promoted
        return is_promoted


def replay_ray_tune(table: CurveTable, plan: Plan, sampler_seed: int, trial_count: int) -> Iterator[SearchResult]:
    """Yield the result after each trial of Ray Tune's `OptunaSearch` and `ASHAScheduler`.

    Both have their default options, except that the first trial has the default settings and the grace period is a
    tenth of the steps. A trial trains one seed. This loop makes the calls of a `Tuner` with one concurrent trial.
    """
    import_ray(None)
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    cell, final_step = plan.cells[0], table.steps[-1]
    objective = ReplayedObjective(table, cell.space, cell.base.scoring, sampler_seed)
    searcher = OptunaSearch(cell.space, "score", "max", points_to_evaluate=[table.configurations[0]], seed=sampler_seed)
    scheduler: Any = ASHAScheduler(
        "training_iteration", "score", "max", max_t=final_step, grace_period=final_step // 10
    )
    step_count, best_score, best_settings = 0, -1.0, table.configurations[0]
    for trial_id in map(str, range(trial_count)):
        trial, settings = SimpleNamespace(trial_id=trial_id), searcher.suggest(trial_id)
        assert settings
        scheduler.on_trial_add(None, trial)
        for step in table.steps:
            score = objective.get_select_score(settings, 0, step)
            result = {"training_iteration": step, "score": score}
            if scheduler.on_trial_result(None, trial, result) == scheduler.STOP:
                break
            searcher.on_trial_result(trial_id, result)
        scheduler.on_trial_complete(None, trial, result)
        searcher.on_trial_complete(trial_id, result)
        step_count += step
        if score > best_score:
            best_score, best_settings = score, settings
        yield SearchResult(objective.get_test_score(best_settings), step_count / final_step)
