"""Groups the cells that share a search, and computes the fingerprint that identifies it in the journal."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

from optuna.distributions import CategoricalDistribution, distribution_to_json
from optuna.storages import BaseStorage

from search_spaces.built_in import restore_released_ranges
from search_spaces.sampling import find_nearest_value
from study.config.merge import TASK_SETTINGS, RawSettings
from study.planning.configuration import Configuration
from study.planning.initial_trials import find_value_outside
from study.planning.method_spaces import group_searched_cells
from study.planning.plan import Cell, Plan
from study.planning.search_space import SearchSpace
from study.search.memory import SPECIFIED_SETTINGS_KEY, RememberedTrial, find_remembered_trials, read_stored_searches
from study.search.sampler import TrialSampler
from study.storage.manifest import ScoringConfig
from trainables.errors import InputError
from trainables.storage.digests import compute_digest


@dataclass(frozen=True, eq=False)
class SearchGroup:
    """The cells of one search. Each trial is trained in all of them, and scored by its mean."""

    plan: Plan
    cells: list[Cell]
    has_released_ranges: bool = False  # its built-in ranges are those of release 0.1.0
    remembered_trials: list[RememberedTrial] = field(default_factory=list)  # best first

    @cached_property
    def space(self) -> SearchSpace:
        """The union of the cells' ranges. If their choices differ, as with a small domain, it has the fewest."""
        space: SearchSpace = {}
        for name, distribution in (pair for cell in self.cells for pair in cell.space.items()):
            earlier = space.setdefault(name, distribution)
            if isinstance(earlier, CategoricalDistribution) and isinstance(distribution, CategoricalDistribution):
                space[name] = min(earlier, distribution, key=lambda categorical: len(categorical.choices))
        return restore_released_ranges(space) if self.has_released_ranges else space

    @cached_property
    def initial_settings(self) -> RawSettings:
        """The first trial: the specified or default value of each setting, or the nearest value in its range."""
        values: RawSettings = {}
        for cell in reversed(self.cells):
            values |= cell.base.input_values
        return {name: find_nearest_value(distribution, values.get(name)) for name, distribution in self.space.items()}

    @cached_property
    def user_trials(self) -> list[RawSettings]:
        """The entries of `search.initial_trials` that are in the space, completed with `initial_settings`."""
        trials = []
        for cell_values in zip(*(cell.initial_trials for cell in self.cells), strict=True):
            values = {name: value for values in cell_values for name, value in values.items()}
            if values and not find_value_outside(self.space, values):
                trials.append(self.initial_settings | values)
        return trials

    @cached_property
    def size(self) -> float:
        """The number of points in the space, which is infinite unless every range is categorical."""
        return math.prod(
            len(distribution.choices) if isinstance(distribution, CategoricalDistribution) else math.inf
            for distribution in self.space.values()
        )

    @property
    def is_label_free(self) -> bool:
        return self.plan.is_label_free

    def build_configurations(self, settings: RawSettings) -> list[Configuration]:
        return [self.plan.resolve_configuration(cell, settings) for cell in self.cells]

    def get_identity(self, settings: RawSettings) -> tuple[tuple[str, ScoringConfig], ...] | None:
        """Return a value that is equal for duplicate trials, or None if `settings` is an invalid combination."""
        try:
            return tuple(configuration.identity for configuration in self.build_configurations(settings))
        except InputError:
            return None

    def create_sampler(self, storage: BaseStorage) -> TrialSampler:
        search = self.plan.config.search
        assert search
        specified_settings = {
            name: value
            for name, value in self.cells[0].base.raw_settings.items()
            if name not in (*TASK_SETTINGS, "method", "weights")
        }
        return TrialSampler(
            storage,
            self.fingerprint,
            self.space,
            self.initial_settings,
            search.sampler_seed,
            self.get_identity,
            is_adaptive=not self.is_label_free,
            trial_limit=search.trial_limit,
            user_trials=self.user_trials,
            remembered_trials=self.remembered_trials,
            study_attributes={SPECIFIED_SETTINGS_KEY: specified_settings},
        )

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all inputs of the trials and their scores, except the budget. A change starts a new search."""
        return self.compute_fingerprint(self.space, self.initial_settings)

    def compute_fingerprint(self, space: SearchSpace, first_trial: RawSettings) -> str:
        """Return the fingerprint of a search of these cells over `space`."""
        search = self.plan.config.search
        assert search

        def compute_cell_digest(first: Configuration) -> str:
            # These decide how other settings follow from a trial's, such as whether `lr` scales with `batch_size`.
            rules = [first.values["images_seen"], first.values["lr_scaling"], "margin" in first.raw_settings]
            scoring = (
                first.task.label_free_metric
                if self.is_label_free
                else [first.metric, first.scoring.ground_truth_digest]
            )
            return compute_digest([first.build_run_spec(0).hash, rules, scoring, first.scoring.threshold])

        # A categorical choice can activate fixed settings that the first trial does not use.
        choice_runs = {
            run
            for name, distribution in space.items()
            if isinstance(distribution, CategoricalDistribution)
            for value in distribution.choices
            for run, _ in self.get_identity(first_trial | {name: value}) or ()
        }
        return compute_digest(
            {
                "choices": sorted(choice_runs),
                "cells": sorted(set(map(compute_cell_digest, self.build_configurations(first_trial)))),
                "space": {name: distribution_to_json(distribution) for name, distribution in space.items()},
                "rules": [search.seeds, search.sampler_seed, search.early_stopping and not self.is_label_free],
            }
        )


def build_search_groups(plan: Plan, storage: BaseStorage | None = None) -> list[SearchGroup]:
    """Return the plan's searches, each with the trials that it remembers from the earlier searches in `storage`."""
    stored_searches = {search.fingerprint: search for search in read_stored_searches(storage)} if storage else {}
    groups = []
    for group in _group_cells(plan):
        released_group = replace(group, has_released_ranges=True)
        is_released = (
            released_group.space != group.space
            and released_group.user_trials == group.user_trials
            and group.fingerprint not in stored_searches
            and (stored := stored_searches.get(released_group.fingerprint)) is not None
            and stored.is_released
        )
        groups.append(released_group if is_released else group)
    for group in groups:  # if concurrent searches remembered each other, resuming a study would change them
        stored_searches.pop(group.fingerprint, None)
    for group in groups:
        group.remembered_trials.extend(find_remembered_trials(group, stored_searches.values()))
    return groups


def _group_cells(plan: Plan) -> list[SearchGroup]:
    """Group the cells that differ only on the `search.across` axes, or in settings that their method does not use."""
    if plan.config.search is None:
        return []
    cells_by_fingerprint: dict[str, list[Cell]] = {}
    for cells in group_searched_cells(plan.config.search, plan.cells).values():
        cells_by_fingerprint.setdefault(SearchGroup(plan, cells).fingerprint, []).extend(cells)
    return [SearchGroup(plan, cells) for cells in cells_by_fingerprint.values()]
