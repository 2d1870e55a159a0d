"""Handlers for the signals that stop a study: SIGINT (Ctrl-C), SIGTERM, SIGUSR1 and SIGHUP."""

import math
import signal
import time
from types import FrameType, TracebackType
from typing import Self

# Windows has only the first two.
STOP_SIGNALS = tuple(number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"))
CHECKPOINT_TIMEOUT_SECONDS = 90
DUPLICATE_SIGTERM_SECONDS = 5

_sigterm_time = -math.inf


class Interrupted(BaseException):
    """Raised on a stop signal. It is neither an `Exception` nor a `KeyboardInterrupt`, which libraries catch."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def _get_stop_signals() -> list[signal.Signals]:
    """Return the signals to handle, without SIGHUP if it is ignored, as under `nohup`."""
    return [number for number in STOP_SIGNALS if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN]


def _is_duplicate_sigterm(signal_number: int) -> bool:
    global _sigterm_time
    if signal_number != signal.SIGTERM:
        return False
    if time.monotonic() - _sigterm_time < DUPLICATE_SIGTERM_SECONDS:
        return True
    _sigterm_time = time.monotonic()
    return False


def install_interrupt_handlers() -> None:
    """Make every stop signal raise `Interrupted` immediately.

    SLURM, the batch script and the head node may each send SIGTERM. The duplicates are ignored, because they would
    interrupt the cleanup.
    """

    def raise_interrupted(signal_number: int, _frame: FrameType | None) -> None:
        if not _is_duplicate_sigterm(signal_number):
            raise Interrupted(signal_number)

    for signal_number in _get_stop_signals():
        signal.signal(signal_number, raise_interrupted)


class GracefulShutdown:
    """A context manager that defers a stop signal until the active runs have saved checkpoints.

    The first signal sets `is_requested`, and `Interrupted` is raised when the context exits.
    It is raised immediately on a second Ctrl-C, or after `CHECKPOINT_TIMEOUT_SECONDS`.
    """

    def __init__(self) -> None:
        self.is_requested = False
        self._cause: BaseException | None = None

    def __enter__(self) -> Self:
        self.install_handlers()
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        signal.alarm(0)
        install_interrupt_handlers()
        if self._cause and error is not self._cause:
            raise self._cause

    def install_handlers(self) -> None:
        for signal_number in (*_get_stop_signals(), signal.SIGALRM):
            signal.signal(signal_number, self._handle_signal)

    def request_stop(self, cause: BaseException | None = None) -> None:
        """Ask for the runs to save checkpoints and stop. The first `cause` is raised when the context exits."""
        self._cause = self._cause or cause
        if not self.is_requested and self._cause:
            signal.alarm(CHECKPOINT_TIMEOUT_SECONDS)
        self.is_requested = True

    def _handle_signal(self, signal_number: int, _frame: FrameType | None) -> None:
        if self._cause and signal_number in (signal.SIGINT, signal.SIGALRM):
            raise self._cause
        if not _is_duplicate_sigterm(signal_number):
            self.request_stop(Interrupted(signal_number))
