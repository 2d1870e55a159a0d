"""A child process that runs the driver's GPU computations, such as frozen features.

A CUDA context lasts as long as its process. A context in the driver would occupy memory for the entire study, and on
a GPU in exclusive-process mode it would prevent the worker from starting.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from trainables.errors import InputError
from trainables.runtime.device import configure_device

_executors: ContextVar[list[Any] | None] = ContextVar("executors", default=None)  # at most one, started on first use


@contextmanager
def reuse_gpu_process() -> Iterator[list[Any]]:
    """Let the calls inside this block use one child process, which exits at the end of the outermost block."""
    if (executors := _executors.get()) is not None:
        yield executors
        return
    token = _executors.set(executors := [])
    try:
        yield executors
    finally:
        _executors.reset(token)
        for executor in executors:
            executor.shutdown(kill_workers=True)


def call_in_gpu_process(function: Callable[..., None], *arguments: object) -> None:
    """Call `function` in the child process, or in this one if there is no GPU or it already has a CUDA context."""
    if not torch.cuda.is_available() or torch.cuda.is_initialized():
        function(*arguments)
        return
    with reuse_gpu_process() as executors:
        if not executors:
            executors.append(_start_executor())
        executors[0].submit(function, *arguments).result()


def _start_executor() -> Any:
    from joblib.externals.loky import ProcessPoolExecutor  # unlike multiprocessing, it does not import __main__ again

    executor = ProcessPoolExecutor(1)
    try:
        executor.submit(configure_device).result()
    except BaseException as error:
        executor.shutdown(kill_workers=True)
        if isinstance(error, InputError) and "busy" in str(error):
            # In exclusive-process mode, a worker occupies the GPU when a later trial needs new features: use the CPU.
            return ProcessPoolExecutor(1, env={"CUDA_VISIBLE_DEVICES": ""})
        raise
    return executor
