"""The figures `search_trials_N`: one search's trial scores against each setting."""

import json
from dataclasses import replace
from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from analysis.figures.axis_scale import AxisScale
from analysis.figures.chart import Chart, build_paged_charts
from analysis.figures.layout import PanelGrid, create_panels, finish_figure, plan_grid, set_common_score_axis
from analysis.figures.search.trial_data import (
    COMPLETE,
    DIVERGED,
    STOPPED_AFTER_SEED,
    STOPPED_IN_SEED,
    UNDECIDED,
    build_trial_data,
    describe_selection_score,
    format_search_label,
    format_selection_label,
)
from analysis.figures.sensitivity import RING_STYLE, sort_settings
from analysis.figures.series import COLORS
from analysis.figures.style import GRAY, use_report_style
from analysis.metadata import SearchInfo
from analysis.results import StudyResults

# The legend label and the marker style of the trials that have a score, by `end`.
TRIAL_STYLES: dict[str, tuple[str, dict[str, Any]]] = {
    COMPLETE: ("completed all seeds", {"marker": "o", "color": COLORS[0]}),
    STOPPED_AFTER_SEED: ("stopped after one seed", {"marker": "s", "color": COLORS[4], "fillstyle": "none"}),
    UNDECIDED: ("undecided after one seed", {"marker": "D", "color": COLORS[2], "fillstyle": "none"}),
    STOPPED_IN_SEED: ("stopped during first seed", {"marker": "v", "color": "#999999", "fillstyle": "none"}),
}


def draw_trials(
    results: StudyResults, grid: PanelGrid, search: SearchInfo, settings: list[str], data: pd.DataFrame
) -> Figure:
    with use_report_style(results.options):
        figure, panels, _ = create_panels(grid, len(settings))
        legend_handles: dict[str, Artist] = {}
        for axes, name in zip(panels, settings, strict=True):
            trials, distribution = data.dropna(subset=name), json.loads(search.ranges[name])["attributes"]
            bounds = [distribution[key] for key in ("low", "high") if key in distribution] or distribution["choices"]
            prefer_log = distribution.get("log", results.metadata.settings[name].log)
            scale = AxisScale([*bounds, *trials[name].tolist()], prefer_log)
            scale.configure_x_axis(axes, results.options.names.get_value_name)
            trials = trials.assign(_x=scale.compute_positions(trials[name].tolist()))
            for end_state, (label, style) in TRIAL_STYLES.items():
                if len(points := trials[trials["end"] == end_state]):
                    (legend_handles[label],) = axes.plot(points["_x"], points["score"], ls="", markersize=3.5, **style)
            if len(points := trials[trials["end"] == DIVERGED]):
                # They have no score, so they are plotted at a fixed fraction of the panel's height.
                heights, transform = [0.04] * len(points), axes.get_xaxis_transform()
                (legend_handles["diverged"],) = axes.plot(
                    points["_x"], heights, "x", transform=transform, scaley=False, color=COLORS[1]
                )
            if len(points := trials[trials["winner"]]):
                (legend_handles["best trial"],) = axes.plot(points["_x"], points["score"], color=GRAY, **RING_STYLE)
            axes.set_xlabel(results.options.names.get_setting_label(name))
        set_common_score_axis(panels, [format_selection_label(results, search.cells)] * len(panels))
        finish_figure(figure, legend_handles)
    return figure


def build_trials_charts(results: StudyResults, number: int) -> list[Chart]:
    """Return the figure of one search's trials. `number` starts at 1."""
    search = results.searches[number - 1]
    data = build_trial_data(results, search)
    if data["score"].isna().all():
        return []
    caption = (
        "Each trial's last score against each searched setting; the other settings also differ between the points. "
        f"{describe_selection_score(results)}"
    )
    if search.early_stopping:
        caption += " A trial that was stopped during its first seed has fewer steps, so its score is not comparable."
    settings, title = sort_settings(list(search.ranges)), f"Trials: {format_search_label(results, search)}"
    grid = plan_grid(
        results.options, [""] * len(settings), caption, legend_labels=[label for label, _ in TRIAL_STYLES.values()]
    )
    pages = grid.split_pages(pd.DataFrame({"setting": settings}), "setting")
    charts = build_paged_charts(
        f"search_trials_{number}",
        title,
        grid.caption,
        None,
        pages,
        lambda page: draw_trials(results, grid, search, page["setting"].tolist(), data),
    )
    return [replace(chart, data=data) for chart in charts]
