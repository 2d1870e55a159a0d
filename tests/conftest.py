import os
from pathlib import Path

import pytest
import torch

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it on import
os.environ.pop("RAY_ADDRESS", None)  # a test must not train on the developer's cluster
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import, and then runs its kernels on the CPU


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("STUDY_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("STUDY_DATA"):
        pytest.skip("STUDY_DATA does not name a directory of real data")
    return Path(os.environ["STUDY_DATA"]).absolute()
