"""The heat map of score over two numeric axes of the grid."""

import math
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from analysis.figures.chart import Chart, build_paged_charts, limit_plotted_rows, sanitize_file_stem
from analysis.figures.curves import build_point_data
from analysis.figures.layout import PanelGrid, add_colorbar, annotate_cells, create_panels, finish_figure, plan_grid
from analysis.figures.style import GRAY, use_report_style
from analysis.metadata import format_exact_value
from analysis.results import StudyResults, format_metric_label

MAX_HEAT_MAP_PANELS = 12
CELL_INCHES = (0.3, 0.2)  # a cell of this size fits its score
# The largest width and height of a panel. Twelve of the smaller size fit on one page, at the page's width.
MAX_PANEL_INCHES, MAX_CROWDED_PANEL_INCHES = (3.2, 3.2), (2.2, 1.1)
MAX_UNCROWDED_PANELS = 4
MAX_ANNOTATED_CELLS = 400  # of one page; drawing more texts than that dominates the report's time
MAX_TICKS = 9


def build_heat_map_data(results: StudyResults, x_axis: str, y_axis: str) -> pd.DataFrame:
    """Return a row per cell. Each combination of values on the other axes is a `panel`."""
    metadata = results.metadata
    rows = results.reported_summary[results.reported_summary["phase"] != "default"].dropna(subset="metric")
    panel_axes = [axis for axis in metadata.axes if axis.name not in (x_axis, y_axis)]
    cells = rows["cell"]
    coordinates = {
        "panel": [metadata.format_row_name(cell, panel_axes) + results.format_tuning_suffix(cell) for cell in cells],
        "x": [metadata.cells[cell].labels[x_axis] for cell in cells],
        "y": [metadata.cells[cell].labels[y_axis] for cell in cells],
    }
    names = results.options.names
    labels = [names.format_row_name(cell, panel_axes) + results.format_tuning_suffix(cell) for cell in cells]
    data = pd.DataFrame(coordinates, rows.index).join(build_point_data(results, rows))
    return data.assign(panel_label=labels).reset_index(drop=True)


def draw_heat_map(grid: PanelGrid, norm: Normalize, x_label: str, y_label: str, data: pd.DataFrame) -> Figure:
    xs, ys = sorted(data["x"].unique().tolist()), sorted(data["y"].unique().tolist())
    panel_frames = [frame for _, frame in data.groupby("panel", sort=False)]
    with use_report_style(grid.options):
        figure, panels, _ = create_panels(grid, len(panel_frames))
        for index, (axes, panel_data) in enumerate(zip(panels, panel_frames, strict=True)):
            means = panel_data.pivot(index="y", columns="x", values="mean").reindex(index=ys, columns=xs)
            mesh = axes.pcolormesh(np.arange(len(xs)), np.arange(len(ys)), means, cmap="viridis", norm=norm)
            for axis, values in ((axes.xaxis, xs), (axes.yaxis, ys)):
                stride = math.ceil(len(values) / MAX_TICKS)
                axis.set_ticks(range(0, len(values), stride), [format_exact_value(value) for value in values[::stride]])
            diverged = panel_data[panel_data["diverged"]]
            axes.plot(diverged["x"].map(xs.index), diverged["y"].map(ys.index), "x", color=GRAY)
            axes.set(title=panel_data["panel_label"].iloc[0], xlabel=x_label)
            if index % grid.column_count:
                axes.tick_params(labelleft=False)
            else:
                axes.set_ylabel(y_label)
            axes.grid(False)
        add_colorbar(figure, mesh, panels, format_metric_label(data["metric"]))
        finish_figure(figure)
        if len(data) > MAX_ANNOTATED_CELLS:
            return figure
        for axes, panel_data in zip(panels, panel_frames, strict=True):
            cells = panel_data[["x", "y", "mean"]].dropna()
            colors = np.where(norm(cells["mean"].to_numpy()) > 0.55, "black", "white").tolist()
            annotations = [
                (xs.index(x), ys.index(y), f"{mean:.1f}", color)
                for (x, y, mean), color in zip(cells.itertuples(index=False), colors, strict=True)
            ]
            annotate_cells(axes, annotations)
    return figure


def build_heat_map_charts(results: StudyResults, x_axis: str, y_axis: str) -> list[Chart]:
    data = build_heat_map_data(results, x_axis, y_axis)
    if data.empty:
        return []
    plotted_data, truncation_notice = limit_plotted_rows(data, panel=MAX_HEAT_MAP_PANELS)
    x_label, y_label = map(results.options.names.get_setting_label, (x_axis, y_axis))
    seed_count = len(results.metadata.seeds)
    statistic = "Scores of one seed" if seed_count == 1 else f"Mean score over {seed_count} seeds"
    title = f"Score by {x_label} and {y_label}"
    caption = f"{title}. {statistic}, on {results.describe_evaluation()}."
    if data["diverged"].any():
        caption += " A cross marks a configuration that diverged."
    caption += truncation_notice
    means, (cell_width, cell_height) = plotted_data["mean"], CELL_INCHES
    norm = Normalize(means.min(), means.max()) if means.notna().any() else Normalize(0, 100)
    is_crowded = plotted_data["panel"].nunique() > MAX_UNCROWDED_PANELS
    max_width, max_height = MAX_CROWDED_PANEL_INCHES if is_crowded else MAX_PANEL_INCHES
    grid = plan_grid(
        results.options,
        plotted_data.drop_duplicates("panel")["panel_label"].tolist(),
        caption,
        min_width=float(np.clip(0.6 + cell_width * data["x"].nunique(), 1.6, max_width)),
        height=float(np.clip(cell_height * data["y"].nunique(), 1.1, max_height)),
        has_colorbar=True,
    )
    return build_paged_charts(
        f"heat_map_{sanitize_file_stem(x_axis)}_{sanitize_file_stem(y_axis)}",
        title,
        grid.caption,
        data,
        grid.split_pages(plotted_data, "panel"),
        partial(draw_heat_map, grid, norm, x_label, y_label),
    )
