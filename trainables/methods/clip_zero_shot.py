"""CLIP with no training: z = W⁰ n(G(x)) / τ. It uses only the names of the source classes."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from trainables.losses import compute_entropy
from trainables.methods.clip_classifier import CLIP_TEMPERATURE, ClipClassifier
from trainables.methods.contract import Batch, Stage
from trainables.settings import setting
from trainables.training_recipe import RECIPE_NAMES


class ClipZeroShot(ClipClassifier):
    """The text embeddings as the classifier. A run has at least one step, so it takes one at a learning rate of 0."""

    @dataclass(frozen=True)
    class Settings(ClipClassifier.Settings):
        """At Deng and Jia's τ of 0.05, the entropy of every image is near ln K, so the default is CLIP's."""

        tau: float = setting(CLIP_TEMPERATURE, label="τ", gt=0)

        def resolve_defaults(self, class_count: int) -> Self:
            return replace(super().resolve_defaults(class_count), steps=1, batch_size=2)

        def get_unused_names(self) -> set[str]:
            return super().get_unused_names() | {"batch_size", "lr", *RECIPE_NAMES}

    def stages(self) -> list[Stage]:
        return [Stage(0, rate=0)]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return {"entropy": compute_entropy(batch.logits["target"]).mean()}
