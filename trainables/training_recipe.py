"""The settings of the optimizer and the learning rate schedule, as the trainer reads them."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

OptimizerName = Literal["sgd", "adamw"]
ScheduleName = Literal["inverse", "cosine", "constant"]

PRETRAINED_LR_FACTOR = 0.1
# The values of these settings do not transfer from one optimizer to another. AdamW's `lr` gives a pretrained backbone
# 3e-5, which is usual for fine-tuning a transformer with small batches.
OPTIMIZER_DEFAULTS: dict[str, dict[str, float]] = {
    "sgd": {"lr": 0.01, "weight_decay": 5e-4},
    "adamw": {"lr": 3e-4, "weight_decay": 0.05},
}


@dataclass(frozen=True)
class TrainingRecipe:
    """The result of `TrainingSettings.get_recipe`. The defaults are the fixed values of release 0.1.0."""

    optimizer: OptimizerName = "sgd"
    weight_decay: float = OPTIMIZER_DEFAULTS["sgd"]["weight_decay"]
    backbone_lr_factor: float | None = None  # None is `PRETRAINED_LR_FACTOR` for a pretrained backbone, and otherwise 1
    lr_schedule: ScheduleName = "inverse"
    warmup_steps: int = 0

    def get_changed_values(self) -> dict[str, Any]:
        return {item.name: value for item in fields(self) if (value := getattr(self, item.name)) != item.default}

    def compute_schedule_factor(self, step: int, schedule_steps: range) -> float:
        """Return the factor of the learning rate: a linear warm-up, and then a decay over the remaining steps."""
        index = step - schedule_steps.start
        if index < self.warmup_steps:
            return (index + 1) / (self.warmup_steps + 1)
        progress = (index - self.warmup_steps) / (len(schedule_steps) - self.warmup_steps)
        if self.lr_schedule == "inverse":
            return math.pow(1 + 10 * progress, -0.75)
        return (1 + math.cos(math.pi * progress)) / 2 if self.lr_schedule == "cosine" else 1.0


RECIPE_NAMES = tuple(item.name for item in fields(TrainingRecipe))
