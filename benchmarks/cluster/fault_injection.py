"""Injects seeded faults into a grid and a search on nodes that share no disk with the driver. It needs root.

Each fault hits a run that is in mid-step and has a checkpoint. That run must resume from its checkpoint or later, no
completed run may be lost or retrained, and every run's outputs must equal those of an uninterrupted run.
"""

import argparse
import os
import random
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from benchmarks.cluster.isolated_cluster import (
    HEAD_ADDRESS,
    HEAD_HOST,
    STEP_SECONDS,
    TIMEOUT_SECONDS,
    Attempt,
    IsolatedCluster,
    assert_same_outputs,
    create_isolated_cluster,
    read_runs,
)
from study.config.loader import load_document
from study.planning.plan import build_plan
from study.storage.store import StoreReader
from trainables.preparation.cache_builder import populate_cache
from trainables.storage.run_directory import RunDirectory
from trainables.training.worker import execute_run

STEP_COUNT = 45
TASK_YAML = f"""
source: fonts
target: handwriting
setting: open
method: probed.py:Probed
backbone: small
batch_size: 8
steps: {STEP_COUNT}
learning_curves: false
"""
# Each study's YAML, the key that sets its size, and its size for each fault. A study that ends early is extended.
STUDIES = {
    "grid": ("grid: {lr: [0.01, 0.03]}", "seeds", 2),
    "search": ("seeds: 1\nsearch: {seeds: 1, space: [tau, lr]}", "search.trials", 8),
}
FAULT_TYPES = ("kill_node", "kill_driver", "fill_disk", "cut_link", "kill_worker", "cut_link_briefly")
FAULT_CYCLE = (*FAULT_TYPES, "kill_node", "kill_driver", "kill_worker", "cut_link_briefly")


@dataclass(frozen=True)
class Fault:
    """A fault, and the state of the run that it hit."""

    type: str
    run: str
    attempt: Attempt
    checkpoint_step: int


class FaultInjector:
    """Runs one of `STUDIES`, injects faults into it, and checks that completed results never change."""

    def __init__(self, cluster: IsolatedCluster, study_name: str, fault_count: int, seed: int) -> None:
        study_yaml, self._size_key, size_per_fault = STUDIES[study_name]
        self._size = self._size_increment = size_per_fault * max(fault_count, 3)
        (cluster.project_directory / f"{study_name}.yaml").write_text(TASK_YAML + study_yaml)
        self.store = StoreReader(cluster.project_directory / study_name)
        self._cluster, self._study_name, self._rng = cluster, study_name, random.Random(f"{seed} {study_name}")
        self._fault_types = [FAULT_CYCLE[index % len(FAULT_CYCLE)] for index in range(fault_count)]
        self._rng.shuffle(self._fault_types)
        self._faults: list[Fault] = []
        self._outages: dict[int, Callable[[], object]] = {}  # by host, the condition on which it is restarted
        self._completed_results: dict[Path, tuple[float, bytes]] = {}  # each file's modification time and content
        self._start_driver()

    def run_study(self) -> None:
        """Inject every fault, wait for the study to complete, and check how its runs resumed."""
        self._cluster.set_slow_steps(is_enabled=True)
        for fault_type in self._fault_types:
            self._inject_fault(fault_type)
        self._wait_until(lambda: not self._outages, "the driver to handle the last faults")
        self._cluster.set_slow_steps(is_enabled=False)
        assert self._driver.wait(TIMEOUT_SECONDS) == 0, self._cluster.read_driver_log()
        self._check_completed_results()
        for fault in self._faults:
            self._check_resumption(fault)
        for run, attempts in self._read_run_attempts().items():
            if completed := self._completed_results.get(self.store.get_run_directory(run).result_path):
                assert attempts[-1].start_time < completed[0], f"run {run} was retrained"

    def _inject_fault(self, fault_type: str) -> None:
        # One host stays available. A driver restart would resume a lost node's run, so it waits for all hosts.
        max_outage_count = 0 if fault_type == "kill_driver" else len(self._cluster.worker_hosts) - 2
        self._wait_until(lambda: len(self._outages) <= max_outage_count, "the driver to handle earlier faults")
        earliest_time = time.monotonic() + self._rng.uniform(0, 3)
        self._wait_until(lambda: time.monotonic() > earliest_time, "a delay")
        fault_count = len(self._faults)
        self._wait_until(lambda: self._select_run(fault_type), "a run with a checkpoint")
        fault, hosts = self._faults[fault_count], self._cluster.hosts
        host = fault.attempt.host
        match fault_type:
            case "kill_worker":
                os.kill(fault.attempt.pid, signal.SIGKILL)
            case "kill_driver":
                self._driver.kill()
                self._driver.wait()
                self._start_driver()
                self._wait_until(lambda: self._find_next_attempt(fault), "the restarted driver to resume the run")
            case "kill_node" | "cut_link":
                hosts.kill_processes(host) if fault_type == "kill_node" else hosts.cut_link(host)
                self._outages[host] = lambda: self._find_next_attempt(fault)
            case "cut_link_briefly":
                hosts.cut_link(host)
                time.sleep(self._rng.uniform(2, 6))
                hosts.restore_link(host)
            case "fill_disk":
                log_size = len(self._cluster.read_driver_log())
                _fill_disk(hosts.get_disk_directory(host))
                pattern = re.compile(rf"host{host}\) gets no more runs.*(space|full)")
                self._outages[host] = lambda: pattern.search(self._cluster.read_driver_log(), log_size)
        print(f"{time.strftime('%X')} {fault_type} on host{host}", flush=True)

    def _select_run(self, fault_type: str) -> bool:
        """Record a fault for a run that is sleeping inside a step and has a checkpoint, if there is one."""
        hit_attempt_ids = {fault.attempt.id for fault in self._faults}
        candidates = [(run, attempts[-1]) for run, attempts in self._read_run_attempts().items()]
        self._rng.shuffle(candidates)
        for run, attempt in candidates:
            if attempt.host in self._outages or attempt.id in hit_attempt_ids or attempt.last_step > STEP_COUNT - 5:
                continue
            is_in_step = time.time() - attempt.last_time < STEP_SECONDS / 2
            checkpoint = self.store.get_run_directory(run).read_checkpoint() if is_in_step else None
            if checkpoint and time.time() - attempt.last_time < STEP_SECONDS / 2:
                self._faults.append(Fault(fault_type, run, attempt, int(checkpoint["step"])))
                return True
        return False

    def _check_resumption(self, fault: Fault) -> None:
        next_attempt = self._find_next_attempt(fault)
        outcome = (
            f"resumed on host{next_attempt.host} at step {next_attempt.first_step}" if next_attempt else "continued"
        )
        description = (
            f"{fault.type} hit run {fault.run[:8]} on host{fault.attempt.host} at step {fault.attempt.last_step}, "
            f"with a checkpoint of step {fault.checkpoint_step}; it {outcome}"
        )
        print(description)
        assert next_attempt or fault.type in ("cut_link_briefly", "fill_disk"), description
        if next_attempt:
            assert next_attempt.first_step >= fault.checkpoint_step > 0, description
            assert next_attempt.host != fault.attempt.host or fault.type not in ("kill_node", "cut_link"), description

    def _read_run_attempts(self) -> dict[str, list[Attempt]]:
        """Return each run's attempts in order. The run's log, which the driver writes, has their IDs."""
        attempt_runs = {
            attempt_id: path.parent.name
            for path in self.store.runs_path.glob("*/log.txt")
            for attempt_id in re.findall(r"attempt (\w+)", path.read_text())
        }
        run_attempts: dict[str, list[Attempt]] = {}
        for attempt in self._cluster.read_attempts().values():
            if run := attempt_runs.get(attempt.id):
                run_attempts.setdefault(run, []).append(attempt)
        return run_attempts

    def _find_next_attempt(self, fault: Fault) -> Attempt | None:
        attempts = self._read_run_attempts()[fault.run]
        return next((attempt for attempt in attempts if attempt.start_time > fault.attempt.start_time), None)

    def _start_driver(self) -> None:
        name, size_option = self._study_name, f"--set={self._size_key}={self._size}"
        options = (f"--out={name}", size_option, f"--address={HEAD_ADDRESS}")
        self._driver = self._cluster.start_driver(f"{name}.yaml", *options)

    def _wait_until(self, predicate: Callable[[], object], description: str) -> None:
        """Poll `predicate`. Meanwhile, restart the hosts whose outage is over, and extend the study if it ends."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not predicate():
            assert time.monotonic() < deadline, f"waited {TIMEOUT_SECONDS} s for {description}"
            for host in [host for host, is_over in self._outages.items() if is_over()]:
                self._restart_host(host)
            self._cluster.poll_nodes()
            if (exit_status := self._driver.poll()) is not None:
                assert exit_status == 0, self._cluster.read_driver_log()
                self._size += self._size_increment
                self._start_driver()
            self._check_completed_results()
            time.sleep(0.2)

    def _restart_host(self, host: int) -> None:
        hosts = self._cluster.hosts
        hosts.kill_processes(host)
        hosts.restore_link(host)
        (hosts.get_disk_directory(host) / "ballast").unlink(missing_ok=True)
        self._cluster.start_node(host)
        del self._outages[host]

    def _check_completed_results(self) -> None:
        """Record newly completed runs, and assert that no recorded result was rewritten or deleted."""
        for path in self.store.runs_path.glob("*/result.json"):
            with suppress(FileNotFoundError), path.open("rb") as file:  # a promoted run's result is being replaced
                state = os.fstat(file.fileno()).st_mtime, file.read()
                if b'"complete"' in state[1]:
                    self._completed_results.setdefault(path, state)
                assert self._completed_results.get(path, state) == state, f"{path} was rewritten"
        assert all(path.exists() for path in self._completed_results)


def _fill_disk(disk_directory: Path) -> None:
    """Fill a node's disk, and evict its cache without freeing space, so that its next job must write to the disk."""
    with suppress(OSError), (disk_directory / "ballast").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(2**20))
    (disk_directory / "cache").rename(disk_directory / f"evicted-{time.monotonic_ns()}")


def check_scores(store: StoreReader, reference_directory: Path) -> None:
    """Compare every run with an uninterrupted one in this process, and every score with one computed again."""
    (task_path := store.directory.parent / "task.yaml").write_text(TASK_YAML)
    runs = read_runs(store.directory)
    assert set(runs["status"]) <= {"complete", "stopped"}
    for row in runs.drop_duplicates("run").to_dict("records"):
        overrides: dict[str, float] = {name: row[name] for name in ("lr", "tau")}
        configuration = build_plan(load_document(str(task_path), overrides), store.directory).cells[0].base
        spec, actual = configuration.build_run_spec(row["seed"]), store.get_run_directory(row["run"])
        assert spec.hash == row["run"]
        populate_cache([(configuration.task.task, spec)])
        execute_run(spec, reference_directory / spec.hash, int(row["steps_done"]))
        assert_same_outputs(actual, RunDirectory(reference_directory / spec.hash))
    store.score_index.path.unlink()
    pd.testing.assert_frame_equal(runs, read_runs(store.directory), check_exact=True)
    print(f"The {store.directory.name}'s {runs['run'].nunique()} runs equal uninterrupted runs.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=10, help="the number of faults in each study")
    parser.add_argument("--study", choices=STUDIES, help="run only this study")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with create_isolated_cluster(3) as cluster:
        cluster.join_nodes(HEAD_HOST, *cluster.worker_hosts)
        for study_name in [options.study] if options.study else STUDIES:
            injector = FaultInjector(cluster, study_name, options.faults, options.seed)
            injector.run_study()
            check_scores(injector.store, cluster.project_directory / f"reference-{study_name}")


if __name__ == "__main__":
    main()
