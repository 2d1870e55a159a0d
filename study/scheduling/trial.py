"""The state of one trial of a search."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from study.planning.configuration import Configuration
from study.scheduling.job_queue import Job
from study.search.pruner import RungLevel
from study.search.sampler import Proposal
from study.storage.manifest import ManifestEntry


class TrialStatus(Enum):
    """The status of a trial at its current rung. All but TRAINING and PENDING are final."""

    TRAINING = auto()
    PENDING = auto()  # it has its score at this rung, and the decision depends on trials that do not have theirs
    PRUNED = auto()
    DIVERGED = auto()
    FAILED = auto()  # it stays RUNNING in the journal, so the next `study run` retries it
    COMPLETE = auto()


@dataclass(frozen=True)
class RungState:
    """The rung that a trial is training for, waiting at or has ended at, and the jobs whose results decide it."""

    level: RungLevel
    jobs: list[Job]
    status: TrialStatus = TrialStatus.TRAINING


@dataclass(eq=False)
class Trial:
    """A proposal, applied to each cell of its search."""

    proposal: Proposal
    configurations: list[Configuration]  # one for each cell
    entries: list[ManifestEntry]  # one for each cell
    state: RungState = field(init=False)
    rung_scores: dict[RungLevel, float] = field(default_factory=dict)  # of the first seed; the mean over the cells
    score: float | None = None  # the mean over all cells and seeds, once it is COMPLETE
    train_seconds: float = 0.0
    first_seed_seconds: float = 0.0  # 0 until that seed is complete
    # Further seeds that were started while it was PENDING. Their results are read only if it becomes a finalist.
    speculative_jobs: list[Job] = field(default_factory=list)

    @property
    def is_training(self) -> bool:
        return self.state.status is TrialStatus.TRAINING

    @property
    def is_pending(self) -> bool:
        return self.state.status is TrialStatus.PENDING

    @property
    def has_ended(self) -> bool:
        return not (self.is_training or self.is_pending)


def sort_by_rung_score(trials: Iterable[Trial], level: RungLevel) -> list[Trial]:
    """Return the trials by descending score at `level`. In a tie, the earlier trial is first."""
    return sorted(trials, key=lambda trial: (-trial.rung_scores[level], trial.proposal.index))
