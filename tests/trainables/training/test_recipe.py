"""The optimizers and schedules, compared with their formulas and with torch's schedulers."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch

from tests.runs import build_spec, compute_step_gradients
from trainables.methods.contract import Stage
from trainables.runtime.device import DeviceConfig
from trainables.settings import TrainingSettings
from trainables.training import optimizer
from trainables.training.stage_timeline import StageTimeline
from trainables.training.trainer import build_trainer

CPU_CONFIG = DeviceConfig(torch.device("cpu"))


def list_learning_rates(stages, **values):
    timeline = StageTimeline(stages, settings := TrainingSettings(**values))
    return [
        timeline.compute_learning_rate(timeline.find_resumed_stage(step + 1), step) for step in range(settings.steps)
    ]


def copy_state(trainer):
    return {name: array.copy() for name, array in trainer.get_state().items() if name != "seconds"}


def test_warmup_and_cosine_decay_match_torch_schedulers():
    sgd, schedulers = torch.optim.SGD([torch.zeros(1)], lr=0.2), torch.optim.lr_scheduler
    parts = [schedulers.LinearLR(sgd, 1 / 5, total_iters=4), schedulers.CosineAnnealingLR(sgd, 16)]
    scheduler, expected = schedulers.SequentialLR(sgd, parts, [4]), []
    for _ in range(20):
        expected += scheduler.get_last_lr()
        sgd.step()
        scheduler.step()
    actual = list_learning_rates([Stage(0)], steps=20, lr=0.2, lr_schedule="cosine", warmup_steps=4)
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(("schedule", "last_factor"), [("inverse", 6**-0.75), ("cosine", 0.5), ("constant", 1)])
def test_restart_repeats_warmup_and_decay(schedule, last_factor):
    stages = [Stage(0), Stage(0.25), Stage(0.5, restart=True, rate=2)]
    actual = list_learning_rates(stages, steps=8, lr=3, lr_schedule=schedule, warmup_steps=2)
    assert actual == pytest.approx([1, 2, 3, 3 * last_factor, 2, 4, 6, 6 * last_factor])


def test_hashed_values_are_equal_exactly_if_learning_rates_are():
    rates_by_hashed_values = {}
    for schedule in ("inverse", "cosine", "constant"):
        for warmup_steps in range(7):
            values = {"steps": 5, "lr_schedule": schedule, "warmup_steps": warmup_steps}
            rates = tuple(list_learning_rates([Stage(0)], **values))
            key = repr(TrainingSettings(**values).get_hashed_values())
            assert rates_by_hashed_values.setdefault(key, rates) == rates
    assert len(set(rates_by_hashed_values.values())) == len(rates_by_hashed_values)


@pytest.mark.parametrize("optimizer_name", ["sgd", "adamw"])
def test_updates_match_formula(optimizer_name):
    values = {"lr": 0.02, "weight_decay": 0.3, "backbone_lr_factor": 0.25, "lr_schedule": "constant"}
    trainer = build_trainer(build_spec("dann", optimizer=optimizer_name, **values), CPU_CONFIG)
    parameters = dict(trainer.method.named_parameters())
    first_moments, second_moments = dict.fromkeys(parameters, 0), dict.fromkeys(parameters, 0)
    for step in (1, 2, 3):
        initial_parameters = deepcopy(parameters)
        trainer.train_until(step)
        for name, parameter in parameters.items():
            value, gradient = initial_parameters[name].double(), parameter.grad.double()
            if optimizer_name == "sgd":
                gradient = gradient + 0.3 * value
                first_moments[name] = 0.9 * first_moments[name] + gradient
                update = gradient + 0.9 * first_moments[name]
            else:
                first_moments[name] = 0.9 * first_moments[name] + 0.1 * gradient
                second_moments[name] = 0.999 * second_moments[name] + 0.001 * gradient**2
                denominator = (second_moments[name] / (1 - 0.999**step)).sqrt() + 1e-8
                update = first_moments[name] / (1 - 0.9**step) / denominator + 0.3 * value * (value.ndim > 1)
            expected = value - (0.005 if name.startswith("backbone.") else 0.02) * update
            torch.testing.assert_close(parameter.double(), expected, rtol=1e-5, atol=1e-6, msg=name)


def test_adamw_exempts_embeddings_of_transformer_from_decay():
    spec = build_spec("source_only", backbone="test_vit", pretrained=False, optimizer="adamw")
    trainer = build_trainer(spec, CPU_CONFIG)
    groups, network = trainer.optimizer.parameter_groups, trainer.method.backbone.network
    decays = {parameter: group.weight_decay for group in groups for parameter in group.parameters.values()}
    exempt_parameters = (network.pos_embed, network.cls_token, network.norm.weight, network.blocks[0].attn.qkv.bias)
    assert {decays[parameter] for parameter in exempt_parameters} == {0}
    assert decays[network.blocks[0].attn.qkv.weight] == decays[trainer.method.classifier.weight] == 0.05


@pytest.mark.parametrize("values", [{}, {"precision": "float16"}, {"method": "sta"}])
def test_adamw_run_resumes_bit_for_bit(values):
    spec = build_spec(optimizer="adamw", lr_schedule="cosine", warmup_steps=3, steps=7, **values)
    trainer, checkpoints = build_trainer(spec, CPU_CONFIG), []
    for step in (2, 5, 7):
        trainer.train_until(step)
        checkpoints.append(copy_state(trainer) | {"seconds": np.array(0)})
    for checkpoint in checkpoints[:-1]:
        resumed = build_trainer(spec, CPU_CONFIG)
        resumed.load_state(checkpoint)
        resumed.train_until(7)
        np.testing.assert_equal(copy_state(resumed), copy_state(trainer))


def test_overflow_skips_adamw_update_and_its_count():
    trainer = build_trainer(build_spec(optimizer="adamw", precision="float16"), CPU_CONFIG)
    trainer.train_until(2)
    compute_step_gradients(trainer)
    expected = copy_state(trainer)
    trainer.method.classifier.weight.grad[0, 0] = math.inf
    trainer.optimizer.update_parameters(torch.tensor(trainer.optimizer.lr_factors))
    actual = copy_state(trainer)
    assert actual["update_count/classifier.weight"] > 0
    assert actual["loss_scaler/scale"] == expected["loss_scaler/scale"] / 2 < optimizer.INITIAL_LOSS_SCALE
    assert all(np.array_equal(actual[name], array) for name, array in expected.items() if "loss_scaler" not in name)


def test_restart_resets_adamw_update_count(monkeypatch):
    monkeypatch.setattr("trainables.methods.ovanet.OVANet.stages", lambda _: [Stage(0), Stage(0.5, restart=True)])
    trainer = build_trainer(build_spec("ovanet", optimizer="adamw", steps=6), CPU_CONFIG)
    trainer.train_until(5)
    assert trainer.get_state()["update_count/classifier.weight"] == 2
