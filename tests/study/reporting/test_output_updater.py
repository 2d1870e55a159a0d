"""Which changes make `study run` write its outputs again, and that it writes nothing otherwise."""

import pickle
import shutil
import sys
import time

import pytest

import study
from study.commands.run import run_study
from study.config.loader import load_document
from study.reporting.output_updater import OutputUpdater
from study.storage.store import StoreReader
from tests.studies import create_serial_executor, write_study
from tests.synthetic import build_fake_run_function

CONTENT = {"seeds": 1, "grid": {"method": ["dance", "ovanet"]}, "report": {"style": "paper.mplstyle"}}


@pytest.fixture
def output_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("study.reporting.report.build_all_charts", lambda results: [])
    # The actual value is up to a second early, and a formatter may have written a source file in that second.
    start_time = time.time()
    monkeypatch.setattr("psutil.Process.create_time", lambda self: start_time)
    (tmp_path / "paper.mplstyle").write_text("font.size: 9")
    write_study(tmp_path, **CONTENT)
    run_and_list_written_files(tmp_path / "out")
    return tmp_path / "out"


def run_and_list_written_files(output_directory):
    def get_inodes():
        paths = [path for pattern in ("*.csv", "report/*", "best/*") for path in output_directory.glob(pattern)]
        return {(path.name, path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}

    previous_inodes, document = get_inodes(), load_document(str(output_directory.parent / "tiny.yaml"), {})
    executor = create_serial_executor([], build_fake_run_function(lambda spec: "complete"))
    options = {"reuse": [], "shard": None, "dry": False, "prepare": False, "debug": False, "with_report": True}
    assert run_study(document, output_directory.parent, output_directory, executor=executor, **options) == 0
    return {name for name, *_ in get_inodes() - previous_inodes}


def test_unchanged_study_writes_no_output_and_prints_same_report(output_directory, capsys):
    expected = study.report(output_directory)
    run_and_list_written_files(output_directory)
    expected_text = capsys.readouterr().out
    assert run_and_list_written_files(output_directory) == set()
    assert expected.findings[0] in expected_text
    assert capsys.readouterr().out == expected_text

    actual = pickle.loads(pickle.dumps(OutputUpdater(StoreReader(output_directory)).get_report()))
    assert actual.runs.equals(expected.runs)
    assert actual._repr_html_() == expected._repr_html_()
    assert run_and_list_written_files(output_directory) == set()


def test_each_change_writes_outputs_again(output_directory, monkeypatch):
    project = output_directory.parent
    (library_path := project / "library.py").write_text("version = 1")
    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr("study.reporting.output_record.InputState.is_code_loaded", lambda self: True)
    changes = [
        ((output_directory / "report" / "results.md").unlink, "results.md"),
        ((output_directory / "best" / "best.yaml").unlink, "best.yaml"),
        (lambda: (output_directory / "runs.csv").write_text("edited"), "runs.csv"),
        (lambda: (output_directory / "report" / "results.tex").write_text("edited\n"), "results.new.tex"),
        (lambda: study.report(output_directory, metric="auroc"), "index.html"),
        (lambda: (project / "paper.mplstyle").write_text("font.size: 10"), "index.html"),
        (lambda: write_study(project, **CONTENT | {"report": {"labels": {"dance": "Ours"}}}), "index.html"),
        (lambda: shutil.rmtree(next((output_directory / "store" / "runs").iterdir())), "summary.csv"),
        (lambda: monkeypatch.setattr("study.reporting.output_record.LIBRARIES", ["library"]), "index.html"),
        (lambda: library_path.write_text("version = 20"), "index.html"),
        (lambda: monkeypatch.setattr(sys, "version", "4.0"), "index.html"),
        (lambda: (output_directory / "store" / "report.state.json").write_text("[1"), "index.html"),
    ]
    for index, (apply_change, expected_name) in enumerate(changes):
        apply_change()
        assert expected_name in run_and_list_written_files(output_directory), index
        assert OutputUpdater(StoreReader(output_directory))._read_summary(), index  # so only the next change counts


def test_outputs_are_not_recorded_if_code_changed_after_process_started(output_directory, monkeypatch):
    (output_directory.parent / "library.py").write_text("version = 1")
    monkeypatch.syspath_prepend(output_directory.parent)
    monkeypatch.setattr("study.reporting.output_record.LIBRARIES", ["library"])
    run_and_list_written_files(output_directory)
    assert "index.html" in run_and_list_written_files(output_directory)
