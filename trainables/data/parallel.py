"""A parallel, order-preserving `map` with bounded memory, and a progress bar, for operations on many images."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from rich.markup import escape
from rich.progress import track

from trainables.runtime.process import count_usable_cores

T = TypeVar("T")
R = TypeVar("R")

CHUNK_SIZE = 16
MAX_THREADS = 16


def track_progress(items: Iterable[T], total: int, description: str) -> Iterable[T]:
    """Show a progress bar while `items` is consumed. If stdout is not a terminal, print `description` once instead."""
    if sys.stdout.isatty():
        return track(items, escape(description), total, transient=True)
    print(description, flush=True)
    return items


def map_in_parallel(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield `function(item)` for each item, in order, with about two chunks per thread in memory.

    Threads are sufficient, because Pillow and hashlib release the GIL.
    """

    def map_chunk(chunk: Sequence[T]) -> list[R]:
        return [function(item) for item in chunk]

    thread_count = min(count_usable_cores(), MAX_THREADS)
    pending: deque[Future[list[R]]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for start in range(0, len(items), CHUNK_SIZE):
            pending.append(pool.submit(map_chunk, items[start : start + CHUNK_SIZE]))
            if len(pending) > 2 * thread_count:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
