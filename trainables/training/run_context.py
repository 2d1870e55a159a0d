"""Isolation of the runs that share a process: each has a CUDA stream, generator states, torch modes and a log."""

import io
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any

import numpy as np
import torch

from trainables.runtime.log_buffer import LogBuffer
from trainables.training.cuda_graph import GraphPool

# The getter and setter of each process-wide value that a method may change and rely on later.
_GLOBAL_STATE: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (random.getstate, random.setstate),
    (np.random.get_state, np.random.set_state),
    (torch.get_rng_state, torch.set_rng_state),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    *[
        (partial(torch.is_autocast_enabled, name), partial(torch.set_autocast_enabled, name))
        for name in ("cpu", "cuda")
    ],
]


class Slot:
    """A CUDA stream, generator state and graph pool that successive runs reuse. On a CPU it has no stream."""

    def __init__(self, device: torch.device) -> None:
        self.graph_pool = GraphPool()
        self.shape_key: object = None  # of its latest run, whose memory is still reserved
        self.stream: torch.cuda.Stream | None = None
        if device.type == "cuda":
            # torch reuses 32 streams in rotation, so a new stream for each run could be that of an active run.
            self.stream = torch.cuda.Stream()
            # Graphs that are captured with one generator state share its seed and offset on the device.
            self._generator = torch.cuda.default_generators[torch.cuda.current_device()]
            self._generator_state = self._generator.clone_state()

    @contextmanager
    def activate_stream(self) -> Iterator[None]:
        if self.stream is None:
            yield
            return
        previous_state = self._generator.graphsafe_get_state()
        self._generator.graphsafe_set_state(self._generator_state)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            self._generator.graphsafe_set_state(previous_state)


class RunContext:
    """One run's copy of the process-wide state, which `activate_state` installs while that run's code executes."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.log = LogBuffer()
        self._output = io.TextIOWrapper(self.log, encoding="utf-8", errors="replace", write_through=True)
        self._state = _get_global_state()

    @contextmanager
    def activate_state(self) -> Iterator[None]:
        with (
            preserve_global_state(),
            self.slot.activate_stream(),
            redirect_stdout(self._output),
            redirect_stderr(self._output),
        ):
            _set_global_state(self._state)
            try:
                yield
            finally:
                self._state = _get_global_state()


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """Restore the CPU's random generators and torch's modes at the end of the block."""
    state = _get_global_state()
    try:
        yield
    finally:
        _set_global_state(state)


def _get_global_state() -> list[Any]:
    return [get_value() for get_value, _ in _GLOBAL_STATE]


def _set_global_state(state: list[Any]) -> None:
    for (_, set_value), value in zip(_GLOBAL_STATE, state, strict=True):
        set_value(value)
