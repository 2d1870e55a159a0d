"""`start_tasks` gives the results and exceptions of a serial loop."""

import os
import signal
import threading
import time
from functools import partial

import psutil
import pytest

from study.reporting.forked_tasks import start_tasks


@pytest.fixture
def three_cores(monkeypatch):
    monkeypatch.setattr("study.reporting.forked_tasks._count_processes", lambda: 3)


def test_each_task_runs_once_and_results_are_in_order(three_cores, tmp_path):
    def append_index(index):
        with (tmp_path / "log").open("a") as file:
            file.write(f"{index}\n")
        return index, os.getpid()

    with start_tasks([partial(append_index, index) for index in range(50)]) as get_results:
        while not (tmp_path / "log").exists():
            time.sleep(0.01)
        indices, process_ids = zip(*get_results(), strict=True)
    assert list(indices) == sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(50))
    assert set(process_ids) - {os.getpid()}


@pytest.mark.parametrize("fail", [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: 1 / 0])
def test_task_that_fails_in_child_is_repeated_by_caller(three_cores, tmp_path, fail):
    parent_id = os.getpid()

    def fail_in_child():
        (tmp_path / "started").touch()
        return "result" if os.getpid() == parent_id else fail()

    with start_tasks([fail_in_child]) as get_results:
        while not (tmp_path / "started").exists():
            time.sleep(0.01)
        assert get_results() == ["result"]


def test_exception_in_caller_ends_children(three_cores):
    expected = psutil.Process().children()
    with pytest.raises(KeyError), start_tasks([partial(time.sleep, 600)] * 2):
        raise KeyError
    assert psutil.Process().children() == expected


def test_process_with_another_thread_does_not_fork(monkeypatch):
    monkeypatch.delattr(os, "fork")
    (thread := threading.Thread(target=(stop_event := threading.Event()).wait)).start()
    try:
        with start_tasks([os.getpid] * 2) as get_results:
            assert get_results() == [os.getpid()] * 2
    finally:
        stop_event.set()
        thread.join()
