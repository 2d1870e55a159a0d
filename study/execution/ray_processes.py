"""Keeps Ray's processes alive through stop signals, and kills them when they are no longer needed.

`scancel`, preemption and a closed terminal signal every process, but checkpoints reach the driver through Ray.
"""

import signal
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import psutil


def create_launcher_thread() -> ThreadPoolExecutor:
    """Return the thread in which to start Ray. Ray's processes inherit its mask, which blocks SIGTERM and SIGHUP.

    Ray itself blocks SIGINT, and a worker that trains unblocks SIGTERM. The thread must outlive Ray, because Linux
    kills Ray's processes when the thread that started them exits.
    """
    block_signals = partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGHUP])
    return ThreadPoolExecutor(1, initializer=block_signals)


def list_node_processes(node: Any) -> list[psutil.Process]:
    """Return the processes that a `ray._private.node.Node` started, and their descendants."""
    processes = []
    for _, popen in node.live_processes():
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(popen.pid)
            processes += [process, *process.children(recursive=True)]
    return processes


def signal_processes(processes: Iterable[psutil.Process], signal_number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


def kill_node(node: Any, **_options: object) -> None:
    """Replace `Node.kill_all_processes`, which would wait one second for each process that blocks SIGTERM."""
    signal_processes(list_node_processes(node), signal.SIGKILL)
    type(node).kill_all_processes(node, check_alive=False)
