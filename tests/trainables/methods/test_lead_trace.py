"""LEAD in the trainer, compared with a trace that its authors' code computed on given features."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from analysis.metrics import compute_predictions
from tests.trainables.methods.feature_replay import assert_close, to_tensor
from trainables.loaders.batch_loader import StepInputs
from trainables.methods import lead
from trainables.methods.contract import Problem
from trainables.models.backbones import Adapter
from trainables.runtime.device import DeviceConfig
from trainables.training.trainer import Trainer

TRACE = json.loads((Path(__file__).parent / "traces" / "lead.json").read_text())
STEPS = [TRACE["source_step"], *TRACE["target_steps"]]


class TraceLoader:
    """A `BatchLoader` that replays the trace's batches, and retains the latest for its gradient."""

    def sample_batch(self, step, views):
        return {"step": np.array(step)}

    def build_inputs(self, samples, views):
        step = STEPS[samples["step"]]
        assert list(views) == ["source" if "labels" in step else "target"]
        self.features = to_tensor(step["features"]).requires_grad_()
        return StepInputs(self.features, to_tensor(step.get("labels", [])), to_tensor(step.get("target_indices", [])))

    def iter_eval_batches(self, indices=None):
        yield to_tensor(TRACE["target_features"])


@pytest.fixture
def trainer():
    """A trainer with one source step and two target steps, whose learning rate of 0 leaves the weights unchanged."""
    settings = lead.LEAD.Settings(steps=3, source_fraction=1 / 3, batch_size=6, lr=0, bottleneck_width=7)
    method = lead.LEAD(settings.resolve_defaults(4), Adapter(8), Problem(4, 40, 0)).double()
    state = {name.replace("_", "."): values for name, values in TRACE["weights"].items()}
    state |= {f"norm.{name}": values for name, values in TRACE["before"].items()}
    assert not method.load_state_dict({name: to_tensor(state[name]) for name in state}, strict=False).unexpected_keys
    return Trainer(method, TraceLoader(), DeviceConfig(torch.device("cpu")))


def assert_statistics_match(method, step):
    assert_close(method.norm.running_mean, step["after"]["running_mean"])
    assert_close(method.norm.running_var, step["after"]["running_var"])


def test_lead_matches_trace(trainer, monkeypatch):
    method, refresh = trainer.method, TRACE["refresh"]
    # These two results may vary with scikit-learn's version.
    monkeypatch.setattr(lead, "estimate_class_count", lambda *_: refresh["clusters"])
    monkeypatch.setattr(lead, "compute_upper_mean", lambda _: max(refresh["mixture_means"]))
    trainer.train_until(1)
    assert_close(trainer.losses.get_latest()["classification"], STEPS[0]["loss"])
    assert_close(trainer.loader.features.grad, STEPS[0]["gradient"]["features"])
    assert_close(method.direction.grad, STEPS[0]["gradient"]["direction"])
    assert_close(method.length.grad, STEPS[0]["gradient"]["length"])
    assert_statistics_match(method, STEPS[0])

    feature_bank, probability_bank = np.array(refresh["feature_bank"]), np.array(refresh["probability_bank"])
    for step in STEPS[1:]:
        trainer.train_until(trainer.step + 1)
        assert method.pseudo_labels.tolist() == refresh["pseudo_labels"]
        assert_close(method.label_weights, refresh["label_weights"])
        terms, loss = trainer.losses.get_latest(), step["loss"]
        actual = [terms["pseudo_label"] / 0.3, terms["decomposition"], terms["neighbor"], sum(terms.values())]
        assert_close(actual, [loss["label"], loss["split"], loss["neighbour"], loss["total"]])
        assert_close(trainer.loader.features.grad, step["gradient"]["features"])
        assert_close(method.bottleneck.weight.grad, step["gradient"]["bottleneck_weight"])
        assert_statistics_match(method, step)
        feature_bank[step["target_indices"]] = step["after"]["feature_rows"]
        probability_bank[step["target_indices"]] = step["after"]["probability_rows"]
        assert_close(method.feature_bank, feature_bank)
        assert_close(method.probability_bank, probability_bank)

    outputs = trainer.evaluate_target()
    assert_close(outputs.unknown_scores, TRACE["test"]["unknown_score"])
    predictions = compute_predictions(outputs.logits, outputs.unknown_scores, method.threshold)
    assert (predictions % 5).tolist() == TRACE["test"]["prediction"]


def test_class_count_and_mixture_match_trace_with_its_scikit_learn(trainer):
    pytest.importorskip("sklearn", minversion="1.9")
    trainer.train_until(2)
    assert trainer.method.target_class_count == TRACE["refresh"]["clusters"]
    assert_close(trainer.method.label_weights, TRACE["refresh"]["label_weights"])
