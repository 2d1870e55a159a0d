"""Validates a study document and expands it into a `Plan`: its cells, and the ranges that each cell varies."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from search_spaces.built_in import SEARCH_SUBSTITUTES, restore_released_ranges
from study.config.exclusions import find_unmatched_key
from study.config.extends import remove_settings
from study.config.grid import GridAxis, GridCell, build_grid_cells, parse_axes
from study.config.loader import StudyDocument
from study.config.merge import RawSettings, get_base_name, get_equivalent_names, merge_settings
from study.config.overrides import list_method_references
from study.config.schema import SearchConfig, StudyConfig, StudySettings, parse_study
from study.config.validation import validate_settings
from study.config.yaml_io import format_inline_yaml
from study.planning.configuration import Configuration, ConfigurationResolver
from study.planning.initial_trials import check_entry_is_used, format_entry_key, parse_initial_trials
from study.planning.method_loader import MethodLoader
from study.planning.method_spaces import check_method_space_names, check_method_spaces_are_used, merge_ranges
from study.planning.search_space import (
    SearchSpace,
    build_cell_space,
    iter_range_bounds,
    iter_size_corners,
)
from study.planning.tasks import StudyTask
from trainables.data.images.disk_space import check_image_cache_space
from trainables.data.task import Task
from trainables.errors import InputError, format_suggestion, prefix_errors
from trainables.methods.contract import Method
from trainables.methods.registry import METHODS
from trainables.models.timm_names import resolve_backbone_name
from trainables.preparation.cache_builder import populate_cache, validate_runs
from trainables.preparation.feature_cache import load_untrained_features
from trainables.preparation.resource_estimates import PeakMemory, estimate_peak_memory
from trainables.run_spec import RunSpec
from trainables.settings import TrainingSettings


@dataclass(frozen=True, eq=False)
class Cell:
    """One combination of the grid's axis values, with its base configuration and the ranges to vary around it."""

    index: int
    labels: dict[str, Any]  # by axis name
    raw_settings: RawSettings  # the top-level settings, merged with those of the axis values
    base: Configuration
    space: SearchSpace  # empty if the cell is not searched
    sensitivity: SearchSpace
    range_blocks: dict[str, str]  # by searched setting: the key of the study file's block that changes its range
    initial_trials: list[RawSettings]  # for each entry of `search.initial_trials`, its values of searched settings


@dataclass(frozen=True, eq=False)
class Plan:
    """A validated study: all that the scheduler needs to create its runs."""

    document: StudyDocument
    config: StudyConfig
    axes: list[GridAxis]
    cells: list[Cell]
    resolver: ConfigurationResolver
    is_label_free: bool  # whether the best configurations are selected without target labels

    @cached_property
    def peak_memory(self) -> PeakMemory:
        """The estimated CPU memory of the largest run."""
        return estimate_peak_memory(self.list_boundary_runs(per_batch_size=True))

    def resolve_configuration(self, cell: Cell, *changes: RawSettings) -> Configuration:
        """Return the configuration of `cell` with `changes` applied in order."""
        if not any(changes):
            return cell.base
        return self.resolver.resolve_settings(merge_settings(cell.raw_settings, *changes))

    def get_default_value(self, cell: Cell, name: str) -> Any:
        """Return the value of the setting `name` if the study file omitted it, or None if it cannot be omitted."""
        omitted_names = get_equivalent_names(name)
        other_settings = {key: value for key, value in cell.raw_settings.items() if key not in omitted_names}
        try:
            return self.resolver.resolve_settings(other_settings).input_values.get(name)
        except InputError:  # for example, the default batch size exceeds the number of target images
            return None

    def needs_label_free_scores(self, task: StudyTask) -> bool:
        """Return whether the configurations of `task` are compared without target labels."""
        return task.label_free_metric is not None and (self.is_label_free or task.ground_truth is None)

    def prepare_cache(self) -> None:
        """Cache the images, features and weights of every cell, and of every bound and choice of its ranges."""
        with prefix_errors(self.document.origin):
            runs = self.list_boundary_runs(per_batch_size=True)
            self.peak_memory.check_limit()
            images = [(subset.domain, spec.settings.stored_size) for task, spec in runs for subset in task.subsets]
            if warning := check_image_cache_space(images):
                print(warning, flush=True)
            populate_cache(runs)
            for cell in self.cells:
                if self.needs_label_free_scores(cell.base.task):
                    spec = cell.base.build_run_spec(0)
                    load_untrained_features(cell.base.task.task.target, spec.settings, spec.initial_weights, 1)

    def check_inputs(self) -> None:
        """Validate the inputs that `prepare_cache` would read, and the memory that the runs need."""
        with prefix_errors(self.document.origin):
            runs = self.list_boundary_runs(per_batch_size=True)
            self.peak_memory.check_limit()
            validate_runs(runs)

    def list_boundary_runs(self, *, per_batch_size: bool = False) -> list[tuple[Task, RunSpec]]:
        """Return one run per distinct `cache_key`, from the cells' base configurations and their range bounds.

        Args:
            per_batch_size: Also return one run per batch size and optimizer, for memory estimates.
        """
        configurations = [cell.base for cell in self.cells] + [
            self.resolve_configuration(cell, bound)
            for cell in self.cells
            for bound in (*iter_range_bounds(cell.space, cell.sensitivity), *iter_size_corners(cell.space))
        ]
        by_key = {}
        for configuration in configurations:
            shape_key = configuration.build_run_spec(0).settings.shape_key if per_batch_size else None
            by_key[configuration.cache_key, shape_key] = configuration
        return [(configuration.task.task, configuration.build_run_spec(0)) for configuration in by_key.values()]


def build_plan(document: StudyDocument, data_directory: Path, *, has_released_search: bool = False) -> Plan:
    """Validate `document` against the data and expand it. Raise `InputError` if it is invalid."""
    method_loader = MethodLoader()
    with prefix_errors(document.origin):
        config, top_level_settings, axes, setting_names = _parse_document(document, method_loader)
        resolver = ConfigurationResolver(config, data_directory, method_loader)
        grid_cells = build_grid_cells(top_level_settings, axes, config.exclude, resolver.task_loader.add_warning)
        resolver.configure_thresholds(
            (cell.raw_settings for cell in grid_cells), has_released_search=has_released_search
        )
        cells = [_build_cell(index, grid_cell, config, resolver) for index, grid_cell in enumerate(grid_cells)]
        unused_names = _find_unused_settings(setting_names, cells, resolver)
        for name in unused_names:
            if name not in document.inherited_names or name in (*config.searched_names, *config.sensitivity):
                raise InputError(_explain_unused_setting(name, cells))
        if config.search:
            check_method_spaces_are_used(config.search, cells)
            for index, entry in enumerate(config.search.initial_trials):
                cell_values = [(cell.base.method_label, cell.space, cell.initial_trials[index]) for cell in cells]
                check_entry_is_used(index, entry, cell_values, resolver.task_loader.add_warning)
        document = replace(document, content=remove_settings(document.content, unused_names))
        return Plan(document, config, axes, cells, resolver, _is_label_free(config, cells))


def check_without_data(document: StudyDocument) -> None:
    """Reject misspelled names and invalid values, on a machine that may not have the images."""
    method_loader = MethodLoader()
    with prefix_errors(document.origin):
        config, top_level_settings, axes, _ = _parse_document(document, method_loader)
        for cell in build_grid_cells(top_level_settings, axes, config.exclude):
            study_values = validate_settings(StudySettings, cell.raw_settings)
            method = method_loader.load_method(study_values.get("method", StudySettings.method)).method_class
            method_values = validate_settings(method.Settings, cell.raw_settings)
            resolve_backbone_name(method_values.get("backbone", TrainingSettings.backbone))
            for index, entry in enumerate(config.search.initial_trials if config.search else []):
                with prefix_errors(format_entry_key(index)):
                    validate_settings(method.Settings, entry)


def _parse_document(
    document: StudyDocument, method_loader: MethodLoader
) -> tuple[StudyConfig, RawSettings, list[GridAxis], list[str]]:
    """Return the config, the top-level settings, the axes and all setting names, after checking every name."""
    config, top_level_settings = parse_study(document.content)
    axes = parse_axes(config.grid)
    grid_names = [get_base_name(name) for axis in axes for name in axis.setting_names]
    setting_names = [*map(get_base_name, top_level_settings), *grid_names, *config.searched_names, *config.sensitivity]
    for settings in (top_level_settings, *(settings for axis in axes for _, settings in axis.points)):
        if isinstance(reference := settings.get("method"), str):
            method_loader.load_method(reference)
    loaded_classes = [method.method_class for method in method_loader.loaded_methods.values()]
    _check_setting_names(setting_names, [*METHODS.values(), *loaded_classes])
    for name in config.searched_names:
        if get_equivalent_names(name) & set(grid_names):
            raise InputError(f"{name} is in both the grid and search.space; remove it from one of them")
    if config.search:
        references = list_method_references(document.content)
        check_method_space_names(config.search, references, method_loader, set(grid_names))
        for name in config.search.across:
            if name not in config.grid:
                suggestion = format_suggestion(name, config.grid)
                raise InputError(f"search.across names {name}, which is not an axis of the grid{suggestion}")
        for axis in axes:
            limits = {str(settings.get("max_images_per_class")) for _, settings in axis.points}
            if axis.name in config.search.across and len(limits) > 1:
                raise InputError(
                    f"search.across names {axis.name}, which varies max_images_per_class, so one cell would select on "
                    f"the test images of another; remove {axis.name} from search.across"
                )
    for rule in config.exclude:
        if key := find_unmatched_key(rule, document.content):
            raise InputError(f"exclude names {key}: {format_inline_yaml(rule[key])}, but no cell has that value")
    return config, top_level_settings, axes, setting_names


def _check_setting_names(names: Iterable[str], methods: list[type[Method]]) -> None:
    settings_classes = (StudySettings, *(method.Settings for method in methods))
    declared_fields = [field for settings_class in settings_classes for field in fields(settings_class)]
    valid_names = {field.name for field in declared_fields}
    label_to_name = {field.metadata.get("label"): field.name for field in declared_fields}
    for name in names:
        if name in StudyConfig.model_fields:
            raise InputError(f"{name} applies to the entire study; move it to the top level")
        if name == "extends":
            raise InputError(
                "extends is valid only at the top level or in a preset, as in `variant: {A: {extends: a.yaml}}`"
            )
        if name not in valid_names:
            valid_keys = {*valid_names, *StudyConfig.model_fields, "extends", "pair"}
            raise InputError(f"there is no key {name}{format_suggestion(label_to_name.get(name, name), valid_keys)}")


def _build_cell(index: int, cell: GridCell, config: StudyConfig, resolver: ConfigurationResolver) -> Cell:
    base = resolver.resolve_settings(cell.raw_settings)
    raw_settings, search = cell.raw_settings, config.search or SearchConfig.from_mapping({"space": {}})
    ranges, range_blocks = merge_ranges(search, base, raw_settings)
    space = build_cell_space(ranges, range_blocks, base, raw_settings, resolver)
    for name, substitute in SEARCH_SUBSTITUTES.items():
        if name in ranges:
            range_blocks[substitute] = range_blocks[name]
    initial_trials = parse_initial_trials(search.initial_trials, space, base, raw_settings, resolver)
    sensitivity_blocks = dict.fromkeys(config.sensitivity, "sensitivity")
    sensitivity = restore_released_ranges(
        build_cell_space(config.sensitivity, sensitivity_blocks, base, raw_settings, resolver)
    )
    return Cell(index, cell.labels, raw_settings, base, space, sensitivity, range_blocks, initial_trials)


def _is_label_free(config: StudyConfig, cells: list[Cell]) -> bool:
    """Return whether selection uses no target labels. Raise `InputError` if a task does not support that mode."""
    unlabeled_tasks = [cell.base.task for cell in cells if cell.base.task.ground_truth is None]
    if config.search is None:
        return len(unlabeled_tasks) == len(cells)
    if config.search.selection == "labels" and unlabeled_tasks:
        raise InputError(
            f"search.selection is labels, but {unlabeled_tasks[0].name} has no target labels; set `target_labels`"
        )
    if config.search.selection != "label_free" and not unlabeled_tasks:
        return False
    for cell in cells:
        if cell.base.task.label_free_metric is None:
            raise InputError(
                f"label-free selection requires the class setting of {cell.base.task.name}: specify `setting: open` "
                "if the target may contain unknown classes, or `setting: closed` if not"
            )
    return True


def _find_unused_settings(names: list[str], cells: list[Cell], resolver: ConfigurationResolver) -> list[str]:
    used_names = {name for cell in cells for name in (*cell.base.values, *cell.space, *cell.sensitivity)}
    if not used_names.issuperset(names):
        # A value in a range can activate another setting, as `negatives: generation` does `gan_steps`.
        for cell in cells:
            for bound in iter_range_bounds(cell.space, cell.sensitivity):
                used_names |= resolver.resolve_settings(merge_settings(cell.raw_settings, bound)).values.keys()
    return [name for name in names if name not in used_names and SEARCH_SUBSTITUTES.get(name) not in used_names]


def _explain_unused_setting(name: str, cells: list[Cell]) -> str:
    declaring_configurations = [cell.base for cell in cells if cell.base.find_settings_class(name)]
    methods = ", ".join(dict.fromkeys(cell.base.method_label for cell in cells))
    message = f"{name} is specified, but no method of this study ({methods}) uses it"
    if not declaring_configurations:
        return message
    is_frozen = all(configuration.values["freeze"] for configuration in declaring_configurations)
    if is_frozen and name in TrainingSettings(freeze=True).get_unused_names():
        return f"{name} is specified, but with freeze: true features are computed once, and nothing is augmented"
    return f"{message} with these settings"
