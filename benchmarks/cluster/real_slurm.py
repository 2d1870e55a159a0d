"""Runs the scripts of `study slurm` on a real two-host SLURM cluster. It needs root, and Debian's slurm-wlm and munge.

The second host sees neither the studies nor the cache. The exit status is 1 if a scenario fails.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import psutil

import study
from benchmarks.cluster.hosts import SLOW_METHOD, SLOW_STUDY_YAML, VirtualHosts, read_run_hosts, wait_until
from study.execution.node_server import PORTS_PER_NODE
from trainables.storage.cache import get_cache_directory

MAX_CANCEL_SECONDS = 20
JOB_TIMEOUT_SECONDS = 900
ENDLESS_STEP_COUNT = 100_000
# With proctrack/linuxproc, scancel signals every descendant of a step.
SLURM_CONF_TEMPLATE = """ClusterName=uda
SlurmctldHost=host1
SlurmUser=root
AuthInfo=socket={directory}/munge,cred_expire=10
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=256
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
MailProg=/bin/true
NodeName=host[1-2] CPUs=2 RealMemory=16000 Gres=gpu:a100:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
GRES_CONF = "Name=gpu Type=a100 File=/dev/zero\nName=gpu Type=a100 File=/dev/full\n"  # placeholders for GPUs


class SlurmCluster:
    """Starts SLURM on `hosts`, and submits studies to it. Each job is named after its output directory."""

    def __init__(self, hosts: VirtualHosts, directory: Path) -> None:
        self.hosts, self.studies_directory = hosts, directory / "studies"
        self.studies_directory.mkdir()
        (self.studies_directory / "slow.py").write_text(SLOW_METHOD)
        (self.studies_directory / "slow.yaml").write_text(SLOW_STUDY_YAML)
        hosts.isolate_host(2, [self.studies_directory, get_cache_directory()])
        self._start_daemons(directory)
        self._daemon_ids = self._list_process_ids()

    def write_script(self, name: str, overrides: dict[str, int], *sbatch: str, **options: Any) -> Path:
        script = study.slurm(
            self.studies_directory / "slow.yaml",
            out=self.studies_directory / name,
            overrides=overrides,
            sbatch=["--output", str(self._get_log_path(name)), "--chdir=/", *sbatch],
            **options,
        )
        (script_path := self.studies_directory / f"{name}.sh").write_text(script)
        return script_path

    def submit_script(self, script_path: Path, *sbatch: str) -> str:
        """Return the job's ID."""
        output = self.hosts.run_command(1, "sbatch", "--parsable", *sbatch, script_path).strip()
        assert output.isdecimal(), output
        return output

    def submit_study(self, name: str, overrides: dict[str, int], *sbatch: str, **options: Any) -> str:
        return self.submit_script(self.write_script(name, overrides, *sbatch, **{"gpus": 0, "cpus": 1} | options))

    def wait_for_training(self, name: str, run_count: int) -> None:
        def is_training() -> bool:
            assert self._has_jobs(), self._get_log_path(name).read_text()
            return sum(step > 0 for step in self.read_steps(name)) >= run_count

        wait_until(is_training, JOB_TIMEOUT_SECONDS, f"the job {name} did not train {run_count} runs at once")

    def wait_for_end(self, name: str) -> str:
        """Wait until the queue is empty and the job has no process left, and return the job's log."""
        wait_until(lambda: not self._has_jobs(), JOB_TIMEOUT_SECONDS, f"the job {name} did not end")
        print(log := self._get_log_path(name).read_text(), flush=True)
        wait_until(lambda: self._list_process_ids() <= self._daemon_ids, 5, f"the job {name} left a process")
        return log

    def read_steps(self, name: str) -> list[int]:
        """Return the step of each run that has reported progress."""
        contents = [path.read_text() for path in (self.studies_directory / name).glob("store/runs/*/progress.json")]
        return [json.loads(content)["step"] for content in contents if content]

    def count_checkpoints(self, name: str) -> int:
        return len(list((self.studies_directory / name).glob("store/runs/*/checkpoint*")))

    def read_statuses(self, name: str) -> list[str]:
        return list(pd.read_csv(self.studies_directory / name / "runs.csv")["status"])

    def _start_daemons(self, directory: Path) -> None:
        (directory / "slurm.conf").write_text(SLURM_CONF_TEMPLATE.format(directory=directory))
        (directory / "gres.conf").write_text(GRES_CONF)
        (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (key_path := directory / "key").write_bytes(os.urandom(128))
        key_path.chmod(0o600)
        os.environ["SLURM_CONF"] = str(directory / "slurm.conf")
        munge_command = ["munged", "-F", "--force", f"--socket={directory}/munge", f"--key-file={key_path}"]
        munge_command += [f"--pid-file={directory}/munge.pid", f"--seed-file={directory}/munge.seed"]
        with (log_path := directory / "daemons.log").open("w") as log:
            self.hosts.start_process(1, munge_command, stderr=log)
            wait_until((directory / "munge").exists, 20, "munged did not start")
            for host, daemon in ((1, "slurmctld"), (1, "slurmd"), (2, "slurmd")):
                self.hosts.start_process(host, [daemon, "-D"], stdout=log, stderr=log)
        try:
            wait_until(lambda: "2 idle" in self.hosts.run_command(1, "sinfo", "-h", "-o", "%D %t"), 90, "no idle nodes")
        except TimeoutError:
            print(log_path.read_text())
            raise

    def _has_jobs(self) -> bool:
        return bool(self.hosts.run_command(1, "squeue", "-h"))

    def _list_process_ids(self) -> set[int]:
        return {pid for host in (1, 2) for pid in self.hosts.list_process_ids(host)}

    def _get_log_path(self, name: str) -> Path:
        return self.studies_directory / f"{name} log.txt"  # the space tests the quoting


def cancel_job(cluster: SlurmCluster, name: str, job_id: str, run_count: int) -> None:
    """Cancel a job before its first periodic checkpoint, and check that each of its runs saves one in time."""
    assert cluster.count_checkpoints(name) == 0
    start_time = time.monotonic()
    cluster.hosts.run_command(1, "scancel", job_id)
    log = cluster.wait_for_end(name)
    elapsed_seconds, checkpoint_count = time.monotonic() - start_time, cluster.count_checkpoints(name)
    print(f"The job ended {elapsed_seconds:.1f} s after scancel, with {checkpoint_count} checkpoints.")
    assert checkpoint_count == run_count
    assert "Interrupted" in log
    assert "Traceback" not in log
    assert elapsed_seconds < MAX_CANCEL_SECONDS


def check_cancel(cluster: SlurmCluster) -> None:
    job_id = cluster.submit_study("cancel", {"steps": ENDLESS_STEP_COUNT, "seeds": 2})
    cluster.wait_for_training("cancel", 1)
    cancel_job(cluster, "cancel", job_id, 1)


def check_cancel_nodes(cluster: SlurmCluster) -> None:
    """Also check that each node listens only on its own range of ports."""
    job_id = cluster.submit_study(
        "cancel_nodes", {"steps": ENDLESS_STEP_COUNT, "seeds": 2}, nodes=2, node_cache="/media/c"
    )
    cluster.wait_for_training("cancel_nodes", 2)
    sockets = "".join(cluster.hosts.run_command(host, "ss", "-Hltnp") for host in (1, 2))
    cancel_job(cluster, "cancel_nodes", job_id, 2)
    ray_lines = [line for line in sockets.splitlines() if not re.search(r'"(slurm|srun)', line)]
    ports = sorted(int(line.split()[3].rpartition(":")[2]) for line in ray_lines)
    print(f"Ray listened on the ports {ports}.")
    assert ports[-1] - ports[0] < PORTS_PER_NODE, sockets
    assert any(path.is_file() for path in (cluster.hosts.get_disk_directory(2) / "c").rglob("*"))


def check_evict(cluster: SlurmCluster) -> None:
    """Send SIGTERM to the second host's `study node` only. Its run must resume on the first host."""
    cluster.submit_study("evict", {"steps": 400, "seeds": 2}, nodes=2, node_cache="/media/c")
    cluster.wait_for_training("evict", 2)
    [node_process] = [
        process
        for process in map(psutil.Process, cluster.hosts.list_process_ids(2))
        if process.cmdline()[3:5] == ["study", "node"]
    ]
    start_time = time.monotonic()
    node_process.terminate()
    node_process.wait(MAX_CANCEL_SECONDS)
    print(f"The node stopped {time.monotonic() - start_time:.1f} s after SIGTERM.")
    assert cluster.count_checkpoints("evict") >= 1
    cluster.wait_for_end("evict")
    assert cluster.read_statuses("evict") == ["complete"] * 2
    assert read_run_hosts(cluster.studies_directory / "evict", "result.json") == ["host1"] * 2


def check_requeue(cluster: SlurmCluster) -> None:
    """Requeue a job twice: as preemption does, and with the signal that precedes the time limit."""
    job_id = cluster.submit_study("requeue", {"steps": 400, "seeds": 1})
    cluster.wait_for_training("requeue", 1)
    cluster.hosts.run_command(1, "scontrol", "requeue", job_id)
    wait_until(lambda: "PD" in cluster.hosts.run_command(1, "squeue", "-h", "-o", "%t"), 60, "no requeue")
    assert cluster.count_checkpoints("requeue") == 1
    steps = cluster.read_steps("requeue")
    wait_until(lambda: cluster.read_steps("requeue") > steps, JOB_TIMEOUT_SECONDS, "the run did not resume")
    cluster.hosts.run_command(1, "scancel", "--batch", "--signal=USR1", job_id)
    assert cluster.wait_for_end("requeue").count("Interrupted") == 2
    assert cluster.read_statuses("requeue") == ["complete"]


def check_time_limit(cluster: SlurmCluster) -> None:
    """The run exceeds the time limit, so it completes only by resuming from a checkpoint."""
    cluster.submit_study("time_limit", {"steps": 1200, "seeds": 1}, time="3")
    assert "Interrupted" in cluster.wait_for_end("time_limit")
    assert cluster.read_statuses("time_limit") == ["complete"]


def check_memory(cluster: SlurmCluster) -> None:
    """Two cores get memory for one run, and then for none."""
    script_path = cluster.write_script("memory", {"steps": 40, "seeds": 2}, "--mem-per-cpu=1G", gpus=0, cpus=2)
    cluster.submit_script(script_path)
    cluster.wait_for_training("memory", 1)
    assert len(cluster.read_steps("memory")) == 1
    assert "Training 1 at a time, on the CPU, because a run may need" in cluster.wait_for_end("memory")
    assert cluster.read_statuses("memory") == ["complete"] * 2
    cluster.submit_script(cluster.write_script("no_memory", {"steps": 1}, gpus=0, cpus=2, mem="default"))
    assert "raise the limit of the job or container" in cluster.wait_for_end("no_memory")


def check_array(cluster: SlurmCluster) -> None:
    cluster.submit_study("array", {"steps": 5, "seeds": 3}, "--exclude=host2", array=2)
    cluster.wait_for_end("array")
    assert "Nothing to train" in subprocess.check_output(
        ["bash", cluster.studies_directory / "array.sh", "merge"], text=True
    )
    assert cluster.read_statuses("array") == ["complete"] * 3


def check_gres(cluster: SlurmCluster) -> None:
    """Submit held jobs, and compare the requests that SLURM records with the expected ones."""
    requests: list[tuple[list[str], dict[str, Any], list[str]]] = [
        ([], {}, ["gpu:1", "NumNodes=1"]),
        ([], {"gpus": 2, "gpu_type": "a100", "mem": "9G"}, ["gpu:a100:2", "MinMemoryNode=9G"]),
        (["--gpus-per-node=a100:2", "-N2"], {}, ["gpu:a100:2", "NumNodes=2"]),
        (["-G", "2", "--nodes=2", "--mem-per-gpu=5G"], {}, ["gpu:1", "NumNodes=2", "gpu:5120"]),
    ]
    for sbatch, options, expected_fields in requests:
        job_id = cluster.submit_script(cluster.write_script("gres", {}, *sbatch, cpus=2, **options), "--hold")
        description = cluster.hosts.run_command(1, "scontrol", "show", "job", job_id)
        cluster.hosts.run_command(1, "scancel", job_id)
        assert all(field in description for field in expected_fields), description


SCENARIOS: dict[str, Callable[[SlurmCluster], None]] = {
    "gres": check_gres,
    "cancel": check_cancel,
    "cancel_nodes": check_cancel_nodes,
    "evict": check_evict,
    "memory": check_memory,
    "requeue": check_requeue,
    "array": check_array,
    "time_limit": check_time_limit,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    scenario_names = parser.parse_args().scenarios
    with tempfile.TemporaryDirectory() as directory_name, VirtualHosts(2, directory := Path(directory_name)) as hosts:
        cluster = SlurmCluster(hosts, directory)
        for name in scenario_names:
            start_time = time.monotonic()
            SCENARIOS[name](cluster)
            print(f"Passed {name} in {time.monotonic() - start_time:.0f} s.", flush=True)


if __name__ == "__main__":
    main()
