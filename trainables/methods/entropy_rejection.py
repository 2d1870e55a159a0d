"""The rule that an image is unknown if the entropy of its prediction is above ρ."""

import math
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from trainables.errors import InputError
from trainables.losses import compute_entropy
from trainables.methods.contract import Method
from trainables.settings import setting


class EntropyRejection(Method):
    """A base class for methods whose unknown score is the entropy and whose threshold is ρ."""

    @dataclass(frozen=True)
    class Settings(Method.Settings):
        """ρ, specified either in nats or as a fraction of the maximum entropy ln K."""

        rho_fraction: float = setting(0.5, label="ρ / ln K", hashed="never", ge=0, le=1)
        rho: float = setting(math.nan, label="ρ", ge=0)  # in nats; NaN until `resolve_defaults`

        def resolve_defaults(self, class_count: int) -> Self:
            settings, max_entropy = super().resolve_defaults(class_count), math.log(class_count)
            if math.isnan(self.rho):
                return replace(settings, rho=self.rho_fraction * max_entropy)
            if self.rho > max_entropy:
                raise InputError(
                    f"rho is {self.rho:g}, but no entropy is above ln K = {max_entropy:.4g} with {class_count} "
                    "classes; lower rho, or set rho_fraction instead"
                )
            return replace(settings, rho_fraction=self.rho / max_entropy)

    settings: Settings

    def unknown_score(self, features: Tensor, logits: Tensor) -> Tensor:
        """The entropy of the softmax of the logits, in nats."""
        return compute_entropy(logits)

    @property
    def threshold(self) -> float:
        return self.settings.rho
