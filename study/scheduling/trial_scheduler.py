"""The state of one search: its budget, the rung of each trial, and its best trial."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from optuna.storages import BaseStorage

from analysis.ranking import Candidate, select_best_candidate
from study.planning.configuration import Configuration
from study.scheduling.entries import create_entry, create_jobs
from study.scheduling.finalists import FinalistRanking, list_further_jobs
from study.scheduling.job_queue import Job
from study.scheduling.trial import RungState, Trial, TrialStatus, sort_by_rung_score
from study.scoring.scorer import ScoredRun
from study.search.groups import SearchGroup
from study.search.pruner import PruningBudget, Rung, RungLevel, compute_first_rung_fraction, compute_first_rung_step
from study.search.sampler import STARTUP_TRIAL_COUNT, Proposal, RungDecision
from study.storage.manifest import ManifestEntry

RECENT_TRIAL_COUNT = 6  # of the trials that time estimates extrapolate from
MAX_FAILED_TRIALS = 10  # ends a search whose only budget is `hours`, of which a failed trial uses none
SCORES_PER_UNSCORED_TRIAL = 2  # the model needs this many scores for each of its trials that has no score yet


class TrialScheduler:
    """A state machine for one search. Its caller runs the jobs in a trial's `state`, and passes in their results."""

    def __init__(self, group: SearchGroup, storage: BaseStorage) -> None:
        """Restore the trials in `storage`. Each is TRAINING until the caller has passed in its stored results."""
        config = group.plan.config.search
        assert config
        self.group, self._config = group, config
        self._sampler = group.create_sampler(storage)
        self.has_early_stopping = config.early_stopping and not group.is_label_free
        self._has_finalists = self.has_early_stopping and config.seeds > 1
        specs = [cell.base.build_run_spec(0) for cell in group.cells]
        self._first_rung_fraction = max(map(compute_first_rung_fraction, specs))
        step_counts = [spec.settings.steps for spec in specs]
        self._budget = PruningBudget(
            config.trial_limit and int(min(config.trial_limit, group.size)),
            max(compute_first_rung_step(self._first_rung_fraction, steps) / steps for steps in step_counts),
        )
        self._first_rung = Rung(self._budget.promotion_fraction, self._budget.promotion_limit)
        self.trials: list[Trial] = []
        self.best_trial: Trial | None = None
        self.is_finished = False  # `best_trial` is final
        self._ended_count = self._failed_count = 0
        self._is_exhausted = False  # it proposes no more trials, whatever its budget
        _discard_decisions_without_finalist(self._sampler.proposals)
        for proposal in self._sampler.proposals:
            self._add_trial(proposal)

    @property
    def budget_fraction(self) -> float:
        """The fraction of the budget that is used or reserved. The search proposes trials while it is below 1."""
        hours_fraction = self._count_committed_seconds() / 3600 / self._config.hours if self._config.hours else 0
        trials_fraction = len(self.trials) / (self._config.trial_limit or math.inf)
        return max(float(self._is_exhausted), trials_fraction, hours_fraction)

    @property
    def can_start_trial(self) -> bool:
        """Whether there is budget for a trial, and the sampler has enough scores to propose it now."""
        if self.budget_fraction >= 1:
            return False
        if self.group.is_label_free:  # its proposals depend on no score
            return True
        score_count = self._sampler.score_count
        if self._sampler.is_next_proposal_blind:
            limit = STARTUP_TRIAL_COUNT - score_count
        else:
            limit = score_count // SCORES_PER_UNSCORED_TRIAL
        return sum(trial.is_training and not trial.rung_scores for trial in self.trials) < max(1, limit)

    @property
    def is_training_finished(self) -> bool:
        return self._ended_count == len(self.trials) and self.budget_fraction >= 1

    def get_priority(self) -> tuple[float, int]:
        """Return a sort key that is lowest for the search with the least progress, counting its training trials."""
        if self._config.hours is not None and (timed_count := sum(not trial.is_training for trial in self.trials)):
            return self.budget_fraction * (len(self.trials) / timed_count), len(self.trials)
        return self.budget_fraction, len(self.trials)

    def start_trial(self) -> Trial | None:
        """Return a new trial, or None if the space has no new configuration."""
        if proposal := self._sampler.propose_trial():
            return self._add_trial(proposal)
        self._is_exhausted = True
        return None

    def start_speculative_job(self) -> Job | None:
        """Return a further seed of a likely finalist, for a slot that has no other job."""
        if not self._has_finalists or self._config.hours or self.is_finished:
            return None
        if (trial := self._rank_trials(self.count_remaining_trials()).select_speculative_trial()) is None:
            return None
        trial.speculative_jobs.append(list_further_jobs(trial)[len(trial.speculative_jobs)])
        return trial.speculative_jobs[-1]

    def handle_rung_results(self, trial: Trial, scored_runs: Sequence[ScoredRun]) -> None:
        """Promote or end `trial`, or make it wait. `scored_runs` has the result of each job in its `state`."""
        level, jobs = trial.state.level, trial.state.jobs
        results = {job.run: scored_run.result for job, scored_run in zip(jobs, scored_runs, strict=True)}
        trial.train_seconds = sum(result.train_seconds for result in results.values())
        statuses = {result.status for result in results.values()}
        score = _compute_mean_select_score(jobs, scored_runs)

        decision = trial.proposal.rung_decisions.get(level)
        if decision and not decision.is_promoted:  # an earlier `study run` pruned it here
            self._prune_trial(trial, decision.score)
        elif "diverged" in statuses:
            self._prune_trial(trial, None)
        elif "failed" in statuses:
            self._failed_count += 1
            self._is_exhausted |= self._config.trial_limit is None and self._failed_count >= MAX_FAILED_TRIALS
            self._end_trial(trial, TrialStatus.FAILED)
        elif level is RungLevel.ALL_SEEDS:
            self._end_trial(trial, TrialStatus.COMPLETE)
            if score is not None and not self.group.is_label_free:
                self._record_final_score(trial, score)
        elif score is None:  # the metric is undefined on the select part
            self._enter_rung(trial, self._get_next_level(level))
        else:
            self._handle_rung_score(trial, decision.score if decision else score)

    def decide_pending_trials(self) -> list[Trial]:
        """Promote or prune pending trials whose decision is due, and return them. Call it until it returns none."""
        if not (pending_trials := [trial for trial in self.trials if trial.is_pending]):
            return []
        if first_rung_trials := [trial for trial in pending_trials if trial.state.level is RungLevel.PARTIAL_RUN]:
            best_trial, *other_trials = sort_by_rung_score(first_rung_trials, RungLevel.PARTIAL_RUN)
            if other_trials:
                return self._decide_trials(other_trials, is_promoted=False)
            is_score_expected = self.budget_fraction < 1 or any(
                trial.is_training and trial.state.level is RungLevel.PARTIAL_RUN for trial in self.trials
            )
            return [] if is_score_expected else self._decide_trials([best_trial], is_promoted=True)
        if self.budget_fraction < 1 or (ranking := self._rank_trials(0)).undecided_count:
            return []
        if new_finalists := [trial for trial in ranking.leading_trials if trial.is_pending]:
            return self._decide_trials(new_finalists, is_promoted=True)
        if any(trial.is_training for trial in ranking.leading_trials):  # the next trial may have to replace it
            return []
        return self._decide_trials(pending_trials, is_promoted=False)

    def finish_search(self) -> None:
        """Make `best_trial` final. In a label-free search, the trials' entries must have their scores by now."""
        if self.group.is_label_free:
            for trial in self.trials:
                if (score := _compute_mean_label_free_score(trial.entries)) is not None:
                    self._record_final_score(trial, score)
            if len(self.trials) == 1 and self.trials[0].state.status is TrialStatus.COMPLETE:
                self.best_trial = self.trials[0]  # a pool of one configuration has no `consensus` score
        self.is_finished = True

    def count_remaining_trials(self) -> int:
        """Return how many more trials it will propose. With a budget of `hours`, this is an estimate."""
        if (fraction := self.budget_fraction) >= 1:
            return 0
        if fraction == 0:
            return self._config.trial_limit or 1
        return math.ceil(len(self.trials) * (1 / fraction - 1) - 1e-9)

    def count_unscheduled_runs(self) -> int:
        """Return an upper bound of each cell's trial runs that have no job yet, unless a finalist is replaced."""
        remaining_count, seed_count = self.count_remaining_trials(), self._config.seeds
        if not self._has_finalists:
            return remaining_count * seed_count
        ranking = self._rank_trials(remaining_count)
        trial_count = ranking.count_future_finalists() + len(self._list_future_protected_finalists())
        if not self._config.hours:
            trial_count += ranking.count_future_speculative_trials()
        candidate_count = sum(not trial.has_ended and trial.state.level < RungLevel.ALL_SEEDS for trial in self.trials)
        return remaining_count + min(trial_count, remaining_count + candidate_count) * (seed_count - 1)

    def estimate_future_runs(self) -> list[tuple[Configuration, float]]:
        """Return the expected training that is not queued yet, in units of complete runs."""
        remaining_count, seed_count = self.count_remaining_trials(), self._config.seeds
        runs_per_trial: float = seed_count
        trial_runs: list[tuple[Trial, float]] = []
        sampled_runs = 0.0  # of the trials that are not known yet
        if self.has_early_stopping:
            fraction, promotion_fraction = self._budget.first_rung_fraction, self._budget.promotion_fraction
            runs_per_trial = fraction + promotion_fraction * (1 - fraction)
            trial_runs += [
                (trial, (1 if trial.is_pending or trial.proposal.is_protected else promotion_fraction) * (1 - fraction))
                for trial in self.trials
                if not trial.has_ended and trial.state.level is RungLevel.PARTIAL_RUN
            ]
        if self._has_finalists:
            ranking = self._rank_trials(remaining_count)
            leading_trials = [trial for trial in ranking.leading_trials if trial.is_pending]
            sampled_runs = (ranking.count_future_finalists() - len(leading_trials)) * (seed_count - 1)
            trial_runs += [
                (trial, seed_count - 1 - len(trial.speculative_jobs) / len(trial.configurations))
                for trial in leading_trials + self._list_future_protected_finalists()
            ]
        # The model tends to stay with one batch size, so the latest trials are a sample of the future ones.
        samples = [[cell.base for cell in self.group.cells]]
        samples += [trial.configurations for trial in self.trials[-RECENT_TRIAL_COUNT:]]
        runs_per_sample = (sampled_runs + remaining_count * runs_per_trial) / len(samples)
        return [(configuration, runs_per_sample) for sample in samples for configuration in sample] + [
            (configuration, run_count) for trial, run_count in trial_runs for configuration in trial.configurations
        ]

    def _rank_trials(self, remaining_trial_count: int) -> FinalistRanking:
        promotion_count, seed_count = self._first_rung.promotion_count, self._config.seeds
        return FinalistRanking(self.trials, remaining_trial_count, self._budget, promotion_count, seed_count)

    def _list_future_protected_finalists(self) -> list[Trial]:
        return [
            trial
            for trial in self.trials
            if trial.proposal.is_protected and trial.is_training and trial.state.level < RungLevel.ALL_SEEDS
        ]

    def _count_committed_seconds(self) -> float:
        """Return the training time so far, plus the time that is reserved for the other seeds of the leading trials.

        A finalist counts with its reserved time even if it was faster, so that a used budget stays used.
        """
        leading_trials = self._rank_trials(0).leading_trials if self._has_finalists else []
        return sum(
            max(trial.train_seconds, trial.first_seed_seconds * self._config.seeds)
            if trial.state.level is RungLevel.ALL_SEEDS or trial in leading_trials
            else trial.train_seconds
            for trial in self.trials
        )

    def _add_trial(self, proposal: Proposal) -> Trial:
        configurations = self.group.build_configurations(proposal.settings)
        entries = [
            replace(create_entry(cell, "search", configuration, self._config.seed_list), trial=proposal.index)
            for cell, configuration in zip(self.group.cells, configurations, strict=True)
        ]
        self.trials.append(trial := Trial(proposal, configurations, entries))
        self._is_exhausted |= len(self.trials) >= self.group.size
        level = RungLevel.PARTIAL_RUN if self.has_early_stopping else RungLevel.ALL_SEEDS
        if decision := proposal.rung_decisions.get(RungLevel.PARTIAL_RUN):
            self._record_first_rung_score(trial, decision.score)
            if decision.is_promoted:
                self._first_rung.promotion_count += not proposal.is_protected
                level = self._get_next_level(level)
        self._enter_rung(trial, level)
        return trial

    def _enter_rung(self, trial: Trial, level: RungLevel) -> None:
        seeds = self._config.seed_list if level is RungLevel.ALL_SEEDS else self._config.seed_list[:1]
        jobs = []
        for entry, configuration in zip(trial.entries, trial.configurations, strict=True):
            until = None
            if level is RungLevel.PARTIAL_RUN:
                until = compute_first_rung_step(self._first_rung_fraction, configuration.values["steps"])
            jobs += create_jobs(entry, configuration, seeds, until)
        if level is RungLevel.PARTIAL_RUN and level in trial.rung_scores:  # the journal has its score at that step
            jobs = [replace(job, accepts_later_step=True) for job in jobs]
        trial.state = RungState(level, jobs)

    def _get_next_level(self, level: RungLevel) -> RungLevel:
        return RungLevel.ONE_SEED if level is RungLevel.PARTIAL_RUN and self._has_finalists else RungLevel.ALL_SEEDS

    def _handle_rung_score(self, trial: Trial, score: float) -> None:
        level, rung = trial.state.level, self._first_rung
        self._sampler.report_score(trial.proposal, score)
        if level is RungLevel.PARTIAL_RUN:
            is_promoted = rung.is_promotable(score)
            # If only the reserved promotion is left, the best trial so far waits for it.
            should_defer = rung.is_best(score) and rung.promotion_count >= rung.promotion_limit - 1
            self._record_first_rung_score(trial, score)
        else:
            is_promoted, should_defer = level in trial.proposal.rung_decisions, True
            trial.rung_scores[level], trial.first_seed_seconds = score, trial.train_seconds
        if is_promoted or trial.proposal.is_protected:
            self._decide_trials([trial], is_promoted=True)
        elif should_defer:
            trial.state = replace(trial.state, status=TrialStatus.PENDING)
        else:
            self._decide_trials([trial], is_promoted=False)

    def _record_first_rung_score(self, trial: Trial, score: float) -> None:
        self._first_rung.record_score(score)
        trial.rung_scores[RungLevel.PARTIAL_RUN] = score
        for entry in trial.entries:
            entry.first_rung_score = score

    def _decide_trials(self, trials: list[Trial], *, is_promoted: bool) -> list[Trial]:
        """Promote or prune each trial at its current rung, and return `trials`."""
        for trial in trials:
            level, score = trial.state.level, trial.rung_scores[trial.state.level]
            if level not in trial.proposal.rung_decisions:
                self._sampler.record_rung(trial.proposal, level, RungDecision(score, is_promoted))
            if is_promoted:
                self._first_rung.promotion_count += level is RungLevel.PARTIAL_RUN and not trial.proposal.is_protected
                self._enter_rung(trial, self._get_next_level(level))
            else:
                self._prune_trial(trial, score)
        return trials

    def _prune_trial(self, trial: Trial, score: float | None) -> None:
        """`score` is None if the trial diverged."""
        self._sampler.prune_trial(trial.proposal, score)
        for entry in trial.entries:
            entry.stopped = True
        self._end_trial(trial, TrialStatus.DIVERGED if score is None else TrialStatus.PRUNED)

    def _end_trial(self, trial: Trial, status: TrialStatus) -> None:
        trial.state = replace(trial.state, status=status)
        self._ended_count += 1

    def _record_final_score(self, trial: Trial, score: float) -> None:
        trial.score = score
        self._sampler.complete_trial(trial.proposal, score)
        candidates = map(_build_candidate, [self.best_trial or trial, trial])
        self.best_trial = self.trials[select_best_candidate(candidates).index]


def _discard_decisions_without_finalist(proposals: Sequence[Proposal]) -> None:
    """If a lowered budget excludes every finalist, make the trials that lost to them candidates again, in memory."""
    decisions = (proposal.rung_decisions.get(RungLevel.ONE_SEED) for proposal in proposals if not proposal.is_protected)
    if not any(decision and decision.is_promoted for decision in decisions):
        for proposal in proposals:
            if not proposal.is_protected:
                proposal.rung_decisions.pop(RungLevel.ONE_SEED, None)


def _build_candidate(trial: Trial) -> Candidate:
    """All trials of a search have the same cells, so only the score and the index affect their ranking."""
    index = trial.proposal.index
    return Candidate(
        task="", variant="", cell=0, phase="search", identity="", score=trial.score, trial=index, index=index
    )


def _compute_mean_select_score(jobs: Sequence[Job], scored_runs: Sequence[ScoredRun]) -> float | None:
    """Return None unless every run has its metric on the select part."""
    scores = []
    for job, scored_run in zip(jobs, scored_runs, strict=True):
        if (score := scored_run.scores.get(f"select_{job.configuration.metric}")) is None:
            return None
        scores.append(score)
    return statistics.fmean(scores)


def _compute_mean_label_free_score(entries: Sequence[ManifestEntry]) -> float | None:
    """Return None unless every seed of every entry has a score."""
    if any(len(entry.label_free) < len(entry.seeds) for entry in entries):
        return None
    return statistics.fmean(score for entry in entries for score in entry.label_free.values())
