"""Resolves raw settings into a `Configuration`, from which each seed's `RunSpec` is built."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path

from study.config.merge import TASK_SETTINGS, RawSettings
from study.config.schema import StudyConfig, StudySettings
from study.config.validation import get_field_names, validate_settings
from study.config.yaml_io import format_inline_yaml
from study.planning.method_loader import LoadedMethod, MethodLoader
from study.planning.tasks import StudyTask, TaskKey, TaskLoader
from study.planning.threshold_policy import ThresholdPolicy
from study.storage.manifest import ScoringConfig
from study.storage.path_settings import DOMAIN_SETTINGS, list_paths
from trainables.errors import InputError
from trainables.methods.clip_classifier import ClipClassifier
from trainables.methods.contract import Method
from trainables.methods.inspection import list_threshold_settings
from trainables.models.pretrained import compute_weights_digest, get_weights_path
from trainables.models.timm_names import check_normalization, get_timm_config, resolve_backbone_name
from trainables.preparation.cache_builder import build_run_data
from trainables.preparation.class_prompts import build_class_prompts, check_clip_backbone
from trainables.run_spec import RunSpec
from trainables.settings import MAX_STEPS, TrainingSettings
from trainables.storage.digests import compute_file_digest

BASE_BATCH_SIZE = 36  # the batch size at which `lr_scaling` does not change the learning rate


@dataclass(frozen=True, eq=False)
class Configuration:
    """A validated set of settings with its method and task. A configuration and a seed make a run.

    `raw_settings` is the input, and `_spec` is the result of resolving it. `values` and `input_values` are derived.
    """

    raw_settings: RawSettings  # from the study file or a trial, without the settings that the method does not use
    method: type[Method]
    method_label: str  # the method's name in tables
    task: StudyTask
    metric: str | None  # None if the target has no labels and the class setting is not specified
    scoring: ScoringConfig
    unscaled_lr: float  # the learning rate before `lr_scaling`
    reject_threshold: float | str | None  # the rule that applies, after the study's default
    _spec: RunSpec = field(repr=False)

    @cached_property
    def values(self) -> RawSettings:
        """The resolved value of every used setting, as in runs.csv. `lr` is already scaled by `lr_scaling`."""
        values = {item.name: self.raw_settings.get(item.name, item.default) for item in fields(StudySettings)}
        if values["classes"]:
            values["classes"] = format_inline_yaml(values["classes"])
        used_settings = self._spec.get_used_settings()
        unscaled_lr = self.unscaled_lr if "lr" in used_settings else None
        derived_values = {"method": self.method_label, "setting": self.task.setting, "unscaled_lr": unscaled_lr}
        return values | used_settings | derived_values | {"reject_threshold": self.reject_threshold}

    @property
    def ineffective_settings(self) -> set[str]:
        """The settings that are in the run hash, but only give a threshold that the fitted one replaces."""
        return list_threshold_settings(self.method, self._spec.code) if self.scoring.threshold == "fitted" else set()

    @property
    def input_values(self) -> RawSettings:
        """The value of every used setting as a study file would specify it, with `lr` before `lr_scaling`.

        Use these, not `values`, for a value that is resolved again. Otherwise `lr` is scaled twice.
        """
        return self.values | {"lr": self.unscaled_lr, "reject_threshold": None} | self.raw_settings

    @property
    def identity(self) -> tuple[str, ScoringConfig]:
        """A key that is equal for configurations that give the same scores."""
        return self._spec.hash, self.scoring

    @property
    def cache_key(self) -> object:
        """A key that is equal for configurations that read the same cache entries."""
        spec = self._spec
        return (
            spec.data,
            spec.initial_weights,
            spec.prompts,
            spec.method,
            spec.version,
            spec.settings.backbone,
            spec.settings.image_size,
        )

    def build_run_spec(self, seed: int) -> RunSpec:
        return replace(self._spec, seed=seed)

    def find_settings_class(self, name: str) -> type | None:
        """Return the dataclass that declares the setting `name`, or None if this method has no such setting."""
        for settings_class in (StudySettings, self.method.Settings):
            if name in get_field_names(settings_class):
                return settings_class
        return None


class ConfigurationResolver:
    """Turns raw settings into configurations, and caches the tasks, methods and weight digests of one study."""

    def __init__(self, config: StudyConfig, data_directory: Path, method_loader: MethodLoader) -> None:
        self._config = config
        grid_paths = [str(path) for path, name in list_paths(config.grid).items() if name in DOMAIN_SETTINGS]
        self.task_loader = TaskLoader(data_directory, config.select_fraction, grid_paths)
        self.method_loader = method_loader
        self._file_digests: dict[str, str] = {}
        self._weights_digests: dict[tuple[object, ...], str] = {}
        self._threshold_policy = ThresholdPolicy()

    def configure_thresholds(self, cell_settings: Iterable[RawSettings], *, has_released_search: bool) -> None:
        """Select the default of `reject_threshold`. It is the same in all cells, so that their scores are comparable.

        Args:
            cell_settings: The raw settings of every cell.
            has_released_search: Whether the study continues a search of release 0.1.0, whose default it retains.
        """
        if (search := self._config.search) is None:
            return
        tasks = [self._load_task(_validate_study_settings(raw_settings)) for raw_settings in cell_settings]
        is_label_free = search.selection == "label_free" or any(task.ground_truth is None for task in tasks)
        if has_released_search:
            self._threshold_policy = ThresholdPolicy(None, is_label_free)
        elif is_label_free or all(task.has_test_part for task in tasks):
            self._threshold_policy = ThresholdPolicy("fitted", is_label_free)

    def resolve_settings(self, raw_settings: RawSettings) -> Configuration:
        """Validate `raw_settings`, load their method and task, and apply the defaults."""
        study_settings = _validate_study_settings(raw_settings)
        loaded_method = self.method_loader.load_method(study_settings.method)
        method = loaded_method.method_class
        method_values = validate_settings(method.Settings, raw_settings)
        task = self._load_task(study_settings)
        defaults = task.defaults | method.data_set_defaults.get(task.dataset_name or "", {})
        if issubclass(method, ClipClassifier):
            defaults |= _get_clip_defaults(loaded_method.label, method.Settings(**method_values))
        unscaled_settings = method.Settings.from_values(method_values, defaults, len(task.task.split.known))
        _check_batch_size(unscaled_settings.batch_size, task, is_specified="batch_size" in raw_settings)
        spec = self._build_spec(loaded_method, task, _resolve_training_settings(unscaled_settings, study_settings))

        used_names = get_field_names(StudySettings) | spec.get_used_settings().keys()
        classes = study_settings.classes and study_settings.classes.dump_specified_roles()
        validated_values = vars(study_settings) | method_values | {"classes": classes}
        metric, rule = self._resolve_metric(task), self._threshold_policy.resolve_rule(study_settings, task)
        return Configuration(
            raw_settings={name: validated_values[name] for name in raw_settings if name in used_names},
            method=method,
            method_label=loaded_method.label,
            task=task,
            metric=metric,
            scoring=ScoringConfig(
                task.ground_truth_digest, None if rule == "method" else rule, metric if rule == "fitted" else None
            ),
            unscaled_lr=unscaled_settings.lr,
            reject_threshold="fitted" if rule == "consensus" else rule,
            _spec=spec,
        )

    def _load_task(self, study_settings: StudySettings) -> StudyTask:
        return self.task_loader.load_task(TaskKey(**{name: getattr(study_settings, name) for name in TASK_SETTINGS}))

    def _build_spec(self, loaded_method: LoadedMethod, task: StudyTask, settings: TrainingSettings) -> RunSpec:
        weights_digest = self._get_weights_digest(settings, settings.weights) if settings.weights else None
        weights_path = get_weights_path(settings, weights_digest)
        prompts = None
        if isinstance(settings, ClipClassifier.Settings) and weights_path:
            prompts = build_class_prompts(task.task, settings, weights_path)
        spec = RunSpec(
            method=loaded_method.name,
            version=loaded_method.version,
            settings=settings,
            seed=0,
            data=build_run_data(task.task, settings, weights_path),
            initial_weights=weights_path,
            weights_digest=weights_digest,
            code=loaded_method.code,
            prompts=prompts,
        )
        return loaded_method.complete_spec(spec)

    def _resolve_metric(self, task: StudyTask) -> str | None:
        if task.ground_truth is None:
            return task.label_free_metric
        metric = self._config.get_metric(task.setting) or ("h_score" if task.has_unknown_labels else "accuracy")
        if metric not in task.metrics:
            raise InputError(f"metric is {metric}, which needs unknown classes, but {task.name} has none")
        return metric

    def _get_weights_digest(self, settings: TrainingSettings, path: str) -> str:
        key = path, settings.backbone, settings.image_size, repr(settings.get_normalization())
        if key not in self._weights_digests:
            self._weights_digests[key] = compute_weights_digest(settings, self._get_file_digest(path))
        return self._weights_digests[key]

    def _get_file_digest(self, path: str) -> str:
        if path not in self._file_digests:
            if not Path(path).is_file():
                raise InputError(f"weights is {path}, but there is no such file")
            self._file_digests[path] = compute_file_digest(Path(path))
        return self._file_digests[path]


def _validate_study_settings(raw_settings: RawSettings) -> StudySettings:
    for name in ("source", "target"):
        if name not in raw_settings:
            raise InputError(f"{name} is missing; set it to a directory, a list file or a built-in domain")
    return StudySettings(**validate_settings(StudySettings, raw_settings))


def _get_clip_defaults(method_label: str, settings: ClipClassifier.Settings) -> RawSettings:
    """The backbone's image size replaces a data set's default: CLIP is not trained, so it cannot adapt to another."""
    check_clip_backbone(method_label, settings)
    return {"image_size": get_timm_config(settings.backbone)["input_size"][-1]}


def _check_batch_size(batch_size: int, task: StudyTask, *, is_specified: bool) -> None:
    for role, subset in (("target", task.task.target), ("source", task.task.source)):
        if batch_size > len(subset):
            message = f"batch_size is {batch_size}, but the {role} has {len(subset):,} images"
            if not is_specified:
                message += "; set a smaller batch_size at the top level, because the default settings are also trained"
            raise InputError(message)


def _resolve_training_settings(settings: TrainingSettings, study_settings: StudySettings) -> TrainingSettings:
    """Apply `images_seen` and `lr_scaling`, and expand the backbone's name."""
    if settings.weights and not settings.pretrained:
        raise InputError(f"weights is {settings.weights}, but pretrained is false; remove one of them")
    check_normalization(settings)
    image_count = None if "batch_size" in settings.get_unused_names() else study_settings.images_seen
    steps = -(-image_count // settings.batch_size) if image_count else settings.steps  # rounded up
    if steps > MAX_STEPS:
        raise InputError(f"images_seen is {image_count:,}, which takes {steps:,} steps; the limit is {MAX_STEPS:,}")
    batch_ratio = settings.batch_size / BASE_BATCH_SIZE
    lr_factor = {"none": 1, "linear": batch_ratio, "sqrt": math.sqrt(batch_ratio)}[study_settings.lr_scaling]
    return replace(settings, backbone=resolve_backbone_name(settings.backbone), steps=steps, lr=settings.lr * lr_factor)
