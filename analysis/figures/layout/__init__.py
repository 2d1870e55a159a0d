"""Lays out a figure at the report's width: `plan_grid`, then `create_panels` and `finish_figure` for each page."""

from analysis.figures.layout.fitting import annotate_cells
from analysis.figures.layout.panels import (
    MAX_PANELS,
    MAX_UNCROWDED_SERIES,
    PanelGrid,
    add_colorbar,
    create_panels,
    finish_figure,
    plan_grid,
    set_common_score_axis,
    set_row_title,
    set_y_axes,
)

__all__ = [
    "MAX_PANELS",
    "MAX_UNCROWDED_SERIES",
    "PanelGrid",
    "add_colorbar",
    "annotate_cells",
    "create_panels",
    "finish_figure",
    "plan_grid",
    "set_common_score_axis",
    "set_row_title",
    "set_y_axes",
]
