"""Speedup over the reference trainer for a 30-trial, three-seed search on the CPU. It must be at least 10.

The search is timed from the command to the report. The reference trainer's time is extrapolated from one concurrent
run per core to the 96 runs that it would need: those of the trials, the best configuration and the defaults.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

import study
from benchmarks.workloads import Workload, get_autocast_options, measure_process
from study.config.directories import resolve_data_directory
from trainables.runtime.process import count_usable_cores

STUDY_PATH = Path(__file__).parents[1] / "docs" / "results" / "search.yaml"
TARGET_SPEEDUP = 10
REFERENCE_RUN_COUNT = 96


def measure_reference_run_seconds(steps: int, *, autocast: bool) -> float:
    """Return the wall time of one concurrent run per core."""
    workload = Workload(resolve_data_directory(None), is_generated=False, steps=steps)
    command, core_count = workload.build_reference_command(0, autocast=autocast), count_usable_cores()
    start_time = time.perf_counter()
    with ThreadPoolExecutor(core_count) as pool:
        list(pool.map(measure_process, [command] * core_count))
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new directory for the study")
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"out is {options.out}, which exists, and stored runs would not be timed; pass a new directory")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    space = ["lambda1", *yaml.safe_load(STUDY_PATH.read_text())["search"]["space"]]
    overrides = {"method": "dance_contrastive", "steps": options.steps, "search.space": space}
    start_time = time.perf_counter()
    runs = study.run(STUDY_PATH, out=options.out, overrides=overrides).runs.drop_duplicates("run")
    harness_seconds = time.perf_counter() - start_time
    run_seconds = min(
        measure_reference_run_seconds(options.steps, autocast=autocast) for autocast in get_autocast_options()
    )
    reference_seconds = run_seconds * REFERENCE_RUN_COUNT / count_usable_cores()
    speedup = reference_seconds / harness_seconds
    equivalent_run_count = runs["steps_done"].sum() / options.steps
    early_stopping_speedup = REFERENCE_RUN_COUNT / equivalent_run_count
    print(f"The reference trainer takes {run_seconds:.0f} s per run, and {reference_seconds:.0f} s for the search.")
    print(f"uda-study took {harness_seconds:.0f} s: {speedup:.1f}×.")
    print(
        f"Early stopping contributes {early_stopping_speedup:.2f}× (the steps of {equivalent_run_count:.1f} complete "
        f"runs), and everything else {speedup / early_stopping_speedup:.2f}×."
    )
    sys.exit(0 if speedup >= TARGET_SPEEDUP else 1)


if __name__ == "__main__":
    main()
