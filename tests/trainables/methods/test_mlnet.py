"""MLNet, compared with a trace of its authors' code and with its formulas on Python sets."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from analysis.metrics import compute_predictions
from tests.trainables.methods.feature_replay import (
    assert_close,
    build_replay_trainer,
    generate_step,
    normalize_rows,
    replay_step,
    to_tensor,
)
from tests.trainables.methods.test_traces import load_trace
from trainables.methods import mlnet
from trainables.methods.mlnet import MLNet


def test_steps_and_prediction_match_trace(monkeypatch):
    trace, trainer = load_trace("mlnet"), build_replay_trainer(MLNet, 4, 16, batch_size=6)
    method, weights = trainer.method, trace["weights"]
    method.classifier.weight.data = to_tensor(weights["classifier"])
    method.one_vs_all.weight.data = to_tensor(weights["is_not_class"] + weights["is_class"])
    method.memory.copy_(to_tensor(normalize_rows(trace["before"]["memory"])))
    for step in trace["steps"]:
        monkeypatch.setattr(mlnet, "sample_mixing_ratios", lambda features, step=step: to_tensor(step["mix"])[:, None])
        if step["t"] == 200:  # the authors refresh the sets after this write, and we do so before it
            method.memory[step["target_indices"]] = to_tensor(normalize_rows(step["target_features"]))
        terms, gradients = replay_step(trainer, step)
        assert_close(sum(terms.values()), step["loss"]["total"])
        assert_close(terms["mixup"], 0.1 * step["loss"]["mixup"])
        assert_close(terms["consistency"], 0.16 * step["loss"]["consistency"])
        assert_close(terms["neighbor_invariance"], 0.5 * step["loss"]["neighbour"])
        gradients["classifier"] = method.classifier.weight.grad
        gradients["is_not_class"], gradients["is_class"] = method.one_vs_all.weight.grad.chunk(2)
        for name, expected in step["gradient"].items():
            assert_close(gradients[name], expected)
        assert_close(method.memory, normalize_rows(step["after"]["memory"]))
        overlaps = method._compute_overlaps(torch.arange(16), torch.arange(16).expand(16, -1))
        assert_close(overlaps.fill_diagonal_(0), step["after"]["overlap"])
    trainer.loader.target = to_tensor(trace["test"]["features"])
    outputs = trainer.evaluate_target()
    assert_close(outputs.unknown_scores, trace["test"]["unknown_score"])
    assert outputs.logits.argmax(1).tolist() == trace["test"]["closed_prediction"]
    predictions = compute_predictions(outputs.logits, outputs.unknown_scores, method.threshold)
    assert (predictions % 5).tolist() == trace["test"]["prediction"]


def list_neighbors(memory, index, ratio, max_count):
    cosines = [-1 if other == index else row @ memory[index] for other, row in enumerate(memory)]
    neighbors = [other for other, cosine in enumerate(cosines) if cosine > ratio * max(cosines)]
    return set(sorted(neighbors, key=cosines.__getitem__)[-max_count:]), np.array(cosines)


@pytest.mark.parametrize(
    ("image_count", "ratio", "max_neighbors"), [(40, 0.875, 128), (40, 0.3, 128), (40, 0.3, 4), (3, 0.5, 128)]
)
def test_losses_match_formulas(image_count, ratio, max_neighbors, monkeypatch):
    rng = np.random.default_rng(image_count)
    settings = {"batch_size": 3, "neighbor_ratio": ratio, "max_neighbors": max_neighbors, "refresh_steps": 7}
    trainer, mixing_ratios = build_replay_trainer(MLNet, 5, image_count, **settings), rng.random(3)
    method, memory = trainer.method, normalize_rows(rng.normal(size=(image_count, 8)))
    monkeypatch.setattr(mlnet, "sample_mixing_ratios", lambda features: to_tensor(mixing_ratios)[:, None])
    monkeypatch.setattr(mlnet, "REFRESH_CHUNK_SIZE", 16)
    method.memory.copy_(to_tensor(memory))
    terms, _ = replay_step(trainer, step := generate_step(rng, 14, 3, 5, image_count))

    stored_sets = [list_neighbors(memory, index, ratio, max_neighbors)[0] for index in range(image_count)]
    memory[step["target_indices"]] = normalize_rows(step["target_features"])
    reject_weight, accept_weight = np.split(method.one_vs_all.weight.numpy(force=True), 2)
    expected = dict.fromkeys(("mixup", "consistency", "neighbor_invariance"), 0)
    for i, index in enumerate(step["target_indices"]):
        source, target = step["source_features"][i], step["target_features"][i]
        mixture = mixing_ratios[i] * source + (1 - mixing_ratios[i]) * target
        q_mixture, q_target = (special.expit((accept_weight - reject_weight) @ row) for row in (mixture, target))
        expected["mixup"] -= 0.1 * np.log(1 - q_mixture[step["labels"][i]] + 1e-8) / 3
        p = special.softmax(method.classifier.weight.numpy(force=True) @ target)
        expected["consistency"] -= 0.16 * (p @ q_target) / (3 * 5)
        neighbors, cosines = list_neighbors(memory, index, ratio, max_neighbors)
        for other in neighbors:
            first, second = stored_sets[index], stored_sets[other]
            overlap = len(first & second) / max(len(first | second), 1)
            log_r = np.log(special.softmax(10 * cosines)[other] + 1e-8)
            expected["neighbor_invariance"] -= 0.5 * overlap * log_r / len(neighbors) / 3
    assert {name: terms[name] for name in expected} == pytest.approx(expected, abs=1e-12)


def test_mixing_ratios_follow_beta_distribution():
    torch.manual_seed(0)
    assert stats.kstest(mlnet.sample_mixing_ratios(torch.empty(5000, 1))[:, 0], stats.beta(2, 2).cdf).pvalue > 0.01


@pytest.mark.parametrize(("image_count", "expected"), [(2817, 200), (55_388, 513)])
def test_default_refresh_period_grows_with_target(image_count, expected):
    assert build_replay_trainer(MLNet, 2, image_count, max_neighbors=1).stages[0].period_steps == expected


class SizeRecorder(TorchDispatchMode):
    """Records the element count of the largest tensor that an operator returns."""

    max_size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.max_size = max([self.max_size, *sizes])
        return result


def test_refresh_and_step_allocate_no_tensor_quadratic_in_target():
    rng, image_count = np.random.default_rng(0), 2000
    with SizeRecorder() as recorder:
        trainer = build_replay_trainer(MLNet, 2, image_count, batch_size=4)
        trainer.method.memory.copy_(to_tensor(normalize_rows(rng.random((image_count, 8)))))
        terms, _ = replay_step(trainer, generate_step(rng, 200, 4, 2, image_count))
    assert trainer.method.set_sizes.all()
    assert np.isfinite(terms["neighbor_invariance"])
    assert recorder.max_size <= 256 * image_count
