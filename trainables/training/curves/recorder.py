"""Records a run's intermediate predictions, without waiting for the device and without changing the run."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainables.inference.evaluator import predict_target, use_evaluation_mode
from trainables.methods.registry import METHODS
from trainables.runtime.coroutines import Condition, Coroutine, record_event
from trainables.runtime.rng import seed_global_generators
from trainables.storage.run_curve import CurvePoint, RunCurve, compute_mean_losses
from trainables.training.curves.isolation import preserve_method_state
from trainables.training.curves.schedule import CurveSchedule, plan_curve
from trainables.training.trainer import Trainer

TRAINING_PASS_COST = 3  # of a forward and a backward pass, in forward passes
# The minimum number of steps between points, which limits their fixed cost. On a GPU, launching one eager forward pass
# takes as long as several replayed steps.
CPU_INTERVAL, CPU_FROZEN_INTERVAL, GPU_INTERVAL = 2, 10, 100
CUSTOM_INTERVAL_FACTOR = 3  # for `preserve_method_state`


class _Transfer(NamedTuple):
    is_complete: Condition
    step: int
    tensors: list[Tensor]  # the threshold, classes and unknown scores, on the host


class CurveRecorder:
    """The points of one run. Create it before the trainer loads a checkpoint, so that a resumed run has the same plan.

    A point is recorded just before a step or stage starts. Both seed the random generators, so a point's draws have
    no effect on them.
    """

    def __init__(self, trainer: Trainer, *, is_enabled: bool) -> None:
        self._trainer = trainer
        self._is_custom = type(trainer.method) not in METHODS.values()
        self._points: list[CurvePoint] = []
        self._transfers: deque[_Transfer] = deque()
        self._last_step = 0  # of the latest point that was attempted
        self.schedule = CurveSchedule(frozenset(), np.empty(0, np.int64))
        if is_enabled:
            try:
                self.schedule = self._plan_points()
            except Exception as error:
                print(f"This run has no learning curve: {error!r}")

    @property
    def is_point_due(self) -> bool:
        return self._trainer.step in self.schedule.steps and self._trainer.step > self._last_step

    def resume_curve(self, stored: RunCurve) -> None:
        """Continue from the points of `stored` up to the trainer's step. It may be newer than the checkpoint."""
        points = [point for point in stored.points if point.step <= self._trainer.step]
        if points:
            self._points, self._last_step = points, points[-1].step
            self.schedule = self.schedule._replace(indices=stored.indices)

    def launch_point(self, is_stop_requested: Callable[[], bool]) -> Coroutine[bool]:
        """Return False if a stop request interrupted the point. No checkpoint may be taken while this yields."""
        trainer, method = self._trainer, self._trainer.method
        try:
            with self._preserve_state(), use_evaluation_mode(method):
                seed_global_generators(method.problem.seed, "curve", trainer.step)
                classes, scores = [], []
                batches = trainer.loader.iter_eval_batches(self.schedule.indices, prefer_held_out=True)
                for index, prediction in enumerate(predict_target(method, batches, trainer.features)):
                    if index:
                        yield None
                        if is_stop_requested():
                            return False
                    if prediction:
                        _, logits, unknown_scores = prediction
                        classes.append(logits.argmax(1).int())
                        scores.append(torch.where(logits.isfinite().all(1), unknown_scores.float(), torch.nan))
                threshold = torch.as_tensor(method.threshold, dtype=torch.float64).detach().clone()
                tensors = [
                    tensor.to("cpu", non_blocking=True) for tensor in (threshold, torch.cat(classes), torch.cat(scores))
                ]
            self._transfers.append(_Transfer(record_event(trainer.device_config.device), trainer.step, tensors))
        except Exception as error:  # a custom method may be unable to predict before its last stage
            print(f"The learning curve has no point at step {trainer.step:,}: {error!r}")
        self._last_step = trainer.step
        return True

    def collect_curve(self) -> RunCurve:
        """Return the points and losses that have reached the host. After `Trainer.wait_for_device`, that is all."""
        while self._transfers and self._transfers[0].is_complete():
            _, step, (threshold, classes, scores) = self._transfers.popleft()
            if scores.isfinite().all():
                self._points.append(CurvePoint(step, float(threshold), classes.numpy(), scores.numpy()))
        losses = compute_mean_losses(self._trainer.losses.values, self._trainer.method.settings.steps)
        return RunCurve(self.schedule.indices, list(self._points), losses)

    def _preserve_state(self) -> AbstractContextManager[None]:
        return preserve_method_state(self._trainer.method) if self._is_custom else nullcontext()

    def _plan_points(self) -> CurveSchedule:
        trainer, settings = self._trainer, self._trainer.method.settings
        stage_lengths = np.diff([*trainer.timeline.starts, settings.steps])
        pass_costs = [1 if stage.backbone_frozen else TRAINING_PASS_COST for stage in trainer.stages]
        with self._preserve_state():
            view_count = len(trainer.method.views())
        min_interval = CPU_FROZEN_INTERVAL if settings.freeze else CPU_INTERVAL
        if trainer.device_config.device.type == "cuda":
            min_interval = GPU_INTERVAL
        return plan_curve(
            steps=settings.steps,
            training_cost=int(stage_lengths @ pass_costs) * view_count * settings.batch_size,
            min_interval=min_interval * (CUSTOM_INTERVAL_FACTOR if self._is_custom else 1),
            image_count=trainer.loader.scored_image_count,
            seed=trainer.method.problem.seed,
        )
