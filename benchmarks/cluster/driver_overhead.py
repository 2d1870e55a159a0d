"""Overhead of the driver and Ray.

`utilization`: with runs of 30 s, workers must train for at least 95% of the time after start-up.
`throughput`: with runs that do not train, the driver must sustain 5 runs per second, and run 2,000 must take at most
twice as long as run 200.
`scale`: with runs of 20 s, 256 simulated workers must be busy for at least 95% of the time after start-up.

In the last two, the driver, the store, Tune, Ray and the trainable are real, and each worker sleeps instead of
training. The workers share two processes, which compete with the driver for this machine's cores.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import yaml
from rich.console import Console

import study
from benchmarks.cluster.hosts import wait_until
from study.commands.run import execute_plan
from study.config.loader import load_document
from study.execution.local_ray import start_local_ray
from study.execution.resources import ResourceOptions
from study.execution.signals import Interrupted
from study.planning.plan import build_plan
from study.scheduling.driver import Driver
from study.storage.store import StoreReader
from study.storage.store_writer import StoreWriter
from trainables.runtime.process import count_usable_cores

TASK_YAML = "source: fonts\ntarget: handwriting\nsetting: open\nbackbone: small\n"
MIN_UTILIZATION = 0.95
MIN_RUNS_PER_SECOND = 5
SCALE_RUN_SECONDS = 20


def read_run_times(output_directory: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return each run's end time and `train_seconds`, in order of end time."""
    paths = sorted(output_directory.glob("store/runs/*/result.json"), key=lambda path: path.stat().st_mtime)
    train_seconds = [json.loads(path.read_bytes())["train_seconds"] for path in paths]
    return np.array([path.stat().st_mtime for path in paths]), np.array(train_seconds)


def check_utilization(directory: Path, steps: int) -> bool:
    """Print the measurement, and return whether it meets the threshold."""
    worker_count = count_usable_cores()
    (study_path := directory / "utilization.yaml").write_text(f"{TASK_YAML}steps: {steps}\nseeds: {3 * worker_count}")
    study.run(study_path, out=directory / "out")
    end_times, train_seconds = read_run_times(directory / "out")
    start_times = end_times - train_seconds
    # Each worker is timed from its first step to the end of its last run.
    worker_seconds = end_times[-worker_count:].sum() - start_times[:worker_count].sum()
    utilization = train_seconds.sum() / worker_seconds
    print(f"With runs of {train_seconds.mean():.0f} s, workers trained for {utilization:.1%} of their time.")
    return bool(utilization >= MIN_UTILIZATION)


def run_simulated_study(
    study_path: Path,
    worker_count: int,
    run_seconds: float,
    monitor_workers: Callable[[list[Any]], None] = lambda _processes: None,
) -> None:
    """Run a study on simulated workers. `monitor_workers` is called in a thread, with their `WorkerProcess` actors."""

    def run_jobs(driver: Driver, on_change: Any) -> None:
        # Each worker has a fake GPU, because Ray would start one process for each fake core.
        os.environ["RAY_OVERRIDE_RESOURCES"] = json.dumps({"GPU": worker_count, "memory": 2**45})
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        with start_local_ray(1, 0) as wait_for_ray:
            scratch_directory = wait_for_ray()
            from benchmarks.cluster.simulated_workers import build_simulated_run, simulate_workers
            from study.execution import tune_executor

            configuration = plan.cells[0].base
            spec, image_count = configuration.build_run_spec(0), len(configuration.task.task.target)
            run = build_simulated_run(run_seconds, image_count, spec.data.class_count, spec.settings.steps)
            with simulate_workers(run) as processes:
                threading.Thread(target=monitor_workers, args=[processes], daemon=True).start()
                options = ResourceOptions(gpus=worker_count, runs_per_gpu=1)
                tune_executor.run_jobs(driver, options, scratch_directory, on_change, lambda _message: None)

    plan = build_plan(load_document(str(study_path), {}), study_path.parent)
    with StoreWriter(StoreReader(study_path.with_suffix(""))) as writer:
        execute_plan(plan, writer, Console(quiet=True), nullcontext(run_jobs))


def check_throughput(directory: Path) -> bool:
    """Print the measurements, and return whether they meet the thresholds."""
    (study_path := directory / "throughput.yaml").write_text(f"{TASK_YAML}grid: {{steps: {list(range(1, 701))}}}")
    start_time = time.perf_counter()
    run_simulated_study(study_path, count_usable_cores(), 0)
    end_times, _ = read_run_times(study_path.with_suffix(""))
    runs_per_second = len(end_times) / (time.perf_counter() - start_time)
    # The mean time per run, in a window of 200 runs around run 200 and around run 2,000.
    early_seconds, late_seconds = ((end_times[index + 99] - end_times[index - 101]) / 200 for index in (200, 2000))
    print(
        f"{runs_per_second:.1f} runs per second; run 200 took {1000 * early_seconds:.0f} ms, "
        f"and run 2,000 took {1000 * late_seconds:.0f} ms."
    )
    return bool(runs_per_second >= MIN_RUNS_PER_SECOND and late_seconds <= 2 * early_seconds)


def write_domains(directory: Path) -> None:
    """Write images of two pixels, with as many target images and classes as an open-set task of Office-Home has."""
    for offset, (domain, class_count, image_count) in enumerate([("source", 25, 1000), ("target", 65, 4400)]):
        for index in range(image_count):
            (class_directory := directory / domain / str(index % class_count)).mkdir(parents=True, exist_ok=True)
            (class_directory / f"{index}.ppm").write_bytes(b"P6 2 1 255\n" + (2 * index + offset).to_bytes(6))


def measure_scale(directory: Path, worker_count: int) -> float:
    """Print the measurements, and return the busy fraction over two run durations after the last worker's start."""
    window_seconds, busy_fractions = 2 * SCALE_RUN_SECONDS, []

    def monitor_workers(actors: list[Any]) -> None:
        import ray

        def list_busy_intervals() -> list[list[tuple[float, float]]]:
            return [item for actor in actors for item in ray.get(actor.list_busy_intervals.remote())]

        try:
            wait_until(lambda: len(list_busy_intervals()) == worker_count, 300, "not all workers have started")
            worker_processes = [psutil.Process(ray.get(actor.get_process_id.remote())) for actor in actors]
            processes = [driver_process := psutil.Process(), *driver_process.children(recursive=True)]
            for process in processes:
                process.cpu_percent()
            start_time = time.monotonic()
            time.sleep(window_seconds)
            cores = {process: process.cpu_percent() / 100 for process in processes}
            intervals = np.concatenate(list_busy_intervals()).clip(start_time, start_time + window_seconds)
            busy_fractions.append(float(np.diff(intervals).sum()) / (worker_count * window_seconds))
            driver_cores, worker_cores = cores.pop(driver_process), sum(map(cores.pop, worker_processes))
            print(
                f"{worker_count} workers were {busy_fractions[0]:.1%} busy, with "
                f"{busy_fractions[0] * worker_count / SCALE_RUN_SECONDS:.1f} runs per second. Cores in use: "
                f"{driver_cores:.2f} by the driver, {sum(cores.values()):.2f} by Ray, {worker_cores:.2f} by workers.",
                flush=True,
            )
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    rates = [0.001 * (1 + index / worker_count) for index in range(2 * worker_count)]
    content = {"source": "source", "target": "target", "backbone": "small", "image_size": 8, "grid": {"lr": rates}}
    (study_path := directory / f"scale{worker_count}.yaml").write_text(yaml.safe_dump(content | {"seeds": 3}))
    with suppress(Interrupted):
        run_simulated_study(study_path, worker_count, SCALE_RUN_SECONDS, monitor_workers)
    return busy_fractions[0]


def check_scale(directory: Path, worker_counts: Sequence[int]) -> bool:
    """Measure each count until the driver does not keep up, and return whether it keeps up with the first."""
    write_domains(directory)
    for worker_count in worker_counts:
        if measure_scale(directory, worker_count) < MIN_UTILIZATION:
            return worker_count != worker_counts[0]
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=["utilization", "throughput", "scale"])
    parser.add_argument("--workers", type=int, nargs="+", default=[256, 512, 768], help="the counts for scale")
    parser.add_argument("--steps", type=int, default=2400, help="per run, for utilization; a run should take 30 s")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if options.measurement == "throughput":
            has_passed = check_throughput(Path(directory))
        elif options.measurement == "scale":
            has_passed = check_scale(Path(directory), options.workers)
        else:
            has_passed = check_utilization(Path(directory), options.steps)
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
