"""Decides whether a job that ended without a result is retried, and whether it must then run alone."""

from collections import Counter

MAX_ATTEMPTS = 3  # of a job whose worker dies before it saves a new checkpoint
MAX_NODE_LOSSES = 50  # the same for a job whose node is lost, which the run rarely causes


class RetryPolicy:
    """Counts the losses of each run. A new `checkpoint_time` restarts the counts that limit its retries."""

    def __init__(self) -> None:
        self._worker_loss_counts: Counter[tuple[str, int]] = Counter()  # by run hash and checkpoint time
        self._node_loss_counts: Counter[tuple[str, int]] = Counter()  # likewise
        self._shared_crash_counts: Counter[str] = Counter()  # by run hash

    def record_worker_loss(self, run: str, checkpoint_time: int, *, was_shared: bool) -> bool:
        """Return whether the run may be retried."""
        self._worker_loss_counts[run, checkpoint_time] += 1
        self._shared_crash_counts[run] += was_shared
        return self._worker_loss_counts[run, checkpoint_time] < MAX_ATTEMPTS

    def record_node_loss(self, run: str, checkpoint_time: int) -> bool:
        """Return whether the run may be retried."""
        self._node_loss_counts[run, checkpoint_time] += 1
        return self._node_loss_counts[run, checkpoint_time] < MAX_NODE_LOSSES

    def needs_exclusive_worker(self, run: str) -> bool:
        """After two crashes of a shared worker, the run trains alone, so that it cannot crash other runs again."""
        return self._shared_crash_counts[run] > 1
