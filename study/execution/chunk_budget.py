"""Limits the file chunks in flight, and with them the memory that transfers use."""

import threading
from collections import deque

MAX_CHUNKS = 12  # of 4 MiB, so they fill at most half of the object store on a node that passes them through it
MAX_CHUNKS_PER_NODE = 6


class FairSemaphore:
    """A semaphore that serves its waiters in order. `threading.Semaphore` would let a long transfer starve others."""

    def __init__(self, count: int) -> None:
        self._count, self._lock = count, threading.Lock()
        self._waiters: deque[threading.Event] = deque()

    def acquire_permit(self, *, blocking: bool) -> bool:
        with self._lock:
            if self._count:
                self._count -= 1
                return True
            if not blocking:
                return False
            self._waiters.append(event := threading.Event())
        return event.wait()

    def release_permit(self) -> None:
        with self._lock:
            if self._waiters:
                self._waiters.popleft().set()
            else:
                self._count += 1


class ChunkPermits:
    """The permits of one transfer. Each chunk in flight needs one from its node's limit and one from the total."""

    def __init__(self, node_semaphore: FairSemaphore, total_semaphore: FairSemaphore) -> None:
        self._node_semaphore, self._total_semaphore = node_semaphore, total_semaphore
        self._node_count = self._total_count = 0

    def acquire_permit(self) -> bool:
        """Acquire the permits for one more chunk. To avoid a deadlock, this blocks only if none is held."""
        blocking = not self._node_count
        if not self._node_semaphore.acquire_permit(blocking=blocking):
            return False
        if not self._total_semaphore.acquire_permit(blocking=blocking):
            self._node_semaphore.release_permit()
            return False
        self._node_count += 1
        self._total_count += 1
        return True

    def release_permit(self) -> None:
        self._node_count -= 1
        self._node_semaphore.release_permit()
        if self._total_count > self._node_count:
            self._total_count -= 1
            self._total_semaphore.release_permit()

    def release_total_permits(self) -> None:
        """Count the held permits only against their node, so that an unreachable node cannot block other nodes."""
        for _ in range(self._total_count):
            self._total_semaphore.release_permit()
        self._total_count = 0

    def release_all_permits(self) -> None:
        while self._node_count:
            self.release_permit()


class ChunkBudget:
    """Creates the `ChunkPermits` of all transfers."""

    def __init__(self) -> None:
        self._total_semaphore = FairSemaphore(MAX_CHUNKS)
        self._node_semaphores: dict[str, FairSemaphore] = {}

    def create_permits(self, node: str) -> ChunkPermits:
        node_semaphore = self._node_semaphores.setdefault(node, FairSemaphore(MAX_CHUNKS_PER_NODE))
        return ChunkPermits(node_semaphore, self._total_semaphore)
