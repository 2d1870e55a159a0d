"""Curves of score against one setting: the data and drawing that the axis and sensitivity figures share."""

import math

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from analysis.comparison.statistics import compute_critical_value
from analysis.figures.axis_scale import AxisScale
from analysis.figures.series import SeriesStyle, assign_series_styles
from analysis.figures.style import GRAY
from analysis.results import StudyResults

# The t-interval of two seeds extends nine standard deviations to each side, so their error bar is their range instead.
MIN_INTERVAL_SEEDS = 3
MAX_SERIES_WITH_SEEDS = 4  # with more lines in a panel, the points of individual seeds would hide them
# The lines of a panel are offset horizontally, so that their error bars do not overlap. These are fractions of the
# smallest spacing on the x axis.
MAX_OFFSET_STEP, MAX_OFFSET_RANGE = 0.07, 0.45


def build_point_data(results: StudyResults, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the score's `mean` and `std`, and each seed's score as `seed_N`, for `rows` of the summary.

    `low` and `high` are the bounds of the mean's 95% t-interval.
    """
    column, configurations = results.get_score_column(), rows["configuration"]
    statistics = {
        "configuration": configurations,
        "metric": rows["metric"],
        "mean": rows[f"{column}_mean"],
        "std": rows[f"{column}_std"],
        "diverged": results.incomplete_labels[configurations].str.endswith("diverged").set_axis(rows.index),
    }
    seed_scores = results.get_seed_scores().loc[configurations].add_prefix("seed_").set_axis(rows.index)
    low, high = compute_interval(results, statistics["mean"], statistics["std"])
    return pd.DataFrame(statistics).join(seed_scores).assign(low=low, high=high)


def compute_interval(results: StudyResults, means: pd.Series, stds: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return the bounds of the 95% t-intervals of means over the reported seeds. They are NaN for one seed."""
    seed_count = len(results.metadata.seeds)
    half_widths = stds * compute_critical_value(seed_count) / math.sqrt(seed_count)
    return means - half_widths, means + half_widths


def describe_error_bars(results: StudyResults) -> str:
    """Return the start of a sentence that specifies the points and their error bars."""
    if (seed_count := len(results.metadata.seeds)) == 1:
        return "Scores of one seed"
    return f"Mean and {'95% t-interval' if seed_count >= MIN_INTERVAL_SEEDS else 'range'} of {seed_count} seeds"


def build_curve_caption(results: StudyResults, styles: dict[str, SeriesStyle]) -> str:
    caption = f"{describe_error_bars(results)}, on {results.describe_evaluation()}."
    if len(results.metadata.seeds) > 1 and should_plot_seeds(styles):
        caption += " Faint points are individual seeds."
    return caption


def should_plot_seeds(styles: dict[str, SeriesStyle]) -> bool:
    return len(styles) <= MAX_SERIES_WITH_SEEDS


def assign_curve_styles(results: StudyResults, data: pd.DataFrame) -> dict[str, SeriesStyle]:
    """Return the style of each `series_label`."""
    rows = data.drop_duplicates("series_label")
    cells = results.summary["cell"][rows["configuration"]]
    return assign_series_styles(results, dict(zip(rows["series_label"], cells, strict=True)))


def compute_offsets(names: list[str]) -> dict[str, float]:
    """Return each line's `offset` for `AxisScale.compute_positions`."""
    step = min(MAX_OFFSET_STEP, MAX_OFFSET_RANGE / len(names))
    return {name: (index - (len(names) - 1) / 2) * step for index, name in enumerate(names)}


def draw_curve(
    axes: Axes, curve: pd.DataFrame, scale: AxisScale, style: SeriesStyle, offset: float, *, with_seeds: bool
) -> None:
    """Plot `curve`, which has the columns of `build_point_data` and a `value` column for the x axis."""
    positions = scale.compute_positions(curve["value"].tolist(), offset)
    order, seed_scores = np.argsort(positions, kind="stable"), curve.filter(regex="^seed_").to_numpy()
    if with_seeds and (seed_count := seed_scores.shape[1]) > 1:
        xs, ys = positions[order].repeat(seed_count), seed_scores[order].ravel()
        axes.plot(xs, ys, "o", color=style["color"], alpha=0.3, markersize=2.8, markeredgewidth=0)
    means, stds, highs = (curve[name].to_numpy(float)[order] for name in ("mean", "std", "high"))
    half_widths = highs - means if seed_scores.shape[1] >= MIN_INTERVAL_SEEDS else stds / math.sqrt(2)
    line_style = style if scale.is_numeric else style | {"linestyle": ""}
    axes.errorbar(positions[order], means, half_widths, elinewidth=0.7, capsize=0, **line_style)


def draw_diverged_points(
    axes: Axes, data: pd.DataFrame, scale: AxisScale, styles: dict[str, SeriesStyle]
) -> dict[str, Artist]:
    """Plot a cross at the bottom of the panel for each diverged point. Return its legend handle, if there is one."""
    curves = data[data["diverged"]].groupby("series_label", sort=False)
    for index, (name, curve) in enumerate(curves):
        xs = scale.compute_positions(curve["value"].tolist())
        heights = [0.04 + 0.06 * index] * len(xs)  # fractions of the panel
        color = styles[str(name)]["color"]
        axes.plot(xs, heights, "x", color=color, transform=axes.get_xaxis_transform(), scaley=False)
    return {"diverged": Line2D([], [], marker="x", ls="", color=GRAY)} if len(curves) else {}
