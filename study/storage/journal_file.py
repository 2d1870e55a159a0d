"""Backup and repair of Optuna's journal, which is the only record of the trials that a search proposed and pruned."""

import gzip
import json
import zlib
from pathlib import Path

from trainables.storage.atomic_write import write_atomically


def read_journal(path: Path) -> bytes:
    """Return the records before the first damaged line, after restoring those that the backup has."""
    content = path.read_bytes() if path.exists() else b""
    records, backup = _get_valid_prefix(content), _read_backup(path)
    if len(backup) > len(records) and backup.startswith(records):
        return _get_valid_prefix(backup + content[len(backup) :])
    return records


def repair_journal(path: Path) -> bool:
    """Rewrite the journal if it is damaged, and return whether it was."""
    content, records = path.read_bytes() if path.exists() else b"", read_journal(path)
    if records != content:
        write_atomically(path, records)
    return records != content


def back_up_journal(path: Path) -> None:
    if (records := read_journal(path)) != _read_backup(path):
        write_atomically(_get_backup_path(path), gzip.compress(records, mtime=0))


def _get_backup_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.gz")


def _read_backup(path: Path) -> bytes:
    try:
        return gzip.decompress(_get_backup_path(path).read_bytes())
    except (OSError, EOFError, zlib.error):
        return b""


def _get_valid_prefix(content: bytes) -> bytes:
    """Later records refer to trials by position, so none after a damaged line can be replayed."""
    length = 0
    for line in content.split(b"\n")[:-1]:
        try:
            json.loads(line.decode())["op_code"]
        except (ValueError, KeyError, TypeError):
            break
        length += len(line) + 1
    return content[:length]
