"""The color, marker and line style of each method, which are the same in every figure."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.lines import Line2D

from analysis.display.names import PUBLISHED_METHOD_NAMES
from analysis.results import StudyResults

SeriesStyle = dict[str, Any]  # keyword arguments of `Axes.plot`

MAX_SERIES = 12
# The colorblind-safe palette of Okabe and Ito without its yellow, followed by colors of Paul Tol.
COLORS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#332288", "#882255", "#999933", "#44AA99", "#AA4499", "#117733", "#CC6677", "#777777", "#663333", "#6699CC"),
)
# The three lengths have no common divisor, so that a combination does not repeat.
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", "p", ">", "h", "d", "H")
LINE_STYLES = (
    *("-", (0, (4, 1.5)), (0, (5, 1.2, 1, 1.2)), (0, (2, 1.2))),
    *((0, (8, 1.5)), (0, (4, 1, 1, 1, 1, 1)), (0, (1, 1.2)), (0, (6, 1.2, 2.5, 1.2))),
)
FILL_STYLES = ("full", "none", "left", "top", "right")


def get_series_style(index: int) -> SeriesStyle:
    return {
        "color": COLORS[index % len(COLORS)],
        "marker": MARKERS[index % len(MARKERS)],
        "linestyle": LINE_STYLES[index % len(LINE_STYLES)],
        "fillstyle": FILL_STYLES[0],
    }


def assign_series_styles(results: StudyResults, series_cells: Mapping[Any, int]) -> dict[Any, SeriesStyle]:
    """Return a style for each series of a figure. `series_cells` has one of the cells of each series.

    Several series of one variant have its color and marker, and differ in line style and marker fill. If the study
    has only one variant, there is no other method to confuse them with, so they differ in color and marker too.
    """
    variant_indices = _assign_variant_indices(results)
    free_indices = _iter_free_indices(set(variant_indices.values()))
    repeat_counts: Counter[str] = Counter()
    indices = {}
    for name, cell in series_cells.items():
        variant = results.metadata.cells[cell].variant
        if repeat_counts[variant] and len(variant_indices) == 1:
            indices[name] = (next(free_indices), 0)
        else:
            indices[name] = (variant_indices[variant], repeat_counts[variant])
        repeat_counts[variant] += 1
    custom_colors = _assign_custom_colors(results, [*variant_indices.values(), *(pair[0] for pair in indices.values())])
    styles = {name: get_series_style(index) for name, (index, _) in indices.items()}
    for name, (index, repeat) in indices.items():
        styles[name]["color"] = custom_colors.get(index, styles[name]["color"])
        styles[name]["linestyle"] = LINE_STYLES[(index + repeat) % len(LINE_STYLES)]
        styles[name]["fillstyle"] = FILL_STYLES[repeat % len(FILL_STYLES)]
    return styles


def build_series_legend(styles: Mapping[str, SeriesStyle]) -> dict[str, Artist]:
    return {name: Line2D([], [], **style) for name, style in styles.items()}


def _assign_variant_indices(results: StudyResults) -> dict[str, int]:
    """A built-in method's first variant has the method's fixed index. The other variants have the unused indices."""
    variant_methods = {cell.variant: cell.method for cell in results.metadata.cells}
    indices: dict[str, int] = {}
    for index, method in enumerate(PUBLISHED_METHOD_NAMES):
        if variants := [variant for variant, name in variant_methods.items() if name == method]:
            indices[method if method in variants else variants[0]] = index
    free_indices = _iter_free_indices(set(indices.values()))
    return {variant: indices[variant] if variant in indices else next(free_indices) for variant in variant_methods}


def _iter_free_indices(used_indices: set[int]) -> Iterator[int]:
    return (index for index in count() if index not in used_indices)


def _assign_custom_colors(results: StudyResults, indices: list[int]) -> dict[int, Any]:
    """Return the colors of the `axes.prop_cycle` of `report.style`, in the order of `indices`, if it has any."""
    if "axes.prop_cycle" not in results.options.style:
        return {}
    cycle = matplotlib.RcParams({"axes.prop_cycle": results.options.style["axes.prop_cycle"]})["axes.prop_cycle"]
    colors = cycle.by_key().get("color", COLORS)
    return {index: colors[rank % len(colors)] for rank, index in enumerate(dict.fromkeys(indices))}
