"""The interface to Optuna. A trial is one configuration, and its value is its mean score over the seeds."""

import bisect
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState, create_trial

from analysis.metadata import Proposer, infer_released_proposer
from search_spaces.sampling import sample_sobol_point
from study.config.merge import RawSettings
from study.planning.search_space import SearchSpace
from study.search.journal import (
    DIVERGENCE_KEY,
    PROPOSER_KEY,
    SCORE_KEY,
    get_latest_score,
    has_diverged,
    list_proposed_trials,
)
from study.search.memory import RememberedTrial
from study.search.pruner import RungLevel

STARTUP_TRIAL_COUNT = 8  # the scores that the model needs; until then, trials follow a Sobol sequence
MAX_SAMPLING_ATTEMPTS = 1000  # to find a configuration that has not been proposed
# The keys of a trial's user attributes in the journal.
_RUNG_KEY_PREFIX, _PROTECTED_KEY = "rung ", "is_protected"


def create_model_sampler(seed: int) -> optuna.samplers.BaseSampler:
    """Return the sampler that proposes a trial from the earlier scores. `TrialSampler` handles the start-up."""
    return optuna.samplers.TPESampler(seed=seed, n_startup_trials=0, multivariate=True, constant_liar=True)


class RungDecision(NamedTuple):
    """A trial's score at a rung, and whether it was promoted from there."""

    score: float
    is_promoted: bool


@dataclass(frozen=True, eq=False)
class Proposal:
    """The settings of one trial, and the rung decisions that the journal has for it."""

    index: int  # from 0, in this search
    settings: RawSettings
    number: int  # in Optuna's journal
    rung_decisions: dict[RungLevel, RungDecision]
    proposer: Proposer
    is_protected: bool  # it is never pruned: it is in `search.initial_trials`, or is the best remembered trial


class TrialSampler:
    """Proposes the trials of one search, and records their results in Optuna's storage."""

    def __init__(
        self,
        storage: optuna.storages.BaseStorage,
        name: str,
        space: SearchSpace,
        initial_settings: RawSettings,
        seed: int,
        get_identity: Callable[[RawSettings], Hashable],
        *,
        is_adaptive: bool,
        trial_limit: int | None = None,
        user_trials: Sequence[RawSettings] = (),
        remembered_trials: Sequence[RememberedTrial] = (),
        study_attributes: Mapping[str, Any] | None = None,
    ) -> None:
        """Load the trials that `storage` has for the study `name`, and add the protected trials that it is missing.

        Args:
            get_identity: Returns equal values for settings that give the same runs, and None for invalid settings.
            is_adaptive: Whether a model proposes the trials after the start-up. Otherwise all follow a Sobol sequence.
            trial_limit: `proposals` omits the stored trials past this count, unless they are protected.
            user_trials: The complete settings of each user-defined trial.
            remembered_trials: The trials of other searches that fit `space`, best first.
            study_attributes: Stored with a new study.
        """
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._study = optuna.create_study(storage=storage, study_name=name, direction="maximize", load_if_exists=True)
        self._storage, self._study_id = storage, storage.get_study_id_from_name(name)
        self._space, self._initial_settings, self._seed = space, initial_settings, seed
        self._get_identity, self._is_adaptive = get_identity, is_adaptive
        for key, value in (study_attributes or {}).items():
            if key not in self._study.user_attrs:
                self._study.set_user_attr(key, value)
        self.proposals: list[Proposal] = []
        self._running_trials: dict[int, optuna.Trial] = {}  # by `Proposal.number`
        # The model's data, by identity. Every trial with a score is COMPLETE here. In `_study`, the model would ignore
        # the scores of running trials, and rank every complete trial above every pruned one.
        self._observations: dict[Hashable, FrozenTrial] = {}
        if is_adaptive:
            for remembered in remembered_trials:
                self._record_observation(remembered.settings, remembered.score, is_diverged=remembered.score is None)
        self._sobol_index = len(self._observations)

        # A later trial with the same identity replaces an earlier one, at its index.
        trials = {get_identity(trial.params): trial for trial in list_proposed_trials(self._study, space)}
        trials.pop(None, None)
        protected_trials: list[tuple[RawSettings, Proposer]] = [(settings, "user") for settings in user_trials]
        is_finished = bool(trials) and len(trials) >= (trial_limit or 0)
        if remembered_trials and remembered_trials[0].score is not None and not is_finished:
            protected_trials.append((remembered_trials[0].settings, "model" if is_adaptive else "random"))
        protected_identities = self._add_protected_trials(trials, protected_trials)
        end_times = sorted(trial.datetime_complete for trial in trials.values() if trial.datetime_complete)
        for index, (identity, trial) in enumerate(trials.items()):
            is_protected = identity in protected_identities or _PROTECTED_KEY in trial.user_attrs
            if trial_limit is None or index < trial_limit or is_protected:
                if (proposer := trial.user_attrs.get(PROPOSER_KEY)) is None:
                    ended_count = bisect.bisect(end_times, trial.datetime_start) if trial.datetime_start else index
                    proposer = infer_released_proposer(index, ended_count, is_label_free=not is_adaptive)
                self._add_proposal(trial, proposer, is_protected=is_protected)

    @property
    def score_count(self) -> int:
        """The number of scores that the model has, including those of remembered and of running trials."""
        return sum(trial.value is not None for trial in self._observations.values())

    @property
    def is_next_proposal_blind(self) -> bool:
        """Whether the next trial would be proposed without the model."""
        return not (self._is_adaptive and self.proposals and self.score_count >= STARTUP_TRIAL_COUNT)

    def propose_trial(self) -> Proposal | None:
        """Return the next trial, or None if the space has no new configuration."""
        # With a fixed seed, the sampler would repeat its first points each time that the study is resumed.
        seed = int(np.random.default_rng([self._seed, len(self.proposals)]).integers(2**31))
        settings: RawSettings | None
        proposer: Proposer
        if not self.proposals and self._get_identity(self._initial_settings) is not None:
            return self._add_proposal(self._store_trial(self._initial_settings, "default"), "default")
        if self.is_next_proposal_blind:
            settings, proposer = sample_sobol_point(self._space, self._seed, self._sobol_index), "random"
        else:
            settings, proposer = self._sample_with_model(seed), "model"
        if not self._is_unused(settings):
            settings, proposer = self._sample_unused_settings(seed), "random"
        return None if settings is None else self._add_proposal(self._store_trial(settings, proposer), proposer)

    def record_rung(self, proposal: Proposal, rung: RungLevel, decision: RungDecision) -> None:
        """Store `decision` as one journal record, so that a resumed search does not decide it again."""
        proposal.rung_decisions[rung] = decision
        if trial := self._running_trials.get(proposal.number):
            trial.set_user_attr(f"{_RUNG_KEY_PREFIX}{rung.value}", list(decision))
            trial.report(decision.score, rung.value)

    def report_score(self, proposal: Proposal, score: float) -> None:
        """Store the latest score of an unfinished trial. The model uses it from the next proposal on."""
        if trial := self._running_trials.get(proposal.number):
            if trial.user_attrs.get(SCORE_KEY) != score:
                trial.set_user_attr(SCORE_KEY, score)
            self._record_observation(proposal.settings, score)

    def complete_trial(self, proposal: Proposal, score: float) -> None:
        if trial := self._running_trials.pop(proposal.number, None):
            self._study.tell(trial, score)
            self._record_observation(proposal.settings, score)

    def prune_trial(self, proposal: Proposal, score: float | None) -> None:
        """`score` is that of the trial's last rung, or None if it diverged.

        A diverged trial is told as PRUNED, because TPE ignores FAIL trials and would propose that region again.
        """
        if score is not None:
            self.report_score(proposal, score)
        if trial := self._running_trials.pop(proposal.number, None):
            if score is None:
                trial.set_user_attr(DIVERGENCE_KEY, "diverged")
                self._record_observation(proposal.settings, None, is_diverged=True)
            self._study.tell(trial, state=TrialState.PRUNED)

    def _add_protected_trials(
        self, trials: dict[Hashable, FrozenTrial], protected_trials: list[tuple[RawSettings, Proposer]]
    ) -> set[Hashable]:
        """Add `protected_trials` to the journal and to `trials`, after the defaults, and return their identities.

        A stored trial with the same identity is replaced if it was pruned, or still could be.
        """
        identities = {self._get_identity(settings) for settings, _ in protected_trials} - {None}
        if not identities:
            return identities
        for settings, proposer in [(self._initial_settings, "default"), *protected_trials]:
            identity = self._get_identity(settings)
            is_protected, stored = identity in identities, trials.get(identity)
            if stored is None:
                is_missing = identity is not None
            else:
                is_final = stored.state is TrialState.COMPLETE or has_diverged(stored)
                is_missing = is_protected and not is_final and _PROTECTED_KEY not in stored.user_attrs
            if is_missing:
                trials[identity] = self._store_trial(settings, proposer, is_protected=is_protected)
        return identities

    def _store_trial(self, settings: RawSettings, proposer: str, *, is_protected: bool = False) -> FrozenTrial:
        """Write a running trial as one journal record, so that an interruption cannot leave a part of it."""
        attributes: dict[str, Any] = {PROPOSER_KEY: proposer}
        if is_protected:
            attributes[_PROTECTED_KEY] = True
        template = create_trial(
            state=TrialState.RUNNING, params=settings, distributions=self._space, user_attrs=attributes
        )
        return self._storage.get_trial(self._storage.create_new_trial(self._study_id, template))

    def _add_proposal(self, trial: FrozenTrial, proposer: Proposer, *, is_protected: bool = False) -> Proposal:
        settings = {name: trial.params[name] for name in self._space}
        if not trial.state.is_finished():
            self._running_trials[trial.number] = optuna.Trial(self._study, trial._trial_id)
        self._record_observation(settings, get_latest_score(trial), is_diverged=has_diverged(trial))
        self._sobol_index += proposer == "random"
        rung_decisions = {
            RungLevel(int(key.removeprefix(_RUNG_KEY_PREFIX))): RungDecision(*value)
            for key, value in trial.user_attrs.items()
            if key.startswith(_RUNG_KEY_PREFIX)
        }
        proposal = Proposal(len(self.proposals), settings, trial.number, rung_decisions, proposer, is_protected)
        self.proposals.append(proposal)
        return proposal

    def _record_observation(self, settings: RawSettings, score: float | None, *, is_diverged: bool = False) -> None:
        """A trial with no score yet is RUNNING, so that the model proposes no other trial near it."""
        identity = self._get_identity(settings)
        state = TrialState.PRUNED if is_diverged else TrialState.RUNNING if score is None else TrialState.COMPLETE
        if state is not TrialState.RUNNING or identity not in self._observations:  # keep a remembered score
            self._observations[identity] = create_trial(
                state=state, value=score, params=settings, distributions=self._space
            )

    def _is_unused(self, settings: RawSettings) -> bool:
        """Return whether `settings` is valid, and differs from every trial of this search and every remembered one."""
        identity = self._get_identity(settings)
        return identity is not None and identity not in self._observations

    def _sample_with_model(self, seed: int) -> RawSettings:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            model_study = optuna.create_study(direction="maximize", sampler=create_model_sampler(seed))
            model_study.add_trials(self._observations.values())
            return model_study.ask(self._space).params

    def _sample_unused_settings(self, seed: int) -> RawSettings | None:
        random_study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        samples = (random_study.ask(self._space).params for _ in range(MAX_SAMPLING_ATTEMPTS))
        return next(filter(self._is_unused, samples), None)
