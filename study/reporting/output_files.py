"""Writing of the files in `report/` and `best/`. A file that a user added or edited is never replaced or removed."""

import errno
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from trainables.data.class_names import format_truncated_list
from trainables.errors import InputError
from trainables.storage.atomic_write import write_atomically
from trainables.storage.digests import compute_bytes_digest, compute_file_digest
from trainables.storage.path_lock import PathLock

LISTING_NAME = ".files.json"  # the records of a directory's generated files; `store/` has a backup
MTIME_TOLERANCE_SECONDS = 1  # copying a directory can reorder its modification times by this much


@dataclass(frozen=True)
class FileRecord:
    """A generated file's entry in the listing. A file whose digest differs from these was edited by the user."""

    digests: list[str]  # of the content that was written; there are two while the file is being replaced
    origin: str | None = None  # identifies the run from which the content was generated


_LISTING_ADAPTER = TypeAdapter(dict[str, FileRecord | str | None])  # release 0.1.0 stored only the origin


def sync_output_files(
    directory: Path,
    files: Mapping[str, str | bytes],
    *,
    origins: Mapping[str, str] | None = None,
    is_obsolete: Callable[[str, str | None], bool] = lambda _name, _origin: True,
    is_legacy_output: Callable[[Path], bool] = lambda _path: False,
) -> dict[str, Path]:
    """Write `files` to `directory`, remove obsolete generated files, and return the path of each name in `files`.

    If the user added or edited `NAME.EXT`, the content is written to `NAME.new.EXT` instead.

    Args:
        origins: The `FileRecord.origin` to store, by file name.
        is_obsolete: Takes the name and origin of a generated file that is not in `files`. True removes the file.
        is_legacy_output: Returns whether a YAML file has the content that release 0.1.0 wrote. That release stored
            no digests.
    """
    backup_path = directory.parent / "store" / f"{directory.name}{LISTING_NAME}"
    with wrap_permission_errors(directory), PathLock(backup_path.with_suffix(".lock")):
        listing_paths = [directory / LISTING_NAME, backup_path]
        records = _read_records(directory, listing_paths, is_legacy_output)

        def is_generated(name: str) -> bool:
            path = directory / name
            return name in records and not path.is_symlink() and compute_file_digest(path) in records[name].digests

        contents, paths, new_records = {}, {}, {}
        for name, value in files.items():
            content = value.encode() if isinstance(value, str) else value
            available_name = next(
                candidate
                for candidate in _generate_names(name)
                if is_generated(candidate) or _can_overwrite(directory / candidate, content)
            )
            contents[available_name], paths[name] = content, directory / available_name
            new_records[available_name] = FileRecord([compute_bytes_digest(content)], (origins or {}).get(name))
        # Record both the old and the new digest before writing, so that no file appears edited after an interruption.
        pending_records = {
            name: FileRecord([*records.get(name, FileRecord([])).digests, *record.digests])
            for name, record in new_records.items()
        }
        _write_records(listing_paths, records | pending_records)
        for name, content in contents.items():
            write_atomically(directory / name, content)
        for name in records.keys() - contents.keys():
            if is_obsolete(name, records[name].origin) and is_generated(name):
                (directory / name).unlink()
                del records[name]
        _write_records(listing_paths, records | new_records)
    if alternative_names := {name: path.name for name, path in paths.items() if path.name != name}:
        print(
            f"{directory}: kept your version of {format_truncated_list(alternative_names)}; "
            f"the current content is in {format_truncated_list(alternative_names.values())}. "
            "Rename or delete your version to have that file updated again.",
            flush=True,
        )
    return paths


@contextmanager
def wrap_permission_errors(directory: Path) -> Iterator[None]:
    """Convert a permission error or a read-only file system error to an `InputError` that names `directory`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise InputError(f"{directory} is not writable; copy the study directory, and use the copy") from error


def find_table_path(path: Path, header_prefix: bytes) -> Path:
    """Return `path`, or `NAME.new.EXT` if that is a user's file: one that does not start with `header_prefix`."""

    def is_replaceable(candidate: Path) -> bool:
        if not candidate.exists():
            return True
        with candidate.open("rb") as file:
            return header_prefix.startswith(file.read(len(header_prefix)).rstrip(b"\0"))  # it may be damaged

    return next(filter(is_replaceable, map(path.with_name, _generate_names(path.name))))


def _generate_names(name: str) -> Iterator[str]:
    stem, _, extension = name.rpartition(".")
    yield from (name, f"{stem}.new.{extension}")
    yield from (f"{stem}.new{number}.{extension}" for number in itertools.count(2))


def _can_overwrite(path: Path, content: bytes) -> bool:
    """Return whether `path` is missing, equal to `content`, or a copy of `content` that was truncated mid-line."""
    if path.is_symlink() or path.is_dir():
        return False
    existing_content = path.read_bytes().rstrip(b"\0") if path.exists() else b""
    if not existing_content or existing_content == content.rstrip(b"\0"):
        return True
    return (
        content.startswith(existing_content)
        and b"\n" not in content[len(existing_content) - 1 : len(existing_content) + 1]
    )


def _read_records(
    directory: Path, listing_paths: list[Path], is_legacy_output: Callable[[Path], bool]
) -> dict[str, FileRecord]:
    """Return the records of the existing files, from the first of `listing_paths` that can be parsed."""
    paths = [path for path in directory.glob("*") if path.is_file()]
    for listing_path in filter(Path.exists, listing_paths):
        try:
            stored_records = _LISTING_ADAPTER.validate_json(listing_path.read_bytes())
        except ValueError:
            print(f"{listing_path} is damaged, so it is written again.", flush=True)
            continue
        records = {}
        for path in paths:
            if path.name not in stored_records:
                continue
            if not isinstance(record := stored_records[path.name], FileRecord):
                # Release 0.1.0 wrote the listing last, so a newer file was edited, unless copying changed the times.
                tolerance = MTIME_TOLERANCE_SECONDS if path.suffix != ".yaml" or is_legacy_output(path) else 0
                is_edited = path.stat().st_mtime > listing_path.stat().st_mtime + tolerance
                record = FileRecord([] if is_edited else [compute_file_digest(path)], record)
            records[path.name] = record
        return records
    return {path.name: FileRecord([compute_file_digest(path)]) for path in paths if is_legacy_output(path)}


def _write_records(listing_paths: list[Path], records: dict[str, FileRecord]) -> None:
    for listing_path in listing_paths:
        write_atomically(listing_path, _LISTING_ADAPTER.dump_json(dict(sorted(records.items()))))
