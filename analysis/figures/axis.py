"""The figure of score against one numeric axis of the grid. For the batch size, it is Figure 5 of Cho (2021)."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.display.names import DisplayNames
from analysis.figures.axis_scale import AxisScale, is_number
from analysis.figures.chart import Chart, build_paged_charts, limit_plotted_rows, sanitize_file_stem
from analysis.figures.curves import (
    assign_curve_styles,
    build_curve_caption,
    build_point_data,
    compute_interval,
    compute_offsets,
    describe_error_bars,
    draw_curve,
    draw_diverged_points,
    should_plot_seeds,
)
from analysis.figures.layout import (
    MAX_PANELS,
    PanelGrid,
    create_panels,
    finish_figure,
    plan_grid,
    set_common_score_axis,
    set_y_axes,
)
from analysis.figures.sensitivity import build_sensitivity_data, format_curve_name
from analysis.figures.series import MAX_SERIES, SeriesStyle, build_series_legend
from analysis.figures.style import GRAY, use_report_style
from analysis.gains import compute_paired_gains, find_baseline_cells
from analysis.metadata import StudyMetadata
from analysis.metrics import METRIC_NAMES
from analysis.results import REPORTED_PHASES, StudyResults, format_metric_label

MAX_BASELINES_IN_LEGEND_TITLE = 3
LR_SCALING_DESCRIPTIONS = {
    "none": "is not scaled with the batch size",
    "linear": "is proportional to the batch size",
    "sqrt": "is proportional to the square root of the batch size",
}


def list_numeric_axes(metadata: StudyMetadata) -> list[str]:
    """Return the names of the axes that have two or more values, all of which are numbers."""
    axis_values = {axis.name: {cell.labels[axis.name] for cell in metadata.cells} for axis in metadata.axes}
    return [name for name, values in axis_values.items() if len(values) > 1 and all(map(is_number, values))]


def build_axis_data(results: StudyResults, name: str) -> pd.DataFrame:
    """Return a row per panel (`task`), line (`series`) and `value` of the setting `name`, if the grid varies it.

    A searched cell is represented by its tuned configuration. The `_label` columns have the display names.
    """
    metadata, names = results.metadata, results.options.names
    rows = results.reported_summary[results.reported_summary["phase"] != "default"].dropna(subset="metric")
    if name in list_numeric_axes(metadata):
        values = pd.Series([metadata.cells[cell].labels[name] for cell in rows["cell"]], rows.index)
    elif any(name in axis.settings for axis in metadata.axes) and rows[name].nunique() > 1:
        values = rows[name]  # presets specify it
    else:
        return pd.DataFrame()
    series_axes = [axis for axis in metadata.axes if axis.name != name and not axis.is_task_axis]
    tasks = _list_panel_names(results, rows["cell"], name, metadata)
    # Presets that specify the setting form one line, unless two have the same value. Then each is a separate line.
    unrelated_axes = [axis for axis in series_axes if name not in axis.settings or "method" in axis.settings]
    for name_axes in (unrelated_axes, series_axes):
        series_names = {cell: metadata.format_row_name(cell, name_axes) for cell in range(len(metadata.cells))}
        data = pd.DataFrame({"task": tasks, "series": rows["cell"].map(series_names), "setting": name, "value": values})
        if not data.duplicated().any():
            break
    suffixes = rows["cell"].map(results.format_tuning_suffix).astype(str)
    has_mixed_metrics = rows["metric"].groupby([data["task"], data["series"] + suffixes]).transform("nunique") > 1
    suffixes += (" (" + rows["metric"].map(METRIC_NAMES) + ")").where(has_mixed_metrics, "")
    data["series"] += suffixes
    series_labels = {cell: names.format_row_name(cell, name_axes) for cell in series_names}
    gain_data = _build_gain_data(results, series_names, series_labels)
    data = data.join(build_point_data(results, rows)).join(gain_data, on="configuration")
    return data.assign(
        task_label=_list_panel_names(results, rows["cell"], name, names),
        series_label=rows["cell"].map(series_labels).astype(str) + suffixes,
    ).reset_index(drop=True)


def _list_panel_names(
    results: StudyResults, cells: pd.Series, x_axis_name: str, names: StudyMetadata | DisplayNames
) -> list[str]:
    """Return each cell's task. If the class split varies along the x axis, the name omits it."""
    task_axes = [axis for axis in results.metadata.axes if axis.is_task_axis]
    other_axes = [axis for axis in task_axes if axis.name != x_axis_name]
    tasks = [names.format_column_name(cell, []) for cell in cells]
    if other_axes == task_axes:
        return tasks
    return [
        names.format_axis_values(cell, other_axes) or task.rpartition(",")[0]
        for cell, task in zip(cells, tasks, strict=True)
    ]


def _build_gain_data(
    results: StudyResults, series_names: dict[int, str], series_labels: dict[int, str]
) -> pd.DataFrame:
    """Return each configuration's gain over its baseline, and the name of the baseline's series."""
    gains = compute_paired_gains(results).query("cell != base_cell").set_index("configuration")
    suffixes = pd.Series("", gains.index)
    if results.is_partly_tuned and len(gains):
        phases = results.summary["phase"][gains["base_configuration"]].map(REPORTED_PHASES).set_axis(gains.index)
        suffixes = " (" + phases + ")"
    return pd.DataFrame(
        {
            "baseline": gains["base_cell"].map(series_names).astype(str) + suffixes,
            "gain": gains["gain"],
            "gain_std": gains["std"],
            "gain_low": gains["low"],
            "gain_high": gains["high"],
            "baseline_label": gains["base_cell"].map(series_labels).astype(str) + suffixes,
        }
    )


def build_batch_size_data(results: StudyResults) -> pd.DataFrame:
    """Return the grid's batch size data if a line has two or more points, and otherwise that of `sensitivity`."""
    grid_data = build_axis_data(results, "batch_size")
    has_lines = not grid_data.empty and grid_data.duplicated(["task", "series"]).any()
    if has_lines or (data := build_sensitivity_data(results)).empty or not (data["setting"] == "batch_size").any():
        return grid_data
    data = data[data["setting"] == "batch_size"]
    data = data.drop(columns=["centre", "default", "best", "chosen", "mined", "purity"])
    baseline_names = {
        (results.metadata.cells[cell].task, format_curve_name(results, cell)): format_curve_name(results, base_cell)
        for cell, base_cell in find_baseline_cells(results).items()
        if results.is_searched(cell) == results.is_searched(base_cell)
    }
    data = data.assign(baseline=[baseline_names.get(key, "") for key in zip(data["task"], data["series"], strict=True)])
    point_key, seed_columns = ["task", "series", "value"], list(data.filter(regex="^seed_"))
    point_scores = data.drop_duplicates(point_key).set_index(point_key)[seed_columns]
    baseline_scores = point_scores.reindex(pd.MultiIndex.from_frame(data[["task", "baseline", "value"]]))
    differences = data[seed_columns] - baseline_scores.to_numpy()
    gains, stds = differences.mean(axis=1, skipna=False), differences.std(axis=1, skipna=False)
    low, high = compute_interval(results, gains, stds)
    baseline_labels = data["baseline"].map(dict(zip(data["series"], data["series_label"], strict=True)))
    data = data.assign(gain=gains, gain_std=stds, gain_low=low, gain_high=high, baseline_label=baseline_labels)
    return data.reset_index(drop=True)


def draw_axis(
    results: StudyResults, grid: PanelGrid, styles: dict[str, SeriesStyle], legend_title: str, data: pd.DataFrame
) -> Figure:
    names, setting = results.options.names, data["setting"].iloc[0]
    setting_info = results.metadata.settings.get(setting)
    scale = AxisScale(data["value"].tolist(), bool(setting_info and setting_info.log))
    panel_frames = [frame for _, frame in data.groupby("task", sort=False)]
    offsets = compute_offsets(list(styles))
    with use_report_style(results.options):
        subpanel_indices = range(len(panel_frames)) if data["gain"].notna().any() else ()
        figure, panels, subpanels = create_panels(grid, len(panel_frames), subpanel_indices=subpanel_indices)
        legend_handles = build_series_legend(styles)
        for index, (axes, panel_data) in enumerate(zip(panels, panel_frames, strict=True)):
            scale.configure_x_axis(axes, names.get_value_name)
            for _, curve in panel_data.groupby("series_label", sort=False):
                name = curve["series_label"].iloc[0]
                draw_curve(axes, curve, scale, styles[name], offsets[name], with_seeds=should_plot_seeds(styles))
                if subpanels and curve["gain"].notna().any():
                    gains = curve.assign(mean=curve["gain"], std=curve["gain_std"], high=curve["gain_high"])
                    draw_curve(subpanels[index], gains, scale, styles[name], offsets[name], with_seeds=False)
            legend_handles |= draw_diverged_points(axes, panel_data, scale, styles)
            axes.set_title(panel_data["task_label"].iloc[0])
            subpanels.get(index, axes).set_xlabel(names.get_setting_label(setting))
        labels = [format_metric_label(frame["metric"]) for frame in panel_frames]
        set_common_score_axis(panels, labels, range(len(panels)))
        if subpanels:
            _set_gain_axes(list(subpanels.values()))
        figure.align_ylabels()
        finish_figure(figure, legend_handles, legend_title)
    return figure


def _set_gain_axes(subpanels: list[Axes]) -> None:
    """Give the subpanels one y range, which includes the line at zero."""
    for axes in subpanels:
        axes.axhline(0, color=GRAY, linewidth=0.7, zorder=1)
    bounds = [0, *(bound for axes in subpanels for bound in axes.dataLim.intervaly if np.isfinite(bound))]
    margin = max(0.1 * (max(bounds) - min(bounds)), 0.1)
    limits = (min(bounds) - margin, max(bounds) + margin)
    set_y_axes(subpanels, ["Gain"] * len(subpanels), [limits] * len(subpanels))


def _describe_baselines(data: pd.DataFrame) -> str:
    """Return a sentence for the legend's title, or "" if it has no gains."""
    series_by_baseline = data.dropna(subset="gain").groupby("baseline_label", sort=False)["series_label"].unique()
    if series_by_baseline.empty:
        return ""
    if len(series_by_baseline) > MAX_BASELINES_IN_LEGEND_TITLE:
        return "Paired gain over each method's baseline."
    # The most common baseline is named last, and needs no list of its methods.
    *other_baselines, main_baseline = series_by_baseline.map(len).sort_values(kind="stable").index
    exceptions = [f"{', '.join(series_by_baseline[name])}: over {name}" for name in other_baselines]
    return f"Paired gain over {main_baseline}" + (f" ({'; '.join(exceptions)})." if exceptions else ".")


def build_axis_charts(results: StudyResults, name: str) -> list[Chart]:
    data = build_batch_size_data(results) if name == "batch_size" else build_axis_data(results, name)
    if data.empty:
        return []
    plotted_data, truncation_notice = limit_plotted_rows(data, task=MAX_PANELS, series=MAX_SERIES)
    styles, label = assign_curve_styles(results, plotted_data), results.options.names.get_setting_label(name)
    caption, has_gains = build_curve_caption(results, styles), plotted_data["gain"].notna().any()
    sentences = [f"{describe_error_bars(results)}.", _describe_baselines(plotted_data)]
    if has_gains:
        caption += (
            " The lower panels show, in the same way, each method's gain over its baseline: the difference between "
            "runs with the same seed, in percentage points."
        )
    if name == "batch_size":
        stem, title = name, label
        length_sentence, length_description = _describe_training_length(results, data)
        sentences.insert(0, length_sentence)
        caption += f" {length_description}"
    else:
        stem, title = f"axis_{sanitize_file_stem(name)}", f"Score by {label}"
    caption = f"Score by {'batch size' if name == 'batch_size' else label}. {caption}{truncation_notice}"
    legend_title, titles = (
        " ".join(filter(None, sentences)),
        plotted_data.drop_duplicates("task")["task_label"].tolist(),
    )
    subpanel_indices = range(len(titles)) if has_gains else ()
    grid = plan_grid(
        results.options,
        titles,
        caption,
        legend_labels=list(styles),
        legend_title=legend_title,
        subpanel_indices=subpanel_indices,
    )
    pages, draw = grid.split_pages(plotted_data, "task"), partial(draw_axis, results, grid, styles, legend_title)
    return build_paged_charts(stem, title, grid.caption, data, pages, draw)


def _describe_training_length(results: StudyResults, data: pd.DataFrame) -> tuple[str, str]:
    """State whether the steps or the images seen are fixed along each line, and how the learning rate is scaled.

    Return a short sentence for the legend's title, and the sentences for the caption.
    """
    rows = results.summary.loc[data["configuration"]].set_axis(data.index)
    is_fixed = (rows[["images_seen", "steps"]].groupby([data["task"], data["series"]]).nunique() <= 1).all()
    if rows["images_seen"].notna().all() and is_fixed["images_seen"]:
        name, column, consequence = "Images seen", "images_seen", "fewer steps"
        template = "trains on {} images of each domain"
    elif is_fixed["steps"]:
        name, column, consequence = "Steps", "steps", "more images"
        template = "trains for {} steps"
    else:
        name, column, consequence, template = "", "", "", ""
    scaling = " or ".join(LR_SCALING_DESCRIPTIONS[rule] for rule in rows["lr_scaling"].unique())
    if not column:
        legend_title, length = "Neither steps nor images seen are fixed.", "The runs differ in their number of steps"
    elif rows[column].nunique() == 1:
        count = f"{int(rows[column].iloc[0]):,}"
        legend_title = f"{name} fixed at {count}."
        length = f"Every run {template.format(count)}, so a larger batch means {consequence}"
    else:
        legend_title = f"{name} fixed along each line."
        length = f"Every run of a line {template.format('the same number of')}, so a larger batch means {consequence}"
    return legend_title, f"{length}. The learning rate {scaling}."
