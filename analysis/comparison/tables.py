"""The tables `comparison`, of each method against the others, and `comparison_pairs`."""

from dataclasses import replace

import pandas as pd

from analysis.comparison.scores import MethodScores, collect_method_scores
from analysis.comparison.statistics import MIN_SAMPLE_SIZE, compare_pairs, compare_with_others
from analysis.gains import format_interval, format_signed
from analysis.results import StudyResults
from analysis.tables import Table


def build_comparison_tables(results: StudyResults) -> list[Table]:
    """The rows are in the order of the study file, and none is bold, because the comparison selects nothing."""
    if (scores := collect_method_scores(results)) is None:
        return []
    tables = [_build_rank_table(scores)]
    if len(scores.compared_methods) > 1:
        tables.append(_build_pair_table(scores))
    labels = {method: results.options.names.get_variant_name(cell) for method, cell in scores.method_cells.items()}
    return [replace(table, display_labels=labels) for table in tables]


def describe_intervals(scores: MethodScores) -> str:
    if scores.sample_size == 1:
        return ""
    return f" Each 95% t-interval is over the {scores.sample_size} {scores.unit}s, without correction."


def _describe_tests(scores: MethodScores, test_count: int) -> str:
    """Return the sentences of a caption on the intervals and the p-values of `test_count` differences."""
    text = describe_intervals(scores)
    if not scores.is_testable:
        return (
            f"{text} There are too few {scores.unit}s for a significance test "
            f"({scores.sample_size}; it needs {MIN_SAMPLE_SIZE}), so no p-value is given."
        )
    correction = f", with Holm's correction for {test_count} comparisons" if test_count > 1 else ""
    text += f" p is that of a two-sided paired t-test{correction}."
    if scores.unit == "task":
        return f"{text} It assumes independent tasks, so it can be too small if tasks share a domain."
    return f"{text} It applies to this task only."


def _build_rank_table(scores: MethodScores) -> Table:
    methods, caption = scores.compared_methods, scores.description
    if len(methods) > 1:
        tests = compare_with_others(scores.values)
        columns = {
            "Mean rank": tests["mean_rank"].map("{:.2f}".format),
            "Mean score": tests["mean_score"].map("{:.1f}".format),
        }
        frame = pd.DataFrame(columns | _format_tests(scores, tests)).set_axis(methods)
        caption += " Rank 1 is the best. Difference is the method's score minus the mean of the other methods."
        caption += _describe_tests(scores, len(methods) if len(methods) > 2 else 1)
    else:
        frame = pd.DataFrame({"Mean rank": "not ranked"}, index=methods)
        caption += " There are too few methods with complete scores for a comparison."
    frame = frame.reindex(list(scores.method_cells), fill_value="")
    for method, count in scores.missing_task_counts.items():
        suffix = f" on {count} of {scores.task_count} tasks" if scores.task_count > 1 else ""
        frame.loc[method, "Mean rank"] = f"incomplete{suffix}"
    if scores.missing_task_counts:
        caption += " A method that lacks the score of any seed is incomplete, and is not compared."
    return Table("comparison", "Comparison of methods", caption, frame.reset_index(names="Method"))


def _build_pair_table(scores: MethodScores) -> Table:
    methods, tests = pd.Series(scores.compared_methods), compare_pairs(scores.values)
    frame = pd.DataFrame(
        {"Method": tests["first"].map(methods), "Over": tests["second"].map(methods), **_format_tests(scores, tests)}
    )
    count_header = f"{scores.unit.capitalize()}s ahead"
    frame[count_header] = [f"{count} of {scores.sample_size}" for count in tests["positive_count"]]
    caption = f"Paired differences between methods. {scores.description}{_describe_tests(scores, len(tests))}"
    if scores.missing_task_counts:
        caption += " Methods that lack the score of any seed are omitted."
    return Table("comparison_pairs", "Comparison of each pair of methods", caption, frame, label_column_count=2)


def _format_tests(scores: MethodScores, tests: pd.DataFrame) -> dict[str, "pd.Series[str]"]:
    columns = {"Difference": tests["difference"].map(format_signed)}
    if scores.sample_size > 1:
        columns["95% interval"] = pd.Series(map(format_interval, tests["low"], tests["high"]))
    if scores.is_testable:
        columns["p"] = tests["p_value"].map(lambda p_value: "<0.001" if p_value < 0.001 else f"{p_value:.3f}")
    return columns
