"""The heads and the domain loss that DANN, UAN, ETN and STA share."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainables.methods.contract import Batch, Method
from trainables.settings import setting

BOTTLENECK_WIDTH = 256


def build_mlp(output_width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for input_width in (BOTTLENECK_WIDTH, 1024):
        layers += [nn.Linear(input_width, 1024), nn.ReLU(), nn.Dropout(0.5)]
    return nn.Sequential(*layers, nn.Linear(1024, output_width))


def reverse_gradient(values: Tensor, progress: Tensor) -> Tensor:
    """The identity, with its gradient scaled by −(2 / (1 + e^(−10 t/T)) − 1)."""
    return values.detach() - (2 * torch.sigmoid(10 * progress) - 1) * (values - values.detach())


def compute_domain_loss(
    source: Tensor, target: Tensor, source_weight: Tensor | float = 1, target_weight: Tensor | float = 1
) -> Tensor:
    """mean w_s BCE(D_s, 1) + mean w_t BCE(D_t, 0), from the logits of P(source)."""
    return (source_weight * F.softplus(-source)).mean() + (target_weight * F.softplus(target)).mean()


class Adversarial(Method):
    """A base class with a bottleneck b, a classifier on b, and a domain discriminator D on b."""

    baseline = "source_only"

    @dataclass(frozen=True)
    class Settings(Method.Settings):
        """The weak view by default, and a default learning rate that depends on whether the backbone is fine-tuned."""

        fine_tuning_lr: ClassVar[float] = 0.01

        augment: Literal["weak", "strong"] = "weak"
        lr: float = setting(math.nan, label="Learning rate", gt=0)  # NaN until `resolve_defaults`

        def resolve_defaults(self, class_count: int) -> Self:
            default = self.fine_tuning_lr if self.is_fine_tuning else 0.01
            settings = super().resolve_defaults(class_count)
            return replace(settings, lr=default) if math.isnan(self.lr) else settings

    def add_heads(self) -> None:
        with self.fork_rng("bottleneck"):
            self.bottleneck = nn.Linear(self.backbone.width, BOTTLENECK_WIDTH)
            self.classifier = nn.Linear(BOTTLENECK_WIDTH, self.problem.classes, bias=False)
        with self.fork_rng("discriminator"):
            self.discriminator = build_mlp(1)

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(self.bottleneck(features), self.classifier.weight)

    def compute_bottleneck_features(self, batch: Batch) -> Tensor:
        """Return b of the source images, followed by b of the target images."""
        bottleneck_features: Tensor = self.bottleneck(torch.cat([batch.features["source"], batch.features["target"]]))
        return bottleneck_features

    def compute_domain_logits(self, bottleneck_features: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return D's logits for the source and for the target, with the gradient reversed between b and D."""
        source, target = self.discriminator(reverse_gradient(bottleneck_features, batch.progress))[:, 0].chunk(2)
        return source, target
