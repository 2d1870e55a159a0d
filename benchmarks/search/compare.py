"""Compares search algorithms on the curves that `curves.py` has stored.

`design` compares samplers and pruning rules on the design tasks. `report` compares the product with release 0.1.0, with
a search that prunes nothing, with itself on more slots, and with Ray Tune, on the report tasks.
"""

import argparse
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import optuna
import pandas as pd

from benchmarks.search.baselines import replay_ray_tune, replay_three_rungs
from benchmarks.search.curves import DESIGN_TASKS, REPORT_TASKS
from benchmarks.search.replay import CurveTable, SearchResult, replay_search
from study.planning.plan import Plan
from study.search.sampler import create_model_sampler

Replay = Callable[[CurveTable, Plan, int], SearchResult]

MODEL_SAMPLERS: dict[str, Callable[[int], optuna.samplers.BaseSampler]] = {
    "TPE": create_model_sampler,
    "GP": lambda seed: optuna.samplers.GPSampler(seed=seed, n_startup_trials=0),
    "random": optuna.samplers.RandomSampler,
}
RELEASE_OVERRIDES = {"reject_threshold": "method", "search.space.lr": {"low": 0.001, "high": 0.1, "log": True}}
TRIAL_COUNTS = (1, 2, 3, 5, 7, 10, 15, 20, 30)
RAY_TUNE_TRIAL_COUNT = 100


class Comparison:
    """Replays each algorithm on every task and sampler seed, and prints the means."""

    def __init__(self, task_names: Iterable[str], directory: Path, seed_count: int) -> None:
        self._tables = {name: CurveTable(name, directory) for name in task_names}
        self._seeds = range(seed_count)

    def measure_algorithm(self, name: str, overrides: dict[str, Any], replay: Replay = replay_search) -> pd.DataFrame:
        results = pd.DataFrame(
            {"task": task_name, **asdict(replay(table, plan, seed))}
            for task_name, table, plan, seed in self._iter_searches(overrides)
        )
        print_results(name, results)
        return results

    def measure_ray_tune(self, overrides: dict[str, Any]) -> pd.DataFrame:
        """Return a row for each search and number of trials."""
        return pd.DataFrame(
            {"task": task_name, "trial_count": trial_count, **asdict(result)}
            for task_name, table, plan, seed in self._iter_searches(overrides)
            for trial_count, result in enumerate(replay_ray_tune(table, plan, seed, RAY_TUNE_TRIAL_COUNT), 1)
        )

    def _iter_searches(self, overrides: dict[str, Any]) -> Iterator[tuple[str, CurveTable, Plan, int]]:
        for task_name, table in self._tables.items():
            plan = table.build_plan(overrides)
            for seed in self._seeds:
                yield task_name, table, plan, seed


def print_results(name: str, results: pd.DataFrame) -> None:
    scores = results.groupby("task", sort=False)["test_score"]
    standard_error = scores.sem().pow(2).sum() ** 0.5 / scores.ngroups
    other_means = results[["cost", "duration", "model_trial_count"]].mean().dropna()
    print(
        f"{name}: {results['test_score'].mean():.2f} ± {standard_error:.2f}",
        f"({', '.join(f'{task} {score:.1f}' for task, score in scores.mean().items())});",
        ", ".join(f"{column} {value:.1f}" for column, value in other_means.items()),
        f"(at most {results['cost'].max():.1f} runs)",
        flush=True,
    )


def compare_designs(comparison: Comparison) -> None:
    for name, create_sampler in MODEL_SAMPLERS.items():
        with mock.patch("study.search.sampler.create_model_sampler", create_sampler):
            comparison.measure_algorithm(f"{name}, finalists", {})
    comparison.measure_algorithm("TPE, three rungs", {}, replay_three_rungs)
    comparison.measure_algorithm("TPE, no early stopping", {"search.early_stopping": False})


def compare_product(comparison: Comparison) -> None:
    results = [comparison.measure_algorithm(f"{count} trials", {"search.trials": count}) for count in TRIAL_COUNTS]
    comparison.measure_algorithm("Release 0.1.0, 30 trials", RELEASE_OVERRIDES, replay_three_rungs)
    comparison.measure_algorithm("No early stopping, 30 trials", {"search.early_stopping": False})
    for slot_count, trial_count in ((4, 30), (64, 30), (12, 24)):
        replay = partial(replay_search, slot_count=slot_count)
        comparison.measure_algorithm(
            f"{slot_count} slots, {trial_count} trials", {"search.trials": trial_count}, replay
        )

    product_means = pd.DataFrame([result[["test_score", "cost"]].mean() for result in results], TRIAL_COUNTS)
    for threshold_rule in ("method", "fitted"):
        tune_results = comparison.measure_ray_tune({"reject_threshold": threshold_rule})
        tune_means = tune_results.groupby("trial_count")[["test_score", "cost"]].mean()
        equal_cost_count = (tune_means["cost"] - product_means["cost"].iloc[-1]).abs().idxmin()
        for trial_count in (equal_cost_count, RAY_TUNE_TRIAL_COUNT):
            selected = tune_results[tune_results["trial_count"] == trial_count]
            print_results(f"Ray Tune, {threshold_rule} threshold, {trial_count} trials", selected)
            score = selected["test_score"].mean()
            tune_cost, product_cost = (
                means["cost"][means["test_score"] >= score - 1e-9].min() for means in (tune_means, product_means)
            )
            print(f"  Runs to reach that score first: Ray Tune {tune_cost:.1f}, uda-study {product_cost:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("half", choices=["design", "report"])
    parser.add_argument("directory", type=Path, help="the curves")
    parser.add_argument("--seeds", type=int, default=16, help="the number of sampler seeds")
    options = parser.parse_args()
    if options.half == "design":
        compare_designs(Comparison(DESIGN_TASKS, options.directory, options.seeds))
    else:
        compare_product(Comparison(REPORT_TASKS, options.directory, options.seeds))


if __name__ == "__main__":
    main()
