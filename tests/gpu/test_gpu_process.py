"""The driver computes frozen features in a child process, and so creates no CUDA context."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from trainables.runtime.gpu_process import call_in_gpu_process, reuse_gpu_process


def test_calls_reuse_one_child_process_that_then_exits(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    with reuse_gpu_process():
        for name in "ab":
            call_in_gpu_process(lambda path: path.write_text(str(os.getpid())), tmp_path / name)
    [process_id] = {int(path.read_text()) for path in tmp_path.iterdir()}
    assert process_id != os.getpid()
    with pytest.raises(ProcessLookupError):
        os.kill(process_id, 0)


def test_caching_frozen_features_does_not_initialize_cuda(tmp_path):
    script = (
        "import numpy, torch; from tests.runs import build_spec; torch.cuda.is_available = lambda: True; "
        "print(numpy.load(build_spec(freeze=True).data.target.strong_features_path).shape, torch.cuda.is_initialized())"
    )
    environment = os.environ | {"STUDY_CACHE": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=environment)
    assert output.splitlines()[-1] == b"(60, 64) False"
