"""Running studies in tests: through the real command, or with a serial loop instead of Ray."""

import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import optuna
import pandas as pd
import yaml
from optuna.storages.journal import JournalFileBackend, JournalStorage
from rich.console import Console

import study
from study.commands.run import execute_plan
from study.config.loader import load_document
from study.planning.plan import build_plan
from study.planning.threshold_policy import has_released_search
from study.scheduling.scheduler import Scheduler
from study.scheduling.shard import Shard
from study.storage.store import StoreReader
from study.storage.store_writer import StoreWriter
from trainables.runtime.device import configure_device
from trainables.storage.run_directory import OUTPUTS_NAME
from trainables.training.job import JobResult
from trainables.training.worker import Worker

STUDY_EXECUTABLE = str(Path(sys.executable).with_name("study"))
TINY_STUDY = {"source": "fonts", "target": "handwriting", "setting": "open", "backbone": "small", "steps": 4}
STEP_LOGGING_METHOD = """
import os
import time

from trainables.methods.source_only import SourceOnly


class StepLogger(SourceOnly):
    def after_step(self, batch):
        with open(os.environ["STEP_LOG"], "a") as log:
            print(self.problem.seed, os.environ.get("GLIBC_TUNABLES"), file=log)
        time.sleep(1)
"""


def read_step_log(path):
    """Return the seed of each step that STEP_LOGGING_METHOD logged, in order, and its worker's GLIBC_TUNABLES."""
    return tuple(zip(*map(str.split, path.read_text().splitlines()), strict=True))


def write_study(directory, name="tiny.yaml", **content):
    directory.mkdir(parents=True, exist_ok=True)
    settings = {key: value for key, value in (TINY_STUDY | content).items() if value is not ...}
    (directory / name).write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")
    return directory / name


def load_plan(path, data="data", **overrides):
    return build_plan(load_document(str(path), overrides), Path(data))


def run_command(*arguments, cwd=None, **environment):
    return subprocess.run(
        [STUDY_EXECUTABLE, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )


def read_journal_trials(output_directory):
    """Return the trials of each search, as Optuna's own file backend reads them."""
    return list_optuna_trials(JournalFileBackend(str(StoreReader(output_directory).journal_path)))


def list_optuna_trials(journal_backend):
    storage = JournalStorage(journal_backend)
    return [optuna.load_study(study_name=name, storage=storage).trials for name in optuna.get_all_study_names(storage)]


@dataclass
class StudyExecution:
    output_directory: Path
    trained_specs: list
    scheduler: Scheduler

    @property
    def plan(self):
        return self.scheduler.plan

    @property
    def stop_reason(self):
        return self.scheduler.stop_reason

    @property
    def failures(self):
        """The reason of each failed run, by run hash."""
        return self.scheduler.get_status().failures

    @property
    def runs(self):
        return pd.read_csv(self.output_directory / "runs.csv")

    @property
    def summary(self):
        return pd.read_csv(self.output_directory / "summary.csv")


def get_job_directory(driver, job):
    """Return the directory that stores the files of `job`, which has not ended."""
    return driver._assignments[job].directory


def report_stored_result(driver, job):
    """End `job` with the result and outputs that a test has written to its directory."""
    directory = get_job_directory(driver, job)
    result = directory.read_result()
    files = {} if result.threshold is None else {OUTPUTS_NAME: directory.outputs_path.read_bytes()}
    driver.handle_job_result(job, JobResult(driver.create_request(job).job_id, result, files=files))


def create_serial_executor(trained_specs, execute=None, job_limit=None):
    """Return an executor with one worker in this process, which appends each job's spec to `trained_specs`.

    `execute` replaces the worker: it has the parameters of `execute_run`, and writes the job's directory.
    """

    def run_jobs(driver, on_change):
        while len(trained_specs) != job_limit and (job := driver.get_next_job()):
            request = driver.create_request(job)
            if execute:
                execute(job.spec, get_job_directory(driver, job).path, job.until, keep_weights=request.keep_weights)
                report_stored_result(driver, job)
            else:
                driver.handle_job_result(job, *Worker(configure_device(), driver.files).run_jobs([request]))
            trained_specs.append(job.spec)
            on_change()

    return nullcontext(run_jobs)


def run_without_ray(
    path,
    output_directory,
    *,
    data="data",
    job_limit=None,
    execute=None,
    figures=False,
    reuse=(),
    shard=None,
    **overrides,
):
    """Do what `study run` does, with one worker in this process, and stop after `job_limit` jobs."""
    is_released = has_released_search(StoreReader(output_directory))
    plan = build_plan(load_document(str(path), overrides), Path(data), has_released_search=is_released)
    trained_specs = []
    executor = create_serial_executor(trained_specs, execute, job_limit)
    with StoreWriter(StoreReader(output_directory, reuse)) as writer:
        scheduler = execute_plan(plan, writer, Console(quiet=True), executor, shard and Shard(shard))
        study.export(output_directory)
        if figures:
            study.report(output_directory)
        else:
            report_without_figures(output_directory)
    return StudyExecution(output_directory, trained_specs, scheduler)


def report_without_figures(output_directory):
    """Write the report without rendering figures, which takes most of a small study's time."""
    with mock.patch("study.reporting.report.build_all_charts", return_value=[]):
        return study.report(output_directory)
