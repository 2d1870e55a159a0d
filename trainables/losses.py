"""The loss functions of DANCE, its contrastive extension and OVANet, with the papers' symbols."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def compute_entropy(logits: Tensor) -> Tensor:
    """Return the entropy of each row's softmax, in nats."""
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


def compute_training_entropy(logits: Tensor) -> Tensor:
    """Return the entropy with log(p + 1e-5), as in the code of DANCE's authors.

    The epsilon matters with a large memory bank: 55,388 equal logits give 10.48, not 10.92.
    """
    probabilities = logits.softmax(1)
    return -(probabilities * (probabilities + 1e-5).log()).sum(1)


def compute_neighborhood_clustering_loss(
    logits: Tensor, features: Tensor, memory: Tensor, indices: Tensor, tau: float
) -> Tensor:
    """L_nc: each target image should be near one class prototype or one other target image.

    `features` have unit length, and replace the rows `indices` of the memory bank.
    """
    scaled_features = features / tau
    memory_logits = (scaled_features @ memory.T).index_fill_(1, indices, -1 / tau)
    batch_logits = (scaled_features @ features.T).masked_fill(_build_diagonal_mask(features), -1 / tau)
    return compute_training_entropy(torch.cat([logits, memory_logits, batch_logits], 1)).mean()


def compute_entropy_separation_loss(logits: Tensor, rho: float, margin: float) -> Tensor:
    """L_es: push each image's entropy away from ρ, unless it is within the margin of it."""
    return -(compute_training_entropy(logits) - rho).abs().clamp(min=margin).mean()


def compute_contrastive_loss(projections: Tensor, tau: float) -> Tensor:
    """L_ct, Equation 3. Rows i and i + B of the 2B `projections` are two views of one image."""
    unit_vectors = F.normalize(projections)
    similarity = (unit_vectors @ unit_vectors.T / tau).masked_fill(_build_diagonal_mask(unit_vectors), -math.inf)
    return F.cross_entropy(
        similarity, torch.arange(len(unit_vectors), device=unit_vectors.device).roll(len(unit_vectors) // 2)
    )


def compute_one_vs_all_loss(probabilities: Tensor, labels: Tensor) -> Tensor:
    """L_ova: the head of an image's class should accept it, and the hardest other head should reject it.

    Here and below, `probabilities` is B × 2 × K: 1 − q_k and q_k of each binary head k.
    """
    rejection_losses, acceptance_losses = (-compute_safe_log(probabilities)).unbind(1)
    label_indices = labels[:, None]
    return (
        0.5
        * (
            acceptance_losses.gather(1, label_indices)[:, 0]
            + rejection_losses.scatter(1, label_indices, -math.inf).amax(1)
        ).mean()
    )


def compute_open_set_entropy_loss(probabilities: Tensor) -> Tensor:
    """L_oem: every binary head should be confident about every target image."""
    return -(probabilities * compute_safe_log(probabilities)).sum(1).mean()


def compute_rejection_loss(probabilities: Tensor) -> Tensor:
    """Equation 1 of Silva et al. (2023): every head should reject every negative."""
    return -compute_safe_log(probabilities[:, 0]).mean()


def compute_generator_entropy_loss(logits: Tensor) -> Tensor:
    """L_ent, Equation 2 of Silva et al. (2023): the classifier should be confident about generated images."""
    return compute_entropy(logits).mean() / logits.shape[1]


def compute_generator_agreement_loss(probabilities: Tensor) -> Tensor:
    """L_agree, Equation 3 of Silva et al. (2023): every head should accept generated images."""
    return -compute_safe_log(probabilities[:, 1]).mean()


def compute_safe_log(probabilities: Tensor) -> Tensor:
    """Return log(p + 1e-8), as in the code of OVANet's authors."""
    return (probabilities + 1e-8).log()


def _build_diagonal_mask(rows: Tensor) -> Tensor:
    return torch.eye(len(rows), dtype=torch.bool, device=rows.device)
