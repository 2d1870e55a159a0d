"""The files that a custom method reads, and which of them a node has to fetch."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from trainables.methods.inspection import list_seed_paths
from trainables.preparation.artifacts.artifact import Artifact
from trainables.preparation.artifacts.fetcher import ArtifactFetcher, ChecksumError
from trainables.preparation.artifacts.registry import ArtifactRegistry
from trainables.run_spec import RunSpec
from trainables.storage.integrity import compute_checksum, get_stamp


@dataclass(frozen=True)
class MethodFiles:
    """The files that a custom method reads on the driver, and the directories and symbolic links that lead to them."""

    artifacts: dict[Path, Artifact]  # by resolved path
    resolved_paths: dict[Path, Path]  # by the path that the method opens
    directories: frozenset[Path]
    links: dict[Path, Path]  # to the resolved target
    hashed_paths: frozenset[Path]
    inspected_paths: frozenset[Path]  # those that a run with seed 0 reads

    def fetch_missing_files(self, fetcher: ArtifactFetcher) -> dict[Path, Path]:
        """Return the fetched copy of each file that this node does not have at the driver's path."""
        copies = {}
        for path, artifact in self.artifacts.items():
            if not _has_content(path, artifact):
                try:
                    copies[path] = fetcher.fetch_file(artifact, f"{path}, which the method reads,")
                except ChecksumError:
                    if path in self.hashed_paths or not path.is_file():  # any other file may be edited at any time
                        raise
        return copies


def register_method_files(spec: RunSpec, registry: ArtifactRegistry) -> MethodFiles:
    digests = {Path(path): digest for path, digest in spec.file_digests}
    resolved_paths = {path: path.resolve() for path in (*spec.opened_paths, *list_seed_paths(spec))}
    source_paths = list(spec.code.paths.values()) if spec.code else []
    directories, links = set(), {}
    for path in {part for file in (*resolved_paths, *source_paths) for part in (file, *file.parents)}:
        if path.is_symlink():
            links[path.parent.resolve() / path.name] = path.resolve()
        directories.add(path.resolve() if path.is_dir() else path.resolve().parent)
    artifacts = {
        path: registry.add_method_file(path, digests.get(path)) for path in sorted({*digests, *resolved_paths.values()})
    }
    inspected_paths = frozenset(resolved_paths[path] for path in spec.opened_paths)
    return MethodFiles(artifacts, resolved_paths, frozenset(directories), links, frozenset(digests), inspected_paths)


def _has_content(path: Path, artifact: Artifact) -> bool:
    try:
        return path.stat().st_size == artifact.byte_count and _read_checksum(path, get_stamp(path)) == artifact.checksum
    except OSError:
        return False


@cache
def _read_checksum(path: Path, stamp: str) -> str:
    with path.open("rb") as file:
        return compute_checksum(file)
