"""A rung job trains in a step directory if its run has passed that step. The tests write what workers would."""

import os

from study.scheduling.driver import Driver
from study.storage.store import StoreReader
from study.storage.store_writer import StoreWriter
from tests.studies import get_job_directory, load_plan, report_stored_result, write_study
from tests.synthetic import build_fake_run_function
from trainables.storage.run_directory import serialize_arrays

SEARCH = {"trials": 6, "seeds": 1, "space": ["tau"]}


def run_search(tmp_path, *, extra_steps=0, is_killed_in_step_directory=False, **overrides):
    """A rung job in a run's main directory trains `extra_steps` too many, as if it resumed from a later checkpoint."""
    with StoreWriter(StoreReader(tmp_path / "out")) as writer:
        driver = Driver(load_plan(write_study(tmp_path, seeds=1, steps=10, search=SEARCH), **overrides), writer)
        while job := driver.get_next_job():
            directory = get_job_directory(driver, job)
            is_step_directory = directory.path.name.startswith("step-")
            until = job.until + extra_steps if job.rung_step and not is_step_directory else job.until
            build_fake_run_function()(job.spec, directory.path, until, keep_weights=False)
            if job.rung_step:
                directory.checkpoint_path.write_bytes(serialize_arrays({}))
            if is_step_directory and is_killed_in_step_directory:
                break
            report_stored_result(driver, job)
    return driver


def test_pruning_in_step_directory_retains_later_checkpoint_of_run(tmp_path):
    driver = run_search(tmp_path, extra_steps=3)
    pruned_runs = [entry.runs[1000] for entry in driver.scheduler.entries if entry.stopped]
    assert {driver.store.get_run_directory(run).checkpoint_path.exists() for run in pruned_runs} == {True}


def test_checkpoint_of_step_directory_is_deleted_after_driver_was_killed(tmp_path):
    run_search(tmp_path, **{"search.early_stopping": False, "search.trials": 1})
    run_search(tmp_path, is_killed_in_step_directory=True)
    assert list(tmp_path.glob("out/store/runs/*/step-*/checkpoint*"))
    assert not run_search(tmp_path).scheduler.is_searching
    assert not list(tmp_path.glob("out/store/runs/*/step-*/checkpoint*"))


def test_find_log_returns_latest_log(tmp_path):
    store = StoreReader(tmp_path)
    directory = store.get_run_directory(run := "a" * 20)
    paths = [directory.path / "log.txt", directory.get_step_directory(3).path / "log.txt"]
    paths[1].parent.mkdir(parents=True)
    for older_path, latest_path in (paths, reversed(paths)):
        for time, path in enumerate((older_path, latest_path), 1):
            path.write_text("")
            os.utime(path, (time, time))
        assert store.find_log(run) == latest_path
