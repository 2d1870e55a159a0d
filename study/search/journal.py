"""Optuna's journal in memory, so that a search does no file I/O, and functions that read its trials.

`StoreWriter.save_journal` writes it to the store.
"""

import json
from typing import Any

from optuna import Study
from optuna.storages.journal import BaseJournalBackend
from optuna.trial import FrozenTrial, TrialState

from study.planning.search_space import SearchSpace

PROPOSER_KEY, SCORE_KEY, DIVERGENCE_KEY = "proposer", "score", "reason"  # of a trial's user attributes


class InMemoryJournal(BaseJournalBackend):
    """A `JournalStorage` backend whose `content` has the format of Optuna's journal file: a JSON record per line."""

    def __init__(self, content: bytes = b"") -> None:
        self.content = bytearray(content)
        self._lines = content.splitlines()

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._lines[log_number_from:]]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        for record in logs:
            self._lines.append(line := json.dumps(record, separators=(",", ":")).encode())
            self.content += line + b"\n"


def list_proposed_trials(study: Study, space: SearchSpace) -> list[FrozenTrial]:
    """Omit what release 0.1.0 also stored: discarded duplicates, and trials that were interrupted while written."""
    trials = study.get_trials(deepcopy=False, states=[TrialState.RUNNING, TrialState.PRUNED, TrialState.COMPLETE])
    return [trial for trial in trials if trial.params.keys() == space.keys()]


def has_diverged(trial: FrozenTrial) -> bool:
    return DIVERGENCE_KEY in trial.user_attrs


def get_latest_score(trial: FrozenTrial) -> float | None:
    """Return None if `trial` has diverged, or has no score yet."""
    if has_diverged(trial):
        return None
    return trial.value if trial.state is TrialState.COMPLETE else trial.user_attrs.get(SCORE_KEY, trial.value)
