"""Maps the absolute paths in a study directory to its new location, after it was copied or moved with its project."""

import os
import posixpath
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from study.storage.path_settings import is_present, list_paths, map_paths
from study.storage.provenance import read_provenance


@dataclass(frozen=True)
class Relocation:
    """The previous and the current location of a study directory."""

    previous: Path
    current: Path

    def resolve_path(self, path: str) -> str:
        """Return the file with the same position relative to the directory if it exists, and otherwise `path`."""
        if self.previous == self.current or not posixpath.isabs(path):  # stored paths are POSIX, also on Windows
            return path
        candidate = os.path.normpath(self.current / posixpath.relpath(path, self.previous.as_posix()))
        return os.path.realpath(candidate) if is_present(Path(candidate)) else path

    def resolve_settings(self, settings: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        resolve_path = cache(self.resolve_path)
        return [map_paths(mapping, lambda _, path: resolve_path(path)) for mapping in settings]


def find_relocation(directory: Path, stored_settings: Iterable[Mapping[str, Any]] = ()) -> Relocation:
    """`stored_settings` is read only if the directory has no provenance file."""
    current = directory.resolve()
    if provenance := read_provenance(current):
        return Relocation(Path(provenance.directory), current)
    paths = {path for settings in stored_settings for path in list_paths(settings)}
    return Relocation(_infer_previous_location(current, paths), current)


def relocate_settings(directory: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` is the content of a file that was written to `directory`."""
    return find_relocation(directory, [settings]).resolve_settings([settings])[0]


def relocate_stored_settings(directory: Path, stored_settings: list[dict[str, Any]]) -> None:
    """Update the paths in each mapping of `stored_settings`."""
    relocation = find_relocation(directory, stored_settings)
    if relocation.previous != relocation.current:
        for settings, relocated in zip(stored_settings, relocation.resolve_settings(stored_settings), strict=True):
            settings.update(relocated)


def _infer_previous_location(directory: Path, paths: Collection[Path]) -> Path:
    """Find a previous project root whose `paths` all exist under an ancestor of `directory`.

    It counts as a move if those paths no longer exist, and as a copy if that root contains the original directory.
    """
    previous_roots = sorted({root for path in paths for root in path.parents}, key=lambda root: (len(root.parts), root))
    for root in directory.parents:
        if any(path.is_relative_to(root) and is_present(path) for path in paths):
            break
        for previous_root in previous_roots:
            previous = previous_root / directory.relative_to(root)
            project_paths = [path for path in paths if path.is_relative_to(previous_root)]
            if all(is_present(root / path.relative_to(previous_root)) for path in project_paths) and (
                is_present(previous / "store") or not any(map(is_present, project_paths))
            ):
                return previous
    return directory
