"""Decides which runs keep their weights: the first reported seed of each configuration that would be exported."""

from collections import Counter

from analysis.ranking import Candidate, select_best_candidate


class WeightRetentionPolicy:
    """A reference count for each run's weights. A candidate has a reference until a better one is ranked."""

    def __init__(self) -> None:
        self._reference_counts: Counter[str] = Counter()  # by run hash
        self._best: dict[tuple[str, str], tuple[Candidate, str]] = {}  # with its run, by task and variant
        self._discarded_runs: set[str] = set()

    def should_retain(self, run: str) -> bool:
        return self._reference_counts[run] > 0

    def add_reference(self, run: str) -> None:
        self._reference_counts[run] += 1

    def remove_reference(self, run: str) -> None:
        self._reference_counts[run] -= 1
        self.discard_unreferenced(run)

    def retain_best(self, candidate: Candidate | None, run: str) -> None:
        """Compare `candidate` with the best of its task and variant, and remove the reference of the lower-ranked.

        A candidate with no score keeps the reference to its `run`.
        """
        if candidate is None or candidate.score is None:
            return
        key = candidate.task, candidate.variant
        if key not in self._best:
            self._best[key] = candidate, run
            return
        previous_best, previous_run = self._best[key]
        if select_best_candidate([previous_best, candidate]) is candidate:
            self._best[key] = candidate, run
            self.remove_reference(previous_run)
        else:
            self.remove_reference(run)

    def discard_unreferenced(self, run: str) -> None:
        """Include `run` in the next result of `pop_discarded_runs`, unless it has a reference by then."""
        self._discarded_runs.add(run)

    def pop_discarded_runs(self) -> set[str]:
        runs, self._discarded_runs = self._discarded_runs, set()
        return {run for run in runs if not self.should_retain(run)}
