import json

import numpy as np
import pytest

from trainables.storage import run_directory
from trainables.storage.run_directory import RunDirectory, RunOutputs, RunResult
from trainables.storage.run_progress import PROGRESS_FILE_NAME, RunProgress, read_progress


def save_step(directory, status, step):
    outputs = RunOutputs(np.full((2, 2), step, np.float32), np.ones(2, np.float32), {})
    directory.save_result(RunResult(status, step, threshold=1.0, location="host"), outputs)


def test_location_is_stored_under_released_key(tmp_path):
    save_step(directory := RunDirectory(tmp_path), "stopped", 3)
    RunProgress("host", 4, 9, 1.0).write_file(tmp_path)
    for path in (directory.result_path, tmp_path / PROGRESS_FILE_NAME):
        assert json.loads(path.read_text())["place"] == "host"
    assert directory.read_result().location == read_progress(tmp_path).location == "host"


def test_earlier_step_keeps_its_outputs_after_interrupted_save(tmp_path, monkeypatch):
    directory, write_atomically = RunDirectory(tmp_path), run_directory.write_atomically
    save_step(directory, "stopped", 3)

    def fail_on_result(path, content):
        if path == directory.result_path:
            raise OSError("simulated failure")
        write_atomically(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(run_directory, "write_atomically", fail_on_result)
        with pytest.raises(OSError, match="simulated failure"):
            save_step(directory, "complete", 9)
    save_step(directory, "complete", 9)
    assert directory.get_step_directory(3).read_outputs().logits[0, 0] == 3
    assert directory.read_outputs().logits[0, 0] == 9
