"""Stop signals in the driver, and in the processes that it starts for Ray."""

import signal
import subprocess
import sys

from study.execution.ray_processes import create_launcher_thread

DUPLICATE_SIGTERM_SCRIPT = """
import signal
from study.execution.signals import GracefulShutdown, Interrupted

try:
    with GracefulShutdown() as shutdown:
        signal.raise_signal(signal.SIGTERM)
        print(shutdown.is_requested)
except Interrupted as interruption:
    signal.raise_signal(signal.SIGTERM)
    print(interruption.signal_number)
"""


def test_duplicate_sigterm_does_not_interrupt_cleanup():
    assert subprocess.check_output([sys.executable, "-c", DUPLICATE_SIGTERM_SCRIPT]).split() == [b"True", b"15"]


def test_child_of_launcher_thread_survives_sigterm_and_sighup():
    with create_launcher_thread() as thread_pool:
        process = thread_pool.submit(subprocess.Popen, ["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE).result()
        process.send_signal(signal.SIGTERM)
        process.send_signal(signal.SIGHUP)
        assert process.communicate(b"alive")[0] == b"alive"
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
