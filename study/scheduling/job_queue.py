"""The scheduler's jobs: which are queued, running and finished, and which requests wait for them."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from study.planning.configuration import Configuration
from study.scoring.scorer import ScoredRun
from study.storage.manifest import ScoringConfig
from trainables.run_spec import RunSpec
from trainables.storage.run_directory import RunResult

RequestT = TypeVar("RequestT")


@dataclass(frozen=True, eq=False)
class Job:
    """Training of one run up to step `until`."""

    configuration: Configuration
    spec: RunSpec
    until: int
    accepts_later_step: bool = False  # a stored result from after `until` is sufficient

    @property
    def run(self) -> str:
        return self.spec.hash

    @property
    def rung_step(self) -> int | None:
        """`until`, or None if that is the run's last step."""
        return self.until if self.until < self.spec.settings.steps else None

    def is_finished_by(self, result: RunResult) -> bool:
        """Return whether `result` is of step `until`, or is a final result of an earlier step."""
        return result.steps_done == self.until or (result.is_final and result.steps_done < self.until)


# Returns the stored result that makes a job unnecessary, or None.
FindStoredRun = Callable[[Job], ScoredRun | None]


class JobQueue(Generic[RequestT]):
    """Queues the jobs that have no result, at most one for each run at a time."""

    def __init__(self, find_stored_run: FindStoredRun) -> None:
        self._find_stored_run = find_stored_run
        self.unfinished_jobs: dict[str, Job] = {}  # queued or running, by run hash
        self.latest_results: dict[str, RunResult] = {}  # by run hash; `failed` only if it failed in this process
        self._queue: deque[Job] = deque()
        self._exclusive_queue: deque[Job] = deque()  # jobs that must not share a GPU
        self._scored_runs: dict[tuple[str, ScoringConfig, int | None], ScoredRun] = {}
        self._blocked_requests: dict[str, list[RequestT]] = {}  # by the hash of the run that they wait for

    def submit_jobs(self, request: RequestT, jobs: Sequence[Job], *, is_urgent: bool = False) -> list[ScoredRun] | None:
        """Return the result of each job if all have one. Otherwise queue the others, and return None.

        In that case `finish_job` later returns `request`, and the caller submits its jobs again.
        """
        scored_runs = [self._find_scored_run(job) for job in jobs]
        missing_jobs = [job for job, scored_run in zip(jobs, scored_runs, strict=True) if scored_run is None]
        if not missing_jobs:
            return [scored_run for scored_run in scored_runs if scored_run]
        for job in missing_jobs:
            if job.run in self.unfinished_jobs:
                continue
            self.unfinished_jobs[job.run] = job
            if is_urgent:
                self._queue.appendleft(job)
            else:
                self._queue.append(job)
        self._blocked_requests.setdefault(missing_jobs[0].run, []).append(request)
        return None

    def has_queued_job(self, *, is_exclusive: bool = False) -> bool:
        return bool(self._exclusive_queue if is_exclusive else self._queue)

    def pop_job(self, *, is_exclusive: bool = False) -> Job:
        return (self._exclusive_queue if is_exclusive else self._queue).popleft()

    def requeue_job(self, job: Job, *, is_exclusive: bool = False) -> None:
        if is_exclusive:
            self._exclusive_queue.append(job)
        else:
            self._queue.appendleft(job)

    def reverse_order(self) -> None:
        self._queue.reverse()

    def finish_job(self, job: Job, scored_run: ScoredRun) -> list[RequestT]:
        """Record the job's result, and return the requests that were blocked on its run."""
        del self.unfinished_jobs[job.run]
        self._record_result(job, scored_run)
        return self._blocked_requests.pop(job.run, [])

    def get_scored_run(self, run: str, scoring_config: ScoringConfig) -> ScoredRun | None:
        """Return the result of the job that trained the run to its last step, if there is one."""
        return self._scored_runs.get((run, scoring_config, None))

    def get_finished_results(self) -> dict[str, RunResult]:
        """Return the latest result of each run that has no unfinished job."""
        return {run: result for run, result in self.latest_results.items() if run not in self.unfinished_jobs}

    def get_running_runs(self) -> set[str]:
        return self.unfinished_jobs.keys() - {job.run for job in (*self._queue, *self._exclusive_queue)}

    def _find_scored_run(self, job: Job) -> ScoredRun | None:
        if scored_run := self._scored_runs.get(_get_result_key(job)):
            return scored_run
        if job.run in self.unfinished_jobs:
            return None
        scored_run = self._find_stored_run(job)
        if scored_run is None and (result := self.latest_results.get(job.run)) and result.status == "failed":
            scored_run = ScoredRun(result)  # only the next `study run` retries it
        if scored_run:
            self._record_result(job, scored_run)
        return scored_run

    def _record_result(self, job: Job, scored_run: ScoredRun) -> None:
        result, previous = scored_run.result, self.latest_results.get(job.run)
        if result.steps_done <= job.until:
            self._scored_runs[_get_result_key(job)] = scored_run
        # The result of a rung may be looked up after a later one.
        is_outdated = previous and (previous.status != "stopped" or previous.steps_done > result.steps_done)
        if result.status != "stopped" or not is_outdated:
            self.latest_results[job.run] = result


def _get_result_key(job: Job) -> tuple[str, ScoringConfig, int | None]:
    return job.run, job.configuration.scoring, job.rung_step
