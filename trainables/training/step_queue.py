"""A limit on the number of steps that the host has launched and the device has not completed."""

import time
from collections import deque

import torch

from trainables.runtime.coroutines import Condition, Coroutine, record_event, wait_until

MIN_DEPTH, MAX_DEPTH = 2, 128
TARGET_LATENCY_SECONDS = 1.0


class StepQueue:
    """The steps of one run that have been launched and may not have completed.

    A deep queue keeps the GPU busy while the host builds, captures or evaluates another run. Its latency is limited,
    because a checkpoint has to wait for it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._depth = device, MIN_DEPTH
        self._steps: deque[tuple[Condition, float]] = deque()  # with the launch time

    def append_step(self) -> None:
        self._steps.append((record_event(self._device), time.monotonic()))

    def wait_for_space(self) -> Coroutine[None]:
        """If the queue is full, wait for a quarter of its steps, so that the run can then launch several in a row."""
        if len(self._steps) < self._depth:
            return
        completed_steps = [self._steps.popleft() for _ in range(max(1, len(self._steps) // 4))]
        is_complete, launch_time = completed_steps[-1]
        yield is_complete
        direction = 1 if time.monotonic() - launch_time < TARGET_LATENCY_SECONDS else -1
        self._depth = min(MAX_DEPTH, max(MIN_DEPTH, self._depth + direction * len(completed_steps)))

    def wait_until_empty(self) -> Coroutine[None]:
        self._steps.clear()
        yield from wait_until(record_event(self._device))
