"""The figure `search_progress`: each search's best score against its training time."""

import math
from functools import partial

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from analysis.figures.chart import Chart, limit_plotted_rows
from analysis.figures.layout import PanelGrid, create_panels, finish_figure, plan_grid, set_common_score_axis
from analysis.figures.search.trial_data import (
    COMPLETE,
    build_trial_data,
    describe_selection_score,
    format_search_label,
    format_selection_label,
    index_searches,
    select_trial_runs,
    summarize_first_seed,
)
from analysis.figures.series import MAX_SERIES, SeriesStyle, assign_series_styles, build_series_legend
from analysis.figures.style import GRAY, use_report_style
from analysis.findings import format_search_name
from analysis.metadata import SearchInfo
from analysis.results import StudyResults


def _build_progress_curve(results: StudyResults, search: SearchInfo) -> pd.DataFrame:
    trials, runs = build_trial_data(results, search).set_index("trial"), select_trial_runs(results, search)
    means = trials["score"].where(trials["end"] == COMPLETE)
    if not search.early_stopping or runs["seed"].nunique() == 1:
        return pd.DataFrame({"train_seconds": trials["train_seconds"].cumsum(), "best": means.cummax().ffill()})
    # The finalists train their other seeds after all trials, so the best mean is one last row, with no trial.
    first_seed = summarize_first_seed(results, runs).loc[trials.index]
    seconds, best_scores = first_seed["train_seconds"].cumsum(), first_seed["score"].cummax().ffill()
    curve = pd.DataFrame({"train_seconds": seconds, "best": math.nan, "best_first_seed": best_scores})
    last_row = {
        "train_seconds": trials["train_seconds"].sum(),
        "best": means.max(),
        "best_first_seed": best_scores.max(),
    }
    last_rows = [pd.DataFrame(last_row, pd.Index([None], dtype="Int64", name="trial"))] if means.notna().any() else []
    return pd.concat([curve, *last_rows])


def build_progress_data(results: StudyResults) -> pd.DataFrame:
    """Return a row per trial, in order: the cumulative training time, and the best score so far.

    `best` is a mean over all seeds. A search with finalists also has `best_first_seed`, the best score of one seed.
    """
    frames = []
    for search in results.searches:
        if not select_trial_runs(results, search).empty:
            curve = _build_progress_curve(results, search)
            frames.append(curve.dropna(subset=curve.columns.drop("train_seconds"), how="all").reset_index())
            frames[-1].insert(0, "search", format_search_name(results, search))
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def _select_time_unit(max_seconds: float) -> tuple[str, int]:
    """Return the unit's name and its length in seconds."""
    if max_seconds > 7200:
        return "hours", 3600
    return ("minutes", 60) if max_seconds > 180 else ("seconds", 1)


def draw_progress(
    grid: PanelGrid, labels: dict[str, str], styles: dict[str, SeriesStyle], data: pd.DataFrame, score_label: str
) -> Figure:
    unit, unit_seconds = _select_time_unit(data["train_seconds"].max())
    with use_report_style(grid.options):
        figure, (axes,), _ = create_panels(grid, 1)
        has_finalists = "best_first_seed" in data
        for name, curve in data.groupby("search", sort=False):
            times, style = curve["train_seconds"] / unit_seconds, styles[labels[str(name)]]
            scores = curve["best_first_seed" if has_finalists else "best"]
            axes.step(times, scores, where="post", markevery=(scores.diff() != 0).tolist(), **style)
            if has_finalists and curve["best"].notna().any():
                axes.scatter(times.iloc[-1], curve["best"].iloc[-1], s=70, marker="*", color=style["color"], zorder=3)
        legend_handles = build_series_legend(styles)
        if has_finalists and data["best"].notna().any():
            legend_handles["best mean over all seeds"] = Line2D([], [], ls="", marker="*", markersize=9, color=GRAY)
        axes.set(xlabel=f"Training time ({unit})", xlim=(0, None))
        set_common_score_axis([axes], [f"{score_label}, {'one seed' if has_finalists else 'best so far'}"])
        finish_figure(figure, legend_handles)
    return figure


def build_progress_charts(results: StudyResults) -> list[Chart]:
    if (data := build_progress_data(results)).empty:
        return []
    plotted_data, truncation_notice = limit_plotted_rows(data, search=MAX_SERIES)
    label = format_selection_label(results, [cell for search in results.searches for cell in search.cells])
    if "best_first_seed" in data:
        caption = (
            "The best score of a trial's first seed, against the cumulative training time of all trials. A star is the "
            "best mean over all seeds, which only the finalists train, at the end of the search."
        )
    else:
        caption = (
            "The best mean score among the trials that completed all seeds, against the cumulative training time of "
            "all trials."
        )
    caption += f" {describe_selection_score(results)}{truncation_notice}"
    searches = index_searches(results)
    labels = {name: format_search_label(results, searches[name]) for name in plotted_data["search"].unique()}
    styles = assign_series_styles(results, {text: searches[name].cells[0] for name, text in labels.items()})
    grid = plan_grid(results.options, [""], caption, legend_labels=list(styles))
    draw = partial(draw_progress, grid, labels, styles, plotted_data, label)
    return [Chart("search_progress", "Search progress", grid.caption, data, draw)]
