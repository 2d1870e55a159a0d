"""Paths in the temporary copy of `ray job submit --working-dir`, whose name is a hash of the uploaded files."""

import re
from pathlib import Path

from trainables.errors import InputError

_WORKING_DIRECTORY_PATTERN = re.compile(r".*/runtime_resources/working_dir_files/[^/]+/(.*)")


def get_job_relative_path(path: str | Path) -> str | None:
    """Return `path` relative to a Ray job's working directory, or None if it is not inside one."""
    match = _WORKING_DIRECTORY_PATTERN.fullmatch(str(path))
    return match[1] if match else None


def check_persistent_directory(output_directory: Path) -> None:
    """Raise `InputError` if Ray would delete `output_directory` with the job's working directory."""
    if relative_path := get_job_relative_path(output_directory.resolve()):
        raise InputError(
            f"the output directory, {relative_path}, is inside this Ray job's temporary working directory, which Ray "
            "deletes; pass --out with an absolute path on a persistent disk of the head node"
        )
