"""`report.searches`: each search as an in-memory Optuna study."""

from collections import Counter

import optuna
import pandas as pd
from optuna.distributions import json_to_distribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from analysis.findings import format_search_name
from analysis.metadata import SearchInfo, find_proposer
from analysis.results import StudyResults


def build_optuna_studies(results: StudyResults) -> dict[str, optuna.Study]:
    """Return a study per search, in which a trial's number is its `trial` in runs.csv.

    They are built from the runs, because the journal also has earlier searches and replaced trials.
    """
    studies, name_counts = {}, Counter[str]()
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # Optuna logs each study that it creates
    try:
        for search in results.searches:
            name_counts[name := format_search_name(results, search)] += 1
            if name_counts[name] > 1:
                name += f" ({name_counts[name]})"
            studies[name] = optuna.create_study(study_name=name, direction="maximize")
            runs = results.planned_runs
            runs = runs[(runs["phase"] == "search") & runs["cell"].isin(search.cells)]
            studies[name].add_trials(_build_trial(results, search, rows) for _, rows in runs.groupby("trial"))
    finally:
        optuna.logging.set_verbosity(verbosity)
    return studies


def _build_trial(results: StudyResults, search: SearchInfo, runs: pd.DataFrame) -> FrozenTrial:
    """`runs` has the trial's row for each cell and seed."""
    settings = {
        name: value
        for configuration in runs["configuration"].unique()
        for name, value in results.raw_settings[configuration].items()
        if name in search.ranges
    }
    scores, first_seed_runs = runs[results.selection_column], runs[runs["seed"] == runs["seed"].min()]
    state = _get_state(set(runs["status"]), has_score=bool(scores.notna().all()))
    rung_scores = {}  # by `RungLevel`, as in the journal
    if search.early_stopping:
        rung_scores[0] = runs["first_rung_score"].iloc[0]
        if (first_seed_runs["status"] == "complete").all():
            rung_scores[1] = first_seed_runs[results.selection_column].mean()
        if state is TrialState.COMPLETE:
            rung_scores[2] = scores.mean()
    has_value = state.is_finished() and not runs["status"].isin(["diverged", "failed"]).any() and scores.notna().any()
    return create_trial(
        state=state,
        value=float(scores.mean()) if has_value else None,
        params=settings,
        distributions={name: json_to_distribution(search.ranges[name]) for name in settings},
        intermediate_values={level: float(score) for level, score in rung_scores.items() if pd.notna(score)},
        user_attrs={
            "proposer": find_proposer(results.metadata, [search], search.cells[0], int(runs["trial"].iloc[0])),
            "train_seconds": float(runs["train_seconds"].sum()),
        },
    )


def _get_state(statuses: set[str], *, has_score: bool) -> TrialState:
    if "failed" in statuses and "diverged" not in statuses:
        return TrialState.FAIL
    if statuses & {"diverged", "stopped", "skipped"}:
        return TrialState.PRUNED
    return TrialState.COMPLETE if statuses == {"complete"} and has_score else TrialState.RUNNING
