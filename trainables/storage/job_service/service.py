"""The only code that writes what workers send to run directories."""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from trainables.storage.atomic_write import get_temporary_path
from trainables.storage.file_service import Chunk, FileKey
from trainables.storage.integrity import ChecksumVerifier, is_intact_safetensors
from trainables.storage.job_files import CHUNK_BYTES, MAX_FILE_BYTES, STATE_NAMES, JobEndedError, RejectedDataError
from trainables.storage.job_service.validation import check_progress, check_result, check_safetensors
from trainables.storage.run_directory import CHECKPOINT_NAME, CURVE_NAME, OUTPUTS_NAME, RunDirectory, RunResult
from trainables.storage.run_progress import RunProgress

MAX_LOG_LENGTH = 2**26  # of the characters that one job adds to log.txt
MAX_PROGRESS_WRITES_PER_SECOND = 25  # each takes milliseconds on a network file system


class OpenedJob(NamedTuple):
    """The id of a new job, and which files it resumes from."""

    job_id: str
    has_checkpoint: bool
    has_curve: bool


@dataclass
class _JobState:
    directory: RunDirectory
    identity: dict[str, Any]
    total_steps: int
    image_count: int | None
    readable_names: list[str]
    partial_paths: dict[str, Path] = field(default_factory=dict)  # by name: the uploads that are in progress
    staged_paths: dict[str, Path] = field(default_factory=dict)  # by name: the uploads that wait for the result
    log_length: int = 0
    next_progress_time: float = 0.0
    lock: threading.Lock = field(default_factory=threading.Lock)  # for a check of the job id and the change it permits


class JobFileService:
    """A `FileService` for the jobs that are open. Its two methods may be called in any thread, the others in one.

    A job id is a fencing token: after `close_job`, no call with that id changes a file.
    """

    def __init__(self, read_artifact: Callable[[FileKey], Iterator[Chunk]] | None = None) -> None:
        """`read_artifact` serves the keys that have no job id."""
        self.error: OSError | None = None  # the first error of the driver's disk during a transfer
        self._read_artifact = read_artifact
        self._jobs: dict[str, _JobState] = {}

    def open_job(
        self, directory: RunDirectory, identity: dict[str, Any], total_steps: int, image_count: int | None = None
    ) -> OpenedJob:
        """Start to accept the files of a job that trains the run with `identity`, and predicts `image_count` images."""
        directory.path.mkdir(parents=True, exist_ok=True)
        if directory.checkpoint_path.exists():
            names = [CHECKPOINT_NAME, CURVE_NAME] if is_intact_safetensors(directory.curve_path) else [CHECKPOINT_NAME]
        else:
            names = []
            directory.curve_path.unlink(missing_ok=True)
        self._jobs[job_id := uuid.uuid4().hex] = _JobState(directory, identity, total_steps, image_count, names)
        return OpenedJob(job_id, CHECKPOINT_NAME in names, CURVE_NAME in names)

    def close_job(self, job_id: str) -> None:
        """Reject `job_id` from now on, and delete its uploads that are incomplete or have no result."""
        job = self._jobs.pop(job_id)
        with job.lock:  # an upload that has passed its last check finishes first
            paths = [*job.partial_paths.values(), *job.staged_paths.values()]
        for path in paths:
            path.unlink(missing_ok=True)

    def close_all_jobs(self) -> None:
        for job_id in list(self._jobs):
            self.close_job(job_id)

    def read_chunks(self, key: FileKey) -> Iterator[Chunk]:
        if key.job_id is None and self._read_artifact:
            yield from self._read_artifact(key)
            return
        job = self._get_job(key.job_id)
        if key.name not in job.readable_names:
            raise RejectedDataError(f"the job has no file {key.name!r:.100} to read")
        # A file that was deleted since `open_job` has no chunks, so the worker treats it as damaged.
        with self._record_disk_error(), suppress(FileNotFoundError), (job.directory.path / key.name).open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                self._get_job(key.job_id)
                yield chunk

    def write_chunks(self, key: FileKey, chunks: Iterable[Chunk]) -> None:
        """Store a checkpoint or a curve now. Any other file replaces the stored one only with the job's result."""
        job, name = self._get_job(key.job_id), key.name
        if name not in MAX_FILE_BYTES:
            raise RejectedDataError(f"a job cannot write the file {name!r:.100}")
        path = get_temporary_path(job.directory.path / name)
        with job.lock:
            job.partial_paths[name] = path  # an earlier upload of `name` ends at its next chunk
        try:
            self._receive_file(key, path, chunks, job.image_count)
            with job.lock, self._record_disk_error():
                self._check_upload(key, path)
                del job.partial_paths[name]
                if name in STATE_NAMES:
                    path.replace(job.directory.path / name)
                elif (staged_path := job.staged_paths.setdefault(name, path)) != path:
                    path.replace(staged_path)
        except BaseException:
            with suppress(OSError):
                path.unlink()
            raise

    def save_progress(self, job_id: str, progress: RunProgress) -> None:
        """Check `progress`, and write it unless that would exceed MAX_PROGRESS_WRITES_PER_SECOND over all jobs."""
        job = self._get_job(job_id)
        check_progress(progress, job.total_steps)
        if (now := time.monotonic()) >= job.next_progress_time:
            job.next_progress_time = now + (len(self._jobs) - 1) / MAX_PROGRESS_WRITES_PER_SECOND
            progress.write_file(job.directory.path)

    def append_log(self, job_id: str, text: str) -> None:
        job = self._get_job(job_id)
        if not text or (free_length := MAX_LOG_LENGTH - job.log_length) < 0:
            return
        job.log_length += len(text)
        if len(text) > free_length:
            text = (
                f"{text[:free_length]}\n[The rest is omitted: a job's log has at most {MAX_LOG_LENGTH:,} characters]\n"
            )
        job.directory.append_log(text)

    def commit_result(self, job_id: str, result: RunResult, files: Mapping[str, bytes]) -> RunResult:
        """Store `files`, the job's earlier uploads and then `result`. Return the stored result.

        That is a `failed` result if `result` or one of `files` is not valid.
        """
        job = self._get_job(job_id)
        try:
            for name, content in files.items():
                self.write_chunks(FileKey(job_id, name), [content])
            check_result(result, job.total_steps, has_outputs=OUTPUTS_NAME in job.staged_paths)
        except RejectedDataError as error:
            result = RunResult("failed", error=f"The driver rejected the worker's result: {error}.")
        except JobEndedError:
            assert self.error
            raise self.error from None
        result = replace(result, identity=job.identity)
        if result.threshold is None:
            job.directory.save_result(result)
            return result
        with job.directory.replace_result(result), job.lock:
            for name, path in job.staged_paths.items():
                path.replace(job.directory.path / name)
            job.staged_paths.clear()
        return result

    def _get_job(self, job_id: str | None) -> _JobState:
        if job_id is None or (job := self._jobs.get(job_id)) is None:
            raise JobEndedError(f"the job {job_id!r:.100} is not assigned to a worker")
        return job

    def _check_upload(self, key: FileKey, path: Path) -> None:
        if self._get_job(key.job_id).partial_paths.get(key.name) != path:
            raise RejectedDataError(f"a later upload of {key.name} has started")

    def _receive_file(self, key: FileKey, path: Path, chunks: Iterable[Chunk], image_count: int | None) -> None:
        """Write `chunks` to `path`, and check them. An `OSError` from `chunks` is not one of the driver's disk."""
        is_safetensors, verifier, byte_count = key.name.endswith(".safetensors"), ChecksumVerifier(), 0
        with ExitStack() as stack:
            with self._record_disk_error():
                file = stack.enter_context(path.open("xb", buffering=0))
            for chunk in chunks:
                self._check_upload(key, path)
                view = memoryview(chunk).cast("B")
                if (byte_count := byte_count + len(view)) > MAX_FILE_BYTES[key.name]:
                    raise RejectedDataError(f"{key.name} has more than {MAX_FILE_BYTES[key.name]:,} bytes")
                if is_safetensors:
                    verifier.add_chunk(view)
                with self._record_disk_error():
                    while view:
                        view = view[file.write(view) :]
            with self._record_disk_error():
                if key.name != CURVE_NAME:  # no result depends on the curve, and its checksum reveals any damage
                    os.fsync(file.fileno())
                stack.close()
        if is_safetensors:
            with self._record_disk_error(), suppress(FileNotFoundError):  # `close_job` has deleted the file
                check_safetensors(key.name, path, verifier, image_count)

    @contextmanager
    def _record_disk_error(self) -> Iterator[None]:
        """Hide an `OSError` from the worker, which would take it for an error of its own node."""
        try:
            yield
        except OSError as error:
            self.error = self.error or error
            raise JobEndedError(f"the driver cannot access its store: {error.strerror}") from None
