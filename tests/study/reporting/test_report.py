"""The report's numbers, compared with an independent calculation from runs.csv."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.container import ErrorbarContainer
from scipy import stats

import study
from study.storage.store import StoreReader
from tests.study.reporting.fake_studies import run_fake_study
from trainables.errors import InputError

METHODS = ["source_only", "dance", "dance_contrastive"]


def get_grid_status(spec):
    key = spec.method, spec.settings.batch_size, spec.seed, spec.data.class_count
    return {("dance", 72, 1, 10): "diverged", ("source_only", 18, 2, 5): "failed"}.get(key, "complete")


@pytest.fixture(scope="module")
def grid_study(tmp_path_factory):
    """A grid with one diverged run, one failed run and two pending runs."""
    axes = {"setting": ["closed", "open"], "method": METHODS, "batch_size": [18, 36, 72]}
    execution = run_fake_study(tmp_path_factory.mktemp("grid"), get_grid_status, job_limit=52, setting=..., grid=axes)
    return execution.runs, study.report(execution.output_directory), execution.output_directory


@pytest.fixture(scope="module")
def search_study(tmp_path_factory):
    content = {
        "steps": 20,
        "grid": {"method": ["dance", "ovanet_negatives"]},
        "search": {"trials": 16, "space": ["tau", "lr", "negative_threshold"]},
        "sensitivity": {
            "tau": "default",
            "lambda2": [0, 0.01, 0.1],
            "negative_threshold": "default",
            "batch_size": [18],
        },
    }

    def get_status(spec):
        return "diverged" if spec.settings.lr > 0.07 or getattr(spec.settings, "tau", 0) == 0.5 else "complete"

    execution = run_fake_study(tmp_path_factory.mktemp("search"), get_status, **content)
    return execution.runs, study.report(execution.output_directory), execution.output_directory


def pivot_by_seed(runs, keys, column="score"):
    return runs.query("status == 'complete'").pivot(index=keys, columns="seed", values=column)


def compute_mean_std(table):
    return pd.DataFrame({"mean": table.mean(axis=1, skipna=False), "std": table.std(axis=1, skipna=False)})


def compute_mean_interval(table):
    """Return each row's mean, and the half-width of its 95% interval according to SciPy's t-test."""
    interval = stats.ttest_1samp(table, 0, axis=1).confidence_interval()
    return np.column_stack([table.mean(axis=1, skipna=False), (interval.high - interval.low) / 2])


def iter_plotted_curves(axes):
    """Yield each error-bar line as rows of (mean, half-length of the error bar)."""
    for container in axes.containers:
        if isinstance(container, ErrorbarContainer):
            half_lengths = [
                np.ptp(segment[:, 1]) / 2 if len(segment) else np.nan
                for segment in container.lines[2][0].get_segments()
            ]
            yield np.column_stack([np.asarray(container.lines[0].get_ydata(), float), half_lengths])


def test_batch_size_figure_plots_means_intervals_seeds_and_paired_gains(grid_study):
    runs, report, output_directory = grid_study
    scores = pivot_by_seed(runs, ["setting", "method", "batch_size"])
    assert scores.isna().any(axis=1).sum() == 3
    closed_panel, closed_subpanel, open_panel, open_subpanel = report.figures["batch_size"].axes
    for setting, axes, subpanel in (("closed", closed_panel, closed_subpanel), ("open", open_panel, open_subpanel)):
        assert (axes.get_xscale(), axes.get_title()) == ("log", f"fonts → handwriting, {setting}")
        seed_points = [line.get_ydata() for line in axes.lines if line.get_alpha()]
        for method, curve, seeds in zip(METHODS, iter_plotted_curves(axes), seed_points, strict=True):
            np.testing.assert_allclose(curve, compute_mean_interval(scores.loc[setting, method]))
            np.testing.assert_allclose(seeds, scores.loc[setting, method].to_numpy().ravel())
        for gains, method, baseline in zip(iter_plotted_curves(subpanel), METHODS[1:], METHODS[:-1], strict=True):
            differences = scores.loc[setting, method] - scores.loc[setting, baseline]
            np.testing.assert_allclose(gains, compute_mean_interval(differences))
    assert [len(line.get_xdata()) for line in closed_panel.lines if line.get_marker() == "x"] == [1]
    np.testing.assert_allclose(
        pd.read_csv(output_directory / "report" / "batch_size.csv")[["mean", "std"]],
        compute_mean_std(scores.reindex(METHODS, level=1)),
    )
    assert (
        "Every run trains for 4 steps, so a larger batch means more images. The learning rate is not"
        in report.page.read_text()
    )


def test_paper_table_averages_per_seed_and_bolds_highest_mean(grid_study):
    runs, report, _ = grid_study
    scores, table = pivot_by_seed(runs, ["method", "batch_size", "setting"]), report.tables["table_score"]
    text = table.text.set_index("method, batch_size")
    assert list(text.columns) == ["closed (Accuracy)", "open (H-score)", "Avg. (mixes Accuracy and H-score)"]
    seed_scores = scores.loc["dance", 36]
    expected = [
        f"{values.mean():.1f} ± {values.std():.1f}"
        for values in (seed_scores.loc["closed"], seed_scores.loc["open"], seed_scores.mean())
    ]
    assert text.loc["dance, Batch size = 36"].tolist() == expected
    assert text.loc["dance, Batch size = 72"].tolist()[::2] == ["1 of 3 diverged", ""]
    assert text.loc["source_only, Batch size = 18"].iloc[1] == "1 of 3 failed"
    assert text.loc["dance_contrastive, Batch size = 72"].iloc[1] == "1 of 3 done"
    method, size = compute_mean_std(scores.xs("closed", level=2))["mean"].idxmax()
    assert (text.index.get_loc(f"{method}, Batch size = {size}"), 1) in table.bold_cells


def test_gain_interval_matches_scipy_paired_t_test(grid_study):
    runs, report, _ = grid_study
    scores = pivot_by_seed(runs, ["setting", "method", "batch_size"]).loc["open"]
    interval = stats.ttest_rel(scores.loc["dance_contrastive", 36], scores.loc["dance", 36]).confidence_interval()
    rows = report.tables["gains"].text.set_index(["Task", "Method"])
    row = rows.loc["fonts → handwriting, open", "dance_contrastive, Batch size = 36"]
    assert (row["Over"], row["95% interval"].replace("−", "-")) == (
        "dance, Batch size = 36",
        f"{interval.low:+.1f} to {interval.high:+.1f}",
    )
    assert len(rows) == 12 - 4  # a pair with an incomplete seed has no gain


def test_sensitivity_figure_plots_test_part_and_mined_negatives(search_study):
    runs, report, _ = search_study
    panels = {axes.get_xlabel(): axes for axes in report.figures["sensitivity"].axes}
    sensitivity_runs = runs.query("phase == 'sensitivity'")
    for label, name in (("τ", "tau"), ("λ2", "lambda2")):
        rows = sensitivity_runs.query("method == 'dance' and (varied == @name or varied != varied)")
        expected = compute_mean_interval(pivot_by_seed(rows, [name], "test_score").reindex(sorted(set(rows[name]))))
        np.testing.assert_allclose(next(iter_plotted_curves(panels[label])), expected)
    assert panels["λ2"].get_xticklabels()[0].get_text() == "0"
    assert panels["λ2"].get_xscale() == "log"
    assert panels["λ2"].get_ylim() == panels["τ"].get_ylim()
    assert [line.get_xdata()[0] for line in panels["τ"].lines if line.get_linestyle() == ":"] == [pytest.approx(0.05)]
    tuned_runs = runs.query("phase == 'confirm' and method == 'dance'")
    (ring,) = [line for line in panels["τ"].lines if line.get_markersize() == 9]
    np.testing.assert_allclose(ring.get_xydata(), [tuned_runs[["tau", "test_score"]].mean()])
    mining = sensitivity_runs.query("method == 'ovanet_negatives' and varied != 'batch_size'").groupby(
        "negative_threshold"
    )
    np.testing.assert_allclose(panels["Mining threshold"].lines[0].get_ydata(), mining["mined_purity"].mean())
    assert panels["Mining threshold"].texts[0].get_text() == f"Max. mined: {mining['mined'].mean().max():,.0f}"


def test_search_figures_distinguish_stopped_and_diverged_trials(search_study):
    runs, report, _ = search_study
    trials = runs.query("phase == 'search' and method == 'dance'")
    assert {"stopped", "diverged", "complete"} == set(trials["status"])
    complete_scores = pivot_by_seed(trials, ["trial"], "select_score").dropna().mean(axis=1)
    first_seed = trials.query("seed == 1000").set_index("trial")
    best_scores = first_seed["select_score"].where(first_seed["status"] == "complete").cummax().ffill()
    axes = report.figures["search_progress"].axes[0]
    np.testing.assert_allclose(
        axes.lines[0].get_xydata()[:-1], np.column_stack([first_seed["train_seconds"].cumsum() / 60, best_scores])
    )
    np.testing.assert_allclose(
        axes.collections[0].get_offsets(), [[trials["train_seconds"].sum() / 60, complete_scores.max()]]
    )

    points_by_marker = {
        line.get_marker(): line.get_xydata()
        for line in report.figures["search_trials_1"].axes[0].lines
        if line.get_markersize() < 9
    }
    np.testing.assert_allclose(
        points_by_marker["o"],
        np.column_stack([trials.groupby("trial")["tau"].first()[complete_scores.index], complete_scores]),
    )
    np.testing.assert_allclose(points_by_marker["v"], trials.query("status == 'stopped'")[["tau", "select_score"]])
    assert len(points_by_marker["x"]) == (trials["status"] == "diverged").sum()
    assert sum(map(len, points_by_marker.values())) == 16


def test_importance_uses_first_rung_and_requires_minimum_trial_count(tmp_path):
    search_block = {"trials": 10, "space": ["lambda2", "tau"]}
    execution = run_fake_study(tmp_path, steps=20, seeds=1, search=search_block)
    with pytest.raises(InputError, match="needs a search of 15 trials or more"):
        study.figures.search_importance(execution.output_directory)
    execution = run_fake_study(tmp_path, steps=20, seeds=1, search=search_block | {"trials": 30})
    stopped = execution.runs.query("status == 'stopped'")
    assert stopped["first_rung_score"].tolist() == pytest.approx(stopped["select_score"].tolist())
    (axes,) = study.figures.search_importance(execution.output_directory).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["τ", "λ2"]  # the fake scores depend only on τ
    assert sum(axes.containers[0].datavalues) == pytest.approx(1)


def test_best_run_figures_match_runs_csv(search_study):
    runs, _, output_directory = search_study
    row = runs.query("phase == 'confirm' and method == 'dance' and seed == 0").iloc[0]
    confusion, scores, losses = (
        pd.read_csv(output_directory / "report" / f"winner_{name}.csv").query("winner == 'dance'")
        for name in ("confusion", "unknown_scores", "losses")
    )
    correct_count = confusion.query("true == predicted")["images"].sum()
    assert 100 * correct_count / confusion["images"].sum() == pytest.approx(row["test_accuracy"])
    unknown = scores.query("group == 'unknown'")
    assert unknown["images"].sum() == confusion.query("true == '(unknown)'")["images"].sum()
    rejected_bounds = [
        100 * unknown.loc[unknown[edge] > row["threshold"], "images"].sum() / unknown["images"].sum()
        for edge in ("low", "high")
    ]
    assert rejected_bounds[0] <= row["test_unknown_accuracy"] <= rejected_bounds[1]
    stored_losses = StoreReader(output_directory).get_run_directory(row["run"]).read_outputs().losses["other"]
    np.testing.assert_allclose(losses.query("term == 'other'")["loss"], stored_losses, rtol=1e-6)


def test_heat_map_plots_means_over_two_numeric_axes(tmp_path):
    grid_axes = {"tau": [0.05, 0.1, 0.3], "classes.unknown": [1, 4]}
    execution = run_fake_study(tmp_path, setting=..., classes={"shared": 5}, seeds=2, grid=grid_axes)
    expected = execution.runs.pivot_table(index="classes.unknown", columns="tau", values="score")
    np.testing.assert_allclose(
        study.figures.heat_map(execution.output_directory, "tau", "classes.unknown").axes[0].collections[0].get_array(),
        expected,
    )
    (axes,) = study.figures.axis(execution.output_directory, "classes.unknown").axes
    np.testing.assert_allclose([curve[:, 0] for curve in iter_plotted_curves(axes)], expected.T)


def test_metric_override_changes_figures_but_not_selection(grid_study, tmp_path):
    runs, _, output_directory = grid_study
    output_directory = shutil.copytree(output_directory, tmp_path / "copy")
    expected_files = {
        path: path.read_bytes() for path in (*output_directory.glob("*.csv"), *output_directory.glob("best/*"))
    }
    report = study.report(output_directory, metric="auroc")
    axes = report.figures["batch_size"].axes[0]
    assert (axes.get_ylabel(), len(report.figures["batch_size"].axes)) == ("AUROC (%)", 2)
    expected = pivot_by_seed(runs.query("setting == 'open' and method == 'dance'"), ["batch_size"], "auroc")
    np.testing.assert_allclose(list(iter_plotted_curves(axes))[1], compute_mean_interval(expected))
    assert {path: path.read_bytes() for path in expected_files} == expected_files
    with pytest.raises(InputError, match="did you mean auroc"):
        study.report(output_directory, metric="auc")


def test_reporting_preserves_global_style_and_imports_no_torch(search_study):
    script = (
        "import sys, matplotlib; initial_params = dict(matplotlib.rcParams); import study; study.report(sys.argv[1]); "
        "study.export(sys.argv[1], predictions=True); study.status(sys.argv[1]); "
        "print(dict(matplotlib.rcParams) == initial_params, {'torch', 'ray'} & set(sys.modules))"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, search_study[2]], capture_output=True, text=True, check=True
    )
    assert (process.stdout, process.stderr) == ("True set()\n", "")


def test_scaled_learning_rate_is_reported_as_proposed(tmp_path):
    search_block = {"trials": 16, "seeds": 1, "space": ["lr", "batch_size"]}
    execution = run_fake_study(
        tmp_path, seeds=1, lr_scaling="linear", batch_size=72, search=search_block, sensitivity=["lr"]
    )
    report, tuned_run = study.report(execution.output_directory), execution.runs.query("phase == 'confirm'").iloc[0]
    assert tuned_run["lr"] == pytest.approx(tuned_run["unscaled_lr"] * tuned_run["batch_size"] / 36)
    assert float(report.tables["best_settings"].text["Learning rate"][0]) == pytest.approx(
        tuned_run["unscaled_lr"], rel=0.01
    )
    assert "search_importance" in report.figures
    assert set(execution.runs.query("varied == 'lr'")["unscaled_lr"]) <= {0.001, 0.00316, 0.01, 0.0316, 0.1}


def test_batch_size_figure_uses_sensitivity_when_variant_sets_batch_size(tmp_path):
    presets = {"a": {"method": "dance", "batch_size": 18}, "b": {"method": "source_only"}}
    execution = run_fake_study(tmp_path, seeds=1, grid={"variant": presets}, sensitivity=["batch_size"])
    axes = study.figures.batch_size(execution.output_directory).axes[0]
    assert [len(curve) for curve in iter_plotted_curves(axes)] == [4, 4]


@pytest.mark.parametrize("job_limit", [0, 4])
def test_report_succeeds_for_unfinished_search(job_limit, tmp_path):
    content = {
        "steps": 20,
        "grid": {"batch_size": [18, 36]},
        "search": {"trials": 3},
        "sensitivity": ["tau"],
        "seeds": 1,
    }
    report = study.report(run_fake_study(tmp_path, job_limit=job_limit, **content).output_directory)
    assert report.findings == []
    assert "not finished" in report.cautions[0]
    assert report.table.text["h_score"].str.contains("0 of 1 done").all() == (job_limit == 0)
