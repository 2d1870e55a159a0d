"""The recipe's settings in study files and custom methods: defaults, hashes and ranges."""

import numpy as np
import pytest
import torch
from optuna.distributions import FloatDistribution, IntDistribution

from tests.runs import build_spec
from tests.studies import load_plan, write_study
from trainables.errors import InputError
from trainables.methods.registry import find_method
from trainables.methods.user_method import read_custom_method
from trainables.preparation.serialized_spec import SerializedRunSpec
from trainables.runtime.device import DeviceConfig
from trainables.training.trainer import build_trainer
from trainables.training_recipe import RECIPE_NAMES, TrainingRecipe

RELEASED_VALUES = {"optimizer": "sgd", "weight_decay": 5e-4, "lr_schedule": "inverse", "warmup_steps": 0}
METHOD_TEMPLATE = """
from dataclasses import dataclass

from trainables.methods.{module} import {parent}
from trainables.settings import override_default, setting


class Mine({parent}):
    version = "1"

    @dataclass(frozen=True)
    class Settings({parent}.Settings):
        {declaration}

    def loss(self, batch):
        self.optimizer = None
        return super().loss(batch) | {{"penalty": {weight} * self.classifier.weight.abs().sum()}}
"""


def write_method(directory, declaration, weight="0", parent="OVANet"):
    directory.mkdir(exist_ok=True)
    source = METHOD_TEMPLATE.format(module=parent.lower(), parent=parent, declaration=declaration, weight=weight)
    (directory / "mine.py").write_text(source)
    return f"{directory / 'mine.py'}:Mine"


def load_cell(directory, **content):
    [cell] = load_plan(write_study(directory, **content)).cells
    return cell


def load_spec(directory, **content):
    return load_cell(directory, **content).base.build_run_spec(0)


def train_and_predict(method, **values):
    with SerializedRunSpec(build_spec(method, steps=4, **values)).load_spec() as spec:
        trainer = build_trainer(spec, DeviceConfig(torch.device("cpu")))
        trainer.train_until(4)
        return trainer.evaluate_target().logits


@pytest.mark.parametrize(
    ("content", "factor"),
    [({}, 1), ({"backbone": "resnet18"}, 0.1), ({"backbone": "resnet18", "freeze": True}, 1)],
)
def test_only_changed_values_change_hash(content, factor, tmp_path):
    base = load_cell(tmp_path, **content).base
    spec = base.build_run_spec(0)
    assert base.values["backbone_lr_factor"] == factor
    assert not [key for key in spec.identity["settings"] if key.endswith(RECIPE_NAMES)]
    assert load_spec(tmp_path, **content, **RELEASED_VALUES, backbone_lr_factor=factor).hash == spec.hash
    changes = dict(zip(RECIPE_NAMES, ["adamw", 0, 0.1 / factor, "cosine", 1], strict=True))
    hashes = {load_spec(tmp_path, **content, **{name: value}).hash for name, value in changes.items()}
    assert len(hashes - {spec.hash}) == len(changes)


@pytest.mark.parametrize("method", ["dance", "uan"])
def test_defaults_follow_optimizer_and_specified_values_override_them(method, tmp_path):
    for content, expected in (({}, (3e-4, 0.05)), ({"lr": 0.01, "weight_decay": 5e-4}, (0.01, 5e-4))):
        settings = load_spec(tmp_path, method=method, optimizer="adamw", **content).settings
        assert (settings.lr, settings.weight_decay) == expected


def test_data_set_learning_rate_is_not_used_with_another_optimizer(tmp_path):
    inheriting_method = find_method(
        *read_custom_method(write_method(tmp_path, 'optimizer: str = "adamw"', parent="UAN"))
    )
    for method, values in ((find_method("uan"), {"optimizer": "adamw"}), (inheriting_method, {})):
        assert method.Settings.from_values(values, method.data_set_defaults["office_home"], 4).lr == 3e-4
    assert find_method("uan").data_set_defaults["office_home"] == {"lr": 0.01}


def test_built_in_ranges_follow_optimizer_and_steps(tmp_path):
    def get_space(names, **content):
        return load_cell(tmp_path, search={"space": names}, **content).space

    assert get_space(["lr"])["lr"] == FloatDistribution(0.001, 0.3, log=True)
    assert get_space(["lr"], optimizer="adamw")["lr"] == FloatDistribution(3e-5, 0.01, log=True)
    assert get_space(["lr", "optimizer"])["lr"] == FloatDistribution(3e-5, 0.3, log=True)
    assert get_space(["warmup_steps"], steps=500)["warmup_steps"] == IntDistribution(0, 100)
    assert get_space(list(RECIPE_NAMES)).keys() == set(RECIPE_NAMES)
    assert load_cell(tmp_path, search={"trials": 2}).space.keys().isdisjoint(RECIPE_NAMES)
    sensitivity = load_cell(tmp_path, sensitivity=["lr", "optimizer"]).sensitivity
    assert sensitivity["lr"] == FloatDistribution(0.001, 0.1, log=True)


@pytest.mark.parametrize(
    ("declaration", "weight", "hashed_values"),
    [
        ("weight_decay: float = 0.25", "self.settings.weight_decay", {"weight_decay": 0.25}),
        ("weight_decay: float = 5e-4", "(self.settings.weight_decay > 0) / 4", {"weight_decay": 5e-4}),
        ("warmup_steps: int = setting(4, hashed='if_changed')", "1 / getattr(self.settings, 'warmup_steps')", {}),
        ("optimizer: str = 'lion'", "1 / len(self.settings.optimizer)", {"optimizer": "lion"}),
        ("weight_decay = 0.25", "self.settings.weight_decay", {}),
        ("warmup_steps = property(lambda self: self.steps)", "1 / self.settings.warmup_steps", {}),
    ],
)
def test_setting_that_custom_code_reads_keeps_its_results_and_hash(declaration, weight, hashed_values, tmp_path):
    method, reference = write_method(tmp_path / "a", declaration, weight), write_method(tmp_path / "b", "pass", "0.25")
    np.testing.assert_array_equal(train_and_predict(method), train_and_predict(reference))
    expected = load_spec(tmp_path, method=reference).identity
    expected["settings"] |= hashed_values
    assert load_spec(tmp_path, method=method).identity == expected


def test_setting_that_custom_code_reads_has_no_built_in_range(tmp_path):
    method = write_method(tmp_path, "weight_decay: float = 0.25", "self.settings.weight_decay")
    with pytest.raises(InputError, match="no built-in range"):
        load_cell(tmp_path, method=method, sensitivity=["weight_decay"])


@pytest.mark.parametrize(
    ("declaration", "weight", "values"),
    [
        ("optimizer: str = 'adamw'", "0", {"optimizer": "adamw"}),
        ("weight_decay: float = setting(0.5, low=0.1, high=1)", "0", {"weight_decay": 0.5}),
        (
            "warmup_steps: int = override_default('warmup_steps', 2)",
            "0 * self.settings.warmup_steps",
            {"warmup_steps": 2},
        ),
    ],
)
def test_redeclared_field_is_default_of_recipe(declaration, weight, values, tmp_path):
    method, reference = write_method(tmp_path / "a", declaration, weight), write_method(tmp_path / "b", "pass")
    np.testing.assert_array_equal(train_and_predict(method), train_and_predict(reference, **values))
    assert load_spec(tmp_path, method=method).hash == load_spec(tmp_path, method=reference, **values).hash
    restored_spec = load_spec(tmp_path, method=method, **{name: RELEASED_VALUES[name] for name in values})
    assert (restored_spec.settings.get_recipe(), restored_spec.settings.lr) == (TrainingRecipe(), 0.01)


@pytest.mark.parametrize(
    ("declaration", "content", "message"),
    [
        ("optimizer: str = 'adam'", {}, "sets optimizer to 'adam', but it should be one of sgd, adamw"),
        ("weight_decay: float = -1", {}, "sets weight_decay to -1, but it should be a number"),
        ("optimizer = 'adamw'", {}, "needs a type annotation"),
        ("optimizer: str = 'adamw'", {"optimizer": "adam"}, "optimizer is adam, but it should be 'sgd' or 'adamw'"),
        ("warmup_steps: int = 5", {"warmup_steps": -1}, "warmup_steps is -1, but it should be greater than or equal"),
        ("pass", {"backbone_lr_factor": -1}, "backbone_lr_factor is -1, but it should be greater than or equal to 0"),
    ],
)
def test_invalid_value_is_rejected(declaration, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_cell(tmp_path, method=write_method(tmp_path, declaration), **content)
