"""Speedup over the reference trainer on one GPU, for single steps and for complete studies.

The workload is `dance_contrastive` with ResNet-50 at batch size 36. The reference trainer's time for a study is
extrapolated from its step time on a saturated GPU, and excludes start-up and evaluation. The exit status is 1 if a
speedup is below its target. Only the `grid` and `search` rows need Ray.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import torch
import yaml

from benchmarks.workloads import Workload, add_data_options, measure_process, prepare_data_directory
from trainables.kernels.validation import get_fallback_notice
from trainables.runtime.device import configure_device
from trainables.training.worker import LocalDriver, Worker

T = TypeVar("T")

PHOTO_TASK = "amazon:webcam"
UNREACHED_STEP = 10**6  # a run length at which no run ends during a measurement
WARM_UP_STEPS = 20
TARGET_SPEEDUPS = {"step": 14, "photo_step": 10, "full_card": 12, "grid": 6, "search": 30}
ROW_TITLES = {
    "step": "Step of one run, digits (ms)",
    "photo_step": "Step of one run, photos (ms)",
    "full_card": "Step on a saturated GPU, digits (ms)",
    "grid": "16 runs of 2,000 steps (s)",
    "search": "A 30-trial, three-seed search (s)",
}
# The reference trainer's (processes, loader workers, autocast). These were the fastest on an H200 with 16 cores.
REFERENCE_VARIANTS = {
    "step": [(1, 6, True)],
    "photo_step": [(1, 8, True)],
    "full_card": [(8, 1, False)],
}
REFERENCE_STEPS = {"step": 105, "photo_step": 55, "full_card": 105}
# Each study's content, and the number of runs that the reference trainer needs for it. A search also runs its best
# configuration and the defaults.
STUDIES: dict[str, tuple[dict[str, Any], int]] = {
    "grid": ({"seeds": 4, "grid": {"lambda1": [0.01, 0.03, 0.1, 0.3]}}, 16),
    "search": ({"search": {"trials": 30}}, 96),
}


def measure_reference_step(workload: Workload, row: str) -> float:
    """Return the seconds per step of the fastest variant, with steps counted over all of its processes."""
    workload, step_seconds = replace(workload, steps=REFERENCE_STEPS[row]), []
    for process_count, loader_workers, autocast in REFERENCE_VARIANTS[row]:
        command = workload.build_reference_command(loader_workers, autocast=autocast)
        with ThreadPoolExecutor(process_count) as pool:
            results = list(pool.map(measure_process, [command] * process_count))
        seconds = 1 / sum(1 / result["seconds_per_step"] for result in results)
        print(f"reference, {row}: {1000 * seconds:.1f} ms with {process_count=}, {loader_workers=}, {autocast=}")
        step_seconds.append(seconds)
    return min(step_seconds)


def measure_worker_step(workload: Workload, run_count: int, duration_seconds: float = 3.0) -> float:
    """Return the seconds per step, with steps counted over `run_count` interleaved runs."""
    spec, device_config = workload.prepare_spec(), configure_device()
    driver = LocalDriver()
    worker = Worker(device_config, driver.files, run_count)

    def poll_until(predicate: Callable[[], bool]) -> tuple[int, float]:
        """Return the total step count of all runs, and the time at which the GPU finished those steps."""
        while not predicate():
            if worker.poll_jobs():
                raise RuntimeError("a run ended before the measurement was complete")
        torch.cuda.synchronize()
        return sum(trainer.step for trainer in worker.trainers), time.perf_counter()

    with tempfile.TemporaryDirectory() as directory:
        for seed in range(run_count):
            worker.submit_job(
                driver.create_request(replace(spec, seed=seed), Path(directory, str(seed)), UNREACHED_STEP)
            )
        first_step, start_time = poll_until(
            lambda: sum(trainer.step > WARM_UP_STEPS for trainer in worker.trainers) == run_count
        )
        last_step, end_time = poll_until(lambda: time.perf_counter() > start_time + duration_seconds)
    seconds = (end_time - start_time) / (last_step - first_step)
    reserved_gigabytes = torch.cuda.memory_reserved() / 1e9
    print(
        f"worker, {workload.task}, {run_count} runs: {1000 * seconds:.2f} ms, {reserved_gigabytes:.1f} GB",
        *device_config.describe_environment().values(),
    )
    if notice := get_fallback_notice():
        print(notice)
    return seconds


def call_in_child_process(function: Callable[..., T], *arguments: object) -> T:
    """Call `function` in a new process, so that this one has no CUDA context to compete with the timed ones."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_study(workload: Workload, content: dict[str, Any], directory: Path) -> float:
    """Return the seconds from the command to the report, with the images and weights already cached."""
    task = {"source": "mnist", "target": "svhn", "method": workload.method, "backbone": workload.backbone}
    directory.mkdir(parents=True)
    study_path, output_directory = directory / "study.yaml", directory / "results"
    study_path.write_text(yaml.safe_dump(task | {"batch_size": 36, "pretrained": not workload.is_generated} | content))
    flags = [f"--data={workload.data_directory}", f"--out={output_directory}", "--gpus=1"]
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "study", "run", str(study_path), *flags], check=True)
    seconds = time.perf_counter() - start_time
    runs = pd.read_csv(output_directory / "runs.csv").drop_duplicates("run")
    step_count, train_seconds = runs["steps_done"].sum(), runs["train_seconds"].sum()
    print(f"{step_count:,} steps in {seconds:.1f} s; train_seconds sum to {train_seconds:.1f}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_options(parser)
    parser.add_argument("--rows", nargs="+", choices=list(TARGET_SPEEDUPS), default=list(TARGET_SPEEDUPS))
    parser.add_argument("--search-steps", type=int, default=10_000, help="per run; the target assumes the default")
    parser.add_argument("--out", type=Path, help="a new directory for the studies (default: a temporary one)")
    options = parser.parse_args()
    speedups: dict[str, float] = {}

    def record_row(row: str, reference_time: float, harness_time: float) -> None:
        speedups[row] = reference_time / harness_time
        print(
            f"== {ROW_TITLES[row]}: reference {reference_time:,.1f}, uda-study {harness_time:,.2f}, "
            f"{speedups[row]:.1f}× (target {TARGET_SPEEDUPS[row]})"
        )

    if "photo_step" in options.rows:
        with prepare_data_directory(options, PHOTO_TASK) as data_directory:
            photos = Workload(data_directory, options.generated, PHOTO_TASK, "resnet50", UNREACHED_STEP)
            seconds = call_in_child_process(measure_worker_step, photos, 1)
            record_row("photo_step", 1000 * measure_reference_step(photos, "photo_step"), 1000 * seconds)
    with prepare_data_directory(options, "digits") as data_directory, tempfile.TemporaryDirectory() as directory:
        digits = Workload(data_directory, options.generated, "digits", "resnet50", UNREACHED_STEP)
        digits.prepare_spec()  # populates the cache
        if "step" in options.rows:
            seconds = call_in_child_process(measure_worker_step, digits, 1)
            record_row("step", 1000 * measure_reference_step(digits, "step"), 1000 * seconds)
        if {"full_card", *STUDIES} & {*options.rows}:
            reference_step_seconds = measure_reference_step(digits, "full_card")
            if "full_card" in options.rows:
                seconds = call_in_child_process(measure_worker_step, digits, 8)
                record_row("full_card", 1000 * reference_step_seconds, 1000 * seconds)
            for row, (content, run_count) in STUDIES.items():
                if row in options.rows:
                    steps = options.search_steps if row == "search" else 2000
                    seconds = measure_study(digits, content | {"steps": steps}, Path(options.out or directory, row))
                    record_row(row, run_count * steps * reference_step_seconds, seconds)
    sys.exit(0 if all(speedup >= TARGET_SPEEDUPS[row] for row, speedup in speedups.items()) else 1)


if __name__ == "__main__":
    main()
