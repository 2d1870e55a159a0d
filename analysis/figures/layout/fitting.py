"""Fits a figure's texts to its panels: fallback fonts, wrapped titles and labels, and spaced tick labels."""

import math
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator

from analysis.figures.fonts import find_fallback_families
from analysis.figures.style import StyledFigure
from analysis.figures.text import get_font_size, measure_text, wrap_text

OVERHANG_INCHES = 0.04  # by which a title or an axis label may be longer than its panel
TICK_LABEL_GAP_INCHES = 0.025
ROW_TITLE_ID = "row_title"  # the `gid` of a title that may extend over the other panels of its row
TICK_LABEL_HEIGHT = 1.1  # relative to the font size


def apply_fallback_fonts(figure: StyledFigure) -> None:
    """Add installed fonts for the characters that the style's font does not have, and record those that none has."""
    texts = [*figure.texts, *(text for legend in figure.legends for text in (legend.get_title(), *legend.get_texts()))]
    strings = []
    for axes in figure.axes:
        texts += [*_list_titles(axes), *axes.texts, axes.xaxis.label, axes.yaxis.label]
        for axis in (axes.xaxis, axes.yaxis):
            if isinstance(axis.get_major_locator(), FixedLocator):  # other tick labels are numbers
                strings += axis.get_major_formatter().format_ticks(list(axis.get_majorticklocs()))
    families = matplotlib.rcParams["font.family"]
    characters = "".join([*strings, *(text.get_text() for text in texts)])
    fallbacks, figure.missing_characters = find_fallback_families(characters, families)
    if fallbacks:
        for text in figure.findobj(Text):
            text.set_fontfamily([*families, *fallbacks])


def enable_math_text(figure: StyledFigure) -> None:
    """Let later edits use formulas, which a logarithmic axis needs too. Existing texts with a `$` remain literal."""
    for axes in figure.axes:
        text_groups = [[text] for text in (*_list_titles(axes), axes.xaxis.label, axes.yaxis.label)]
        for axis in (axes.xaxis, axes.yaxis):  # the ticks of an axis exchange their texts if its limits change
            ticks = (*axis.majorTicks, *axis.minorTicks)
            text_groups.append([label for tick in ticks for label in (tick.label1, tick.label2)])
        for texts in text_groups:
            if not any("$" in text.get_text() for text in texts):
                for text in texts:
                    text.set_parse_math(True)


def list_axes_labels(axes: Axes) -> list[Text]:
    """Return its titles and axis labels that are not empty, and that must fit the panel."""
    texts = (*_list_titles(axes), axes.xaxis.label, axes.yaxis.label)
    return [text for text in texts if text.get_text() and text.get_gid() != ROW_TITLE_ID]


def wrap_labels(axes: Axes, unwrapped_texts: dict[Text, str], width: float, height: float) -> bool:
    """Wrap the titles and axis labels that are longer than a panel of that size. Return whether any changed."""
    has_changed = False
    for text in list_axes_labels(axes):
        length = (height if text is axes.yaxis.label else width) + OVERHANG_INCHES
        size, weight = float(text.get_fontsize()), text.get_fontweight()
        if measure_text(text.get_text(), size, weight) > length:
            previous_text = text.get_text()
            text.set_text(wrap_text(unwrapped_texts[text], length, size, weight))
            has_changed |= text.get_text() != previous_text
    return has_changed


def fit_tick_labels(axis: Axis, inches: float) -> bool:
    """If the tick labels overlap, rotate them if they are names, or else omit ticks. Return whether any changed.

    `inches` is the length of the axis. The last tick is retained, because it is the unknown class of a matrix.
    """
    (first_tick,) = axis.get_major_ticks(1)
    if not axis.get_visible() or not first_tick.label1.get_visible():
        return False
    locations = np.asarray(axis.get_majorticklocs(), float)
    labels = np.array(axis.get_major_formatter().format_ticks(list(locations)), object)
    start, stop = axis.get_transform().transform(np.asarray(axis.get_view_interval(), float))
    positions = inches * (axis.get_transform().transform(locations) - start) / (stop - start)
    is_visible = (positions > -1e-6) & (positions < inches + 1e-6)
    locations, labels, positions = locations[is_visible], labels[is_visible], positions[is_visible]
    size = float(first_tick.label1.get_fontsize())
    is_along_axis = (axis is axis.axes.xaxis) == (first_tick.label1.get_rotation() == 0)
    if is_along_axis:
        lengths = np.array([measure_text(label, size) + TICK_LABEL_GAP_INCHES for label in labels])
    else:
        lengths = np.array([(label.count("\n") + 1) * TICK_LABEL_HEIGHT * size / 72 for label in labels])

    def can_fit(indices: np.ndarray) -> bool:
        return bool((np.abs(np.diff(positions[indices])) >= (lengths[indices][1:] + lengths[indices][:-1]) / 2).all())

    indices = np.arange(len(labels))
    if can_fit(indices):
        return False
    if is_along_axis and not all(map(_is_numeric_label, labels)):
        axis.set_tick_params(labelrotation=90)
        return True
    indices = next(filter(can_fit, (indices[::-stride][::-1] for stride in range(2, len(labels) + 1))))
    axis.set_ticks(locations[indices], list(labels[indices]))
    return True


def annotate_cells(axes: Axes, annotations: Sequence[tuple[int, int, str, str]]) -> None:
    """Write each (column, row, text, color) into a matrix of unit cells, if all fit. Call it after `finish_figure`."""
    size = get_font_size("xtick.labelsize")
    cell_width, cell_height = np.divide(axes.bbox.size, np.abs(axes.viewLim.size)) / axes.figure.dpi
    text_width = max((measure_text(text, size) for _, _, text, _ in annotations), default=0)
    if text_width + 0.01 <= cell_width and TICK_LABEL_HEIGHT * size / 72 <= cell_height:
        for column, row, text, color in annotations:
            axes.text(column, row, text, ha="center", va="center", color=color, fontsize=size, in_layout=False)


def _list_titles(axes: Axes) -> list[Text]:
    annotations = set(axes.texts)
    return [child for child in axes.get_children() if isinstance(child, Text) and child not in annotations]


def _is_numeric_label(label: str) -> bool:
    try:
        return math.isfinite(float(label.replace("−", "-")))
    except ValueError:
        return False
