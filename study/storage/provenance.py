"""`store/provenance.json`: the study file, location and code of a directory's latest `study run`.

Release 0.1.0 did not write it, so every reader also handles its absence. `study status` imports this module.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainables.storage.atomic_write import write_atomically


@dataclass(frozen=True)
class Provenance:
    """The content of provenance.json. The field names are its keys."""

    directory: str  # the absolute path that the study directory had
    owner: str | None  # the absolute path of the study file, or a recipe's name; None if unknown
    content: dict[str, Any]  # the study as it was run
    methods: dict[str, dict[str, Any]] = field(default_factory=dict)  # `code_changes.MethodRecord`s, by label

    def __post_init__(self) -> None:
        if not (
            isinstance(self.directory, str) and isinstance(self.owner, str | None) and isinstance(self.content, dict)
        ):
            raise TypeError("directory and owner should be strings, and content a mapping")


def read_provenance(directory: Path) -> Provenance | None:
    """Return None if the file is missing or damaged."""
    try:
        return Provenance(**json.loads(_get_path(directory).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def save_provenance(directory: Path, provenance: Provenance) -> None:
    write_atomically(_get_path(directory), json.dumps(asdict(provenance), default=str))


def _get_path(directory: Path) -> Path:
    return directory / "store" / "provenance.json"
