"""The figure of each reported configuration's score on the target against the training step."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.figures.chart import Chart, build_paged_charts, limit_plotted_rows
from analysis.figures.layout import create_panels, finish_figure, plan_grid, set_common_score_axis
from analysis.figures.series import MAX_SERIES, SeriesStyle, assign_series_styles, build_series_legend
from analysis.figures.style import use_report_style
from analysis.results import StudyResults, format_metric_label

MAX_TASKS = 24
MAX_UNCROWDED_BANDS = 4  # with more, the bands are lighter, so that they hide no line
BAND_ALPHA, CROWDED_BAND_ALPHA = 0.15, 0.08


def build_learning_curve_charts(results: StudyResults) -> list[Chart]:
    """Return a panel per task and a line per cell, or no chart if no run was scored before its last step."""
    rows = _list_configurations(results)
    plotted_rows, _ = limit_plotted_rows(rows, task=MAX_TASKS, series=MAX_SERIES)
    data = _average_curves(results, plotted_rows)
    if data["subsample_size"].isna().all():
        return []
    names = results.options.names
    labels = {
        cell: names.format_series_name(cell) + results.format_tuning_suffix(cell) for cell in data["cell"].unique()
    }
    styles = assign_series_styles(results, {label: cell for cell, label in labels.items()})
    titles = {task: names.get_task_name(task) for task in data["task"]}
    caption = _build_caption(results, data)
    if len(plotted_rows) < len(rows):
        caption += " Only the first panels and lines are plotted; curves.csv contains every run."
    grid = plan_grid(results.options, list(titles.values()), caption, legend_labels=list(styles))

    def draw_page(page_data: pd.DataFrame) -> Figure:
        with use_report_style(results.options):
            tasks = page_data.groupby("task", sort=False)
            figure, panels, _ = create_panels(grid, len(tasks))
            for axes, (task, task_data) in zip(panels, tasks, strict=True):
                _draw_panel(axes, task_data, {cell: styles[label] for cell, label in labels.items()})
                axes.set_title(titles[task])
            set_common_score_axis(
                panels, [format_metric_label(task_data["metric"]) for _, task_data in tasks], groups=range(len(panels))
            )
            finish_figure(figure, build_series_legend(styles))
        return figure

    return build_paged_charts(
        "learning_curves", "Learning curves", grid.caption, data, grid.split_pages(data, "task"), draw_page
    )


def _list_configurations(results: StudyResults) -> pd.DataFrame:
    """Return one configuration of each cell whose seeds are complete: the tuned one if it has one."""
    summary, metadata = results.reported_summary, results.metadata
    summary = summary[summary[f"{results.get_score_column()}_mean"].notna()]
    is_tuned = summary["cell"].isin(summary.loc[summary["phase"] == "confirm", "cell"])
    rows = summary.loc[~is_tuned | (summary["phase"] == "confirm"), ["configuration", "cell", "phase", "metric"]]
    return rows.assign(
        task=[metadata.cells[cell].task for cell in rows["cell"]],
        series=[metadata.format_series_name(cell) for cell in rows["cell"]],
    )


def _average_curves(results: StudyResults, rows: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` with the `mean` and `std` over seeds, at each step that every seed has a score for."""
    runs = results.planned_runs
    curves = results.load_curves(runs[runs["configuration"].isin(rows["configuration"])])
    column = results.get_score_column()
    statistics = curves.groupby(["configuration", "step"], as_index=False).agg(
        mean=(column, "mean"), std=(column, "std"), seeds=(column, "count"), subsample_size=("subsample_size", "min")
    )
    return rows.merge(statistics[statistics["seeds"] == len(results.metadata.seeds)], on="configuration")


def _draw_panel(axes: Axes, data: pd.DataFrame, cell_styles: dict[int, SeriesStyle]) -> None:
    """If the runs differ in length, as at a fixed number of images seen, the x axis is the fraction of each run."""
    last_steps = data.groupby("cell")["step"].transform("max")
    is_relative = last_steps.nunique() > 1
    data = data.assign(x=100 * data["step"] / last_steps if is_relative else data["step"])
    alpha = CROWDED_BAND_ALPHA if data["cell"].nunique() > MAX_UNCROWDED_BANDS else BAND_ALPHA
    for _, curve in data.groupby("cell"):
        style = cell_styles[curve["cell"].iloc[0]]
        x, mean, std = (curve[name].to_numpy(float) for name in ("x", "mean", "std"))
        axes.fill_between(
            x, (mean - std).clip(0), (mean + std).clip(max=100), color=style["color"], alpha=alpha, linewidth=0
        )
        axes.plot(x, mean, markevery=slice(-1, None, -3), **style)
    axes.set_xlim(left=0)
    axes.locator_params(axis="x", nbins=5, integer=True)
    axes.set_xlabel("Steps (% of the run)" if is_relative else "Step")


def _build_caption(results: StudyResults, data: pd.DataFrame) -> str:
    caption = f"Score during training. {results.describe_seeds()}, on {results.describe_evaluation()}."
    smallest, largest = data["subsample_size"].min(), data["subsample_size"].max()
    size = f"{smallest:,}" if smallest == largest else f"{smallest:,} to {largest:,}"
    caption += (
        f" The last point is the reported score. The earlier points use a fixed random sample of {size} target images "
        "for each seed"
    )
    caption += ", of which only those in the test part are scored." if results.options.part == "test" else "."
    if "confirm" in set(data["phase"]):
        caption += " A searched cell has its tuned settings."
    if "default" in set(data["phase"]):
        caption += " A cell whose search has not finished has its default settings."
    return caption
