"""Studies on a real multi-node Ray cluster, with every node on this machine's loopback interface."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from benchmarks.cluster.autoscaler import STATE_SCRIPT
from benchmarks.cluster.fake_cluster import FakeCluster
from benchmarks.cluster.hosts import read_run_hosts, wait_until
from study.execution.local_ray import LOOPBACK_ENVIRONMENT
from study.storage.store import StoreReader
from tests.studies import (
    STEP_LOGGING_METHOD,
    STUDY_EXECUTABLE,
    read_step_log,
    run_command,
    run_without_ray,
    write_study,
)

pytestmark = pytest.mark.full

# Batch size 18 runs out of memory on a shared GPU, and batch size 9 always does. The cluster's GPUs are fake.
OUT_OF_MEMORY_METHOD = """
import os, time, torch
from trainables.methods.source_only import SourceOnly

class OutOfMemory(SourceOnly):
    def add_heads(self):
        super().add_heads()
        self.run_id = os.environ["LATEST_RUN"] = str(id(self))

    def loss(self, batch):
        is_shared, os.environ["LATEST_RUN"] = os.environ["LATEST_RUN"] != self.run_id, self.run_id
        if self.settings.batch_size == 9 or (self.settings.batch_size == 18 and is_shared):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        time.sleep(1)
        return super().loss(batch)
"""

# Each worker process logs its steps and saves a checkpoint after every step. The first two are killed mid-run.
CRASHING_METHOD = """
import os, signal, time
from pathlib import Path
from trainables.methods.dance import Dance
from trainables.training import runner

class Crashing(Dance):
    def after_step(self, batch):
        super().after_step(batch)
        if "CRASH_DIRECTORY" not in os.environ:
            return
        runner.PROGRESS_SECONDS = runner.CHECKPOINT_SECONDS = 0
        directory, step = Path(os.environ["CRASH_DIRECTORY"]), round(80 * batch.progress.item())
        index = int(os.environ.setdefault("PROCESS_INDEX", str(len(list(directory.glob("*.steps"))))))
        with (directory / f"{index}.steps").open("a") as step_log:
            print(self.problem.seed, step, file=step_log)
        time.sleep(0.02)
        if index < 2 and step == 30 * (index + 1):
            os.kill(os.getpid(), signal.SIGKILL)
"""

SLOW_ON_CPU_METHOD = """
import os, time
from trainables.methods.dance import Dance

class Slow(Dance):
    def after_step(self, batch):
        super().after_step(batch)
        time.sleep(0 if os.environ.get("CUDA_VISIBLE_DEVICES") else 2)
"""


@pytest.fixture(scope="module")
def cluster():
    with FakeCluster() as fake_cluster:
        yield fake_cluster


def run_on_cluster(cluster, study_path, *options, token=None, **environment):
    environment["RAY_AUTH_TOKEN"] = cluster.token if token is None else token
    return run_command("run", study_path, "--address", cluster.address, *options, cwd=study_path.parent, **environment)


def test_runs_are_distributed_over_gpus_and_retried_exclusively_when_out_of_memory(cluster, tmp_path):
    (tmp_path / "oom.py").write_text(OUT_OF_MEMORY_METHOD)
    path = write_study(tmp_path, method="oom.py:OutOfMemory", steps=4, seeds=4, grid={"batch_size": [36, 18, 9]})
    node, command_lines, status_output = cluster.add_node(2, 2), set(), ""
    options = ["--out", tmp_path / "out", "--address", cluster.address, "--runs-per-gpu", "2"]
    environment = os.environ | {"RAY_AUTH_TOKEN": cluster.token}
    with (tmp_path / "log").open("w") as log:
        driver = subprocess.Popen([STUDY_EXECUTABLE, "run", path, *options], env=environment, stdout=log, stderr=log)
    while driver.poll() is None:
        for process in (psutil.Process(driver.pid), *psutil.Process(cluster.process.pid).children(recursive=True)):
            with suppress(psutil.Error):
                command_lines.add(" ".join(process.cmdline()))
        if "steps a second" not in status_output and any(tmp_path.glob("out/store/runs/*/progress.json")):
            status_output = run_command("status", tmp_path / "out").stdout
        time.sleep(0.5)
    cluster.remove_node(node)

    driver_output, store = (tmp_path / "log").read_text(), StoreReader(tmp_path / "out")
    assert driver.returncode == 1, driver_output
    runs = pd.read_csv(tmp_path / "out" / "runs.csv")
    assert runs["status"].tolist() == ["complete"] * 8 + ["failed"] * 4
    locations = [store.get_run_directory(run_hash).read_result().location for run_hash in runs["run"][:4]]
    assert Counter(location.partition(", ")[2] for location in locations) == {"GPU 0": 2, "GPU 1": 2}
    assert "failed: torch.OutOfMemoryError: CUDA out of memory." in driver_output
    assert "\x1b" not in driver_output
    assert ", GPU " in status_output
    assert "of 4, " in status_output

    # The token appears in no file and in no command line.
    files = [path for root in (tmp_path, Path(cluster.directory)) for path in root.rglob("*") if path.is_file()]
    assert len(files) > 50
    assert not [path for path in files if cluster.token.encode() in path.read_bytes()]
    assert len(command_lines) > 5
    assert not [line for line in command_lines if cluster.token in line]


def test_node_with_memory_for_one_run_trains_runs_sequentially(cluster, tmp_path):
    (tmp_path / "step_logger.py").write_text(STEP_LOGGING_METHOD)
    nodes = [cluster.add_node(4, memory=10**9, STEP_LOG=str(tmp_path / f"{name}.steps")) for name in "ab"]
    # Ray lists a removed node for a few more seconds, but the study must not wait for its GPU.
    cluster.remove_node(cluster.add_node(1, 1))
    path = write_study(tmp_path, method="step_logger.py:StepLogger", seeds=4)
    result = run_on_cluster(cluster, path)
    for node in nodes:
        cluster.remove_node(node)
    assert "Training 2 at a time" in result.stdout, result.stderr
    seeds_by_node = [read_step_log(step_log)[0] for step_log in tmp_path.glob("*.steps")]
    assert len(seeds_by_node) == 2
    consecutive_step_counts = [len(list(steps)) for seeds in seeds_by_node for _, steps in groupby(seeds)]
    assert consecutive_step_counts == [4] * 4


def test_killed_worker_with_four_runs_loses_no_run_and_changes_no_output(cluster, tmp_path):
    (tmp_path / "crashing.py").write_text(CRASHING_METHOD)
    path = write_study(tmp_path, method="crashing.py:Crashing", steps=80, seeds=4)
    node = cluster.add_node(1, 1, CRASH_DIRECTORY=str(tmp_path))
    result = run_on_cluster(cluster, path, "--out", tmp_path / "out", "--runs-per-gpu", 4)
    cluster.remove_node(node)
    assert result.returncode == 0, result.stdout + result.stderr
    step_logs = [step_log.read_text().splitlines() for step_log in sorted(tmp_path.glob("*.steps"))]
    seed_orders = [[seed for seed, _ in groupby(line.split()[0] for line in lines)] for lines in step_logs]
    assert [len(set(seeds)) for seeds in seed_orders] == [4, 4, 4]
    assert [len(seeds) > 4 for seeds in seed_orders] == [True, True, False]  # not interleaved after the second crash
    assert not [line for line in step_logs[2] if line.endswith(" 0")]  # every run resumed from a checkpoint
    expected = run_without_ray(path, tmp_path / "expected")
    for spec in expected.trained_specs:
        outputs = [
            vars(StoreReader(directory).get_run_directory(spec.hash).read_outputs())
            for directory in (tmp_path / "out", expected.output_directory)
        ]
        np.testing.assert_equal(*outputs)


@pytest.mark.parametrize("token", ["", "0" * 64])
def test_client_with_missing_or_wrong_token_is_rejected(token, cluster, tmp_path):
    result = run_on_cluster(cluster, write_study(tmp_path), token=token)
    assert result.returncode == 2
    assert "with its token in RAY_AUTH_TOKEN" in result.stderr


def write_outdated_package(directory):
    """Return a PYTHONPATH with which timm appears to have version 0.1."""
    (dist_info_directory := directory / "old_packages" / "timm-0.1.dist-info").mkdir(parents=True)
    (dist_info_directory / "METADATA").write_text("Name: timm\nVersion: 0.1\n")
    return os.pathsep.join([str(dist_info_directory.parent), *filter(None, [os.environ.get("PYTHONPATH")])])


def test_node_with_different_package_version_is_reported_before_training(cluster, tmp_path):
    node = cluster.add_node(1, PYTHONPATH=write_outdated_package(tmp_path))
    result = run_on_cluster(cluster, write_study(tmp_path))
    cluster.remove_node(node)
    assert result.returncode == 2
    assert "the node 127.0.0.1" in result.stderr
    assert "has timm 0.1, but the driver has" in result.stderr
    assert not list(tmp_path.rglob("result.json"))


def start_study(cluster, tmp_path, *options, **content):
    """Start a study with the slow method on the cluster in RAY_ADDRESS. Its output goes to the file `log`."""
    (tmp_path / "slow.py").write_text(SLOW_ON_CPU_METHOD)
    path = write_study(tmp_path, method="slow.py:Slow", **content)
    environment = os.environ | {"RAY_AUTH_TOKEN": cluster.token, "RAY_ADDRESS": cluster.address}
    with (tmp_path / "log").open("w") as log:
        command = [STUDY_EXECUTABLE, "run", path, "--out", tmp_path / "out", "--no-report", *options]
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log)


def wait_for_output(tmp_path, text):
    wait_until(lambda: text in (tmp_path / "log").read_text(), 180, f"the study did not print {text!r}")


def test_study_continues_past_outdated_and_lost_nodes_and_moves_to_gpu(cluster, tmp_path):
    driver = start_study(cluster, tmp_path, steps=100, seeds=1)
    wait_for_output(tmp_path, "Waiting for a node to join the cluster.")
    first_node = cluster.add_node(1)
    wait_until(lambda: read_run_hosts(tmp_path / "out", "progress.json"), 180, "the late node got no run")
    outdated_node = cluster.add_node(2, PYTHONPATH=write_outdated_package(tmp_path))
    wait_for_output(tmp_path, "gets no more runs: it has timm 0.1")
    second_node = cluster.add_node(1)
    cluster.remove_node(first_node)
    wait_for_output(tmp_path, "has left the cluster")
    assert "gets no more runs" in run_command("status", tmp_path / "out").stdout
    gpu_node = cluster.add_node(0, 1)
    exit_status = driver.wait(600)
    for node in (outdated_node, second_node, gpu_node):
        cluster.remove_node(node)
    output = (tmp_path / "log").read_text()
    assert exit_status == 0, output
    assert f"Joined the Ray cluster at {cluster.address}" in output
    assert output.count("gets no more runs") == 1
    assert ", GPU 0" in read_run_hosts(tmp_path / "out", "result.json")[0]


def count_pending_workers(cluster):
    environment = os.environ | LOOPBACK_ENVIRONMENT | {"RAY_AUTH_TOKEN": cluster.token, "RAY_ADDRESS": cluster.address}
    return int(subprocess.check_output([sys.executable, "-c", STATE_SCRIPT], env=environment).split()[-1])


@pytest.mark.parametrize(("signal_number", "exit_status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_request_for_gpus_is_visible_and_ends_with_driver(signal_number, exit_status, cluster, tmp_path):
    driver = start_study(cluster, tmp_path, "--gpus=2", seeds=4)
    wait_for_output(tmp_path, "Waiting for 2 GPUs to join the cluster.")
    assert "Waiting for 2 GPUs" in run_command("status", tmp_path / "out").stdout
    assert count_pending_workers(cluster) == 2
    driver.send_signal(signal_number)
    assert driver.wait(20) == exit_status
    wait_until(lambda: count_pending_workers(cluster) == 0, 60, "the request outlived the driver")
    assert "Trial" not in (tmp_path / "log").read_text()


@pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root")
def test_random_faults_lose_and_repeat_no_run():
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.cluster.fault_injection", "--faults=3", "--study=grid"],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("with a checkpoint of step") == 3
