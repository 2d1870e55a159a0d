"""The data frame of a search's trials, and the labels that the search figures share."""

import pandas as pd

from analysis.findings import format_search_name
from analysis.metadata import SearchInfo
from analysis.results import StudyResults, format_metric_name

# The values of the `end` column of a trials figure's CSV file.
COMPLETE, STOPPED_AFTER_SEED, STOPPED_IN_SEED = "every seed", "stopped after one seed", "stopped part-way"
DIVERGED, UNDECIDED = "diverged", "undecided after one seed"


def format_search_label(results: StudyResults, search: SearchInfo) -> str:
    """Return `format_search_name` with display names."""
    return format_search_name(results, search, results.options.names)


def index_searches(results: StudyResults) -> dict[str, SearchInfo]:
    """Return the searches by their name in the `search` column."""
    return {format_search_name(results, search): search for search in results.searches}


def select_trial_runs(results: StudyResults, search: SearchInfo) -> pd.DataFrame:
    runs = results.planned_runs
    return runs[(runs["phase"] == "search") & runs["cell"].isin(search.cells)]


def _sum_train_seconds(runs: pd.DataFrame) -> "pd.Series[float]":
    """Return the training time by trial. A run that serves several cells is counted once."""
    return runs.drop_duplicates(["trial", "run"]).groupby("trial")["train_seconds"].sum()


def summarize_first_seed(results: StudyResults, runs: pd.DataFrame) -> pd.DataFrame:
    """Return the `train_seconds` of each trial's first seed, and its `score` if that seed is complete in every cell."""
    runs = runs[runs["seed"] == runs["seed"].min()]
    is_complete = (runs["status"] == "complete").groupby(runs["trial"]).all()
    scores = runs.groupby("trial")[results.selection_column].mean().where(is_complete)
    return pd.DataFrame({"score": scores, "train_seconds": _sum_train_seconds(runs)})


def build_trial_data(results: StudyResults, search: SearchInfo) -> pd.DataFrame:
    """Return a row per trial that has a score or diverged: its settings, `end`, last score and training time."""
    runs = select_trial_runs(results, search)
    statuses = ["pending", "skipped", "stopped", "diverged", "failed"]
    has_status = pd.crosstab(runs["trial"], runs["status"]).reindex(columns=statuses, fill_value=0) > 0
    run_settings = [results.raw_settings[configuration] for configuration in runs["configuration"]]
    settings = pd.DataFrame(run_settings, runs["trial"], dtype=object).reindex(columns=list(search.ranges))
    end_states = pd.Series(COMPLETE, has_status.index)
    end_by_status = {
        "pending": UNDECIDED,
        "skipped": STOPPED_AFTER_SEED,
        "stopped": STOPPED_IN_SEED,
        "diverged": DIVERGED,
    }
    for status, end_state in end_by_status.items():
        end_states = end_states.mask(has_status[status], end_state)
    trial_runs, trial_settings = runs.groupby("trial"), settings.groupby(level=0).first()
    first_seed_scores = summarize_first_seed(results, runs)["score"]
    scores = trial_runs[results.selection_column].mean().mask(has_status["pending"], first_seed_scores)
    data = trial_settings.assign(
        end=end_states,
        score=scores.mask(has_status["diverged"]),
        first_rung_score=trial_runs["first_rung_score"].first(),
        train_seconds=_sum_train_seconds(runs),
    )
    is_displayed = ~has_status["pending"] | (first_seed_scores.notna() & search.early_stopping)
    data = data[is_displayed & ~has_status["failed"]].reset_index()
    return data.assign(winner=data["trial"] == (-1 if search.selected_trial is None else search.selected_trial))


def format_selection_label(results: StudyResults, cells: list[int]) -> str:
    """Return the axis label of the score by which the trials of `cells` are selected."""
    if results.metadata.label_free:
        return "Label-free score (%)"
    rows = results.summary[results.summary["cell"].isin(cells)]
    return f"{format_metric_name(rows['selection_metric' if results.metric_override else 'metric'])} (%)"


def describe_selection_score(results: StudyResults) -> str:
    if results.metadata.label_free:
        return "Scores are computed without target labels."
    return f"Scores are on the select part (the first {results.metadata.select_fraction:.0%} of each target class)."
