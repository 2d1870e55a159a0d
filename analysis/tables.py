"""The report's tables that have one configuration per row. `paper_tables` has those of methods by tasks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from analysis.display.names import DisplayNames
from analysis.gains import compute_paired_gains, format_interval, format_signed
from analysis.html_report import render_notebook_html
from analysis.metadata import format_exact_value, format_rounded_value
from analysis.metrics import LABEL_FREE_METRICS, METRIC_NAMES, UNKNOWN
from analysis.rejection_label import get_rejection_label
from analysis.results import REPORTED_PHASES, StudyResults, SummaryRow
from analysis.selection import find_selected_configurations

# Reported beside the study's metric, because rejecting too many or too few images can inflate a single metric.
DEFAULT_METRICS = ("h_score", "accuracy", "closed_accuracy")
COMMON_AXES = ("method", "variant", "source", "target", "pair", "setting", "settings")  # capitalized in headers
MAX_CLASS_COUNT_ROWS = 200  # each row of that table loads the predictions of all its seeds


@dataclass(frozen=True, eq=False)
class Table:
    """One table of the report, with its values already formatted as strings."""

    name: str  # the stem of its files
    title: str
    caption: str
    text: pd.DataFrame  # with code names, as in its CSV file
    label_column_count: int = 1  # the number of leading columns that identify a row
    bold_cells: frozenset[tuple[int, int]] = frozenset()  # (row index, column index)
    display_headers: Mapping[str, str] = field(default_factory=dict)  # by column of `text`
    display_labels: Mapping[str, str] = field(default_factory=dict)  # by text in a label column
    short_names: Mapping[str, str] = field(default_factory=dict)  # of tasks, by display name, for a narrow table
    short_name_caption: str = ""  # appended to the caption if `short_names` are used

    @cached_property
    def display_text(self) -> pd.DataFrame:
        """`text` with display names, as on the page and in the Markdown and LaTeX files."""
        cells = self.text.to_numpy(dtype=object, copy=True)
        for column in cells.T[: self.label_column_count]:
            column[:] = [self.display_labels.get(text, text) for text in column]
        return pd.DataFrame(cells, columns=[self.display_headers.get(name, name) for name in self.text.columns])

    def __repr__(self) -> str:
        return f"<Table {self.name}: {len(self.text)} rows × {len(self.text.columns)} columns>"

    def _repr_html_(self) -> str:
        return render_notebook_html(self)


def define_class_split(table: Table, names: DisplayNames) -> Table:
    """Return `table` with a caption that defines the class counts in its task names, if it displays any."""
    frame = table.display_text
    labels = frame.iloc[:, : table.label_column_count].to_numpy().ravel()
    if sentence := names.describe_class_split([table.caption, *frame.columns, *labels]):
        return replace(table, caption=table.caption + sentence)
    if sentence := names.describe_class_split(table.short_names.values()):
        return replace(table, short_name_caption=sentence)
    return table


def format_mean_std(mean: float, std: float) -> str:
    if pd.isna(mean):
        return ""
    return f"{mean:.1f}" if pd.isna(std) else f"{mean:.1f} ± {std:.1f}"


def list_reported_metrics(results: StudyResults) -> list[str]:
    """Return the metrics that the study scores by, and then those of `report.metrics` that a task defines."""
    study_metrics = list(dict.fromkeys(results.reported_summary["metric"].dropna()))
    defined_metrics = {name for task in results.metadata.tasks.values() for name in task.metrics}
    extra_metrics = DEFAULT_METRICS if results.options.metrics is None else results.options.metrics
    names = study_metrics + [name for name in extra_metrics if name not in study_metrics and name in defined_metrics]
    if names == ["class_accuracy"]:  # it is high even if no unknown image is rejected, so it needs a second metric
        names.append("h_score" if "h_score" in defined_metrics else "accuracy")
    return names


def _build_row_labels(results: StudyResults, row: SummaryRow) -> dict[str, str]:
    """Return the leading columns of a row: its value on each axis and, in a study with a search, its phase."""
    cell = results.metadata.cells[row["cell"]]
    labels = {name: format_exact_value(value) for name, value in cell.labels.items()} or {"method": cell.method}
    if results.metadata.has_search:
        labels["settings"] = REPORTED_PHASES[row["phase"]]
    return labels


def map_axis_headers(results: StudyResults) -> dict[str, str]:
    """Return the display name of each column that `_build_row_labels` can return."""
    names = ["method", "settings", *(axis.name for axis in results.metadata.axes)]
    labels = {name: results.options.names.get_setting_label(name) for name in names}
    return {
        name: label.capitalize() if name in COMMON_AXES and label == name else label for name, label in labels.items()
    }


def _map_axis_labels(results: StudyResults) -> dict[str, str]:
    """Return the display name of each text that `_build_row_labels` can return and that is not a number."""
    metadata, names = results.metadata, results.options.names
    labels = {method: names.get_method_name(method) for method in {cell.method for cell in metadata.cells}}
    for axis in metadata.axes:
        for value, index in {cell.labels[axis.name]: index for index, cell in enumerate(metadata.cells)}.items():
            if isinstance(value, str) and value not in ("null", "none"):
                labels[value] = names.format_axis_values(index, [axis])
    return labels


def _name_configurations(results: StudyResults, configurations: Iterable[int]) -> tuple[list[str], dict[str, str]]:
    """Return the code name of each configuration within its task, and the display name of each code name."""
    rows = results.summary.loc[list(configurations), ["cell", "phase"]]
    code_names, display_names = [], {}
    for cell, phase in rows.itertuples(index=False):
        suffix = f" ({REPORTED_PHASES[phase]})" if results.is_partly_tuned else ""
        code_names.append(name := results.metadata.format_series_name(cell) + suffix)
        if name not in display_names:
            display_names[name] = results.options.names.format_series_name(cell) + suffix
    return code_names, display_names


def format_display_name(results: StudyResults, configuration: int, *, with_phase: bool = False) -> str:
    """Return a reported configuration's name within its task. In a partly tuned study it always has the phase."""
    name = results.options.names.format_series_name(results.summary["cell"].iloc[configuration])
    if with_phase or results.is_partly_tuned:
        return f"{name} ({REPORTED_PHASES[results.summary['phase'].iloc[configuration]]})"
    return name


def build_result_table(results: StudyResults) -> Table:
    """Return the scores of every cell. A searched cell has two rows: its default and its tuned configuration."""
    metadata, summary = results.metadata, results.reported_summary
    metrics = list_reported_metrics(results)
    has_unlabeled_target = not all(task.metrics for task in metadata.tasks.values())
    value_columns = [*metrics, "rejected"] if has_unlabeled_target else metrics
    selected = find_selected_configurations(results, summary["configuration"]) if metadata.has_search else set()
    rows, bold_cells, label_column_count = [], set(), 1
    incomplete_labels = results.incomplete_labels.to_dict()
    score_columns = [results.get_score_column(name) for name in ("score", *value_columns, "mined", "mined_purity")]
    columns = [f"{column}_{statistic}" for column in score_columns for statistic in ("mean", "std")]
    summary = summary.loc[:, summary.columns.isin(["cell", "configuration", "phase", "metric", *columns])]
    for row_index, row in enumerate(summary.to_dict("records")):
        texts = _build_row_labels(results, row)
        label_column_count = len(texts)
        if row["configuration"] in selected and row["metric"] in metrics:
            bold_cells.add((row_index, label_column_count + metrics.index(row["metric"])))
        for name in value_columns:
            column = results.get_score_column("score" if name == row["metric"] else name)
            texts[name] = format_mean_std(row.get(f"{column}_mean", np.nan), row.get(f"{column}_std", np.nan))
        if pd.notna(row["mined_mean"]):
            texts["mined"] = f"{row['mined_mean']:.0f}"
            if pd.notna(row["mined_purity_mean"]):
                texts["mined"] += f", {row['mined_purity_mean']:.0f}% unknown"
        if incomplete_label := incomplete_labels[row["configuration"]]:
            texts[row["metric"] if pd.notna(row["metric"]) else (*metrics, "rejected")[0]] = incomplete_label
        rows.append(texts)
    frame = pd.DataFrame(rows).fillna("")

    caption = f"{results.describe_seeds()}, in percent, on {results.describe_evaluation()}."
    if has_unlabeled_target:
        caption += (
            " A target with no labels has no accuracy; the column rejected is the percentage of its images "
            "that are predicted as unknown."
        )
    if "mined" in frame:
        caption += " The column mined is the number of target images that were mined as negatives."
    for name in LABEL_FREE_METRICS.keys() & metrics:
        caption += f" The {name} score is comparable only between this study's configurations."
    if bold_cells and len(metadata.tasks) == 1:
        name = format_display_name(results, min(selected), with_phase=True)
        caption += f" The selected configuration is {name}."
    elif bold_cells:
        caption += " Bold marks each task's selected configuration."
    caption += results.describe_precisions(summary["configuration"])
    headers = METRIC_NAMES | map_axis_headers(results)
    labels = _map_axis_labels(results)
    return Table("results", "All results", caption, frame, label_column_count, frozenset(bold_cells), headers, labels)


def build_gain_table(results: StudyResults) -> Table | None:
    """Return each method's paired gain over its baseline, and each tuned configuration's over its defaults."""
    gains, metadata = compute_paired_gains(results), results.metadata
    if gains.empty:
        return None
    seed_count = len(metadata.seeds)
    is_over_defaults = gains["cell"] == gains["base_cell"]
    code_names, labels = _name_configurations(results, [*gains["configuration"], *gains["base_configuration"]])
    base_names = pd.Series(code_names[len(gains) :])
    frame = pd.DataFrame(
        {
            "Task": [metadata.cells[cell].task for cell in gains["cell"]],
            "Method": code_names[: len(gains)],
            "Over": base_names.mask(is_over_defaults, "its defaults"),
            "Gain": gains["gain"].map(format_signed),
            "95% interval": [format_interval(*bounds) for bounds in zip(gains["low"], gains["high"], strict=True)],
            "Seeds ahead": [f"{count} of {seed_count}" for count in gains["positive_count"]],
        }
    )
    metrics = results.summary["metric"][gains["configuration"]]
    if metrics.nunique() > 1:
        frame["Metric"] = metrics.map(METRIC_NAMES).to_numpy()
    selects_defaults = is_over_defaults & gains["cell"].isin(results.cells_selecting_defaults)
    frame.loc[selects_defaults, ["Gain", "95% interval", "Seeds ahead"]] = ["The defaults won", "", ""]

    caption = (
        f"Mean score difference between runs with the same seed, in percentage points, on "
        f"{results.describe_evaluation()}. Seeds ahead is the number of seeds with a positive difference."
    )
    if seed_count > 1:
        caption += (
            f" The t-interval assumes normally distributed differences, which {seed_count} seeds cannot verify, "
            "and is not corrected for multiple comparisons."
        )
    caption += results.describe_precisions(pd.concat([gains["configuration"], gains["base_configuration"]]))
    names = results.options.names
    labels |= {task: names.get_task_name(task) for task in metadata.tasks}
    short_names = {labels[task]: names.get_short_task_name(task) for task in metadata.tasks}
    return Table("gains", "Paired gains", caption, frame, 3, display_labels=labels, short_names=short_names)


def build_best_settings_table(results: StudyResults) -> Table | None:
    """Return the values of the searched settings in each search's best trial."""
    tuned_rows = results.reported_summary[results.reported_summary["phase"] == "confirm"]
    rows, label_column_count = [], 1
    for search in results.searches:
        for row in tuned_rows[tuned_rows["cell"].isin(search.cells)].to_dict("records"):
            texts = _build_row_labels(results, row)
            texts.pop("settings", None)  # it is "tuned" in every row
            label_column_count = len(texts)
            settings = results.raw_settings[row["configuration"]]
            for name in search.ranges:
                if name in settings:
                    texts[results.metadata.get_setting_label(name)] = format_rounded_value(settings[name])
            rows.append(texts)
    if not rows:
        return None
    caption = (
        "The settings of each search's best trial, rounded to three significant digits. "
        "The files in best/ contain the exact values."
    )
    headers = map_axis_headers(results) | {
        results.metadata.get_setting_label(name): results.options.names.get_setting_label(name)
        for search in results.searches
        for name in search.ranges
    }
    frame, labels = pd.DataFrame(rows).fillna(""), _map_axis_labels(results)
    return Table("best_settings", "Best settings", caption, frame, label_column_count, frozenset(), headers, labels)


def build_class_count_table(results: StudyResults) -> Table | None:
    """Return the number of images that are predicted as each class, for the targets that have no labels."""
    metadata, label_column_count = results.metadata, 1
    rows: list[dict[str, str]] = []
    if all(task.metrics for task in metadata.tasks.values()):
        return None
    for row in results.reported_summary.to_dict("records"):
        task = metadata.get_cell_task(row["cell"])
        if task.metrics or results.incomplete_labels[row["configuration"]] or len(rows) == MAX_CLASS_COUNT_ROWS:
            continue
        details = (results.load_run_detail(row["configuration"], seed) for seed in metadata.seeds)
        predictions = np.concatenate([detail.predictions for detail in details])
        names = [*task.classes, get_rejection_label(task.classes)]
        counts = np.bincount(np.where(predictions == UNKNOWN, len(task.classes), predictions), minlength=len(names))
        texts = _build_row_labels(results, row)
        label_column_count = len(texts)
        for name, mean_count in zip(names, counts / len(metadata.seeds), strict=True):
            texts[f"class {name}" if name in texts else name] = f"{mean_count:.1f}"  # a class can have an axis's name
        rows.append(texts)
    if not rows:
        return None
    caption = "The number of target images that are predicted as each class, averaged over the seeds."
    if len(rows) == MAX_CLASS_COUNT_ROWS:
        caption += f" At most {MAX_CLASS_COUNT_ROWS} configurations are listed."
    frame, headers, labels = pd.DataFrame(rows).fillna(""), map_axis_headers(results), _map_axis_labels(results)
    headers = {name: headers[name] for name in frame.columns[:label_column_count]}
    return Table("class_counts", "Class counts", caption, frame, label_column_count, frozenset(), headers, labels)
