"""End-to-end tests of the `study` executable, with a local Ray instance."""

import os
import shlex
import signal
import subprocess
import sys
import time

import pandas as pd
import psutil
import pytest

import study
from study.execution.ray_processes import signal_processes
from study.storage.store import StoreReader
from study.storage.store_writer import StoreWriter
from tests.studies import STUDY_EXECUTABLE, run_command, run_without_ray, write_study
from trainables.storage.run_directory import RunDirectory

PATH_PROBE_SOURCE = """
import os, signal, sys, time
from trainables.methods.source_only import SourceOnly

class Probing(SourceOnly):
    def start_stage(self, target):
        print("writable by others:", [path for path in sys.path if os.path.isdir(path) and os.stat(path).st_mode & 2])
        if (process_id := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.WIFSIGNALED(os.waitpid(process_id, 0)[1]), "multiprocessing.Pool.terminate would block"
        time.sleep(1)
"""


def read_results(output_directory):
    return {path.parent.name: path.read_bytes() for path in (output_directory / "store" / "runs").glob("*/result.json")}


def test_run_succeeds_in_directory_with_shadowing_modules_and_rerun_trains_nothing(tmp_path):
    project_directory = tmp_path / "mes études"
    search = {"trials": 3, "seeds": 1, "space": ["tau"], "early_stopping": False}
    path = write_study(project_directory, seeds=2, search=search, sensitivity={"batch_size": [18]})
    for name in ("study.py", "analysis.py", "trainables.py"):
        (project_directory / name).write_text("raise SystemExit('the wrong module')")
    (temporary_directory := tmp_path / ("t" * 150)).mkdir()

    first_run = run_command(
        "run", path.name, cwd=project_directory, TMPDIR=str(temporary_directory), STUDY_CACHE="cache"
    )
    assert (first_run.returncode, first_run.stderr) == (0, "")
    output_directory = project_directory / "results" / "tiny"
    assert "tuned" in first_run.stdout
    assert str(output_directory / "report" / "index.html") in first_run.stdout
    assert {"batch_size.pdf", "sensitivity.png", "sensitivity.csv"} < {
        path.name for path in (output_directory / "report").iterdir()
    }
    columns = ["run", "phase", "score", "auroc"]
    pd.testing.assert_frame_equal(
        pd.read_csv(output_directory / "runs.csv")[columns], run_without_ray(path, tmp_path / "serial").runs[columns]
    )

    initial_results = read_results(output_directory)
    second_run = run_command("run", output_directory)
    assert "Nothing to train" in second_run.stdout
    assert read_results(output_directory) == initial_results
    assert (
        f"finished, {len(initial_results)} of {len(initial_results)} runs done"
        in run_command("status", output_directory).stdout
    )


@pytest.mark.parametrize(
    "signal_number",
    [
        signal.SIGINT,
        *(pytest.param(signal_number, marks=pytest.mark.full) for signal_number in (signal.SIGTERM, signal.SIGHUP)),
    ],
)
def test_interrupted_study_saves_checkpoint_and_resumes_from_python_api(signal_number, tmp_path, capsys):
    path = write_study(tmp_path, method="source_only", augment="weak", grid={"steps": [2, 2500]}, seeds=1)
    output_directory = tmp_path / "out"
    with subprocess.Popen([STUDY_EXECUTABLE, "run", path, "--out", output_directory], start_new_session=True) as driver:
        while not (read_results(output_directory) and any(output_directory.glob("store/runs/*/progress.json"))):
            assert driver.poll() is None
            time.sleep(0.05)
        with pytest.raises(study.InputError, match="already running"), StoreWriter(StoreReader(output_directory)):
            pass
        assert "tiny: running" in run_command("status", output_directory).stdout
        processes = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
        if signal_number == signal.SIGTERM:  # as scancel does
            signal_processes(reversed(processes), signal_number)
        else:  # a terminal sends Ctrl-C and hangup to the entire process group
            os.killpg(driver.pid, signal_number)
    assert driver.returncode == 128 + signal_number
    assert not psutil.wait_procs(processes, timeout=10)[1]
    initial_results, (checkpoint,) = read_results(output_directory), output_directory.rglob("checkpoint.safetensors")
    assert len(initial_results) == 1
    assert 0 < RunDirectory(checkpoint.parent).read_checkpoint()["step"] < 2500

    report = study.run(output_directory)
    assert report.runs["steps_done"].tolist() == [2, 2500]
    assert initial_results.items() <= read_results(output_directory).items()
    assert "2 of 2 runs done" in capsys.readouterr().out
    assert "ray" not in sys.modules


def test_study_survives_closed_pipe_and_cleared_cache_with_no_world_writable_import_path(tmp_path, monkeypatch):
    monkeypatch.setenv("STUDY_CACHE", str(tmp_path / "cache"))
    study.prepare(write_study(tmp_path, image_size=24))
    [unused_entry, _] = (tmp_path / "cache" / "pixels").glob("*.npy")
    (tmp_path / "probing.py").write_text(PATH_PROBE_SOURCE)
    path, output_directory = write_study(tmp_path, method="probing.py:Probing", seeds=4), tmp_path / "out"
    with subprocess.Popen([STUDY_EXECUTABLE, "run", path, "--out", output_directory], stdout=subprocess.PIPE) as driver:
        driver.stdout.readline()
        driver.stdout.close()
        while driver.poll() is None and not any(output_directory.glob("store/runs/*/progress.json")):
            time.sleep(0.05)
        study.cache(clear=True)
    assert (driver.returncode, unused_entry.exists()) == (0, False)
    assert pd.read_csv(output_directory / "runs.csv")["status"].tolist() == ["complete"] * 4
    assert {log.read_text() for log in output_directory.rglob("log.txt")} == {"writable by others: []\n"}
    assert not list(study.cache(clear=True).iterdir())


INTERRUPT_ON_IMPORT_SCRIPT = """
import runpy, signal, sys

module = sys.argv.pop(1)
sys.addaudithook(lambda event, args: event == "import" and args[0] == module and signal.raise_signal(signal.SIGINT))
runpy.run_module("study", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["typer", "yaml", "torch"])
def test_ctrl_c_during_imports_prints_no_traceback(module, tmp_path):
    arguments = [sys.executable, "-c", INTERRUPT_ON_IMPORT_SCRIPT, module, "run", write_study(tmp_path)]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr[:12]) == (130, "Interrupted.")


def test_invalid_input_exits_with_status_2_and_writes_nothing(tmp_path):
    result = run_command("run", write_study(tmp_path, lamda1=1).name, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (
        2,
        "error: tiny.yaml: there is no key lamda1; did you mean lambda1?\n",
    )
    assert not (tmp_path / "results").exists()


def test_run_does_not_overwrite_user_files(tmp_path):
    path = write_study(tmp_path, "study.yaml")
    original_text = path.read_text()
    result = run_command("run", path, "--out", tmp_path)
    assert (result.returncode, path.read_text()) == (2, original_text)
    assert "not a study" in result.stderr


@pytest.mark.parametrize("command", ["status", "report", "export"])
def test_command_rejects_directory_without_study(command, tmp_path):
    result = run_command(command, tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])


def test_dry_run_succeeds_with_ascii_output_encoding(tmp_path):
    result = run_command("run", write_study(tmp_path), "--dry-run", cwd=tmp_path, PYTHONIOENCODING="ascii")
    assert (result.returncode, result.stderr) == (0, "")


def test_recipes_are_listed_and_printed():
    assert run_command("recipes").stdout.startswith("demo ")
    assert run_command("recipes", "demo").stdout == study.recipes().loc["demo", "text"]


@pytest.mark.full
def test_study_stops_on_full_disk_and_resumes_after_space_is_added(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    run_command_line = shlex.join(
        [STUDY_EXECUTABLE, "run", str(write_study(tmp_path, seeds=12)), "--out", str(disk / "out")]
    )
    checksum_command = "sha256sum disk/out/store/runs/*/result.json"
    script = (
        f"mount -t tmpfs -o size=500k none disk || exit 77; "
        f"{run_command_line} > first 2>&1; echo $? > status; {checksum_command} > before; "
        f"grep -l complete disk/out/store/runs/*/result.json > complete; "
        f"mount -o remount,size=50m disk; {run_command_line} && {checksum_command} > after"
    )
    result = subprocess.run(
        ["unshare", "--map-root-user", "--mount", "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    if not (tmp_path / "status").exists():
        pytest.skip("a private mount cannot be created on this machine")
    first_output, exit_status, initial_checksums, complete_paths = (
        (tmp_path / name).read_text() for name in ("first", "status", "before", "complete")
    )
    assert exit_status == "1\n"
    assert "the disk is full" in first_output, first_output
    assert "12 of 12 runs done" in result.stdout, result.stderr
    finished_checksums = {line for line in initial_checksums.splitlines() if line.split()[1] in complete_paths}
    assert 0 < len(finished_checksums) < 12
    assert finished_checksums < set((tmp_path / "after").read_text().splitlines())


@pytest.mark.parametrize(("content", "exit_status"), [({}, 0), ({"lamda1": 1}, 2)])
def test_new_study_on_gpu_starts_ray_before_planning(content, exit_status, tmp_path):
    script = (
        "import sys, torch; torch.cuda.device_count = lambda: 1\n"  # Ray's GPU is fake, and the worker uses the CPU
        "import study.commands.run, study.__main__\n"
        "build_plan = study.commands.run.build_plan\n"
        "study.commands.run.build_plan = lambda *args, **kwargs: "
        "print('ray' in sys.modules) or build_plan(*args, **kwargs)\n"
        "study.__main__.main()"
    )
    arguments = [sys.executable, "-c", script, "run", write_study(tmp_path, **content).name]
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as driver:
        output = driver.stdout.read()
    assert (driver.returncode, output.splitlines()[0]) == (exit_status, "True")
    assert ("Training up to 3 at a time, on 1 GPU." in output) == (exit_status == 0)
    assert (tmp_path / "results" / "tiny" / "runs.csv").exists() == (exit_status == 0)
