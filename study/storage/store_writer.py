"""Write access to a study's store. Only the driver's process writes it."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Self

import numpy as np

from analysis.metrics import GroundTruth
from study.storage.journal_file import back_up_journal, repair_journal
from study.storage.manifest import Manifest, serialize_manifest
from study.storage.status import StudyStatus, serialize_status
from study.storage.store import StoreReader, get_ground_truth_name
from trainables.errors import InputError
from trainables.storage.array_dict import ArrayDict
from trainables.storage.atomic_write import replace_atomically, write_atomically
from trainables.storage.integrity import is_intact_safetensors
from trainables.storage.path_lock import CLAIM_TIMEOUT_SECONDS, LockHeldError, PathLock
from trainables.storage.run_directory import RunDirectory

LOCK_TIMEOUT_SECONDS = 1  # `StoreReader.is_running` acquires the lock briefly


class StoreWriter:
    """Writes the store that `reader` reads. It is a context manager that has the study's lock while it is entered."""

    def __init__(self, reader: StoreReader) -> None:
        self.reader = reader
        self._lock = PathLock(reader.lock_path)
        self._journal_size = 0
        self._exit_callbacks = ExitStack()

    def __enter__(self) -> Self:
        """Acquire the lock, and repair the files that a killed `study run` can leave partly written."""
        reader = self.reader
        reader.check_directory()
        try:
            reader.runs_path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(LOCK_TIMEOUT_SECONDS, on_wait=_print_lock_wait)
        except LockHeldError as error:
            location = f" on {error.host}" if error.host else ""
            raise InputError(f"{reader.directory}: this study is already running{location}") from None
        except OSError as error:
            raise InputError(f"{reader.directory} cannot be written to: {error.strerror}") from error
        with ExitStack() as on_error:
            on_error.callback(self._lock.release)
            if reader.manifest_path.exists():
                reader.read_manifest_json()  # raises if a later version wrote the store
            reader.score_index.repair_file()
            reader.curve_index.repair_file()
            self._repair_journal()
            on_error.pop_all()
        return self

    def __exit__(self, *_exception_info: object) -> None:
        try:
            with suppress(OSError):  # a full disk is reported by the write that stops the study
                self._exit_callbacks.close()
                back_up_journal(self.reader.journal_path)
                self._save_index_entries()
        finally:
            self._lock.release()

    def call_before_unlock(self, callback: Callable[[], None]) -> None:
        """Register a `callback` that ends the writes of other threads, which must not outlast the study's lock."""
        self._exit_callbacks.callback(callback)

    def check_lock(self) -> None:
        """Raise InputError if this process has lost the study's lock."""
        if self._lock.is_lost():
            raise InputError(f"{self.reader.directory}: another `study run` took over while this one was suspended")

    def save_manifest(self, manifest: Manifest) -> None:
        write_atomically(self.reader.manifest_path, serialize_manifest(manifest))

    def save_status(self, status: StudyStatus) -> None:
        self.check_lock()
        write_atomically(self.reader.status_path, serialize_status(status))

    def save_journal(self, content: bytes | bytearray) -> None:
        """Append the end of `content`, which is the complete journal, and sync the file."""
        if len(content) == self._journal_size:
            return
        self.check_lock()
        with self.reader.journal_path.open("ab") as file:
            file.truncate(self._journal_size)  # removes the partial record of an append that failed
            file.write(content[self._journal_size :])
            file.flush()
            os.fsync(file.fileno())
        self._journal_size = len(content)

    def save_arrays(self, name: str, arrays: ArrayDict) -> None:
        """Write the file unless it exists and is intact. `name` must identify the content."""
        if self.reader.read_arrays(name) is None:
            if (path := self.reader.get_arrays_path(name)).exists():
                self.reader.report_damage(path, "It is written again.")
            with replace_atomically(path) as temporary_path:
                np.savez_compressed(temporary_path, **arrays)  # type: ignore[arg-type]

    def save_ground_truth(self, digest: str, ground_truth: GroundTruth) -> None:
        self.save_arrays(get_ground_truth_name(digest), vars(ground_truth))

    def save_pending_changes(self) -> None:
        """Copy the runs that the reader found in `reuse` directories, and save its new index entries."""
        for run, stored in list(self.reader.uncopied_runs.items()):
            self.reader.get_run_directory(run).copy_from(stored.directory)
            del self.reader.uncopied_runs[run]
        self._save_index_entries()

    def discard_damaged_files(self, run: str, directory: RunDirectory) -> None:
        """Prepare `directory` for a job. It must have no open job."""
        if not directory.path.exists():
            return
        directory.delete_partial_files()
        if self.reader.read_intact_result(run, directory) is None:
            if directory.outputs_path.exists() and not directory.result_path.exists():
                self.reader.report_damage(directory.result_path, "Its run is trained again.")
            directory.discard_result()
        if directory.checkpoint_path.exists() and not is_intact_safetensors(directory.checkpoint_path):
            self.reader.report_damage(directory.checkpoint_path, "Its run starts again from step 0.")
            directory.delete_checkpoint()

    def delete_weights(self, run: str) -> None:
        self.reader.get_run_directory(run).weights_path.unlink(missing_ok=True)

    def delete_checkpoint(self, run: str, *, max_step: int) -> None:
        """Delete the run's checkpoint, unless another search has trained the run past `max_step`."""
        directory = self.reader.get_run_directory(run)
        if directory.checkpoint_path.exists():
            result = directory.read_result()
            if result is None or result.steps_done <= max_step:
                directory.delete_checkpoint()

    def delete_step_checkpoints(self, run: str) -> None:
        """Delete the checkpoint of each of the run's step directories that has its result."""
        for directory in map(RunDirectory, self.reader.get_run_directory(run).path.glob("step-*")):
            if directory.checkpoint_path.exists() and (result := directory.read_result()) and result.status != "failed":
                directory.delete_checkpoint()

    def _save_index_entries(self) -> None:
        self.reader.score_index.save_entries()
        self.reader.curve_index.save_entries()

    def _repair_journal(self) -> None:
        path = self.reader.journal_path
        if repair_journal(path):
            self.reader.report_damage(path, "It is repaired, and any trials that were lost are proposed again.")
        if not path.exists():
            path.touch()
        self._journal_size = path.stat().st_size


def _print_lock_wait(host: str) -> None:
    print(f"Waiting up to {CLAIM_TIMEOUT_SECONDS:.0f} s to confirm that this study has stopped on {host}.", flush=True)
