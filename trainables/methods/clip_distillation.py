"""CLIP distillation (Deng and Jia 2023): W learns the calibrated zero-shot prediction of each target image."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from trainables.methods.clip_calibration import fit_temperature
from trainables.methods.clip_classifier import ClipClassifier
from trainables.methods.contract import Batch, Target
from trainables.runtime.coroutines import Condition, call_in_thread
from trainables.settings import override_default
from trainables.training_recipe import ScheduleName


class ClipDistillation(ClipClassifier):
    """L = −mean Σ softmax(W⁰f / τθ) log(softmax(Wf / τ) + 1e-5). The source is used only to calibrate τθ."""

    baseline = "clip_zero_shot"
    data_set_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "visda": {"steps": 10_000},
        "domainnet": {"steps": 10_000},
    }

    @dataclass(frozen=True)
    class Settings(ClipClassifier.Settings):
        """The authors' recipe."""

        steps: int = override_default("steps", 5000)
        batch_size: int = override_default("batch_size", 32)
        lr_schedule: ScheduleName = override_default("lr_schedule", "cosine")
        warmup_steps: int = override_default("warmup_steps", 50)

    def add_heads(self) -> None:
        super().add_heads()
        self.teacher: Tensor
        self.teacher_temperature: Tensor
        self.register_buffer("teacher", self.classifier.detach().clone())  # W⁰
        self.register_buffer("teacher_temperature", torch.ones(()))  # τθ

    def start_stage(self, target: Target) -> Iterator[Condition | None]:
        features, labels = yield from target.collect_source()
        cosines = F.linear(F.normalize(features), self.teacher)
        temperature = yield from call_in_thread(fit_temperature, cosines.cpu().numpy(), labels.cpu().numpy())
        self.teacher_temperature.fill_(temperature)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        teacher_logits = F.linear(F.normalize(batch.features["target"]), self.teacher) / self.teacher_temperature
        log_probabilities = (batch.logits["target"].softmax(1) + 1e-5).log()
        return {"distillation": -(teacher_logits.softmax(1) * log_probabilities).sum(1).mean()}

    def after_step(self, batch: Batch) -> None:
        self.classifier.copy_(F.normalize(self.classifier))
