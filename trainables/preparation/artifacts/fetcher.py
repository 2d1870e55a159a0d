"""The transfer of artifacts from the driver to the cache of a worker's node."""

import os
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from rich.filesize import decimal

from trainables.errors import InputError
from trainables.preparation.artifacts.artifact import Artifact
from trainables.runtime.job_file_client import TransferCanceledError
from trainables.storage.atomic_write import replace_atomically
from trainables.storage.cache import get_cache_directory, has_checksum, lock_for_writing, record_checksum
from trainables.storage.file_service import FileKey, FileService
from trainables.storage.integrity import get_stamp
from trainables.storage.job_files import NodeError


class ChecksumError(InputError):
    """The bytes that the driver sent are not those that it had described."""


class ArtifactFetcher:
    """Finds the local file of an artifact, and fetches it if there is none. Its calls block."""

    def __init__(self, files: FileService, is_canceled: Callable[[], bool] = lambda: False) -> None:
        self._files, self._is_canceled = files, is_canceled

    def resolve_entry(self, artifact: Artifact) -> Path:
        """Return the node's cache entry if it has the driver's bytes. An entry with other bytes is left as it is."""
        path = get_cache_directory() / artifact.name
        with suppress(OSError):  # the entry is missing
            if _is_matching_entry(path, get_stamp(path), artifact.checksum):
                return path
        return self.fetch_file(artifact, artifact.name)

    def fetch_file(self, artifact: Artifact, description: str) -> Path:
        """Return the node's copy of the artifact. If several workers ask at once, one fetches it and the rest wait."""
        path = artifact.fetched_path
        if has_checksum(path, artifact.checksum):
            return path
        try:
            with lock_for_writing(path):
                if not has_checksum(path, artifact.checksum):
                    path.unlink(missing_ok=True)
                    self._download_file(artifact, description)
        except ConnectionError:  # of the file service
            raise
        except OSError as error:
            raise _build_cache_error(artifact, f"cannot be written to ({error.strerror or error})") from error
        return path

    def _download_file(self, artifact: Artifact, description: str) -> None:
        path, checksum = artifact.fetched_path, 0
        if (free_bytes := shutil.disk_usage(path.parent).free) < artifact.byte_count:
            raise _build_cache_error(artifact, f"has {decimal(free_bytes)} free")
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            for chunk in self._files.read_chunks(FileKey(None, artifact.key)):
                if self._is_canceled():
                    raise TransferCanceledError
                checksum = zlib.crc32(chunk, checksum)
                file.write(chunk)
                _start_writeback(file, len(chunk))
            if (file.tell(), f"{checksum:08x}") != (artifact.byte_count, artifact.checksum):
                raise ChecksumError(
                    f"{description} has changed since the study started, or was damaged in transfer; "
                    "run the study again"
                )
        record_checksum(path, artifact.checksum)


@cache
def _is_matching_entry(path: Path, stamp: str, checksum: str) -> bool:
    """The result is cached by `stamp`, because a read-only cache cannot record that a file has been checked."""
    return has_checksum(path, checksum)


def _start_writeback(file: BinaryIO, byte_count: int) -> None:
    """Start to write the last `byte_count` bytes to disk, so that the final fsync does not wait for the entire file."""
    if hasattr(os, "posix_fadvise"):  # Linux starts the writeback of dirty pages, and keeps them in the page cache
        os.posix_fadvise(file.fileno(), file.tell() - byte_count, byte_count, os.POSIX_FADV_DONTNEED)


def _build_cache_error(artifact: Artifact, problem: str) -> NodeError:
    return NodeError(
        f"the cache, {get_cache_directory()}, {problem}, and a run needs a file of {decimal(artifact.byte_count)} in "
        "it; run `study cache --clear` on that node, or set STUDY_CACHE there to a writable directory with more space"
    )
