"""`StudyResults`, the input of every table, figure and finding."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from analysis.aggregation import summarize_runs
from analysis.metadata import ReportOptions, SearchInfo, StudyMetadata, format_exact_value
from analysis.metrics import METRIC_NAMES, METRICS, PARTS, GroundTruth, compute_predictions
from analysis.ranking import Candidate

# The phases whose configurations represent a cell in tables, and their labels there.
REPORTED_PHASES = {"grid": "as given", "default": "default", "confirm": "tuned"}

SummaryRow = dict[Any, Any]  # one row of `StudyResults.summary`
Value = TypeVar("Value")


@dataclass(frozen=True)
class RunDetail:
    """One run's per-image outputs and per-step losses."""

    classes: list[str]
    logits: NDArray[np.float32]
    unknown_scores: NDArray[np.float32]
    threshold: float
    losses: dict[str, NDArray[np.float32]]  # by term
    ground_truth: GroundTruth | None  # of the last rows of `logits`: the held-out images if there are any, or else all

    @property
    def predictions(self) -> NDArray[np.int64]:
        """Each image's class index, or UNKNOWN if it is rejected."""
        return compute_predictions(self.logits, self.unknown_scores, self.threshold)


@dataclass(frozen=True, eq=False)
class StudyResults:
    """A study's runs and their means over seeds, as data frames, with its metadata and report options.

    A `configuration` is a row index of `summary`, and a `cell` is an index into `metadata.cells`.
    """

    metadata: StudyMetadata
    options: ReportOptions
    # The rows of runs.csv, and also the runs that are `pending`, or `skipped` because their trial was stopped.
    planned_runs: pd.DataFrame
    searches: list[SearchInfo]
    raw_settings: list[dict[str, Any]]  # by configuration: the settings as specified or proposed, with no defaults
    identities: list[str]  # by configuration; two are equal if they have the same runs and the same scoring
    candidates: list[Candidate]  # unordered; a candidate's `index` is its configuration
    load_run_detail: Callable[[int, int], RunDetail]  # takes the configuration and the seed of a complete run
    load_curves: Callable[[pd.DataFrame], pd.DataFrame]  # takes rows of `planned_runs`, and returns those of `curves`
    metric_override: str | None = None  # the metric that is reported instead of the study's metric

    @property
    def runs(self) -> pd.DataFrame:
        """The rows of runs.csv. `precision` is the one that each run used, so it is never `auto`."""
        runs = self.planned_runs[~self.planned_runs["status"].isin(["pending", "skipped"])].reset_index(drop=True)
        if "threshold" not in runs:  # a custom method's setting or an axis can have that name
            runs = runs.rename(columns={"run_threshold": "threshold"})
        return runs.assign(precision=runs["run_precision"]).drop(columns="run_precision")

    @cached_property
    def curves(self) -> pd.DataFrame:
        """The rows of curves.csv, one per row of `runs` and step at which it was scored."""
        return self.load_curves(self.planned_runs)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The rows of summary.csv, one per configuration."""
        return summarize_runs(self.planned_runs)

    @cached_property
    def reported_summary(self) -> pd.DataFrame:
        """The rows of `summary` in REPORTED_PHASES: two for a searched cell (default and tuned), and else one."""
        return self.summary[self.summary["phase"].isin(REPORTED_PHASES)]

    @cached_property
    def incomplete_labels(self) -> "pd.Series[str]":
        """By configuration: the text that replaces its mean, such as `1 of 3 failed`, or "" if every seed completed."""
        status_counts = pd.crosstab(self.planned_runs["configuration"], self.planned_runs["status"])
        totals, labels = status_counts.sum(axis=1), pd.Series("", status_counts.index)
        # A later status overrides an earlier one.
        for status, suffix in (("complete", "done"), ("failed", "failed"), ("diverged", "diverged")):
            counts = status_counts.get(status, 0 * totals)
            is_incomplete = counts < totals if status == "complete" else counts > 0
            labels = labels.mask(is_incomplete, counts.astype(str) + " of " + totals.astype(str) + f" {suffix}")
        return labels

    @cached_property
    def _configuration_indices(self) -> dict[tuple[int, str], int]:
        keys = zip(self.reported_summary["cell"], self.reported_summary["phase"], strict=True)
        return dict(zip(keys, self.reported_summary["configuration"], strict=True))

    def get_configuration(self, cell: int, *phases: str) -> int | None:
        """Return the cell's configuration in the first of `phases` that has one. They are keys of REPORTED_PHASES."""
        for phase in phases:
            if (cell, phase) in self._configuration_indices:
                return self._configuration_indices[cell, phase]
        return None

    def is_searched(self, cell: int) -> bool:
        return (cell, "default") in self._configuration_indices

    @cached_property
    def is_partly_tuned(self) -> bool:
        """Whether the study has both searched cells and cells with no setting to search."""
        return {"grid", "default"} <= set(self.reported_summary["phase"])

    @cached_property
    def cells_selecting_defaults(self) -> set[int]:
        """The cells whose search selected the default settings."""
        return {
            cell
            for (cell, phase), configuration in self._configuration_indices.items()
            if phase == "confirm"
            and self.identities[configuration] == self.identities[self._configuration_indices[cell, "default"]]
        }

    def format_tuning_suffix(self, cell: int) -> str:
        """Return " (tuned)" or " (as given)" for a figure's legend, or "" unless the study is partly tuned."""
        if not self.is_partly_tuned:
            return ""
        return f" ({REPORTED_PHASES['confirm' if self.is_searched(cell) else 'grid']})"

    @property
    def selection_column(self) -> str:
        """The column by which configurations are selected."""
        return "label_free_score" if self.metadata.label_free else "select_score"

    def override_metric(self, metric: str) -> "StudyResults":
        """Return a copy that reports `metric` as the score. The selection scores do not change."""
        runs = self.planned_runs
        scores = {f"{prefix}score": runs[prefix + metric] for prefix in (PARTS["all"], PARTS["test"])}
        is_defined = runs["cell"].map(lambda cell: metric in self.metadata.get_cell_task(cell).metrics)
        metrics = pd.Series(metric, runs.index).where(is_defined)
        runs = runs.assign(**scores, selection_metric=runs["metric"], metric=metrics)
        return replace(self, planned_runs=runs, metric_override=metric)

    def get_score_column(self, metric: str = "score") -> str:
        """Return the name of the column that has `metric` on the reported part of the target."""
        return PARTS[self.options.part] + metric if metric == "score" or metric in METRICS else metric

    def get_seed_scores(self, metric: str = "score") -> pd.DataFrame:
        """Return `metric` with a row per configuration and a column per reported seed. An incomplete run is NaN."""
        if metric not in self._seed_score_cache:
            complete_runs = self.planned_runs[self.planned_runs["status"] == "complete"]
            scores = complete_runs.pivot(index="configuration", columns="seed", values=self.get_score_column(metric))
            scores = scores.reindex(index=self.summary["configuration"], columns=self.metadata.seeds)
            self._seed_score_cache[metric] = scores
        return self._seed_score_cache[metric]

    @cached_property
    def _seed_score_cache(self) -> dict[str, pd.DataFrame]:
        return {}

    def describe_evaluation(self) -> str:
        """Return a phrase for the images on which scores are reported, and for the rejection threshold's rule."""
        rules = {
            "fitted": self.describe_fitted_threshold(),
            "method": "the method's own rejection threshold",
            "none": "no rejection",
        }
        values = self.reported_summary["reject_threshold"].astype(object).fillna("method").unique()
        if len(values) == 1:
            rule = rules.get(values[0]) or f"a rejection threshold of {format_exact_value(values[0])}"
        else:
            names = dict.fromkeys(value if value in rules else "a number" for value in values)
            rule = f"each configuration's reject_threshold ({' or '.join(names)})"
        return f"{self._describe_target_part()}, with {rule}"

    def describe_fitted_threshold(self) -> str:
        """Return a noun phrase for `reject_threshold: fitted` in this study."""
        if self.metadata.label_free:
            return "each configuration's rejection threshold fitted on the pool's pseudo-labels"
        return "each run's rejection threshold fitted on the select part"

    def _describe_target_part(self) -> str:
        subsample = self.metadata.describe_subsample()
        if self.options.part == "all":
            return f"the target ({subsample})" if subsample else "the whole target"
        held_out = f"the held-out {1 - self.metadata.select_fraction:.0%} of each target class"
        return f"the test part ({held_out}, from {subsample})" if subsample else f"the test part ({held_out})"

    def describe_seeds(self) -> str:
        """Return the start of a caption's sentence that specifies how scores are aggregated."""
        seed_count = len(self.metadata.seeds)
        return "Scores of one seed" if seed_count == 1 else f"Mean ± standard deviation over {seed_count} seeds"

    def describe_precisions(self, configurations: "pd.Series[int]") -> str:
        """Return a sentence to append to a caption, or "" if the runs of `configurations` have one precision."""
        runs = self.planned_runs[self.planned_runs["configuration"].isin(configurations)]
        precisions = sorted(runs["run_precision"].dropna().unique())
        if len(precisions) < 2:
            return ""
        return f" The runs differ in floating-point precision: {', '.join(precisions)}."


def cache_per_results(function: Callable[[StudyResults], Value]) -> Callable[[StudyResults], Value]:
    """Call `function` once for each `StudyResults`. Callers must not modify the value."""
    values: WeakKeyDictionary[StudyResults, Value] = WeakKeyDictionary()

    @wraps(function)
    def get_value(results: StudyResults) -> Value:
        if results not in values:
            values[results] = function(results)
        return values[results]

    return get_value


def format_metric_name(metrics: "pd.Series[str]") -> str:
    """Return the display name of a `metric` column, such as `Accuracy or H-score` if its rows differ."""
    return " or ".join(METRIC_NAMES[name] for name in metrics.dropna().unique())


def format_metric_label(metrics: "pd.Series[str]") -> str:
    """Return the label of a score axis."""
    return f"{format_metric_name(metrics)} (%)"
