"""Paired gains: the difference between two configurations' scores, computed per seed.

Runs with the same seed are trained on the same batches, so pairing them removes that part of the variance.
"""

import math
from typing import Any

import pandas as pd

from analysis.comparison.statistics import compute_critical_value
from analysis.results import StudyResults, cache_per_results


@cache_per_results
def find_baseline_cells(results: StudyResults) -> dict[int, int]:
    """Map each cell that has a baseline to the baseline's cell.

    The baseline is named by `report.baseline`, or else by the cell's method. The two cells have the same task, and
    the same value on every axis except those that specify the method or the baseline's name.
    """
    cells, axes, baseline_option = results.metadata.cells, results.metadata.axes, results.options.baseline
    cell_rows = results.summary.drop_duplicates("cell").set_index("cell")
    # A shard has no row for a cell whose runs are all in other shards.
    settings = cell_rows[list(results.metadata.settings)].astype(str).reindex(range(len(cells))).to_numpy()
    name_axes = [axis for axis in axes if "method" in axis.settings]
    if baseline_option:
        baseline_names = {baseline_option} if isinstance(baseline_option, str) else set(baseline_option.values())
        name_axes += [axis for axis in axes if any(str(cell.labels[axis.name]) in baseline_names for cell in cells)]
    cell_names = [[*(str(cell.labels[axis.name]) for axis in name_axes), cell.method] for cell in cells]
    groups: dict[tuple[Any, ...], list[int]] = {}
    for index, cell in enumerate(cells):
        key = (cell.task, *(cell.labels[axis.name] for axis in axes if axis not in name_axes))
        groups.setdefault(key, []).append(index)

    baseline_cells = {}
    for group in groups.values():
        for index in group:
            baseline = _get_specified_baseline(baseline_option, cell_names[index]) or cells[index].baseline
            matches = [other for other in group if baseline in cell_names[other]]
            if matches and index not in matches:
                # If several cells have that name, use the one whose settings are the most similar.
                baseline_cells[index] = max(matches, key=lambda other: (settings[other] == settings[index]).sum())
    return baseline_cells


def _get_specified_baseline(baseline_option: dict[str, str] | str | None, cell_names: list[str]) -> str | None:
    if isinstance(baseline_option, dict):
        return next((baseline_option[name] for name in cell_names if name in baseline_option), None)
    return baseline_option


def find_comparable_configurations(results: StudyResults, cell: int, base_cell: int) -> tuple[int, int] | None:
    """Return the two cells' tuned configurations if both are searched, and otherwise their untuned ones."""
    phases = ["confirm"] if results.is_searched(cell) and results.is_searched(base_cell) else ["grid", "default"]
    configuration, base_configuration = (results.get_configuration(index, *phases) for index in (cell, base_cell))
    return None if configuration is None or base_configuration is None else (configuration, base_configuration)


@cache_per_results
def compute_paired_gains(results: StudyResults) -> pd.DataFrame:
    """Return `compute_gains` of each cell over its baseline, and of each tuned configuration over its defaults.

    In the rows of the second type, `base_cell` equals `cell`.
    """
    pairs = [
        pair
        for cell, base_cell in find_baseline_cells(results).items()
        if (pair := find_comparable_configurations(results, cell, base_cell))
    ]
    for cell in range(len(results.metadata.cells)):
        tuned, default = (results.get_configuration(cell, phase) for phase in ("confirm", "default"))
        if tuned is not None and default is not None:
            pairs.append((tuned, default))
    return compute_gains(results, pairs).sort_values("cell", kind="stable").reset_index(drop=True)


def compute_gains(results: StudyResults, pairs: list[tuple[int, int]]) -> pd.DataFrame:
    """Return a row for each (`configuration`, `base_configuration`) in `pairs` for which every seed completed.

    `gain` and `std` are the mean and standard deviation of the differences, `low` and `high` are the bounds of the
    mean's 95% t-interval, and `positive_count` is the number of seeds with a positive difference.
    """
    scores, cells = results.get_seed_scores(), results.summary["cell"].to_numpy()
    frame = pd.DataFrame(pairs, columns=["configuration", "base_configuration"], dtype=int)
    differences = pd.DataFrame(
        scores.loc[frame["configuration"]].to_numpy() - scores.loc[frame["base_configuration"]].to_numpy()
    )
    seed_count = len(scores.columns)
    gain, std = differences.mean(axis=1, skipna=False), differences.std(axis=1)
    half_width = std * compute_critical_value(seed_count) / math.sqrt(seed_count)
    return frame.assign(
        cell=cells[frame["configuration"]],
        base_cell=cells[frame["base_configuration"]],
        gain=gain,
        std=std,
        low=gain - half_width,
        high=gain + half_width,
        positive_count=(differences > 0).sum(axis=1),
    ).dropna(subset="gain")


def format_interval(low: float, high: float) -> str:
    return "" if math.isnan(low) else f"{format_signed(low)} to {format_signed(high)}"


def format_signed(value: float) -> str:
    """Format `value` with one decimal and a sign. The minus sign is U+2212, not a hyphen."""
    return f"{value:+.1f}".replace("-", "−")
