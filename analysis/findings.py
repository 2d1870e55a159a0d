"""The report's findings: a paragraph per task about its best configuration, and how that was selected."""

from collections import Counter

import pandas as pd

from analysis.display.names import DisplayNames
from analysis.gains import (
    compute_gains,
    find_baseline_cells,
    find_comparable_configurations,
    format_interval,
    format_signed,
)
from analysis.metadata import SearchInfo, format_rounded_value
from analysis.metrics import METRIC_NAMES
from analysis.results import StudyResults, SummaryRow
from analysis.selection import build_ranking_frame
from analysis.tables import format_display_name, format_mean_std

ROW_COLUMNS = ("cell", "configuration", "phase", "trial", "varied", "metric", "test_score_mean", "test_score_std")


def list_findings(results: StudyResults) -> list[str]:
    """Return a paragraph per task: the configuration that is bold in its table, its gains, and what is exported."""
    metadata, mean_column = results.metadata, f"{results.get_score_column()}_mean"
    # By task: the reported configurations by descending reported score, and the candidates in the ranking's order.
    reported_rows: dict[str, list[SummaryRow]] = {task: [] for task in metadata.tasks}
    ranked_rows: dict[str, list[SummaryRow]] = {task: [] for task in metadata.tasks}
    # Converting every setting and metric of a large grid would take longer than the rest of this function.
    columns = list(dict.fromkeys([*ROW_COLUMNS, mean_column, f"{results.get_score_column()}_std"]))
    summary = results.reported_summary[columns].dropna(subset=mean_column)
    for row in summary.sort_values(mean_column, ascending=False, kind="stable").to_dict("records"):
        reported_rows[metadata.cells[row["cell"]].task].append(row)
    for row in build_ranking_frame(results)[[*columns, "task", "selection_score"]].to_dict("records"):
        ranked_rows[row["task"]].append(row)
    describe_task = _describe_search if metadata.has_search else _describe_grid
    baselines = find_baseline_cells(results)
    findings = {
        results.options.names.get_task_name(task): describe_task(results, task, rows, ranked_rows[task], baselines)
        for task, rows in reported_rows.items()
    }
    return [f"On {task_name}, {finding}" for task_name, finding in findings.items() if finding]


def format_search_name(results: StudyResults, search: SearchInfo, names: DisplayNames | None = None) -> str:
    """Return the name that the search's cells have in common, with their task if the study has several.

    Without `names`, it consists of code names.
    """
    metadata, first_cell = results.metadata, search.cells[0]
    name, *other_names = dict.fromkeys((names or metadata).format_series_name(cell) for cell in search.cells)
    if other_names:
        name = names.get_variant_name(first_cell) if names else metadata.cells[first_cell].variant
    if len(metadata.tasks) == 1:
        return name
    task, *other_tasks = dict.fromkeys(metadata.cells[cell].task for cell in search.cells)
    if other_tasks:
        return f"{name}; {len(other_tasks) + 1} tasks"
    return f"{name}; {names.get_task_name(task) if names else task}"


def describe_selection(results: StudyResults) -> str:
    """Return a paragraph on how the exported configurations were selected."""
    metadata = results.metadata
    if metadata.label_free:
        criterion = "a score that uses no target labels and is computed over the pool of compared runs"
    else:
        criterion = f"the mean score on the select part (the first {metadata.select_fraction:.0%} of each target class)"
    if results.planned_runs["reject_threshold"].eq("fitted").any():
        criterion += f", with {results.describe_fitted_threshold()}"
    if not metadata.has_search:
        return f"The exported configurations were selected by {criterion}."
    trial_counts = " or ".join(map(str, sorted({search.trials for search in results.searches})))
    text = (
        f"Each search evaluated {trial_counts} configurations, on seeds other than the reported ones, "
        f"and selected the best by {criterion}."
    )
    if any(search.early_stopping for search in results.searches):
        text += " Low-scoring trials were stopped early, and only a trial that completed every seed could be selected."
    return (
        f"{text} The best trials of a task's searches are ranked by the same score. Each best trial and the default "
        f"settings were then trained with the reported seeds: {', '.join(map(str, metadata.seeds))}."
    )


def describe_proposers(results: StudyResults) -> list[str]:
    """Return a sentence per search with the number of trials that its model proposed."""
    sentences = []
    for search in results.searches:
        if results.metadata.label_free or not search.proposers:
            continue
        counts = Counter(search.proposers)
        sentence = (
            f"For {format_search_name(results, search, results.options.names)}, "
            f"the sampler's model proposed {counts['model']} of "
            f"{search.trials} trials ({counts['random']} random, {counts['user']} user-defined)."
        )
        if search.remembered_count:
            sentence += f" It also used the results of earlier searches (remembered trials: {search.remembered_count})."
        sentences.append(sentence)
    return sentences


def _describe_grid(
    results: StudyResults,
    task: str,
    reported_rows: list[SummaryRow],
    ranked_rows: list[SummaryRow],
    baselines: dict[int, int],
) -> str | None:
    """Describe the highest reported score, and then the exported configuration, which can be a different one."""
    if not reported_rows:
        return None
    best = reported_rows[0]
    name, score = _describe_configuration(results, best), _format_score(results, best)
    if len(reported_rows) == 1 < len(ranked_rows):  # the other candidates are its sensitivity points
        sentences = [f"{name} with the specified settings has {score}."]
    else:
        sentences = [f"the best configuration is {name}: {score}."]
    sentences += _describe_gains(results, best, reported_rows, baselines)
    if len(ranked_rows) > 1 and pd.notna(ranked_rows[-1]["selection_score"]):
        selected = ranked_rows[0]
        is_same = results.identities[selected["configuration"]] == results.identities[best["configuration"]]
        subject = "It was also" if is_same else f"{_describe_configuration(results, selected, terminator=',')} was"
        criterion = "by its score on the select part" if results.metadata.tasks[task].metrics else "without labels"
        sentence = f"{subject} selected for export {criterion}"
        test_score = format_mean_std(selected["test_score_mean"], selected["test_score_std"])
        if test_score and not (is_same and results.options.part == "test"):
            sentence += f", and scores {test_score} on the test part"
        sentences.append(f"{sentence}.")
    return " ".join(sentences)


def _describe_search(
    results: StudyResults,
    task: str,
    reported_rows: list[SummaryRow],
    ranked_rows: list[SummaryRow],
    baselines: dict[int, int],
) -> str | None:
    """Describe the selected configuration, and name another one if that has a higher reported score."""
    if not ranked_rows:
        return None
    if len(ranked_rows) > 1 and pd.isna(ranked_rows[-1]["selection_score"]):
        name = results.options.names.format_series_name(ranked_rows[-1]["cell"])
        return f"no configuration is selected yet, because {name} has no {results.selection_column}."
    selected, mean_column = ranked_rows[0], f"{results.get_score_column()}_mean"
    name = _describe_configuration(results, selected)
    if pd.isna(selected[mean_column]):
        return f"the selected configuration is {name}."
    highest = reported_rows[0]
    is_highest = round(selected[mean_column], 1) >= round(highest[mean_column], 1)
    adjective = "best" if is_highest else "selected"
    sentences = [f"the {adjective} configuration is {name}: {_format_score(results, selected)}."]
    gain_sentences = _describe_gains(results, selected, ranked_rows, baselines)
    sentences += gain_sentences
    default = results.get_configuration(selected["cell"], "default")
    if selected["cell"] in results.cells_selecting_defaults:
        sentences.append("The search selected this method's default settings.")
    elif not gain_sentences and default is not None:
        sentences += _describe_gain(results, (selected["configuration"], default), "Its gain", "its defaults")
    if not is_highest:
        name = format_display_name(results, highest["configuration"], with_phase=True)
        sentences.append(
            f"{name} scores higher here ({highest[mean_column]:.1f}), but selection does not use these scores."
        )
    return " ".join(sentences)


def _describe_configuration(results: StudyResults, row: SummaryRow, terminator: str = "") -> str:
    """Return the cell's name and the values of its searched or varied settings. `terminator` follows those values."""
    metadata, raw_settings = results.metadata, results.raw_settings[row["configuration"]]
    name = results.options.names.format_series_name(row["cell"])
    settings = [row["varied"]] if isinstance(row["varied"], str) else []
    if row["phase"] == "confirm":
        name += f" (trial {row['trial']})"
        settings = [setting for search in results.searches if row["cell"] in search.cells for setting in search.ranges]
    elif metadata.has_search:
        name = format_display_name(results, row["configuration"], with_phase=True)
    assignments = ", ".join(
        f"{results.options.names.get_setting_label(setting)} = {format_rounded_value(raw_settings[setting])}"
        for setting in settings
        if setting in raw_settings
    )
    return f"{name}, with {assignments}{terminator}" if assignments else name


def _format_score(results: StudyResults, row: SummaryRow) -> str:
    column = results.get_score_column()
    part = (
        "the target's subsample"
        if results.metadata.get_cell_task(row["cell"]).max_images_per_class
        else "the whole target"
    )
    if results.options.part == "test":
        part = "the test part"
    return f"{METRIC_NAMES[row['metric']]} {format_mean_std(row[f'{column}_mean'], row[f'{column}_std'])} on {part}"


def _describe_gains(
    results: StudyResults, best: SummaryRow, ordered_rows: list[SummaryRow], baselines: dict[int, int]
) -> list[str]:
    """Describe the gains over the baseline and the runner-up, which is the first of `ordered_rows` with other runs."""
    identity = results.identities[best["configuration"]]
    runner_up = next((row for row in ordered_rows if results.identities[row["configuration"]] != identity), None)
    roles = {runner_up["cell"]: "the runner-up"} if runner_up else {}
    if best["cell"] in baselines:
        roles.setdefault(baselines[best["cell"]], "its baseline")
    sentences = []
    for cell, role in roles.items():
        if pair := find_comparable_configurations(results, best["cell"], cell):
            subject = "Its gain" if pair[0] == best["configuration"] else "With its default settings, its gain"
            sentences += _describe_gain(results, pair, subject, f"{role}, {format_display_name(results, pair[1])},")
    return sentences


def _describe_gain(results: StudyResults, pair: tuple[int, int], subject: str, base_name: str) -> list[str]:
    """Return a sentence on the gain of `pair[0]` over `pair[1]`, or no sentence if either has an incomplete seed."""
    gains = compute_gains(results, [pair]).to_dict("records")
    if not gains:
        return []
    gain, seed_count = gains[0], len(results.metadata.seeds)
    sentence = f"{subject} over {base_name} is {format_signed(gain['gain'])} points"
    if seed_count == 1:
        return [f"{sentence} (one seed, so the variance is unknown)."]
    interval = f"95% interval {format_interval(gain['low'], gain['high'])}, from {seed_count} paired seeds"
    if gain["low"] <= 0 <= gain["high"]:
        return [f"{sentence} ({interval}), which variation between seeds could explain."]
    return [f"{sentence} ({interval})."]
