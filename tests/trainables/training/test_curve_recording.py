"""A run's intermediate predictions: they are correct, survive an interruption, and change no result."""

from dataclasses import replace

import numpy as np
import pytest

from tests.runs import METHOD_CASES, build_spec, run_jobs
from trainables.runtime.device import configure_device
from trainables.storage.run_curve import compute_mean_losses
from trainables.storage.run_directory import RunDirectory
from trainables.training.curves import recorder, schedule
from trainables.training.worker import LocalDriver, Worker

CUSTOM_METHODS = """
import threading

import numpy as np
import torch

from trainables.methods.dance import Dance


class SideEffects(Dance):
    def add_heads(self):
        super().add_heads()
        self.register_buffer("offset", torch.zeros(()))
        self.calls, self.rng, self.dropout = [], np.random.default_rng(0), torch.nn.Dropout()
        self.backbone.register_forward_hook(lambda _module, _inputs, output: setattr(self, "latest", output))

    def train(self, mode=True):
        super().train(mode)
        self.backbone.train()
        return self

    def after_step(self, batch):
        super().after_step(batch)
        self.dropout.eval()

    def loss(self, batch):
        weight = 1 + self.offset + len(self.calls) + self.rng.random() + self.dropout(torch.ones(()))
        return {name: weight * term for name, term in super().loss(batch).items()}

    def unknown_score(self, features, logits):
        self.offset += 1
        self.calls.append(self.rng.random())
        self.classifier.weight.data = 0.9 * self.classifier.weight.data
        next(self.backbone.parameters()).mul_(0.9)
        return self.latest.float().mean(1) + torch.rand(len(logits))


class LateScores(Dance):
    step_count = 0

    def after_step(self, batch):
        self.step_count += 1

    def unknown_score(self, features, logits):
        assert self.step_count > 6, "not calibrated"
        return super().unknown_score(features, logits)


class Uncopyable(Dance):
    def add_heads(self):
        super().add_heads()
        self.lock = threading.Lock()
"""


@pytest.fixture
def frequent_points(monkeypatch):
    """Give a run of 12 steps a point at every second step."""
    monkeypatch.setattr(schedule, "COST_FRACTION", 1.0)
    monkeypatch.setattr(schedule, "MAX_IMAGES", 40)
    monkeypatch.setattr(recorder, "CUSTOM_INTERVAL_FACTOR", 1)
    monkeypatch.setattr(recorder, "CPU_FROZEN_INTERVAL", 2)
    monkeypatch.setattr(recorder, "GPU_INTERVAL", 2)


def train_run(spec, path, until=None, *, record_curve=True):
    driver = LocalDriver()
    request = replace(driver.create_request(spec, path, until), record_curve=record_curve)
    run_jobs(driver, Worker(configure_device(), driver.files), [request])
    return RunDirectory(path)


def build_custom_spec(directory, class_name):
    (path := directory / "custom.py").write_text(CUSTOM_METHODS)
    return build_spec(f"{path}:{class_name}", lr=1e-3)


def list_steps(run):
    return [point.step for point in run.read_curve().points]


def assert_same_outputs(actual, expected):
    assert actual.read_result().error is None
    np.testing.assert_equal(vars(actual.read_outputs()), vars(expected.read_outputs()))


@pytest.mark.usefixtures("frequent_points")
@pytest.mark.parametrize("case", METHOD_CASES)
def test_outputs_are_identical_with_and_without_curve_also_after_rung(case, tmp_path):
    spec = build_spec(**METHOD_CASES[case])
    rung_outputs = train_run(spec, tmp_path / "on", 6).read_outputs()
    run = train_run(spec, tmp_path / "on")
    expected = train_run(spec, tmp_path / "off", record_curve=False)
    assert_same_outputs(run, expected)
    assert (list_steps(run), list_steps(expected)) == ([2, 4, 6, 8, 10], [])
    if spec.method == "uniot":  # its prediction is fitted on the subsample, so it differs from the whole target's
        return
    curve = run.read_curve()
    # The batches differ, and so does the rounding in 16 bits.
    np.testing.assert_allclose(curve.points[2].unknown_scores, rung_outputs.unknown_scores[curve.indices], atol=0.05)
    assert (curve.points[2].classes == rung_outputs.logits[curve.indices].argmax(1)).mean() > 0.9


@pytest.mark.usefixtures("frequent_points")
@pytest.mark.parametrize("until", [6, 12])
@pytest.mark.parametrize(
    ("class_name", "steps", "message"),
    [
        ("SideEffects", [2, 4, 6, 8, 10], None),
        ("LateScores", [8, 10], "no point at step 2: AssertionError('not calibrated')"),
        ("Uncopyable", [], "no learning curve: TypeError"),
    ],
)
def test_custom_method_has_same_result_with_and_without_curve(class_name, steps, message, until, tmp_path):
    spec = build_custom_spec(tmp_path, class_name)
    until += class_name == "LateScores"
    run = train_run(spec, tmp_path / "on", until)
    assert_same_outputs(run, train_run(spec, tmp_path / "off", until, record_curve=False))
    assert [point.step for point in getattr(run.read_curve(), "points", [])] == [step for step in steps if step < until]
    assert message is None or message in (run.path / "log.txt").read_text()


@pytest.mark.usefixtures("frequent_points")
def test_killed_run_has_same_curve_although_its_file_is_newer_than_checkpoint(tmp_path):
    spec = build_spec("sta")
    run = train_run(spec, tmp_path / "killed", 5)
    checkpoint = run.checkpoint_path.read_bytes()
    train_run(spec, run.path, 9).discard_result()
    run.checkpoint_path.write_bytes(checkpoint)
    expected = train_run(spec, tmp_path / "uninterrupted")
    np.testing.assert_equal(train_run(spec, run.path).read_curve().to_arrays(), expected.read_curve().to_arrays())


@pytest.mark.usefixtures("frequent_points")
def test_stop_request_interrupts_point_and_resumed_run_repeats_it(tmp_path, monkeypatch):
    monkeypatch.setattr("trainables.loaders.batch_loader.get_eval_batch_size", lambda *_: 8)
    spec, driver, run = build_spec("dance"), LocalDriver(), RunDirectory(tmp_path / "stopped")
    worker, launch_point = Worker(configure_device(), driver.files), recorder.CurveRecorder.launch_point
    expected = train_run(spec, tmp_path / "uninterrupted")
    with monkeypatch.context() as patch:
        patch.setattr(
            recorder.CurveRecorder, "launch_point", lambda *arguments: worker.request_stop() or launch_point(*arguments)
        )
        run_jobs(driver, worker, [driver.create_request(spec, run.path)])
    assert run.read_checkpoint()["step"] == 2
    assert_same_outputs(train_run(spec, run.path), expected)
    np.testing.assert_equal(run.read_curve().to_arrays(), expected.read_curve().to_arrays())


@pytest.mark.usefixtures("frequent_points")
def test_damaged_curve_loses_only_its_points(tmp_path):
    spec = build_spec("dance")
    run = train_run(spec, tmp_path / "damaged", 7)
    run.curve_path.write_bytes(run.curve_path.read_bytes()[:-40] + bytes(40))
    assert_same_outputs(train_run(spec, run.path), train_run(spec, tmp_path / "intact"))
    assert list_steps(run) == [8, 10]


def test_schedule_stays_within_budget_and_subsamples_of_one_seed_are_nested():
    rng = np.random.default_rng(0)
    for _ in range(200):
        steps, image_count, step_cost = (int(10 ** rng.uniform(0, exponent)) for exponent in (5, 4.5, 3))
        options = {"steps": steps, "min_interval": 2, "image_count": image_count, "seed": 3}
        plan = schedule.plan_curve(training_cost=steps * step_cost, **options)
        assert len(plan.steps) * len(plan.indices) <= 0.025 * (steps * step_cost + image_count)
        assert all(0 < step < steps for step in plan.steps)
        assert len(plan.steps) == 9 or steps * step_cost < 12_000 or steps < 20
        assert set(plan.indices) <= set(schedule.plan_curve(training_cost=2 * steps * step_cost, **options).indices)


def test_mean_losses_ignore_absent_terms_and_omit_incomplete_window():
    losses = {"late": np.r_[np.full(15, np.nan), np.arange(10.0)]}
    np.testing.assert_equal(compute_mean_losses(losses, 40), ([10, 20], {"late": [np.nan, 2]}))
    np.testing.assert_equal(compute_mean_losses(losses, 25), ([10, 20, 25], {"late": [np.nan, 2, 7]}))
