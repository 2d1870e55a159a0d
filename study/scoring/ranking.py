"""Builds the candidates of `analysis.ranking` from manifest entries and scored runs. It imports no pandas."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from analysis.metadata import SearchInfo, StudyMetadata, format_rounded_value
from analysis.metrics import LABEL_FREE_METRICS
from analysis.ranking import Candidate, is_candidate_phase, select_best_candidate
from study.scoring.scorer import ScoredRun
from study.storage.manifest import ManifestEntry, ScoringConfig


class Ranker:
    """Converts manifest entries to candidates, for the scheduler and for reports and exports."""

    def __init__(
        self, metadata: StudyMetadata, get_scored_run: Callable[[str, ScoringConfig], ScoredRun | None]
    ) -> None:
        """`get_scored_run` takes a run hash, and returns None if that run has no result."""
        self._metadata, self._get_scored_run = metadata, get_scored_run

    def build_candidate(
        self, entry: ManifestEntry, trial_entry: ManifestEntry | None = None, index: int = 0
    ) -> Candidate | None:
        """Return None unless every seed is complete. A `confirm` entry is scored by its `trial_entry`."""
        if self._get_statuses(entry) != {"complete"}:
            return None
        cell, selecting_entry = self._metadata.cells[entry.cell], trial_entry or entry
        # The trials vote on the pseudo-labels, so their label-free scores would outrank any cell without a search.
        uses_reported_seeds = self._metadata.label_free and self._metadata.has_unsearched_cells
        score = self._get_selection_score(entry if uses_reported_seeds else selecting_entry)
        return Candidate(
            cell.task, cell.variant, entry.cell, entry.phase, get_identity(entry), score, selecting_entry.trial, index
        )

    def list_candidates(
        self, entries: Sequence[ManifestEntry], searches: Sequence[SearchInfo], *, include_best_trials: bool = False
    ) -> list[Candidate]:
        """Return the candidates among `entries`. A candidate's `index` is that of its entry.

        With `include_best_trials`, a searched cell whose `confirm` runs are pending is represented by its best trial.
        """
        best_trials = {
            cell: search.best_trial if search.selected_trial is None else search.selected_trial
            for search in searches
            for cell in search.cells
        }
        best_trial_indices = {
            entry.cell: index
            for index, entry in enumerate(entries)
            if entry.phase == "search" and entry.trial == best_trials.get(entry.cell)
        }
        candidates = []
        for index, entry in enumerate(entries):
            if not is_candidate_phase(entry.phase, has_search=self._metadata.has_search):
                continue
            trial_entry = entries[best_trial_indices[entry.cell]] if entry.cell in best_trial_indices else None
            if entry.phase == "confirm" and self._is_finished(entry):
                best_trial_indices.pop(entry.cell, None)
            candidates.append(self.build_candidate(entry, trial_entry, index))
        if include_best_trials:
            candidates += [self.build_candidate(entries[index], index=index) for index in best_trial_indices.values()]
        return [candidate for candidate in candidates if candidate]

    def describe_best(self, entries: Sequence[ManifestEntry], searches: Sequence[SearchInfo]) -> str | None:
        """Return a text such as `52.1 (dance, trial 3)`. Of several tasks, it names that with the highest score."""
        candidates = self.list_candidates(entries, searches, include_best_trials=True)
        if not candidates or (best := select_best_candidate(candidates)).score is None:
            return None
        name, entry = self._metadata.format_full_name(best.cell), entries[best.index]
        if best.trial is not None:
            name += f", trial {best.trial}"
        if entry.varied in entry.raw_settings:
            label = self._metadata.get_setting_label(entry.varied)
            name += f", {label} = {format_rounded_value(entry.raw_settings[entry.varied])}"
        return f"{best.score:.1f} ({name})"

    def describe_leading_trial(self, entries: Sequence[ManifestEntry], searches: Sequence[SearchInfo]) -> str | None:
        """Describe the highest first-seed score among the undecided trials. It is not a mean, and selects nothing."""
        cells = {cell for search in searches if search.early_stopping for cell in search.cells}
        scored_entries = [
            (score, entry)
            for entry in entries
            if entry.phase == "search" and entry.cell in cells and not entry.stopped and not self._is_finished(entry)
            if (score := self._get_selection_score(replace(entry, seeds=entry.seeds[:1]))) is not None
        ]
        if not scored_entries:
            return None
        score, entry = max(scored_entries, key=lambda pair: pair[0])
        return f"{score:.1f} ({self._metadata.format_full_name(entry.cell)}, trial {entry.trial})"

    def _list_scored_runs(self, entry: ManifestEntry) -> list[ScoredRun | None]:
        runs = [entry.runs.get(seed) for seed in entry.seeds]
        return [self._get_scored_run(run, entry.scoring) if run else None for run in runs]

    def _get_statuses(self, entry: ManifestEntry) -> set[str]:
        return {scored_run.result.status if scored_run else "pending" for scored_run in self._list_scored_runs(entry)}

    def _is_finished(self, entry: ManifestEntry) -> bool:
        statuses = self._get_statuses(entry)
        return statuses == {"complete"} or bool(statuses & {"failed", "diverged"})

    def _get_selection_score(self, entry: ManifestEntry) -> float | None:
        if self._metadata.label_free or entry.metric in LABEL_FREE_METRICS:
            scores = [entry.label_free.get(seed) for seed in entry.seeds]
        else:
            column = f"select_{entry.metric}"
            scores = [
                scored_run.scores.get(column) if scored_run else None for scored_run in self._list_scored_runs(entry)
            ]
        available_scores = [score for score in scores if score is not None]
        return statistics.fmean(available_scores) if len(available_scores) == len(scores) else None


def get_identity(entry: ManifestEntry) -> str:
    """Return a key that is equal for entries with the same runs and the same scoring."""
    return f"{entry.runs.get(entry.seeds[0])} {entry.scoring.ground_truth_digest} {entry.scoring.threshold}"
