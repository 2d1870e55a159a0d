"""A Ray cluster of virtual hosts that share no directory, and a custom method that logs every step that they train."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.cluster.hosts import VirtualHosts, wait_until
from study.reporting.snapshot import StudySnapshot
from study.storage.store import StoreReader
from trainables.storage.cache import get_cache_directory
from trainables.storage.run_directory import RunDirectory

HEAD_HOST, HEAD_ADDRESS = 1, "10.77.0.1:6400"
STUDY_COMMAND = (sys.executable, "-P", "-m", "study")
TIMEOUT_SECONDS = 300
STEP_SECONDS = 0.3

# Its loss depends on a file beside it. On a node, it also logs each step and then sleeps, so that many hosts can train
# on few cores. PROBE_DIRECTORY is the only directory that the hosts share, and the product does not use it.
PROBED_METHOD = f"""
import os
import platform
import time
import uuid
from pathlib import Path

from trainables.methods.dance import Dance

PENALTY = float((Path(__file__).parent / "penalty.txt").read_text())


class Probed(Dance):
    attempt_id = None

    def loss(self, batch):
        return super().loss(batch) | {{"penalty": PENALTY * batch.logits["target"].square().mean()}}

    def after_step(self, batch):
        super().after_step(batch)
        if not (directory := os.environ.get("PROBE_DIRECTORY")):
            return
        if self.attempt_id is None:
            from trainables.training import runner

            runner.CHECKPOINT_SECONDS, self.attempt_id = 3, uuid.uuid4().hex
            print("attempt", self.attempt_id)
        step = round(float(batch.progress) * self.settings.steps)
        with open(os.path.join(directory, "steps.log"), "a") as log:
            log.write(f"{{self.attempt_id}} {{platform.node()[4:]}} {{os.getpid()}} {{step}} {{time.time()}}\\n")
        if os.path.exists(os.path.join(directory, "slow")):
            time.sleep({STEP_SECONDS})
"""


@dataclass
class Attempt:
    """The consecutive steps of one run that one worker has trained."""

    id: str
    host: int
    pid: int
    first_step: int
    start_time: float
    last_step: int
    last_time: float


class IsolatedCluster:
    """Host 1 runs the head and the driver. The others have one CPU each, and do not see `project_directory`."""

    def __init__(self, hosts: VirtualHosts, directory: Path, worker_hosts: range) -> None:
        self.hosts, self.worker_hosts = hosts, worker_hosts
        self.project_directory, self.log_directory = directory / "project", directory / "logs"
        self._probe_directory = directory / "probe"
        for path in (self.project_directory, self.log_directory, self._probe_directory):
            path.mkdir()
        (self._probe_directory / "steps.log").touch()
        (self.project_directory / "probed.py").write_text(PROBED_METHOD)
        (self.project_directory / "penalty.txt").write_text("0.01")
        self._starting_nodes: dict[int, tuple[subprocess.Popen[str], int]] = {}  # with the offset of each one's log
        hosts.isolate_host(HEAD_HOST)
        for host in worker_hosts:
            hosts.isolate_host(host, [self.project_directory, get_cache_directory()], disk_bytes=200 * 2**20)

    def start_node(self, host: int) -> None:
        """Start `study node`, without waiting for it to join."""
        options = ["--head", "--cpus=0"] if host == HEAD_HOST else ["--cpus=1"]
        # At Ray's default niceness of 15, a worker takes minutes to start on a busy machine.
        environment = os.environ | {"PROBE_DIRECTORY": str(self._probe_directory), "RAY_worker_niceness": "0"}
        command = (*STUDY_COMMAND, "node", HEAD_ADDRESS, "--gpus=0", *options)
        with (self.log_directory / f"host{host}.log").open("a") as log:
            log_offset = log.tell()
            process = self.hosts.start_process(host, command, stdout=log, stderr=log, env=environment, cwd="/")
        self._starting_nodes[host] = process, log_offset

    def poll_nodes(self) -> bool:
        """Return whether every node has joined. Retry a failed start: Ray allows 30 s, even on a busy machine."""
        for host, (process, log_offset) in list(self._starting_nodes.items()):
            if b" is running, with " in (self.log_directory / f"host{host}.log").read_bytes()[log_offset:]:
                del self._starting_nodes[host]
            elif process.poll() is not None:
                print(f"host{host} failed to start, so it is started again.", flush=True)
                self.hosts.kill_processes(host)
                self.start_node(host)
        return not self._starting_nodes

    def join_nodes(self, *hosts: int) -> None:
        """Start the nodes one at a time, and wait until each has joined."""
        for host in hosts:
            self.start_node(host)
            wait_until(self.poll_nodes, TIMEOUT_SECONDS, f"host{host} did not join")

    def start_driver(self, *arguments: str) -> "subprocess.Popen[str]":
        """Start `study run` with `arguments` in the project directory."""
        with (self.log_directory / "driver.log").open("a") as log:
            command = (*STUDY_COMMAND, "run", "--no-report", *arguments)
            process: subprocess.Popen[str] = self.hosts.start_process(
                HEAD_HOST, command, stdout=log, stderr=log, cwd=self.project_directory
            )
        return process

    def read_driver_log(self) -> str:
        return (self.log_directory / "driver.log").read_text()

    def set_slow_steps(self, *, is_enabled: bool) -> None:
        path = self._probe_directory / "slow"
        path.touch() if is_enabled else path.unlink(missing_ok=True)

    def read_attempts(self) -> dict[str, Attempt]:
        """Return every attempt so far by ID, in the order in which they started."""
        attempts: dict[str, Attempt] = {}
        for line in (self._probe_directory / "steps.log").read_text().split("\n")[:-1]:
            attempt_id, host, pid, step_text, time_text = line.split()
            step, step_time = int(step_text), float(time_text)
            if attempt_id not in attempts:
                attempts[attempt_id] = Attempt(attempt_id, int(host), int(pid), step, step_time, step, step_time)
            attempts[attempt_id].last_step, attempts[attempt_id].last_time = step, step_time
        return attempts


@contextmanager
def create_isolated_cluster(worker_host_count: int) -> Iterator[IsolatedCluster]:
    """Yield a cluster with no node started. After a failure, its logs and studies are not deleted."""
    # Runs are bitwise reproducible only on a CPU.
    os.environ |= {"RAY_AUTH_TOKEN": secrets.token_hex(32), "CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}
    directory, start_time = Path(tempfile.mkdtemp(prefix="uda-cluster-")), time.monotonic()
    try:
        with VirtualHosts(worker_host_count + 1, directory) as hosts:
            yield IsolatedCluster(hosts, directory, range(HEAD_HOST + 1, HEAD_HOST + 1 + worker_host_count))
    except BaseException:
        print(f"The check failed. Its logs and studies are in {directory}.", file=sys.stderr)
        raise
    shutil.rmtree(directory)
    print(f"Passed in {time.monotonic() - start_time:.0f} s.")


def read_runs(study_directory: Path) -> pd.DataFrame:
    """Return the content that `runs.csv` would have."""
    return StudySnapshot(StoreReader(study_directory)).results.runs


def assert_same_outputs(actual: RunDirectory, expected: RunDirectory) -> None:
    np.testing.assert_equal(vars(actual.read_outputs()), vars(expected.read_outputs()), err_msg=str(actual.path))
