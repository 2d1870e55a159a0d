"""The report's figures as matplotlib figures, to modify and save. These functions write no file.

`folder` is a study's output directory. If `metric` is specified, it is plotted instead of the study's metric. `width`
is `"column"`, `"page"` or inches, and replaces `report.width`. A figure that is too tall for a paper has several
pages, and `page` starts at 1. A function raises `InputError` if the study has no data for its figure.
"""

import warnings

from matplotlib.figure import Figure

from analysis.figures.axis import build_axis_charts, list_numeric_axes
from analysis.figures.best_run import build_confusion_charts, build_loss_charts, build_unknown_score_charts
from analysis.figures.chart import Chart
from analysis.figures.comparison import build_comparison_charts
from analysis.figures.fonts import describe_missing_glyphs
from analysis.figures.heat_map import build_heat_map_charts
from analysis.figures.learning_curves import build_learning_curve_charts
from analysis.figures.search.importance import MIN_IMPORTANCE_TRIALS, MIN_TRIALS_PER_SETTING, build_importance_charts
from analysis.figures.search.progress import build_progress_charts
from analysis.figures.search.trials import build_trials_charts
from analysis.figures.sensitivity import build_sensitivity_charts
from analysis.results import StudyResults
from study.config.arguments.locations import DirectoryArgument, resolve_study_directory
from study.config.report_options import override_width
from study.reporting.snapshot import StudySnapshot
from study.storage.store import StoreReader
from trainables.errors import InputError, format_suggestion

Width = str | float | None


def batch_size(folder: DirectoryArgument, *, metric: str | None = None, width: Width = None, page: int = 1) -> Figure:
    """Plot score against batch size, with a panel per task, a line per method, and the paired gains below."""
    charts = build_axis_charts(_load_results(folder, width, metric), "batch_size")
    return _draw_page(charts, page, "batch_size in `grid` or in `sensitivity`")


def axis(
    folder: DirectoryArgument, name: str, *, metric: str | None = None, width: Width = None, page: int = 1
) -> Figure:
    """Plot score against the numeric grid axis `name`, in the layout of `batch_size`."""
    charts = build_axis_charts(_load_results(folder, width, metric, name), name)
    return _draw_page(charts, page, "a configuration that has scores")


def heat_map(
    folder: DirectoryArgument, across: str, up: str, *, metric: str | None = None, width: Width = None, page: int = 1
) -> Figure:
    """Plot score over two numeric grid axes: `across` on the x axis and `up` on the y axis."""
    charts = build_heat_map_charts(_load_results(folder, width, metric, across, up), across, up)
    return _draw_page(charts, page, "a configuration that has scores")


def sensitivity(folder: DirectoryArgument, *, metric: str | None = None, width: Width = None, page: int = 1) -> Figure:
    """Plot score against each setting under `sensitivity`, marking its default and its best value."""
    charts = build_sensitivity_charts(_load_results(folder, width, metric))
    return _draw_page(charts, page, "a `sensitivity` block whose runs have started")


def comparison(folder: DirectoryArgument, *, metric: str | None = None, width: Width = None, page: int = 1) -> Figure:
    """Plot each method's mean rank over the tasks, and its difference to the other methods."""
    charts = build_comparison_charts(_load_results(folder, width, metric))
    return _draw_page(charts, page, "two methods with complete scores on a labeled task")


def search_progress(folder: DirectoryArgument, *, width: Width = None) -> Figure:
    """Plot each search's best score against its cumulative training time."""
    return _draw_page(build_progress_charts(_load_results(folder, width)), 1, "a search with a complete trial")


def search_trials(folder: DirectoryArgument, number: int = 1, *, width: Width = None, page: int = 1) -> Figure:
    """Plot one search's trial scores against each setting. `number` starts at 1, and follows the grid's order."""
    results = _load_results(folder, width)
    charts = build_trials_charts(results, number) if 1 <= number <= len(results.searches) else []
    return _draw_page(charts, page, f"a search number {number} with a scored trial")


def search_importance(folder: DirectoryArgument, *, width: Width = None, page: int = 1) -> Figure:
    """Plot the importance of each searched setting, estimated by Optuna's PED-ANOVA."""
    return _draw_page(
        build_importance_charts(_load_results(folder, width)),
        page,
        f"a search of {MIN_IMPORTANCE_TRIALS} trials or more, with at least {MIN_TRIALS_PER_SETTING} per setting",
    )


def learning_curves(
    folder: DirectoryArgument, *, metric: str | None = None, width: Width = None, page: int = 1
) -> Figure:
    """Plot score against the training step, with a panel per task and a line per cell."""
    charts = build_learning_curve_charts(_load_results(folder, width, metric))
    return _draw_page(charts, page, "a complete configuration whose runs were scored before their last step")


def losses(folder: DirectoryArgument, page: int = 1, *, width: Width = None) -> Figure:
    """Plot each exported configuration's loss terms against the step. A page has up to 12 panels."""
    return _draw_page(build_loss_charts(_load_results(folder, width)), page, "a configuration to export")


def unknown_scores(folder: DirectoryArgument, page: int = 1, *, width: Width = None) -> Figure:
    """Plot each exported configuration's unknown scores for known and unknown images, with its threshold."""
    return _draw_page(build_unknown_score_charts(_load_results(folder, width)), page, "a configuration to export")


def confusion(folder: DirectoryArgument, page: int = 1, *, width: Width = None) -> Figure:
    """Plot each exported configuration's confusion matrix."""
    charts = build_confusion_charts(_load_results(folder, width))
    return _draw_page(charts, page, "a configuration to export, and target labels")


def _load_results(
    directory: DirectoryArgument, width: Width, metric: str | None = None, *required_axes: str
) -> StudyResults:
    results = StudySnapshot(StoreReader(resolve_study_directory(directory))).get_results(metric)
    numeric_axes = list_numeric_axes(results.metadata)
    for name in required_axes:
        if name not in numeric_axes:
            raise InputError(f"{name} is not a numeric axis of the grid{format_suggestion(name, numeric_axes)}")
    return override_width(results, width)


def _draw_page(charts: list[Chart], page: int, requirement: str) -> Figure:
    if not charts:
        raise InputError(f"this figure needs {requirement}")
    if page not in range(1, len(charts) + 1):
        raise InputError(f"page is {page!r}, but it should be from 1 to {len(charts)}")
    figure = charts[int(page) - 1].figure
    for message in describe_missing_glyphs([figure]):
        warnings.warn(message, stacklevel=3)
    return figure
