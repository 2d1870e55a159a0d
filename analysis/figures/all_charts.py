"""The list of the figures in a report."""

from itertools import combinations

from analysis.figures.axis import build_axis_charts, list_numeric_axes
from analysis.figures.best_run import build_confusion_charts, build_loss_charts, build_unknown_score_charts
from analysis.figures.chart import Chart
from analysis.figures.comparison import build_comparison_charts
from analysis.figures.heat_map import build_heat_map_charts
from analysis.figures.learning_curves import build_learning_curve_charts
from analysis.figures.search.importance import build_importance_charts
from analysis.figures.search.progress import build_progress_charts
from analysis.figures.search.trials import build_trials_charts
from analysis.figures.sensitivity import build_sensitivity_charts
from analysis.results import StudyResults

# These limits keep a large study's report fast. `study.figures` can draw the omitted figures.
MAX_CHARTS_PER_TYPE = 3  # of axis figures other than the batch size's, and of heat maps
MAX_TRIALS_CHARTS = 6
MAX_SENSITIVITY_PANELS = 96  # eight settings on each of twelve tasks


def build_all_charts(results: StudyResults) -> list[Chart]:
    """Return the figures that the study has data for, in the order of the report page.

    To add a figure, write a function that returns a `Chart` for each of its pages, and call it in the list below.
    The report then shows it on the page, and writes its PNG, PDF and CSV files.
    """
    axis_names = list_numeric_axes(results.metadata)
    other_axis_names = [name for name in axis_names if name != "batch_size"][:MAX_CHARTS_PER_TYPE]
    axis_pairs = list(combinations(axis_names, 2))[:MAX_CHARTS_PER_TYPE]
    search_numbers = range(1, min(len(results.searches), MAX_TRIALS_CHARTS) + 1)
    figure_pages = [
        build_axis_charts(results, "batch_size"),
        *(build_axis_charts(results, name) for name in other_axis_names),
        *(build_heat_map_charts(results, *pair) for pair in axis_pairs),
        build_sensitivity_charts(results, MAX_SENSITIVITY_PANELS),
        build_comparison_charts(results),
        build_progress_charts(results),
        *(build_trials_charts(results, number) for number in search_numbers),
        build_importance_charts(results),
        build_learning_curve_charts(results),
        build_loss_charts(results),
        build_unknown_score_charts(results),
        build_confusion_charts(results),
    ]
    return [chart for pages in figure_pages for chart in pages]
