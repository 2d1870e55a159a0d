"""The CUDA calls that capture and replay a graph while other streams stay busy."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class GraphPool:
    """A device memory pool that successive graphs reuse. Freeing it would synchronize the device."""

    def __init__(self) -> None:
        self._anchor: torch.cuda.CUDAGraph | None = None  # a pool exists as long as one of its graphs does

    def get_handle(self) -> Any:
        self._anchor = self._anchor or _capture_trivial_graph()
        return self._anchor.pool()

    def discard_memory(self) -> None:
        """Let `torch.cuda.empty_cache` free the memory. The next graph gets a new pool."""
        self._anchor = None


class CudaGraph:
    """A CUDA graph that is captured and replayed on the current stream."""

    def __init__(self, pool: GraphPool) -> None:
        self._graph, self._pool = torch.cuda.CUDAGraph(), pool

    def run_eagerly(self, function: Callable[[], T]) -> T:
        """Call `function` on the stream that will capture it, with a warning for each synchronizing operation."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        with _use_capture_stream():
            torch.cuda.set_sync_debug_mode("warn")
            try:
                return function()
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)

    def capture_kernels(self, function: Callable[[], T]) -> T:
        """Record the kernels of `function` without running them. Each replay fills the tensors that this returns."""
        # The allocator cannot free its cache during a capture. The eager steps' activations are in that cache, so
        # the capture fits if the free memory is at least the size of the cache.
        if torch.cuda.mem_get_info()[0] < torch.cuda.memory_reserved() - torch.cuda.memory_allocated():
            torch.cuda.empty_cache()
        handle = self._pool.get_handle()
        try:
            return _capture_graph(self._graph, function, handle)
        except RuntimeError:
            # A capture that CUDA has rejected leaves torch 2.11's allocator recording to its pool, and the random
            # generator in capture mode, where dropout fails, until another capture succeeds.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), handle)
                torch._C._cuda_releasePool(torch.cuda.current_device(), handle)
            self._pool.discard_memory()
            self._pool.get_handle()
            raise

    def replay_kernels(self) -> None:
        self._graph.replay()


def _capture_trivial_graph() -> torch.cuda.CUDAGraph:
    _capture_graph(graph := torch.cuda.CUDAGraph(), lambda: torch.zeros(1, device="cuda"), None)
    return graph


def _capture_graph(graph: torch.cuda.CUDAGraph, function: Callable[[], T], pool_handle: Any) -> T:
    """Unlike `torch.cuda.graph`, this neither synchronizes the device nor empties the allocator's cache."""
    was_gc_enabled = gc.isenabled()
    gc.disable()  # destroying another graph would invalidate the capture
    try:
        with _use_capture_stream():
            graph.capture_begin(pool_handle, capture_error_mode="thread_local")
            try:
                return function()
            finally:
                graph.capture_end()
    finally:
        if was_gc_enabled:
            gc.enable()


@contextmanager
def _use_capture_stream() -> Iterator[None]:
    """Switch to an auxiliary stream if the current one is the default stream, which cannot be captured.

    A run in a worker captures on its slot's stream, and so gets a separate cuBLAS workspace.
    """
    current_stream = torch.cuda.current_stream()
    if current_stream != torch.cuda.default_stream():
        yield
        return
    _get_auxiliary_stream().wait_stream(current_stream)
    try:
        with torch.cuda.stream(_get_auxiliary_stream()):
            yield
    finally:
        current_stream.wait_stream(_get_auxiliary_stream())


@cache
def _get_auxiliary_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
