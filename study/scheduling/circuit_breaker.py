"""Stops a study after an error that would make every further run fail."""

from collections import Counter

from trainables.storage.run_directory import RunResult

MAX_FAILURES = 5


class CircuitBreaker:
    """Sets `stop_reason` after MAX_FAILURES failures of a method that has finished no run."""

    def __init__(self) -> None:
        self.stop_reason: str | None = None
        self._failure_counts: Counter[str] = Counter()  # by method
        self._verified_methods: set[str] = set()

    def has_finished_run(self, method: str) -> bool:
        return method in self._verified_methods

    def record_result(self, method: str, result: RunResult, *, is_out_of_memory: bool = False) -> None:
        """An out-of-memory failure is not counted, because it depends on the run's settings."""
        if result.is_final:
            self._verified_methods.add(method)
        elif result.status == "failed" and not is_out_of_memory and method not in self._verified_methods:
            self._failure_counts[method] += 1
            if self._failure_counts[method] >= MAX_FAILURES:
                self.stop_reason = (
                    f"{MAX_FAILURES} runs of {method} failed, and none has finished, so the study stopped.\n"
                    f"{result.error}"
                )
