"""The check that a training step can be captured in a CUDA graph.

A replay runs none of the step's Python code, so that code must launch the same kernels at every step.
"""

import random
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

SYNC_WARNING = "called a synchronizing CUDA operation"  # part of torch's warning in sync debug mode
GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class CaptureChecker:
    """A tracer of eager steps. After two traced steps, `failure_reason` is None if the step can be captured."""

    def __init__(self, method: nn.Module, device: torch.device) -> None:
        self._method, self._device = method, device
        self._calls: list[object] = []
        self.failure_reason: str | None = None

    @contextmanager
    def trace_step(self) -> Iterator[None]:
        state, rng_state = self._get_python_state(), self._get_host_rng_state()
        with warnings.catch_warnings(record=True) as caught_warnings, _CallRecorder() as recorder:
            warnings.simplefilter("always")
            yield
        changed_names = [name for name, value in self._get_python_state().items() if state.get(name) != value]
        if sync_warnings := [warning for warning in caught_warnings if SYNC_WARNING in str(warning.message)]:
            warning = sync_warnings[0]
            self.failure_reason = f"it synchronizes with the GPU, at {warning.filename}, line {warning.lineno}"
        elif changed_names:
            self.failure_reason = f"it keeps state in Python, in `{changed_names[0].lstrip('.')}`"
        elif rng_state != self._get_host_rng_state():
            self.failure_reason = "it generates random numbers on the CPU"
        elif self._calls and self._calls != recorder.calls:
            self.failure_reason = "its operations change from step to step"
        self._calls = recorder.calls

    def _get_python_state(self) -> dict[str, object]:
        """Return a fingerprint of each module attribute. Only parameters and buffers may change, and only in place."""
        state: dict[str, object] = {}
        for path, module in self._method.named_modules():
            for name, value in vars(module).items():
                if name in ("_parameters", "_buffers"):
                    state |= {
                        f"{path}.{key}": _compute_fingerprint(tensor, Tensor.data_ptr) for key, tensor in value.items()
                    }
                else:
                    state[f"{path}.{name}"] = _compute_fingerprint(
                        value, lambda tensor: (tensor.data_ptr(), tensor._version)
                    )
        return state

    def _get_host_rng_state(self) -> object:
        """Return a fingerprint of the host's generators. If the device is the CPU, torch's is a device generator."""
        torch_state = None if self._device.type == "cpu" else torch.get_rng_state().numpy()
        return _compute_fingerprint([random.getstate(), np.random.get_state(), torch_state], Tensor.size)


class _CallRecorder(TorchFunctionMode):
    """Records the name and argument fingerprint of each torch call."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[object] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append((getattr(func, "__name__", None), _compute_fingerprint([args, kwargs], Tensor.size)))
        return func(*args, **kwargs or {})


def _compute_fingerprint(value: object, fingerprint_tensor: Callable[[Tensor], object]) -> object:
    """Return an object that compares equal as long as `value` is unchanged."""
    match value:
        case Tensor():
            return fingerprint_tensor(value)
        case bool() | int() | float() | str() | slice() | np.generic():
            return repr(value)
        case np.ndarray():
            return value.tobytes()
        case dict():
            return _compute_fingerprint(list(value.items()), fingerprint_tensor)
        case list() | tuple() | set() | deque():
            return [_compute_fingerprint(item, fingerprint_tensor) for item in value]
        case _ if isinstance(value, GENERATOR_TYPES):
            return object()  # never equal, because any step may sample from the generator
    return type(value)
