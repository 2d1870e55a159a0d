"""UniOT, compared with a trace of its authors' code and with its formulas on arrays of variable size."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special

from analysis.metrics import compute_predictions
from tests.runs import build_spec
from tests.trainables.methods.feature_replay import (
    assert_close,
    build_replay_trainer,
    generate_step,
    normalize_rows,
    replay_step,
    to_tensor,
)
from tests.trainables.methods.test_traces import load_trace
from trainables.methods import uniot
from trainables.methods.solvers import transport
from trainables.methods.uniot import UniOT
from trainables.runtime.device import DeviceConfig
from trainables.training.trainer import build_trainer

TRACE = load_trace("uniot")


@pytest.fixture(autouse=True)
def use_small_projector(monkeypatch):
    monkeypatch.setattr(uniot, "HIDDEN_WIDTH", 10)
    monkeypatch.setattr(uniot, "EMBEDDING_WIDTH", 6)


@pytest.fixture(params=[True, False], ids=["cpu path", "gpu path"])
def can_branch(request, monkeypatch):
    monkeypatch.setattr(transport, "can_branch", lambda tensor: request.param)


def build_trace_trainer():
    trainer = build_replay_trainer(UniOT, 4, 24, batch_size=6, cluster_count=5, queue_size=20)
    method, weights = trainer.method, TRACE["weights"]
    for name, layer in (("hidden", method.projector[0]), ("output", method.projector[2])):
        layer.weight.data, layer.bias.data = to_tensor(weights[f"{name}_weight"]), to_tensor(weights[f"{name}_bias"])
    method.prototypes.data = to_tensor(normalize_rows(weights["prototypes_unscaled"]))
    method.clusters.data = to_tensor(normalize_rows(weights["clusters_unscaled"]))
    return trainer


def replay_draws(monkeypatch, *draws):
    """Make `sample_rows` return `draws`, padded with zeros. Return a list of the eligible rows of each call."""
    pools = []

    def sample_rows(is_eligible, count, generator=None):
        pools.append(is_eligible.nonzero()[:, 0].tolist())
        return torch.tensor([*draws[len(pools) - 1], *[0] * count][:count])

    monkeypatch.setattr(transport, "sample_rows", sample_rows)
    return pools


@pytest.mark.usefixtures("can_branch")
@pytest.mark.parametrize("step", TRACE["steps"], ids=lambda step: step["t"])
def test_step_matches_trace(step, monkeypatch):
    monkeypatch.setattr(uniot, "TRAINING_RULE", replace(uniot.TRAINING_RULE, max_iterations=1000))
    trainer, before, after = build_trace_trainer(), step["before"], step["after"]
    method = trainer.method
    method.queue.copy_(to_tensor(normalize_rows(before["queue_unscaled"])))
    method.queue_indices.copy_(to_tensor(before["queue_indices"]))
    method.queue_position.fill_(before["pointer"])
    method.prior.copy_(to_tensor(before["beta"]))
    draws = (step["draws"].get(f"{name}_rows", []) for name in ("cluster", "transport", "filling"))
    pools = replay_draws(monkeypatch, *draws)
    terms, gradients = replay_step(trainer, step)
    if "transport" in step:
        assert pools[2] == (step["transport"]["filling_pool"] or list(range(24)))
    assert_close(terms["classification"], step["loss"]["cls"])
    assert_close(terms["clustering"], 0.1 * step["loss"]["pcd"])
    assert_close(terms["alignment"], 0.1 * step["loss"]["ccd"])
    gradients |= {"prototypes": method.prototypes.grad, "clusters": method.clusters.grad}
    for name, expected in step["gradient"].items():
        assert_close(gradients[name], expected)
    assert_close(method.queue, after["queue"])
    assert_close(method.prior, after["beta"])
    assert (method.queue_indices.tolist(), method.queue_position) == (after["queue_indices"], after["pointer"])


@pytest.mark.usefixtures("can_branch")
@pytest.mark.parametrize("expected", TRACE["tests"], ids=["more far rows", "more near rows"])
def test_prediction_matches_trace(expected, monkeypatch):
    trainer = build_trace_trainer()
    trainer.method.prior.copy_(to_tensor(expected["beta"]))
    trainer.loader.target = to_tensor(expected["features"])
    pools = replay_draws(monkeypatch, expected["filling_rows"])
    outputs = trainer.evaluate_target()
    assert pools == [expected["filling_pool"] or list(range(24))]
    assert_close(-outputs.unknown_scores / (24 + len(expected["filling_rows"])), expected["largest_entry"])
    assert outputs.logits.argmax(1).tolist() == expected["closed_prediction"]
    predictions = compute_predictions(outputs.logits, outputs.unknown_scores, trainer.method.threshold)
    assert (predictions % 5).tolist() == expected["prediction"]


def solve_reference_transport(rows, prototypes, prior):
    """Return the plan, and each confident row's label by row index."""
    kernel, row_count, class_count = np.exp(rows @ prototypes.T / 0.01), len(rows), len(prior)
    u, v = np.full(row_count, 1 / row_count), np.full(class_count, 1 / class_count)
    for _ in range(100):
        old_u, old_v = u, v
        u = (1 / row_count / (kernel @ v)) ** (0.5 / 0.51)
        v = (prior / (kernel.T @ u)) ** (0.5 / 0.51)
        changes = [abs(new - old).max() / max(*new, *old, 1) for new, old in ((u, old_u), (v, old_v))]
        if np.mean(changes) < 1e-4:
            break
    plan = np.diag(u) @ kernel @ np.diag(v)
    plan /= plan.sum()
    return plan, {
        index: row.argmax()
        for index, row in enumerate(plan)
        if row.max() > 1 / row_count and plan[:, row.argmax()].sum() >= 1 / class_count
    }


def compute_reference_clustering_loss(embeddings, indices, queue, queue_indices, clusters, sampled_rows):
    current_rows = [row for row, index in zip(queue, queue_indices, strict=True) if index not in indices]
    neighbors = [max([*np.delete(embeddings, i, 0), *current_rows], key=row.dot) for i, row in enumerate(embeddings)]
    assignments = np.exp(np.vstack([embeddings, neighbors, queue[sampled_rows]]) @ clusters.T / 0.05)
    for axis in (0, 1) * 3:
        assignments /= assignments.sum(axis, keepdims=True)
    losses = []
    for i, pair in enumerate(zip(embeddings, neighbors, strict=True)):
        log_p, neighbor_log_p = (special.log_softmax(clusters @ row / 0.1) for row in pair)
        a, b = assignments[i], assignments[len(embeddings) + i]
        losses.append(-(a @ log_p / 2 + b @ log_p / 4 + a @ neighbor_log_p / 4))
    return np.mean(losses)


@pytest.mark.usefixtures("can_branch")
@pytest.mark.parametrize(("seed", "noise"), [(0, 0.1), (1, 0.3), (2, 1), (3, 5), (4, 5)])
def test_losses_and_prior_match_formulas(seed, noise, monkeypatch):
    """With little `noise`, most queue rows are near a prototype. With much, most are far."""
    rng, class_count = np.random.default_rng(seed), 2 + seed
    trainer = build_replay_trainer(UniOT, class_count, 30, batch_size=12, cluster_count=7, queue_size=36)
    method, step = trainer.method, generate_step(rng, 500, 12, class_count, 30)
    prototypes, clusters = (normalize_rows(rng.normal(size=(count, 6))) for count in (class_count, 7))
    queue = normalize_rows(rng.choice(prototypes, 36) + noise * rng.normal(size=(36, 6)))
    queue_indices, prior = rng.integers(30, size=36), rng.dirichlet([5] * class_count)
    state = {"prototypes": prototypes, "clusters": clusters, "queue": queue, "queue_indices": queue_indices}
    method.load_state_dict({key: to_tensor(value) for key, value in (state | {"prior": prior}).items()}, strict=False)
    step["target_features"] *= 10  # otherwise the projector's bias makes all embeddings similar
    embeddings = method.embed_features(to_tensor(step["target_features"])).numpy(force=True)

    cluster_rows, transport_rows = rng.integers(36, size=7), rng.integers(36, size=36)
    rows = np.vstack([queue[transport_rows], embeddings])
    near_excess = sum(1 if (prototypes @ row).max() > 0.7 else -1 for row in rows)
    assert (near_excess > 0) == (noise < 1)
    if near_excess > 0:
        filling_rows = rng.integers(48, size=near_excess)
        added_rows = normalize_rows([row + min(prototypes, key=row.dot) for row in rows[filling_rows]])
    else:
        filling_rows = rng.choice(list(solve_reference_transport(rows, prototypes, prior)[1]), -near_excess)
        added_rows = rows[filling_rows]
    plan, labels = solve_reference_transport(np.vstack([rows, added_rows]), prototypes, prior)
    alignment_losses = [
        -special.log_softmax(prototypes @ rows[i] / 0.1)[labels[i]] for i in range(36, 48) if i in labels
    ]
    clustering_loss = compute_reference_clustering_loss(
        embeddings, step["target_indices"], queue, queue_indices, clusters, cluster_rows
    )

    replay_draws(monkeypatch, cluster_rows, transport_rows, filling_rows)
    terms, _ = replay_step(trainer, step)
    assert_close(terms["clustering"], 0.1 * clustering_loss)
    assert_close(terms["alignment"], 0.1 * np.mean(alignment_losses or 0))
    assert_close(method.prior, 0.7 * prior + 0.3 * plan.sum(0))


def test_sampled_rows_are_uniform_over_eligible_rows():
    torch.manual_seed(0)
    counts = transport.sample_rows(torch.tensor([0, 1, 1, 0, 0, 1, 0]).bool(), 9000).bincount(minlength=7)
    np.testing.assert_allclose(counts, [0, 3000, 3000, 0, 0, 3000, 0], rtol=0.06)


@pytest.mark.usefixtures("can_branch")
def test_no_row_is_added_if_rows_are_far_and_none_is_confident():
    features, prototypes = torch.eye(4)[[3] * 5], torch.eye(4)[:3]
    prior = torch.full((3,), 1 / 3, dtype=torch.float64)
    solution = transport.transport_to_classes(features, prototypes, prior, uniot.TRAINING_RULE)
    assert_close(solution.plan, [[1 / 15] * 3] * 5 + [[0] * 3] * 5)


def test_early_stopping_does_not_change_training(monkeypatch):
    spec, states = build_spec("uniot", freeze=True, steps=6, queue_size=40, alignment_start=0), []
    for is_enabled in (True, False):
        monkeypatch.setattr(transport, "can_branch", lambda tensor, is_enabled=is_enabled: is_enabled)
        trainer = build_trainer(spec, DeviceConfig(torch.device("cpu")))
        trainer.train_until(6)
        states.append(trainer.get_state() | {"seconds": 0, "scores": trainer.evaluate_target().unknown_scores})
    np.testing.assert_equal(*states)


@pytest.mark.parametrize(("queue_size", "row_count"), [(1, 2), (9, 8), (25, 24)])
def test_queue_starts_with_embeddings_of_its_images(queue_size, row_count):
    trainer = build_replay_trainer(UniOT, 2, 10, batch_size=2, queue_size=queue_size)
    method, trainer.loader.target = trainer.method, to_tensor(np.random.default_rng(0).normal(size=(10, 8)))
    list(method.start_stage(trainer))
    assert (len(method.queue), len(method.queue_indices.unique())) == (row_count, min(row_count, 10))
    assert_close(method.queue, method.embed_features(trainer.loader.target[method.queue_indices]).detach())
