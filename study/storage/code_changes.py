"""Detects changes to a study's code since its latest `study run`, without executing that code or importing torch."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from study.storage.provenance import read_provenance
from study.storage.relocation import Relocation, find_relocation
from trainables.code_analysis.syntax_trees import compute_syntax_digest, parse_without_docstrings
from trainables.code_analysis.training_code import (
    SHARED_MODULES,
    compute_edit_digest,
    compute_package_digest,
    list_declared_versions,
)
from trainables.storage.digests import compute_file_digest

TRAINING_CODE = "uda-study's training code"


@dataclass(frozen=True)
class MethodRecord:
    """The digests of the code that a method was run with. The field names are keys in provenance.json."""

    source_digests: dict[str, str] = field(default_factory=dict)  # of a custom method, by path; its main file first
    file_digests: dict[str, str] = field(default_factory=dict)  # of the other files that it reads, by path
    has_stated_version: bool = False
    # These describe this package's code. The defaults are those of release 0.1.0.
    training_imports: list[str] = field(default_factory=list)
    edit_digest: str | None = None
    built_in_versions: list[str] = field(default_factory=lambda: ["'1'"])
    package_digest: str = ""  # of its files' bytes; if it is unchanged, no file has to be parsed


def describe_code_changes(directory: Path) -> list[str]:
    """Return a sentence for each method whose code differs from what the directory's latest `study run` used."""
    changes: dict[str, list[str]] = {}
    records: dict[str, MethodRecord] = {}
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):  # a damaged record reports no change
        if provenance := read_provenance(directory):
            records = {label: MethodRecord(**values) for label, values in provenance.methods.items()}
            relocation = find_relocation(directory)
            changes = {label: _list_changes(record, relocation) for label, record in records.items()}
        else:
            changes = _list_released_changes(directory)
    lines = []
    for label, names in changes.items():
        if names:
            has_stated_version = label in records and records[label].has_stated_version
            condition = " if its stated `version` has changed too" if has_stated_version else ""
            lines.append(
                f"The code of {label} has changed since this study was run ({', '.join(names)}), so its scores are "
                f"those of the earlier code. `study run` trains it again{condition}."
            )
    return lines


def _list_changes(record: MethodRecord, relocation: Relocation) -> list[str]:
    changed_names = [TRAINING_CODE] if _has_training_code_changed(record) else []
    for index, (stored_path, digest) in enumerate((record.source_digests | record.file_digests).items()):
        path = Path(relocation.resolve_path(stored_path))
        if not _is_readable_file(path):
            if index == 0:  # the directory was moved without its project, so there is nothing to compare
                break
            changed_names.append(path.name)
        elif digest != (
            _compute_source_file_digest(path) if stored_path in record.source_digests else compute_file_digest(path)
        ):
            changed_names.append(path.name)
    return changed_names


def _has_training_code_changed(record: MethodRecord) -> bool:
    if not record.training_imports or record.package_digest == compute_package_digest():
        return False
    return (
        compute_edit_digest(record.training_imports) != record.edit_digest
        or list_declared_versions(record.training_imports) != record.built_in_versions
    )


def _list_released_changes(directory: Path) -> dict[str, list[str]]:
    """Release 0.1.0 stored only each method's version, which ends with a custom method's digest or stated version."""
    from trainables.user_code.method_code import read_user_code

    manifest = json.loads((directory / "store" / "manifest.json").read_bytes())
    settings: Mapping[str, Any] = {entry["values"]["method"]: entry["given"] for entry in manifest["entries"]}
    relocation = find_relocation(directory, settings.values())
    changes: dict[str, list[str]] = {}
    for label, raw_settings in settings.items():
        path = Path(relocation.resolve_path(raw_settings.get("method", "").rpartition(":")[0]))
        digest = manifest["versions"][label].partition("/")[2]
        imports, changes[label] = [*SHARED_MODULES, f"trainables.methods.{label}" if not digest else ""], []
        if _is_readable_file(path):
            try:
                code = read_user_code(path)
            except (SyntaxError, ValueError):
                changes[label] = [f"{path.name} or its imports"]
                continue
            imports += code.list_imports()
            if re.fullmatch("[0-9a-f]{20}", digest) and code.digest != digest:
                changes[label] = [f"{path.name} or its imports"]
        changes[label] += _list_changes(MethodRecord(training_imports=imports), relocation)
    return changes


def _is_readable_file(path: Path) -> bool:
    return os.access(path, os.R_OK) and path.is_file()


def compute_source_digest(text: str) -> str:
    return compute_syntax_digest(parse_without_docstrings(text))


def _compute_source_file_digest(path: Path) -> str | None:
    try:
        return compute_source_digest(decode_source(path.read_bytes()))
    except (SyntaxError, ValueError):
        return None
