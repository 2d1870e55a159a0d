"""The driver with a real store. The tests write the results that workers would."""

import os
import shutil
from dataclasses import replace
from unittest import mock

import pandas as pd
import pytest

from study.commands.dry_run import describe_dry_run
from study.scheduling.driver import Driver
from study.storage.store import StoreReader
from study.storage.store_writer import StoreWriter
from tests.studies import get_job_directory, load_plan, report_stored_result, run_without_ray, write_study
from tests.synthetic import build_fake_run_function
from trainables.storage.run_directory import serialize_arrays
from trainables.training.worker import execute_run

SEARCH = {"trials": 6, "seeds": 1, "space": ["tau"]}


@pytest.fixture
def create_driver(tmp_path):
    with StoreWriter(StoreReader(tmp_path / "out")) as writer:
        yield lambda **content: Driver(load_plan(write_study(tmp_path, **content)), writer)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_run_fails_after_three_lost_workers(create_driver):
    driver, attempt_count = create_driver(seeds=1), 0
    while job := driver.get_next_job():
        attempt_count += 1
        driver.handle_lost_job(job)
    assert (attempt_count, [result.status for result in driver.scheduler.list_finished_results()]) == (3, ["failed"])


def test_run_with_new_checkpoints_is_retried_after_any_number_of_lost_workers(create_driver):
    driver = create_driver(seeds=1)
    for attempt in range(6):
        directory = get_job_directory(driver, job := driver.get_next_job())
        directory.checkpoint_path.write_bytes(serialize_arrays({}))
        os.utime(directory.checkpoint_path, (attempt, attempt + 1))
        driver.handle_lost_job(job)
    assert driver.ensure_queued_job()


def test_rung_job_that_resumes_from_later_checkpoint_is_retried_in_step_directory(create_driver):
    driver = create_driver(seeds=1, steps=10, search=SEARCH)
    driver.get_next_job()  # of the defaults
    run_directory = get_job_directory(driver, job := driver.get_next_job())
    execute_run(job.spec, run_directory.path, job.until + 2)
    report_stored_result(driver, job)
    assert driver.get_next_job() is job
    assert get_job_directory(driver, job).path == run_directory.get_step_directory(job.until).path


def test_stored_rung_outputs_are_used_after_run_has_finished(tmp_path):
    """`reject_threshold` is not hashed, so the second search has the runs of the first, and decides its rungs again."""
    path = write_study(tmp_path, seeds=1, steps=10, search=SEARCH, reject_threshold="method")
    first = run_without_ray(path, tmp_path / "out", execute=build_fake_run_function())
    assert list(first.output_directory.glob("store/runs/*/step-3/outputs.safetensors"))
    expected = first.runs
    second = run_without_ray(path, tmp_path / "out", execute=build_fake_run_function(), reject_threshold=1.0)
    assert second.trained_specs == []
    columns = ["run", "status", "steps_done", "first_rung_score", "score"]  # 1.0 is the threshold of the fake runs
    pd.testing.assert_frame_equal(second.runs[columns], expected[columns])


def test_pruned_trial_is_not_trained_again_if_its_run_finished_without_step_directory(tmp_path):
    """Release 0.1.0 overwrote the outputs of a rung."""
    path, execute = write_study(tmp_path, seeds=1, steps=10, search=SEARCH), build_fake_run_function()
    assert "stopped" in set(run_without_ray(path, tmp_path / "out", execute=execute).runs["status"])
    run_without_ray(path, tmp_path / "out", execute=execute, **{"search.early_stopping": False})
    for step_path in list(tmp_path.glob("out/store/runs/*/step-*")):
        shutil.rmtree(step_path)
    assert run_without_ray(path, tmp_path / "out", execute=execute).trained_specs == []


def test_dry_run_of_larger_search_with_reuse_changes_no_file(tmp_path):
    path = write_study(tmp_path, seeds=1, search=SEARCH | {"trials": 3})
    run_without_ray(path, tmp_path / "reused", **{"search.early_stopping": False})
    run_without_ray(path, tmp_path / "out", job_limit=2)
    expected_files = read_files(tmp_path)
    lines = describe_dry_run(
        load_plan(path, **{"search.trials": 5}), StoreReader(tmp_path / "out", [tmp_path / "reused"])
    )
    assert lines[0] == "Done: 2 runs, 8 steps."
    assert read_files(tmp_path) == expected_files


@pytest.mark.parametrize(
    "content",
    [
        {"method": "dance_contrastive", "batch_size": 36, "search": {"trials": 30}},
        {"grid": {"method": ["source_only", "dance"]}, "search": {"space": ["tau", "lr"]}, "sensitivity": ["tau"]},
        {"method": "ovanet_negatives", "seeds": 8, "gan_steps": 500, "grid": {"negatives": ["original", "generation"]}},
    ],
)
def test_time_estimate_is_within_factor_of_two_after_tenth_of_study(content, create_driver):
    clock, estimates, trained_steps = mock.Mock(return_value=0.0), [], {}
    view_counts = {"source_only": 1, "ovanet_negatives": 2.5, "dance": 2, "dance_contrastive": 3}
    with mock.patch("time.monotonic", clock):
        driver = create_driver(steps=1000, **content)
        while job := driver.get_next_job():
            settings, directory = job.spec.settings, get_job_directory(driver, job)
            step_seconds = 1e-4 * settings.batch_size * view_counts[job.spec.method]
            # Measured on a CPU with this backbone: a GAN step takes as long as 39 steps of two views.
            gan_seconds = 500 * 39 * 0.0072 if getattr(settings, "negatives", None) == "generation" else 0
            build_fake_run_function()(job.spec, directory.path, job.until, False)
            result = replace(directory.read_result(), train_seconds=job.until * step_seconds + gan_seconds)
            directory.save_result(result, directory.read_outputs())
            clock.return_value += (job.until - trained_steps.get(job.run, 0)) * step_seconds + gan_seconds + 0.5
            trained_steps[job.run] = job.until
            report_stored_result(driver, job)
            estimates.append((clock.return_value, driver.estimate_seconds_left()))
    total = clock.return_value
    ratios = [estimate / (total - elapsed) for elapsed, estimate in estimates if 0.1 <= elapsed / total <= 0.8]
    assert 0.5 <= min(ratios) <= max(ratios) <= 2
