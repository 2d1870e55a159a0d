"""The panels of a figure: their grid at the report's width, their division into pages, and the final layout.

All lengths are in inches.
"""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from analysis.figures.layout.fitting import (
    ROW_TITLE_ID,
    apply_fallback_fonts,
    enable_math_text,
    fit_tick_labels,
    list_axes_labels,
    wrap_labels,
)
from analysis.figures.layout.legend import add_legend, plan_legend
from analysis.figures.style import MIN_FONT_SIZE, StyledFigure, use_report_style
from analysis.figures.text import compute_line_height, get_font_size, wrap_text
from analysis.latex.page import compute_max_figure_height
from analysis.metadata import ReportOptions

MAX_HEIGHT = 8.0  # applies if the caption and the legend leave no space for one row of panels
MAX_PANELS = 24
MIN_PANEL_WIDTH, CROWDED_PANEL_WIDTH = 1.6, 2.1
MAX_UNCROWDED_SERIES = 6
SUBPANEL_HEIGHT_RATIO = 0.55  # relative to a panel's height
# The space that one row or column of panels needs around its axes, at the default font sizes.
X_AXIS_HEIGHT, Y_AXIS_WIDTH, SUBPANEL_GAP, COLORBAR_HEIGHT = 0.42, 0.45, 0.1, 0.6
MIN_AXES_HEIGHT, HEIGHT_RATIOS = 0.9, (1, 0.9, 0.8, 0.7)
MAX_LAYOUT_PASSES = 4
ROW_TITLE_MARGIN = 0.8  # the width of the first panel's y axis, at the largest font size


@dataclass(frozen=True)
class PanelGrid:
    """The arrangement of a figure's panels, which is the same on all of its pages."""

    options: ReportOptions
    caption: str  # including the definition of a class split that the figure names
    column_count: int
    axes_height: float
    row_margin: float  # the height of a row's titles and x axis
    max_height: float  # of a page, including its legend
    page_sizes: list[int]  # the number of panels on each page

    @property
    def panel_width(self) -> float:
        """The width of a panel, including its y axis."""
        return self.options.width / self.column_count

    def split_pages(self, data: pd.DataFrame, column: str) -> list[pd.DataFrame]:
        """Return the rows of each page. Each distinct value of `column` is a panel."""
        panel_indices = pd.factorize(data[column])[0]
        bounds = pairwise(accumulate(self.page_sizes, initial=0))
        return [data[(panel_indices >= start) & (panel_indices < stop)] for start, stop in bounds]


def plan_grid(
    options: ReportOptions,
    titles: Sequence[str],
    caption: str,
    *,
    legend_labels: Sequence[str] = (),
    legend_title: str = "",
    min_width: float | None = None,
    height: float | None = None,
    groups: Sequence[Hashable] = (),
    max_page_size: int = MAX_PANELS,
    subpanel_indices: Collection[int] = (),
    has_colorbar: bool = False,
) -> PanelGrid:
    """Arrange a panel for each of `titles`, on as many pages as are needed. Each page has space for `caption`.

    `min_width` includes a panel's y axis, and `height` excludes its title and x axis. Both grow with the font size.
    `groups` has each panel's group, such as its task. A group starts a new row, is on one page if it fits, and
    has one title, which `set_row_title` sets.
    """
    caption += options.names.describe_class_split([caption, *titles, *legend_labels])
    group_size = max(_list_group_sizes(len(titles), groups))
    min_width = min_width or (CROWDED_PANEL_WIDTH if len(legend_labels) > MAX_UNCROWDED_SERIES else MIN_PANEL_WIDTH)
    with use_report_style(options):
        scale = max(1, get_font_size("axes.labelsize") / 8, get_font_size("xtick.labelsize") / MIN_FONT_SIZE)
        max_count = min(max(1, int(options.width / (min_width * scale))), MAX_PANELS)
        column_count = math.ceil(group_size / math.ceil(group_size / max_count))
        panel_width, title_size = options.width / column_count, get_font_size("axes.titlesize")
        title_width = options.width - ROW_TITLE_MARGIN if groups else panel_width - Y_AXIS_WIDTH * scale
        line_count = max(len(wrap_text(title, title_width, title_size).splitlines()) for title in titles)
        row_margin = X_AXIS_HEIGHT * scale + line_count * compute_line_height(title_size)
        footer_height = plan_legend(legend_labels, legend_title, options.width).height
    footer_height += COLORBAR_HEIGHT * scale if has_colorbar else 0
    axes_height = height * scale if height else max(min(0.55 * panel_width, 0.1 * options.width + 1.2), scale)
    max_ratio = 1 + SUBPANEL_HEIGHT_RATIO if subpanel_indices else 1
    min_height = MIN_AXES_HEIGHT * scale * max_ratio + row_margin + SUBPANEL_GAP + footer_height
    max_height = min(max(compute_max_figure_height(caption, options.width), min_height), MAX_HEIGHT)
    available_height = max_height - footer_height
    axes_height = min(axes_height, (available_height - row_margin - SUBPANEL_GAP) / max_ratio)
    row_sizes = _list_row_sizes(len(titles), groups, column_count)
    row_count, max_rows = len(row_sizes), max(1, max_page_size // column_count)
    group_row_count = math.ceil(group_size / column_count) if groups else 1
    rows_with_subpanels = {index // column_count for index in subpanel_indices}

    def count_rows_per_page(height: float) -> int:
        subpanel_height = SUBPANEL_HEIGHT_RATIO * height + SUBPANEL_GAP
        row_heights = [height + row_margin + subpanel_height * (row in rows_with_subpanels) for row in range(row_count)]
        return _count_rows_per_page(row_heights, available_height, max_rows, group_row_count)

    # Panels of the default height are shortened if that saves a page.
    heights = [axes_height * ratio for ratio in ((1,) if height else HEIGHT_RATIOS)]
    heights = [candidate for candidate in heights if candidate >= min(axes_height, MIN_AXES_HEIGHT * scale)]
    axes_height = min(heights, key=lambda candidate: math.ceil(row_count / count_rows_per_page(candidate)))
    rows_per_page = count_rows_per_page(axes_height)
    page_sizes = [sum(row_sizes[start : start + rows_per_page]) for start in range(0, row_count, rows_per_page)]
    return PanelGrid(options, caption, column_count, axes_height, row_margin, max_height, page_sizes)


def _list_group_sizes(panel_count: int, groups: Sequence[Hashable]) -> list[int]:
    return [len(list(group)) for _, group in groupby(groups)] or [panel_count]


def _list_row_sizes(panel_count: int, groups: Sequence[Hashable], column_count: int) -> list[int]:
    """Return the number of panels in each row."""
    group_sizes = _list_group_sizes(panel_count, groups)
    return [min(column_count, size - start) for size in group_sizes for start in range(0, size, column_count)]


def _count_rows_per_page(row_heights: list[float], available_height: float, max_count: int, multiple: int) -> int:
    """Return `max_count` if that many rows fit, and else the smallest number that gives the fewest pages.

    The result is divisible by `multiple` if that many rows fit.
    """
    counts = [
        count
        for count in range(1, min(max_count, len(row_heights)) + 1)
        if all(sum(row_heights[row : row + count]) <= available_height for row in range(0, len(row_heights), count))
    ]
    counts = [count for count in counts if count % multiple == 0] or counts
    if max_count in counts:
        return max_count
    return min(counts, key=lambda count: math.ceil(len(row_heights) / count), default=1)


def create_panels(
    grid: PanelGrid, panel_count: int, *, subpanel_indices: Collection[int] = (), groups: Sequence[Hashable] = ()
) -> tuple[StyledFigure, list[Axes], dict[int, Axes]]:
    """Return one page's figure, its panels in row-major order, and its subpanels by the index of their panel.

    Each panel in `subpanel_indices` has a subpanel: a shorter plot below it that shares its x axis.
    `groups` has the values of this page's panels, if `plan_grid` had that argument.
    """
    row_sizes = _list_row_sizes(panel_count, groups, grid.column_count)
    positions = [(row, column) for row, size in enumerate(row_sizes) for column in range(size)]
    row_count, rows_with_subpanels = len(row_sizes), {positions[index][0] for index in subpanel_indices}
    height_ratios: list[float] = []
    for row in range(row_count):
        height_ratios += [1, SUBPANEL_HEIGHT_RATIO] if row in rows_with_subpanels else [1]
    margins = row_count * grid.row_margin + len(rows_with_subpanels) * SUBPANEL_GAP
    figure = StyledFigure(
        grid.options.style,
        grid.max_height,
        figsize=(grid.options.width, grid.axes_height * sum(height_ratios) + margins),
        layout=ConstrainedLayoutEngine(h_pad=0.035, w_pad=0.04, hspace=0, wspace=0),
    )
    grid_spec = figure.add_gridspec(len(height_ratios), grid.column_count, height_ratios=height_ratios)
    panels, subpanels = [], {}
    for index, (row, column) in enumerate(positions):
        grid_row = row + sum(other_row < row for other_row in rows_with_subpanels)
        panels.append(axes := figure.add_subplot(grid_spec[grid_row, column]))
        if index in subpanel_indices:
            subpanels[index] = figure.add_subplot(grid_spec[grid_row + 1, column], sharex=axes)
            axes.tick_params(labelbottom=False)
    return figure, panels, subpanels


def set_row_title(axes: Axes, title: str, grid: PanelGrid) -> None:
    """Set a title that starts above the first panel of a group, and can be as wide as the row."""
    title = wrap_text(title, grid.options.width - ROW_TITLE_MARGIN, get_font_size("axes.titlesize"))
    axes.set_title(title, loc="left", gid=ROW_TITLE_ID)


def set_common_score_axis(
    panels: Sequence[Axes], labels: Sequence[str], groups: Sequence[Hashable] | None = None
) -> None:
    """Give the panels y ranges of one length, so that slopes are comparable. They cover the data from 0 to 100.

    The panels of one of `groups`, such as a task, have the same range. All do if that costs little resolution.
    """
    groups = groups or [None] * len(panels)
    bounds: dict[Hashable, list[float]] = {}
    for axes, group in zip(panels, groups, strict=True):
        if math.isfinite(axes.dataLim.y0):
            bounds.setdefault(group, []).extend(axes.dataLim.intervaly.clip(0, 100))
    all_bounds = [bound for values in bounds.values() for bound in values] or [0, 100]
    total_length = max(all_bounds) - min(all_bounds)
    length = max((max(values) - min(values) for values in bounds.values()), default=total_length)
    if total_length <= 1.5 * length:
        bounds, length = {}, total_length
    margin = max(0.07 * length, 0.5)
    limits = []
    for group in groups:
        values = bounds.get(group, all_bounds)
        low = min(max((min(values) + max(values) - length) / 2, 0), 100 - length)
        limits.append((low - margin, low + length + margin))
    set_y_axes(panels, labels, limits)


def set_y_axes(panels: Sequence[Axes], labels: Sequence[str], limits: Sequence[tuple[float, float]]) -> None:
    """Set each panel's label and limits. A panel omits the label and tick labels of its left neighbor."""
    for index, axes in enumerate(panels):
        axes.set_ylim(limits[index])
        axes.locator_params(axis="y", nbins="auto", steps=[1, 2, 5, 10], min_n_ticks=3)
        subplot_spec = axes.get_subplotspec()
        previous_spec = panels[index - 1].get_subplotspec()
        is_adjacent = subplot_spec and previous_spec and subplot_spec.colspan.start == previous_spec.colspan.stop
        if index == 0 or not is_adjacent or labels[index] != labels[index - 1]:
            axes.set_ylabel(labels[index])
        elif limits[index] == limits[index - 1]:
            axes.tick_params(labelleft=False)


def add_colorbar(figure: Figure, mappable: ScalarMappable, panels: Sequence[Axes], label: str) -> None:
    """Add a horizontal colorbar below `panels`, and increase the figure's height by that of the colorbar."""
    width, height = figure.get_size_inches()
    figure.set_size_inches(width, height + COLORBAR_HEIGHT)
    options: dict[str, Any] = {"aspect": 30, "shrink": min(1, 2.8 / width), "pad": 0.12 / height, "fraction": 0.15}
    colorbar = figure.colorbar(mappable, ax=list(panels), label=label, location="bottom", **options)
    colorbar.ax.grid(False)


def finish_figure(
    figure: StyledFigure, legend_handles: Mapping[str, Artist] | None = None, legend_title: str = ""
) -> None:
    """Add the legend, with `legend_title` above its entries, and compute a layout in which no texts overlap."""
    width, height = figure.get_size_inches()
    if legend_handles:
        height += add_legend(figure, legend_handles, legend_title)
    # A multiple of 0.01 is a whole number of pixels.
    figure.set_size_inches(width, height := min(round(height, 2), math.floor(100 * figure.max_height) / 100))
    _remove_repeated_x_labels(figure)
    apply_fallback_fonts(figure)
    unwrapped_texts = {text: text.get_text() for axes in figure.axes for text in list_axes_labels(axes)}
    for axes in figure.axes:
        # Wrapping to an estimated width usually saves the second pass.
        if subplot_spec := axes.get_subplotspec():
            wrap_labels(axes, unwrapped_texts, width / subplot_spec.get_gridspec().ncols - Y_AXIS_WIDTH, height)
    layout_engine = figure.get_layout_engine()
    assert layout_engine is not None
    for _ in range(MAX_LAYOUT_PASSES):
        layout_engine.execute(figure)
        changes = []
        for axes in figure.axes:
            axes.apply_aspect()
            axes_width, axes_height = axes.bbox.width / figure.dpi, axes.bbox.height / figure.dpi
            changes.append(wrap_labels(axes, unwrapped_texts, axes_width, axes_height))
            changes += [fit_tick_labels(axes.xaxis, axes_width), fit_tick_labels(axes.yaxis, axes_height)]
        if not any(changes):
            break
    else:
        layout_engine.execute(figure)
    enable_math_text(figure)


def _remove_repeated_x_labels(figure: Figure) -> None:
    """In a column whose panels all have the same x label, retain only the lowest one."""
    columns: dict[int, list[Axes]] = {}
    for axes in figure.axes:
        if (subplot_spec := axes.get_subplotspec()) and axes.get_xlabel():
            columns.setdefault(subplot_spec.colspan.start, []).append(axes)
    for panels in columns.values():
        if len({axes.get_xlabel() for axes in panels}) == 1:
            for axes in panels[:-1]:
                axes.set_xlabel("")
