"""A search with real Ray, in which workers have no job for a while."""

import pandas as pd
import pytest

from benchmarks.cluster.fake_cluster import FakeCluster
from study.search.sampler import STARTUP_TRIAL_COUNT
from tests.studies import run_command, write_study

pytestmark = pytest.mark.full

# The defaults' first trial is slow, so the other workers are idle until the model has its score.
LOGGING_METHOD = """
import os, time
from trainables.methods.source_only import SourceOnly

class Logging(SourceOnly):
    def after_step(self, batch):
        with open(os.environ["STEP_LOG"], "a") as log:
            print(os.getpid(), self.problem.seed, file=log)
        time.sleep(6 if batch.progress == 0 and (self.problem.seed, self.settings.lr) == (1000, 0.01) else 0.1)
"""


def test_idle_workers_are_retained_for_later_trials_and_finalists(tmp_path):
    (tmp_path / "logging_method.py").write_text(LOGGING_METHOD)
    search = {"trials": STARTUP_TRIAL_COUNT + 4, "space": ["lr"]}
    path = write_study(tmp_path, method="logging_method.py:Logging", lr=0.01, steps=10, seeds=1, search=search)
    with FakeCluster() as cluster:
        cluster.add_node(2, STEP_LOG=str(tmp_path / "steps"))
        options = ["--address", cluster.address, "--workers", 2, "--out", tmp_path / "out"]
        result = run_command("run", path, *options, RAY_AUTH_TOKEN=cluster.token)
    assert result.returncode == 0, result.stderr
    runs = pd.read_csv(tmp_path / "out" / "runs.csv").query("phase == 'search'")
    assert (runs["trial"].nunique(), runs.query("seed == 1002")["trial"].nunique()) == (search["trials"], 2)
    steps = pd.read_csv(tmp_path / "steps", sep=" ", names=["process", "seed"])
    assert steps["process"].nunique() == steps.query("seed > 1000")["process"].nunique() == 2
