"""The mean and standard deviation of each configuration's scores over its seeds."""

import pandas as pd

from analysis.metrics import SCORE_COLUMNS

PER_RUN_COLUMNS = ["run", "seed", "status", "steps_done", "train_seconds", "run_precision", "run_threshold"]


def summarize_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Return one row per `configuration`. `runs` has a row for every planned run, finished or not.

    A mean is NaN unless every seed completed, because the seeds that did not fail or diverge are a biased sample.
    """
    is_complete = (runs["status"] == "complete").groupby(runs["configuration"])
    scores = runs.groupby("configuration")[SCORE_COLUMNS]
    has_all_seeds = scores.count().eq(is_complete.size(), axis=0).mul(is_complete.all(), axis=0).astype(bool)
    statistics = {"mean": scores.mean().where(has_all_seeds), "std": scores.std().where(has_all_seeds)}
    columns = {f"{name}_{suffix}": frame[name] for name in SCORE_COLUMNS for suffix, frame in statistics.items()}
    configurations = runs.drop_duplicates("configuration").drop(columns=PER_RUN_COLUMNS + SCORE_COLUMNS)
    aggregates = pd.DataFrame({"seeds": is_complete.sum(), **columns})
    return configurations.join(aggregates, on="configuration").reset_index(drop=True)
