"""Each baseline's loss and gradients, compared with a reference formula that is computed per image."""

import math

import pytest
import torch

from tests.runs import build_spec
from trainables.methods.contract import Batch, Problem
from trainables.methods.registry import find_method
from trainables.methods.uan import _normalize_weights
from trainables.models.backbones import Adapter, build_image_backbone
from trainables.runtime.device import DeviceConfig
from trainables.training.trainer import build_trainer

K, B, PROGRESS = 3, 5, 0.2
LABELS = [0, 2, 1, 1, 0]


class GradientReversal(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return -(2 / (1 + math.exp(-10 * PROGRESS)) - 1) * gradient


def compute_mean(values):
    return sum(values := list(values)) / len(values)


def compute_bce(probability, label):
    return -(probability if label else 1 - probability).log()


def compute_entropy(logits):
    return -sum(p * p.log() for p in logits.softmax(0))


def compute_cross_entropy(logits, label):
    return -logits.softmax(0)[label].log()


def compute_weighted_mean(weights, values):
    return compute_mean(weight.detach() * value for weight, value in zip(weights, values, strict=True))


def compute_reversed_d(method, b):
    return method.discriminator(GradientReversal.apply(b))[0].sigmoid()


def compute_dann_loss(method, source, target):
    classification = compute_mean(
        compute_cross_entropy(method.classifier(b), y) for b, y in zip(source, LABELS, strict=True)
    )
    return (
        classification
        + (
            compute_mean(compute_bce(compute_reversed_d(method, b), 1) for b in source)
            + compute_mean(compute_bce(compute_reversed_d(method, b), 0) for b in target)
        )
        / 2
    )


def compute_uan_loss(method, source, target):
    def compute_similarity(b):
        return method.similarity(b.detach())[0].sigmoid()

    def normalize_weights(weights):
        unit = [(w - min(weights)) / (max(weights) - min(weights)) for w in weights]
        return [w / compute_mean(unit) for w in unit]

    w_s = normalize_weights(
        [compute_entropy(method.classifier(b) / 10) / math.log(K) - compute_similarity(b) for b in source]
    )
    w_t = normalize_weights(
        [compute_similarity(b) - compute_entropy(method.classifier(b)) / math.log(K) for b in target]
    )
    return (
        compute_mean(compute_cross_entropy(method.classifier(b), y) for b, y in zip(source, LABELS, strict=True))
        + compute_weighted_mean(w_s, [compute_bce(compute_reversed_d(method, b), 1) for b in source])
        + compute_weighted_mean(w_t, [compute_bce(compute_reversed_d(method, b), 0) for b in target])
        + compute_mean(compute_bce(compute_similarity(b), 1) for b in source)
        + compute_mean(compute_bce(compute_similarity(b), 0) for b in target)
    )


def compute_etn_loss(method, source, target):
    def compute_r(b):
        powers = method.auxiliary(b.detach()).exp()
        return powers / (K + powers.sum())

    w = [(1 - compute_r(b).sum()) / compute_mean(1 - compute_r(other).sum() for other in source) for b in source]
    return (
        compute_weighted_mean(
            w, [compute_cross_entropy(method.classifier(b), y) for b, y in zip(source, LABELS, strict=True)]
        )
        + compute_weighted_mean(w, [compute_bce(compute_reversed_d(method, b), 1) for b in source])
        + compute_mean(
            compute_bce(compute_reversed_d(method, b), 0)
            + 0.2 * compute_entropy(method.classifier(b))
            + 10 * compute_bce(compute_r(b).sum(), 0)
            for b in target
        )
        + compute_mean(
            10 * compute_bce(compute_r(b).sum(), 1) + sum(compute_bce(compute_r(b)[k], y == k) for k in range(K))
            for b, y in zip(source, LABELS, strict=True)
        )
    )


def compute_sta_loss(method, source, target):
    def compute_gate(b):
        return method.gate(b)[0].sigmoid()

    pairs, classifier = list(zip(source, LABELS, strict=True)), method.classifier if method.stage < 2 else method.fresh
    loss = compute_mean(compute_cross_entropy(classifier(b), y) for b, y in pairs)
    if method.stage < 2:
        loss = loss + compute_mean(
            compute_bce(method.one_vs_rest(b)[k].sigmoid(), y == k) for b, y in pairs for k in range(K)
        )
    if method.stage == 1:
        ranked = sorted(target, key=lambda b: method.one_vs_rest(b).sigmoid().max())
        loss = loss + compute_mean(
            [
                *(compute_bce(compute_gate(b), 0) for b in ranked[:2]),
                *(compute_bce(compute_gate(b), 1) for b in ranked[-2:]),
            ]
        )
    if method.stage >= 2:
        w = [compute_gate(b) for b in target]
        loss = loss + 0.3 * (
            compute_mean(compute_bce(compute_reversed_d(method, b), 1) for b in source)
            + compute_weighted_mean(w, [compute_bce(compute_reversed_d(method, b), 0) for b in target])
        )
        loss = loss + 0.1 * compute_weighted_mean(w, [compute_entropy(classifier(b)) for b in target])
    if method.stage == 3:
        loss = loss + 0.3 * compute_mean(
            compute_cross_entropy(classifier(b), K) for b in sorted(target, key=compute_gate)[:2]
        )
    return loss


REFERENCE_LOSSES = {
    "dann": compute_dann_loss,
    "uan": compute_uan_loss,
    "etn": compute_etn_loss,
    "sta": compute_sta_loss,
}


def build_method(name, **settings):
    method_class = find_method(name)
    method = method_class(method_class.Settings(**settings).resolve_defaults(K), Adapter(7), Problem(K, 20, 0))
    return method.double().eval()  # disables dropout


@pytest.mark.parametrize(
    ("name", "stage"), [("dann", 0), ("uan", 0), ("etn", 0), *(("sta", stage) for stage in range(4))]
)
def test_loss_and_gradients_match_reference_formula(name, stage):
    method = build_method(name)
    method.stage = stage
    features = 3 * torch.randn(2, B, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(stage))
    views = dict(zip(("source", "target"), features.requires_grad_(), strict=True))
    logits = {view: method.logits(view_features) for view, view_features in views.items()}
    progress = torch.tensor(PROGRESS, dtype=torch.float64)
    actual = sum(method.loss(Batch(views, logits, torch.tensor(LABELS), torch.arange(B), progress)).values())
    expected = REFERENCE_LOSSES[name](method, *([method.bottleneck(row) for row in view] for view in features))
    assert actual.item() == pytest.approx(expected.item(), abs=1e-9)
    gradients = (
        torch.autograd.grad(loss, [features, *method.parameters()], allow_unused=True) for loss in (actual, expected)
    )
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-9)


def test_sta_and_uan_unknown_scores_match_rejection_rules():
    features = 30 * torch.randn(200, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    method = build_method("sta")
    method.stage = 3
    is_extra_class = method.fresh(method.bottleneck(features)).argmax(1) == K
    assert torch.equal(method.unknown_score(features, method.logits(features)) > method.threshold, is_extra_class)
    assert 0 < is_extra_class.sum() < 200
    method, row = build_method("uan"), features[:1] / 30
    w_t = method.similarity(method.bottleneck(row)).sigmoid() - compute_entropy(method.logits(row)[0]) / math.log(K)
    assert (method.unknown_score(row, method.logits(row)).item(), method.threshold) == pytest.approx((-w_t.item(), 0.5))


def test_equal_uan_weights_become_ones():
    assert _normalize_weights(torch.full((4,), 0.3)).tolist() == [1] * 4


@pytest.mark.parametrize(("name", "lr"), [("dann", 0.01), ("uan", 0.001), ("etn", 0.001), ("sta", 0.001)])
def test_lower_learning_rates_apply_only_to_fine_tuning(name, lr):
    cases = ({}, {"backbone": "small"}, {"freeze": True}, {"lr": 0.5})
    assert [build_method(name, **settings).settings.lr for settings in cases] == [lr, 0.01, 0.01, 0.5]


def test_sta_freezes_pretrained_backbone_for_two_stages_then_halves_learning_rate():
    spec = build_spec("sta", steps=28, weights="unread.pth")
    trainer = build_trainer(spec, DeviceConfig(torch.device("cpu")))
    assert trainer.timeline.starts == [0, 5, 9, 24]
    weight = trainer.method.backbone.network[0].weight
    initial_weight = weight.clone()
    trainer.train_until(9)
    assert torch.equal(weight, initial_weight)
    gate = trainer.method.gate.weight.clone()
    trainer.train_until(10)
    assert not torch.equal(weight, initial_weight)
    assert torch.equal(trainer.method.gate.weight, gate)
    assert trainer.optimizer.parameter_groups[1].learning_rate == pytest.approx(0.0005 * (1 + 90 / 28) ** -0.75)


def test_parameter_counts_match_table_1():
    def count_million_parameters(module):
        return sum(parameter.numel() for parameter in module.parameters()) / 1e6

    settings = find_method("dance_contrastive").Settings(backbone="resnet50").resolve_defaults(6)
    backbone = build_image_backbone(settings, None, 0)
    baseline, proposed = (
        find_method(name)(settings, backbone, Problem(6, 10, 0)) for name in ("dance", "dance_contrastive")
    )
    modules = backbone, baseline, proposed.projector, proposed
    assert [round(count_million_parameters(module), 1) for module in modules] == [23.5, 23.5, 8.4, 31.9]
    assert round(count_million_parameters(proposed.classifier), 2) == 0.01
