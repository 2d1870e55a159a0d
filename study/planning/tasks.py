"""Building the tasks of a study from its data settings: domains, class split and ground truth."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analysis.metrics import METRICS, OPEN_SET_METRICS, UNKNOWN, GroundTruth, build_ground_truth
from study.config.class_split import ClassesConfig, resolve_split
from study.config.domains.names import assign_domain_names
from study.config.merge import wrap_in_list
from study.planning.domain_loader import DomainLoader, ReadOptions
from trainables.data.catalog import KNOWN_DOMAINS
from trainables.data.class_matching import MatchClasses, align_domains, build_source_domain
from trainables.data.class_names import escape_undecodable, format_truncated_list
from trainables.data.domain import Domain, LabelError
from trainables.data.duplicates import LabelConflicts, find_overlap
from trainables.data.image_directory import ClassLevel
from trainables.data.published_splits import DatasetInfo
from trainables.data.splits import Split
from trainables.data.subsample import subsample_domain
from trainables.data.task import Task, build_task
from trainables.errors import InputError
from trainables.storage.digests import compute_bytes_digest


@dataclass(frozen=True)
class TaskKey:
    """The settings that identify a task. The field names are those in `study.config.merge.TASK_SETTINGS`."""

    source: str | tuple[str, ...]
    target: str
    target_labels: str | None
    setting: str | None
    classes: ClassesConfig | None
    match_classes: MatchClasses | None = None
    unlabeled_target: bool | None = None
    class_level: ClassLevel | None = None
    label_conflicts: LabelConflicts | None = None
    max_images_per_class: int | None = None


@dataclass(frozen=True, eq=False)
class StudyTask:
    """A `Task`, with the information that planning, scoring and reporting need, such as its ground truth."""

    name: str
    task: Task
    setting: str | None  # None if the target is unlabeled and the study file specifies no split
    ground_truth: GroundTruth | None  # None if the target is unlabeled
    defaults: dict[str, Any]  # the default settings of its built-in domains
    dataset_name: str | None  # the built-in data set that its domains belong to
    is_split_declared: bool  # True if the study file has `setting` or `classes`
    matching_rule: str | None  # how the domains' classes were matched; None if the target is unlabeled
    max_images_per_class: int | None  # None unless that setting excludes some images
    max_class_size: int  # of the scored images, before `max_images_per_class` applies

    @cached_property
    def ground_truth_digest(self) -> str | None:
        if self.ground_truth is None:
            return None
        return compute_bytes_digest(
            self.ground_truth.labels.astype("<i8").tobytes() + self.ground_truth.select.tobytes()
        )

    @property
    def label_free_metric(self) -> str | None:
        """The default label-free metric. It depends only on a declared split, so deleting the labels has no effect."""
        if not self.is_split_declared:
            return None
        return "consensus" if self.setting in ("open", "open_partial") else "cluster_agreement"

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics that are defined for its labels."""
        return [
            name for name in METRICS if self.ground_truth and (self.has_unknown_labels or name not in OPEN_SET_METRICS)
        ]

    @cached_property
    def paths(self) -> NDArray[np.bytes_]:
        """The paths of the images that a run predicts, in the order of its outputs."""
        subsets = self.task.predicted_subsets
        return np.array(
            [os.fsencode(subset.domain.get_image_path(row)) for subset in subsets for row in subset.rows.tolist()]
        )

    @property
    def has_test_part(self) -> bool:
        return self.ground_truth is not None and bool(self.ground_truth.get_mask("test").any())

    @property
    def min_domain_size(self) -> int:
        return min(len(self.task.source), len(self.task.target))

    @property
    def has_unknown_labels(self) -> bool:
        return self.ground_truth is not None and bool((self.ground_truth.labels == UNKNOWN).any())

    def format_summary(self) -> str:
        task, split = self.task, self.task.split
        text = f"{self.name}: {len(task.source):,} source and {len(task.target):,} target images"
        if self.ground_truth is None:
            return f"{text}; {len(split.known)} source classes. The target has no labels, so no accuracy is reported."
        if task.held_out:
            text += f", and {len(task.held_out):,} labeled images for scoring"
        return "{}; {} shared, {} source-private and {} unknown classes.".format(text, *split.counts)

    def format_class_details(self) -> list[str]:
        """Return lines with the classes of each role, the rule that matched them, and the root of each list."""
        split = self.task.split
        if self.ground_truth is None:
            roles = {"source": split.known}
        else:
            roles = {"shared": split.shared, "source-private": split.source_private, "unknown": split.unknown}
        lines = [f"{role}: {format_truncated_list(names, 100) or 'none'}" for role, names in roles.items()]
        if self.matching_rule:
            lines.append(f"Classes are matched {self.matching_rule}.")
        for domain in (part for subset in self.task.subsets for part in subset.domain.parts or [subset.domain]):
            if domain.list_root:
                lines.append(f"The images of {domain.origin} are read from {domain.list_root}")
        return list(map(escape_undecodable, lines))


class TaskLoader:
    """Builds each task of a study once, and collects the warnings about its data."""

    def __init__(self, data_directory: Path, select_fraction: float, grid_paths: Iterable[str] = ()) -> None:
        """`grid_paths` are the paths of the grid's domains, which must all get distinct names."""
        self._select_fraction, self._grid_paths = select_fraction, set(grid_paths)
        self._loader = DomainLoader(data_directory, self.add_warning)
        self._tasks: dict[TaskKey, StudyTask] = {}
        self.warnings: dict[str, None] = {}  # an ordered set

    def load_task(self, key: TaskKey) -> StudyTask:
        if key not in self._tasks:
            self._tasks[key] = self._build_task(key)
        return self._tasks[key]

    def list_tasks(self) -> list[StudyTask]:
        return list(self._tasks.values())

    def add_warning(self, warning: str | None) -> None:
        if warning:
            self.warnings[escape_undecodable(warning)] = None

    def _build_task(self, key: TaskKey) -> StudyTask:
        source, target, scored = self._load_domains(key)
        with _suggest_unlabeled_target(key):
            alignment = align_domains(source, scored, key.match_classes or "auto")
        sources = wrap_in_list(key.source)
        datasets = [_find_common_dataset(sources), _find_common_dataset([key.target])]
        split, setting, warning = resolve_split(
            key.setting, key.classes, alignment, datasets, is_full_target=key.target_labels is None
        )
        for text in (warning, *alignment.warnings):
            self.add_warning(text)
        domains = [alignment.source, *([target] if key.target_labels else []), alignment.target]
        task = complete_task = _assemble_task(domains, split)
        if max_count := key.max_images_per_class:
            pilot = _assemble_task([subsample_domain(domain, max_count, len(split.known)) for domain in domains], split)
            # With the same images, the runs have the same hashes, and must read the same cache entries.
            task = pilot if sum(map(len, pilot.subsets)) < sum(map(len, task.subsets)) else task
        scored_classes = complete_task.true_classes
        domain_defaults = [KNOWN_DOMAINS[name].defaults for name in (*sources, key.target) if name in KNOWN_DOMAINS]
        defaults = max(domain_defaults, key=lambda settings: settings.get("image_size", 0), default={})
        name_parts = (
            escape_undecodable(f"{source.name} → {target.name}"),
            "{}/{}/{}".format(*split.counts) if key.classes else setting,
            f"max {max_count} per class" if max_count else None,
        )
        return StudyTask(
            name=self._make_unique_name(", ".join(filter(None, name_parts))),
            task=task,
            setting=setting,
            ground_truth=self._build_ground_truth(task),
            defaults=dict(defaults),
            dataset_name=next((dataset.name for dataset in datasets if dataset), None),
            is_split_declared=bool(key.setting or key.classes),
            matching_rule=alignment.rule,
            max_images_per_class=None if task is complete_task else max_count,
            max_class_size=0 if scored_classes is None else max(Counter(scored_classes.tolist()).values()),
        )

    def _load_domains(self, key: TaskKey) -> tuple[Domain, Domain, Domain]:
        """Return the source, the target, and the domain that is scored: `target_labels`, or else the target."""
        options = ReadOptions(keep_labels=key.match_classes in ("name", "number"), class_level=key.class_level)
        target_options = ReadOptions(labeled=False) if key.target_labels or key.unlabeled_target else options
        sources = {path: self._loader.load_domain("source", path, options) for path in wrap_in_list(key.source)}
        with _suggest_unlabeled_target(key):
            target = scored = self._loader.load_domain("target", key.target, target_options)
        _check_distinct_domains(sources, key.target, target)
        if key.target_labels:
            scored = self._loader.load_domain("target_labels", key.target_labels, options)
            if not scored.classes:
                raise InputError(
                    f"target_labels is {key.target_labels}, which has no labels; "
                    "use class directories, or a list of `path label`"
                )
        scored_path = key.target_labels or key.target
        names = assign_domain_names({*self._grid_paths, *sources, key.target, scored_path} - KNOWN_DOMAINS.keys())

        def rename_domain(domain: Domain, path: str) -> Domain:
            return domain if names.get(path, domain.name) == domain.name else replace(domain, name=names[path])

        parts = [
            rename_domain(build_source_domain(self._loader.validate_labels(part, scored, key.label_conflicts)), path)
            for path, part in sources.items()
        ]
        source = parts[0]
        if len(parts) > 1:
            source = self._loader.pool_sources(parts, key.match_classes or "auto", key.label_conflicts)
        with _suggest_unlabeled_target(key):
            scored = self._loader.validate_labels(scored, source, key.label_conflicts)
        if target.bit_depth and scored.bit_depth:  # `target_labels` are images of the same domain
            scored = replace(scored, bit_depth=max(target.bit_depth, scored.bit_depth))
        return source, rename_domain(target, key.target), rename_domain(scored, scored_path)

    def _build_ground_truth(self, task: Task) -> GroundTruth | None:
        """Return None for an unlabeled target. Images that are also in the source are excluded from scoring."""
        scored = task.subsets[-1]
        name, source_name = scored.domain.name, task.source.domain.name
        in_source, classes = find_overlap(scored, task.source), task.true_classes
        overlap = f"{in_source.sum():,} of {len(scored):,} images of {name} are identical to images of {source_name}"
        if in_source.any():
            self.add_warning(f"{overlap}." if classes is None else f"{overlap}, and are not scored.")
        if task.held_out and (count := find_overlap(scored, task.target).sum()):
            self.add_warning(
                f"{count:,} of the {len(scored):,} images of {name} (target_labels) are also in "
                f"{task.target.domain.name} (target), so they are trained on without their labels."
            )
        if classes is None:
            return None
        if in_source.any() and not np.isin(classes[~in_source], task.split.known).any():
            raise InputError(
                f"{overlap}, the source, which leaves no image of a shared class to score. "
                "Remove them from the source, or specify another target"
            )
        return build_ground_truth(classes, task.split.known, self._select_fraction, in_source)

    def _make_unique_name(self, base_name: str) -> str:
        """Append ` (2)`, ` (3)` and so on if another task has `base_name`."""
        existing_names = {task.name for task in self._tasks.values()}
        name, number = base_name, 1
        while name in existing_names:
            number += 1
            name = f"{base_name} ({number})"
        return name


def _assemble_task(domains: list[Domain], split: Split) -> Task:
    """`domains` are the source, the target and, optionally, the held-out images."""
    source, target, *held_out = domains
    return build_task(source, target, split, *held_out)


def _find_common_dataset(paths: list[str]) -> DatasetInfo | None:
    """Return the built-in data set to which all these domains belong, or None."""
    datasets = {KNOWN_DOMAINS[path].dataset if path in KNOWN_DOMAINS else None for path in paths}
    return datasets.pop() if len(datasets) == 1 else None


def _check_distinct_domains(sources: dict[str, Domain], target_path: str, target: Domain) -> None:
    """Reject two domains with the same images. `sources` is keyed by path."""
    paths_by_digest: dict[str, str] = {}
    for path, source in sources.items():
        description = f"are the same {len(source.digests):,} images"
        if source.digest == target.digest:
            advice = "Remove it from the list in `source`" if len(sources) > 1 else "Specify another target"
            raise InputError(
                f"source ({path}) and target ({target_path}) {description}, so the target would be trained on with "
                f"its labels. {advice}; in a grid, `exclude` that cell"
            )
        if (other_path := paths_by_digest.setdefault(source.digest, path)) != path:
            raise InputError(f"source lists {other_path} and {path}, which {description}; remove one of them")


@contextmanager
def _suggest_unlabeled_target(key: TaskKey) -> Iterator[None]:
    try:
        yield
    except LabelError as error:
        if key.target_labels:
            raise
        raise InputError(f"{error}. If the target has no labels, set `unlabeled_target: true`") from error
