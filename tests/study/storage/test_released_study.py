"""A study directory that release 0.1.0 (commit 29c11f5) wrote opens and resumes. Never regenerate the archive.

It contains two image directories, a custom method, and `results/`: a finished search, a sensitivity run that was
stopped at step 30 of 60, and an exported model. `predictions.csv` has that release's float32 predictions with it.
"""

import tarfile
from pathlib import Path

import pandas as pd
import pytest
import torch

import study
from tests.studies import report_without_figures, run_without_ray
from trainables.training.trainer import Trainer

ARCHIVE = Path(__file__).with_name("release_0.1.0.tar.xz")
UNFINISHED_RUN = "f3113fb0f413d3dea9e6"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # no bfloat16
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def assert_same_labels(model, project):
    actual, expected = study.predict(model, project / "target"), pd.read_csv(project / "predictions.csv")
    assert actual["prediction"].tolist() == expected["prediction"].tolist()
    assert actual["unknown_score"].tolist() == pytest.approx(expected["unknown_score"].tolist(), abs=1e-3)


def test_report_gives_the_released_tables(project):
    paths = [project / "results" / name for name in ("runs.csv", "summary.csv")]
    expected_tables = [pd.read_csv(path) for path in paths]
    (project / "results" / "store" / "scores.jsonl").unlink()
    study.report(project / "results")
    for path, expected in zip(paths, expected_tables, strict=True):
        pd.testing.assert_frame_equal(pd.read_csv(path)[expected.columns], expected)


def test_run_trains_only_the_rest_of_the_unfinished_run(project, monkeypatch):
    steps, launch_step = [], Trainer._launch_step
    monkeypatch.setattr(Trainer, "_launch_step", lambda self: steps.append(self.step) or launch_step(self))
    expected = report_without_figures(project / "results").runs
    execution = run_without_ray(project / "stripes.yaml", project / "results")
    assert ([spec.hash for spec in execution.trained_specs], steps) == ([UNFINISHED_RUN], list(range(30, 60)))
    is_resumed = execution.runs["run"] == UNFINISHED_RUN
    assert execution.runs.loc[is_resumed, "status"].tolist() == ["complete"]
    assert execution.runs.loc[~is_resumed, "score"].tolist() == pytest.approx(expected["score"].tolist())


def test_released_and_new_exports_predict_the_released_labels(project):
    model = project / "results" / "best" / "best.safetensors"
    assert_same_labels(model, project)
    model.unlink()
    assert model in study.export(project / "results", model=True)
    assert_same_labels(model, project)
