"""The report's cautions: warnings about conditions that limit its findings."""

import shlex

import pandas as pd

from analysis.findings import format_search_name
from analysis.label_free import MIN_POOL_SIZE
from analysis.metadata import SearchInfo
from analysis.results import StudyResults

MAX_LISTED_CELLS = 5


def list_cautions(results: StudyResults) -> list[str]:
    return [
        *_check_completeness(results),
        *_check_subsample(results),
        *_check_selection_bias(results),
        *_check_precisions(results),
        *_check_tuning(results),
        *_check_searches(results),
        *_check_pool_sizes(results),
        *_check_frozen_contrastive(results),
        *results.options.warnings,
    ]


def _check_completeness(results: StudyResults) -> list[str]:
    counts = results.planned_runs.drop_duplicates("run").dropna(subset="run")["status"].value_counts()
    cautions = [
        f"{counts[status]} of {counts.sum()} runs {status}." for status in ("diverged", "failed") if status in counts
    ]
    if "pending" in set(results.planned_runs["status"]) or any(
        search.selected_trial is None for search in results.searches
    ):
        cautions.append("The study is not finished, or a search has no complete trial. Missing scores are left blank.")
    return cautions


def _check_subsample(results: StudyResults) -> list[str]:
    if not (subsample := results.metadata.describe_subsample()):
        return []
    references = "the published scores, which use" if results.options.published_scores else "those of"
    return [
        f"This is a pilot study: it trains and scores on {subsample} (max_images_per_class). "
        f"Its scores are not comparable with {references} the complete domains."
    ]


def _check_selection_bias(results: StudyResults) -> list[str]:
    metadata, includes_select_part = results.metadata, results.options.part == "all"
    cautions = []
    if metadata.has_search and not metadata.label_free and includes_select_part:
        cautions.append(
            "The scores of the tuned configurations are biased upward, because they include the images "
            "whose labels were used to select those configurations."
        )
    for name, task in metadata.tasks.items():
        if (fraction := task.preselected_fraction) and (includes_select_part or fraction > metadata.select_fraction):
            images = f"{fraction:.0%} of the target"
            if task.max_images_per_class:
                images = f"up to {fraction:.0%} of each target class"
            cautions.append(
                f"An earlier study selected some of these settings on {images} of "
                f"{results.options.names.get_task_name(name)}. "
                "The scores of those settings are biased upward, because they include some of those images."
            )
    return cautions


def _check_precisions(results: StudyResults) -> list[str]:
    runs = results.planned_runs.dropna(subset=["run_precision", "rejected"])  # `rejected` is set if a run is scored
    counts = runs.drop_duplicates("run")["run_precision"].value_counts()
    if len(counts) < 2:
        return []
    count_text = ", ".join(f"{count:,} in {precision}" for precision, count in counts.items())
    caution = f"The compared runs differ in precision ({count_text}), which can change a score."
    is_mixed = runs.groupby("configuration")["run_precision"].transform("nunique") > 1
    if names := [results.options.names.format_full_name(cell) for cell in runs.loc[is_mixed, "cell"].unique()]:
        suffix = f" and {len(names) - MAX_LISTED_CELLS:,} more" if len(names) > MAX_LISTED_CELLS else ""
        caution += f" It also differs between the seeds of {', '.join(names[:MAX_LISTED_CELLS])}{suffix}."
    return [f"{caution} See the precision column of runs.csv, and set `precision` to use the same one in all runs."]


def _check_tuning(results: StudyResults) -> list[str]:
    if not results.is_partly_tuned:
        return []
    cells = results.reported_summary.loc[results.reported_summary["phase"] == "grid", "cell"]
    names = ", ".join(dict.fromkeys(results.options.names.get_variant_name(cell) for cell in cells))
    return [
        f"The search space has no setting of {names}. "
        "Gains compare such an untuned method with the default settings of the other methods."
    ]


def _check_searches(results: StudyResults) -> list[str]:
    cautions = []
    for search in results.searches:
        name = format_search_name(results, search, results.options.names)
        for setting, bound in search.settings_at_bounds.items():
            cautions.append(
                f"For {name}, the best trial's {setting} is at the {bound} end of its range"
                f"{_describe_widening(search.widening_overrides.get(setting))}"
            )
        if results.metadata.label_free and (regret := _compute_label_free_regret(results, search)) is not None:
            cautions.append(
                f"For {name}, the trial that was selected without labels scores {regret:.1f} points "
                "below the trial that labels would select."
            )
    return cautions


def _describe_widening(overrides: list[str] | None) -> str:
    """Return the end of a sentence about a value at a bound. `overrides` is None for a manifest of release 0.1.0."""
    if overrides is None:
        return "; a wider range may give a higher score."
    if not overrides:
        return ", and no value beyond it is valid."
    options = " ".join(f"--set {shlex.quote(override)}" for override in overrides)
    return f"; a wider range may give a higher score. Change it in the study file, or run again with `{options}`."


def _check_pool_sizes(results: StudyResults) -> list[str]:
    metadata, runs = results.metadata, results.planned_runs
    if not metadata.label_free:
        return []
    runs = runs[(runs["status"] == "complete") & runs["label_free_score"].notna()]
    cautions = []
    for task, task_runs in runs.groupby(runs["cell"].map(lambda cell: metadata.cells[cell].task), sort=False):
        trial_runs = task_runs[task_runs["phase"] == "search"]
        pool_size = (task_runs if trial_runs.empty else trial_runs)["configuration"].nunique()
        if metadata.tasks[str(task)].label_free_metric == "consensus" and pool_size < MIN_POOL_SIZE:
            cautions.append(
                f"Label-free selection for {results.options.names.get_task_name(str(task))} uses a pool of "
                f"{pool_size} configurations. With fewer than "
                f"{MIN_POOL_SIZE}, the selected one often scores several points below that of a larger search; "
                "raise `search.trials`."
            )
    return cautions


def _check_frozen_contrastive(results: StudyResults) -> list[str]:
    runs = results.planned_runs
    if "lambda1" not in runs or not (runs["freeze"].eq(True) & runs["lambda1"].notna()).any():
        return []
    return [
        "With `freeze: true` the contrastive term has little effect, because the pretrained features of an image's "
        "two views are already similar. To measure the effect of that term or of λ1, fine-tune the backbone."
    ]


def _compute_label_free_regret(results: StudyResults, search: SearchInfo) -> float | None:
    """Return the highest trial score minus the selected trial's, with labels, on the whole target and search seeds."""
    if search.selected_trial is None or not all(results.metadata.get_cell_task(cell).metrics for cell in search.cells):
        return None
    summary = results.summary
    trials = summary[(summary["phase"] == "search") & summary["cell"].isin(search.cells)]
    means = trials.groupby("trial")["score_mean"].agg(lambda scores: scores.mean(skipna=False))
    regret = float(means.max() - means[search.selected_trial])
    return None if pd.isna(regret) else regret
