import math

import pytest
import torch

from tests.runs import build_spec, compute_step_gradients
from trainables import losses
from trainables.runtime.device import DeviceConfig
from trainables.training.trainer import build_trainer


def compute_cosine(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)


def compute_equation_3(first, second, tau):
    rows, total = first + second, 0
    for a, row in enumerate(rows):
        partner = second[a] if a < len(first) else first[a - len(first)]
        denominator = sum(math.exp(compute_cosine(row, other) / tau) for b, other in enumerate(rows) if b != a)
        total -= math.log(math.exp(compute_cosine(row, partner) / tau) / denominator)
    return total / len(rows)


@pytest.mark.parametrize("seed", range(6))
def test_contrastive_loss_matches_equation_3(seed):
    first, second = torch.randn(2, 2 + seed, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    tau = 0.05 * (1 + seed)
    expected = compute_equation_3(first.tolist(), second.tolist(), tau)
    assert losses.compute_contrastive_loss(torch.cat([first, second]), tau).item() == pytest.approx(expected, abs=1e-10)


def test_training_entropy_uses_authors_epsilon():
    assert losses.compute_training_entropy(torch.zeros(1, 55_388)).item() == pytest.approx(10.48, abs=0.005)
    assert losses.compute_entropy(torch.zeros(1, 55_388)).item() == pytest.approx(10.92, abs=0.005)


def compute_first_step_terms(method, **settings):
    trainer = build_trainer(build_spec(method, **settings), DeviceConfig(torch.device("cpu")))
    batch, terms = compute_step_gradients(trainer)
    return trainer.method, batch, {name: term.item() for name, term in terms.items()}


def test_dance_contrastive_loss_is_dance_loss_plus_weighted_contrastive_term():
    method, batch, terms = compute_first_step_terms("dance_contrastive", lambda1=0.4, tau=0.2)
    projections = [method.projector(batch.features[view]).tolist() for view in ("target", "target_weak")]
    expected = compute_first_step_terms("dance", tau=0.2)[2] | {
        "contrastive": 0.4 * compute_equation_3(*projections, 0.2)
    }
    assert terms == pytest.approx(expected, rel=1e-5)
    assert [view.augment for view in method.views().values()] == ["strong", "strong", "weak"]


def test_ablation_weights_scale_only_corresponding_terms():
    default_terms, weighted_terms = (
        compute_first_step_terms("dance")[2],
        compute_first_step_terms("dance", nc_weight=2, es_weight=0)[2],
    )
    expected = default_terms | {
        "neighbourhood_clustering": 2 * default_terms["neighbourhood_clustering"],
        "entropy_separation": 0,
    }
    assert weighted_terms == pytest.approx(expected)
