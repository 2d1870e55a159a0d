"""Generators that let one host thread drive several runs. None of them blocks while it waits."""

import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
Condition = Callable[[], bool]
# A coroutine yields the condition under which it can continue, or None if it can continue immediately.
Coroutine = Generator[Condition | None, None, T]

POLL_SECONDS = 0.0002

_thread_pool = ThreadPoolExecutor(thread_name_prefix="coroutine-call")


def run_to_completion(coroutine: Coroutine[T]) -> T:
    """Block until `coroutine` returns, and return its result."""
    while True:
        try:
            condition = next(coroutine)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        while condition and not condition():
            time.sleep(POLL_SECONDS)


def wait_until(condition: Condition) -> Coroutine[None]:
    if not condition():
        yield condition


def record_event(device: torch.device) -> Condition:
    """Return a condition that is true once the kernels queued so far on the current stream have completed."""
    return torch.cuda.current_stream().record_event().query if device.type == "cuda" else lambda: True


def call_in_thread(function: Callable[..., T], *arguments: object) -> Coroutine[T]:
    """Call a slow `function` in a thread. It must not use the GPU, where another run may be capturing a graph."""
    future = _thread_pool.submit(function, *arguments)
    yield future.done
    return future.result()
