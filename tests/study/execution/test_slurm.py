"""The script of `study slurm`, run by bash with a fake `python` and `scontrol`.

`benchmarks/cluster/real_slurm.py` runs it under a real SLURM.
"""

import os
import signal
import subprocess
import sys
import time

import pytest
from jinja2 import UndefinedError

import study
from study.execution.slurm.script import _load_template
from tests.studies import run_command, write_study
from trainables.errors import InputError

FAKE_PYTHON = f"""#!{sys.executable}
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), sys.exit(143)))
open("arguments", "w").write("\\n".join(sys.argv[1:]))
time.sleep(float(os.environ.get("SLEEP_SECONDS", 0)))
sys.exit(1)
"""
FAKE_SCONTROL = '#!/bin/sh\necho "$@" > scontrol.log\n'


@pytest.fixture
def start_job(tmp_path):
    for name, text in {"python": FAKE_PYTHON, "scontrol": FAKE_SCONTROL}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "set up.sh").write_text(f"PATH={tmp_path}:$PATH")

    def start_script(path, *options, **environment):
        script = run_command("slurm", path, "--setup", "set up.sh", "--mem=default", *options, cwd=tmp_path).stdout
        (tmp_path / "job.sh").write_text(script)
        environment = os.environ | {"SLURM_JOB_ID": "7"} | environment
        return subprocess.Popen(["bash", "job.sh"], cwd=tmp_path, env=environment), script

    return start_script


def test_script_quotes_user_input_and_returns_driver_exit_status(start_job, tmp_path):
    path = write_study(tmp_path / "it's $(touch ran) `touch ran`", name="a.yaml")
    path.write_text(path.read_text() + 'name: "x\\ntouch ran"')
    process, script = start_job(path, "--gpus", 2, "--set", "tau=0.1", "--", "-p", "gpu", "--comment", "a b; touch ran")
    assert process.wait() == 1
    arguments = (tmp_path / "arguments").read_text().splitlines()
    assert {str(path), "--set=tau=0.1"} < set(arguments)
    assert arguments[-2:] == ["--gpus", "2"]
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "scontrol.log").exists()
    for line in (
        "--gres=gpu:2",
        "--cpus-per-task=16",
        "--signal=B:USR1@180",
        "--requeue",
        "-p gpu",
        '--comment "a b; touch ran"',
    ):
        assert f"\n#SBATCH {line}\n" in script


def test_time_limit_signal_stops_driver_and_requeues_job(start_job, tmp_path):
    process, _ = start_job(write_study(tmp_path), SLEEP_SECONDS="60")
    while not (tmp_path / "arguments").exists():
        time.sleep(0.05)
    process.send_signal(signal.SIGUSR1)
    assert process.wait(20) == 143
    assert (tmp_path / "scontrol.log").read_text() == "requeue 7\n"


def test_array_job_uses_shard_and_output_directory_of_its_task_id(start_job, tmp_path):
    process, script = start_job(write_study(tmp_path), "--array", 5, SLURM_ARRAY_TASK_ID="3")
    process.wait()
    assert f"--out\n{tmp_path}/results/tiny-shards/3\n--shard\n3/5" in (tmp_path / "arguments").read_text()
    assert "#SBATCH --array=1-5\n" in script


def test_multi_node_script_is_valid_bash_and_contains_no_token():
    script = study.slurm("demo", nodes=3, gpus=4, time="0-1")
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert script == study.slurm("demo", nodes=3, gpus=4, time="0-1")  # a token would be random
    assert "--cpus 32 --gpus 4" in script


def test_undefined_template_variable_raises():
    with pytest.raises(UndefinedError, match="job_name"):
        _load_template().render()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"array": 2}, "a search needs one driver"),
        ({"time": "2h"}, "in SLURM's time format"),
        ({"time": "1:30"}, "needs 3 minutes"),
        ({"sbatch": ["--comment=a\nb"]}, "is not an option of sbatch"),
        ({"setup": "nowhere.sh"}, "no such file"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        study.slurm("demo", **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"lamda1": 0.1}, "did you mean lambda1"),
        ({"method": "dnce"}, "did you mean dance"),
        ({"grid": {"batch_size": [36, 1]}}, "batch_size is 1"),
        ({"backbone": "resnet5O"}, "did you mean resnet50"),
    ],
)
def test_invalid_study_is_rejected_before_it_is_queued(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        study.slurm(write_study(tmp_path, source="/data/on/the/cluster", **content))
