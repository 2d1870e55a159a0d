"""The timers behind `train_seconds`, which is each run's fraction of the elapsed time on a shared device."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class DeviceClock:
    """Divides elapsed time equally among the timers that are running, so that the timers sum to device time."""

    def __init__(self, get_time: Callable[[], float] = time.perf_counter) -> None:
        self._get_time, self._last_time = get_time, get_time()
        self.running_timers: list[RunTimer] = []

    def distribute_elapsed(self) -> None:
        now = self._get_time()
        for timer in self.running_timers:
            timer.total_seconds += (now - self._last_time) / len(self.running_timers)
        self._last_time = now

    @contextmanager
    def pause_timers(self) -> Iterator[None]:
        """Charge the time of this block to no run."""
        self.distribute_elapsed()
        try:
            yield
        finally:
            self._last_time = self._get_time()


class RunTimer:
    """The training time of one run."""

    def __init__(self, clock: DeviceClock) -> None:
        self._clock = clock
        self.total_seconds = 0.0  # as of the clock's last distribution

    @property
    def seconds(self) -> float:
        self._clock.distribute_elapsed()
        return self.total_seconds

    def start_timing(self) -> None:
        self._clock.distribute_elapsed()
        if self not in self._clock.running_timers:
            self._clock.running_timers.append(self)

    def stop_timing(self) -> None:
        self._clock.distribute_elapsed()
        if self in self._clock.running_timers:
            self._clock.running_timers.remove(self)
