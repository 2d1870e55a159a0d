"""The one ranking of configurations, for searches, tables, findings, `study status`, exports and weight retention."""

from collections.abc import Iterable
from dataclasses import dataclass

PHASE_ORDER = ("grid", "default", "search", "confirm", "sensitivity")


@dataclass(frozen=True)
class Candidate:
    """A configuration that can be selected as the best of its task."""

    task: str
    variant: str
    cell: int
    phase: str
    identity: str  # equal for configurations that have the same runs and the same scoring
    score: float | None  # the mean selection score; for a searched cell, over the search's seeds
    trial: int | None = None  # the trial that proposed it
    index: int = 0  # of the configuration, in the caller's sequence


def is_candidate_phase(phase: str, *, has_search: bool) -> bool:
    """In a study with a search, sensitivity points only describe a configuration, and cannot be selected."""
    return phase in ("grid", "confirm") or (phase == "sensitivity" and not has_search)


def rank_candidates(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Sort by task, then by descending score. A configuration that serves several cells of a variant is listed once.

    Candidates with no score are last. The result does not depend on the input order, even with tied scores.
    """
    distinct: dict[tuple[str, str, str], Candidate] = {}
    for candidate in sorted(candidates, key=lambda candidate: (candidate.task, _get_sort_key(candidate))):
        distinct.setdefault((candidate.task, candidate.variant, candidate.identity), candidate)
    return list(distinct.values())


def select_best_candidate(candidates: Iterable[Candidate]) -> Candidate:
    """Return the first-ranked candidate. Of several tasks, return that of the task with the highest score."""
    return min(candidates, key=_get_sort_key)


def _get_sort_key(candidate: Candidate) -> tuple[bool, float, str, int, int, int, str]:
    tie_breakers = candidate.task, candidate.cell, PHASE_ORDER.index(candidate.phase), candidate.trial or 0
    return candidate.score is None, -(candidate.score or 0), *tie_breakers, candidate.identity
