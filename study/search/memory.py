"""Finds the trials of earlier searches that fit a search, after a range was changed or a setting added or removed."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import optuna
from optuna.trial import FrozenTrial, TrialState

from search_spaces.sampling import is_in_range
from study.config.merge import RawSettings
from study.planning.search_space import SearchSpace
from study.search.journal import PROPOSER_KEY, get_latest_score, has_diverged, list_proposed_trials
from trainables.errors import InputError

if TYPE_CHECKING:
    from study.search.groups import SearchGroup

SPECIFIED_SETTINGS_KEY = "specified_settings"  # of a study's user attributes in the journal


@dataclass(frozen=True)
class StoredSearch:
    """A search in the journal that has at least one trial."""

    fingerprint: str
    space: SearchSpace
    specified_settings: RawSettings  # by its study file; release 0.1.0 did not store them
    trials: list[FrozenTrial]

    @property
    def is_released(self) -> bool:
        """Whether release 0.1.0 started it."""
        return PROPOSER_KEY not in self.trials[0].user_attrs


@dataclass(frozen=True)
class RememberedTrial:
    """A trial of another search, expressed in the current space."""

    settings: RawSettings
    score: float | None  # None if it diverged
    is_complete: bool  # its score is the mean over all seeds


def read_stored_searches(storage: optuna.storages.BaseStorage) -> list[StoredSearch]:
    searches = []
    for name in optuna.get_all_study_names(storage):
        study = optuna.load_study(study_name=name, storage=storage)
        space = max((trial.distributions for trial in study.get_trials(deepcopy=False)), key=len, default={})
        if space and (trials := list_proposed_trials(study, space)):
            searches.append(StoredSearch(name, space, study.user_attrs.get(SPECIFIED_SETTINGS_KEY, {}), trials))
    return searches


def find_remembered_trials(group: "SearchGroup", stored_searches: Iterable[StoredSearch]) -> list[RememberedTrial]:
    """Return the distinct stored trials that are points of the group's space: complete ones first, then by score."""
    trials = []
    fingerprints: dict[str, str | None] = {}  # the searches of a grid mostly have the same space and first trial
    for search in stored_searches:
        if (fixed_settings := _find_fixed_settings(group, search, fingerprints)) is None:
            continue
        for trial in search.trials:
            score = get_latest_score(trial)
            if score is None and not has_diverged(trial):
                continue
            if settings := _convert_settings(group, fixed_settings | trial.params):
                trials.append(RememberedTrial(settings, score, trial.state is TrialState.COMPLETE))
    trials.sort(key=lambda trial: (not trial.is_complete, trial.score is None, -(trial.score or 0)))
    trials_by_identity: dict[Hashable, RememberedTrial] = {}
    for remembered in trials:
        trials_by_identity.setdefault(group.get_identity(remembered.settings), remembered)
    return list(trials_by_identity.values())


def _find_fixed_settings(
    group: "SearchGroup", search: StoredSearch, fingerprints: dict[str, str | None]
) -> RawSettings | None:
    """Return the values that `search` had for the settings that only `group` searches. A None value is the default.

    Return None unless the group's cells reproduce the stored fingerprint with those values and the stored space. That
    proves that the two searches have the same method, data, fixed settings, scoring and search rules.
    """
    stored_values = {name: search.specified_settings.get(name) for name in group.space if name not in search.space}
    for fixed_settings in (stored_values, {}):  # for a search of release 0.1.0, also try the study file's values
        first_trial = fixed_settings | search.trials[0].params
        if (key := repr((search.space, first_trial))) not in fingerprints:
            try:
                fingerprints[key] = group.compute_fingerprint(search.space, first_trial)
            except InputError:
                fingerprints[key] = None
        if fingerprints[key] == search.fingerprint:
            return fixed_settings
    return None


def _convert_settings(group: "SearchGroup", stored_settings: RawSettings) -> RawSettings | None:
    """Return the point of the group's space that gives the same runs as `stored_settings`, if there is one."""
    if (identity := group.get_identity(stored_settings)) is None:
        return None
    values = dict(group.initial_settings)  # for the settings that the trial does not use
    for configuration in group.build_configurations(stored_settings):
        values |= configuration.input_values
    settings = {name: values[name] for name in group.space}
    is_in_space = all(is_in_range(group.space[name], value) for name, value in settings.items())
    return settings if is_in_space and group.get_identity(settings) == identity else None
