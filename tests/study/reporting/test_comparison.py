"""The comparison of methods, against `scipy.stats` and against scores that are read from runs.csv."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from analysis.comparison.statistics import apply_holm_correction, compare_pairs, compare_with_others
from analysis.comparison.tables import build_comparison_tables
from study.reporting.snapshot import StudySnapshot
from study.storage.store import StoreReader
from tests.study.reporting.fake_studies import run_fake_study

METHODS = ["dance", "ovanet", "source_only"]


def find_holm_rejections(p_values, level):
    """Holm's procedure as it is defined: test in ascending order, and stop at the first hypothesis that is retained."""
    rejected = set()
    for index in np.argsort(p_values):
        if p_values[index] > level / (len(p_values) - len(rejected)):
            break
        rejected.add(index)
    return rejected


def build_tables(directory, *arguments, **content):
    """Return the comparison's tables by name, and the rows of runs.csv."""
    results = StudySnapshot(StoreReader(run_fake_study(directory, *arguments, **content).output_directory)).results
    return {table.name: table for table in build_comparison_tables(results)}, results.runs


@pytest.mark.parametrize("seed", range(5))
def test_statistics_equal_those_of_scipy_stats(seed):
    rng = np.random.default_rng(seed)
    scores = rng.normal(50 + np.arange(4)[:, None], 1.5, (4, 5 + 2 * seed)).round()  # rounding gives ties
    pairs, others = compare_pairs(scores), compare_with_others(scores)
    pair_tests = [stats.ttest_rel(scores[row.first], scores[row.second]) for row in pairs.itertuples()]
    other_tests = [stats.ttest_rel(row, np.delete(scores, index, 0).mean(0)) for index, row in enumerate(scores)]
    for actual, tests in ((pairs, pair_tests), (others, other_tests)):
        assert np.allclose(actual[["low", "high"]], [test.confidence_interval() for test in tests], atol=1e-7)
        p_values = np.array([test.pvalue for test in tests])
        assert np.allclose(actual["p_value"], apply_holm_correction(p_values))
        for level in np.geomspace(1e-4, 0.9, 40):
            assert set(np.flatnonzero(actual["p_value"] <= level)) == find_holm_rejections(p_values, level)
    assert np.allclose(others["mean_rank"], stats.rankdata(-scores, axis=0).mean(axis=1))


def test_two_methods_are_one_hypothesis():
    scores = np.random.default_rng(0).normal(size=(2, 6))
    assert np.allclose(compare_with_others(scores)["p_value"], stats.ttest_rel(*scores).pvalue)


def test_constant_difference_gets_sign_test():
    scores = np.random.default_rng(0).normal(size=6)
    assert compare_pairs(np.array([scores, scores]))["p_value"].item() == 1
    assert compare_pairs(np.array([scores, scores + 0.1]))["p_value"].item() == stats.binomtest(6, 6).pvalue


@pytest.mark.parametrize(("method_count", "task_count"), [(2, 5), (8, 12)])
def test_false_positive_rate_is_near_five_percent(method_count, task_count):
    rng, repetition_count = np.random.default_rng(0), 400
    false_positive_count = 0
    for _ in range(repetition_count):
        task_levels, noise_scales = rng.uniform(20, 90, task_count), rng.uniform(1, 3, task_count)
        scores = task_levels + noise_scales * rng.standard_t(5, (method_count, task_count))
        false_positive_count += (compare_pairs(scores)["p_value"] < 0.05).any()
    assert 0.005 < false_positive_count / repetition_count < 0.07


def test_tasks_are_units_and_incomplete_method_is_not_ranked(tmp_path):
    def get_status(spec):
        return "failed" if (spec.method, spec.seed, spec.data.class_count) == ("source_only", 1, 2) else "complete"

    grid = {"method": METHODS, "classes.shared": [2, 3, 4, 5, 6]}
    tables, runs = build_tables(tmp_path, get_status, seeds=2, setting=..., classes={"unknown": 2}, grid=grid)
    means = runs.pivot_table("score", "method", "classes.shared")
    rows = tables["comparison"].text.set_index("Method")
    assert rows.loc["source_only"].tolist() == ["incomplete on 1 of 5 tasks", "", "", "", ""]
    assert float(rows.loc["dance", "Mean rank"]) == pytest.approx(1 + (means.loc["dance"] < means.loc["ovanet"]).mean())
    (pair,) = tables["comparison_pairs"].text.to_dict("records")
    assert (pair["Method"], pair["Over"]) == ("ovanet", "dance")
    assert pair["p"] == f"{stats.ttest_rel(means.loc['ovanet'], means.loc['dance']).pvalue:.3f}"
    assert "over the 5 tasks" in tables["comparison"].caption


def test_selected_cell_is_scored_on_test_part_and_three_seeds_give_no_p_value(tmp_path):
    tables, runs = build_tables(tmp_path, grid={"method": METHODS[:2], "batch_size": [8, 18, 36]})
    means = runs.groupby(["method", "batch_size"])[["select_score", "test_score"]].mean()
    expected = means.loc[means.groupby("method")["select_score"].idxmax(), "test_score"]
    assert pd.to_numeric(tables["comparison"].text["Mean score"]).tolist() == expected.round(1).tolist()
    for table in tables.values():
        assert "p" not in table.text
        assert "the test part" in table.caption
        assert "too few seeds for a significance test" in table.caption


def test_one_method_has_no_comparison(tmp_path):
    assert build_tables(tmp_path, seeds=1, grid={"batch_size": [18, 36]})[0] == {}


def test_diverged_cell_does_not_remove_its_method(tmp_path):
    def get_status(spec):
        return "diverged" if (spec.method, spec.settings.lr, spec.seed) == ("dance", 1, 0) else "complete"

    tables, runs = build_tables(tmp_path, get_status, seeds=2, grid={"method": METHODS[:2], "lr": [1, 0.01]})
    expected = runs.query("method == 'dance' and lr == 0.01")["test_score"].mean()
    assert tables["comparison"].text.set_index("Method").loc["dance", "Mean score"] == f"{expected:.1f}"


def test_selected_cells_are_not_compared_without_test_part(tmp_path):
    content = {"seeds": 1, "select_fraction": 1}
    assert build_tables(tmp_path / "cells", **content, grid={"method": METHODS[:2], "lr": [0.1, 0.01]})[0] == {}
    tables, _ = build_tables(tmp_path / "methods", **content, grid={"method": METHODS[:2]})
    assert sorted(tables["comparison"].text["Mean rank"]) == ["1.00", "2.00"]
