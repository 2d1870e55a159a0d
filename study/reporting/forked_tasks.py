"""Runs independent functions on the idle cores, in forked processes, so that their arguments need no serialization."""

import marshal
import os
import platform
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, NoReturn, TypeVar

from trainables.runtime.process import count_usable_cores

MAX_PROCESSES = 8  # including the caller's
INDEX_BYTES = 4

Result = TypeVar("Result")


@contextmanager
def start_tasks(tasks: Sequence[Callable[[], Result]]) -> Iterator[Callable[[], list[Result]]]:
    """Start `tasks`, and yield a function that returns their results, in order. A result must have built-in types only.

    That function runs every task for which no child process has a result: one that has not started, that raised an
    exception, or whose process was killed. So a task must be repeatable, and its exception is raised in the caller.
    """
    with ExitStack() as stack:
        indices: Iterator[int] = iter(())
        result_files: dict[int, IO[bytes]] = {}  # of the child processes, by process ID
        stack.callback(_kill_processes, result_files)
        if child_count := min(_count_processes() - 1, len(tasks)):
            with suppress(OSError):  # no more processes, or no space for temporary files
                indices = _create_index_queue(stack.enter_context(tempfile.TemporaryFile(buffering=0)), len(tasks))
                for _ in range(child_count):
                    result_file = stack.enter_context(tempfile.TemporaryFile())
                    result_files[_fork_worker(tasks, indices, result_file)] = result_file

        def get_results() -> list[Result]:
            results = {index: tasks[index]() for index in indices}
            for process_id in list(result_files):
                _wait_for_process(process_id)
                (result_file := result_files.pop(process_id)).seek(0)
                with suppress(EOFError):  # the child failed before it wrote all results
                    results |= marshal.load(result_file)
            return [results[index] if index in results else task() for index, task in enumerate(tasks)]

        yield get_results


def _count_processes() -> int:
    """Return 1 where a fork is unsafe: outside Linux, and if another thread may hold a lock, as in a notebook."""
    if platform.system() != "Linux" or len(sys._current_frames()) > 1:
        return 1
    return min(count_usable_cores(), MAX_PROCESSES)


def _create_index_queue(file: IO[bytes], count: int) -> Iterator[int]:
    """Return the indices below `count`. Forked processes share the file's offset, so each index goes to one of them."""
    file.write(b"".join(index.to_bytes(INDEX_BYTES) for index in range(count)))
    file.seek(0)
    return map(int.from_bytes, iter(lambda: file.read(INDEX_BYTES), b""))


def _fork_worker(tasks: Sequence[Callable[[], object]], indices: Iterator[int], result_file: IO[bytes]) -> int:
    parent_id = os.getpid()
    # Python 3.12 also counts the thread pools of BLAS and Arrow, which have their own fork handlers.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process_id = os.fork()
    return process_id or _run_worker(tasks, indices, result_file, parent_id)


def _run_worker(
    tasks: Sequence[Callable[[], object]], indices: Iterator[int], result_file: IO[bytes], parent_id: int
) -> NoReturn:
    try:
        # An orphan stops, because it has inherited the study's lock.
        results: dict[int, Any] = {index: tasks[index]() for index in indices if os.getppid() == parent_id}
        marshal.dump(results, result_file)
        result_file.flush()
    finally:
        os._exit(0)  # skips the exit handlers and the buffered output of the parent


def _wait_for_process(process_id: int) -> None:
    with suppress(ChildProcessError):  # the caller ignores SIGCHLD
        os.waitpid(process_id, 0)


def _kill_processes(process_ids: dict[int, IO[bytes]]) -> None:
    for process_id in process_ids:
        with suppress(ProcessLookupError):
            os.kill(process_id, signal.SIGKILL)
        _wait_for_process(process_id)
