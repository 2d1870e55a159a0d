"""UniOT's optimal transport: balanced to the cluster prototypes, and unbalanced to the class prototypes.

Every shape is fixed, and nothing is copied from a GPU, so a solve can be part of a CUDA graph.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

CLUSTER_EPSILON, SINKHORN_ITERATIONS = 0.05, 3
CLASS_EPSILON, MARGINAL_PENALTY = 0.01, 0.5
EXPONENT = MARGINAL_PENALTY / (MARGINAL_PENALTY + CLASS_EPSILON)  # φ
NEAR_SIMILARITY = 0.7  # a row is near if its cosine to some class prototype exceeds this
CHECK_INTERVAL = 20  # iterations


@dataclass(frozen=True)
class StoppingRule:
    """The solver stops when u and v change by less than `tolerance`, which is usually long before they converge."""

    tolerance: float
    max_iterations: int


class Transport(NamedTuple):
    """The solution of an unbalanced transport from R rows to K classes."""

    plan: Tensor  # Q, with a total of 1; an inactive row is zero
    row_count: Tensor  # R, the number of active rows
    total: Tensor  # of the plan, before it was scaled
    v: Tensor
    previous_v: Tensor  # from which the last u was computed

    def compute_pseudo_labels(self) -> tuple[Tensor, Tensor]:
        """Return each row's label, and whether the row is confident."""
        largest_entries, labels = self.plan.max(1)
        is_shared_class = self.plan.sum(0) >= 1 / self.plan.shape[1]
        return labels, (largest_entries > 1 / self.row_count) & is_shared_class[labels]


def assign_clusters(similarities: Tensor) -> Tensor:
    """Return each row's distribution over the clusters, such that all clusters are used about equally."""
    assignments = (similarities / CLUSTER_EPSILON).exp()
    for _ in range(SINKHORN_ITERATIONS):
        assignments = assignments / assignments.sum(0)
        assignments = assignments / assignments.sum(1, keepdim=True)
    return assignments


def transport_to_classes(
    features: Tensor, prototypes: Tensor, prior: Tensor, rule: StoppingRule, generator: torch.Generator | None = None
) -> Transport:
    """Add rows until near and far rows are balanced, and solve the transport. Both inputs have rows of unit length.

    The plan has two rows for each feature: first the features, and then the candidate rows, of which F are active.
    """
    similarities = (features @ prototypes.T).double()  # the kernel reaches e^100
    row_count = len(similarities)
    is_real = torch.ones(row_count, dtype=torch.bool, device=features.device)
    near_excess = 2 * (similarities.amax(1) > NEAR_SIMILARITY).sum() - row_count
    is_eligible = is_real
    if not can_branch(features) or near_excess < 0:
        is_confident = solve_transport(similarities, is_real, prior, rule).compute_pseudo_labels()[1]
        is_eligible = is_confident | (near_excess > 0)
    candidates = similarities[sample_rows(is_eligible, row_count, generator)]
    candidates = torch.where(near_excess > 0, _mix_with_farthest_prototype(candidates, prototypes), candidates)
    is_added = (torch.arange(row_count, device=features.device) < near_excess.abs()) & is_eligible.any()
    return solve_transport(torch.cat([similarities, candidates]), torch.cat([is_real, is_added]), prior, rule)


def solve_transport(similarities: Tensor, is_active: Tensor, prior: Tensor, rule: StoppingRule) -> Transport:
    """Solve the unbalanced transport from the active rows to the classes, whose marginal is `prior`.

    The rule is evaluated for `CHECK_INTERVAL` iterations at once, so an iteration launches only four kernels. The
    result is that of the first iteration that satisfies it.
    """
    row_weights = is_active.double()
    row_count, class_count = row_weights.sum(), len(prior)
    kernel = (similarities.T.contiguous() / CLASS_EPSILON).exp()
    u_kernel, v_kernel = (kernel * row_count).T, kernel * row_weights / prior[:, None]
    u, v = torch.ones_like(row_weights) / row_count, torch.full_like(prior, 1 / class_count)
    previous_v, has_stopped = v, is_active.new_zeros(())
    for start in range(0, rule.max_iterations, CHECK_INTERVAL):
        u_list, v_list = [u], [v]
        for _ in range(min(CHECK_INTERVAL, rule.max_iterations - start)):
            u_list.append(u_kernel.mv(v_list[-1]).pow_(-EXPONENT))
            v_list.append(v_kernel.mv(u_list[-1]).pow_(-EXPONENT))
        u_history, v_history = torch.stack(u_list), torch.stack(v_list)
        changes = (_compute_relative_changes(u_history * row_weights) + _compute_relative_changes(v_history)) / 2
        is_satisfied = changes < rule.tolerance
        index = torch.where(is_satisfied.any(), is_satisfied.int().argmax(), len(changes) - 1)[None]
        u = torch.where(has_stopped, u, u_history[index + 1][0])
        v = torch.where(has_stopped, v, v_history[index + 1][0])
        previous_v = torch.where(has_stopped, previous_v, v_history[index][0])
        has_stopped = has_stopped | is_satisfied.any()
        if can_branch(similarities) and has_stopped:
            break
    plan = (u * row_weights)[:, None] * kernel.T * v
    total = plan.sum()
    return Transport(plan / total, row_count, total, v, previous_v)


def sample_rows(is_eligible: Tensor, count: int, generator: torch.Generator | None = None) -> Tensor:
    """Return `count` indices, uniform over the eligible rows and with replacement. If none is, they are arbitrary."""
    ranks = is_eligible.cumsum(0)
    draws = torch.randint(2**62, (count,), generator=generator, device=ranks.device) % ranks[-1].clamp(min=1)
    return torch.searchsorted(ranks, draws, right=True).clamp(max=len(ranks) - 1)


def can_branch(tensor: Tensor) -> bool:
    """Return whether Python may read the values of `tensor`, to skip work that cannot change the result."""
    return tensor.is_cpu


def _compute_relative_changes(history: Tensor) -> Tensor:
    """Return δ of each pair of consecutive rows."""
    maxima = history.amax(1).clamp(min=1)
    return history.diff(dim=0).abs_().amax(1) / torch.maximum(maxima[1:], maxima[:-1])


def _mix_with_farthest_prototype(similarities: Tensor, prototypes: Tensor) -> Tensor:
    """Return the cosines of n(f + w) to the prototypes, where w is f's least similar one: ‖f + w‖² = 2 + 2 f·w."""
    min_similarities, farthest = similarities.min(1)
    lengths = (2 + 2 * min_similarities).clamp(min=1e-12).sqrt()
    return ((similarities + (prototypes @ prototypes.T)[farthest]) / lengths[:, None]).clamp(-1, 1)
