"""The value of each loss term at each step, read back from the device without blocking."""

from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainables.runtime.coroutines import Condition, record_event
from trainables.storage.array_dict import ArrayDict

LossTerms = dict[str, Tensor]
_Columns = dict[str, tuple[list[int], Tensor]]  # by term: the steps that have it, and its values there


class _Transfer(NamedTuple):
    is_complete: Condition
    step_count: int  # the length of the history with these columns
    columns: _Columns


class LossHistory:
    """The loss terms of one run.

    They move from the device to `values` in batches: `append_terms`, then `start_transfer`, then `collect_transfers`.
    """

    def __init__(self, device: torch.device) -> None:
        self.values: ArrayDict = {}  # NaN at the steps that do not have the term
        self.is_diverged = False
        self._device = device
        self._pending: dict[int, LossTerms] = {}
        self._transfers: deque[_Transfer] = deque()

    def append_terms(self, step: int, terms: LossTerms) -> None:
        self._pending[step] = terms

    def start_transfer(self) -> None:
        """Start an asynchronous copy of the pending terms to the host."""
        if not self._pending:
            return
        columns: _Columns = {}
        for name in dict.fromkeys(name for terms in self._pending.values() for name in terms):
            steps = [step for step, terms in self._pending.items() if name in terms]
            values = torch.stack([self._pending[step][name] for step in steps])
            columns[name] = steps, values.to("cpu", non_blocking=True)
        self._transfers.append(_Transfer(record_event(self._device), max(self._pending) + 1, columns))
        self._pending = {}
        self.collect_transfers()

    def collect_transfers(self) -> None:
        """Add the completed copies to `values`, and set `is_diverged` if a term is not finite."""
        while self._transfers and self._transfers[0].is_complete():
            _, step_count, columns = self._transfers.popleft()
            for name in dict.fromkeys([*self.values, *columns]):
                previous = self.values.get(name, np.empty(0))
                self.values[name] = np.concatenate([previous, np.full(step_count - len(previous), np.nan)])
            for name, (steps, values) in columns.items():
                self.values[name][steps] = values.numpy()
                self.is_diverged |= not np.isfinite(values.numpy()).all()

    def get_latest(self) -> dict[str, float]:
        """Return the terms of the last collected step. NaN is included only if the run has diverged."""
        latest = {name: float(values[-1]) for name, values in self.values.items()}
        return {name: value for name, value in latest.items() if self.is_diverged or not np.isnan(value)}
