"""Regret of label-free selection by pool size, computed from a study that `benchmarks.quality.label_free` has run.

Each pool contains the first trial, which has the default settings, and a random subset of the other trials. Only
`consensus` depends on the pool, so closed-set tasks are omitted.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from analysis.label_free import RunPredictions, compute_consensus, compute_pseudo_labels
from study.config.directories import resolve_data_directory
from study.config.loader import load_document
from study.planning.plan import Cell, build_plan
from study.reporting.snapshot import StudySnapshot
from study.scoring.label_free import load_neighborhoods
from study.storage.store import StoreReader

POOL_SIZES = (3, 6, 9, 12, 16, 20, 24)
POOLS_PER_SIZE = 40


def measure_regrets(snapshot: StudySnapshot, cell: Cell) -> dict[tuple[str, int], float]:
    """Return, per pool size, the mean regret against all trials, and how often the regret within a pool exceeds 5."""
    neighborhoods, summary = load_neighborhoods(snapshot.store, cell.base), snapshot.results.summary
    assert neighborhoods
    trials = summary[(summary["phase"] == "search") & (summary["cell"] == cell.index)].dropna(subset="score_mean")
    scores, runs_by_trial = trials["score_mean"].to_numpy(), []
    for index in trials["configuration"]:
        details = [snapshot.load_run_detail(index, seed) for seed in snapshot.entries[index].seeds]
        runs_by_trial.append(
            [(run.logits, RunPredictions(run.logits.argmax(1), run.unknown_scores > run.threshold)) for run in details]
        )
    rng, results = np.random.default_rng(0), {}
    for pool_size in POOL_SIZES:
        regrets, selected_scores = [], []
        for _ in range(POOLS_PER_SIZE):
            pool = [0, *rng.permutation(np.arange(1, len(scores)))[: pool_size - 1]]
            labels = compute_pseudo_labels((run for trial in pool for run in runs_by_trial[trial]), neighborhoods)
            consensus_scores = [
                np.mean([compute_consensus(predictions, labels) for _, predictions in runs_by_trial[trial]])
                for trial in pool
            ]
            selected_scores.append(scores[pool[np.argmax(consensus_scores)]])
            regrets.append(scores[pool].max() - selected_scores[-1])
        results["points below the best trial", pool_size] = float(scores.max() - np.mean(selected_scores))
        results["% with regret above 5", pool_size] = 100 * float(np.mean(np.greater(regrets, 5)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the study's output directory, such as DIR/design")
    directory = parser.parse_args().directory
    snapshot = StudySnapshot(StoreReader(directory))
    plan = build_plan(load_document(str(directory), {}), resolve_data_directory(None))
    cells = [cell for cell in plan.cells if cell.base.task.label_free_metric == "consensus"]
    table = pd.DataFrame({cell.labels["task"]: measure_regrets(snapshot, cell) for cell in cells}).sort_index().T
    table.loc["mean"] = table.mean()
    print(table.round(1).to_string())


if __name__ == "__main__":
    main()
