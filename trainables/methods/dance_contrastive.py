"""DANCE with a target contrastive loss: "Proposed" in Cho (2021)."""

from dataclasses import dataclass

from trainables.methods.dance import Dance
from trainables.methods.source_contrastive import SourceContrastive


class DanceContrastive(SourceContrastive, Dance):
    """Equation 7: L = L_cls + λ1 L_ct + λ2 (L_nc + L_es).

    `Dance` provides L_cls, L_nc, L_es and the memory bank, on the source and the first target view.
    `SourceContrastive` adds the weak second view, the projector and L_ct.
    """

    baseline = "dance"

    @dataclass(frozen=True)
    class Settings(SourceContrastive.Settings, Dance.Settings):
        """The settings of both parents."""

    settings: Settings
