"""The legend below a figure's panels, in as many columns as fit its width."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from analysis.figures.text import compute_line_height, get_font_size, measure_text, wrap_text

# In units of the font size. A handle is long enough to show its line's dash pattern.
SPACING: dict[str, Any] = {
    "handlelength": 3.0,
    "handletextpad": 0.5,
    "columnspacing": 1.2,
    "labelspacing": 0.3,
    "borderpad": 0.2,
    "borderaxespad": 0.2,
}
MARGIN_INCHES = 0.2
MAX_LABEL_LINES, MAX_SENTENCE_LINES = 3, 6


@dataclass(frozen=True)
class LegendLayout:
    """A legend's wrapped texts, and its size."""

    labels: list[str]
    legend_title: str  # it is displayed above the entries
    column_count: int
    height: float  # in inches


def plan_legend(labels: Sequence[str], legend_title: str, figure_width: float) -> LegendLayout:
    if not labels:
        return LegendLayout([], "", 1, 0)
    size, width = get_font_size("legend.fontsize"), figure_width - MARGIN_INCHES
    handle_width = (SPACING["handlelength"] + SPACING["handletextpad"]) * size / 72
    column_spacing = SPACING["columnspacing"] * size / 72
    labels = [wrap_text(label, width - handle_width, size, max_lines=MAX_LABEL_LINES) for label in labels]
    entry_widths = np.array([measure_text(label, size) + handle_width + column_spacing for label in labels])
    # The fewest rows that fit, with the columns filled as matplotlib fills them.
    column_counts = (math.ceil(len(labels) / row_count) for row_count in range(1, len(labels) + 1))
    column_count = next(
        (
            count
            for count in column_counts
            if sum(column.max() for column in np.array_split(entry_widths, count)) <= width + column_spacing
        ),
        1,
    )
    line_height, row_spacing = compute_line_height(size), SPACING["labelspacing"] * size / 72
    entry_heights = np.array([len(label.splitlines()) * line_height + row_spacing for label in labels])
    if measure_text(legend_title, size) > width:
        legend_title = _wrap_sentences(legend_title, width, size)
    height = max(column.sum() for column in np.array_split(entry_heights, column_count))
    return LegendLayout(labels, legend_title, column_count, 0.1 + height + len(legend_title.splitlines()) * line_height)


def _wrap_sentences(legend_title: str, width: float, size: float) -> str:
    """Wrap `legend_title`, starting a new line for each sentence that does not fit on the current one."""
    lines: list[str] = []
    for sentence in re.split(r"(?<=\.) ", legend_title):
        if lines and "\n" not in lines[-1] and measure_text(f"{lines[-1]} {sentence}", size) <= width:
            lines[-1] += f" {sentence}"
        else:
            lines.append(wrap_text(sentence, width, size, max_lines=MAX_SENTENCE_LINES))
    return "\n".join(lines)


def add_legend(figure: Figure, handles: Mapping[str, Artist], legend_title: str) -> float:
    """Add a legend of `handles`, by label, and return its height in inches."""
    layout = plan_legend(list(handles), legend_title, figure.get_figwidth())
    # The labels are set afterwards, because `legend` omits an entry whose label starts with an underscore.
    legend = figure.legend(
        list(handles.values()),
        ["."] * len(handles),
        loc="outside lower center",
        ncols=layout.column_count,
        title=layout.legend_title,
        numpoints=1,
        **SPACING,
    )
    legend.get_title().set_multialignment("center")
    for text, label in zip(legend.get_texts(), layout.labels, strict=True):
        text.set_text(label)
    return layout.height
