"""The progress of `study.run` in a notebook: one output that is updated in place, and needs no widget extension."""

import html
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from study.commands.console import describe_progress, describe_running_jobs
from study.storage.status import StudyStatus
from study.storage.store import StoreReader
from trainables.errors import InputError

UPDATE_INTERVAL_SECONDS = 1
MAX_DISPLAYED_JOBS = 8


def is_notebook() -> bool:
    """Return whether this process is a Jupyter kernel. It does not import IPython, which is not a dependency."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookProgress:
    """A context manager that displays the status of the study in `directory`, above the command's output."""

    def __init__(self, directory: Path) -> None:
        self._store = StoreReader(directory)
        self._stale_status_time = self._get_status_time()  # an earlier invocation's status is not displayed
        self._status: StudyStatus | None = None
        self._output, self._next_update_time = "", 0.0
        self._displayed_content: dict[str, str] = {}
        self._handle: Any = None

    def __enter__(self) -> Self:
        self.append_output("")
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self._update_display("Finished")
        else:
            self._update_display("Interrupted" if isinstance(error, KeyboardInterrupt) else "Failed")

    def append_output(self, text: str) -> None:
        """Add `text` to the output, and update the display unless that was done within the update interval."""
        self._output += text
        if (now := time.monotonic()) >= self._next_update_time:
            self._next_update_time = now + UPDATE_INTERVAL_SECONDS
            self._update_display()

    def _get_status_time(self) -> int | None:
        try:
            return self._store.status_path.stat().st_mtime_ns
        except OSError:
            return None

    def _update_display(self, final_state: str | None = None) -> None:
        if self._get_status_time() != self._stale_status_time:
            with suppress(InputError):
                self._status = self._store.read_status()
        content = self._build_content(final_state)
        if self._handle is None:
            self._handle = sys.modules["IPython"].display.display(content, raw=True, display_id=True)
        elif content != self._displayed_content:
            self._handle.update(content, raw=True)
        self._displayed_content = content

    def _build_content(self, final_state: str | None) -> dict[str, str]:
        """Return the display's content by MIME type."""
        status, jobs = self._status, []
        if final_state:
            headline = f"{final_state}: {status.format_run_counts()}" if status else final_state
        elif status is None:
            headline = "Reading the data"
        elif status.is_preparing:
            headline = "Preparing images, features and weights"
        else:
            headline, jobs = describe_progress(status), describe_running_jobs(self._store, status, MAX_DISPLAYED_JOBS)
        if status:
            bar = f'<progress value="{status.finished_run_count}" max="{status.total_run_count or 1}"></progress> '
        else:
            bar = "" if final_state else "<progress></progress> "
        details = "\n".join([*jobs, *self._output.splitlines()])
        return {
            "text/plain": f"{headline}\n{details}",
            # The classes stop MathJax 2 and 3 from reading a $ in a user's name as a formula.
            "text/html": f'<div class="tex2jax_ignore mathjax_ignore">{bar}{html.escape(headline)}'
            f'<pre style="white-space: pre-wrap">{html.escape(details)}</pre></div>',
        }
