"""curves.csv, its figure and the TensorBoard files, from fake runs whose curves have known scores."""

import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from rich.console import Console
from sklearn.metrics import recall_score, roc_auc_score
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data
from tensorboard.util.tensor_util import make_ndarray

import study
from study.commands.run import execute_plan
from study.scheduling.monitoring import curve_monitor
from study.scoring.curve_scorer import CurveScorer
from study.scoring.scorer import StoreScorer
from study.storage.store import StoreReader
from study.storage.store_writer import StoreWriter
from tests.figure_checks import assert_fits
from tests.studies import get_job_directory, load_plan, report_without_figures, run_without_ray, write_study
from tests.synthetic import build_fake_run_function
from trainables.storage.run_curve import CurvePoint, RunCurve, compute_mean_losses
from trainables.storage.run_directory import RunDirectory, serialize_arrays

STEPS, POINT_STEPS, INDICES = 40, [5, 10, 20, 30], np.arange(0, 600, 2)


def execute_fake_run(spec, path, until, keep_weights=False):
    """Each point has the final predictions, with more noise at earlier steps."""
    build_fake_run_function()(spec, path, until, keep_weights)
    outputs, points = (run := RunDirectory(path)).read_outputs(), []
    indices = INDICES[len(outputs.logits) > INDICES]
    for step in (step for step in POINT_STEPS if step < until):
        noise = np.random.default_rng(step).normal(0, 10 / step, len(indices)).astype(np.float32)
        classes = outputs.logits[indices].argmax(1).astype(np.int32)
        points.append(CurvePoint(step, step / 30, classes, outputs.unknown_scores[indices] + noise))
    curve = RunCurve(indices, points, compute_mean_losses(outputs.losses, spec.settings.steps))
    run.curve_path.write_bytes(serialize_arrays(curve.to_arrays()))


def run_fake_study(directory, execute=execute_fake_run, **content):
    path = write_study(directory, **{"steps": STEPS, "seeds": 2, "method": "dance"} | content)
    return run_without_ray(path, directory / "out", execute=execute)


def read_curves(execution):
    return pd.read_csv(execution.output_directory / "curves.csv", dtype={"run": str})


def read_events(directory):
    """Return the hyperparameters, and each tag's steps and values. Duplicate steps are not purged."""
    reader = EventAccumulator(str(directory), size_guidance={"tensors": 0}, purge_orphaned_data=False).Reload()
    session = parse_session_start_info_plugin_data(reader.PluginTagToContent("hparams")[SESSION_START_INFO_TAG])
    scalars = {
        tag: [(event.step, make_ndarray(event.tensor_proto).item()) for event in reader.Tensors(tag)]
        for tag in reader.PluginTagToContent("scalars")
    }
    return {name: getattr(value, value.WhichOneof("kind")) for name, value in session.hparams.items()}, scalars


def list_event_files(output_directory):
    return sorted((output_directory / "tensorboard").rglob("events.*"))


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    return run_fake_study(tmp_path_factory.mktemp("search"), search={"trials": 8, "seeds": 1})


def test_points_match_scikit_learn_and_survive_damage(tmp_path, capsys, monkeypatch):
    execution = run_fake_study(tmp_path, seeds=1)
    curves, store = read_curves(execution), StoreReader(execution.output_directory)
    assert curves["step"].tolist() == [*POINT_STEPS, STEPS]
    run = store.get_run_directory(curves["run"][0])
    labels = execution.plan.resolver.task_loader.list_tasks()[0].ground_truth.labels[INDICES]
    for point, row in zip(run.read_curve().points, curves.itertuples(), strict=False):
        predictions = np.where(point.unknown_scores > point.threshold, -1, point.classes)
        unknown, *known = recall_score(labels, predictions, average=None)
        assert row.score == pytest.approx(200 / (1 / unknown + 1 / np.mean(known)), abs=0.006)
        assert row.auroc == pytest.approx(100 * roc_auc_score(labels == -1, point.unknown_scores), abs=0.006)
    with monkeypatch.context() as patch:
        patch.delattr(CurveScorer, "score_points")  # the driver has cached the scores
        report_without_figures(execution.output_directory)
    run.curve_path.write_bytes(run.curve_path.read_bytes()[:-9])
    store.curve_index.path.write_bytes(b"\0[")
    assert not run_fake_study(tmp_path, seeds=1).trained_specs
    assert f"{run.curve_path} is damaged" in capsys.readouterr().out
    assert read_curves(execution)[["step", "score"]].values.tolist() == [[STEPS, curves["score"].iloc[-1]]]


def test_last_rows_equal_runs_including_pruned_ones(search):
    runs, curves = search.runs, read_curves(search)
    assert {"stopped", "complete"} == set(runs["status"])
    last_rows = curves.drop_duplicates(["configuration", "seed"], keep="last").reset_index(drop=True)
    columns = list(curves.columns.intersection(runs.columns))
    pd.testing.assert_frame_equal(last_rows[columns], runs[columns], check_exact=True, check_dtype=False)
    for (_, curve), last_step in zip(curves.groupby(["configuration", "seed"]), runs["steps_done"], strict=True):
        assert curve["step"].tolist() == [step for step in POINT_STEPS if step < last_step] + [last_step]


def test_fitted_threshold_of_point_does_not_depend_on_test_labels(search):
    store = StoreReader(search.output_directory)
    entry = next(entry for entry in store.read_manifest().entries if entry.phase == "default")
    curve, ground_truth = (
        store.read_curve(entry.runs[0], None),
        store.read_ground_truth(entry.scoring.ground_truth_digest),
    )

    def compute_rejected_percentages(mask):
        labels = ground_truth.labels.copy()
        labels[mask] = np.random.default_rng(0).permutation(labels[mask])
        scorer = CurveScorer(
            StoreScorer(store, {entry.scoring.ground_truth_digest: replace(ground_truth, labels=labels)})
        )
        return scorer.score_points(curve, range(STEPS), entry.scoring)[:, -1].tolist()

    expected = compute_rejected_percentages(slice(0))
    assert (
        compute_rejected_percentages(~ground_truth.select)
        == expected
        != compute_rejected_percentages(ground_truth.select)
    )


def test_figure_has_mean_of_test_part_for_tuned_configuration(search):
    figure = study.figures.learning_curves(search.output_directory, metric="auroc", width="column")
    assert_fits(figure, 3.25)
    runs, curves = search.runs, read_curves(search)
    curves = curves[curves["configuration"].isin(runs.loc[runs["phase"] == "confirm", "configuration"])]
    expected = curves.groupby("step", as_index=False)["test_auroc"].mean()
    np.testing.assert_allclose(figure.axes[0].lines[0].get_xydata(), expected)


def test_event_files_match_curves_and_have_only_test_part_after_search(search):
    runs, curves = search.runs, read_curves(search)
    assert len(list_event_files(search.output_directory)) == len(runs)
    for row in runs.itertuples():
        label = f"trial {row.trial:.0f}" if row.phase == "search" else row.phase
        (directory,) = search.output_directory.glob(f"tensorboard/*/dance/{label}, seed {row.seed}, {row.run[:8]}")
        hyperparameters, scalars = read_events(directory)
        assert (hyperparameters["method"], hyperparameters["lr"]) == ("dance", pytest.approx(row.lr))
        curve = curves[(curves["configuration"] == row.configuration) & (curves["seed"] == row.seed)]
        np.testing.assert_allclose(scalars["target/test_score"], curve[["step", "test_score"]], atol=0.006)
        assert "target/score" not in scalars


def test_event_file_grows_during_run_and_has_no_duplicates_after_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(curve_monitor, "POLL_SECONDS", 0)
    monkeypatch.setattr(curve_monitor, "MAX_TIME_FRACTION", np.inf)
    monkeypatch.setattr(curve_monitor, "SLICE_SECONDS", np.inf)
    output_directory, snapshots = tmp_path / "out", []

    def interrupt_run(driver, _on_change):
        job = driver.get_next_job()
        for step in (12, 25, 12):  # the worker dies, and continues from an earlier checkpoint
            execute_fake_run(job.spec, (run := get_job_directory(driver, job)).path, step)
            run.discard_result()
            driver.update_curves()
            scalars = read_events(list_event_files(output_directory)[0].parent)[1]
            snapshots.append([[step for step, _ in scalars[tag]] for tag in ("target/score", "loss/other")])
        raise KeyboardInterrupt

    plan = load_plan(write_study(tmp_path, steps=STEPS, seeds=1, method="dance"))
    with StoreWriter(StoreReader(output_directory)) as writer, pytest.raises(KeyboardInterrupt):
        execute_plan(plan, writer, Console(quiet=True), nullcontext(interrupt_run))
    assert snapshots == [[[5, 10], [10]], [[5, 10, 20], [10, 20]], [[5, 10, 20], [10, 20]]]
    run = run_fake_study(tmp_path, seeds=1).runs["run"][0]
    (path,) = list_event_files(output_directory)
    scalars, losses = (
        read_events(path.parent)[1],
        StoreReader(output_directory).get_run_directory(run).read_outputs().losses,
    )
    assert [step for step, _ in scalars["target/score"]] == [*POINT_STEPS, STEPS]
    np.testing.assert_allclose(scalars["loss/other"], np.c_[10:50:10, losses["other"].reshape(4, 10).mean(1)], 1e-5)


def test_event_files_follow_study_and_are_rewritten_only_if_damaged(tmp_path):
    content = {"execute": build_fake_run_function(), "grid": {"variant": {"../a|b": {"lr": 0.1}}}}
    output_directory = run_fake_study(tmp_path, **content, seeds=3, tensorboard=False).output_directory
    assert not (output_directory / "tensorboard").exists()
    run_fake_study(tmp_path, **content, seeds=3)
    intact_path, damaged_path, _obsolete_path = list_event_files(output_directory)
    expected = read_events(damaged_path.parent)
    assert [len(expected[1][tag]) for tag in ("target/score", "loss/other")] == [1, 4]  # these runs have no curve file
    damaged_path.write_bytes(damaged_path.read_bytes()[:-300])
    run_fake_study(tmp_path, **content)
    first_path, second_path = list_event_files(output_directory)
    assert (first_path, read_events(second_path.parent)) == (intact_path, expected)


def test_study_continues_if_event_files_cannot_be_written(tmp_path, capsys):
    output_directory = run_fake_study(tmp_path, seeds=1).output_directory
    shutil.rmtree(output_directory / "tensorboard")
    (output_directory / "tensorboard").touch()
    assert len(read_curves(run_fake_study(tmp_path))) == 10
    assert capsys.readouterr().out.count("Writing TensorBoard event files failed") == 1


def test_users_file_named_curves_csv_is_retained(tmp_path):
    directory = run_fake_study(tmp_path, seeds=1).output_directory
    expected = (directory / "curves.csv").read_bytes()
    (directory / "curves.csv").write_text("epoch,accuracy\n1,50\n")
    for _ in range(2):
        report_without_figures(directory)
    assert {path.name: path.read_bytes() for path in directory.glob("curves*")} == {
        "curves.csv": b"epoch,accuracy\n1,50\n",
        "curves.new.csv": expected,
    }


def test_point_is_omitted_if_subsample_has_no_unknown_image_to_fit_threshold(tmp_path):
    store = StoreReader(run_fake_study(tmp_path, seeds=1, reject_threshold="fitted").output_directory)
    [entry] = store.read_manifest().entries
    ground_truth = store.read_ground_truth(entry.scoring.ground_truth_digest)
    curve = store.get_run_directory(entry.runs[0]).read_curve()
    known_indices = np.resize(np.flatnonzero(~ground_truth.select | (ground_truth.labels >= 0)), len(curve.indices))
    scorer = CurveScorer(StoreScorer(store))
    assert len(scorer.score_points(curve, range(STEPS), entry.scoring)) == len(POINT_STEPS)
    assert len(scorer.score_points(replace(curve, indices=known_indices), range(STEPS), entry.scoring)) == 0
