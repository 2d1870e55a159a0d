"""The hooks around the steps: periods, restarts of the schedule, and a prediction that needs the whole target."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.runs import build_spec
from trainables.runtime.device import configure_device
from trainables.training.trainer import build_trainer

METHOD_SOURCE = """
import torch

from trainables.methods.contract import Stage
from trainables.methods.ovanet import OVANet
from trainables.runtime.coroutines import call_in_thread


class Periodic(OVANet):
    def add_heads(self):
        super().add_heads()
        self.register_buffer("center", torch.zeros(self.backbone.width))
        self.register_buffer("score_offset", torch.zeros(()))
        self.calls = []

    def stages(self):
        return [Stage(0, period_steps=4), Stage(0.5, restart=True, period_steps=5)]

    def start_period(self, target, index):
        self.calls.append((self.stage, index, self.training))
        features = yield from target.collect_features()
        center = yield from call_in_thread(torch.mean, features.cpu(), 0)
        self.center.copy_(center + torch.rand(()))

    def loss(self, batch):
        return super().loss(batch) | {"distance": (batch.features["target"] - self.center).square().mean()}

    def fit_prediction(self, features):
        self.score_offset.copy_(features.sum(1).mean())

    def unknown_score(self, features, logits):
        return features.sum(1) - self.score_offset
"""


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "periodic.py").write_text(METHOD_SOURCE)
    return build_spec(f"{tmp_path / 'periodic.py'}:Periodic", steps=12)


def test_periods_are_counted_from_start_of_each_stage(spec):
    trainer, call_steps = build_trainer(spec, configure_device()), {}
    for step in range(12):
        trainer.train_until(step + 1)
        if trainer.method.calls:
            [call_steps[step]] = trainer.method.calls
            trainer.method.calls.clear()
    assert call_steps == {0: (0, 0, False), 4: (0, 1, False), 6: (1, 0, False), 11: (1, 1, False)}


def test_run_resumes_exactly_from_every_yield(spec):
    trainer, states = build_trainer(spec, configure_device()), []
    for condition in trainer.launch_steps(12):
        while condition and not condition():
            pass
        states.append({key: array.copy() for key, array in trainer.get_state().items()})
    expected = trainer.evaluate_target().logits
    assert len(states) > 12
    for state in states:
        resumed = build_trainer(spec, configure_device())
        resumed.load_state(state)
        resumed.train_until(12)
        np.testing.assert_array_equal(resumed.evaluate_target().logits, expected)


def test_restart_repeats_schedule_and_clears_momentum(spec):
    trainer, learning_rates = build_trainer(spec, configure_device()), []
    for step in range(12):
        weight = trainer.method.classifier.weight.detach().clone()
        trainer.train_until(step + 1)
        learning_rates.append(float(trainer.optimizer.parameter_groups[1].learning_rate))
        expected_first_momentum = trainer.method.classifier.weight.grad + 5e-4 * weight
        momentum = torch.from_numpy(trainer.get_state()["momentum/classifier.weight"])
        assert torch.allclose(momentum, expected_first_momentum.cpu(), atol=1e-7) == (step in (0, 6))
    assert learning_rates == pytest.approx([0.01 * (1 + 10 * step / 6) ** -0.75 for step in range(6)] * 2)


def test_prediction_is_fitted_on_target_and_not_on_held_out_images(spec):
    spec = replace(spec, data=replace(spec.data, held_out=spec.data.source))
    trainer = build_trainer(spec, configure_device())
    trainer.train_until(3)
    scores, target_count = trainer.evaluate_target().unknown_scores, trainer.method.problem.target_images
    assert abs(scores[:target_count].mean()) < 1e-4 < abs(scores[target_count:].mean())


@pytest.mark.parametrize(("method", "head_name"), [("uniot", "projector"), ("lead", "bottleneck")])
def test_step_applies_head_once(method, head_name):
    trainer, modes = build_trainer(build_spec(method, freeze=True, steps=2), configure_device()), []
    getattr(trainer.method, head_name).register_forward_hook(lambda head, *_: modes.append(head.training))
    trainer.train_until(2)
    assert modes.count(True) == 2
