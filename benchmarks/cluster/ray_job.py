"""Runs the `ray job` commands of docs/kubernetes.md on a head and a worker node that share no files.

It needs root and `ray[default]`. The hosts have no external route, because `ray start` contacts outside addresses.
"""

import os
import re
import secrets
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from benchmarks.cluster.hosts import (
    DISK_MOUNT_POINT,
    SLOW_METHOD,
    SLOW_STUDY_YAML,
    VirtualHosts,
    read_run_hosts,
    wait_until,
)
from study.storage.store import StoreReader

PAGE_PATH = Path(__file__).parents[2] / "docs" / "kubernetes.md"
HEAD_HOST, WORKER_HOST, CLIENT_HOST = 1, 2, 3
HEAD_IP_ADDRESS = "10.77.0.1"
# It logs each step on the worker node's disk, which shows where a resumed run starts.
LOGGING_METHOD = f"""{SLOW_METHOD}
class Logged(Slow):
    def after_step(self, batch):
        super().after_step(batch)
        with open("{DISK_MOUNT_POINT}/steps.log", "a") as log:
            print(self.problem.seed, file=log)
"""
STEP_COUNT = 200


def set_cluster_environment() -> None:
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_USAGE_STATS_ENABLED": "0"}
    os.environ |= {"PYTHONUNBUFFERED": "1", "RAY_raylet_start_wait_time_s": "120"}
    for name in (
        "RAY_ADDRESS",
        "CUDA_VISIBLE_DEVICES",
        *(name for name in os.environ if name.lower().endswith("_proxy")),
    ):
        os.environ.pop(name, None)


def start_ray_node(hosts: VirtualHosts, host: int, options: Sequence[str]) -> None:
    """Run `ray start` on an isolated host. The file in its home directory prevents requests for cloud metadata."""
    disk_directory = hosts.get_disk_directory(host)
    (disk_directory / "ray_bootstrap_config.yaml").write_text("{}")
    command = ["ray", "start", "--block", "--disable-usage-stats", f"--object-store-memory={100 * 2**20}", *options]
    with (log_path := disk_directory / "ray.log").open("w") as log:
        process = hosts.start_process(host, command, stdout=log, stderr=log)
    wait_until(lambda: "runtime started" in log_path.read_text() or process.poll(), 300, f"host{host} did not start")
    assert process.poll() is None, log_path.read_text()


def main() -> None:
    set_cluster_environment()
    page = PAGE_PATH.read_text().replace("/volume/", f"{DISK_MOUNT_POINT}/")
    submit, inspect, stop, resubmit = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    with tempfile.TemporaryDirectory() as directory_name, VirtualHosts(3, Path(directory_name)) as hosts:
        for host in (HEAD_HOST, WORKER_HOST, CLIENT_HOST):
            hosts.isolate_host(host)
        (project_directory := hosts.get_disk_directory(CLIENT_HOST) / "project").mkdir()
        (project_directory / "slow.py").write_text(LOGGING_METHOD)
        study_yaml = f"{SLOW_STUDY_YAML.replace(':Slow', ':Logged')}steps: {STEP_COUNT}\n"
        (project_directory / "mine.yaml").write_text(f"{study_yaml}seeds: 1")
        output_directory = hosts.get_disk_directory(HEAD_HOST) / "results" / "mine"
        step_log = hosts.get_disk_directory(WORKER_HOST) / "steps.log"

        def run_on_client(script: str, expected_status: int = 0) -> str:
            prefix = f"export RAY_API_SERVER_ADDRESS=http://{HEAD_IP_ADDRESS}:8265; cd {DISK_MOUNT_POINT}/project\n"
            process = hosts.start_process(
                CLIENT_HOST, ["sh", "-ec", prefix + script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
            output = str(process.communicate(timeout=900)[0])
            print(f"$ {script.strip()}\n{output}", flush=True)
            assert process.returncode == expected_status
            return output

        head_options = ["--head", "--num-cpus=0", "--num-gpus=0", f"--node-ip-address={HEAD_IP_ADDRESS}"]
        start_ray_node(hosts, HEAD_HOST, [*head_options, f"--dashboard-host={HEAD_IP_ADDRESS}"])
        start_ray_node(hosts, WORKER_HOST, [f"--address={HEAD_IP_ADDRESS}:6379", "--num-cpus=1", "--num-gpus=0"])
        assert "pass --out with" in run_on_client("ray job submit --working-dir . -- study run mine.yaml", 1)

        run_on_client(submit)
        wait_until(step_log.exists, 600, "no run started")
        stop_output = run_on_client(stop)
        stopped_step_count = len(step_log.read_text().split())
        assert "was stopped" in stop_output
        assert 0 < stopped_step_count < STEP_COUNT
        assert list(output_directory.glob("store/runs/*/checkpoint*"))
        assert not StoreReader(output_directory).is_running()
        output = run_on_client(inspect)
        assert f"Joined the Ray cluster at {HEAD_IP_ADDRESS}:6379" in output
        assert "mine: not running, 0 of 1 runs done" in output

        (project_directory / "mine.yaml").write_text(f"{study_yaml}seeds: 2")
        run_on_client(resubmit)
        assert pd.read_csv(output_directory / "runs.csv")["status"].tolist() == ["complete"] * 2
        assert read_run_hosts(output_directory, "result.json") == [f"host{WORKER_HOST}"] * 2
        assert step_log.read_text().split().count("0") == STEP_COUNT, "the stopped run repeated steps"
        print(f"The job was stopped at step {stopped_step_count}, and its resubmission repeated no step.")


if __name__ == "__main__":
    main()
