"""Tables in the layout that papers use: a row per method, a column per task, and an average column."""

import numpy as np
import pandas as pd

from analysis.metadata import AVERAGE_HEADER, PublishedScore
from analysis.metrics import LABEL_FREE_METRICS, METRIC_NAMES
from analysis.results import REPORTED_PHASES, StudyResults, format_metric_name
from analysis.selection import find_selected_configurations
from analysis.tables import Table, format_mean_std, list_reported_metrics, map_axis_headers


def build_paper_tables(results: StudyResults) -> list[Table]:
    """Return a table of the study's score, and one for each other reported metric."""
    study_metrics = list(results.reported_summary["metric"].dropna().unique())
    if not study_metrics:
        return []
    other_metrics = [
        name for name in list_reported_metrics(results) if study_metrics != [name] and name not in LABEL_FREE_METRICS
    ]
    return [build_paper_table(results, metric) for metric in ("score", *other_metrics)]


def build_paper_table(results: StudyResults, metric: str) -> Table:
    """Return the table of `metric`. The metric `score` is the study's metric, which can differ between tasks."""
    entries, has_mixed_columns = _list_entries(results, metric)
    row_names, column_names = entries.index.unique("row"), entries.index.unique("column")

    def pivot_values(values: pd.Series) -> pd.DataFrame:
        """Convert one value per entry to a frame of the table's rows × columns."""
        return values.set_axis(entries.index).unstack().reindex(index=row_names, columns=column_names)

    seed_scores = results.get_seed_scores(metric).loc[entries["configuration"]]
    seed_tables = [pivot_values(seed_scores[seed]) for seed in seed_scores]
    incomplete_labels = pivot_values(results.incomplete_labels[entries["configuration"]]).fillna("")
    published = _pivot_published_scores(results.options.published_scores, entries, has_mixed_columns)
    if len(column_names) > 1:
        average_key = len(column_names)  # an integer, so that it differs from every column name
        for table in seed_tables:
            table[average_key] = table.mean(axis=1, skipna=False)
        incomplete_labels[average_key] = ""

    means = sum(seed_tables[1:], seed_tables[0]) / len(seed_tables)
    stds = pd.concat(seed_tables).groupby(level=0).std().reindex(row_names)
    if results.metadata.has_search:
        is_best = _build_selection_mask(results, pivot_values(entries["configuration"])) & means.notna()
    else:
        is_best = (means.round(1) == means.round(1).max()) & (not has_mixed_columns)
    is_best &= means.count() > 1

    rows: list[list[str]] = []
    bold_cells = set()
    arrays = [frame.to_numpy() for frame in (is_best, incomplete_labels, means, stds)]
    for name, best_mask, *statistics in zip(row_names, *arrays, strict=True):
        bold_cells |= {(len(rows), int(column) + 1) for column in np.flatnonzero(best_mask)}
        rows.append(
            [name, *(label or format_mean_std(mean, std) for label, mean, std in zip(*statistics, strict=True))]
        )
        if name in published.index:
            rows += _format_published_rows(published.loc[[name]])
    rows += _format_published_rows(published[~published.index.isin(row_names)])

    axis_names = [axis.name for axis in results.options.row_axes] or ["method"]
    headers = [", ".join(axis_names), *_build_column_headers(entries, has_mixed_columns)]
    display_headers, short_names = _name_columns(results, entries, headers[1:])
    display_headers[headers[0]] = ", ".join(map(map_axis_headers(results).__getitem__, axis_names))
    return Table(
        name=f"table_{metric}",
        title=format_metric_name(entries["metric"]),
        caption=_build_caption(results, entries, has_bold=bool(bold_cells), has_published=len(published) > 0),
        text=pd.DataFrame(rows, columns=headers),
        bold_cells=frozenset(bold_cells),
        display_headers=display_headers,
        display_labels=_name_rows(results, entries),
        short_names=short_names,
    )


def _name_rows(results: StudyResults, entries: pd.DataFrame) -> dict[str, str]:
    """Return the display name of each row, and of its row of published scores."""
    options, display_names = results.options, {}
    for row, cell in entries["cell"].groupby(level="row", sort=False).first().items():
        suffix = str(row).removeprefix(results.metadata.format_row_name(cell, options.row_axes))
        name = options.names.format_row_name(cell, options.row_axes)
        display_names[str(row)] = name + suffix
        display_names[f"{str(row).removesuffix(suffix)} (published)"] = f"{name} (published)"
    return display_names


def _name_columns(
    results: StudyResults, entries: pd.DataFrame, headers: list[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the display name of each score column's header, and the short name of each display name."""
    options, display_names, short_names = results.options, {}, {}
    first_cells = entries["cell"].groupby(level="column", sort=False).first()
    for header, (column, cell) in zip(headers, first_cells.items(), strict=False):  # the last header is the average's
        suffix = header.removeprefix(str(column))
        display_names[header] = options.names.format_column_name(cell, options.column_axes) + suffix
        short_names[display_names[header]] = options.names.format_short_column_name(cell, options.column_axes) + suffix
    return display_names, short_names


def _list_entries(results: StudyResults, metric: str) -> tuple[pd.DataFrame, bool]:
    """Return each entry's `cell`, `configuration` and `metric`, indexed by the names of its `row` and `column`.

    The second value is whether a column has several metrics. If so, each row's name ends with its metric.
    """
    metadata, options, summary = results.metadata, results.options, results.reported_summary
    if metric == "score":
        summary = summary[summary["metric"].notna()]
    else:
        summary = summary[[metric in metadata.get_cell_task(cell).metrics for cell in summary["cell"]]]
        summary = summary.assign(metric=metric)
    rows = summary["cell"].map(lambda cell: metadata.format_row_name(cell, options.row_axes)).astype(str)
    columns = summary["cell"].map(lambda cell: metadata.format_column_name(cell, options.column_axes))
    if metadata.has_search:
        rows += " (" + summary["phase"].map(REPORTED_PHASES) + ")"
    has_mixed_columns = bool(summary["metric"].groupby(columns).nunique().max() > 1)
    if has_mixed_columns:
        rows += " (" + summary["metric"].map(METRIC_NAMES) + ")"
    index = pd.MultiIndex.from_arrays([rows, columns], names=["row", "column"])
    return summary[["cell", "configuration", "metric"]].set_axis(index), has_mixed_columns


def _build_column_headers(entries: pd.DataFrame, has_mixed_columns: bool) -> list[str]:
    """Return the headers of the score columns. They include the metric if it differs between columns."""
    column_metrics = entries["metric"].groupby(level="column", sort=False).first()
    if column_metrics.nunique() > 1 and not has_mixed_columns:
        headers = [f"{name} ({METRIC_NAMES[metric]})" for name, metric in column_metrics.items()]
    else:
        headers = list(column_metrics.index)
    if len(headers) <= 1:
        return headers
    if entries["metric"].groupby(level="row").nunique().max() > 1:
        return [*headers, f"Avg. (mixes {' and '.join(METRIC_NAMES[name] for name in entries['metric'].unique())})"]
    return [*headers, AVERAGE_HEADER]


def _build_caption(results: StudyResults, entries: pd.DataFrame, *, has_bold: bool, has_published: bool) -> str:
    caption = format_metric_name(entries["metric"])
    if len(tasks := results.metadata.tasks) == 1 and results.options.column_axes:  # no header names the task
        caption += f" on {results.options.names.get_task_name(*tasks)}"
    caption += f", in percent, on {results.describe_evaluation()}."
    caption += f" {results.describe_seeds()}."
    if has_bold and results.metadata.has_search:
        caption += " Bold marks the selected configuration, which does not necessarily have the highest score here."
    elif has_bold:
        caption += " Bold marks the highest mean of each column."
    if results.is_partly_tuned:
        caption += " Rows marked (as given) have no setting to search; compare them with the rows marked (default)."
    caption += results.describe_precisions(entries["configuration"])
    if len(entries.index.unique("column")) > 1 and len(results.metadata.seeds) > 1:
        caption += " The average is computed for each seed first, and its standard deviation is over those values."
    if has_published:
        caption += " Rows marked (published) are from other publications, with their own setup and on the whole target."
    return caption


def _build_selection_mask(results: StudyResults, configurations: pd.DataFrame) -> pd.DataFrame:
    """Return whether each entry is the best ranked of its column. The average column ranks by the mean score."""
    task_selections = find_selected_configurations(results, results.reported_summary["configuration"])
    masks = {}
    for name, column in configurations.items():
        selected = find_selected_configurations(results, column.dropna().astype(int))
        # A column that spans several tasks marks only the configurations that are the best of their whole task.
        masks[name] = column.isin(selected & task_selections if len(selected) > 1 else selected)
    if len(configurations.columns) > 1:
        scores = {candidate.index: candidate.score for candidate in results.candidates}
        means = configurations.map(scores.get).astype(float).mean(axis=1, skipna=False)
        masks[len(configurations.columns)] = means.rank(method="first", ascending=False) == 1
    return pd.DataFrame(masks)


def _pivot_published_scores(
    scores: list[PublishedScore], entries: pd.DataFrame, has_mixed_columns: bool
) -> pd.DataFrame:
    """Return the published scores that match a column and its metric, as a frame with the table's columns.

    A row's average is the mean of its tasks, unless `scores` has one and names no task that the study omits.
    """
    column_metrics = entries["metric"].groupby(level="column", sort=False).first()
    row_names = list(dict.fromkeys(score.row for score in scores))
    table = pd.DataFrame(index=row_names, columns=column_metrics.index, dtype=float)
    for score in scores:
        if score.column in column_metrics.index:
            metrics = set(entries["metric"]) if has_mixed_columns else {column_metrics[score.column]}
            if score.metric in metrics:
                table.loc[score.row, score.column] = score.value
    if len(column_metrics) > 1:
        averages = table.mean(axis=1, skipna=False)
        if {score.column for score in scores} <= {*column_metrics.index, AVERAGE_HEADER}:
            for score in scores:
                if score.column == AVERAGE_HEADER and {score.metric} == set(entries["metric"]):
                    averages[score.row] = score.value
        table[len(column_metrics)] = averages
    return table.dropna(how="all")


def _format_published_rows(published: pd.DataFrame) -> list[list[str]]:
    return [
        [f"{name} (published)", *("" if pd.isna(value) else f"{value:.1f}" for value in values)]
        for name, values in zip(published.index, published.to_numpy(), strict=True)
    ]
