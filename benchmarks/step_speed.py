"""Speedup over the reference trainer for a training step and an evaluation, on one thread or one GPU.

The reference trainer and the harness (uda-study's trainer) alternate, each in a new process. In the first repetition,
the reference trainer runs with each precision and number of loader workers. Later repetitions use only its fastest
variants for a step and for an evaluation. The exit status is 1 if a speedup is below its target. Ray is not needed.
"""

import argparse
import json
import sys
import time
from dataclasses import replace

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workloads import (
    Workload,
    add_data_options,
    get_autocast_options,
    measure_process,
    prepare_data_directory,
)
from trainables.runtime.device import DeviceConfig, configure_device, upload_arrays
from trainables.runtime.process import get_worker_environment
from trainables.training.trainer import build_trainer

STEP, EVALUATION = TIMING_KEYS = "seconds_per_step", "seconds_per_evaluation"
# By device type, image type and backbone. The targets for a GPU are in `gpu_speed`.
TARGET_SPEEDUPS = {
    ("cpu", "digits", "resnet18"): {STEP: 3.0, EVALUATION: 2.0},
    ("cpu", "digits", "resnet50"): {STEP: 2.5, EVALUATION: 2.0},
    ("cpu", "photos", "resnet50"): {STEP: 1.5, EVALUATION: 1.5},
}

Measurement = dict[str, float]  # the timings and peak memory of one process


def measure_harness(workload: Workload) -> Measurement:
    trainer = build_trainer(workload.prepare_spec(), device_config := configure_device())
    trainer.train_until(warm_up_steps := min(5, workload.steps - 1))  # as in the reference trainer
    start_time = time.perf_counter()
    trainer.train_until(workload.steps)
    training_end_time = time.perf_counter()
    trainer.evaluate_target()
    measurement = {
        STEP: (training_end_time - start_time) / (workload.steps - warm_up_steps),
        EVALUATION: time.perf_counter() - training_end_time,
    }
    if device_config.device.type == "cuda":
        measurement["peak_gpu_gigabytes"] = torch.cuda.max_memory_reserved() / 1e9
    return measurement


def count_step_flops(workload: Workload, device_config: DeviceConfig) -> float:
    """Count the floating-point operations that a step executes in matrix products and convolutions.

    The count is for batch size 36. For photos, it is extrapolated from batch size 2.
    """
    batch_size = 36 if workload.task == "digits" else 2
    trainer = build_trainer(workload.prepare_spec(batch_size=batch_size), device_config)
    views = trainer.method.train().views()
    with FlopCounterMode(display=False) as counter:
        trainer.compute_gradients(views, upload_arrays(trainer.sample_inputs(views), device_config.device))
    return int(counter.get_total_flops()) * 36 / batch_size


def measure_peak_flops_per_second(device_config: DeviceConfig) -> float:
    """Return the throughput of the fastest of five large matrix products, at the backbone's precision."""
    size = 8192 if device_config.device.type == "cuda" else 2048
    matrix, seconds = torch.randn(size, size, device=device_config.device, dtype=device_config.dtype), []
    for _ in range(5):
        start_time = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(seconds)


def measure_trainers(
    workload: Workload, loader_worker_counts: list[int], repetition_count: int
) -> tuple[list[Measurement], list[Measurement]]:
    """Return the measurements of the reference trainer and of the harness, one per repetition."""
    workload.prepare_spec()  # populate the cache here, or that would be the first repetition's peak memory
    harness_command = [sys.executable, "-m", "benchmarks.step_speed", "--harness", *workload.format_flags()]
    if workload.is_generated:
        harness_command.append("--generated")
    variants = [(count, autocast) for autocast in get_autocast_options() for count in loader_worker_counts]
    reference_results, harness_results = [], []
    for _ in range(repetition_count):
        results = {
            (count, autocast): measure_process(workload.build_reference_command(count, autocast=autocast))
            for count, autocast in variants
        }
        fastest = {key: min(results, key=lambda variant: results[variant][key]) for key in TIMING_KEYS}
        variants = sorted(set(fastest.values()))
        reference_results.append(results[fastest[STEP]] | {EVALUATION: results[fastest[EVALUATION]][EVALUATION]})
        harness_results.append(measure_process(harness_command, get_worker_environment()))
    print(f"The reference trainer's fastest (loader workers, autocast): {variants}")
    return reference_results, harness_results


def report_speedups(
    workload: Workload, reference_results: list[Measurement], harness_results: list[Measurement]
) -> bool:
    """Print the speedups, peak memory and arithmetic throughput. Return whether every speedup meets its target."""
    device_config = configure_device()
    print(f"{workload.task}, {workload.backbone}: {', '.join(device_config.describe_environment().values())}")
    image_type = "digits" if workload.task == "digits" else "photos"
    targets, has_passed = TARGET_SPEEDUPS.get((device_config.device.type, image_type, workload.backbone), {}), True
    for key in TIMING_KEYS:
        reference_seconds = np.array([result[key] for result in reference_results])
        harness_seconds = np.array([result[key] for result in harness_results])
        speedups = reference_seconds / harness_seconds
        print(
            f"{key}: reference {np.median(reference_seconds):.4g}, uda-study {np.median(harness_seconds):.4g}, "
            f"{np.median(speedups):.2f}× ({speedups.min():.2f} to {speedups.max():.2f})"
        )
        has_passed &= bool(np.median(speedups) >= targets.get(key, 0))
    for label, results in (("uda-study", harness_results), ("reference", reference_results)):
        for key in results[0]:
            if key.startswith("peak"):
                print(f"{key}, {label}: {max(result[key] for result in results):.2f}")
    step_gflops = count_step_flops(workload, device_config) / min(result[STEP] for result in harness_results) / 1e9
    peak_gflops = measure_peak_flops_per_second(device_config) / 1e9
    print(
        f"uda-study's fastest step runs at {step_gflops:,.0f} GFLOP/s, "
        f"{step_gflops / peak_gflops:.0%} of a large matrix product's {peak_gflops:,.0f}."
    )
    return has_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_options(parser)
    parser.add_argument("--task", default="digits", help="digits, or an Office-31 pair such as webcam:dslr")
    parser.add_argument("--method", default="dance_contrastive")
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--workers", type=int, nargs="+", default=[0, 1], help="the reference trainer's loader worker counts to try"
    )
    parser.add_argument("--harness", action="store_true", help=argparse.SUPPRESS)  # set in the child process
    options = parser.parse_args()
    workload = Workload(options.data, options.generated, options.task, options.backbone, options.steps, options.method)
    if options.harness:
        print(json.dumps(measure_harness(workload)))
        return
    with prepare_data_directory(options, options.task) as data_directory:
        workload = replace(workload, data_directory=data_directory)
        reference_results, harness_results = measure_trainers(workload, options.workers, options.repeats)
        sys.exit(0 if report_speedups(workload, reference_results, harness_results) else 1)


if __name__ == "__main__":
    main()
