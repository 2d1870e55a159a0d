"""Speed and memory of sending a 2 GB artifact to another host, beside a socket copy. It needs root.

The artifact takes the path of a study's images: from the driver's registry, through Ray, to the cache of a worker's
node, with its checksum verified. The socket copy uses `sendfile` and has no checksum. Both end with a synced file.
The transfer must reach half of the socket copy's speed, with less than 500 MB of extra memory on each host.
"""

import argparse
import asyncio
import os
import re
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cluster.hosts import DISK_MOUNT_POINT, VirtualHosts, wait_until
from benchmarks.cluster.isolated_cluster import HEAD_ADDRESS
from study.execution.file_server import FileServer
from study.execution.local_ray import join_ray_cluster
from trainables.preparation.artifacts.artifact import Artifact
from trainables.preparation.artifacts.fetcher import ArtifactFetcher
from trainables.preparation.artifacts.registry import ArtifactRegistry
from trainables.storage.job_service.service import JobFileService

SOCKET_ADDRESS = ("10.77.0.1", 7000)
FILE_PATH = Path(DISK_MOUNT_POINT, "images")  # on each host's private disk
FILE_BYTES, BLOCK_BYTES = 2 * 10**9, 10**6
MIN_SPEED_RATIO, MAX_EXTRA_BYTES = 0.5, 500 * 10**6
SAMPLE_SECONDS = 0.1


def build_fetching_trainable() -> type:
    """Return a trainable that fetches instead of training. This imports Ray, so call it after joining the cluster."""
    from trainables.tune import RunTrainable

    class FetchingTrainable(RunTrainable):
        """Has the file proxy of a `RunTrainable`, and no `Worker`."""

        def submit_job(self, request: Any) -> None:
            self._min_report_seconds = 0.0

        def _run_worker(self, config: Any) -> None:
            pass

        async def time_fetch(self, artifact: Artifact) -> float:
            start_time = time.perf_counter()
            path = await asyncio.to_thread(ArtifactFetcher(self._files).fetch_file, artifact, "the file")
            seconds = time.perf_counter() - start_time
            path.unlink()
            return seconds

    return FetchingTrainable


def run_driver() -> None:
    """Print one line when the worker has started. Then, for each line of stdin, print the seconds of one transfer."""
    registry = ArtifactRegistry()
    artifact = registry.add_method_file(FILE_PATH, None)
    with join_ray_cluster(HEAD_ADDRESS), closing(FileServer(JobFileService(registry.read_chunks))) as server:
        import ray

        actor: Any = ray.remote(num_cpus=1)(build_fetching_trainable()).remote({"job": None, "worker": None})
        server.add_worker("worker", actor, ray.get(actor.train.remote())["report"].node)
        print("started", flush=True)
        for _ in sys.stdin:
            print(ray.get(actor.time_fetch.remote(artifact)), flush=True)


def run_socket_sender() -> None:
    with socket.create_server(SOCKET_ADDRESS) as server:
        print("started", flush=True)
        while True:
            with server.accept()[0] as connection, FILE_PATH.open("rb") as file:
                connection.sendfile(file)


def run_socket_receiver() -> None:
    """For each line of stdin, print the seconds of one copy."""
    buffer = memoryview(bytearray(2**20))
    print("started", flush=True)
    for _ in sys.stdin:
        start_time = time.perf_counter()
        with socket.create_connection(SOCKET_ADDRESS) as connection, FILE_PATH.open("wb") as file:
            while byte_count := connection.recv_into(buffer, 0, socket.MSG_WAITALL):
                file.write(buffer[:byte_count])
            file.flush()
            os.fsync(file.fileno())
        seconds = time.perf_counter() - start_time
        assert FILE_PATH.stat().st_size == FILE_BYTES
        FILE_PATH.unlink()
        print(seconds, flush=True)


ROLES: dict[str, Callable[[], None]] = {
    "driver": run_driver,
    "sender": run_socket_sender,
    "receiver": run_socket_receiver,
}


def start_role(hosts: VirtualHosts, host: int, role: str) -> Any:
    command = (sys.executable, "-m", __spec__.name, f"--role={role}")
    process = hosts.start_process(host, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == "started\n"
    return process


def start_node(hosts: VirtualHosts, host: int, *options: str) -> None:
    log_path = hosts.get_disk_directory(host) / "node.log"
    with log_path.open("w") as log:
        command = (sys.executable, "-m", "study", "node", HEAD_ADDRESS, "--gpus=0", *options)
        hosts.start_process(host, command, stdout=log, stderr=log)
    wait_until(lambda: " is running, with " in log_path.read_text(), 180, f"host{host} did not start")


def time_copy(process: Any) -> float:
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def measure_memory(process_ids: Sequence[int]) -> int:
    """Return the resident bytes without the page cache. The object store counts once for each process that maps it."""
    kibibytes = 0
    for process_id in process_ids:
        with suppress(OSError):
            status = Path(f"/proc/{process_id}/status").read_text()
            kibibytes += sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))
    return 1024 * kibibytes


def write_random_file(path: Path) -> None:
    generator = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(FILE_BYTES // BLOCK_BYTES):
            file.write(generator.bytes(BLOCK_BYTES))
        os.fsync(file.fileno())


def compare_transfers(hosts: VirtualHosts, repeat_count: int) -> bool:
    """Print the measurements, and return whether they meet the thresholds."""
    write_random_file(hosts.get_disk_directory(1) / FILE_PATH.name)
    start_node(hosts, 1, "--head", "--cpus=0")
    start_node(hosts, 2, "--cpus=1")
    start_role(hosts, 1, "sender")
    receiver, driver = start_role(hosts, 2, "receiver"), start_role(hosts, 1, "driver")
    process_ids = [hosts.list_process_ids(host) for host in (1, 2)]
    memory_samples, socket_seconds, ray_seconds = [list(map(measure_memory, process_ids))], [], []
    with ThreadPoolExecutor(1) as thread_pool:
        for _ in range(repeat_count):
            socket_seconds.append(time_copy(receiver))
            future = thread_pool.submit(time_copy, driver)
            while wait([future], SAMPLE_SECONDS).not_done:
                memory_samples.append(list(map(measure_memory, process_ids)))
            ray_seconds.append(future.result())
            print(f"socket copy {socket_seconds[-1]:.2f} s, artifact {ray_seconds[-1]:.2f} s", flush=True)
    socket_speed, ray_speed = (FILE_BYTES / statistics.median(seconds) for seconds in (socket_seconds, ray_seconds))
    extra_bytes = np.max(memory_samples, axis=0) - memory_samples[0]
    print(
        f"Median speed: {ray_speed / 1e6:.0f} MB/s, which is {ray_speed / socket_speed:.0%} of the socket copy's "
        f"{socket_speed / 1e6:.0f} MB/s.\nPeak extra memory of all processes: {extra_bytes[0] / 1e6:.0f} MB on the "
        f"driver's host, and {extra_bytes[1] / 1e6:.0f} MB on the worker's."
    )
    return bool(ray_speed >= MIN_SPEED_RATIO * socket_speed and extra_bytes.max() < MAX_EXTRA_BYTES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--role", choices=ROLES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        ROLES[options.role]()
        return
    os.environ |= {"RAY_AUTH_TOKEN": secrets.token_hex(32), "CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryDirectory() as directory, VirtualHosts(2, Path(directory)) as hosts:
        hosts.isolate_host(1)
        hosts.isolate_host(2)
        has_passed = compare_transfers(hosts, options.repeats)
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
