"""The sensitivity figure: score against each setting, with the others fixed at their tuned or specified values."""

from functools import partial
from operator import itemgetter
from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from analysis.figures.axis_scale import AxisScale
from analysis.figures.chart import Chart, build_paged_charts, limit_plotted_rows
from analysis.figures.curves import (
    assign_curve_styles,
    build_curve_caption,
    build_point_data,
    compute_offsets,
    describe_error_bars,
    draw_curve,
    draw_diverged_points,
    should_plot_seeds,
)
from analysis.figures.layout import (
    MAX_UNCROWDED_SERIES,
    PanelGrid,
    create_panels,
    finish_figure,
    plan_grid,
    set_common_score_axis,
    set_row_title,
)
from analysis.figures.series import MAX_SERIES, SeriesStyle, build_series_legend
from analysis.figures.style import GRAY, use_report_style
from analysis.figures.text import get_font_size
from analysis.ranking import Candidate, select_best_candidate
from analysis.results import StudyResults, SummaryRow, format_metric_label

PAPER_SETTING_ORDER = (
    *("lambda1", "lambda2", "tau", "rho_fraction", "rho", "margin"),
    *("negative_threshold", "negative_weight"),
)
MINING_SETTING = "negative_threshold"  # its panel is followed by one of the mined negatives
MIN_ROW_PANEL_WIDTH = 1.3  # in inches; the panels of one task's row share a y axis, so they can be narrower
RING_STYLE: dict[str, Any] = {"ls": "", "marker": "o", "markersize": 9, "fillstyle": "none"}


def sort_settings(names: list[str]) -> list[str]:
    """Return the names in PAPER_SETTING_ORDER, followed by the other names in their input order."""
    return [name for name in PAPER_SETTING_ORDER if name in names] + [
        name for name in names if name not in PAPER_SETTING_ORDER
    ]


def format_curve_name(results: StudyResults, cell: int) -> str:
    return results.metadata.format_series_name(cell) + results.format_tuning_suffix(cell)


def build_sensitivity_data(results: StudyResults) -> pd.DataFrame:
    """Return a row per cell, setting and value.

    `centre` marks the configuration in which no setting is varied, which is on all of its cell's curves. `best` marks
    each curve's highest reported score, and `chosen` marks the cell's best-ranked configuration.
    The `_label` columns have the display names.
    """
    rows = results.summary[results.summary["phase"] == "sensitivity"].dropna(subset="metric")
    cell_candidates: dict[int, list[Candidate]] = {}
    for candidate in results.candidates:
        cell_candidates.setdefault(candidate.cell, []).append(candidate)
    selected_identities = {cell: select_best_candidate(group).identity for cell, group in cell_candidates.items()}
    # The loops use lists, because creating data frames for each curve would take most of this function's time.
    cell_points: dict[int, list[SummaryRow]] = {}
    for point in rows.assign(row_index=rows.index, is_center=rows["varied"].isna()).to_dict("records"):
        cell_points.setdefault(point["cell"], []).append(point)
    records, names, score_column = [], results.options.names, f"{results.get_score_column()}_mean"
    for cell in sorted(cell_points):
        cell_info, series = results.metadata.cells[cell], format_curve_name(results, cell)
        series_label = names.format_series_name(cell) + results.format_tuning_suffix(cell)
        for setting, default in cell_info.defaults.items():
            points = _select_curve_points(cell_points[cell], setting)
            scored_points = (point for point in points if pd.notna(point[score_column]))
            best_point = max(scored_points, key=itemgetter(score_column), default=None)
            records += [
                {
                    "row_index": point["row_index"],
                    "task": cell_info.task,
                    "series": series,
                    "setting": setting,
                    "value": (value := point["unscaled_lr" if setting == "lr" else setting]),
                    "centre": point["is_center"],
                    "default": value == default,
                    "best": point is best_point,
                    "chosen": results.identities[point["configuration"]] == selected_identities.get(cell),
                    "task_label": names.get_task_name(cell_info.task),
                    "series_label": series_label,
                }
                for point in points
            ]
    if not records:
        return pd.DataFrame()
    data = pd.DataFrame(records).assign(value=pd.Series([record["value"] for record in records], dtype=object))
    labels = {name: data.pop(name) for name in ("task_label", "series_label")}
    mining_data = pd.DataFrame({"mined": rows["mined_mean"], "purity": rows["mined_purity_mean"]})
    point_data = mining_data.join(build_point_data(results, rows))
    return data.join(point_data, on="row_index").drop(columns="row_index").assign(**labels)


def _select_curve_points(cell_points: list[SummaryRow], setting: str) -> list[SummaryRow]:
    """Return the center and the points that vary `setting`."""
    points = [
        point
        for point in cell_points
        if (point["is_center"] or point["varied"] == setting) and pd.notna(point[setting])
    ]
    if setting == "reject_threshold" and all(
        pd.isna(pd.to_numeric(point[setting], "coerce")) == point["is_center"] for point in points
    ):
        return [point for point in points if not point["is_center"]]  # its rule has no position on a numeric axis
    return points


def draw_sensitivity(
    results: StudyResults, grid: PanelGrid, styles: dict[str, SeriesStyle], is_grouped: bool, data: pd.DataFrame
) -> Figure:
    metadata, names = results.metadata, results.options.names
    panel_frames = [frame for _, frame in data.groupby("_panel")]
    tasks = [frame["task"].iloc[0] for frame in panel_frames]
    with use_report_style(results.options):
        figure, panels, _ = create_panels(grid, len(panel_frames), groups=tasks if is_grouped else ())
        legend_handles, score_frames = build_series_legend(styles), {}
        for index, (axes, panel_data) in enumerate(zip(panels, panel_frames, strict=True)):
            setting = panel_data["setting"].iloc[0]
            scale = AxisScale(panel_data["value"].tolist(), metadata.settings[setting].log)
            scale.configure_x_axis(axes, names.get_value_name)
            if panel_data["_panel"].iloc[0] % 2:
                legend_handles |= _draw_mining(axes, panel_data, scale, styles)
            else:
                legend_handles |= _draw_scores(results, axes, panel_data, scale, styles)
                score_frames[axes] = panel_data
            for position in set(scale.compute_positions(panel_data.loc[panel_data["default"], "value"].tolist())):
                legend_handles["default"] = axes.axvline(position, color=GRAY, linestyle=":", linewidth=0.8, zorder=1)
            axes.set_xlabel(names.get_setting_label(setting))
            if not is_grouped:
                axes.set_title(panel_data["task_label"].iloc[0] if len(metadata.tasks) > 1 else "")
            elif index == tasks.index(tasks[index]):
                set_row_title(axes, panel_data["task_label"].iloc[0], grid)
        labels = [format_metric_label(frame["metric"]) for frame in score_frames.values()]
        set_common_score_axis(list(score_frames), labels, [frame["task"].iloc[0] for frame in score_frames.values()])
        finish_figure(figure, legend_handles, f"{describe_error_bars(results)}.")
    return figure


def _draw_scores(
    results: StudyResults, axes: Axes, data: pd.DataFrame, scale: AxisScale, styles: dict[str, SeriesStyle]
) -> dict[str, Artist]:
    """Plot one panel's curves, and return the legend handles of their markers."""
    # A ring marks the same configuration as bold type does in the tables.
    ring_column, ring_label = ("chosen", "selected") if results.metadata.has_search else ("best", "highest score")
    for name, offset in compute_offsets(list(data["series_label"].unique())).items():
        curve = data[data["series_label"] == name]
        draw_curve(axes, curve, scale, styles[name], offset, with_seeds=should_plot_seeds(styles))
        points = curve[curve[ring_column]]
        positions = scale.compute_positions(points["value"].tolist(), offset)
        axes.plot(positions, points["mean"], color=styles[name]["color"], clip_on=False, in_layout=False, **RING_STYLE)
    return {ring_label: Line2D([], [], color=GRAY, **RING_STYLE)} | draw_diverged_points(axes, data, scale, styles)


def _draw_mining(axes: Axes, data: pd.DataFrame, scale: AxisScale, styles: dict[str, SeriesStyle]) -> dict[str, Artist]:
    """Plot the purity of the mined negatives, and their number as an area with no axis. Return its legend handle."""
    max_count = data["mined"].fillna(0).max()
    for name, curve in data.sort_values("value").groupby("series_label", sort=False):
        positions, style = scale.compute_positions(curve["value"].tolist()), styles[str(name)]
        heights = 100 * curve["mined"] / (max_count or 1)
        axes.fill_between(positions, heights, color=style["color"], alpha=0.25, linewidth=0)
        axes.plot(positions, curve["purity"], **style)
    axes.set(ylabel="Purity (%)" if data["purity"].notna().any() else "Mined (%)", ylim=(0, 108), yticks=[0, 50, 100])
    axes.text(
        0.04, 0.04, f"Max. mined: {max_count:,.0f}", transform=axes.transAxes, size=get_font_size("ytick.labelsize")
    )
    return {"number mined": Patch(color=GRAY, alpha=0.25, linewidth=0)}


def build_sensitivity_charts(results: StudyResults, max_panels: int | None = None) -> list[Chart]:
    """Return the pages of all tasks, or of the first tasks that together have at most `max_panels` score panels."""
    data = build_sensitivity_data(results)
    if data.empty:
        return []
    task_count = data["task"].nunique()
    max_tasks = max(1, max_panels // data["setting"].nunique()) if max_panels else task_count
    data_of_tasks, _ = limit_plotted_rows(data, task=max_tasks)
    plotted_data, truncation_notice = limit_plotted_rows(data_of_tasks, series=MAX_SERIES)
    if max_tasks < task_count:
        truncation_notice += (
            f" The report plots the first {max_tasks} of {task_count} tasks; study.figures.sensitivity plots them all."
        )
    styles = assign_curve_styles(results, plotted_data)
    caption = f"Sensitivity of the score to each setting. {build_curve_caption(results, styles)}"
    caption += " Each panel varies one setting, with the others fixed at their"
    if results.metadata.has_search:
        caption += (
            " selected values. A ring marks the selected configuration, which is not necessarily the highest point."
        )
    else:
        caption += (
            " specified values. A ring marks each curve's highest point; "
            "the exported configuration is selected on the select part only."
        )
    if plotted_data.loc[plotted_data["setting"] == MINING_SETTING, "purity"].notna().any():
        caption += " Purity is the percentage of the mined negatives that belong to an unknown class."
    if (plotted_data["setting"] == MINING_SETTING).any():
        caption += " The shaded area is the number of mined negatives, as a percentage of its maximum."
    caption += truncation_notice
    plotted_data = _sort_into_panels(plotted_data)
    panels, has_several_tasks = plotted_data.drop_duplicates("_panel"), len(results.metadata.tasks) > 1
    task_panel_count = panels.groupby("task").size().max()
    is_grouped = has_several_tasks and task_panel_count > 1
    fits_row = (
        is_grouped
        and len(styles) <= MAX_UNCROWDED_SERIES
        and task_panel_count * MIN_ROW_PANEL_WIDTH <= results.options.width
    )
    grid = plan_grid(
        results.options,
        panels["task_label"].tolist() if has_several_tasks else [""] * len(panels),
        caption,
        legend_labels=list(styles),
        legend_title=f"{describe_error_bars(results)}.",
        min_width=MIN_ROW_PANEL_WIDTH if fits_row else None,
        groups=panels["task"].tolist() if is_grouped else (),
    )
    draw = partial(draw_sensitivity, results, grid, styles, is_grouped)
    return build_paged_charts(
        "sensitivity", "Sensitivity", grid.caption, data, grid.split_pages(plotted_data, "_panel"), draw
    )


def _sort_into_panels(data: pd.DataFrame) -> pd.DataFrame:
    """Add `_panel`, which increases with the task and then with the setting, and sort by it.

    The rows of MINING_SETTING are repeated for the panel of the mined negatives, which has an odd number.
    """
    settings = sorted(sort_settings(list(data["setting"].unique())), key=lambda name: name == MINING_SETTING)
    data = data.assign(_panel=2 * (pd.factorize(data["task"])[0] * len(settings) + data["setting"].map(settings.index)))
    mining_data = data[data["setting"] == MINING_SETTING]
    data = pd.concat([data, mining_data.assign(_panel=mining_data["_panel"] + 1)], ignore_index=True)
    return data.sort_values("_panel", kind="stable")
