"""The slow libraries that each phase of a study must not import."""

import json
import subprocess
import sys

import torch

import study
from tests.studies import load_plan, write_study
from trainables.models.memory_profile import cache_memory_profile
from trainables.storage.atomic_write import write_atomically

SCRIPT = """
import json, sys

def print_modules():
    print(json.dumps(list(sys.modules)), file=sys.stderr)

import study.cli, study.config.loader, study.execution.executor
print_modules()
study.dry_run(sys.argv[1], overrides={"backbone": "resnet18"})
print_modules()
study.debug(sys.argv[1])
print_modules()
"""
UNUSED_LIBRARIES = {"matplotlib", "pandas", "ray", "scipy", "sklearn", "timm", "torch._dynamo", "torchvision"}


def test_planning_and_training_with_populated_cache_import_no_unused_library(tmp_path, monkeypatch):
    monkeypatch.setenv("STUDY_CACHE", str(tmp_path / "cache"))
    path = write_study(tmp_path, method="source_only", steps=1)
    spec = load_plan(path, backbone="resnet18").cells[0].base.build_run_spec(0)
    cache_memory_profile(spec.settings)
    write_atomically(spec.initial_weights, b"a dry run does not read the weights")
    result = subprocess.run([sys.executable, "-c", SCRIPT, path], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    before_ray, after_dry_run, after_training = (set(json.loads(line)) for line in result.stderr.splitlines())
    assert not before_ray & {"torch", *UNUSED_LIBRARIES}
    assert "torch" in after_dry_run  # it starts no child process
    assert not after_dry_run & UNUSED_LIBRARIES
    assert not after_training & UNUSED_LIBRARIES
    assert "of which 44.8 MB is the weights" in result.stdout  # 11.2 million parameters in float32


def test_dry_run_preserves_random_state_of_caller(tmp_path, capsys):
    state = torch.get_rng_state()
    study.dry_run(write_study(tmp_path), out=tmp_path / "out")
    assert "To do: " in capsys.readouterr().out
    assert torch.equal(torch.get_rng_state(), state)
