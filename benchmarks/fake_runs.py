"""Runs studies with random results in place of training, to time everything except the training."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from rich.console import Console

from study.commands.run import execute_plan
from study.config.loader import load_document
from study.planning.plan import build_plan
from study.scheduling.driver import Driver
from study.scheduling.job_queue import Job
from study.storage.store import StoreReader
from study.storage.store_writer import StoreWriter
from trainables.storage.run_curve import CurvePoint, RunCurve, compute_mean_losses
from trainables.storage.run_directory import CURVE_NAME, OUTPUTS_NAME, RunOutputs, RunResult, serialize_arrays
from trainables.training.curves.schedule import MAX_IMAGES, POINT_COUNT
from trainables.training.job import JobResult

BASE_STUDY = {"source": "fonts", "target": "handwriting", "setting": "open", "backbone": "small", "steps": 100}
RNG = np.random.default_rng(0)


def build_fake_curve(outputs: RunOutputs, until: int, total_steps: int) -> RunCurve:
    """Return as many random points and images as the longest run has."""
    image_count, class_count = outputs.logits.shape
    indices = np.sort(RNG.permutation(image_count)[:MAX_IMAGES])
    steps = sorted({total_steps * index // POINT_COUNT for index in range(POINT_COUNT)})
    points = [
        CurvePoint(
            step,
            RNG.random(),
            RNG.integers(class_count, size=len(indices), dtype=np.int32),
            RNG.random(len(indices), np.float32),
        )
        for step in steps
        if 0 < step < until
    ]
    return RunCurve(indices, points, compute_mean_losses(outputs.losses, total_steps))


def build_fake_result(job: Job, job_id: str) -> JobResult:
    image_count, class_count = len(job.configuration.task.task.target), job.spec.data.class_count
    logits = RNG.standard_normal((image_count, class_count), np.float32)
    unknown_scores = RNG.random(image_count, np.float32)
    status: Any = "complete" if job.until == job.spec.settings.steps else "stopped"
    outputs = RunOutputs(logits, unknown_scores, {"classification": RNG.random(job.until)})
    curve = build_fake_curve(outputs, job.until, job.spec.settings.steps)
    files = {CURVE_NAME: serialize_arrays(curve.to_arrays()), OUTPUTS_NAME: serialize_arrays(outputs.to_arrays())}
    return JobResult(job_id, RunResult(status, job.until, 1.0, RNG.random()), files=files)


def run_fake_study(output_directory: Path, content: dict[str, Any]) -> list[float]:
    """Run `BASE_STUDY | content`, and return the seconds that the driver spent on each job.

    The parent of `output_directory` is the data directory.
    """
    (study_path := output_directory.with_suffix(".yaml")).write_text(yaml.safe_dump(BASE_STUDY | content))
    plan = build_plan(load_document(str(study_path), {}), output_directory.parent)
    job_seconds = []

    def run_jobs(driver: Driver, _on_change: Callable[[], None]) -> None:
        while True:
            start_time = time.perf_counter()
            if not (job := driver.get_next_job()):
                return
            request = driver.create_request(job)
            scheduling_seconds = time.perf_counter() - start_time
            job_result = build_fake_result(job, request.job_id)
            start_time = time.perf_counter()
            driver.handle_job_result(job, job_result)
            driver.update_curves()
            job_seconds.append(scheduling_seconds + time.perf_counter() - start_time)

    with StoreWriter(StoreReader(output_directory)) as writer:
        execute_plan(plan, writer, Console(quiet=True), nullcontext(run_jobs))
    return job_seconds
