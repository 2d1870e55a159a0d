"""The methods, trainer, optimizer and schedule, compared with traces that the authors' scripts computed."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from analysis.metrics import UNKNOWN, compute_metrics, compute_predictions
from trainables.loaders.batch_loader import StepInputs
from trainables.methods.contract import Problem
from trainables.methods.registry import find_method
from trainables.models.backbones import ImageBackbone
from trainables.runtime.device import DeviceConfig
from trainables.training.trainer import Trainer


def load_trace(name):
    return json.loads((Path(__file__).parent / "traces" / f"{name}.json").read_text())


INPUTS = {name: torch.from_numpy(np.array(value)) for name, value in load_trace("inputs").items()}


class TraceLoader:
    """A `BatchLoader` that replays the batches of the traces."""

    def sample_batch(self, step, views):
        return {"step": np.array(step)}

    def build_inputs(self, batch, views):
        step = batch["step"]
        rows = {domain: INPUTS[f"{domain}_batches"][step] for domain in ("source", "target")}
        rows["negatives"] = INPUTS["negative_batches"][step - 6]  # the script used these instead of mined images
        images = [INPUTS[f"{view.domain}_images"][rows[name]] for name, view in views.items()]
        return StepInputs(torch.cat(images), INPUTS["source_labels"][rows["source"]], rows["target"])

    def iter_eval_batches(self):
        yield INPUTS["target_images"]


def build_trace_trainer(name, **settings):
    conv = nn.Conv2d(3, 4, 3, padding=1, bias=False)
    network = nn.Sequential(conv, nn.BatchNorm2d(4), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten())
    backbone = ImageBackbone(network, 16, pretrained=True, mean=[0.0] * 3, std=[1.0] * 3)
    method_class = find_method(name)
    method = method_class(
        method_class.Settings(steps=12, batch_size=6, **settings).resolve_defaults(4), backbone, Problem(4, 30, 0)
    )
    method.double().to(memory_format=torch.channels_last)
    with torch.no_grad():
        conv.weight.copy_(INPUTS["conv_weight"])
        method.classifier.weight.copy_(INPUTS["classifier_weight"])
        if hasattr(method, "one_vs_all"):
            method.one_vs_all.weight.copy_(INPUTS["one_vs_all_weight"])
    return Trainer(method, TraceLoader(), DeviceConfig(torch.device("cpu")))


def assert_matches_trace(trainer, trace):
    trainer.train_until(13)  # the scripts run one more step than their schedule has
    outputs, threshold = trainer.evaluate_target(), trainer.method.threshold
    tolerances = {"rtol": 0, "atol": 1e-9}
    np.testing.assert_allclose(np.nansum(list(outputs.losses.values()), 0), trace["total_loss"], **tolerances)
    np.testing.assert_allclose(outputs.logits, trace["class_logits"], **tolerances)
    running_mean = trainer.method.backbone.network[1].running_mean
    np.testing.assert_allclose(running_mean, trace["batch_norm_running_mean"], **tolerances)
    assert (compute_predictions(outputs.logits, outputs.unknown_scores, threshold) % 5).tolist() == trace["prediction"]
    labels = np.where(INPUTS["target_labels"] == 4, UNKNOWN, INPUTS["target_labels"])
    actual = compute_metrics(outputs.logits, outputs.unknown_scores, threshold, labels)
    return {name: actual[name] for name in trace["metrics"]}


def test_dance_matches_trace():
    trainer, trace = build_trace_trainer("dance", margin=0.3), load_trace("dance")
    assert assert_matches_trace(trainer, trace) == pytest.approx(trace["metrics"])
    np.testing.assert_allclose(trainer.method.memory, trace["memory_bank"], rtol=0, atol=1e-9)


@pytest.mark.parametrize(("name", "settings"), [("ovanet", {}), ("ovanet_negatives", {"negative_threshold": 0})])
def test_ovanet_matches_trace(name, settings):
    trainer, trace = build_trace_trainer(name, **settings), load_trace(name)
    actual = assert_matches_trace(trainer, trace)
    with torch.no_grad():
        known_probabilities = trainer.method.compute_ova_probabilities(trainer.features(INPUTS["target_images"]))[:, 1]
    np.testing.assert_allclose(known_probabilities, trace["known_probability"], rtol=0, atol=1e-9)
    assert actual == pytest.approx(trace["metrics"])
