"""Damage each type of stored file in turn: no command may raise anything but InputError, or show another score."""

import random
import re
import shutil
import zipfile
from collections import defaultdict
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from rich.console import Console
from safetensors.torch import load_file, save, save_file

import study
from analysis import metrics
from study.commands.dry_run import describe_dry_run
from study.commands.run import execute_plan
from study.reporting.snapshot import StudySnapshot
from study.storage.store import StoreReader
from study.storage.store_writer import StoreWriter
from tests.photos import write_class_directories
from tests.studies import (
    create_serial_executor,
    load_plan,
    read_journal_trials,
    report_without_figures,
    run_without_ray,
    write_study,
)
from tests.synthetic import build_fake_run_function
from trainables.errors import InputError
from trainables.models.backbones import build_small_network
from trainables.storage.run_directory import RunDirectory
from trainables.training.worker import execute_run

SETTINGS = {"source": "s", "target": "t", "image_size": 8, "batch_size": 4, "seeds": [0], "method": "source_only"}
SEARCH = {"trials": 2, "seeds": 1, "space": ["lr"]}
SCORE_COLUMNS = ["score", "auroc", "rejected"]
# Each study, and patterns of the files to damage in it.
STUDIES = {
    # With 5 steps, the first rung is at step 2, so any job can be stopped one step early.
    "search": ({"search": SEARCH, "steps": 5}, ["out/store/**/*", "out/*/.files.json", "out/study.yaml", "cache/*/*"]),
    "frozen, label-free": (
        {"search": SEARCH | {"selection": "label_free"}, "freeze": True, "weights": "weights.safetensors"},
        ["out/store/geometry/*", "cache/features/*", "cache/weights/*", "cache/prefixes/*"],
    ),
}
# Files that `study run` must report when it writes them again. It does not read a promoted trial's step directory.
REPORTED_FILES = re.compile(r"result\.json|(outputs|checkpoint)\.safetensors|\.np[yz]|searches\.log$")


def truncate_file(path, generator):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * generator.uniform(0.1, 0.7))])


def write_zeros(path, generator):
    content = bytearray(path.read_bytes())
    start, length = int(len(content) * generator.uniform(0.2, 0.4)), len(content) // 2
    content[start : start + length] = bytes(length)
    path.write_bytes(content)


DAMAGES = {
    "truncated": truncate_file,
    "zeros": write_zeros,
    "emptied": lambda path, _: path.write_bytes(b""),
    "missing": lambda path, _: path.unlink(),
}


class Project:
    """A study whose last run is stopped at its checkpoint, with a separate cache."""

    def __init__(self, directory, settings):
        self.directory, self.output_directory = directory, directory / "out"
        write_class_directories(directory / "s", "abc")
        write_class_directories(directory / "t", "abcd", 12)
        save_file(build_small_network(8).state_dict(), directory / "weights.safetensors")
        self.study_file = write_study(directory, **SETTINGS | settings)
        job_count = self.run_study(directory / "reference")
        self.expected_scores = self.read_scores(directory / "reference")
        self.run_study(self.output_directory, job_limit=job_count - 1)

        def train_part(spec, path, until, keep_weights):
            execute_run(spec, path, until - 1)

        run_without_ray(self.study_file, self.output_directory, execute=train_part, job_limit=1)
        for name in ("out", "cache"):
            shutil.copytree(directory / name, directory / "pristine" / name)

    def run_study(self, output_directory, job_limit=None):
        """Train the missing runs without writing the report, and return the number of jobs."""
        executor = create_serial_executor(trained_specs := [], job_limit=job_limit)
        with StoreWriter(StoreReader(output_directory)) as writer:
            execute_plan(load_plan(self.study_file), writer, Console(quiet=True), executor)
        return len(trained_specs)

    def restore_files(self):
        for name in ("out", "cache"):
            shutil.rmtree(self.directory / name)
            shutil.copytree(self.directory / "pristine" / name, self.directory / name)

    def select_files(self, patterns, generator):
        """Return one file of each type, which is its path without digests."""
        files_by_type = defaultdict(list)
        for path in sorted(path for pattern in patterns for path in self.directory.glob(pattern)):
            if path.is_file() and path.stat().st_size:
                files_by_type[re.sub("[0-9a-f]{16,}", "*", str(path.relative_to(self.directory)))].append(path)
        return [generator.choice(paths) for paths in files_by_type.values()]

    @staticmethod
    def read_scores(output_directory):
        runs = StudySnapshot(StoreReader(output_directory)).results.runs
        return runs[runs["status"] == "complete"].set_index(["phase", "run"])[SCORE_COLUMNS].sort_index()


@pytest.mark.parametrize(("settings", "patterns"), STUDIES.values(), ids=STUDIES)
def test_damaged_file_causes_no_traceback_and_changes_no_score(settings, patterns, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("STUDY_CACHE", str(tmp_path / "cache"))
    project, generator = Project(tmp_path, settings), random.Random(0)
    paths = project.select_files(patterns, generator)
    assert len(paths) >= len(patterns)
    for path in paths:
        published_damage = generator.choice(list(DAMAGES))  # reports are slow, so only this damage gets one
        for damage_name, apply_damage in DAMAGES.items():
            project.restore_files()
            pristine_content = path.read_bytes()
            apply_damage(path, generator)
            case = f"{path.relative_to(tmp_path)}, {damage_name}"
            with suppress(InputError):
                study.status(project.output_directory)
            with suppress(InputError):
                scores = project.read_scores(project.output_directory)["auroc"]
                expected = project.expected_scores.loc[scores.index, "auroc"]
                # Before pandas 3, an empty index has no string type.
                pd.testing.assert_series_equal(scores, expected, check_index_type=False, obj=case)
                if damage_name == published_damage and project.output_directory in path.parents:
                    report_without_figures(project.output_directory)
                    study.export(project.output_directory, predictions=True)
            capsys.readouterr()
            project.run_study(project.output_directory)
            pd.testing.assert_frame_equal(
                project.read_scores(project.output_directory), project.expected_scores, obj=case
            )
            if (
                REPORTED_FILES.search(path.name)
                and damage_name != "missing"
                and not path.parent.name.startswith("step-")
            ):
                assert f"{path} is damaged" in capsys.readouterr().out, case
            if path.suffix == ".npy":
                assert path.read_bytes() == pristine_content, case


@pytest.fixture
def grid(tmp_path):
    return run_without_ray(write_study(tmp_path, seeds=2), tmp_path / "out", execute=build_fake_run_function())


@pytest.mark.parametrize("name", ["result.json", "outputs.safetensors"])
def test_damaged_run_counts_as_missing_and_is_only_run_trained_again(name, grid, tmp_path, capsys):
    expected, run = grid.runs, grid.trained_specs[0].hash
    write_zeros(path := grid.output_directory / "store" / "runs" / run / name, random.Random(0))
    assert report_without_figures(grid.output_directory).runs["run"].tolist() == [grid.trained_specs[1].hash]
    assert f"{path} is damaged. Its run counts as missing" in capsys.readouterr().out
    assert any(
        "To do: 1 runs" in line
        for line in describe_dry_run(load_plan(tmp_path / "tiny.yaml"), StoreReader(grid.output_directory))
    )
    repaired = run_without_ray(tmp_path / "tiny.yaml", grid.output_directory, execute=build_fake_run_function())
    assert [spec.hash for spec in repaired.trained_specs] == [run]
    pd.testing.assert_frame_equal(repaired.runs, expected)


def test_damaged_rung_outputs_are_trained_again_when_search_needs_them(tmp_path, capsys):
    path = write_study(tmp_path, seeds=1, search=SEARCH | {"trials": 1}, reject_threshold="method")
    execute = build_fake_run_function()
    expected = run_without_ray(path, tmp_path / "out", execute=execute).runs["first_rung_score"]
    (outputs_path,) = tmp_path.glob("out/store/runs/*/step-*/outputs.safetensors")
    write_zeros(outputs_path, random.Random(0))
    # This setting starts a new search of the same runs, and has the value that the fake runs use.
    repaired = run_without_ray(path, tmp_path / "out", execute=execute, reject_threshold=1.0)
    assert f"{outputs_path} is damaged" in capsys.readouterr().out
    assert [spec.hash for spec in repaired.trained_specs] == [outputs_path.parent.parent.name]
    pd.testing.assert_series_equal(repaired.runs["first_rung_score"], expected)


def test_zeros_are_detected_in_outputs_without_a_checksum(grid):
    paths = [
        grid.output_directory / "store" / "runs" / spec.hash / "outputs.safetensors" for spec in grid.trained_specs
    ]
    for path, zeroed_rows in zip(paths, (slice(100, 130), slice(None, None, 2)), strict=True):
        arrays = load_file(path)
        arrays["unknown_scores"][zeroed_rows] = 0  # a range, as in a partial copy; scattered, as from a clamp
        path.write_bytes(save(arrays))
    assert StudySnapshot(StoreReader(grid.output_directory)).results.runs["run"].tolist() == [
        grid.trained_specs[1].hash
    ]


def list_trials(output_directory):
    return [(trial.params, trial.state, trial.value) for trial in read_journal_trials(output_directory)[0]]


@pytest.mark.parametrize("has_backup", [True, False])
def test_zeros_in_journal_lose_no_trial(has_backup, tmp_path):
    path = write_study(tmp_path, seeds=1, steps=40, search={"trials": 5, "seeds": 1})
    output_directory = run_without_ray(path, tmp_path / "out", execute=build_fake_run_function()).output_directory
    expected = list_trials(output_directory)
    write_zeros(output_directory / "store" / "searches.log", random.Random(0))
    if not has_backup:
        (output_directory / "store" / "searches.log.gz").unlink(missing_ok=True)
    describe_dry_run(load_plan(path), StoreReader(output_directory))
    run_without_ray(path, output_directory, execute=build_fake_run_function())
    assert list_trials(output_directory) == expected


def test_unchanged_outputs_are_not_read_to_list_scores(grid, monkeypatch):
    for name in ("read_outputs", "has_intact_outputs"):
        monkeypatch.delattr(RunDirectory, name)
    assert StudySnapshot(StoreReader(grid.output_directory)).results.runs["score"].tolist() == pytest.approx(
        grid.runs["score"].tolist()
    )


def test_runs_are_scored_again_when_metric_code_changes(grid, tmp_path, monkeypatch):
    (edited_file := tmp_path / "metrics.py").write_text("# edited")
    monkeypatch.setattr(metrics, "__file__", str(edited_file))
    monkeypatch.setitem(metrics.METRIC_REGISTRY, "auroc", metrics.Metric("AUROC", lambda run: 0.125))
    assert StudySnapshot(StoreReader(grid.output_directory)).results.runs["auroc"].tolist() == [12.5, 12.5]


def test_store_works_where_savez_takes_every_keyword_as_an_array(tmp_path, monkeypatch):
    """NumPy 2.0 and 2.1 have no `allow_pickle` parameter there."""

    def save_arrays(path, **arrays):
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w") as file:
                    np.save(file, array)

    monkeypatch.setattr(np, "savez_compressed", save_arrays)
    execution = run_without_ray(write_study(tmp_path, seeds=1), tmp_path / "out", execute=build_fake_run_function())
    assert execution.output_directory / "best" / "best.seed0.csv" in study.export(
        execution.output_directory, predictions=True
    )
