"""Captured steps compared with eager steps. With no GPU, `FakeCudaGraph` replays the CPU's operators."""

import random
import weakref
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch

from tests.fake_cuda_graph import FakeCudaGraph
from tests.runs import METHOD_CASES, build_spec
from trainables.kernels.validation import get_fallback_notice
from trainables.loaders import array_reader
from trainables.methods.dance import Dance
from trainables.methods.registry import METHODS
from trainables.methods.solvers import transport
from trainables.runtime.device import DeviceConfig, configure_device
from trainables.training import graphed_step, optimizer
from trainables.training.trainer import DeviceResources, build_trainer

HAS_GPU = torch.cuda.is_available()
EAGER_CONFIG = DeviceConfig(torch.device("cuda" if HAS_GPU else "cpu"), uses_fused_kernels=HAS_GPU)


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """A list with an entry for each replay."""
    if HAS_GPU:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    else:
        monkeypatch.setattr(graphed_step, "CudaGraph", FakeCudaGraph)
        # The CPU implementation of one_hot reads the label values, but the CUDA implementation does not.
        monkeypatch.setattr(torch.nn.functional, "one_hot", lambda labels, k: labels[:, None] == torch.arange(k))
        monkeypatch.setattr(transport, "can_branch", lambda tensor: False)
    replay_calls, replay_kernels = [], graphed_step.CudaGraph.replay_kernels
    monkeypatch.setattr(
        graphed_step.CudaGraph, "replay_kernels", lambda self: replay_calls.append(replay_kernels(self))
    )
    return replay_calls


def train_and_get_state(spec, device_config):
    random.seed(0), np.random.seed(0)
    trainer = build_trainer(spec, device_config)
    trainer.train_until(spec.settings.steps)
    return {name: value for name, value in trainer.get_state().items() if name != "seconds"}


def assert_matches_eager_run(spec):
    actual, expected = (
        train_and_get_state(spec, replace(EAGER_CONFIG, uses_cuda_graphs=True)),
        train_and_get_state(spec, EAGER_CONFIG),
    )
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=0.01 * HAS_GPU, atol=2e-3 * HAS_GPU, err_msg=name)


@pytest.mark.parametrize("settings", METHOD_CASES.values(), ids=METHOD_CASES)
def test_method_is_replayed_in_every_stage_and_matches_eager_run(settings, replays, capsys):
    spec = build_spec(**settings, steps=28, lr=1e-3, flip=True, crop=True, invert=0.5)
    assert_matches_eager_run(spec)
    assert "without a CUDA graph" not in capsys.readouterr().out
    stage_count = {"sta": 4, "ovanet_negatives": 2, "lead": 2}.get(settings["method"], 1)
    assert len(replays) == 28 - graphed_step.EAGER_STEPS * stage_count


@pytest.mark.parametrize("settings", [{"freeze": True}, {"backbone": "resnet18", "image_size": 32}])
@pytest.mark.parametrize("is_prefetched", [False, True])
def test_frozen_features_resnets_and_prefetched_images_are_replayed(settings, is_prefetched, replays, monkeypatch):
    if is_prefetched:
        monkeypatch.setattr(array_reader, "MAX_RESIDENT_FRACTION", 0)
        monkeypatch.setattr(array_reader, "MIN_PREFETCH_ROW_BYTES", 0)
    assert_matches_eager_run(build_spec(**settings, steps=5, lr=1e-5))
    assert len(replays) == 3


def test_loss_scaling_is_replayed(replays, monkeypatch):
    monkeypatch.setattr(optimizer, "INITIAL_LOSS_SCALE", 2.0**22)  # the first steps overflow
    spec = build_spec(precision="float16", steps=20, lr=1e-3)
    assert_matches_eager_run(spec)
    assert len(replays) == 18
    assert train_and_get_state(spec, replace(EAGER_CONFIG, uses_cuda_graphs=True))["loss_scaler/scale"] < 2**18


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_adamw_is_replayed_and_matches_eager_run(precision, replays, monkeypatch):
    monkeypatch.setattr(optimizer, "INITIAL_LOSS_SCALE", 2.0**20)  # the first steps in float16 overflow
    assert_matches_eager_run(build_spec(optimizer="adamw", lr=1e-4, warmup_steps=4, precision=precision))
    assert len(replays) == 10


def test_graph_check_restores_adamw_moments_and_update_counts(replays):
    """The step that is checked runs both eagerly and from the graph, but must count once."""
    spec = build_spec(optimizer="adamw", steps=graphed_step.EAGER_STEPS + 1)
    actual = train_and_get_state(spec, replace(EAGER_CONFIG, uses_cuda_graphs=True))
    expected = train_and_get_state(spec, EAGER_CONFIG)
    assert len(replays) == 1
    assert {float(value) for name, value in actual.items() if name.startswith("update_count/")} == {spec.settings.steps}
    for prefix in ("momentum/", "second_moment/"):
        actual_values, expected_values = (
            np.concatenate([value.ravel() for name, value in state.items() if name.startswith(prefix)])
            for state in (actual, expected)
        )
        assert np.linalg.norm(actual_values - expected_values) <= 0.01 * HAS_GPU * np.linalg.norm(expected_values)


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
@pytest.mark.parametrize("precision", ["auto", "float16", "float32"])
def test_resnet50_passes_comparison_step_at_every_precision(precision, replays, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    spec = build_spec(backbone="resnet50", image_size=32, steps=20, batch_size=36, precision=precision)
    state = train_and_get_state(spec, configure_device())
    assert get_fallback_notice() is None
    assert len(replays) == 18
    assert np.isfinite(state["loss/classification"]).all()


def read_device_value(self, batch):
    return 2 if batch.progress > 0.6 else 1


def count_steps_in_python(self, batch):
    self.step_count = getattr(self, "step_count", 0) + 1
    return 2 if self.step_count > 8 else 1


def count_steps_in_tensor_attribute(self, batch):
    self.step_count = getattr(self, "step_count", torch.zeros((), device=batch.labels.device))
    return self.step_count.add_(1).clone()


def replace_buffer(self, batch):
    self.memory = self.memory * 0.9
    return 1


def sample_on_cpu(self, batch):
    return 2 if np.random.random() < 0.5 else 1


def compute_warmup_weight(self, batch):
    return 1 + next(vars(self).setdefault("step_counter", count())) / 1000


@pytest.mark.parametrize(
    ("compute_weight", "reason"),
    [
        (read_device_value, "it synchronizes with the GPU"),
        (count_steps_in_python, "it keeps state in Python, in `step_count`"),
        (count_steps_in_tensor_attribute, "it keeps state in Python, in `step_count`"),
        (replace_buffer, "it keeps state in Python, in `memory`"),
        (sample_on_cpu, "it generates random numbers on the CPU"),
        (compute_warmup_weight, "its operations change from step to step"),
    ],
)
def test_uncapturable_method_runs_eagerly_and_logs_reason(compute_weight, reason, monkeypatch, capsys):
    class WeightedDance(Dance):
        def loss(self, batch):
            terms = super().loss(batch)
            return terms | {"classification": compute_weight(self, batch) * terms["classification"]}

    monkeypatch.setitem(METHODS, "dance", WeightedDance)
    assert_matches_eager_run(build_spec("dance", lr=1e-3))
    [line] = [line for line in capsys.readouterr().out.splitlines() if not line.startswith("Decoding")]
    assert reason in line


@pytest.mark.parametrize("failure_mode", ["raises", "skips the update"])
def test_incorrect_graph_is_detected_and_does_not_change_result(failure_mode, monkeypatch, capsys):
    capture_kernels = graphed_step.CudaGraph.capture_kernels

    def capture_incorrectly(self, function):
        if failure_mode == "raises":
            capture_kernels(self, function)
            raise RuntimeError("operation not permitted\nwhen stream is capturing")
        with monkeypatch.context() as patch:
            patch.setattr("trainables.training.optimizer.sgd", lambda *args, **options: None)
            return capture_kernels(self, function)

    monkeypatch.setattr(graphed_step.CudaGraph, "capture_kernels", capture_incorrectly)
    assert_matches_eager_run(build_spec(lr=1e-3))
    [line] = [line for line in capsys.readouterr().out.splitlines() if not line.startswith("Decoding")]
    assert ("capturing it failed" if failure_mode == "raises" else "a different result") in line


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
def test_dropout_works_after_cuda_rejects_capture(monkeypatch, capsys):
    capture_kernels = graphed_step.CudaGraph.capture_kernels
    monkeypatch.setattr(
        graphed_step.CudaGraph,
        "capture_kernels",
        lambda self, function: capture_kernels(self, lambda: function()["domain"].item()),
    )
    assert_matches_eager_run(build_spec("dann", lr=1e-3))
    assert "capturing it failed" in capsys.readouterr().out


@pytest.mark.skipif(not HAS_GPU, reason="the fake graph runs its kernels while it captures")
def test_verified_step_is_captured_without_comparison_and_gives_same_result(replays, monkeypatch):
    resources, states = DeviceResources(), []
    for _ in range(2):
        trainer = build_trainer(build_spec("dann"), replace(EAGER_CONFIG, uses_cuda_graphs=True), resources)
        trainer.train_until(12)
        states.append(trainer.get_state() | {"seconds": 0})
        trainer.release_graph()
        monkeypatch.delattr(graphed_step.GraphedStep, "_capture_and_compare", raising=False)
    np.testing.assert_equal(*states)
    assert len(replays) == 2 * (12 - graphed_step.EAGER_STEPS)


def test_graph_is_freed_with_trainer_without_garbage_collection():
    trainer = build_trainer(build_spec(), replace(EAGER_CONFIG, uses_cuda_graphs=True))
    trainer.train_until(graphed_step.EAGER_STEPS + 1)
    graph = weakref.ref(trainer.graphed_step._graph)
    del trainer
    assert graph() is None
