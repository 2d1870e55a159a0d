"""Detects that the outputs of the previous `study run` are current, without loading a run or importing pandas."""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainables.storage.atomic_write import write_atomically
from trainables.storage.digests import compute_digest, compute_file_digest
from trainables.storage.integrity import format_stamp

# Every `study run` writes these again, so their content is compared. The manifest has a copy of `report.style` and of
# `report.published`.
REWRITTEN_INPUTS = ("study.yaml", "store/manifest.json", "store/provenance.json")
INPUT_DIRECTORIES = ("store/runs", "store/truth", "store/images")
SOURCE_PACKAGES = ("study", "analysis", "trainables", "search_spaces")
LIBRARIES = ("PIL", "fontTools", "jinja2", "matplotlib", "numpy", "optuna", "pandas", "pyarrow", "scipy", "yaml")


class InputState:
    """The state of everything from which outputs are derived. Create it after planning, and before reading a run."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        code_files = [file for path in _list_code_paths() for file in _list_files(path)]
        self._code_change_time = max(status.st_ctime for _, status in code_files)
        self.digest = compute_digest(
            [
                sys.version,
                _compute_status_digest(code_files),
                _compute_pattern_digest(directory, INPUT_DIRECTORIES),
                [path.is_file() and compute_file_digest(path) for path in map(directory.joinpath, REWRITTEN_INPUTS)],
            ]
        )

    def is_code_loaded(self) -> bool:
        """Return False if this process may have imported an earlier version of a file, as a notebook's kernel can."""
        import psutil

        return self._code_change_time < psutil.Process().create_time()


class OutputRecord:
    """`store/NAME.state.json`: the state of some outputs, and of the inputs from which they were written."""

    def __init__(self, inputs: InputState, name: str, patterns: Sequence[str]) -> None:
        """`patterns` match the output files and directories, relative to the study's directory."""
        self._inputs, self._patterns = inputs, patterns
        self._path = inputs.directory / "store" / f"{name}.state.json"

    def read_value(self) -> Any:
        """Return the value that was saved, or None if the record is damaged or an input or output has changed."""
        with suppress(OSError, ValueError, TypeError):
            digest, value = json.loads(self._path.read_bytes())
            if digest == self._compute_digest(value):
                return value
        return None

    def save_value(self, value: object) -> None:
        """Record that the outputs are current. `value` is JSON data that the caller needs in their place."""
        if self._inputs.is_code_loaded():
            write_atomically(self._path, json.dumps([self._compute_digest(value), value]))

    def _compute_digest(self, value: object) -> str:
        output_digest = _compute_pattern_digest(self._inputs.directory, self._patterns)
        return compute_digest([self._inputs.digest, output_digest, value])


def _list_code_paths() -> list[str]:
    """Return this program's packages, and each library's `__init__.py`, which an upgrade replaces."""
    origins = {name: spec.origin for name in (*SOURCE_PACKAGES, *LIBRARIES) if (spec := find_spec(name))}
    return [
        str(Path(origin).parent) if name in SOURCE_PACKAGES else origin for name, origin in origins.items() if origin
    ]


def _list_files(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the path and status of the file `path`, or of each file below the directory `path`."""
    try:
        with os.scandir(path) as iterator:
            entries = sorted(iterator, key=lambda entry: entry.name)
    except OSError:  # it is not a directory that can be listed
        with suppress(OSError):
            yield path, os.stat(path)  # noqa: PTH116  # `Path` doubles the time of a large study
        return
    for entry in entries:
        if entry.is_file():
            with suppress(FileNotFoundError):
                yield entry.path, entry.stat()
        elif entry.name != "__pycache__":
            yield from _list_files(entry.path)


def _compute_pattern_digest(directory: Path, patterns: Sequence[str]) -> str:
    paths = [path for pattern in patterns for path in sorted(directory.glob(pattern))]
    return _compute_status_digest(file for path in paths for file in _list_files(str(path)))


def _compute_status_digest(files: Iterable[tuple[str, os.stat_result]]) -> str:
    digest = hashlib.sha256()
    for path, status in files:
        digest.update(os.fsencode(f"{path}:{format_stamp(status)}\0"))
    return digest.hexdigest()
