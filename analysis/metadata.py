"""A study's structure (axes, cells, tasks and searches), its report options, and the code names made from them.

All classes here but `ReportOptions` are stored in the manifest, where a field's key is its name or its `alias`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from analysis.display.width import NAMED_WIDTHS

if TYPE_CHECKING:
    from analysis.display.names import DisplayNames

Proposer = Literal["default", "user", "random", "model"]
SettingLabeler = Callable[[str], str]  # replaces `StudyMetadata.get_setting_label`
RELEASED_STARTUP_TRIAL_COUNT = 8
AVERAGE_HEADER = "Avg."  # of the last column of a table with several tasks
POOL_SEPARATOR = " + "  # between the names of pooled sources

CLASS_SPLIT_LABELS = {
    "classes.shared": "Shared classes",
    "classes.source_private": "Source-private classes",
    "classes.unknown": "Unknown classes",
}


@dataclass(frozen=True)
class Axis:
    """One axis of the grid. Its values are those of one setting, or named presets of settings."""

    name: str
    settings: list[str]  # the settings that it assigns: its own name, or all names in its presets
    is_task_axis: bool = field(metadata={"alias": "of_task"})  # it changes only the data or the class split


@dataclass(frozen=True)
class CellInfo:
    """One cell of the grid, which is a combination of one value of each axis."""

    labels: dict[str, Any]  # its value on each axis, by the axis's name
    task: str
    variant: str  # its method, or the names of its presets
    method: str
    baseline: str | None = None  # the method that its method is compared with by default
    defaults: dict[str, Any] = field(default_factory=dict)  # the default value of each setting under `sensitivity`


@dataclass(frozen=True)
class TaskInfo:
    """One task, which is a source, a target and a class split."""

    classes: list[str]  # the source's classes, in the order of the logits
    metrics: list[str]  # the metrics that are defined for it; empty if its target has no labels
    has_test_part: bool
    select_digests: str = ""  # a sample of the select part's image digests, for an export's `selected_on`
    # The largest fraction of this target on which an earlier study selected settings, according to `selected_on`.
    preselected_fraction: float | None = None
    label_free_metric: str | None = None
    max_images_per_class: int | None = None  # set if its domains are subsamples


@dataclass(frozen=True)
class SettingInfo:
    """How a setting is displayed."""

    label: str
    log: bool = False  # it is plotted on a logarithmic axis


@dataclass(frozen=True)
class SearchInfo:
    """The state of one search. Each of its trials is trained in all of its cells."""

    cells: list[int]
    ranges: dict[str, str]  # by setting: an Optuna distribution, as JSON
    trials: int  # the number of trials
    # The best trial's index; None until the search ends.
    selected_trial: int | None = field(metadata={"alias": "winner"})
    # The settings whose selected value is near a bound of the range, and which bound that is.
    settings_at_bounds: dict[str, Literal["low", "high"]] = field(metadata={"alias": "edges"})
    early_stopping: bool
    best_trial: int | None = field(default=None, metadata={"alias": "leader"})  # the index of the best trial so far
    proposers: list[Proposer] = field(default_factory=list)  # by trial index; release 0.1.0 did not store them
    remembered_count: int = 0  # of the trials of earlier searches whose scores the model also had
    # By setting in `settings_at_bounds`: the `--set` assignments that widen its range; empty if no wider one is valid.
    widening_overrides: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class StudyMetadata:
    """What a report needs to know about a study, other than its runs."""

    name: str
    axes: list[Axis]
    cells: list[CellInfo]
    tasks: dict[str, TaskInfo]
    settings: dict[str, SettingInfo]  # every setting that a run uses
    seeds: list[int]  # the reported seeds; a search's trials use other ones
    select_fraction: float
    has_search: bool = field(metadata={"alias": "searched"})  # at least one cell has a search
    label_free: bool  # configurations are selected without target labels
    data_descriptions: list[str] = field(metadata={"alias": "notes"})  # of the tasks, with the warnings about them
    has_unsearched_cells: bool = False
    selected_on: list[dict[str, Any]] = field(default_factory=list)  # the study file's `selected_on` records

    @property
    def is_preselected(self) -> bool:
        """Whether an earlier study selected some of these settings on one of these targets."""
        return any(task.preselected_fraction for task in self.tasks.values())

    def describe_subsample(self) -> str | None:
        """Return a phrase such as `a subsample of at most 5 images per class`, or None if every task is complete."""
        limits = [task.max_images_per_class for task in self.tasks.values()]
        if not (counts := sorted(set(filter(None, limits)))):
            return None
        text = f"a subsample of at most {' or '.join(map(str, counts))} {'image' if counts == [1] else 'images'}"
        return f"{text} per class" if all(limits) else f"{text} per class in some tasks"

    def get_cell_task(self, cell: int) -> TaskInfo:
        return self.tasks[self.cells[cell].task]

    def get_setting_label(self, name: str) -> str:
        return self.settings[name].label if name in self.settings else CLASS_SPLIT_LABELS.get(name, name)

    def format_axis_values(self, cell: int, axes: list[Axis], get_label: SettingLabeler | None = None) -> str:
        """Return the cell's values on `axes`, such as `dance, λ1 = 0.1`."""
        texts = []
        for axis in axes:
            value = self.cells[cell].labels[axis.name]
            if isinstance(value, str) and value not in ("null", "none"):
                texts.append(value)
            else:
                texts.append(f"{(get_label or self.get_setting_label)(axis.name)} = {format_exact_value(value)}")
        return ", ".join(texts)

    def format_series_name(self, cell: int, get_label: SettingLabeler | None = None) -> str:
        """Return a name that distinguishes the cell from the other cells of its task."""
        axes = [axis for axis in self.axes if not axis.is_task_axis]
        axis_values = self.format_axis_values(cell, axes, get_label)
        if any(axis.name == "method" or axis.settings != [axis.name] for axis in axes):
            return axis_values  # they include the name of a method or a preset
        return ", ".join(filter(None, [self.cells[cell].method, axis_values]))

    def format_row_name(self, cell: int, row_axes: list[Axis]) -> str:
        return self.format_axis_values(cell, row_axes) or self.cells[cell].method

    def format_column_name(self, cell: int, column_axes: list[Axis]) -> str:
        return self.format_axis_values(cell, column_axes) or self.cells[cell].task

    def format_full_name(self, cell: int, get_label: SettingLabeler | None = None) -> str:
        """Return the series name, followed by the task if the study has several."""
        name = self.format_series_name(cell, get_label)
        return f"{name}; {self.cells[cell].task}" if len(self.tasks) > 1 else name


@dataclass(frozen=True)
class PublishedScore:
    """One score from the `report.published` file, and the table row and column in which it is displayed."""

    row: str
    column: str
    metric: str
    value: float
    line: int = 0  # its line number in the file


@dataclass(frozen=True)
class ReportOptions:
    """The study file's `report` block, with its defaults resolved."""

    part: Literal["all", "test"]  # the part of the target on which scores are reported
    row_axes: list[Axis]
    column_axes: list[Axis]
    names: "DisplayNames"
    width: float = NAMED_WIDTHS["page"]  # of figures and LaTeX tables, in inches
    style: dict[str, str] = field(default_factory=dict)  # the rcParams of `report.style`, as a style file has them
    metrics: list[str] | None = None  # reported beside the study's metric; None means `tables.DEFAULT_METRICS`
    baseline: dict[str, str] | str | None = None
    published_scores: list[PublishedScore] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # about the entries of the block that have no effect


def infer_released_proposer(index: int, ended_count: int, *, is_label_free: bool) -> Proposer:
    """Return the proposer of a trial of release 0.1.0, which started after `ended_count` other trials had ended."""
    if index == 0:
        return "default"
    return "random" if is_label_free or ended_count < RELEASED_STARTUP_TRIAL_COUNT else "model"


def find_proposer(metadata: StudyMetadata, searches: list[SearchInfo], cell: int, trial: int | None) -> Proposer | None:
    """Return None if `trial` is None. For a manifest of release 0.1.0, assume that its trials ran one at a time."""
    if trial is None:
        return None
    if proposers := next(search.proposers for search in searches if cell in search.cells):
        return proposers[trial]
    return infer_released_proposer(trial, trial, is_label_free=metadata.label_free)


def format_exact_value(value: object) -> str:
    """Format a setting's value with all the digits that a study file can specify."""
    return f"{value:.15g}" if isinstance(value, float) else format_rounded_value(value)


def format_rounded_value(value: object) -> str:
    """Format a setting's value, rounding a non-integer to three significant digits."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else f"{value:.3g}"
    return str(value)
