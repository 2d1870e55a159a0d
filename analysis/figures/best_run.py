"""The figures of each exported configuration's first reported seed: losses, unknown scores and confusion matrix.

The file names (`winner_*`) and the `winner` column of the CSV files refer to that configuration.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.figures.chart import Chart, build_paged_charts
from analysis.figures.layout import PanelGrid, add_colorbar, annotate_cells, create_panels, finish_figure, plan_grid
from analysis.figures.series import COLORS, SeriesStyle, build_series_legend, get_series_style
from analysis.figures.style import GRAY, use_report_style
from analysis.figures.text import measure_text, truncate_text
from analysis.metrics import UNKNOWN
from analysis.rejection_label import get_rejection_label
from analysis.results import RunDetail, StudyResults
from analysis.selection import build_ranking_frame

CONFIGURATIONS_PER_PAGE = 12
MAX_LOSS_POINTS = 100
HISTOGRAM_BIN_COUNT = 40
MAX_MATRIX_CLASSES = 65  # with more, the class names are illegible, so `_reduce_classes` is applied
MAX_ANNOTATED_CLASSES = 11  # with more, the percentages do not fit in the matrix
CLASS_LABEL_INCHES = 0.8
# The side of a matrix cell that fits its class label, and of one that also fits its percentage.
LABELED_CELL_INCHES, ANNOTATED_CELL_INCHES = 0.115, 0.205
MAX_PANEL_INCHES_OF_MANY = 3.2  # of a matrix, if there are more than CONFIGURATIONS_PER_PAGE
MAX_MATRIX_INCHES = 5.5  # the height of a matrix with its class labels that fits a page
LOWEST_RECALL_CLASS_COUNT = 20
MERGED_CLASSES_LABEL = "(other classes)"
GROUP_STYLES: dict[str, dict[str, Any]] = {
    "known": {"color": COLORS[0], "fill": True, "alpha": 0.55},
    "unknown": {"color": COLORS[1], "linewidth": 1.3},
    "all": {"color": GRAY, "fill": True, "alpha": 0.55},
}


def iter_best_runs(results: StudyResults) -> Iterator[tuple[dict[str, str], RunDetail]]:
    """Yield the name columns and the run of each exported configuration. Runs are loaded lazily."""
    ranking, metadata = build_ranking_frame(results), results.metadata
    rows = ranking[ranking["is_selected"]].sort_values("cell")
    for cell, configuration in zip(rows["cell"], rows["configuration"], strict=True):
        names = {"winner": metadata.format_full_name(cell), "label": results.options.names.format_full_name(cell)}
        yield names, results.load_run_detail(configuration, metadata.seeds[0])


def _build_charts(
    results: StudyResults,
    name: str,
    title: str,
    caption: str,
    data: pd.DataFrame,
    draw: Callable[[PanelGrid, pd.DataFrame], Figure],
    **grid_options: Any,
) -> list[Chart]:
    """Return the pages of a figure with a panel per `winner`. Each page's CSV file has only that page's rows."""
    titles = data.drop_duplicates("winner")["label"].tolist()
    caption += f" Each panel shows seed {results.metadata.seeds[0]} of one exported configuration."
    grid = plan_grid(results.options, titles, caption, max_page_size=CONFIGURATIONS_PER_PAGE, **grid_options)
    return build_paged_charts(name, title, grid.caption, None, grid.split_pages(data, "winner"), partial(draw, grid))


def _concatenate_frames(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `frames`, with `winner` as the first column and `label` as the last."""
    if not frames:
        return pd.DataFrame()
    data = pd.concat(frames, ignore_index=True)
    return data[["winner", *data.columns.drop(["winner", "label"]), "label"]]


def _label_axes(panels: list[Axes], grid: PanelGrid, data: pd.DataFrame, x_label: str, y_label: str) -> None:
    for index, (axes, title) in enumerate(zip(panels, data.drop_duplicates("winner")["label"], strict=True)):
        axes.set(title=title, xlabel=x_label, ylabel="" if index % grid.column_count else y_label)


def _select_reported_part(results: StudyResults, detail: RunDetail) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the indices into the run's outputs of the reported part of the target, and its labels if it has any."""
    if detail.ground_truth is None:
        return np.arange(len(detail.logits)), None
    labels = detail.ground_truth.labels
    label_indices = np.flatnonzero(detail.ground_truth.get_mask(results.options.part))
    return label_indices + len(detail.logits) - len(labels), labels[label_indices]


def build_loss_data(results: StudyResults) -> pd.DataFrame:
    """Return each loss term's mean over consecutive windows of steps. `step` is a window's last step."""
    frames = []
    for name_columns, detail in iter_best_runs(results):
        losses = pd.DataFrame(detail.losses).rename_axis(columns="term")
        window_size = math.ceil(len(losses) / MAX_LOSS_POINTS)
        steps = np.minimum((losses.index // window_size + 1) * window_size, len(losses))
        means = losses.groupby(pd.Index(steps, name="step")).mean().melt(ignore_index=False, value_name="loss")
        frames.append(means.dropna().reset_index()[["term", "step", "loss"]].assign(**name_columns))
    return _concatenate_frames(frames)


def draw_losses(styles: dict[str, SeriesStyle], grid: PanelGrid, data: pd.DataFrame) -> Figure:
    with use_report_style(grid.options):
        figure, panels, _ = create_panels(grid, data["winner"].nunique())
        for axes, (_, panel_data) in zip(panels, data.groupby("winner", sort=False), strict=True):
            for term, curve in panel_data.groupby("term", sort=False):
                axes.plot(curve["step"], curve["loss"], markevery=max(1, len(curve) // 6), **styles[str(term)])
            axes.set_xlim(0, None)
            axes.locator_params(nbins=4)
            axes.locator_params(axis="x", integer=True)
        _label_axes(panels, grid, data, "Step", "Weighted loss")
        terms = set(data["term"].unique())
        legend_styles = {term.replace("_", " "): style for term, style in styles.items() if term in terms}
        finish_figure(figure, build_series_legend(legend_styles))
    return figure


def build_loss_charts(results: StudyResults) -> list[Chart]:
    if (data := build_loss_data(results)).empty:
        return []
    caption = "Each term of the training loss, multiplied by its weight and averaged over windows of 1% of the steps."
    terms = sorted(data["term"].unique(), key=lambda term: term != "classification")
    styles = {term: get_series_style(index) | {"linewidth": 0.9, "markersize": 3} for index, term in enumerate(terms)}
    draw = partial(draw_losses, styles)
    return _build_charts(
        results, "winner_losses", "Loss terms", caption, data, draw, legend_labels=terms, min_width=1.6
    )


def build_unknown_score_data(results: StudyResults) -> pd.DataFrame:
    """Return a row per histogram bin and `group`: the known and the unknown images, or all if there are no labels."""
    frames = []
    for name_columns, detail in iter_best_runs(results):
        indices, labels = _select_reported_part(results, detail)
        scores = detail.unknown_scores[indices].astype(float)
        edges = np.histogram_bin_edges(scores, HISTOGRAM_BIN_COUNT)
        if labels is None:
            groups = {"all": scores}
        else:
            groups = {"known": scores[labels != UNKNOWN], "unknown": scores[labels == UNKNOWN]}
        for group, group_scores in groups.items():
            if len(group_scores):
                bins = {"low": edges[:-1], "high": edges[1:], "images": np.histogram(group_scores, edges)[0]}
                frames.append(pd.DataFrame({**name_columns, "group": group, **bins, "threshold": detail.threshold}))
    return _concatenate_frames(frames)


def draw_unknown_scores(grid: PanelGrid, data: pd.DataFrame) -> Figure:
    with use_report_style(grid.options):
        figure, panels, _ = create_panels(grid, data["winner"].nunique())
        legend_handles: dict[str, Artist] = {}
        for axes, (_, panel_data) in zip(panels, data.groupby("winner", sort=False), strict=True):
            for group, bins in panel_data.groupby("group", sort=False):
                edges = [*bins["low"], bins["high"].iloc[-1]]
                legend_handles[f"{group} images"] = axes.stairs(bins["images"], edges, **GROUP_STYLES[str(group)])
            if math.isfinite(threshold := panel_data["threshold"].iloc[0]):
                legend_handles["threshold"] = axes.axvline(threshold, color="black", linestyle="--", linewidth=1)
            axes.locator_params(nbins=4)
            axes.locator_params(axis="y", integer=True)
        _label_axes(panels, grid, data, "Unknown score", "Images")
        finish_figure(figure, legend_handles)
    return figure


def build_unknown_score_charts(results: StudyResults) -> list[Chart]:
    if (data := build_unknown_score_data(results)).empty:
        return []
    caption = (
        f"Histograms of the unknown score on {results.describe_evaluation()}. "
        "An image whose score is above the threshold is predicted as unknown."
    )
    labels = [*(f"{group} images" for group in data["group"].unique()), "threshold"]
    return _build_charts(
        results, "winner_unknown_scores", "Unknown scores", caption, data, draw_unknown_scores, legend_labels=labels
    )


def build_confusion_data(results: StudyResults) -> pd.DataFrame:
    """Return the number of `images` for each `true` class that is in the target and each `predicted` class."""
    frames = []
    for name_columns, detail in iter_best_runs(results):
        indices, labels = _select_reported_part(results, detail)
        if labels is None or not len(labels):
            continue
        classes, predictions = detail.classes, detail.predictions[indices]
        if len(classes) > MAX_MATRIX_CLASSES:
            classes, labels, predictions = _reduce_classes(classes, labels, predictions)
        # UNKNOWN is -1, so it indexes the last name, row and column.
        names = np.array([*classes, get_rejection_label(detail.classes, "(unknown)")])
        counts = np.zeros((len(names), len(names)), int)
        np.add.at(counts, (labels, predictions), 1)  # importing scikit-learn's `confusion_matrix` takes a second
        is_present = counts.any(1)
        class_pairs = {"true": names[is_present].repeat(len(names)), "predicted": np.tile(names, is_present.sum())}
        frames.append(pd.DataFrame({**name_columns, **class_pairs, "images": counts[is_present].ravel()}))
    return _concatenate_frames(frames)


def _reduce_classes(
    classes: list[str], labels: np.ndarray, predictions: np.ndarray
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Retain the classes with the lowest recall and their most frequent wrong predictions, and merge the others.

    Return the new class names, and `labels` and `predictions` as indices into them.
    """
    is_known = labels != UNKNOWN
    image_counts = np.bincount(labels[is_known], minlength=len(classes))
    correct_counts = np.bincount(labels[is_known & (labels == predictions)], minlength=len(classes))
    recalls = np.divide(correct_counts, image_counts, out=np.full(len(classes), np.inf), where=image_counts > 0)
    low_recall_classes = np.lexsort((-image_counts, recalls))[:LOWEST_RECALL_CLASS_COUNT]
    is_error = np.isin(labels, low_recall_classes) & ~np.isin(predictions, [*low_recall_classes, UNKNOWN])
    frequent_errors = Counter(predictions[is_error].tolist()).most_common(LOWEST_RECALL_CLASS_COUNT // 2)
    retained_classes = [*low_recall_classes.tolist(), *(index for index, _ in frequent_errors)]
    new_indices = np.full(len(classes) + 1, len(retained_classes))
    new_indices[retained_classes] = range(len(retained_classes))
    new_indices[UNKNOWN] = UNKNOWN
    names = [*(classes[index] for index in retained_classes), MERGED_CLASSES_LABEL]
    return names, new_indices[labels], new_indices[predictions]


def draw_confusion(grid: PanelGrid, data: pd.DataFrame) -> Figure:
    with use_report_style(grid.options):
        figure, panels, _ = create_panels(grid, data["winner"].nunique())
        matrices = []
        for axes, (_, panel_data) in zip(panels, data.groupby("winner", sort=False), strict=True):
            row_names, column_names = list(panel_data["true"].unique()), list(panel_data["predicted"].unique())
            counts = panel_data["images"].to_numpy().reshape(len(row_names), -1)
            matrices.append(percentages := 100 * counts / counts.sum(1, keepdims=True))
            mesh = axes.pcolormesh(
                range(len(column_names)), range(len(row_names)), percentages, cmap="Blues", vmin=0, vmax=100
            )
            for axis, names in ((axes.xaxis, column_names), (axes.yaxis, row_names)):
                axis.set_ticks(range(len(names)), [_truncate_class_name(class_name) for class_name in names])
            axes.tick_params(axis="x", rotation=90)
            axes.invert_yaxis()
            axes.grid(False)
            if grid.panel_width > 1.5 * grid.axes_height:
                axes.set_box_aspect(0.8)  # otherwise the matrix is stretched across the panel
        _label_axes(panels, grid, data, "Predicted class", "True class")
        add_colorbar(figure, mesh, panels, "Images of the true class (%)")
        finish_figure(figure)
        for axes, percentages in zip(panels, matrices, strict=True):
            if percentages.shape[1] <= MAX_ANNOTATED_CLASSES:
                annotate_cells(axes, _list_annotations(percentages))
    return figure


def _list_annotations(percentages: np.ndarray) -> list[tuple[int, int, str, str]]:
    return [
        (column, row, f"{percentages[row, column]:.0f}", "white" if percentages[row, column] > 60 else "black")
        for row, column in np.argwhere(percentages >= 0.5)
    ]


def _truncate_class_name(name: str) -> str:
    return truncate_text(name, CLASS_LABEL_INCHES)


def build_confusion_charts(results: StudyResults) -> list[Chart]:
    if (data := build_confusion_data(results)).empty:
        return []
    caption = f"Confusion matrices on {results.describe_evaluation()}. Each row sums to 100%."
    if (data["predicted"] == MERGED_CLASSES_LABEL).any():
        caption += (
            f" For a task with more than {MAX_MATRIX_CLASSES} classes, the matrix shows the "
            f"{LOWEST_RECALL_CLASS_COUNT} with the lowest recall, followed by the classes that those are most often "
            "misclassified as. The other classes are merged, so their diagonal entry includes errors among them. "
            "`study export --predictions` writes every image's prediction."
        )
    class_count = data.groupby("winner")["predicted"].nunique().max()
    with use_report_style(results.options):
        label_inches = max(measure_text(_truncate_class_name(name)) for name in data["predicted"].unique())
    margin, max_width = label_inches + 0.4, results.options.width
    if is_crowded := data["winner"].nunique() > CONFIGURATIONS_PER_PAGE:
        max_width = min(max_width, MAX_PANEL_INCHES_OF_MANY)
    is_annotated = class_count <= MAX_ANNOTATED_CLASSES and not is_crowded
    cell_inches = ANNOTATED_CELL_INCHES if is_annotated else LABELED_CELL_INCHES
    matrix_inches = min(max(1.1, class_count * cell_inches), max_width - margin, MAX_MATRIX_INCHES - label_inches)
    if matrix_inches < class_count * LABELED_CELL_INCHES:
        caption += " Not every class has room for its label; the CSV file names them all."
    return _build_charts(
        results,
        "winner_confusion",
        "Confusion",
        caption,
        data,
        draw_confusion,
        min_width=matrix_inches + margin,
        height=matrix_inches + label_inches,
        has_colorbar=True,
    )
