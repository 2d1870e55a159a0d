"""Serves the calls of each worker's `FileProxy` from threads of the driver, independently of Tune's event loop."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, suppress
from typing import Any

from study.execution.chunk_budget import ChunkBudget
from trainables.storage.file_proxy import FileCall, split_chunks
from trainables.storage.file_service import FileService

WINDOW_CHUNKS = 3  # in flight for one transfer
STALL_SECONDS = 2.0  # after this time, a chunk in flight no longer counts against other nodes' transfers


class _Connection:
    """The threads that serve one worker: one polls for calls, and one serves each call."""

    def __init__(self, actor: Any, node: str, files: FileService, budget: ChunkBudget) -> None:
        self._actor, self._node, self._files, self._budget = actor, node, files, budget
        self._closed: Future[None] = Future()
        self.thread = threading.Thread(target=self._poll_calls, daemon=True)
        self.thread.start()

    def close(self) -> None:
        self._closed.set_result(None)

    def _poll_calls(self) -> None:
        threads: list[threading.Thread] = []
        with suppress(ConnectionError):
            while True:
                if call := self._get_result(self._send_request("poll_call")):
                    threads = [thread for thread in threads if thread.is_alive()]
                    threads.append(threading.Thread(target=self._serve_call, args=[call], daemon=True))
                    threads[-1].start()
        for thread in threads:
            thread.join()
        self._actor = None  # Ray keeps an actor alive while a handle exists

    def _serve_call(self, call: FileCall) -> None:
        try:
            (self._receive_file if call.is_write else self._send_file)(call)
        except Exception as error:
            self._end_call(call, error)
        else:
            self._end_call(call, None)

    def _end_call(self, call: FileCall, error: Exception | None) -> None:
        with suppress(ConnectionError):
            self._send_request("end_call", call.call_id, error)

    def _send_file(self, call: FileCall) -> None:
        chunks = split_chunks(self._files.read_chunks(call.key))
        requests = (("push_chunk", call.call_id, index, chunk) for index, chunk in enumerate(chunks))
        for _ in self._send_requests(requests):
            pass

    def _receive_file(self, call: FileCall) -> None:
        if call.content is not None:
            self._files.write_chunks(call.key, [call.content])
            return
        requests = (("pull_chunk", call.call_id, index) for index in itertools.count())
        with closing(self._send_requests(requests)) as chunks:
            self._files.write_chunks(call.key, self._read_until_end(chunks))

    @staticmethod
    def _read_until_end(chunks: Generator[Any]) -> Generator[bytes]:
        yield from iter(chunks.__next__, None)
        chunks.close()  # the permits are not needed while the file is synced

    def _send_requests(self, requests: Iterable[tuple[Any, ...]]) -> Generator[Any]:
        """Yield the result of each request in order, with as many in flight as the window and the budget allow."""
        permits, remaining_requests = self._budget.create_permits(self._node), iter(requests)
        futures: deque[Future[Any]] = deque()
        try:
            while True:
                while len(futures) < WINDOW_CHUNKS and permits.acquire_permit():
                    if (request := next(remaining_requests, None)) is None:
                        permits.release_permit()
                        break
                    futures.append(self._send_request(*request))
                if not futures:
                    return
                result = self._get_result(futures.popleft(), on_stall=permits.release_total_permits)
                yield result
                permits.release_permit()
        finally:
            permits.release_all_permits()

    def _send_request(self, method_name: str, *arguments: object) -> Future[Any]:
        self._check_is_open()
        future: Future[Any] = self._actor.call_file_proxy.remote(method_name, *arguments).future()
        return future

    def _get_result(self, future: Future[Any], on_stall: Callable[[], None] | None = None) -> Any:
        futures = [future, self._closed]
        if on_stall and not wait(futures, STALL_SECONDS, FIRST_COMPLETED).done:
            on_stall()
        wait(futures, return_when=FIRST_COMPLETED)
        self._check_is_open()
        if error := future.exception():
            raise ConnectionError(f"a request to the worker failed: {error}") from error
        return future.result()

    def _check_is_open(self) -> None:
        if self._closed.done():
            raise ConnectionError("the connection to the worker is closed")


class FileServer:
    """Gives workers access to `files`. Close it before Ray shuts down."""

    def __init__(self, files: FileService) -> None:
        self._files, self._budget = files, ChunkBudget()
        self._connections: dict[str, _Connection] = {}
        self._threads: list[threading.Thread] = []

    def add_worker(self, worker_id: str, actor: Any, node: str) -> None:
        self._connections[worker_id] = connection = _Connection(actor, node, self._files, self._budget)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), connection.thread]

    def remove_worker(self, worker_id: str) -> None:
        """Abort the worker's transfers, without waiting for their threads."""
        if connection := self._connections.pop(worker_id, None):
            connection.close()

    def close(self) -> None:
        for worker_id in list(self._connections):
            self.remove_worker(worker_id)
        for thread in self._threads:
            thread.join()
