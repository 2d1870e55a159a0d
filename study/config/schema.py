"""The schema of a study file. A top-level key that is not a field of `StudyConfig` is a run setting."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self, get_args
from unicodedata import category

from pydantic import BeforeValidator, Field, field_validator, model_validator

from analysis.display.width import NAMED_WIDTHS, parse_width
from analysis.metrics import METRICS
from study.config.class_split import ClassesConfig
from study.config.selection_record import DEFAULT_SELECT_FRACTION, SelectionRecord
from study.config.validation import BaseConfig
from study.config.yaml_io import format_inline_yaml
from trainables.data.class_matching import MatchClasses
from trainables.data.duplicates import LabelConflicts
from trainables.data.image_directory import ClassLevel
from trainables.errors import format_suggestion
from trainables.settings import setting

DEFAULT_TRIAL_COUNT = 30
FIRST_SEARCH_SEED = 1000
MAX_SEEDS = 1000
MAX_LABEL_LENGTH = 100

SplitType = Literal["closed", "partial", "open", "open_partial"]


@dataclass(frozen=True)
class StudySettings:
    """The run settings that the `study` package resolves itself, and does not pass to a method."""

    source: str | tuple[str, ...]  # a tuple has several sources to pool, in sorted order
    target: str
    target_labels: str | None = None
    classes: ClassesConfig | None = None
    method: str = "dance_contrastive"
    reject_threshold: float | Literal["fitted", "method", "none"] | None = setting(None, label="Rejection threshold")
    unlabeled_threshold: float | Literal["none"] | None = None  # replaces `fitted` if the target has no labels
    images_seen: int | None = setting(None, label="Images seen", ge=1)
    max_images_per_class: int | None = setting(None, label="Images per class", ge=1)
    lr_scaling: Literal["none", "linear", "sqrt"] = "none"
    setting: SplitType | None = None
    match_classes: MatchClasses | None = None
    unlabeled_target: bool | None = None
    class_level: ClassLevel | None = None
    label_conflicts: LabelConflicts | None = None


class IntervalConfig(BaseConfig):
    """A numeric range in `search.space` or `sensitivity`."""

    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"has low {self.low:g} and high {self.high:g}, but low should be below high")
        if self.log and self.low <= 0:
            raise ValueError(f"is a log range from {self.low:g}, but a log range should start above 0")
        return self


def _expand_range_names(ranges: Any) -> Any:
    """Expand a name, or a list of names, to a mapping from each name to `default`."""
    names = [ranges] if isinstance(ranges, str) else ranges
    if not isinstance(names, list):
        return ranges
    if not all(isinstance(name, str) for name in names):
        raise ValueError("should be a list of names, or a block with a range for each name")
    return dict.fromkeys(names, "default")


def _wrap_single_item(names: Any) -> Any:
    return [names] if isinstance(names, str | dict) else names


NameList = Annotated[list[str], BeforeValidator(_wrap_single_item)]
RangesByName = Annotated[dict[str, Any], BeforeValidator(_expand_range_names)]


def matches_method(key: str, reference: str) -> bool:
    """Return whether a key of `search.method_spaces` names the method `reference`.

    The key of a custom method is `file.py:Class`, with or without its directory, or only `Class`.
    """
    return PurePath(key).name == PurePath(reference).name or key == reference.rpartition(":")[2]


class SearchConfig(BaseConfig):
    """The `search` block: the budget, the search space and the selection rule."""

    trials: int | None = Field(None, ge=1, le=100_000)
    hours: float | None = Field(None, gt=0)
    space: RangesByName | None = None
    method_spaces: dict[str, RangesByName] = Field({})
    initial_trials: list[dict[str, Any]] = Field([])
    seeds: int = Field(3, ge=1, le=MAX_SEEDS)
    sampler_seed: int = Field(0, ge=0)
    across: NameList = Field([])
    selection: Literal["labels", "label_free"] | None = None
    early_stopping: bool = True

    @field_validator("initial_trials", mode="before")
    @classmethod
    def _check_entries_are_blocks(cls, entries: Any) -> Any:
        entry_list = [entries] if isinstance(entries, dict) else entries
        if not isinstance(entry_list, list) or not all(isinstance(entry, dict) for entry in entry_list):
            raise ValueError(
                f"is {format_inline_yaml(entries)}, but it should be a list of blocks, such as [{{tau: 0.1}}]"
            )
        return entry_list

    def get_search_labels(self, labels: Mapping[str, Any]) -> tuple[Any, ...]:
        """Return the part of a cell's axis `labels` that is equal for the cells of one search."""
        return tuple(label for axis, label in labels.items() if axis not in self.across)

    @property
    def trial_limit(self) -> int | None:
        """The maximum number of trials, or None if only `hours` limits the search."""
        return self.trials or (None if self.hours else DEFAULT_TRIAL_COUNT)

    @property
    def seed_list(self) -> list[int]:
        return list(range(FIRST_SEARCH_SEED, FIRST_SEARCH_SEED + self.seeds))


class ReportConfig(BaseConfig):
    """The `report` block: the layout and content of the tables and figures."""

    part: Literal["all", "test"] | None = None
    reject_threshold: Literal["method"] | None = None  # displays the stored runs at their methods' thresholds
    rows: NameList | None = None
    columns: NameList | None = None
    metrics: NameList | None = None
    baseline: str | dict[str, str] | None = None
    published: str | None = None
    width: Annotated[float, BeforeValidator(parse_width)] = NAMED_WIDTHS["page"]  # in inches
    labels: dict[str, str] = Field(default={})
    style: str | None = None

    @field_validator("labels")
    @classmethod
    def _check_labels_are_printable(cls, labels: dict[str, str]) -> dict[str, str]:
        for key, label in labels.items():
            if not label.strip() or len(label) > MAX_LABEL_LENGTH or any(category(letter) == "Cc" for letter in label):
                raise ValueError(
                    f"has the label {label!r} for {key}, but a label should be one line of 1 to {MAX_LABEL_LENGTH} "
                    "characters"
                )
        return labels


class StudyConfig(BaseConfig):
    """The top-level keys of a study file that apply to the entire study."""

    name: str
    seeds: list[Annotated[int, Field(ge=0, lt=2**32)]] = Field([0, 1, 2], min_length=1, max_length=MAX_SEEDS)
    metric: Any = None  # a metric name, or a mapping from class setting to metric name
    select_fraction: float = Field(DEFAULT_SELECT_FRACTION, gt=0, le=1)
    selected_on: list[SelectionRecord] = Field([])
    grid: dict[str, Any] = Field({})
    exclude: Annotated[list[Annotated[dict[str, Any], Field(min_length=1)]], BeforeValidator(_wrap_single_item)] = (
        Field([])
    )
    search: SearchConfig | None = None
    sensitivity: RangesByName = Field({})
    report: ReportConfig = ReportConfig()
    learning_curves: bool = True  # whether runs predict the target before their last step
    tensorboard: bool = True

    @field_validator("seeds", mode="before")
    @classmethod
    def _expand_seed_count(cls, seeds: Any) -> Any:
        if isinstance(seeds, list):
            return seeds
        if str(seeds).removesuffix(".0").isdecimal() and 1 <= float(seeds) <= MAX_SEEDS:
            return list(range(int(float(seeds))))
        raise ValueError(f"is {format_inline_yaml(seeds)}, but it should be a list, or a count from 1 to {MAX_SEEDS}")

    @field_validator("metric")
    @classmethod
    def _check_metric_names(cls, metric: Any) -> Any:
        names = metric.values() if isinstance(metric, dict) else [metric]
        for name in names:
            if not isinstance(name, str) or name not in METRICS:
                raise ValueError(
                    f"is {format_inline_yaml(name)}, which is not a metric{format_suggestion(str(name), METRICS)}"
                )
        split_types = get_args(SplitType)
        if isinstance(metric, dict):
            for key in metric:
                if key not in split_types:
                    suggestion = format_suggestion(key, split_types)
                    raise ValueError(f"has the key {key}, which is not a class setting{suggestion}")
        return metric

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError(f"seeds is {self.seeds}, but no seed may be repeated")
        if self.search and (shared_seeds := sorted(set(self.seeds) & set(self.search.seed_list))):
            raise ValueError(
                f"seeds contains {shared_seeds[0]}, which is a search seed and cannot also be reported; "
                f"use seeds below {FIRST_SEARCH_SEED}"
            )
        if self.report.part == "test" and self.select_fraction == 1:
            raise ValueError("report.part is test, but select_fraction is 1, which leaves no test part")
        return self

    @property
    def searched_names(self) -> list[str]:
        """The settings that `search.space` names."""
        return list(self.search.space or []) if self.search else []

    def get_metric(self, split_type: str | None) -> str | None:
        """Return the metric that the study file specifies for the class setting `split_type`, if any."""
        metric: str | None = self.metric.get(split_type) if isinstance(self.metric, dict) else self.metric
        return metric


def parse_study(content: Mapping[str, Any]) -> tuple[StudyConfig, dict[str, Any]]:
    """Split `content` into the validated `StudyConfig` and the top-level run settings."""
    blocks = {key: value for key, value in content.items() if key in StudyConfig.model_fields}
    return StudyConfig.from_mapping(blocks), {key: value for key, value in content.items() if key not in blocks}
