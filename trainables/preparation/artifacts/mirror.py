"""The mirror: a temporary directory that gives a custom method its files on a node that does not see the driver's.

It contains the method's sources and files, at their absolute paths below it. The method's `__file__`, and each setting
that is a path to one of the files, then point into the mirror.
"""

import os
import shutil
import tempfile
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainables.preparation.artifacts.method_files import MethodFiles
from trainables.storage.job_files import NodeError
from trainables.user_code.method_code import UserCode

MAX_COPIED_BYTES = 2**20  # a larger file is a symbolic link; a module must be a copy, as it may resolve its `__file__`
MISSING_FILE_ADVICE = (
    "this node does not see the driver's files, and has copies of only those that the method was found to read. "
    "Open the file in add_heads, by a path that derives from Path(__file__) or a setting, or put it on a shared disk"
)

_verified_paths: set[tuple[Hashable, Path]] = set()  # each method key and path that has passed `check_opened_paths`


def needs_mirror(code: UserCode, copies: Mapping[Path, Path]) -> bool:
    return bool(copies) or not all(map(os.path.isfile, code.paths.values()))


@dataclass(frozen=True)
class Mirror:
    """The mirror of one run. `copies` is the result of `files.fetch_missing_files`."""

    root: Path
    files: MethodFiles
    copies: Mapping[Path, Path]

    def get_path(self, driver_path: Path) -> Path:
        return self.root / driver_path.absolute().relative_to("/")

    def relocate_code(self, code: UserCode) -> UserCode:
        paths = {key: self.get_path(path) for key, path in code.paths.items()}
        return replace(code, directory=self.get_path(code.directory), paths=paths)

    def relocate_settings(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the new value of each setting that contains the path of a fetched file, or of a directory above it."""
        fetched_paths = [path for path, resolved in self.files.resolved_paths.items() if resolved in self.copies]
        prefixes = {part for path in (*fetched_paths, *self.copies) for part in (path, *path.parents[:-1])}

        def relocate_value(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(relocate_value, value))
            if type(value) is dict:
                return {key: relocate_value(item) for key, item in value.items()}
            if not isinstance(value, str | Path):
                return value
            # The value may also be a template or a prefix of the file's name.
            if (path := Path(value)) in prefixes or (path.parent in prefixes and not path.parent.exists()):
                return type(value)(f"{self.root}{value}")
            return value

        return {name: new for name, value in values.items() if (new := relocate_value(value)) is not value}

    def list_unverified_paths(self, method_key: Hashable) -> list[Path]:
        paths = self.files.inspected_paths.intersection(self.copies)
        return sorted(path for path in paths if (method_key, path) not in _verified_paths)

    def check_opened_paths(self, method_key: Hashable, opened_paths: list[Path], *, is_complete: bool) -> None:
        """Raise NodeError if the method does not open the mirror's copy of a file, as with a hard-coded path.

        `is_complete` is false if the method raised an exception, possibly before it reached the file.
        """
        real_paths = set(map(os.path.realpath, opened_paths))
        for path in self.list_unverified_paths(method_key):
            is_copy_opened = os.path.realpath(self.get_path(path)) in real_paths
            if os.path.realpath(path) in real_paths or (is_complete and not is_copy_opened):
                raise NodeError(
                    f"the method reads {path} by a fixed absolute path, where this node has "
                    f"{'a file with other content' if path.exists() else 'no such file'}. Copy the file there, or "
                    "derive its path from Path(__file__) or from a setting, so that the driver can send it"
                )
        if is_complete:
            _verified_paths.update((method_key, path) for path in self.list_unverified_paths(method_key))

    def write_files(self, code: UserCode) -> None:
        for directory in self.files.directories:
            self.get_path(directory).mkdir(parents=True, exist_ok=True)
        for link, target in self.files.links.items():
            self.get_path(link).symlink_to(self.get_path(target))
        for key, path in code.paths.items():
            self.get_path(path).write_text(code.sources[key], "utf-8")
        for path, artifact in self.files.artifacts.items():
            create_file = shutil.copyfile if artifact.byte_count <= MAX_COPIED_BYTES else os.symlink
            create_file(self.copies.get(path, path), self.get_path(path))


@contextmanager
def create_mirror(code: UserCode, files: MethodFiles, copies: Mapping[Path, Path]) -> Iterator[Mirror]:
    with tempfile.TemporaryDirectory(prefix="uda-study-") as directory:
        mirror = Mirror(Path(directory).resolve(), files, copies)
        mirror.write_files(code)
        try:
            yield mirror
        except FileNotFoundError as error:
            explained = FileNotFoundError(f"{str(error).replace(str(mirror.root), '')}; {MISSING_FILE_ADVICE}")
            raise explained.with_traceback(error.__traceback__) from None
