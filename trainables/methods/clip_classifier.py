"""The classifier of the CLIP methods: the cosine of a frozen image embedding to the text embedding of each class."""

import json
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainables.errors import InputError
from trainables.feed import View, Views
from trainables.methods.entropy_rejection import EntropyRejection
from trainables.models.backbones import FrozenFeatures
from trainables.settings import setting

CLIP_TEMPERATURE = 0.01  # the value that CLIP was trained with


class ClipClassifier(EntropyRejection):
    """A base class with the logits z = W n(G(x)) / τ. W starts as the text embeddings W⁰, and G has no adapter."""

    @dataclass(frozen=True)
    class Settings(EntropyRejection.Settings):
        """The temperature τ and the prompts. A run's hash has the prompts' text instead of their settings."""

        backbone: str = "clip_vit_b32"
        freeze: bool = True
        crop: bool = False  # CLIP's preprocessing keeps the entire short side
        tau: float = setting(0.05, label="τ", gt=0)
        prompt: str | None = setting(None, label="Prompt", hashed="never")  # replaces the built-in templates
        # The text of some or all classes. `resolve_defaults` converts it to JSON, so that it is a cell of runs.csv.
        class_names: dict[str, str] | str | None = field(default=None, metadata={"hashed": "never"})

        def resolve_defaults(self, class_count: int) -> Self:
            if self.prompt is not None and "{}" not in self.prompt:
                raise InputError(f"prompt is {self.prompt}, but it needs {{}} for the class, as in 'a photo of a {{}}'")
            class_names = json.dumps(self.get_class_names(), ensure_ascii=False) if self.class_names else None
            return replace(super().resolve_defaults(class_count), class_names=class_names)

        def get_class_names(self) -> dict[str, str]:
            try:
                return dict(
                    json.loads(self.class_names) if isinstance(self.class_names, str) else self.class_names or {}
                )
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"class_names is {self.class_names}, but it should map classes to text, as in {{0: cat, 1: dog}}"
                ) from error

        def get_unused_names(self) -> set[str]:
            return super().get_unused_names() | {"backbone_lr_factor"}

    settings: Settings

    def add_heads(self) -> None:
        self.backbone = FrozenFeatures(self.backbone.width)
        embeddings = self.problem.text_embeddings  # None if a model file supplies W
        self.classifier = nn.Parameter(
            torch.zeros(self.problem.classes, self.backbone.width) if embeddings is None else embeddings.clone()
        )

    def views(self) -> Views:
        return {"target": View("target", "weak")}

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features), self.classifier) / self.settings.tau
