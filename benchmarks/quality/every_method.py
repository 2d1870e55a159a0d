"""Step time and peak memory of every method on generated digits, and the fixed overhead of a run.

The step time is in microseconds per image that passes through the backbone, in the method's last stage, with its work
between periods amortized over their steps. It is measured at batch sizes 8 and 256, with a trained and a frozen
backbone, and at two target sizes. With a trained backbone it must be at most 1.5 times DANCE's. The peak memory is that
of a frozen run's process, including its evaluation, and must be linear in the target size. The overhead is a run's time
outside its steps and its evaluation, and must be at most 0.3 s.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from benchmarks.generated import write_digits
from benchmarks.workloads import Workload
from trainables.methods.clip_classifier import ClipClassifier
from trainables.methods.registry import METHODS
from trainables.run_spec import ClassPrompts, RunSpec
from trainables.runtime.coroutines import run_to_completion
from trainables.runtime.device import configure_device
from trainables.training.graphed_step import EAGER_STEPS
from trainables.training.trainer import Trainer, build_trainer
from trainables.training.worker import execute_run

MAX_OVERHEAD_SECONDS = 0.3
MAX_TIME_RATIO = 1.5
MAX_KILOBYTES_PER_IMAGE = 25  # at 55,000 target images, an N × N mask takes 55 kB per image
STEP_COUNT, MAX_TIMED_STEPS = 10_000, 50  # the timed steps end before a method's second period
SLOW_PERIOD_INTERVAL = 10  # LEAD estimates the class count in its first period, and then in at most every tenth
COMMON_SETTINGS = ("backbone", "freeze", "image_size", "flip", "crop", "steps", "batch_size", "lr")


def replace_method(spec: RunSpec, method_name: str, directory: Path) -> RunSpec:
    """Return `spec` with another method, which uses its defaults for everything except `COMMON_SETTINGS`.

    A CLIP method gets random text embeddings, in `directory`, so that it runs on the features of any backbone.
    """
    method_class, class_count = METHODS[method_name], spec.data.class_count
    values = {name: getattr(spec.settings, name) for name in COMMON_SETTINGS}
    # `clip_zero_shot` resolves `steps` and `batch_size` to their minimum, so they are set again.
    settings = replace(method_class.Settings.from_values(values, {}, class_count), **values)
    spec = replace(spec, method=method_name, settings=settings)
    if not issubclass(method_class, ClipClassifier):
        return spec
    width = np.load(spec.data.source.array_path, mmap_mode="r").shape[1]
    embeddings = F.normalize(torch.randn(class_count, width, generator=torch.Generator().manual_seed(0)))
    save_file({"embeddings": embeddings}, path := directory / "embeddings.safetensors")
    return replace(spec, prompts=ClassPrompts((), "random", path))


def measure_period_seconds(trainer: Trainer, index: int) -> float:
    start_time = time.perf_counter()
    run_to_completion(condition for condition in trainer.method.start_period(trainer, index) or ())
    run_to_completion(trainer.wait_for_device())
    return time.perf_counter() - start_time


def start_last_stage(trainer: Trainer) -> float:
    """Skip to the second step of the last stage. Return the seconds of its periodic work, per step."""
    method = trainer.method.eval()
    method.stage, trainer.step = len(trainer.stages) - 1, trainer.timeline.starts[-1] + 1
    if (mined_mask := method.mined_images()) is not None:
        mined_mask.fill_(True)  # so that no evaluation of the target is needed
    else:
        run_to_completion(condition for condition in method.start_stage(trainer) or ())
    if not (period_steps := trainer.stages[-1].period_steps):
        return 0
    first, second = (measure_period_seconds(trainer, index) for index in range(2))
    return (second + max(first - second, 0) / SLOW_PERIOD_INTERVAL) / period_steps


def measure_method(spec: RunSpec) -> dict[str, float]:
    """Return the microseconds per image and, with a frozen backbone, the peak memory. Call it in a new process."""
    trainer = build_trainer(spec, device_config := configure_device())
    periodic_seconds = start_last_stage(trainer)
    trainer.train_until(trainer.step + 1 + EAGER_STEPS * device_config.uses_cuda_graphs)
    step_seconds: list[float] = []
    while len(step_seconds) < 3 or (sum(step_seconds) < 0.5 and len(step_seconds) < MAX_TIMED_STEPS):
        start_time = time.perf_counter()
        trainer.train_until(trainer.step + 1)
        step_seconds.append(time.perf_counter() - start_time)
    assert not trainer.losses.is_diverged
    image_count = len(trainer.method.views()) * spec.settings.batch_size
    result = {"microseconds": 1e6 * (statistics.median(step_seconds) + periodic_seconds) / image_count}
    if spec.settings.freeze:
        trainer.evaluate_target()
        result["megabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        if device_config.device.type == "cuda":
            result["megabytes"] += torch.cuda.max_memory_allocated() / 1e6
    return result


def measure_methods(options: argparse.Namespace, directory: Path) -> Iterator[dict[str, Any]]:
    """Yield a row for each method and condition. A CLIP method has only frozen rows."""
    context = multiprocessing.get_context("forkserver")  # a child of this process would inherit its peak memory
    context.set_forkserver_preload(["trainables.training.trainer", "torch._dynamo", "pandas"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as executor:
        for target_size in options.target_sizes:
            write_digits(data_directory := directory / str(target_size), 1000, target_size)
            workload = Workload(data_directory, is_generated=False, backbone=options.backbone, steps=STEP_COUNT)
            for freeze, batch_size in product((False, True), options.batch_sizes):
                spec = workload.prepare_spec(freeze=freeze, batch_size=batch_size, lr=1e-4)
                condition = {"backbone": "frozen" if freeze else "trained", "batch": batch_size, "target": target_size}
                for name in options.methods:
                    if freeze or not issubclass(METHODS[name], ClipClassifier):
                        result = executor.submit(measure_method, replace_method(spec, name, directory)).result()
                        yield {"method": name} | condition | result


def report_methods(rows: pd.DataFrame) -> bool:
    """Print the tables, and return whether every method is within the limits."""
    times = rows.pivot_table("microseconds", "method", ["backbone", "batch", "target"], sort=False)
    print(f"Microseconds per image\n{times.round().to_string()}")
    memory = rows.pivot_table("megabytes", "method", "target", aggfunc="max", sort=False).sort_index(axis=1)
    small_size, large_size = map(int, memory.columns)
    growth = 1000 * (memory[large_size] - memory[small_size]) / (large_size - small_size)
    print(f"\nPeak memory in MB\n{memory.round().assign(**{'kB per added image': growth.round(1)}).to_string()}")
    is_passing = bool(growth.max() <= MAX_KILOBYTES_PER_IMAGE)
    if "dance" in times.index:
        ratios = (times / times.loc["dance"])["trained"].dropna()
        print(f"\nTime relative to dance, with a trained backbone\n{ratios.round(2).to_string()}")
        is_passing &= bool(ratios.to_numpy().max() <= MAX_TIME_RATIO)
    return is_passing


def measure_overhead_seconds(spec: RunSpec, directory: Path) -> float:
    """Return the median over five runs, which excludes the first run's loading of libraries and weights."""
    trainer = build_trainer(spec, configure_device())
    trainer.evaluate_target()
    start_time = time.perf_counter()
    trainer.evaluate_target()
    evaluation_seconds, overhead_seconds = time.perf_counter() - start_time, []
    for seed in range(5):
        start_time = time.perf_counter()
        result = execute_run(replace(spec, seed=seed), directory / f"{spec.hash}-{seed}")
        if result is None or result.status != "complete":
            raise RuntimeError(f"the run with seed {seed} did not complete: {result}")
        overhead_seconds.append(time.perf_counter() - start_time - result.train_seconds - evaluation_seconds)
    return statistics.median(overhead_seconds)


def report_overhead(directory: Path) -> bool:
    """Print each backbone's overhead, and return whether all are within the limit."""
    write_digits(data_directory := directory / "overhead", 1000, 40)
    overhead_seconds = []
    for backbone in ("small", "resnet18", "resnet50"):
        spec = Workload(data_directory, is_generated=False, backbone=backbone, steps=1).prepare_spec(batch_size=2)
        overhead_seconds.append(measure_overhead_seconds(spec, directory))
        print(f"Overhead per run with {backbone}: {overhead_seconds[-1]:.2f} s")
    return max(overhead_seconds) <= MAX_OVERHEAD_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=METHODS,
        default=list(METHODS),
        help="measure only these rows, and not the overhead; include dance for the time ratios",
    )
    parser.add_argument("--target-sizes", nargs=2, type=int, default=(500, 55_000))
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=(8, 256))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["STUDY_CACHE"] = str(Path(directory, "cache"))
        is_passing = report_methods(pd.DataFrame(measure_methods(options, Path(directory))))
        if set(options.methods) == set(METHODS):
            is_passing &= report_overhead(Path(directory))
    sys.exit(0 if is_passing else 1)


if __name__ == "__main__":
    main()
