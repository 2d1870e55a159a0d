"""`reject_threshold` in complete studies. Most runs are scripted, with a method threshold that rejects every image."""

import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

import study
from analysis.figures.sensitivity import build_sensitivity_data
from analysis.metrics import GroundTruth, build_ground_truth
from study.reporting.snapshot import StudySnapshot
from study.storage.store import StoreReader
from tests.studies import load_plan, report_without_figures, run_without_ray, write_study
from trainables.data.catalog import KNOWN_DOMAINS
from trainables.errors import InputError
from trainables.inference.predictor import Predictor
from trainables.storage.run_directory import RunDirectory, RunOutputs, RunResult

SEARCH = {"trials": 10, "seeds": 2, "space": ["tau"]}
METHOD_THRESHOLD = -99.0


def execute_scripted_run(spec, path, until, keep_weights, method_threshold=METHOD_THRESHOLD):
    """Store unknown scores that separate known from unknown images better as `tau` grows."""
    with np.load(spec.data.target.index_path) as index:
        labels = KNOWN_DOMAINS["handwriting"].load(None).labels[index["rows"]].astype(int)
    class_count, rng = spec.data.class_count, np.random.default_rng(int(spec.hash, 16))
    scores = rng.normal(size=len(labels)) + (1 + 3 * spec.settings.tau) * (labels >= class_count)
    logits = np.eye(class_count, dtype=np.float32)[labels % class_count]
    status = "complete" if until == spec.settings.steps else "stopped"
    result = RunResult(status, until, 1.0, method_threshold, environment={"precision": "float32"})
    RunDirectory(path).save_result(result, RunOutputs(logits, scores.astype(np.float32), {"loss": np.ones(until)}))


def run_scripted(directory, **content):
    path = write_study(directory, **{"method": "dance", "seeds": 2} | content)
    return run_without_ray(path, directory / "out", execute=execute_scripted_run)


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    return run_scripted(tmp_path_factory.mktemp("search"), search=SEARCH, sensitivity={"tau": [0.3]})


@pytest.fixture(scope="module")
def unlabeled_target(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("unlabeled"), np.random.default_rng(0)
    for index in range(40):
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(directory / f"{index}.png")
    return str(directory)


def test_search_fits_every_phase_and_reports_test_part(search):
    runs = search.runs
    assert set(runs["phase"]) == {"search", "default", "confirm", "sensitivity"}
    assert set(runs["reject_threshold"]) == {"fitted"}
    assert runs["threshold"].between(0, 2).all()
    assert runs["test_score"].min() > 60
    caption = report_without_figures(search.output_directory).table.caption
    assert "on the test part" in caption
    assert "threshold fitted on the select part" in caption


def test_shuffled_test_labels_change_no_trial_threshold_or_selection(search, tmp_path, monkeypatch):
    def build_shuffled_ground_truth(*arguments):
        ground_truth = build_ground_truth(*arguments)
        labels, is_test = ground_truth.labels.copy(), ground_truth.get_mask("test")
        labels[is_test] = np.random.default_rng(0).permutation(labels[is_test])
        return GroundTruth(labels, ground_truth.select)

    monkeypatch.setattr("study.planning.tasks.build_ground_truth", build_shuffled_ground_truth)
    shuffled = run_scripted(tmp_path, search=SEARCH, sensitivity={"tau": [0.3]})
    columns = ["run", "phase", "trial", "tau", "status", "steps_done", "threshold", "select_score"]
    pd.testing.assert_frame_equal(shuffled.runs[columns], search.runs[columns])
    assert shuffled.runs["test_score"].max() < 40


def test_report_line_shows_method_threshold_and_changes_no_stored_table_or_export(search, tmp_path):
    directory = shutil.copytree(search.output_directory, tmp_path / "out")
    with (directory / "study.yaml").open("a") as file:
        file.write("report: {reject_threshold: method, part: all}\n")
    report = report_without_figures(directory)
    assert report.table.text["h_score"].tolist() == ["0.0 ± 0.0"] * 2
    assert "on the whole target, with the method's own rejection threshold" in report.table.caption
    assert report.runs["threshold"].tolist() == pytest.approx(search.runs["threshold"].tolist())
    study.export(directory)
    assert (directory / "best/best.yaml").read_text() == (search.output_directory / "best/best.yaml").read_text()


def test_exported_study_reproduces_scores(search, tmp_path):
    execution = run_without_ray(search.output_directory / "best/best.yaml", tmp_path, execute=execute_scripted_run)
    columns, expected = ["run", "threshold", "test_score"], search.runs.query("phase == 'confirm'")
    pd.testing.assert_frame_equal(execution.runs[columns], expected[columns].reset_index(drop=True))


def test_exported_study_applies_first_seed_threshold_to_unlabeled_target(search, unlabeled_target, tmp_path):
    path = write_study(tmp_path, extends=str(search.output_directory / "best/best.yaml"), target=unlabeled_target)
    expected = search.runs.query("phase == 'confirm' and seed == 0")["threshold"].item()
    assert load_plan(path).cells[0].base.scoring.threshold == pytest.approx(expected)
    with pytest.raises(InputError, match=r"reject_threshold is fitted, but .* has no target labels"):
        load_plan(write_study(tmp_path, **yaml.safe_load(path.read_text()), method="ovanet"))


def test_label_free_search_fits_pseudo_labels_and_its_export_reproduces_scores(tmp_path):
    def execute_run(*arguments, **options):
        execute_scripted_run(*arguments, **options, method_threshold=1.5)

    path = write_study(tmp_path, method="dance", seeds=2, search=SEARCH | {"selection": "label_free", "trials": 6})
    runs = run_without_ray(path, tmp_path / "out", execute=execute_run).runs
    assert runs.groupby("configuration")["threshold"].nunique().eq(1).all()
    assert runs["threshold"].between(0, 1.4).all()  # the groups' means are 0 and 1 to 2.5
    assert "fitted on the pool's pseudo-labels" in report_without_figures(tmp_path / "out").table.caption
    exported = run_without_ray(tmp_path / "out/best/best.yaml", tmp_path / "again", execute=execute_run).runs
    assert exported["test_h_score"].tolist() == runs.query("phase == 'confirm'")["test_h_score"].tolist()


def test_numeric_threshold_can_be_searched_and_varied(tmp_path):
    ranges = {"reject_threshold": {"low": 0.5, "high": 1.5}}
    run_scripted(tmp_path / "search", search=SEARCH | {"trials": 2, "space": ranges})
    run_scripted(tmp_path, seeds=1, sensitivity={"reject_threshold": [0.5, 1.5]})
    data = build_sensitivity_data(StudySnapshot(StoreReader(tmp_path / "out")).results)
    assert data["value"].tolist() == [0.5, 1.5]


def test_grid_defaults_to_method_threshold_and_changes_rule_without_training(tmp_path):
    assert set(run_scripted(tmp_path).runs["threshold"]) == {METHOD_THRESHOLD}
    assert "whole target, with the method's own" in report_without_figures(tmp_path / "out").table.caption
    for report_block in ({}, {"part": "all"}):
        fitted = run_scripted(tmp_path, reject_threshold="fitted", report=report_block)
        report = report_without_figures(tmp_path / "out")
        assert fitted.trained_specs == []
        assert report.table.text["h_score"][0].startswith(f"{fitted.runs['test_score'].mean():.1f} ")
        assert "on the test part" in report.table.caption
        assert any("report.part is all" in caution for caution in report.cautions) == bool(report_block)


def test_model_and_predictions_use_fitted_threshold(tmp_path):
    path = write_study(tmp_path, method="source_only", seeds=1, reject_threshold="fitted", rho=0)
    threshold = run_without_ray(path, tmp_path / "out").runs["threshold"].item()
    study.export(tmp_path / "out", model=True, predictions=True)
    exported = pd.read_csv(tmp_path / "out/best/best.seed0.csv", dtype={"prediction": str})
    assert exported["prediction"].eq("unknown").tolist() == (exported["unknown_score"] > threshold).tolist()
    assert exported["prediction"].ne("unknown").any()
    assert Predictor(tmp_path / "out/best/best.safetensors").threshold == pytest.approx(threshold)


@pytest.mark.parametrize(
    ("content", "expected_rule"),
    [
        ({"search": SEARCH}, "fitted"),
        ({"search": SEARCH, "setting": "closed"}, "fitted"),
        ({"search": SEARCH, "reject_threshold": "method"}, None),
        ({"search": SEARCH, "reject_threshold": 0.0}, 0.0),
        ({"search": SEARCH, "select_fraction": 1}, None),
        ({"search": SEARCH | {"selection": "label_free"}}, "consensus"),
        ({"search": SEARCH | {"selection": "label_free"}, "setting": "closed"}, None),
        ({"search": SEARCH | {"selection": "label_free"}, "setting": "closed", "reject_threshold": "fitted"}, "none"),
        ({"sensitivity": ["tau"]}, None),
    ],
)
def test_default_rule_depends_on_search_and_test_part(content, expected_rule, tmp_path):
    assert load_plan(write_study(tmp_path, **content)).cells[0].base.scoring.threshold == expected_rule


def test_one_unlabeled_task_disables_fitting_on_labels_in_all_tasks(unlabeled_target, tmp_path):
    path = write_study(tmp_path, search=SEARCH, target=..., grid={"target": ["handwriting", unlabeled_target]})
    assert [cell.base.scoring.threshold for cell in load_plan(path).cells] == ["consensus"] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"select_fraction": 1}, "has no test part"),
        ({"reject_threshold": "fited"}, "reject_threshold is fited, but it should be .*fitted"),
    ],
)
def test_threshold_that_cannot_be_fitted_is_rejected(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_plan(write_study(tmp_path, **{"reject_threshold": "fitted"} | content))


@pytest.mark.parametrize(
    ("method", "rule", "is_searched"),
    [("source_only", None, False), ("dann", None, False), ("dance", None, True), ("source_only", "method", True)],
)
def test_default_space_has_rho_only_if_it_has_an_effect(method, rule, is_searched, tmp_path):
    plan = load_plan(write_study(tmp_path, method=method, reject_threshold=rule, search={"trials": 2}))
    assert ("rho_fraction" in plan.cells[0].space) == is_searched


def test_custom_method_may_train_with_rho_and_have_a_setting_named_threshold(tmp_path):
    (tmp_path / "custom.py").write_text(
        "from dataclasses import dataclass\n"
        "from trainables.methods.source_only import SourceOnly\n"
        "class Custom(SourceOnly):\n"
        "    @dataclass(frozen=True)\n"
        "    class Settings(SourceOnly.Settings):\n"
        "        threshold: float = 0.95\n"
        "    def loss(self, batch):\n"
        "        return {name: self.settings.rho * value for name, value in super().loss(batch).items()}\n"
    )
    execution = run_scripted(tmp_path, method="custom.py:Custom", reject_threshold="fitted")
    assert execution.plan.cells[0].base.ineffective_settings == set()
    assert set(execution.runs["threshold"]) == {0.95}
    assert execution.runs["run_threshold"].between(0, 2).all()
