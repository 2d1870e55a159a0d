"""The target contrastive loss without DANCE, as in Figure 5 of Cho (2021): L = L_cls + λ1 L_ct."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trainables.feed import View, Views
from trainables.losses import compute_contrastive_loss
from trainables.methods.contract import Batch
from trainables.methods.prototypes import Prototypes
from trainables.settings import setting


class SourceContrastive(Prototypes):
    """The prototype classifier, with a contrastive loss between two views of each target image."""

    baseline = "source_only"

    @dataclass(frozen=True)
    class Settings(Prototypes.Settings):
        """The weight λ1 of L_ct."""

        lambda1: float = setting(0.03, label="λ1", ge=0)

    settings: Settings

    def add_heads(self) -> None:
        super().add_heads()
        width = self.backbone.width
        with self.fork_rng("projector"):
            self.projector = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def views(self) -> Views:
        return super().views() | {"target_weak": View("target", "weak")}

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        projections = self.projector(torch.cat([batch.features["target"], batch.features["target_weak"]]))
        return super().loss(batch) | {
            "contrastive": self.settings.lambda1 * compute_contrastive_loss(projections, self.settings.tau)
        }
