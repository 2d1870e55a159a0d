"""`FileServer` with real `FileProxy` objects, over a fake actor that delays and reorders requests."""

import random
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from study.execution import chunk_budget, file_server
from study.execution.file_server import FileServer
from trainables.errors import InputError
from trainables.storage import file_proxy
from trainables.storage.file_proxy import FileProxy
from trainables.storage.file_service import FileKey

CHUNK_BYTES = 16
KEY = FileKey("job", "checkpoint")


class MemoryFiles:
    def __init__(self):
        self.contents, self.errors = {}, {}

    def read_chunks(self, key):
        yield self.contents[key]
        if key in self.errors:
            raise self.errors[key]

    def write_chunks(self, key, chunks):
        if key in self.errors:
            raise self.errors[key]
        self.contents[key] = b"".join(chunks)


class FakeActor:
    """Runs each request in its own thread. While `is_reachable` is clear, requests for chunks are not delivered."""

    def __init__(self, chunk_requests):
        self.proxy, self.is_reachable, self._chunk_requests = FileProxy(), threading.Event(), chunk_requests
        self.is_reachable.set()
        self.call_file_proxy = SimpleNamespace(remote=self._send_request)

    def _send_request(self, method_name, *arguments):
        future = Future()
        if is_chunk := method_name.endswith("_chunk"):
            self._chunk_requests.append((future, sum(not other.done() for other, _ in self._chunk_requests[-200:])))

        def execute_request():
            if is_chunk:
                self.is_reachable.wait()
                time.sleep(random.Random(str(arguments)).random() / 500)
            try:
                future.set_result(getattr(self.proxy, method_name)(*arguments))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=execute_request, daemon=True).start()
        return SimpleNamespace(future=lambda: future)


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(file_proxy, "CHUNK_BYTES", CHUNK_BYTES)
    monkeypatch.setattr(file_proxy, "MAX_INLINE_BYTES", CHUNK_BYTES // 2)
    monkeypatch.setattr(file_server, "STALL_SECONDS", 30)
    files, actors, chunk_requests = MemoryFiles(), [], []

    def add_worker(node="a"):
        actors.append(actor := FakeActor(chunk_requests))
        server.add_worker(str(len(actors)), actor, node)
        return actor

    with closing(FileServer(files)) as server:
        yield SimpleNamespace(files=files, server=server, add_worker=add_worker, chunk_requests=chunk_requests)
    for actor in actors:
        actor.proxy.close()
        actor.is_reachable.set()


def test_concurrent_transfers_preserve_content_within_chunk_limit(cluster):
    proxies = [cluster.add_worker(node=str(index % 4)).proxy for index in range(8)]

    def write_and_read(seed):
        generator, key, proxy = np.random.default_rng(seed), FileKey(str(seed), "file"), proxies[seed % 8]
        arrays = [generator.random(size) for size in generator.integers(0, 9, generator.integers(0, 8))]
        proxy.write_chunks(key, map(memoryview, arrays))
        chunks = list(proxy.read_chunks(key))
        assert cluster.files.contents[key] == b"".join(chunks) == b"".join(array.tobytes() for array in arrays)
        assert all(len(chunk) <= CHUNK_BYTES for chunk in chunks)

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(write_and_read, range(64)))
    assert file_server.WINDOW_CHUNKS < max(count + 1 for _, count in cluster.chunk_requests) <= chunk_budget.MAX_CHUNKS


def test_driver_errors_keep_their_type_and_message(cluster):
    proxy = cluster.add_worker().proxy
    cluster.files.contents[KEY], cluster.files.errors[KEY] = bytes(100), InputError("the file has changed")
    with pytest.raises(InputError, match="the file has changed"):
        list(proxy.read_chunks(KEY))
    with pytest.raises(InputError, match="the file has changed"):
        proxy.write_chunks(KEY, [bytes(100)])


def test_abandoned_calls_store_nothing_and_release_their_permits(cluster):
    def generate_chunks():
        yield bytes(100)
        raise ValueError("cannot serialize")

    proxy = cluster.add_worker().proxy
    cluster.files.contents[KEY] = content = bytes(range(200))
    for _ in range(chunk_budget.MAX_CHUNKS):
        with pytest.raises(ValueError, match="cannot serialize"):
            proxy.write_chunks(KEY, generate_chunks())
        with closing(proxy.read_chunks(KEY)) as chunks:
            assert next(chunks) == content[:CHUNK_BYTES]
    assert b"".join(proxy.read_chunks(KEY)) == content


def test_unreachable_nodes_do_not_block_other_nodes(cluster, monkeypatch):
    monkeypatch.setattr(file_server, "STALL_SECONDS", 0.1)
    with ThreadPoolExecutor(24) as pool:
        actors = [cluster.add_worker(node=str(index % 3)) for index in range(24)]
        for actor in actors:
            actor.is_reachable.clear()
        futures = [pool.submit(actor.proxy.write_chunks, KEY, [bytes(100)]) for actor in actors]
        while len(cluster.chunk_requests) < chunk_budget.MAX_CHUNKS:
            time.sleep(0.01)
        cluster.add_worker(node="reachable").proxy.write_chunks(KEY, [b"a large file"])
        assert not any(future.done() for future in futures)
        for index, actor in enumerate(actors):
            cluster.server.remove_worker(str(index + 1))
            actor.proxy.close()
        assert all(isinstance(future.exception(), ConnectionError) for future in futures)
    assert cluster.files.contents == {KEY: b"a large file"}


def test_call_fails_when_driver_stops_polling(monkeypatch):
    monkeypatch.setattr(file_proxy, "DRIVER_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(ConnectionError, match=r"has not polled this worker for 0\.05 s"):
        FileProxy().write_chunks(KEY, [b"content"])
