"""Runs the `study` command in a child process, for the Python API.

Ray can be started with safe network settings only in a process that has not imported it yet.
"""

import codecs
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial

from trainables.errors import InputError
from trainables.runtime.platform_support import check_training_is_supported

ERROR_PREFIX = "error: "
IS_CHILD_VARIABLE = "STUDY_IS_CHILD_PROCESS"
HIDE_PROGRESS_VARIABLE = "STUDY_HIDE_PROGRESS"  # set if the parent process displays the progress
# Each of these makes Rich write escape codes to a pipe. A Jupyter kernel sets the first.
TERMINAL_VARIABLES = ("FORCE_COLOR", "TTY_COMPATIBLE")
POLL_INTERVAL_SECONDS = 0.5


def run_command(*arguments: str, on_output: Callable[[str], None] | None = None) -> None:
    """Run `study` with `arguments`, print its standard output, and raise its errors. A failed run raises nothing.

    Args:
        on_output: Receives the output instead, without progress lines, and "" after each idle poll interval.
    """
    check_training_is_supported()
    command = [sys.executable, "-P", "-u", "-X", "utf8", "-m", "study", *arguments]
    environment = {name: value for name, value in os.environ.items() if name not in TERMINAL_VARIABLES}
    environment |= {IS_CHILD_VARIABLE: "1", HIDE_PROGRESS_VARIABLE: "1" if on_output else ""}
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as stderr_file:
        # A terminal and Jupyter interrupt a whole process group. Outside that group the child gets only the forwarded
        # signal; a second one would stop it before it has saved checkpoints.
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr_file,
            env=environment,
            start_new_session=True,
        ) as process:
            _wait_for_child(process, on_output or partial(print, end=""))
        stderr_file.seek(0)
        message = stderr_file.read().strip()
    if process.returncode == 2:
        raise InputError(message.partition(ERROR_PREFIX)[2] or message)
    # Status 1 with no error message means only that some runs failed.
    has_error_message = "Traceback" in message or ERROR_PREFIX in message
    if process.returncode not in (0, 1) or (process.returncode == 1 and has_error_message):
        raise RuntimeError(f"study {arguments[0]} exited with status {process.returncode}:\n{message}")


def _wait_for_child(process: subprocess.Popen[bytes], on_output: Callable[[str], None]) -> None:
    """Forward the child's output to `on_output`, and each interrupt to the child, until the child has exited."""
    assert process.stdout
    decoder, is_interrupted, notice = codecs.getincrementaldecoder("utf-8")("replace"), False, ""
    while True:
        try:
            on_output(notice)
            notice = ""
            if select.select([process.stdout], [], [], POLL_INTERVAL_SECONDS)[0]:
                if not (chunk := os.read(process.stdout.fileno(), 65536)):
                    process.wait()
                    break
                on_output(decoder.decode(chunk))
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            notice = "" if is_interrupted else "Stopping after saving checkpoints. A second interrupt skips them.\n"
            is_interrupted = True
    if is_interrupted:
        raise KeyboardInterrupt("Finished runs are saved. Repeat the call to resume.")


def stop_when_parent_exits() -> None:
    """In a child of `run_command`, stop the study when the parent's pipe closes, for example on a kernel restart."""

    def wait_for_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    if os.environ.pop(IS_CHILD_VARIABLE, None):
        threading.Thread(target=wait_for_end_of_input, daemon=True).start()
