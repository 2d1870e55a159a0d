"""The driver's file service, called as a faulty or outdated worker would."""

import errno
import itertools
import os
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save

from trainables.storage import job_files
from trainables.storage.file_service import FileKey
from trainables.storage.job_files import JobEndedError, RejectedDataError
from trainables.storage.job_service import service
from trainables.storage.job_service.service import JobFileService
from trainables.storage.run_directory import (
    CHECKPOINT_NAME,
    CURVE_NAME,
    OUTPUTS_NAME,
    WEIGHTS_NAME,
    RunDirectory,
    RunOutputs,
    RunResult,
    serialize_arrays,
)
from trainables.storage.run_progress import RunProgress, read_progress

TOTAL_STEPS = 9
CHECKPOINT, LATER_CHECKPOINT = (serialize_arrays({"weight": np.full(100, value)}) for value in (1.0, 2.0))
COMPLETE = RunResult("complete", TOTAL_STEPS, 1.0, 0.5)


def build_outputs(value):
    return serialize_arrays(RunOutputs(np.full((3, 2), value, np.float32), np.ones(3, np.float32), {}).to_arrays())


def read_files(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.fixture
def files():
    return JobFileService()


@pytest.fixture
def directory(tmp_path):
    return RunDirectory(tmp_path / "runs" / "a")


@pytest.fixture
def open_job(files, directory):
    """The run has `CHECKPOINT`."""
    directory.path.mkdir(parents=True)
    directory.checkpoint_path.write_bytes(CHECKPOINT)
    return lambda: files.open_job(directory, {"seed": 0}, TOTAL_STEPS, image_count=3).job_id


@pytest.mark.parametrize(
    "name",
    ["result.json", "log.txt", "", ".", f"../b/{CHECKPOINT_NAME}", f"step-3/{OUTPUTS_NAME}", "../../other", "ABSOLUTE"],
)
def test_job_can_neither_read_nor_write_other_names(name, files, directory, open_job, tmp_path):
    (other_path := tmp_path / "other").write_bytes(CHECKPOINT)
    directory.save_result(RunResult("failed"))
    key, expected = FileKey(open_job(), name.replace("ABSOLUTE", str(other_path))), read_files(tmp_path)
    with pytest.raises(RejectedDataError):
        files.write_chunks(key, [LATER_CHECKPOINT])
    with pytest.raises(RejectedDataError):
        list(files.read_chunks(key))
    assert read_files(tmp_path) == expected


def test_id_of_reassigned_job_is_rejected(files, directory, open_job):
    files.close_job(old_job_id := open_job())
    new_job_id = open_job()
    for job_id in (old_job_id, None, "..", directory.path.name):
        with pytest.raises(JobEndedError):
            files.write_chunks(FileKey(job_id, CHECKPOINT_NAME), [LATER_CHECKPOINT])
        with pytest.raises(JobEndedError):
            list(files.read_chunks(FileKey(job_id, CHECKPOINT_NAME)))
    assert b"".join(files.read_chunks(FileKey(new_job_id, CHECKPOINT_NAME))) == CHECKPOINT


@pytest.mark.parametrize("split_index", [0, 100, len(LATER_CHECKPOINT)])
def test_upload_of_job_that_ends_meanwhile_changes_nothing(split_index, files, directory, open_job):
    def generate_chunks():
        yield LATER_CHECKPOINT[:split_index]
        files.close_job(job_id)
        assert list(read_files(directory.path)) == [CHECKPOINT_NAME]  # even if the upload never continues
        if rest := LATER_CHECKPOINT[split_index:]:
            yield rest

    with pytest.raises(JobEndedError):
        files.write_chunks(FileKey(job_id := open_job(), CHECKPOINT_NAME), generate_chunks())
    assert (read_files(directory.path), files.error) == ({CHECKPOINT_NAME: CHECKPOINT}, None)


def test_interrupted_truncated_or_altered_upload_leaves_earlier_checkpoint(files, directory, open_job):
    key, rng = FileKey(open_job(), CHECKPOINT_NAME), np.random.default_rng(0)

    def interrupt_after(content):
        yield content
        raise ConnectionResetError

    for index in map(int, rng.integers(len(LATER_CHECKPOINT), size=30)):
        with pytest.raises(ConnectionResetError):
            files.write_chunks(key, interrupt_after(LATER_CHECKPOINT[:index]))
        altered = LATER_CHECKPOINT[:index] + b"\xff" + LATER_CHECKPOINT[index + 1 :]
        for content in (LATER_CHECKPOINT[:index], altered, rng.bytes(index), save({"unchecked": np.ones(1)})):
            with pytest.raises(RejectedDataError):
                files.write_chunks(key, [content])
    assert (read_files(directory.path), files.error) == ({CHECKPOINT_NAME: CHECKPOINT}, None)


def test_upload_is_accepted_with_any_chunk_boundaries(files, directory, open_job):
    key, rng = FileKey(open_job(), CHECKPOINT_NAME), np.random.default_rng(0)
    for content in (LATER_CHECKPOINT, CHECKPOINT) * 10:
        bounds = [0, *sorted(rng.integers(2 ** rng.integers(3, 10), size=5)), len(content)]
        files.write_chunks(key, [memoryview(content)[start:end] for start, end in itertools.pairwise(bounds)])
        assert read_files(directory.path) == {CHECKPOINT_NAME: content}


def test_endless_upload_and_log_are_bounded(files, directory, open_job, monkeypatch):
    monkeypatch.setitem(job_files.MAX_FILE_BYTES, CURVE_NAME, 1000)
    monkeypatch.setattr(service, "MAX_LOG_LENGTH", 1000)
    with pytest.raises(RejectedDataError, match="more than 1,000 bytes"):
        files.write_chunks(FileKey(job_id := open_job(), CURVE_NAME), itertools.repeat(bytes(64)))
    for _ in range(100):
        files.append_log(job_id, "#" * 300)
    stored = read_files(directory.path)
    assert (sorted(stored), stored["log.txt"].count(b"#")) == ([CHECKPOINT_NAME, "log.txt"], 1000)


def test_outputs_and_weights_are_stored_only_with_result(files, directory, open_job):
    files.commit_result(job_id := open_job(), RunResult("stopped", 3, 1.0, 0.5), {OUTPUTS_NAME: build_outputs(3)})
    files.close_job(job_id)
    expected = read_files(directory.path)
    for is_lost in (True, False):
        files.write_chunks(FileKey(job_id := open_job(), OUTPUTS_NAME), [build_outputs(9)])
        files.write_chunks(FileKey(job_id, WEIGHTS_NAME), [CHECKPOINT])
        if not is_lost:
            assert files.commit_result(job_id, replace(COMPLETE, identity={"seed": 7}), {}).identity == {"seed": 0}
        files.close_job(job_id)
        assert (read_files(directory.path) == expected) == is_lost
    stored = read_files(directory.path)
    assert sorted(stored) == [OUTPUTS_NAME, "result.json", f"step-3/{OUTPUTS_NAME}", "step-3/result.json", WEIGHTS_NAME]
    assert (stored[OUTPUTS_NAME], stored[f"step-3/{OUTPUTS_NAME}"]) == (build_outputs(9), build_outputs(3))


@pytest.mark.parametrize(
    ("changes", "attachments"),
    [
        ({"status": "stopped", "steps_done": "/../../other"}, {}),
        ({"status": "stopped"}, {}),
        ({"steps_done": 3}, {}),
        ({"status": "finished"}, {}),
        ({"train_seconds": float("nan")}, {}),
        ({"threshold": None}, {}),
        ({"error": "x" * 10**6}, {}),
        ({"environment": {"device": object()}}, {}),
        ({"location": 1}, {}),
        ({}, {"../other": CHECKPOINT}),
        ({}, {OUTPUTS_NAME: CHECKPOINT}),
        ({}, {OUTPUTS_NAME: serialize_arrays({"logits": np.ones((3, 2)), "unknown_scores": np.ones(4)})}),
        ({}, {OUTPUTS_NAME: serialize_arrays({"logits": np.ones((4, 2)), "unknown_scores": np.ones(4)})}),
        ({}, None),
    ],
)
def test_invalid_result_is_stored_as_failure(changes, attachments, files, directory, open_job, tmp_path):
    attachments = {} if attachments is None else {OUTPUTS_NAME: build_outputs(9)} | attachments
    result = files.commit_result(job_id := open_job(), replace(COMPLETE, **changes), attachments)
    files.close_job(job_id)
    assert (result.status, result.reason[:19]) == ("failed", "The driver rejected")
    assert directory.read_result() == result
    assert sorted(read_files(tmp_path)) == [f"runs/a/{CHECKPOINT_NAME}", "runs/a/result.json"]


def test_invalid_progress_is_rejected(files, directory, open_job):
    files.save_progress(job_id := open_job(), expected := RunProgress("host", 4, TOTAL_STEPS, 1.0))
    with pytest.raises(RejectedDataError, match="invalid step"):
        files.save_progress(job_id, replace(expected, step="5"))
    assert read_progress(directory.path) == expected


def test_full_disk_is_recorded_and_not_raised_to_worker(files, directory, open_job, monkeypatch):
    def raise_disk_full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(JobEndedError):
        files.write_chunks(FileKey(job_id := open_job(), CHECKPOINT_NAME), [LATER_CHECKPOINT])
    assert files.error.errno == errno.ENOSPC
    with pytest.raises(OSError, match="No space"):
        files.commit_result(job_id, COMPLETE, {OUTPUTS_NAME: build_outputs(9)})
    assert read_files(directory.path) == {CHECKPOINT_NAME: CHECKPOINT}
