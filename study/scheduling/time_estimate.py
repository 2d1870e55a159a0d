"""Estimates the remaining time of a study, from the runs that this process has timed."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterable

from study.planning.configuration import Configuration
from study.scheduling.job_queue import Job
from trainables.methods.registry import count_views
from trainables.preparation.work_estimate import ComputeCost, estimate_compute_cost
from trainables.storage.run_directory import RunResult
from trainables.storage.run_progress import RunProgress


class TimeEstimator:
    """Converts the remaining compute cost to training seconds, and divides by the training seconds per second."""

    def __init__(self) -> None:
        self._view_counts: dict[type, int] = {}
        self._running_jobs: dict[str, tuple[Job, float]] = {}  # with the seconds that the run had trained before
        self._progress: dict[str, tuple[int, float]] = {}  # the step and training seconds of each running job
        self._finished_seconds = 0.0
        self._timed_seconds: defaultdict[Hashable, float] = defaultdict(float)
        self._timed_costs: defaultdict[Hashable, float] = defaultdict(float)
        self._first_sample: tuple[float, float] | None = None  # the time and the training seconds, after start-up

    def start_job(self, job: Job, earlier_result: RunResult | None, earlier_progress: RunProgress | None) -> None:
        if job.run in self._running_jobs:
            return
        _, seconds = self._progress[job.run] = max(
            (earlier_result.steps_done, earlier_result.train_seconds) if earlier_result else (0, 0.0),
            (earlier_progress.step, earlier_progress.train_seconds) if earlier_progress else (0, 0.0),
        )
        self._running_jobs[job.run] = job, seconds

    def record_progress(self, job: Job, progress: RunProgress) -> None:
        self._progress[job.run] = progress.step, progress.train_seconds

    def finish_job(self, job: Job, result: RunResult) -> None:
        _, earlier_seconds = self._running_jobs.pop(job.run, (job, 0.0))
        self._progress.pop(job.run, None)
        self._finished_seconds += max(0.0, result.train_seconds - earlier_seconds)
        # The time of a single step, as in a zero-shot run, is mostly warm-up.
        if result.status in ("complete", "stopped") and result.steps_done > 1:
            key = _get_speed_key(job.configuration)
            self._timed_seconds[key] += result.train_seconds
            self._timed_costs[key] += self._estimate_cost(job.configuration).sum_until(result.steps_done)

    def estimate_seconds(
        self, jobs: Iterable[tuple[Job, RunResult | None]], future_runs: Iterable[tuple[Configuration, float]]
    ) -> float | None:
        """`jobs` are queued or running, each with its run's last result. `future_runs` counts complete runs."""
        timed_seconds, timed_costs = self._timed_seconds.copy(), self._timed_costs.copy()
        trained_seconds, running_seconds = self._finished_seconds, {}
        for run, (job, earlier_seconds) in self._running_jobs.items():
            step, running_seconds[run] = self._progress[run]
            trained_seconds += max(0.0, running_seconds[run] - earlier_seconds)
            if step and not self._timed_costs:
                key = _get_speed_key(job.configuration)
                timed_seconds[key] += running_seconds[run]
                timed_costs[key] += self._estimate_cost(job.configuration).sum_until(step)
        if not (throughput := self._measure_throughput(trained_seconds)) or not timed_costs:
            return None
        mean_speed = sum(timed_seconds.values()) / sum(timed_costs.values())

        def estimate_run_seconds(configuration: Configuration, step: int) -> float:
            key = _get_speed_key(configuration)
            speed = timed_seconds[key] / timed_costs[key] if key in timed_costs else mean_speed
            return speed * self._estimate_cost(configuration).sum_until(step)

        seconds = sum(
            count * estimate_run_seconds(configuration, configuration.values["steps"])
            for configuration, count in future_runs
        )
        for job, result in jobs:
            elapsed_seconds = max(running_seconds.get(job.run, 0.0), result.train_seconds if result else 0.0)
            seconds += max(0.0, estimate_run_seconds(job.configuration, job.until) - elapsed_seconds)
        return seconds / throughput

    def _measure_throughput(self, trained_seconds: float) -> float | None:
        if self._first_sample is None:
            self._first_sample = (time.monotonic(), trained_seconds) if trained_seconds else None
            return None
        first_time, first_seconds = self._first_sample
        return max(0.0, trained_seconds - first_seconds) / (time.monotonic() - first_time)

    def _estimate_cost(self, configuration: Configuration) -> ComputeCost:
        spec = configuration.build_run_spec(0)
        if configuration.method not in self._view_counts:
            self._view_counts[configuration.method] = count_views(spec)
        return estimate_compute_cost(spec, self._view_counts[configuration.method], len(configuration.task.task.target))


def _get_speed_key(configuration: Configuration) -> Hashable:
    """Runs with the same key take about the same time per unit of compute cost."""
    return tuple(configuration.values.get(name) for name in ("method", "backbone", "freeze", "image_size", "negatives"))
