"""`MethodScores`: the configuration that represents each method on each task, and its scores."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from analysis.comparison.statistics import MIN_SAMPLE_SIZE
from analysis.metrics import METRICS
from analysis.ranking import Candidate
from analysis.results import StudyResults, format_metric_name
from analysis.selection import find_selected_configurations


@dataclass(frozen=True, eq=False)
class MethodScores:
    """The input of the comparison's tables and figure. A method is a cell's `variant`: a method or a preset."""

    method_cells: dict[str, int]  # one cell of each method, which gives its display name and its style
    missing_task_counts: dict[str, int]  # of the methods that are not compared, because they lack a score
    task_count: int
    # A row per compared method, and a column per task (the mean over its seeds) or, with one task, per seed.
    values: NDArray[np.float64]
    description: str  # the sentences of a caption that specify the scores

    @property
    def compared_methods(self) -> list[str]:
        return [method for method in self.method_cells if method not in self.missing_task_counts]

    @property
    def unit(self) -> str:
        """The unit of replication."""
        return "task" if self.task_count > 1 else "seed"

    @property
    def sample_size(self) -> int:
        return int(self.values.shape[1])

    @property
    def is_testable(self) -> bool:
        return self.sample_size >= MIN_SAMPLE_SIZE


def collect_method_scores(results: StudyResults) -> MethodScores | None:
    """Return None unless the study has two methods, and a labeled task on which they have the same metric.

    If labels selected a cell or a trial, that task must also have a test part.
    """
    metadata, task_cells = results.metadata, _group_cells(results)
    has_choice = any(len(indices) > 1 for methods in task_cells.values() for indices in methods.values())
    if metadata.is_preselected or ((has_choice or metadata.has_search) and not metadata.label_free):
        results = replace(results, options=replace(results.options, part="test"))
        task_cells = {task: methods for task, methods in task_cells.items() if metadata.tasks[task].has_test_part}
    method_cells: dict[str, int] = {}
    for index, cell in enumerate(metadata.cells):
        if cell.task in task_cells:
            method_cells.setdefault(cell.variant, index)
    if len(method_cells) < 2:
        return None

    candidates = {candidate.cell: candidate for candidate in results.candidates if _is_reported(results, candidate)}
    configurations = pd.DataFrame(
        {
            task: [_select_configuration(results, methods.get(method, []), candidates) for method in method_cells]
            for task, methods in task_cells.items()
        },
        dtype=float,
    )
    seed_frame = results.get_seed_scores().reindex(configurations.to_numpy().ravel())
    seed_scores = seed_frame.to_numpy(dtype=float).reshape(*configurations.shape, -1)
    task_means = seed_scores.mean(axis=2)  # NaN unless every seed completed
    missing_counts = np.isnan(task_means).sum(axis=1)
    return MethodScores(
        method_cells=method_cells,
        missing_task_counts={
            method: int(count) for method, count in zip(method_cells, missing_counts, strict=True) if count
        },
        task_count=len(task_cells),
        values=(task_means if len(task_cells) > 1 else seed_scores[:, 0])[missing_counts == 0],
        description=_describe_scores(results, list(task_cells), has_choice=has_choice)
        + results.describe_precisions(pd.Series(configurations.to_numpy().ravel())),
    )


def _group_cells(results: StudyResults) -> dict[str, dict[str, list[int]]]:
    """Return the cell indices by task and method, for the tasks that have one metric, which uses labels."""
    cells = results.metadata.cells
    task_metrics = _list_task_metrics(results)
    task_cells: dict[str, dict[str, list[int]]] = {}
    for index, cell in enumerate(cells):
        if len(task_metrics[cell.task]) == 1 and task_metrics[cell.task] <= METRICS.keys():
            task_cells.setdefault(cell.task, {}).setdefault(cell.variant, []).append(index)
    return task_cells


def _list_task_metrics(results: StudyResults) -> dict[str, set[str]]:
    task_metrics = defaultdict(set)
    for cell, metric in results.reported_summary[["cell", "metric"]].itertuples(index=False):
        task_metrics[results.metadata.cells[cell].task].add(metric)
    return task_metrics


def _is_reported(results: StudyResults, candidate: Candidate) -> bool:
    """Return False for a `sensitivity` point, which the score tables do not show."""
    return candidate.index == results.get_configuration(candidate.cell, "confirm", "grid")


def _select_configuration(results: StudyResults, cells: list[int], candidates: dict[int, Candidate]) -> int | None:
    """Return the configuration of the best ranked of `cells`, or None if the ranking selects none.

    As in an export, a cell with a missing seed is not a candidate, and does not prevent the selection of another.
    """
    if len(cells) > 1:
        indices = [candidates[cell].index for cell in cells if cell in candidates]
        cells = [results.summary["cell"][index] for index in find_selected_configurations(results, indices)]
    phases = ("grid", "default") if results.is_partly_tuned else ("grid", "confirm")
    return results.get_configuration(cells[0], *phases) if cells else None


def _describe_scores(results: StudyResults, tasks: list[str], *, has_choice: bool) -> str:
    task_metrics = _list_task_metrics(results)
    metric_name = format_metric_name(pd.Series([metric for task in tasks for metric in task_metrics[task]]))
    seed_count = len(results.metadata.seeds)
    text = f"{metric_name}, in percent, on {results.describe_evaluation()}."
    if len(tasks) == 1:
        text += f" Methods are ranked and paired within each seed of {results.options.names.get_task_name(tasks[0])}."
    else:
        score = "their score with one seed" if seed_count == 1 else f"their mean over {seed_count} seeds"
        text += f" Methods are ranked and paired within each of {len(tasks)} tasks, by {score}."
    if len(tasks) < len(results.metadata.tasks):
        text += " Tasks on which the methods have no common metric that uses labels"
        text += ", or that have no test part, are omitted." if results.options.part == "test" else " are omitted."
    if has_choice:
        text += " On each task, a method is represented by the selected one of its complete cells of the grid."
    if results.is_partly_tuned:
        text += " All methods have untuned settings, because some have no setting to search."
    elif results.metadata.has_search:
        text += " All methods have their tuned settings."
    return text
