"""Validates the `report` block against the study's axes and tasks, and applies its defaults."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from analysis.display.names import DisplayNames, list_label_keys
from analysis.display.width import parse_width
from analysis.metadata import AVERAGE_HEADER, Axis, PublishedScore, ReportOptions, StudyMetadata
from analysis.metrics import METRICS
from study.config.published_table import match_published_scores
from study.config.recipes import list_published_paths
from study.config.schema import ReportConfig
from study.storage.manifest import Manifest
from study.storage.path_settings import expand_home, is_present
from trainables.data.class_names import format_truncated_list
from trainables.errors import InputError, format_suggestion, prefix_errors

if TYPE_CHECKING:  # it imports pandas, which planning does not need
    from analysis.results import StudyResults


def resolve_report_options(
    config: ReportConfig,
    metadata: StudyMetadata,
    published: list[PublishedScore],
    *,
    is_fitted: bool = False,
    style: dict[str, str] | None = None,
) -> ReportOptions:
    """Return the options that `analysis` uses. Raise `InputError` if `config` names something not in the study.

    `is_fitted` is whether any configuration has a threshold that is fitted on the select part. `style` is the
    content of `config.style`, which is read here if it is None.
    """
    row_axes, column_axes = _resolve_table_axes(config, metadata)
    for name in config.metrics or []:
        check_metric(name, metadata, "report.metrics")
    _check_baselines(config, metadata)
    warnings = []
    if published and config.published not in list_published_paths():  # a recipe's table needs no name matching
        cell_indices = range(len(metadata.cells))
        row_names = {metadata.format_row_name(index, row_axes) for index in cell_indices}
        column_names = dict.fromkeys(metadata.format_column_name(index, column_axes) for index in cell_indices)
        headers = [*column_names, AVERAGE_HEADER]
        with prefix_errors(f"report.published, {config.published}"):
            published = match_published_scores(published, row_names, headers)
        if unmatched_scores := [score for score in published if score.column not in headers]:
            lines = format_truncated_list(score.line for score in unmatched_scores)
            unmatched_columns = format_truncated_list(dict.fromkeys(score.column for score in unmatched_scores))
            warnings.append(
                f"report.published has scores that are not shown (line {lines}): the study has no column "
                f"{unmatched_columns}. Its columns are {format_truncated_list(column_names, 12)}."
            )
    part = config.part or ("test" if metadata.has_search or metadata.is_preselected or is_fitted else "all")
    if not is_fitted and not all(task.has_test_part for task in metadata.tasks.values()):
        part = "all"
    if is_fitted and config.reject_threshold is None:
        advice = "set `report.reject_threshold: method` to show the same runs at their methods' thresholds."
        if part == "all":
            part = "test"
            warnings.append(
                "report.part is all, but the thresholds are fitted on the select part, so only the test part is shown. "
                f"For the whole target, also {advice}"
            )
        if published:
            warnings.append(f"The fitted thresholds use target labels. To compare with the published scores, {advice}")
    return ReportOptions(
        part=part,
        row_axes=row_axes,
        column_axes=column_axes,
        names=_resolve_display_names(config, metadata),
        width=config.width,
        style=read_report_style(config.style) if style is None else style,
        metrics=config.metrics,
        baseline=config.baseline,
        published_scores=published,
        warnings=warnings,
    )


def read_report_style(source: str | None) -> dict[str, str]:
    """Return the rcParams of `report.style`, which is a style's name or a file's path."""
    if source is None:
        return {}
    from analysis.display.style_file import list_style_names, read_style  # importing matplotlib takes 0.3 s

    try:
        return read_style(source)
    except FileNotFoundError as error:
        raise InputError(
            f"report.style is {source}, which is neither a matplotlib style nor a .mplstyle file"
            f"{format_suggestion(Path(source).stem, list_style_names())}"
        ) from error
    except (OSError, ValueError) as error:
        raise InputError(f"report.style, {source}: {error}") from error


def read_stored_style(source: str | None, directory: Path, manifest: Manifest) -> dict[str, str]:
    """Read the style that the study.yaml in `directory` names. If it no longer exists, return the manifest's copy."""
    try:
        if source and is_present(path := directory / expand_home(source)) and path.is_file():
            return read_report_style(str(path))
        return read_report_style(source)
    except InputError as error:
        if source == manifest.style_from and isinstance(error.__cause__, FileNotFoundError | PermissionError):
            return manifest.style
        raise


def override_width(results: "StudyResults", width: str | float | None, option_name: str = "width") -> "StudyResults":
    """Return `results` with `width` instead of `report.width`, or `results` itself if `width` is None."""
    if width is None:
        return results
    try:
        return replace(results, options=replace(results.options, width=parse_width(width)))
    except ValueError as error:
        raise InputError(f"{option_name} {error}") from error


def check_metric(name: str, metadata: StudyMetadata, option_name: str) -> None:
    """Raise `InputError`, naming `option_name`, unless some task of the study defines the metric `name`."""
    if name not in METRICS:
        raise InputError(f"{option_name} names {name}, which is not a metric{format_suggestion(name, METRICS)}")
    if not any(name in task.metrics for task in metadata.tasks.values()):
        raise InputError(
            f"{option_name} names {name}, but no task of this study defines it "
            "(if the metric was added after the study ran, repeat `study run`, which trains nothing)"
        )


def _resolve_table_axes(config: ReportConfig, metadata: StudyMetadata) -> tuple[list[Axis], list[Axis]]:
    """Return the row axes and the column axes.

    The default columns are the axes not in `report.rows`, or the task axes if that is not set. All others are rows.
    """
    axes_by_name = {axis.name: axis for axis in metadata.axes}
    for key in ("rows", "columns"):
        for name in getattr(config, key) or []:
            if name not in axes_by_name:
                suggestion = format_suggestion(name, axes_by_name)
                raise InputError(f"report.{key} names {name}, which is not an axis of the grid{suggestion}")
            if key == "columns" and name in (config.rows or []):
                raise InputError(f"report.rows and report.columns both name {name}; remove it from one of them")
    row_axes = [axes_by_name[name] for name in config.rows or []]
    other_axes = [axis for axis in metadata.axes if axis not in row_axes]
    if config.columns is None:
        column_axes = [axis for axis in other_axes if row_axes or axis.is_task_axis]
    else:
        column_axes = [axes_by_name[name] for name in config.columns]
    return row_axes + [axis for axis in other_axes if axis not in column_axes], column_axes


def _resolve_display_names(config: ReportConfig, metadata: StudyMetadata) -> DisplayNames:
    """Reject a label whose key is not in the study, and labels that make two rows or two tasks indistinguishable."""
    names = DisplayNames(metadata, config.labels)
    if not config.labels:
        return names
    valid_keys = list_label_keys(metadata)
    for key in config.labels:
        if key not in valid_keys:
            raise InputError(
                f"report.labels names {key}, which is not a method, task, domain, setting or label of the grid"
                f"{format_suggestion(key, valid_keys)}"
            )
    cells = range(len(metadata.cells))
    _check_distinct_names({task: names.get_task_name(task) for task in metadata.tasks})
    for axis in metadata.axes:
        _check_distinct_names(
            {metadata.format_axis_values(cell, [axis]): names.format_axis_values(cell, [axis]) for cell in cells}
        )
    return names


def _check_distinct_names(display_names: dict[str, str]) -> None:
    code_names: dict[str, str] = {}
    for code_name, display_name in display_names.items():
        if (other_name := code_names.setdefault(display_name, code_name)) != code_name:
            raise InputError(
                f"report.labels displays both {other_name} and {code_name} as {display_name}; give them distinct labels"
            )


def _check_baselines(config: ReportConfig, metadata: StudyMetadata) -> None:
    valid_names = {cell.method for cell in metadata.cells}
    valid_names |= {str(label) for cell in metadata.cells for label in cell.labels.values()}
    baseline = config.baseline or {}
    names = [baseline] if isinstance(baseline, str) else [*baseline, *baseline.values()]
    for name in names:
        if name not in valid_names:
            suggestion = format_suggestion(name, valid_names)
            raise InputError(f"report.baseline names {name}, which is not a method or a label of the grid{suggestion}")
