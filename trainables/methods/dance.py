"""DANCE (Saito et al. 2020): L = L_cls + λ2 (L_nc + L_es)."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from trainables.losses import compute_entropy_separation_loss, compute_neighborhood_clustering_loss
from trainables.methods.contract import Batch
from trainables.methods.prototypes import Prototypes
from trainables.settings import setting


class Dance(Prototypes):
    """The prototype classifier, with neighborhood clustering on a target memory bank and entropy separation."""

    baseline = "source_only"

    @dataclass(frozen=True)
    class Settings(Prototypes.Settings):
        """The weights of L_nc and L_es, and the margin m of L_es."""

        lambda2: float = setting(0.05, label="λ2", ge=0)
        margin: float = setting(math.nan, label="m", ge=0)  # NaN until `resolve_defaults`
        nc_weight: float = setting(1.0, label="Weight of L_nc", hashed="if_changed", ge=0)
        es_weight: float = setting(1.0, label="Weight of L_es", hashed="if_changed", ge=0)

        def resolve_defaults(self, class_count: int) -> Self:
            settings = super().resolve_defaults(class_count)
            # With three classes or fewer, 0.5 covers nearly every entropy, and L_es would have almost no gradient.
            default = 0.5 if class_count > 3 else settings.rho / 2
            return replace(settings, margin=default) if math.isnan(self.margin) else settings

    settings: Settings
    memory: Tensor

    def add_heads(self) -> None:
        super().add_heads()
        self.register_buffer("memory", torch.zeros(self.problem.target_images, self.backbone.width))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        settings, indices = self.settings, batch.target_indices
        logits, features = batch.logits["target"], F.normalize(batch.features["target"])
        clustering = compute_neighborhood_clustering_loss(logits, features, self.memory, indices, settings.tau)
        separation = compute_entropy_separation_loss(logits, settings.rho, settings.margin)
        return super().loss(batch) | {
            "neighbourhood_clustering": settings.lambda2 * settings.nc_weight * clustering,
            "entropy_separation": settings.lambda2 * settings.es_weight * separation,
        }

    def after_step(self, batch: Batch) -> None:
        self.memory.index_copy_(0, batch.target_indices, F.normalize(batch.features["target"]))
