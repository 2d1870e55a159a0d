"""The `FileService` of a worker process, which forwards each call to the driver.

A worker cannot call the driver, so the driver polls for calls, and then pushes or pulls their chunks.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from trainables.storage.file_service import Chunk, FileKey
from trainables.storage.job_files import CHUNK_BYTES

MAX_INLINE_BYTES = 2**19  # a worker has one such call in flight, so these are outside the driver's chunk limit
POLL_TIMEOUT_SECONDS = 10.0  # the driver then polls again, which shows that it is reachable
DRIVER_TIMEOUT_SECONDS = 60.0


class FileCall(NamedTuple):
    """A call of `read_chunks` or `write_chunks` that the driver has yet to serve."""

    call_id: int
    key: FileKey
    is_write: bool
    content: bytes | None  # of a write that is small enough to need no chunk requests


@dataclass
class _Transfer:
    chunks: dict[int, bytes] = field(default_factory=dict)  # by index, because the driver's requests are unordered
    chunk_count: int | None = None  # of a write, once its iterable is exhausted
    has_ended: bool = False
    error: Exception | None = None


def split_chunks(chunks: Iterable[Chunk]) -> Iterator[bytes]:
    """Yield the same content in immutable, non-empty chunks of at most `CHUNK_BYTES`."""
    for chunk in chunks:
        if isinstance(chunk, bytes) and 0 < len(chunk) <= CHUNK_BYTES:
            yield chunk
        elif (view := memoryview(chunk)).nbytes:
            view = view.cast("B")
            for start in range(0, len(view), CHUNK_BYTES):
                yield bytes(view[start : start + CHUNK_BYTES])


class FileProxy:
    """Implements `FileService` for the worker's threads. The other methods are the driver's, and block too.

    A call raises the exception that the driver's `FileService` raised, or `ConnectionError` if the proxy is closed or
    the driver has not polled for `DRIVER_TIMEOUT_SECONDS`.
    """

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._call_ids = itertools.count()
        self._pending_calls: deque[FileCall] = deque()
        self._transfers: dict[int, _Transfer] = {}
        self._poll_time = time.monotonic()
        self._is_closed = False

    def read_chunks(self, key: FileKey) -> Iterator[Chunk]:
        with self._open_transfer(key, is_write=False) as transfer:
            for index in itertools.count():
                with self._condition:
                    self._wait_for_driver(transfer, lambda: index in transfer.chunks)  # noqa: B023
                    if (chunk := transfer.chunks.pop(index, None)) is None:
                        return
                    self._condition.notify_all()
                yield chunk

    def write_chunks(self, key: FileKey, chunks: Iterable[Chunk]) -> None:
        remaining_chunks = split_chunks(chunks)
        first_chunks, content = list(itertools.islice(remaining_chunks, 2)), None
        if len(first_chunks) == 1 and len(first_chunks[0]) <= MAX_INLINE_BYTES:
            content = first_chunks.pop()
        with self._open_transfer(key, is_write=True, content=content) as transfer:
            chunk_count = 0
            for chunk in itertools.chain(first_chunks, remaining_chunks):
                with self._condition:
                    self._wait_for_driver(transfer, lambda: not transfer.chunks)
                    transfer.chunks[chunk_count] = chunk
                    self._condition.notify_all()
                chunk_count += 1
            with self._condition:
                transfer.chunk_count = chunk_count
                self._condition.notify_all()
                self._wait_for_driver(transfer, lambda: False)

    def poll_call(self) -> FileCall | None:
        """Return the next call, or None after `POLL_TIMEOUT_SECONDS`. Raise `ConnectionError` once this is closed."""
        with self._condition:
            self._poll_time = time.monotonic()
            self._condition.wait_for(lambda: self._pending_calls or self._is_closed, POLL_TIMEOUT_SECONDS)
            if self._is_closed:
                raise ConnectionError("the worker has ended")
            return self._pending_calls.popleft() if self._pending_calls else None

    def push_chunk(self, call_id: int, index: int, chunk: bytes) -> None:
        """Return when the reader has taken `chunk`."""
        with self._condition:
            transfer = self._get_transfer(call_id)
            transfer.chunks[index] = chunk
            self._condition.notify_all()
            self._wait_for_caller(call_id, lambda: index not in transfer.chunks)

    def pull_chunk(self, call_id: int, index: int) -> bytes | None:
        """Return a chunk from the writer, or None if `index` is past the end of the file."""
        with self._condition:
            transfer = self._get_transfer(call_id)
            self._wait_for_caller(call_id, lambda: index in transfer.chunks or transfer.chunk_count is not None)
            self._condition.notify_all()
            return transfer.chunks.pop(index, None)

    def end_call(self, call_id: int, error: Exception | None) -> None:
        with self._condition:
            if transfer := self._transfers.get(call_id):
                transfer.has_ended, transfer.error = True, error
                self._condition.notify_all()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    @contextmanager
    def _open_transfer(self, key: FileKey, *, is_write: bool, content: bytes | None = None) -> Iterator[_Transfer]:
        with self._condition:
            call_id = next(self._call_ids)
            self._transfers[call_id] = transfer = _Transfer()
            self._pending_calls.append(FileCall(call_id, key, is_write, content))
            self._condition.notify_all()
        try:
            yield transfer
        finally:
            with self._condition:
                del self._transfers[call_id]
                self._condition.notify_all()

    def _get_transfer(self, call_id: int) -> _Transfer:
        if self._is_closed or call_id not in self._transfers:
            raise ConnectionAbortedError(f"the worker has abandoned its file call {call_id}")
        return self._transfers[call_id]

    def _wait_for_caller(self, call_id: int, predicate: Callable[[], bool]) -> None:
        while not predicate():
            self._get_transfer(call_id)
            self._condition.wait()

    def _wait_for_driver(self, transfer: _Transfer, predicate: Callable[[], bool]) -> None:
        """Wait until `predicate` is true or the driver has ended the call."""
        while not (transfer.has_ended or predicate()):
            if self._is_closed:
                raise ConnectionError("the driver has disconnected from this worker")
            if (remaining_seconds := self._poll_time + DRIVER_TIMEOUT_SECONDS - time.monotonic()) <= 0:
                raise ConnectionError(f"the driver has not polled this worker for {DRIVER_TIMEOUT_SECONDS:g} s")
            self._condition.wait(remaining_seconds)
        if transfer.error:
            raise transfer.error
