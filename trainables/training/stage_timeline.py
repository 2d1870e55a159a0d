"""The steps at which a method's stages, periods and learning rate schedules begin."""

import math

from trainables.methods.contract import Stage
from trainables.settings import TrainingSettings


class StageTimeline:
    """The stages of one run, placed on its steps. Even the shortest run reaches its last stage."""

    def __init__(self, stages: list[Stage], settings: TrainingSettings) -> None:
        self.stages, self._settings, self._recipe = stages, settings, settings.get_recipe()
        self.starts = [min(math.floor(stage.start * settings.steps + 0.5), settings.steps - 1) for stage in stages]
        self._restart_steps = [start for stage, start in zip(stages, self.starts, strict=True) if stage.restart]

    def list_starting_stages(self, step: int) -> list[int]:
        """Return the indices of the stages that begin at `step`. In a short run, there may be several."""
        return [stage for stage, start in enumerate(self.starts) if start == step]

    def find_resumed_stage(self, step: int) -> int:
        """Return the stage of a checkpoint at `step`. A later stage that begins there has not started yet."""
        return max(stage for stage, start in enumerate(self.starts) if start < max(step, 1))

    def find_starting_period(self, stage: int, step: int) -> int | None:
        """Return the index of the stage's period that begins at `step`, if one does."""
        if not (period_steps := self.stages[stage].period_steps):
            return None
        index, remainder = divmod(step - self.starts[stage], period_steps)
        return None if remainder else index

    def compute_learning_rate(self, stage: int, step: int) -> float:
        """Return the heads' learning rate, on a schedule that spans the restarts before and after `step`."""
        schedule_steps = range(
            max((start for start in self._restart_steps if start <= step), default=0),
            min((start for start in self._restart_steps if start > step), default=self._settings.steps),
        )
        return self.stages[stage].rate * self._settings.lr * self._recipe.compute_schedule_factor(step, schedule_steps)
