"""UAN (You et al. 2019): align only the images that seem to be of a shared class."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from trainables.losses import compute_entropy
from trainables.methods.adversarial import Adversarial, build_mlp, compute_domain_loss
from trainables.methods.contract import Batch


class UAN(Adversarial):
    """Universal Adaptation Network: adversarial alignment, weighted by domain similarity and prediction entropy."""

    data_set_defaults: ClassVar[dict[str, dict[str, Any]]] = {"office_home": {"lr": 0.01}}

    @dataclass(frozen=True)
    class Settings(Adversarial.Settings):
        """The authors' learning rate for a pretrained backbone."""

        fine_tuning_lr = 0.001

    def add_heads(self) -> None:
        super().add_heads()
        with self.fork_rng("similarity"):
            self.similarity = build_mlp(1)  # D′, a domain discriminator with no gradient reversal

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        b = self.compute_bottleneck_features(batch)
        source, target = self.similarity(b.detach())[:, 0].chunk(2)
        source_weight = _normalize_weights(self._compute_uncertainty(batch.logits["source"] / 10) - source.sigmoid())
        target_weight = _normalize_weights(target.sigmoid() - self._compute_uncertainty(batch.logits["target"]))
        return {
            "classification": F.cross_entropy(batch.logits["source"], batch.labels),
            "domain": compute_domain_loss(*self.compute_domain_logits(b, batch), source_weight, target_weight),
            "similarity": compute_domain_loss(source, target),
        }

    def unknown_score(self, features: Tensor, logits: Tensor) -> Tensor:
        """−w_t: the entropy of the prediction divided by ln K, minus the probability that D′ gives the source."""
        return self._compute_uncertainty(logits) - torch.sigmoid(self.similarity(self.bottleneck(features))[:, 0])

    @property
    def threshold(self) -> float:
        return 0.5

    def _compute_uncertainty(self, logits: Tensor) -> Tensor:
        return compute_entropy(logits) / math.log(self.problem.classes)


def _normalize_weights(weights: Tensor) -> Tensor:
    """Scale to [0, 1] and divide by the mean, which cancels the range. Equal weights become ones."""
    shifted_weights = (weights - weights.min()).detach()
    return torch.where(shifted_weights.mean() > 0, shifted_weights / shifted_weights.mean(), 1)
