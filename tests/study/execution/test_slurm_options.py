"""The options of sbatch that `study slurm` adopts or rejects, and the memory that its script requests."""

import os
import re
import shlex

import pytest

import study
from study.execution.local_ray import _translate_rocr_devices
from study.execution.node_server import _expand_variables
from study.execution.slurm.job_options import SlurmOptions, resolve_job_resources
from tests.studies import write_study
from trainables.errors import InputError


def resolve_arguments(sbatch, **options):
    return resolve_job_resources(SlurmOptions(sbatch=shlex.split(sbatch), **options))


@pytest.mark.parametrize(
    ("sbatch", "options"),
    [
        ("--gres=gpu:a100:4", {"gpus": 4, "gpu_type": "a100"}),
        ("--gres gpu:4", {"gpus": 4}),
        ("--gres=gpu", {}),
        ("--gres=gpu:1g.5gb", {"gpu_type": "1g.5gb"}),
        ("--gres=none", {"gpus": 0}),
        ("--gpus-per-node=v100:2", {"gpus": 2, "gpu_type": "v100"}),
        ("--gpus-per-task 2 --ntasks-per-node=1", {"gpus": 2}),
        ("-G 8 -n2 -N2", {"nodes": 2, "gpus": 4}),
        ("--nodes=3 -c 5 -t 2-00 --mem=9G", {"nodes": 3, "cpus": 5, "time": "2-00", "mem": "9G"}),
        ("--cpus-per-gpu=3 --gpus=2", {"gpus": 2, "cpus": 6}),
        ("-a 1-7", {"array": 7}),
    ],
)
def test_sbatch_option_equals_option_of_study_slurm(sbatch, options):
    assert resolve_arguments(sbatch) == resolve_arguments("", **options) == resolve_arguments(sbatch, **options)


def test_unrelated_options_are_passed_unchanged():
    lines = ["--mem-bind=local", "--gres-flags enforce-binding", "--time-min=60", "--nodelist=a", "-pN2", "-H", "-C c"]
    assert [option.format_line() for option in resolve_arguments(" ".join(lines)).other_options] == lines


@pytest.mark.parametrize(
    ("sbatch", "options", "message"),
    [
        ("--gres=gpu:4", {"gpus": 1}, "--gpus 1 and sbatch's --gres=gpu:4 disagree"),
        ("--gres=gpu:2 --gpus-per-node=4", {}, "disagree"),
        ("--mem-per-cpu=1G", {"mem": "8G"}, "disagree"),
        ("-N 2-4", {}, "one positive integer"),
        ("-HN2", {}, "pass -N2 as a separate argument"),
        ("--gpus=3", {"nodes": 2}, "the same number of GPUs"),
        ("--gres=gpu:a:1,gpu:b:1", {}, "disagree"),
        ("--gres=shard:1", {}, "a complete GPU"),
        ("'--gres=tmp:1 --wrap=a'", {}, "each entry must be"),
        ("--gpus-per-socket=1", {}, "use --gpus"),
        ("--ntasks=4", {}, "one task per node"),
        ("--ntasks-per-gpu=1", {}, "one task per node"),
        ("--array=0-3", {}, "1-N"),
        ("--array=1-3 -N2", {}, "each job of --array has one node"),
        ("--signal=TERM@60", {}, "its own signal"),
        ("--sig=TERM@60", {}, "may abbreviate --signal"),
        ("--cpus-per-t=4", {}, "may abbreviate --cpus-per-task"),
        ("-t 1", {}, "needs 3 minutes"),
        ("--mem=1.5G", {}, "an integer with a unit"),
        ("--mem-per-gpu=8G", {"gpus": 0}, "use --mem"),
        ("-p gpu :", {}, "at most one value"),
        ("", {"gpu_type": "a100\ntouch ran"}, "a type that `sinfo"),
        ("", {"gpu_type": "a100", "gpus": 0}, "omit one of them"),
        ("", {"nodes": 0}, "at least 1"),
    ],
)
def test_unsupported_option_is_rejected(sbatch, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        resolve_arguments(sbatch, **options)


def test_script_uses_adopted_options(tmp_path):
    path = write_study(tmp_path)
    script = study.slurm(path, sbatch=["--gres=tmp:9G,gpu:a100:4", "--mem-per-gpu=8G"])
    assert re.findall(r"--(?:gres|mem).*", script) == ["--gres=gpu:a100:4,tmp:9G", "--mem-per-gpu=8G"]
    assert "run_command+=(--gpus 4)" in script
    assert "#SBATCH --array=1-9%2\n" in study.slurm(path, sbatch=["--array=1-9%2"])
    assert "--cache='$TMPDIR/$(a)'" in study.slurm(path, nodes=2, node_cache="$TMPDIR/$(a)")


def test_default_memory_request_follows_estimate(tmp_path):
    def get_request(path, **options):
        return re.findall(r"#SBATCH --mem=(\d+)G", study.slurm(path, gpus=0, **options))

    path = write_study(tmp_path)
    assert get_request(path, cpus=1) == ["3"]  # 1.25 × (1 GB for the driver and Ray + 0.8 GB for each worker)
    assert get_request(path, cpus=16) == ["17"]
    assert get_request(path, mem="default") == []
    with pytest.raises(InputError, match=r"--mem is 1G, but a run may need .* pass --mem 2G or more"):
        get_request(path, mem="1G")
    assert get_request(write_study(tmp_path, source="/data/on/the/cluster"), cpus=16) == ["64"]


def test_node_cache_expands_variables_of_node(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SCRATCH": "/local"})
    assert _expand_variables("$SCRATCH/cache") == "/local/cache"
    with pytest.raises(InputError, match="variable that is unset"):
        _expand_variables("$TMPDIR/cache")


@pytest.mark.parametrize(
    ("environment", "expected_devices"),
    [
        ({}, None),
        ({"ROCR_VISIBLE_DEVICES": "2,5"}, "0,1"),
        ({"ROCR_VISIBLE_DEVICES": ""}, ""),
        ({"ROCR_VISIBLE_DEVICES": "2,5", "HIP_VISIBLE_DEVICES": "1"}, "1"),
    ],
)
def test_rocr_devices_are_translated_to_hip_indices(environment, expected_devices, monkeypatch):
    monkeypatch.setattr(os, "environ", environment)
    _translate_rocr_devices()
    assert os.environ.get("HIP_VISIBLE_DEVICES") == expected_devices
