"""The driver's table of the artifacts that workers may read."""

from collections.abc import Hashable, Iterator
from pathlib import Path

from trainables.errors import InputError
from trainables.preparation.artifacts.artifact import Artifact
from trainables.preparation.run_inputs import list_cache_entries
from trainables.run_spec import RunSpec
from trainables.storage.cache import get_checksum
from trainables.storage.digests import compute_file_digest
from trainables.storage.file_service import Chunk, FileKey
from trainables.storage.integrity import compute_checksum, get_stamp
from trainables.storage.job_files import CHUNK_BYTES


class ArtifactRegistry:
    """Describes the input files of runs, and serves those files and no others. Any thread may call `read_chunks`."""

    def __init__(self) -> None:
        self._paths: dict[str, Path] = {}  # by `Artifact.key`
        self._artifacts: dict[tuple[Path, str], Artifact] = {}  # by path and stamp
        self._entry_paths: dict[Hashable, list[Path]] = {}  # by configuration

    def add_cache_entries(self, spec: RunSpec) -> list[Artifact]:
        """Register the cache entries that the run reads. Raise InputError if one is missing or damaged."""
        key = spec.method, spec.version, repr(spec.settings), spec.data, spec.initial_weights, spec.prompts
        if key not in self._entry_paths:
            self._entry_paths[key] = list_cache_entries(spec)
        return [self._add_cache_entry(path) for path in self._entry_paths[key]]

    def add_method_file(self, path: Path, expected_digest: str | None) -> Artifact:
        """Register a file that a custom method reads. Raise InputError if it is not the file that was hashed."""
        try:
            key = path, get_stamp(path)
            if key not in self._artifacts:
                with path.open("rb") as file:
                    self._store_artifact(key, compute_file_digest(path), compute_checksum(file))
        except OSError as error:
            raise InputError(f"{path}, which the method reads, is no longer readable: {error.strerror}") from error
        if expected_digest not in (None, self._artifacts[key].name):
            raise InputError(
                f"{path}, which the method reads, has changed since the study started; run the study again"
            )
        return self._artifacts[key]

    def read_chunks(self, key: FileKey) -> Iterator[Chunk]:
        if (path := self._paths.get(key.name)) is None:
            raise InputError(f"{key.name!r} is not the key of a registered artifact")
        try:
            with path.open("rb", buffering=0) as file:
                while chunk := file.read(CHUNK_BYTES):
                    yield chunk
        except OSError as error:
            raise InputError(f"the driver cannot read {path} ({error.strerror}); run the study again") from error

    def _add_cache_entry(self, path: Path) -> Artifact:
        key = path, get_stamp(path) if path.exists() else ""
        if key not in self._artifacts:
            if (checksum := get_checksum(path)) is None:
                raise InputError(f"the cache entry {path} is missing or damaged; run the study again to rebuild it")
            self._store_artifact(key, get_entry_name(path).as_posix(), checksum)
        return self._artifacts[key]

    def _store_artifact(self, key: tuple[Path, str], name: str, checksum: str) -> None:
        path = key[0]
        self._artifacts[key] = artifact = Artifact(name, path.stat().st_size, checksum)
        self._paths[artifact.key] = path


def get_entry_name(path: Path) -> Path:
    """Return the path of a cache entry relative to the cache."""
    return Path(path.parent.name, path.name)
