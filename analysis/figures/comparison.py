"""The figure `comparison_figure`: each method's mean rank, and its difference to the other methods."""

from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from analysis.comparison.scores import MethodScores, collect_method_scores
from analysis.comparison.statistics import compare_with_others
from analysis.comparison.tables import describe_intervals
from analysis.figures.chart import Chart, build_paged_charts
from analysis.figures.layout import create_panels, finish_figure, plan_grid
from analysis.figures.series import assign_series_styles
from analysis.figures.style import GRAY, use_report_style
from analysis.figures.text import wrap_text
from analysis.results import StudyResults

MAX_METHODS_PER_PAGE = 16
LABEL_WIDTH_FRACTION = 0.38  # of the figure's width
LINE_HEIGHT, ROW_GAP = 0.125, 0.08  # in inches


def build_comparison_charts(results: StudyResults) -> list[Chart]:
    scores = collect_method_scores(results)
    if scores is None or len(scores.compared_methods) < 2:
        return []
    data = compare_with_others(scores.values)
    data.insert(0, "method", scores.compared_methods)
    caption = (
        "Each method's mean rank, where 1 is the best, and its score minus the mean of the other methods. "
        f"{scores.description}{describe_intervals(scores)}"
    )
    if scores.missing_task_counts:
        caption += " Methods that lack the score of any seed are omitted."
    pages = [data[start : start + MAX_METHODS_PER_PAGE] for start in range(0, len(data), MAX_METHODS_PER_PAGE)]
    draw = partial(_draw_comparison, results, scores, caption)
    caption += results.options.names.describe_class_split([caption])  # `plan_grid` adds it in `draw`
    return build_paged_charts("comparison_figure", "Comparison of methods", caption, data, pages, draw)


def _draw_comparison(results: StudyResults, scores: MethodScores, caption: str, data: pd.DataFrame) -> Figure:
    options, method_count = results.options, len(scores.compared_methods)
    styles = assign_series_styles(results, scores.method_cells)
    with use_report_style(options):
        names = [options.names.get_variant_name(scores.method_cells[method]) for method in data["method"]]
        labels = [wrap_text(name, LABEL_WIDTH_FRACTION * options.width) for name in names]
        row_height = ROW_GAP + LINE_HEIGHT * max(len(label.splitlines()) for label in labels)
        grid = plan_grid(options, ["", ""], caption, min_width=0.5, height=max(row_height * len(data), 0.6))
        figure, (rank_axes, difference_axes), _ = create_panels(grid, 2)
        for position, row in enumerate(data.to_dict("records")):
            style = styles[row["method"]]
            rank_axes.plot(row["mean_rank"], position, **style)
            difference_axes.plot([row["low"], row["high"]], [position, position], color=style["color"])
            difference_axes.plot(row["difference"], position, **style)
        for axes in (rank_axes, difference_axes):
            axes.set_yticks(range(len(data)), labels)
            axes.set_ylim(len(data) - 0.5, -0.5)
        margin = 0.08 * method_count
        rank_axes.set(xlabel="Mean rank", xlim=(1 - margin, method_count + margin))
        rank_axes.set_xticks(range(1, method_count + 1, 1 + (method_count - 1) // 8))
        difference_axes.axvline(0, color=GRAY, linewidth=0.6, zorder=1)
        difference_axes.set_xlabel("Difference to the others (points)")
        difference_axes.tick_params(left=False, labelleft=False)
        finish_figure(figure)
    return figure
