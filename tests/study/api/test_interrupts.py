"""The signals that the API's child process receives. A script that logs them replaces the `study` command."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[3]
CHILD_SOURCE = """
import signal, sys, time
from study.commands.child_process import stop_when_parent_exits

received = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: received.append(signal.Signals(number).name))
stop_when_parent_exits()
print("started", flush=True)
deadline = time.monotonic() + 30
while not received and time.monotonic() < deadline:
    time.sleep(0.01)
time.sleep(0.3)
with open("signals", "w") as log:
    log.write(" ".join(received))
"""
# The delay in the handler prevents two signals to the child from merging into one.
PARENT_SOURCE = """
import signal, sys, time
from study.commands.child_process import run_command

signal.signal(signal.SIGINT, lambda *arguments: (time.sleep(0.1), signal.default_int_handler(*arguments)))
sys.executable = "./child"
try:
    run_command("run")
except KeyboardInterrupt as interrupt:
    print(interrupt)
"""


@contextmanager
def start_parent(directory):
    (directory / "child").write_text(f"#!/bin/sh\nexec '{sys.executable}' child.py")
    (directory / "child").chmod(0o700)
    (directory / "child.py").write_text(CHILD_SOURCE)
    os.mkfifo(directory / "signals")
    with subprocess.Popen(
        [sys.executable, "-u", "-c", PARENT_SOURCE],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as parent:
        assert parent.stdout.readline() == "started\n"
        yield parent


def test_interrupting_process_group_sends_child_one_signal(tmp_path):
    with start_parent(tmp_path) as parent:
        os.killpg(parent.pid, signal.SIGINT)  # as Jupyter and a terminal do
        assert (tmp_path / "signals").read_text() == "SIGINT"
        assert parent.stdout.read().endswith("Repeat the call to resume.\n")


def test_child_stops_when_parent_is_killed(tmp_path):
    with start_parent(tmp_path) as parent:
        parent.kill()
        assert (tmp_path / "signals").read_text() == "SIGTERM"
