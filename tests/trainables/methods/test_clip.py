import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.runs import build_spec, compute_step_gradients
from trainables.methods.clip_calibration import compute_calibration_loss, fit_temperature
from trainables.runtime.device import DeviceConfig
from trainables.training.trainer import build_trainer

CPU = DeviceConfig(torch.device("cpu"))


def compute_softmax(values):
    exponentials = [math.exp(value - max(values)) for value in values]
    return [value / sum(exponentials) for value in exponentials]


def compute_reference_calibration_loss(logits, labels):
    rows = [(compute_softmax(row), label) for row, label in zip(logits.tolist(), labels.tolist(), strict=True)]
    known = [(p, label) for p, label in rows if label >= 0]
    loss = np.mean([-math.log(p[label]) for p, label in known])
    for index in range(15):
        if bin_rows := [(p, label) for p, label in known if index / 15 < max(p) <= (index + 1) / 15]:
            accuracy = np.mean([np.argmax(p) == label for p, label in bin_rows])
            loss += len(bin_rows) / len(known) * abs(np.mean([max(p) for p, _ in bin_rows]) - accuracy)
    return loss + np.mean([max(p) - 1 / len(p) for p, label in rows if label < 0])


def generate_cosines(class_count, seed=0):
    """Return cosines like CLIP's, which are slightly higher for the true class, and the labels."""
    rng = np.random.default_rng(seed)
    labels = np.arange(300) % class_count
    return rng.normal(0.2, 0.03, (300, class_count)) + 0.06 * np.eye(class_count)[labels], labels


def compute_cosines(spec, image_set):
    features = np.load(image_set.features_path)[np.load(image_set.index_path)["rows"]]
    embeddings = load_file(spec.prompts.embeddings_path)["embeddings"].numpy()
    return features / np.linalg.norm(features, axis=1, keepdims=True) @ embeddings.T


@pytest.mark.parametrize("scale", [0.3, 2, 30])
def test_calibration_loss_matches_reference(scale):
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(0, scale, (80, 4)), rng.integers(-1, 4, 80)
    assert compute_calibration_loss(logits, labels) == pytest.approx(compute_reference_calibration_loss(logits, labels))


def test_temperature_is_near_the_minimum_over_all_splits_of_three_classes():
    cosines, labels = generate_cosines(3)

    def compute_total_loss(temperature):
        pairs = ([0, 1], [0, 2], [1, 2])
        indices = [np.array([pair.index(label) if label in pair else -1 for label in labels]) for pair in pairs]
        return sum(map(compute_calibration_loss, [cosines[:, pair] / temperature for pair in pairs], indices))

    min_loss = min(map(compute_total_loss, np.geomspace(0.001, 1, 200)))
    assert compute_total_loss(fit_temperature(cosines, labels)) < 1.02 * min_loss


@pytest.mark.parametrize("class_count", [3, 4, 9])
def test_temperature_scales_with_cosines_and_ignores_class_order(class_count):
    cosines, labels = generate_cosines(class_count, seed=class_count)
    order, expected = np.random.default_rng(0).permutation(class_count), fit_temperature(cosines, labels)
    assert fit_temperature(cosines[:, order], order.argsort()[labels]) == expected
    assert fit_temperature(cosines * 10**0.5, labels) == pytest.approx(expected * 10**0.5, rel=0.02)


def test_two_classes_use_temperature_of_clip():
    assert fit_temperature(*generate_cosines(2)) == 0.01


def test_zero_shot_predicts_with_unchanged_embeddings_whatever_steps_is():
    spec = build_spec("clip_zero_shot", steps=100_000, lr=10)
    assert spec.hash == build_spec("clip_zero_shot", steps=3, batch_size=4).hash
    trainer = build_trainer(spec, CPU)
    trainer.train_until(spec.settings.steps)
    np.testing.assert_allclose(
        trainer.evaluate_target().logits, compute_cosines(spec, spec.data.target) / 0.01, atol=1e-4
    )


def test_distillation_loss_matches_reference_and_only_unit_rows_train():
    spec = build_spec("clip_distillation", lr=1, warmup_steps=0)
    trainer = build_trainer(spec, CPU)
    trainer.train_until(5)
    [weights] = (parameter.detach().clone() for parameter in trainer.method.parameters())
    assert not torch.allclose(weights, load_file(spec.prompts.embeddings_path)["embeddings"], atol=1e-5)
    np.testing.assert_allclose(weights.norm(dim=1), 1, rtol=1e-6)

    temperature = fit_temperature(compute_cosines(spec, spec.data.source), trainer.loader.source_labels)
    batch, terms = compute_step_gradients(trainer)
    teacher_cosines, losses = compute_cosines(spec, spec.data.target)[batch.target_indices], []
    for cosines, feature in zip(teacher_cosines, batch.features["target"], strict=True):
        student = compute_softmax([float(row @ feature / feature.norm()) / 0.05 for row in weights])
        teacher = compute_softmax((cosines / temperature).tolist())
        losses.append(-sum(q * math.log(p + 1e-5) for p, q in zip(student, teacher, strict=True)))
    assert terms["distillation"].item() == pytest.approx(np.mean(losses), rel=1e-3)
