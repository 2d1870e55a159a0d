"""Grids and searches from the study file to runs.csv, with real training and without Ray."""

import shutil
import statistics

import numpy as np
import pandas as pd
import pytest
import yaml

import study
from study.storage.store import StoreReader
from tests.studies import read_journal_trials, report_without_figures, run_without_ray, write_study
from trainables.storage.run_directory import RunDirectory, RunResult
from trainables.training.worker import execute_run

SEARCH = {"trials": 4, "seeds": 2, "space": ["lambda1", "tau", "rho"], "early_stopping": False}


@pytest.fixture(scope="module")
def finished_search(tmp_path_factory):
    directory = tmp_path_factory.mktemp("searched")
    path = write_study(directory, steps=15, search=SEARCH, sensitivity={"lambda2": "default", "batch_size": [18, 72]})
    return run_without_ray(path, directory / "out")


def test_search_starts_at_defaults_and_records_mean_over_seeds(finished_search):
    runs = finished_search.runs.query("phase == 'search'")
    (trials,) = read_journal_trials(finished_search.output_directory)
    assert trials[0].params == {"lambda1": 0.03, "tau": 0.05, "rho_fraction": 0.5}
    assert [trial.value for trial in trials] == pytest.approx(runs.groupby("trial")["select_h_score"].mean().tolist())
    assert [trial.params["tau"] for trial in trials] == pytest.approx(runs.groupby("trial")["tau"].first().tolist())
    assert runs["seed"].tolist() == [1000, 1001] * 4


def test_best_trial_and_defaults_are_trained_on_reported_seeds(finished_search):
    runs, (trials,) = finished_search.runs, read_journal_trials(finished_search.output_directory)
    best_trial = max(trials, key=lambda trial: trial.value)
    for phase, tau in (("confirm", best_trial.params["tau"]), ("default", 0.05)):
        assert runs[runs["phase"] == phase]["seed"].tolist() == [0, 1, 2]
        assert runs[runs["phase"] == phase]["tau"].tolist() == pytest.approx([tau] * 3)


def test_sensitivity_varies_one_setting_at_a_time_around_best_trial(finished_search):
    rows = finished_search.summary.query("phase == 'sensitivity'")
    assert sorted(rows.query("batch_size == 36")["lambda2"]) == [0.005, 0.0188, 0.05, 0.0707, 0.266, 1]
    assert sorted(rows.query("lambda2 == 0.05")["batch_size"]) == [18, 36, 72]
    assert len(rows) == 8
    assert set(rows["tau"]) == set(finished_search.summary.query("phase == 'confirm'")["tau"])


def test_summary_row_has_mean_and_sample_std_of_its_runs(finished_search):
    for row in finished_search.summary.to_dict("records"):
        scores = finished_search.runs.query("configuration == @row['configuration']")["test_score"].tolist()
        assert row["seeds"] == len(scores)
        assert row["test_score_mean"] == pytest.approx(statistics.mean(scores))
        assert row["test_score_std"] == pytest.approx(statistics.stdev(scores))


def test_no_run_is_trained_twice(finished_search, tmp_path):
    assert len(finished_search.trained_specs) == finished_search.runs["run"].nunique() < len(finished_search.runs)
    shutil.copytree(finished_search.output_directory, tmp_path / "moved")
    (tmp_path / "moved" / "store" / "scores.jsonl").unlink()
    rerun = run_without_ray(tmp_path / "moved", tmp_path / "moved")
    assert rerun.trained_specs == []
    pd.testing.assert_frame_equal(rerun.runs, finished_search.runs)


def test_exported_study_file_reproduces_scores(finished_search, tmp_path):
    standalone = run_without_ray(finished_search.output_directory / "best" / "best.yaml", tmp_path)
    columns = ["run", "seed", "score", "select_score", "test_score", "test_auroc"]
    confirmed = finished_search.runs.query("phase == 'confirm'").reset_index()
    pd.testing.assert_frame_equal(standalone.runs[columns], confirmed[columns], check_exact=True)
    assert (
        report_without_figures(tmp_path).table.text["h_score"][0]
        == report_without_figures(finished_search.output_directory).table.text["h_score"][1]
    )


def test_interrupted_and_extended_search_equals_uninterrupted_search(tmp_path):
    path = write_study(tmp_path, steps=2, seeds=1, search=SEARCH | {"trials": 11, "seeds": 1})
    uninterrupted = run_without_ray(path, tmp_path / "uninterrupted")
    run_without_ray(path, tmp_path / "resumed", **{"search.trials": 3})
    for job_limit in (2, 4, None):
        with StoreReader(tmp_path / "resumed").journal_path.open("a") as journal:
            journal.write('{"op_code": 4, "worker_')  # a partial record, as SIGKILL can leave
        resumed = run_without_ray(path, tmp_path / "resumed", job_limit=job_limit)
    pd.testing.assert_frame_equal(
        *(execution.runs.drop(columns="train_seconds") for execution in (resumed, uninterrupted))
    )
    assert resumed.summary.query("phase == 'search'")["tau"].nunique() == 11


def test_edited_range_starts_new_search_and_lists_only_its_runs(tmp_path):
    path = write_study(tmp_path, seeds=1, search={"trials": 3, "seeds": 1, "space": ["tau"]})
    run_without_ray(path, tmp_path / "out")
    edited = run_without_ray(path, tmp_path / "out", **{"search.space.tau": {"low": 0.6, "high": 0.9}})
    taus = edited.runs.query("phase == 'search'")["tau"]
    assert len(taus) == 3
    assert taus.between(0.6, 0.9).all()
    assert 0.05 not in [spec.settings.tau for spec in edited.trained_specs]


def test_search_samples_every_configuration_of_finite_space_once(tmp_path):
    space = {"batch_size": [18, 36], "invert": [0, 0.5], "augment": ["weak", "strong"]}
    execution = run_without_ray(
        write_study(tmp_path, steps=1, seeds=1, search={"seeds": 1, "space": space}), tmp_path / "out"
    )
    runs = execution.runs.query("phase == 'search'")
    assert len(runs) == runs["run"].nunique() == 6  # `invert` has no effect with `augment: weak`
    assert (execution.runs["phase"] == "confirm").sum() == 1


def test_grid_axis_that_method_does_not_use_adds_no_runs(tmp_path):
    grid = {"method": ["dance", "dance_contrastive"], "lambda1": [0.1, 0.3]}
    execution = run_without_ray(write_study(tmp_path, seeds=2, grid=grid), tmp_path / "out")
    assert (len(execution.runs), len(execution.trained_specs)) == (8, 6)
    assert len(pd.read_csv(execution.output_directory / "best" / "index.csv")) == 3
    exported = yaml.safe_load(
        (execution.output_directory / "best" / "fonts-to-handwriting-open-dance.yaml").read_text()
    )
    assert "lambda1" not in exported


def test_cell_with_empty_search_space_has_grid_phase(tmp_path):
    search = {"trials": 2, "seeds": 1, "space": ["lambda1"]}
    path = write_study(tmp_path, seeds=1, grid={"method": ["dance", "dance_contrastive"]}, search=search)
    runs = run_without_ray(path, tmp_path / "out").runs
    assert runs.query("method == 'dance'")["phase"].tolist() == ["grid"]
    assert runs.query("method == 'dance'")["lambda1"].isna().all()


def test_diverged_trial_is_pruned_and_never_selected(tmp_path):
    search = {"trials": 2, "seeds": 1, "space": {"lr": [1e30, 0.01]}}
    execution = run_without_ray(write_study(tmp_path, lr=1e30, seeds=2, search=search), tmp_path / "out")
    (trials,) = read_journal_trials(execution.output_directory)
    assert [trial.state.name for trial in trials] == ["PRUNED", "COMPLETE"]
    assert execution.runs.query("phase == 'confirm'")["lr"].tolist() == [0.01, 0.01]
    assert report_without_figures(execution.output_directory).table.text["h_score"][0] == "2 of 2 diverged"


def test_report_is_written_if_every_run_diverges(tmp_path):
    execution = run_without_ray(
        write_study(tmp_path, lr=1e30, seeds=1, grid={"batch_size": [18, 36]}), tmp_path / "out", figures=True
    )
    assert execution.runs["status"].tolist() == ["diverged"] * 2
    assert study.export(execution.output_directory) == []
    assert (execution.output_directory / "report" / "batch_size.png").exists()


def test_failed_seed_gives_no_mean_and_is_retried(tmp_path):
    def execute_with_failures(spec, path, until, **options):
        if spec.seed in (1, 1001) and spec.settings.tau == 0.05:
            return RunDirectory(path).save_result(RunResult("failed", error="out of memory"))
        return execute_run(spec, path, until, **options)

    path = write_study(tmp_path, search=SEARCH | {"trials": 2})
    first = run_without_ray(path, tmp_path / "out", execute=execute_with_failures)
    incomplete_rows = first.summary.query("tau == 0.05")
    assert incomplete_rows["seeds"].tolist() == [2, 1]
    assert incomplete_rows["score_mean"].isna().all()
    assert first.summary.query("phase == 'confirm'")["tau"].item() != 0.05
    second = run_without_ray(path, tmp_path / "out")
    assert [spec.seed for spec in second.trained_specs[:2]] == [1, 1001]
    assert [trial.state.name for trial in read_journal_trials(second.output_directory)[0]] == ["COMPLETE"] * 2


def test_unfinished_study_reports_no_partial_mean(tmp_path):
    execution = run_without_ray(write_study(tmp_path, grid={"batch_size": [18, 36]}), tmp_path / "out", job_limit=5)
    assert len(execution.runs) == 5
    assert execution.summary["seeds"].tolist() == [3, 2]
    assert np.isnan(execution.summary["score_mean"]).tolist() == [False, True]
    assert study.status(execution.output_directory).loc["grid"].to_dict() == {"complete": 5, "pending": 1}
    assert [yaml.safe_load(path.read_text())["batch_size"] for path in study.export(execution.output_directory)] == [
        18,
        18,
    ]


def test_export_selects_by_select_score_and_preserves_user_files(tmp_path):
    grid = {"setting": ["closed", "open"], "variant": {"=A/1": {"method": "dance"}, "B": {}}, "tau": [0.05, 0.2]}
    execution = run_without_ray(write_study(tmp_path, steps=15, seeds=1, grid=grid), tmp_path / "out")
    best = execution.summary.loc[execution.summary.groupby(["setting", "variant"])["select_score_mean"].idxmax()]
    exported = [yaml.safe_load(path.read_text()) for path in study.export(execution.output_directory)]
    assert {(content["setting"], content["method"], content["tau"]) for content in exported} == set(
        zip(best.setting, best.method, best.tau, strict=True)
    )
    assert set(execution.runs["variant"]) == {"'=A/1", "B"}
    (execution.output_directory / "best" / "custom.yaml").write_text("custom")
    exported_paths = study.export(execution.output_directory, where={"variant": "B", "setting": "open"})
    assert {path.name for path in (execution.output_directory / "best").glob("*.yaml")} == {
        "custom.yaml",
        *(path.name for path in exported_paths),
    }
    assert [path.name for path in exported_paths][1:] == ["best.yaml"]
