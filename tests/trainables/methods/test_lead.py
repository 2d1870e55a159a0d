"""LEAD's labels and losses against a calculation image by image, and the limits of its relabeling periods."""

import math
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from sklearn import manifold

from tests.runs import build_spec, build_striped_task, compute_step_gradients
from trainables.errors import InputError
from trainables.methods import lead
from trainables.methods.contract import Problem
from trainables.methods.solvers import clustering
from trainables.models.backbones import Adapter
from trainables.runtime.coroutines import run_to_completion
from trainables.runtime.device import DeviceConfig
from trainables.training.trainer import build_trainer
from trainables.training.worker import execute_run

CPU = DeviceConfig(torch.device("cpu"))
OVERLAPPING_CALLS = """
from concurrent.futures import ThreadPoolExecutor

import sklearn
from threadpoolctl import threadpool_info

from trainables.methods.solvers.clustering import _thread_limit

def get_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info()}

initial_counts = get_thread_counts()
(first, first_call), (second, second_call) = [(ThreadPoolExecutor(1), _thread_limit.use_one_thread()) for _ in range(2)]
first.submit(first_call.__enter__).result()
second.submit(second_call.__enter__).result()
first.submit(first_call.__exit__, None, None, None).result()
assert second.submit(get_thread_counts).result() == {1}
second.submit(second_call.__exit__, None, None, None).result()
assert get_thread_counts() == initial_counts != {1}
"""


@pytest.fixture
def estimate_threads(monkeypatch):
    """Replace the slow estimate of the class count by 6. The list has the thread of each call."""
    threads = []
    monkeypatch.setattr(lead, "estimate_class_count", lambda *_: threads.append(threading.current_thread()) or 6)
    return threads


def normalize_vector(vector):
    return vector / np.linalg.norm(vector)


def get_classifier_weight(method):
    return np.array(
        [float(method.length.data[k]) * normalize_vector(np.array(method.direction[k].tolist())) for k in range(4)]
    )


def decompose_feature(f, weight):
    projection = weight.T @ np.linalg.lstsq(weight.T, f)[0]
    return np.linalg.norm(projection), np.linalg.norm(f - projection)


@pytest.mark.parametrize("seed", range(2))
def test_labels_and_losses_match_calculation_by_image(seed, estimate_threads):
    trainer = build_trainer(build_spec("lead", seed, bottleneck_width=12, label_weight=0.7), CPU)
    method = trainer.method
    for condition in trainer.launch_steps(7):
        while condition and not condition():
            pass
        if trainer.step == 6:  # the last of these copies is of the banks as the period has filled them
            bank, stored_p = method.feature_bank.double().numpy(), method.probability_bank.double().numpy()
    weight = get_classifier_weight(method)
    residuals = np.array([decompose_feature(f, weight)[1] for f in bank])
    mu = clustering.compute_upper_mean(residuals)
    top_indices = [np.argsort(-stored_p[:, k])[: 60 // 6] for k in range(4)]
    soft_labels, is_unknown, label_weights = [], [], []
    for f, r in zip(bank, residuals, strict=True):
        affinities = [
            math.sqrt(
                (1 - math.exp(-max(f @ normalize_vector(bank[top].mean(0)), 0)))
                * math.exp(max(f @ normalize_vector(w), 0) - 1)
            )
            for top, w in zip(top_indices, weight, strict=True)
        ]
        k = np.argmax(affinities)
        rho = residuals[top_indices[k]].mean()
        theta = rho + affinities[k] * max(mu - rho, 0)
        is_unknown.append(r >= theta)
        soft_labels.append(np.full(4, 1 / (4 + 1e-5)) if r >= theta else np.eye(4)[k] / (1 + 1e-5))
        label_weights.append(1 - (1 + (r - theta) ** 2 / 1e-4) ** (-(1e-4 + 1) / 2))
    assert 0 < sum(is_unknown) < 60
    assert (method.pseudo_labels == 4).tolist() == is_unknown

    bank, stored_p = method.feature_bank.double().numpy(), method.probability_bank.double().numpy()
    method.train()
    batch, terms = compute_step_gradients(trainer)
    with torch.no_grad():
        bottleneck_features = method.norm(method.bottleneck(batch.features["target"])).double().numpy()
    expected = np.zeros(3)
    for index, b in zip(batch.target_indices.tolist(), bottleneck_features, strict=True):
        f, exponentials = normalize_vector(b), np.exp(weight @ b + method.bias.tolist())
        log_p, lengths = np.log(exponentials / exponentials.sum() + 1e-5), np.exp(decompose_feature(f, weight))
        expected -= [
            0.7 * label_weights[index] * soft_labels[index] @ log_p,
            label_weights[index] * math.log(lengths[int(is_unknown[index])] / lengths.sum() + 1e-5),
            stored_p[np.argsort(-bank @ f)[1:5]].mean(0) @ log_p,
        ]
    assert [float(term) for term in terms.values()] == pytest.approx(expected / 8, rel=1e-3)


def test_source_loss_is_smoothed_cross_entropy():
    batch, terms = compute_step_gradients(build_trainer(build_spec("lead"), CPU))
    log_p = batch.logits["source"].log_softmax(1).tolist()
    expected = np.mean([-0.9 * row[label] - 0.1 * np.mean(row) for row, label in zip(log_p, batch.labels, strict=True)])
    assert float(terms["classification"]) == pytest.approx(expected, rel=1e-5)


def test_target_stage_changes_bottleneck_but_not_classifier(estimate_threads):
    trainer = build_trainer(build_spec("lead"), CPU)
    trainer.train_until(6)
    before = {name: value.clone() for name, value in trainer.method.named_parameters()}
    trainer.train_until(12)
    unchanged = {name for name, value in trainer.method.named_parameters() if torch.equal(value, before[name])}
    assert unchanged == {"direction", "length", "bias"}
    assert len(estimate_threads) == 1
    assert estimate_threads[0] is not threading.current_thread()


def test_run_resumes_exactly_from_every_yield_of_target_stage(estimate_threads):
    spec = build_spec("lead", task=build_striped_task(target_images=16), steps=6, source_fraction=0.3)
    trainer, states = build_trainer(spec, CPU), []
    for condition in trainer.launch_steps(6):
        run_to_completion(trainer.wait_for_device())
        states.append({key: array.copy() for key, array in trainer.get_state().items()})
        while condition and not condition():
            pass
    assert [int(state["step"]) for state in states].count(4) > 1
    for state in states[1:]:
        resumed = build_trainer(spec, CPU)
        resumed.load_state(state)
        resumed.train_until(6)
        np.testing.assert_equal(resumed.get_state() | {"seconds": 0}, trainer.get_state() | {"seconds": 0})


@pytest.mark.parametrize(
    ("steps", "image_count", "period_count", "estimate_count"),
    [(1000, 64, 50, 1), (10_000, 332, 50, 5), (1000, 1967, 17, 1), (60_000, 55_000, 35, 4), (1, 64, 1, 1)],
)
def test_period_and_estimate_counts_are_bounded(steps, image_count, period_count, estimate_count):
    method = lead.LEAD(lead.LEAD.Settings(steps=steps).resolve_defaults(4), Adapter(8), Problem(4, image_count, 0))
    indices = range(math.ceil(steps / 2 / method.stages()[-1].period_steps))
    assert (len(indices), sum(map(method.is_estimate_due, indices))) == (period_count, estimate_count)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_features_give_diverged_run(value, tmp_path, monkeypatch):
    def corrupt_statistics(method, target):
        method.norm.running_mean.fill_(value)  # no step reads it, so the source stage's losses are finite

    monkeypatch.setattr(lead.LEAD, "start_stage", corrupt_statistics)
    assert execute_run(build_spec("lead"), tmp_path).status == "diverged"


def test_bottleneck_is_wider_than_class_count():
    assert [lead.LEAD.Settings().resolve_defaults(k).bottleneck_width for k in (2, 128, 200)] == [256, 256, 1024]
    with pytest.raises(InputError, match=r"bottleneck_width is 20, .* raise it above 20"):
        lead.LEAD.Settings(bottleneck_width=20).resolve_defaults(20)


@pytest.mark.parametrize(("distinct_count", "image_count"), [(1, 2), (2, 2), (1, 30), (3, 3), (3, 12)])
def test_clustering_accepts_tiny_and_repeated_features(distinct_count, image_count):
    features = np.eye(4, dtype=np.float32)[np.arange(image_count) % distinct_count]
    assert 1 <= clustering.estimate_class_count(features, 2, 1000) <= distinct_count
    assert 0 <= clustering.compute_upper_mean(features[:, 0]) <= 1


def test_large_target_is_subsampled_and_its_clusters_are_counted(monkeypatch):
    rng, samples = np.random.default_rng(0), []
    features = np.arange(55_000)[:, None] // 9167 + rng.normal(0, 0.01, (55_000, 2))  # six clusters, in order
    monkeypatch.setattr(manifold.TSNE, "fit_transform", lambda _, sample: samples.append(sample) or sample)
    assert [clustering.estimate_class_count(features, class_count, 100) for class_count in (2, 4)] == [6, 6]
    assert [len(sample) for sample in samples] == [100, 120]
    assert np.isin(samples[0], samples[1]).all()


def test_overlapping_calls_use_one_thread_and_restore_limits():
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", OVERLAPPING_CALLS], env=environment, check=True, timeout=120)
