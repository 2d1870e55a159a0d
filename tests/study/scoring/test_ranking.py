"""The headline, the tables, `study status`, the export and the retained weights name one best configuration."""

import pandas as pd
import pytest
import yaml

import study
from study.storage.store import StoreReader
from tests.scripted_runs import build_scripted_runner
from tests.studies import report_without_figures, run_without_ray, write_study
from tests.synthetic import build_fake_run_function

SEARCH = {"trials": 3, "seeds": 1, "early_stopping": False, "space": ["tau"]}
TWO_METHODS = {"method": ["dance", "dance_contrastive"]}


def run_scripted(directory, get_accuracies, **content):
    path = write_study(directory, **{"seeds": 2} | content)
    return run_without_ray(path, directory / "out", execute=build_scripted_runner(get_accuracies))


def list_bold_rows(table):
    return [table.text.iloc[row, : table.label_column_count].tolist() for row, _ in sorted(table.bold_cells)]


def read_best(execution):
    return yaml.safe_load((execution.output_directory / "best" / "best.yaml").read_text())


def get_ring_heights(axes):
    return [height for line in axes.lines if line.get_markersize() == 9 for height in line.get_ydata()]


def test_search_seeds_select_for_headline_tables_status_and_export(tmp_path):
    def get_accuracies(spec):
        """`dance` leads on the search's seeds only, and a sensitivity point has the highest score of all."""
        is_leading = (spec.method == "dance") == (spec.seed >= 1000)
        accuracy = 0.4 + 0.2 * is_leading + 0.1 * (spec.settings.tau != 0.05) + 0.3 * (spec.settings.batch_size == 18)
        return accuracy, accuracy

    execution = run_scripted(
        tmp_path, get_accuracies, grid=TWO_METHODS, search=SEARCH, sensitivity={"batch_size": [18]}
    )
    report = report_without_figures(execution.output_directory)
    trial = execution.summary.query("phase == 'search' and method == 'dance' and trial == 1").iloc[0]
    assert (read_best(execution)["method"], read_best(execution)["tau"]) == ("dance", pytest.approx(trial["tau"]))
    assert (
        StoreReader(execution.output_directory).read_status().best
        == f"{trial['select_score_mean']:.1f} (dance, trial 1)"
    )
    assert "the selected configuration is DANCE (trial 1)" in report.findings[0]
    assert "DANCE + contrastive (tuned) scores higher here" in report.findings[0]
    assert list_bold_rows(report.tables["table_score"]) == [["dance (tuned)"]]
    assert list_bold_rows(report.table) == [["dance", "tuned"]]
    assert pd.read_csv(execution.output_directory / "best" / "index.csv")["select_score"][0] == pytest.approx(
        trial["select_score_mean"]
    )
    figure = study.figures.sensitivity(execution.output_directory)
    assert "selected" in [text.get_text() for text in figure.legends[0].get_texts()]


@pytest.mark.parametrize("search", [None, SEARCH])
def test_retained_weights_are_those_of_the_export(search, tmp_path):
    def get_accuracies(spec):
        """With no search, every cell ties."""
        return [0.8 if search and (spec.settings.batch_size == 18) == (spec.seed >= 1000) else 0.5] * 2

    execution = run_scripted(tmp_path, get_accuracies, grid={"batch_size": [18, 36]}, search=search)
    (weights,) = execution.output_directory.rglob("weights.safetensors")
    assert read_best(execution)["batch_size"] == 18
    assert set(execution.runs.loc[execution.runs["run"] == weights.parent.name, "batch_size"]) == {18}


def test_grid_headline_matches_table_and_scores_selected_cell_on_test_part(tmp_path):
    accuracies = {"uan": (0.7, 0.4), "ovanet": (0.5, 0.7)}
    execution = run_scripted(tmp_path, lambda spec: accuracies[spec.method], grid={"method": list(accuracies)})
    report, uan = report_without_figures(execution.output_directory), execution.summary.iloc[0]
    table = report.tables["table_score"]
    assert (list_bold_rows(table), read_best(execution)["method"]) == ([["ovanet"]], "uan")
    assert (
        f"the best configuration is OVANet: H-score {table.text.iloc[1, 1]} on the whole target" in report.findings[0]
    )
    assert (
        f"UAN was selected for export by its score on the select part, and scores {uan['test_score_mean']:.1f}"
        in report.findings[0]
    )
    assert f"{uan['score_mean']:.1f}" not in report.findings[0]


def test_shard_without_baseline_cell_is_reported(tmp_path):
    path = write_study(tmp_path, seeds=1, grid={"method": ["dance", "source_only"]})
    execution = run_without_ray(
        path, tmp_path / "out", execute=build_scripted_runner(lambda _: (0.5, 0.5)), shard="1/2"
    )
    assert execution.runs["method"].tolist() == ["dance"]


def test_sensitivity_without_search_rings_highest_point(tmp_path):
    accuracies = {0.02: (0.8, 0.2), 0.05: (0.5, 0.5), 0.2: (0.5, 0.7)}
    execution = run_scripted(tmp_path, lambda spec: accuracies[spec.settings.tau], sensitivity={"tau": [0.02, 0.2]})
    assert get_ring_heights(study.figures.sensitivity(execution.output_directory).axes[0]) == [
        execution.summary["score_mean"].max()
    ]
    assert "with τ = 0.02, was selected for export" in report_without_figures(execution.output_directory).findings[0]
    assert read_best(execution)["tau"] == 0.02
    assert StoreReader(execution.output_directory).read_status().best.endswith("τ = 0.02)")


def test_headline_gives_gain_over_runner_up(tmp_path):
    def get_accuracies(spec):
        return [0.3 if spec.settings.tau == 0.05 else 0.7 + 0.05 * (spec.method == "source_only")] * 2

    execution = run_scripted(tmp_path, get_accuracies, grid={"method": ["dance", "source_only"]}, search=SEARCH)
    gain = execution.summary.query("phase == 'confirm'")["test_score_mean"].diff().iloc[1]
    (headline,) = report_without_figures(execution.output_directory).findings
    assert f"Its gain over the runner-up, DANCE, is {gain:+.1f} points (95% interval" in headline
    assert "over its defaults" not in headline


def test_untuned_method_is_compared_with_defaults(tmp_path):
    def get_accuracies(spec):
        return [0.5 if spec.method == "dance" else 0.4 if spec.settings.lambda1 == 0.03 else 0.9] * 2

    search = SEARCH | {"space": ["lambda1"]}
    execution = run_scripted(tmp_path, get_accuracies, grid=TWO_METHODS | {"batch_size": [18, 36]}, search=search)
    report, means = (
        report_without_figures(execution.output_directory),
        execution.summary.groupby("phase")["test_score_mean"].first(),
    )
    assert report.tables["gains"].text.iloc[0, 1:4].tolist() == [
        "dance_contrastive, Batch size = 18 (default)",
        "dance, Batch size = 18 (as given)",
        f"−{means['grid'] - means['default']:.1f}",
    ]
    assert report.tables["table_score"].text.iloc[0, 0] == "dance, Batch size = 18 (as given)"
    assert "default settings, its gain over its baseline, DANCE, Batch size = 18 (as given), is −" in report.findings[0]
    legend = [text.get_text() for text in study.figures.batch_size(execution.output_directory).legends[0].get_texts()]
    assert legend == ["DANCE (as given)", "DANCE + contrastive (tuned)"]


def test_report_states_that_search_selected_defaults(tmp_path):
    execution = run_scripted(tmp_path, lambda spec: [0.8 if spec.settings.tau == 0.05 else 0.5] * 2, search=SEARCH)
    report = report_without_figures(execution.output_directory)
    assert "selected this method's default settings" in report.findings[0]
    assert report.tables["gains"].text["Gain"].tolist() == ["The defaults won"]
    assert "+0.0" not in report.page.read_text()


def test_label_free_searches_use_one_scale(tmp_path):
    """Every run of `dance` makes the same errors, so its trials and its table row must have the same score."""
    execute = build_scripted_runner(
        lambda spec: [0.8 if spec.method == "dance" else 0.87] * 2,
        get_seed=lambda spec: 0 if spec.method == "dance" else int(spec.hash, 16),
    )
    grid = {"method": ["dance", "dance_contrastive", "source_only"]}
    path = write_study(tmp_path, seeds=1, grid=grid, search=SEARCH | {"selection": "label_free"})
    execution = run_without_ray(path, tmp_path / "out", execute=execute)
    progress = [
        line.get_ydata()[-1] for line in study.figures.search_progress(execution.output_directory).axes[0].lines
    ]
    confirmed = execution.summary.query("phase == 'confirm'")["label_free_score_mean"].tolist()
    assert progress[0] == pytest.approx(confirmed[0])
    assert (min(progress), min(confirmed)) == (progress[0], confirmed[0])
    assert read_best(execution)["method"] == grid["method"][progress.index(max(progress))]


def test_label_free_ranking_scores_untuned_and_tuned_methods_on_the_same_seeds(tmp_path):
    search = SEARCH | {"selection": "label_free", "space": ["lambda1"]}
    execution = run_scripted(
        tmp_path, lambda spec: [0.6 if spec.method == "dance" else 0.5] * 2, grid=TWO_METHODS, search=search
    )
    expected = execution.summary.query("phase in ('grid', 'confirm')")["label_free_score_mean"]
    actual = pd.read_csv(execution.output_directory / "best" / "index.csv")["label_free_score"]
    assert sorted(actual) == pytest.approx(sorted(expected))


def test_missing_trial_run_changes_no_export(tmp_path):
    execution = run_scripted(
        tmp_path, lambda spec: [10 / spec.settings.batch_size] * 2, grid={"batch_size": [18, 36]}, search=SEARCH
    )
    expected = {path: path.read_text() for path in execution.output_directory.glob("best/*.yaml")}
    for run in execution.runs.query("phase == 'search' and batch_size == 18")["run"]:
        (execution.output_directory / "store" / "runs" / run / "result.json").unlink()
    study.export(execution.output_directory)
    assert {path: path.read_text() for path in execution.output_directory.glob("best/*.yaml")} == expected
    report = report_without_figures(execution.output_directory)
    assert "no configuration is selected yet" in report.findings[0]
    assert not report.tables["table_score"].bold_cells


@pytest.mark.parametrize("mixed_by", ["seed", "method", None])
def test_mixed_precisions_get_a_caution(mixed_by, tmp_path):
    execute = build_scripted_runner(
        lambda spec: (0.5, 0.5),
        lambda spec: "bfloat16" if mixed_by and getattr(spec, mixed_by) in (0, "dance") else "float32",
    )
    execution = run_without_ray(write_study(tmp_path, seeds=2, grid=TWO_METHODS), tmp_path / "out", execute=execute)
    report = report_without_figures(execution.output_directory)
    cautions = " ".join(report.cautions)
    assert ("differ in precision" in cautions) == (mixed_by is not None)
    assert ("differs between the seeds of DANCE, DANCE + contrastive" in cautions) == (mixed_by == "seed")
    assert ("bfloat16, float32" in report.tables["table_score"].caption) == (mixed_by is not None)


@pytest.fixture(scope="module")
def exported_best_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tuned")
    path = write_study(directory, seeds=1, select_fraction=0.5, search=SEARCH)
    return (
        run_without_ray(path, directory / "out", execute=build_fake_run_function()).output_directory
        / "best"
        / "best.yaml"
    )


@pytest.mark.parametrize("is_legacy", [False, True])
def test_extending_export_on_its_target_reports_test_part(is_legacy, exported_best_path, tmp_path):
    content = yaml.safe_load(exported_best_path.read_text())
    if is_legacy:
        content.pop("selected_on", None)
    (tmp_path / "winner.yaml").write_text(yaml.safe_dump(content))
    grid = {"variant": {"tuned": {"extends": "winner.yaml"}, "default": {}}}
    execution = run_without_ray(
        write_study(tmp_path, seeds=1, setting="closed", grid=grid), tmp_path / "out", execute=build_fake_run_function()
    )
    for directory in (
        execution.output_directory,
        run_without_ray(execution.output_directory, execution.output_directory).output_directory,
    ):
        table = report_without_figures(directory).tables["table_score"]
        assert table.text.iloc[0, 1] == f"{execution.runs['test_score'][0]:.1f}"
        assert "the held-out 50% of each target class" in table.caption


@pytest.mark.parametrize(
    ("settings", "expected_part"), [({"reject_threshold": "method"}, "the whole target"), ({}, "the test part")]
)
def test_extending_export_on_another_target_reports_all_images_unless_threshold_is_fitted(
    settings, expected_part, exported_best_path, tmp_path
):
    path = write_study(
        tmp_path, seeds=1, steps=1, source="handwriting", target="fonts", extends=str(exported_best_path), **settings
    )
    report = report_without_figures(run_without_ray(path, tmp_path / "out").output_directory)
    assert f"on {expected_part}" in report.table.caption
