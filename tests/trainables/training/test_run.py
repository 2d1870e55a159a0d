from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from analysis.metrics import METRICS, build_ground_truth, compute_scores
from tests.runs import (
    METHOD_CASES,
    build_spec,
    build_striped_task,
    compute_step_gradients,
    generate_striped_images,
    run_jobs,
)
from trainables.data.domain import build_domain_from_arrays
from trainables.data.task import build_task
from trainables.errors import InputError
from trainables.methods.dance import Dance
from trainables.runtime.device import DeviceConfig, configure_device
from trainables.storage.run_directory import RunDirectory
from trainables.training import runner
from trainables.training.trainer import Trainer, build_trainer
from trainables.training.worker import LocalDriver, Worker, execute_run


@pytest.fixture(autouse=True)
def cpu_only(monkeypatch):
    """A run is bit-reproducible only on a CPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def train_and_read_outputs(spec, path, *stop_steps):
    for stop_step in stop_steps:
        result = execute_run(spec, path, stop_step)
        assert (result.status, result.steps_done) == ("stopped", stop_step), result.error
    result = execute_run(spec, path)
    assert result.status == "complete", result.error
    return RunDirectory(path).read_outputs()


def assert_same_outputs(actual, expected):
    np.testing.assert_array_equal(actual.logits, expected.logits)
    np.testing.assert_array_equal(actual.unknown_scores, expected.unknown_scores)
    np.testing.assert_equal(actual.losses, expected.losses)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("settings", METHOD_CASES.values(), ids=METHOD_CASES)
def test_method_trains_resumes_at_every_step_and_is_scored(settings, freeze, tmp_path):
    if freeze and "negatives" in settings:
        with pytest.raises(InputError, match="needs images, but freeze: true keeps only features"):
            build_spec(**settings, freeze=True)
        return
    task, freeze = build_striped_task(), freeze or settings["method"] == "clip_distillation"
    spec = build_spec(**settings, task=task, freeze=freeze, flip=True, crop=True)
    expected = train_and_read_outputs(spec, tmp_path / "uninterrupted")
    assert_same_outputs(train_and_read_outputs(spec, tmp_path / "stopped", *range(1, 12)), expected)
    assert not (tmp_path / "stopped" / "checkpoint.safetensors").exists()
    threshold, ground_truth = (
        RunDirectory(tmp_path / "uninterrupted").read_result().threshold,
        build_ground_truth(task.true_classes, task.split.known, 0.3),
    )
    scores = compute_scores(expected.logits, expected.unknown_scores, threshold, ground_truth, expected.mined)
    assert all(0 <= scores[name] <= 100 for name in METRICS)
    if "negative_threshold" in settings:
        assert np.isnan(expected.losses["negatives"]).tolist() == [True] * 6 + [False] * 6
        assert scores["mined_unknown"] == (task.true_classes[expected.mined] == "4").sum()
        assert Image.open(RunDirectory(tmp_path / "uninterrupted").negatives_path).width > 50


@pytest.mark.parametrize("settings", METHOD_CASES.values(), ids=METHOD_CASES)
def test_huge_learning_rate_gives_diverged_status(settings, tmp_path):
    if settings["method"] == "clip_distillation":
        pytest.skip("its only weights are normalized after each step, so its loss is always finite")
    assert execute_run(build_spec(**settings, lr=1e30, batch_size=2), tmp_path).status == "diverged"


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_resnet_resumes_exactly(precision, tmp_path):
    spec = build_spec(
        backbone="resnet10t", image_size=32, steps=3, batch_size=2, precision=precision, task=build_striped_task(32, 10)
    )
    assert_same_outputs(
        train_and_read_outputs(spec, tmp_path / "stopped", 2), train_and_read_outputs(spec, tmp_path / "uninterrupted")
    )


def test_failed_run_resumes_from_last_periodic_checkpoint(tmp_path, monkeypatch):
    spec, launch_step, steps = build_spec("dance", steps=110), Trainer._launch_step, []
    expected = train_and_read_outputs(spec, tmp_path / "uninterrupted")

    def fail_once(trainer):
        steps.append(trainer.step)
        if len(steps) == 105:
            raise OSError("simulated failure")
        return launch_step(trainer)

    monkeypatch.setattr(runner, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(runner, "PROGRESS_SECONDS", 0)
    monkeypatch.setattr(Trainer, "_launch_step", fail_once)
    failed = execute_run(spec, tmp_path / "crashed")
    assert failed.status == "failed"
    assert "simulated failure" in failed.error
    assert_same_outputs(train_and_read_outputs(spec, tmp_path / "crashed"), expected)
    assert steps[105:] == list(range(104, 110))


def test_paused_run_saves_checkpoint_and_resumes_exactly(tmp_path, monkeypatch):
    spec, launch_step, driver = build_spec(), Trainer._launch_step, LocalDriver()
    expected = train_and_read_outputs(spec, tmp_path / "uninterrupted")
    worker = Worker(configure_device(), driver.files)
    monkeypatch.setattr(
        Trainer, "_launch_step", lambda self: (self.step == 4 and worker.request_stop()) or launch_step(self)
    )
    [job_result] = run_jobs(driver, worker, [driver.create_request(spec, tmp_path / "paused")])
    assert job_result.result is None
    assert (
        RunDirectory(tmp_path / "paused").read_checkpoint()["step"],
        RunDirectory(tmp_path / "paused").read_result(),
    ) == (5, None)
    assert_same_outputs(train_and_read_outputs(spec, tmp_path / "paused"), expected)


def test_complete_run_is_not_trained_again(tmp_path, monkeypatch):
    first = execute_run(build_spec(), tmp_path)
    monkeypatch.delattr(Trainer, "launch_steps")
    assert execute_run(build_spec(), tmp_path) == first


def test_divergence_is_detected_at_next_loss_check(tmp_path):
    result = execute_run(build_spec(lr=1e30, steps=500), tmp_path)
    assert (result.status, result.steps_done, result.threshold) == ("diverged", 50, None)


def test_divergence_is_detected_before_next_stage_starts(tmp_path):
    result = execute_run(build_spec("ovanet_negatives", lr=1e30), tmp_path)
    assert (result.status, result.steps_done) == ("diverged", 6)


@pytest.mark.parametrize("threshold", [torch.tensor(0.25), np.float32(0.25)])
def test_threshold_of_any_scalar_type_is_stored(threshold, tmp_path, monkeypatch):
    monkeypatch.setattr(Dance, "threshold", threshold)
    assert execute_run(build_spec("dance"), tmp_path).threshold == 0.25


def test_unknown_score_of_the_wrong_shape_fails_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(Dance, "unknown_score", lambda self, features, logits: logits[:, :1])
    expected = "ValueError: unknown_score returned the shape (60, 1), but it should be (60,)"
    assert execute_run(build_spec("dance"), tmp_path).reason == expected


def test_shuffled_target_labels_change_neither_hash_nor_predictions(tmp_path):
    task, (images, labels) = build_striped_task(), generate_striped_images(60, 5, 1)
    target = build_domain_from_arrays("renamed", images, np.random.default_rng(0).permutation(labels))
    shuffled = build_task(task.source.domain, target, task.split)
    assert (shuffled.true_classes != task.true_classes).any()
    original_spec, shuffled_spec = build_spec(task=task), build_spec(task=shuffled)
    assert original_spec.hash == shuffled_spec.hash
    assert_same_outputs(
        train_and_read_outputs(original_spec, tmp_path / "a"), train_and_read_outputs(shuffled_spec, tmp_path / "b")
    )


def test_run_hash_matches_pinned_value():
    """If this fails, every stored run has become unreachable. A new setting takes `hashed="if_changed"`."""
    assert build_spec().hash == "635cfb1d980b5c6208c4"


def test_run_hash_depends_only_on_inputs_that_affect_result():
    spec = build_spec("dance", augment="weak")
    assert build_spec("dance", augment="weak", invert=0.5, rho=spec.settings.rho).hash == spec.hash
    moved = replace(spec.data, source=replace(spec.data.source, pixels_path="elsewhere"))
    assert replace(spec, data=moved).hash == spec.hash
    changes = [{"nc_weight": 2.0}, {"seed": 1}, {"rho_fraction": 0.4}, {"task": build_striped_task(target_images=59)}]
    hashes = [build_spec("dance", augment="weak", **change).hash for change in changes]
    assert len({spec.hash, replace(spec, version="2").hash, *hashes}) == 6


def test_target_statistics_update_batch_norm_but_not_weights():
    def train_network(**settings):
        trainer = build_trainer(build_spec("source_only", **settings), DeviceConfig(torch.device("cpu")))
        trainer.train_until(3)
        return trainer.method.backbone.network

    without_target, with_target = train_network(), train_network(target_statistics=True)
    torch.testing.assert_close(with_target[0].weight, without_target[0].weight, rtol=0, atol=1e-4)
    assert (with_target[1].num_batches_tracked, without_target[1].num_batches_tracked) == (6, 3)


@pytest.mark.parametrize("settings", METHOD_CASES.values(), ids=METHOD_CASES)
def test_step_has_fixed_shapes_and_reads_no_device_value(settings):
    """The meta device stores no values, so reading one, or a shape that depends on one, raises."""
    trainer = build_trainer(build_spec(**settings, flip=True, crop=True), DeviceConfig(torch.device("meta")))
    method = trainer.method.train()
    method.mined = torch.ones(60, dtype=torch.bool)
    for stage in range(len(method.stages())):
        method.stage = stage
        batch, terms = compute_step_gradients(trainer)
        with torch.no_grad():
            method.after_step(batch)
        assert all(term.is_meta and term.shape == () for term in terms.values())
        assert (method.classifier if method.settings.freeze else method.backbone.network[0].weight).grad.is_meta
