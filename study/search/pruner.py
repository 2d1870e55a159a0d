"""Early stopping: the rungs of a search, the rule that promotes a trial, and the budget that limits both."""

import bisect
import math
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

from trainables.methods.registry import build_dummy_method
from trainables.run_spec import RunSpec

FIRST_RUNG_FRACTION = 0.2  # of the method's last stage, which for most methods is the entire run
PROMOTION_FRACTION = 2 / 5  # of the trials, at the first rung
LATE_PROMOTION_FRACTION = 1 / 4  # if the first rung is in the second half of the run
TRIALS_PER_FINALIST, MIN_FINALIST_COUNT = 10, 2
MIN_PROMOTION_COUNT = 2  # the first trial, and the one with the best score at the first rung

BUDGET_FRACTION = 1 / 4  # of the runs that the search would train without early stopping
# The limits are computed for this search size. A quarter of fewer trials or seeds would leave no runs for a comparison,
# and limits that hold for three seeds also hold for more.
MIN_BUDGET_TRIAL_COUNT, BUDGET_SEED_COUNT = 30, 3
_TOLERANCE = 1e-9  # in runs, for floating-point error


class RungLevel(IntEnum):
    """How much of a trial is trained before it is scored. The values are stored in the journal."""

    PARTIAL_RUN = 0  # the first seed, up to `compute_first_rung_step`
    ONE_SEED = 1  # a trial that is promoted from here is a finalist
    ALL_SEEDS = 2


@dataclass(frozen=True)
class PruningBudget:
    """The limits on promotions and finalists that keep a search within BUDGET_FRACTION, in any order of results."""

    trial_limit: int | None  # None if only `hours` limits the search
    first_rung_fraction: float

    @cached_property
    def promotion_limit(self) -> float:
        """The maximum number of promotions from the first rung. It leaves the runs for one finalist, or for two."""
        if self.trial_limit is None:
            return math.inf
        for finalist_count in (MIN_FINALIST_COUNT, 1):
            spare_runs = self._count_spare_runs(0, finalist_count)
            limit = math.floor(spare_runs / max(1 - self.first_rung_fraction, _TOLERANCE))
            if limit >= self._nominal_promotion_fraction * self.trial_limit:
                break
        return max(MIN_PROMOTION_COUNT, limit)

    @property
    def promotion_fraction(self) -> float:
        return min(self._nominal_promotion_fraction, (self.promotion_limit - 1) / (self.trial_limit or 1))

    def count_finalists(self, trial_count: int, promotion_count: int) -> int:
        """Return a tenth of `trial_count`, or as many finalists as fit in the runs that the promotions have left."""
        count = max(MIN_FINALIST_COUNT, (trial_count + TRIALS_PER_FINALIST // 2) // TRIALS_PER_FINALIST)
        while count > 1 and self._count_spare_runs(promotion_count, count) < 0:
            count -= 1
        return count

    def count_runs(self, trial_count: int, promotion_count: int, finalist_count: int, seed_count: int) -> float:
        """Return the training of one cell of a search, in units of complete runs."""
        fraction = self.first_rung_fraction
        return trial_count * fraction + promotion_count * (1 - fraction) + finalist_count * (seed_count - 1)

    @property
    def _nominal_promotion_fraction(self) -> float:
        return LATE_PROMOTION_FRACTION if self.first_rung_fraction > 0.5 else PROMOTION_FRACTION

    def _count_spare_runs(self, promotion_count: int, finalist_count: int) -> float:
        if self.trial_limit is None:
            return math.inf
        budget = BUDGET_FRACTION * BUDGET_SEED_COUNT * max(self.trial_limit, MIN_BUDGET_TRIAL_COUNT) + _TOLERANCE
        return budget - self.count_runs(self.trial_limit, promotion_count, finalist_count, BUDGET_SEED_COUNT)


@dataclass
class Rung:
    """The scores at the first rung. Each trial is decided on arrival, so no worker waits for other trials."""

    promotion_fraction: float
    promotion_limit: float = math.inf
    promotion_count: int = 0
    _scores: list[float] = field(default_factory=list)  # ascending

    def is_promotable(self, score: float) -> bool:
        """Return whether `score` is a new best, or in the top `promotion_fraction` while the quota is not used up.

        The quota is needed because a model's later trials outrank its early trials more often than by chance. The last
        promotion within `promotion_limit` is reserved for the best of all scores, which may be the last to arrive.
        """
        trial_count = len(self._scores) + 1
        rank = trial_count - bisect.bisect_left(self._scores, score)  # in a tie, the earlier trial ranks higher
        quota = self.promotion_fraction * trial_count
        is_within_quota = rank <= quota and self.promotion_count < quota
        return (rank == 1 or is_within_quota) and self.promotion_count < self.promotion_limit - 1

    def is_best(self, score: float) -> bool:
        return not self._scores or score >= self._scores[-1]

    def record_score(self, score: float) -> None:
        bisect.insort(self._scores, score)


def compute_first_rung_fraction(spec: RunSpec) -> float:
    """Return a fraction of the run within the method's last stage, where all of its settings have taken effect."""
    start = build_dummy_method(spec).stages()[-1].start
    return start + FIRST_RUNG_FRACTION * (1 - start)


def compute_first_rung_step(fraction: float, steps: int) -> int:
    return min(steps, math.floor(fraction * steps) + 1)
