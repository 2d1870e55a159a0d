"""A cache of values that are derived from the store, as a file of JSON lines. A damaged line is only a cache miss."""

import json
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any


class IndexFile:
    """A mapping that is loaded at its first use. Only a `StoreWriter` calls the methods that write the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unsaved_entries: dict[str, Any] = {}

    def get_entry(self, key: str) -> Any:
        """Return None if there is no entry."""
        return self._entries.get(key)

    def add_entry(self, key: str, value: object) -> None:
        self._entries[key] = self.unsaved_entries[key] = value

    def save_entries(self) -> None:
        if self.unsaved_entries:
            with self.path.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(entry) + "\n" for entry in self.unsaved_entries.items())
            self.unsaved_entries.clear()

    def repair_file(self) -> None:
        """Remove a partial last line, which would corrupt the next line that is appended."""
        if self.path.exists():
            with self.path.open("rb+") as file:
                file.truncate(file.read().rfind(b"\n") + 1)

    @cached_property
    def _entries(self) -> dict[str, Any]:
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        with suppress(ValueError, TypeError):  # one call of the parser is much faster than one for each line
            return dict(json.loads(b"[" + b",".join(lines) + b"]"))
        entries = {}
        for line in lines:
            with suppress(ValueError, TypeError):  # the line is damaged, or still being written
                key, value = json.loads(line)
                entries[key] = value
        return entries
