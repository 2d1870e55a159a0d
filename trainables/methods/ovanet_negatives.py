"""OVANet with mined negatives (Silva, Sebe and Almeida 2023).

After half of the steps, the target images with an unknown score above `negative_threshold` are mined. From then on,
a third view contains those images, warped copies of them, or the output of a GAN that was trained on them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from trainables.errors import InputError
from trainables.feed import GeneratedView, View, Views
from trainables.losses import compute_generator_agreement_loss, compute_generator_entropy_loss, compute_rejection_loss
from trainables.methods.contract import Batch, Stage, Target
from trainables.methods.ovanet import OVANet
from trainables.models.gan import GAN, GAN_BATCH_SIZE, LATENT_SIZE
from trainables.settings import setting

GAN_EPOCHS = 1000


class OVANetNegatives(OVANet):
    """OVANet, with a second stage that also trains the binary heads to reject mined or generated negatives."""

    baseline = "ovanet"

    @dataclass(frozen=True)
    class Settings(OVANet.Settings):
        """How negatives are mined, transformed or generated, and weighted."""

        negatives: Literal["original", "augmentation", "generation"] = "original"
        negative_threshold: float = setting(0.9, label="Mining threshold", ge=0, le=1)
        negative_weight: float = setting(0.05, label="Weight of the negatives", ge=0)
        gan_steps: int | None = setting(None, label="GAN steps", ge=1)  # None means GAN_EPOCHS epochs
        gan_entropy_weight: float = setting(0.1, label="Weight of L_ent", ge=0)
        gan_agreement_weight: float = setting(0.1, label="Weight of L_agree", ge=0)

        def resolve_defaults(self, class_count: int) -> Self:
            if self.freeze and self.negatives != "original":
                raise InputError(
                    f"negatives is {self.negatives}, which needs images, but freeze: true keeps only features; "
                    "set negatives: original or freeze: false"
                )
            return super().resolve_defaults(class_count)

        def get_unused_names(self) -> set[str]:
            if self.negatives == "generation":
                return super().get_unused_names()
            return super().get_unused_names() | {"gan_steps", "gan_entropy_weight", "gan_agreement_weight"}

    settings: Settings
    mined: Tensor

    def add_heads(self) -> None:
        super().add_heads()
        self.register_buffer("mined", torch.zeros(self.problem.target_images, dtype=torch.bool))
        if self.settings.negatives == "generation":
            with self.fork_rng("gan"):
                self.gan = GAN(self.settings.image_size)

    def stages(self) -> list[Stage]:
        return [Stage(0), Stage(0.5)]

    def start_stage(self, target: Target) -> Iterator[None]:
        if self.stage == 1 and not self.mined.any():  # a checkpoint from GAN training already has the mask
            self.mined.copy_(target.unknown_scores() > self.settings.negative_threshold)
        if self.settings.negatives == "generation" and self.mined.any():
            indices = self.mined.nonzero()[:, 0].cpu().numpy()
            steps = self.settings.gan_steps or GAN_EPOCHS * math.ceil(len(indices) / GAN_BATCH_SIZE)
            yield from self.gan.fit_images(
                target.images(indices),
                lambda fake_images: self.compute_generator_terms(target.features(fake_images)),
                steps,
                self.problem.seed,
            )

    def compute_generator_terms(self, features: Tensor) -> dict[str, Tensor]:
        """Equations 2 and 3: a generated image should be classified as one of the source classes."""
        entropy = compute_generator_entropy_loss(self.logits(features))
        agreement = compute_generator_agreement_loss(self.compute_ova_probabilities(features))
        return {
            "entropy": self.settings.gan_entropy_weight * entropy,
            "agreement": self.settings.gan_agreement_weight * agreement,
        }

    def views(self) -> Views:
        if self.stage == 0 or not self.mined.any():
            return super().views()
        if self.settings.negatives == "generation":
            return super().views() | {"negatives": GeneratedView(self.gan.generator.generate_images, LATENT_SIZE)}
        indices = self.mined.nonzero()[:, 0].cpu().numpy()
        is_warped = self.settings.negatives == "augmentation"
        return super().views() | {"negatives": View("target", "warped" if is_warped else "weak", indices)}

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        terms = super().loss(batch)
        if "negatives" in batch.features:  # Equation 1
            probabilities = self.compute_ova_probabilities(batch.features["negatives"])
            terms["negatives"] = self.settings.negative_weight * compute_rejection_loss(probabilities)
        return terms

    def mined_images(self) -> Tensor | None:
        return self.mined if self.stage == 1 else None
