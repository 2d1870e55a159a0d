"""Which failures of runs stop a study."""

from unittest import mock

import torch

import study
from tests.studies import run_without_ray, write_study
from trainables.storage.run_directory import RunDirectory, RunResult
from trainables.training import runner
from trainables.training.worker import execute_run


def create_failing_execute(should_fail):
    """Return a replacement for `execute_run` that records a failure for the runs that match `should_fail`."""

    def execute_or_fail(spec, path, until, **options):
        if should_fail(spec):
            return RunDirectory(path).save_result(RunResult("failed", error="ValueError: injected"))
        return execute_run(spec, path, until, **options)

    return execute_or_fail


def test_failures_at_first_value_of_grid_axis_do_not_stop_study(tmp_path):
    path = write_study(tmp_path, steps=1, grid={"tau": [0.05, 0.1], "lr": [0.1, 0.2, 0.3]})
    execute = create_failing_execute(lambda spec: spec.settings.tau == 0.05)
    execution = run_without_ray(path, tmp_path / "out", execute=execute)
    assert execution.runs["status"].tolist() == ["failed"] * 9 + ["complete"] * 9
    assert study.status(execution.output_directory).loc["grid", "failed"] == 9


def test_out_of_memory_failures_do_not_stop_study(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "build_trainer", mock.Mock(side_effect=torch.OutOfMemoryError("injected")))
    assert run_without_ray(write_study(tmp_path, seeds=8), tmp_path / "out").runs["status"].tolist() == ["failed"] * 8
