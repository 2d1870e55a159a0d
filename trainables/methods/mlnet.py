"""MLNet (Lu et al. 2024): L = OVANet's loss + 0.1 L_mix + η L_cc + 0.5 L_nb."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from trainables.losses import compute_safe_log
from trainables.methods.contract import Batch, Stage, Target
from trainables.methods.ovanet import OVANet
from trainables.runtime.coroutines import Coroutine
from trainables.settings import setting

SIMILARITY_SCALE = 10
MIN_REFRESH_STEPS, REFRESHES_PER_EPOCH = 200, 3  # the authors' 200 steps on Office-31, and about their 500 on VisDA
REFRESH_CHUNK_SIZE = 256  # rows of the N × N similarities that exist at a time


class MLNet(OVANet):
    """OVANet with cross-domain mixup, consistency between its two classifiers, and neighborhood invariance."""

    baseline = "ovanet"
    data_set_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "visda": {"steps": 25_000, "refresh_steps": 500, "consistency_weight": 0.32}
    }

    @dataclass(frozen=True)
    class Settings(OVANet.Settings):
        """The authors' values for Office-31 and Office-Home. They have no `max_neighbors`."""

        mixup_weight: float = setting(0.1, label="Weight of L_mix", ge=0)
        consistency_weight: float = setting(0.16, label="Weight of L_cc", ge=0)  # η
        neighbor_weight: float = setting(0.5, label="Weight of L_nb", ge=0)
        neighbor_ratio: float = setting(0.875, label="Neighbor similarity ratio", ge=0, lt=1)
        max_neighbors: int = setting(128, label="Maximum neighbors", ge=1, le=1024)
        refresh_steps: int | None = setting(None, label="Steps between refreshes", ge=1)  # P

    settings: Settings
    memory: Tensor  # M, with rows of unit length
    neighbor_sets: Tensor  # each image's neighbors at the last refresh, padded with the index N
    set_sizes: Tensor

    def add_heads(self) -> None:
        super().add_heads()
        image_count = self.problem.target_images
        shape = (image_count, min(self.settings.max_neighbors, image_count))
        self.register_buffer("memory", torch.zeros(image_count, self.backbone.width))
        self.register_buffer("neighbor_sets", torch.full(shape, image_count, dtype=torch.int32))
        self.register_buffer("set_sizes", torch.zeros(image_count, dtype=torch.int32))

    def stages(self) -> list[Stage]:
        # A refresh compares all pairs of images. With a period proportional to N, its cost per step is linear in N.
        scaled_steps = math.ceil(self.problem.target_images / (REFRESHES_PER_EPOCH * self.settings.batch_size))
        return [Stage(0, period_steps=self.settings.refresh_steps or max(MIN_REFRESH_STEPS, scaled_steps))]

    def start_stage(self, target: Target) -> Coroutine[None]:
        self.memory.copy_(F.normalize((yield from target.collect_features())))

    def start_period(self, target: Target, index: int) -> Iterator[None]:
        """Refresh the neighbor sets. In the first period they are empty, so L_nb is 0."""
        if index == 0:
            return
        for indices in torch.arange(len(self.memory), device=self.memory.device).split(REFRESH_CHUNK_SIZE):
            neighbors, is_neighbor = self._find_neighbors(self._compute_similarities(self.memory[indices], indices))
            self.neighbor_sets[indices] = neighbors.where(is_neighbor, len(self.memory)).int()
            self.set_sizes[indices] = is_neighbor.sum(1).int()
            yield

    def before_step(self) -> None:
        """Unlike OVANet, MLNet does not normalize the weights of the one-vs-all heads."""

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        settings, source, target = self.settings, batch.features["source"], batch.features["target"]
        mixed_features = target.lerp(source, sample_mixing_ratios(source))
        rejection_probabilities = self.compute_ova_probabilities(mixed_features)[:, 0].gather(1, batch.labels[:, None])
        agreement = batch.logits["target"].softmax(1) * self.compute_ova_probabilities(target)[:, 1]
        return super().loss(batch) | {
            "mixup": -settings.mixup_weight * compute_safe_log(rejection_probabilities).mean(),
            "consistency": -settings.consistency_weight * agreement.mean(),
            "neighbor_invariance": settings.neighbor_weight * self._compute_neighbor_loss(target, batch.target_indices),
        }

    def _compute_neighbor_loss(self, features: Tensor, indices: Tensor) -> Tensor:
        """L_nb: an image should be near those of its neighbors whose neighbor sets overlap its own."""
        unit_features = F.normalize(features)
        self.memory.index_copy_(0, indices, unit_features.detach())
        similarities = self._compute_similarities(unit_features, indices)
        neighbors, is_neighbor = self._find_neighbors(similarities.detach())
        weights = self._compute_overlaps(indices, neighbors) * is_neighbor
        log_probabilities = compute_safe_log((SIMILARITY_SCALE * similarities).softmax(1).gather(1, neighbors))
        return -((weights * log_probabilities).sum(1) / is_neighbor.sum(1).clamp(min=1)).mean()

    def _compute_similarities(self, unit_features: Tensor, indices: Tensor) -> Tensor:
        return (unit_features @ self.memory.T).scatter_(1, indices[:, None], -1)

    def _find_neighbors(self, similarities: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices of each row's `max_neighbors` most similar images, and which of them are neighbors."""
        values, indices = similarities.topk(self.neighbor_sets.shape[1], sorted=False)
        return indices, values > self.settings.neighbor_ratio * values.amax(1, keepdim=True)

    def _compute_overlaps(self, indices: Tensor, neighbors: Tensor) -> Tensor:
        """Return J: the Jaccard index of the stored sets of each image and of each image in its row of `neighbors`."""
        image_sets = self.neighbor_sets[indices].long()
        is_member = self.memory.new_zeros(len(indices), len(self.memory) + 1).scatter_(1, image_sets, 1)
        is_member[:, -1].zero_()  # the padding index
        set_indices = self.neighbor_sets.index_select(0, neighbors.flatten()).view(len(indices), -1).long()
        intersections = is_member.gather(1, set_indices).view(*neighbors.shape, -1).sum(2)
        unions = self.set_sizes[indices, None] + self.set_sizes[neighbors] - intersections
        return intersections / unions.clamp(min=1)


def sample_mixing_ratios(features: Tensor) -> Tensor:
    """Return one λ from Beta(2, 2) for each row. That is the distribution of the median of three uniform values."""
    return torch.rand(len(features), 3, dtype=features.dtype, device=features.device).sort(1).values[:, 1:2]
