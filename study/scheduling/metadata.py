"""Builds the description of a study that the manifest stores and `analysis` reads."""

from dataclasses import fields
from typing import Literal

from optuna.distributions import distribution_to_json

from analysis.metadata import Axis, CellInfo, SearchInfo, SettingInfo, StudyMetadata, TaskInfo
from search_spaces.built_in import list_built_in_ranges
from search_spaces.sampling import compute_relative_position, is_logarithmic, list_grid_values
from study.config.merge import RawSettings
from study.config.published_table import read_published_scores
from study.config.report_options import resolve_report_options
from study.config.schema import StudySettings
from study.config.selection_record import get_labeled_target, sample_digests
from study.planning.plan import Cell, Plan
from study.planning.search_space import SearchSpace, get_declared_ranges
from study.scheduling.trial_scheduler import TrialScheduler
from study.search.widening import format_widening_overrides
from study.storage.manifest import Manifest
from trainables.errors import prefix_errors
from trainables.methods.contract import Method
from trainables.methods.registry import METHODS, find_built_in_ancestor
from trainables.runtime.node_check import get_package_version
from trainables.storage.digests import compute_bytes_digest

EDGE_FRACTION = 0.05  # a best value within this fraction of a range's bound is reported
PACKAGES = ("uda-study", "torch", "torchvision", "timm", "ray", "optuna", "numpy", "pillow")


def build_initial_manifest(plan: Plan, metadata: StudyMetadata) -> Manifest:
    """Return the manifest without `entries` and `searches`. Raise InputError if the `report` block is invalid."""
    report_config, resolver = plan.config.report, plan.resolver
    with prefix_errors(plan.document.origin):
        options = resolve_report_options(report_config, metadata, read_published_scores(report_config.published))
    return Manifest(
        metadata=metadata,
        entries=[],
        searches=[],
        versions={method.label: method.version for method in resolver.method_loader.loaded_methods.values()},
        packages={name: get_package_version(name) for name in PACKAGES},
        images={task.name: compute_bytes_digest(task.paths.tobytes()) for task in resolver.task_loader.list_tasks()},
        published=options.published_scores,
        published_from=report_config.published,
        style=options.style,
        style_from=report_config.style,
    )


def build_metadata(plan: Plan) -> StudyMetadata:
    tasks = plan.resolver.task_loader
    return StudyMetadata(
        name=plan.config.name,
        axes=[Axis(axis.name, axis.setting_names, axis.is_task_axis) for axis in plan.axes],
        cells=[_build_cell_info(plan, cell) for cell in plan.cells],
        tasks=_build_task_infos(plan),
        settings=_build_setting_infos(plan),
        seeds=plan.config.seeds,
        select_fraction=plan.config.select_fraction,
        has_search=any(cell.space for cell in plan.cells),
        label_free=plan.is_label_free,
        data_descriptions=[*(task.format_summary() for task in tasks.list_tasks()), *tasks.warnings],
        has_unsearched_cells=not all(cell.space for cell in plan.cells),
        selected_on=[record.model_dump(exclude_defaults=True) for record in plan.config.selected_on],
    )


def build_search_info(search: TrialScheduler) -> SearchInfo:
    group, best = search.group, search.best_trial.proposal if search.best_trial else None
    final_best = best if search.is_finished else None
    settings_at_bounds = _find_range_edges(group.space, final_best.settings) if final_best else {}
    return SearchInfo(
        cells=[cell.index for cell in group.cells],
        ranges={name: distribution_to_json(distribution) for name, distribution in group.space.items()},
        trials=len(search.trials),
        selected_trial=final_best.index if final_best else None,
        settings_at_bounds=settings_at_bounds,
        early_stopping=search.has_early_stopping,
        best_trial=best.index if best else None,
        proposers=[trial.proposal.proposer for trial in search.trials],
        remembered_count=0 if group.is_label_free else len(group.remembered_trials),
        widening_overrides={
            name: format_widening_overrides(group, name, bound) for name, bound in settings_at_bounds.items()
        },
    )


def _find_range_edges(space: SearchSpace, settings: RawSettings) -> dict[str, Literal["low", "high"]]:
    """Return the settings whose value is near a bound of its range, with that bound."""
    edges: dict[str, Literal["low", "high"]] = {}
    for name, value in settings.items():
        if (position := compute_relative_position(space[name], value)) is None:
            continue
        if position >= 1 - EDGE_FRACTION:
            edges[name] = "high"
        elif position <= EDGE_FRACTION and list_grid_values(space[name], 2)[0] != 0:  # a bound of 0 cannot be lowered
            edges[name] = "low"
    return edges


def _build_task_infos(plan: Plan) -> dict[str, TaskInfo]:
    targets = {cell.base.task.name: get_labeled_target(cell.base.raw_settings) for cell in plan.cells}
    infos = {}
    for task in plan.resolver.task_loader.list_tasks():
        scored_subset = task.task.subsets[-1]
        digests = scored_subset.domain.digests
        select_rows = scored_subset.rows[task.ground_truth.select].tolist() if task.ground_truth else []
        fractions = [
            record.compute_overlap_fraction(task.max_images_per_class, task.max_class_size)
            for record in plan.config.selected_on
            if task.ground_truth and record.matches_target(targets.get(task.name, ""), digests)
        ]
        infos[task.name] = TaskInfo(
            classes=list(task.task.split.known),
            metrics=task.metrics,
            has_test_part=task.has_test_part,
            select_digests=sample_digests(digests[row] for row in select_rows),
            preselected_fraction=max(fractions, default=None),
            label_free_metric=task.label_free_metric,
            max_images_per_class=task.max_images_per_class,
        )
    return infos


def _build_cell_info(plan: Plan, cell: Cell) -> CellInfo:
    method = cell.base.values["method"]
    preset_axes = [axis for axis in plan.axes if axis.has_presets and not axis.is_task_axis]
    names = [] if any("method" in axis.setting_names for axis in preset_axes) else [method]
    variant = ", ".join(names + [cell.labels[axis.name] for axis in preset_axes])
    defaults = {name: plan.get_default_value(cell, name) for name in cell.sensitivity}
    return CellInfo(cell.labels, cell.base.task.name, variant, method, _find_baseline(cell.base.method), defaults)


def _find_baseline(method: type[Method]) -> str | None:
    """Return the method's `baseline`. For a custom method without one, it is the built-in method that it extends."""
    if method in METHODS.values() or "baseline" in vars(method):
        return method.baseline
    return find_built_in_ancestor(method)


def _build_setting_infos(plan: Plan) -> dict[str, SettingInfo]:
    ranges = [
        *list_built_in_ranges(),
        *(pair for cell in plan.cells for pair in (cell.space | cell.sensitivity).items()),
    ]
    settings_classes = dict.fromkeys([StudySettings, *(cell.base.method.Settings for cell in plan.cells)])
    declared_logarithmic = {
        name
        for cls in settings_classes
        for name, declared_range in get_declared_ranges(cls).items()
        if isinstance(declared_range, dict) and declared_range["log"]
    }
    logarithmic = {"batch_size", *declared_logarithmic} | {
        name for name, distribution in ranges if is_logarithmic(distribution)
    }
    return {
        item.name: SettingInfo(item.metadata.get("label") or item.name, item.name in logarithmic)
        for cls in settings_classes
        for item in fields(cls)
    }
