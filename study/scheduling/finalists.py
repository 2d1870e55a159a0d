"""Ranks the trials of a search by their first seed, to decide which of them train the other seeds."""

from collections.abc import Sequence

from study.scheduling.job_queue import Job
from study.scheduling.trial import Trial, TrialStatus, sort_by_rung_score
from study.search.pruner import BUDGET_FRACTION, PruningBudget, RungLevel


class FinalistRanking:
    """A snapshot of the competition for the other seeds. A protected trial gets them anyway, so it is not ranked."""

    def __init__(
        self,
        trials: Sequence[Trial],
        remaining_trial_count: int,
        budget: PruningBudget,
        promotion_count: int,
        seed_count: int,
    ) -> None:
        """`remaining_trial_count` trials are not proposed yet. `promotion_count` are promoted from the first rung."""
        self._trials, self._budget, self._seed_count = trials, budget, seed_count
        self._trial_count = len(trials) + remaining_trial_count
        candidates = [
            trial
            for trial in trials
            if not trial.proposal.is_protected and (not trial.has_ended or trial.state.status is TrialStatus.COMPLETE)
        ]
        # The finalists of an earlier, smaller budget are ranked too. One that diverges or fails is not.
        self.ranked_trials = sort_by_rung_score(
            (trial for trial in candidates if RungLevel.ONE_SEED in trial.rung_scores), RungLevel.ONE_SEED
        )
        unranked_levels = [
            trial.state.level
            for trial in candidates
            if RungLevel.ONE_SEED not in trial.rung_scores and trial.state.level < RungLevel.ALL_SEEDS
        ]
        self.undecided_count = remaining_trial_count + len(unranked_levels)  # trials that may yet enter the ranking
        self.finalist_count = budget.count_finalists(self._trial_count, promotion_count)
        max_promotion_count = promotion_count + remaining_trial_count + unranked_levels.count(RungLevel.PARTIAL_RUN)
        max_promotion_count = int(max(promotion_count, min(max_promotion_count, budget.promotion_limit)))
        self._possible_promotion_counts = range(promotion_count, max_promotion_count + 1)

    @property
    def leading_trials(self) -> list[Trial]:
        """The finalists, if no undecided trial outranks them."""
        return self.ranked_trials[: self.finalist_count]

    def count_future_finalists(self) -> int:
        """Return how many more trials can become finalists, unless one has to be replaced."""
        return min(self.finalist_count, self.undecided_count + sum(trial.is_pending for trial in self.leading_trials))

    def count_future_speculative_trials(self) -> int:
        """Return how many more trials can get speculative jobs."""
        started_count = sum(bool(trial.speculative_jobs) for trial in self._trials)
        return max(0, self.finalist_count - started_count) if self.undecided_count else 0

    def select_speculative_trial(self) -> Trial | None:
        """Return a likely finalist that has a seed to train on an idle slot, if the budget allows one more run."""
        # In a random order of trials, this is the expected number of finalists among the decided ones.
        likely_count = self.finalist_count * (self._trial_count - self.undecided_count) // self._trial_count
        for trial in self.ranked_trials[:likely_count]:
            job_count = len(trial.configurations) * (self._seed_count - 1)
            is_allowed = trial.speculative_jobs or self.count_future_speculative_trials()
            if trial.is_pending and len(trial.speculative_jobs) < job_count and is_allowed:
                return trial if self._is_speculation_within_budget(trial) else None
        return None

    def _is_speculation_within_budget(self, new_trial: Trial) -> bool:
        """Return whether the budget holds with one more job of `new_trial`, whichever trials become the finalists.

        Speculative jobs never reduce the number of finalists, so they cannot change the best trial.
        """
        budget, trial_count = self._budget, self._trial_count
        finalist_counts = {
            count: budget.count_finalists(trial_count, count) for count in self._possible_promotion_counts
        }
        run_counts = [budget.count_runs(trial_count, *counts, self._seed_count) for counts in finalist_counts.items()]
        certain_finalists = self.ranked_trials[: max(0, min(finalist_counts.values()) - self.undecided_count)]
        max_run_count = BUDGET_FRACTION * trial_count * self._seed_count
        if new_trial in certain_finalists or min(run_counts) > max_run_count:  # a small search exceeds it in any case
            return True
        job_count = 1 + sum(len(trial.speculative_jobs) for trial in self._trials if trial not in certain_finalists)
        return max(run_counts) + job_count / len(new_trial.configurations) <= max_run_count


def list_further_jobs(trial: Trial) -> list[Job]:
    """Return a job for each cell and each seed but the first, without adding their runs to the trial's entries."""
    return [
        Job(configuration, spec := configuration.build_run_spec(seed), spec.settings.steps)
        for seed in trial.entries[0].seeds[1:]
        for configuration in trial.configurations
    ]
