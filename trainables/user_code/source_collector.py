"""Collection of a custom method's source files: those in its directory, and other imports that are not installed."""

import ast
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from trainables.code_analysis.syntax_trees import list_imports
from trainables.user_code.module_lookup import find_user_module
from trainables.user_code.static_paths import PathEvaluator

# The package of the modules that are not beside the method's file, so that both groups may have a `utils.py`.
EXTERNAL = "_external"


class SourceCollector:
    """Follows imports from a method's file, and reads each file that they reach.

    `sources` and `paths` have the same keys: each file's path within the method's private package.
    """

    def __init__(self, entry_path: Path) -> None:
        self.sources: dict[str, str] = {}
        self.paths: dict[str, Path] = {}
        self._directory = entry_path.parent
        self._external_locations: dict[str, Path] = {}
        self._add_file(entry_path.name, entry_path)

    def add_module(self, parts: Sequence[str]) -> None:
        """Add a module of the private package and its parent packages, as far as they exist."""
        start = 2 if parts[0] == EXTERNAL else 1
        if parts[0] == "trainables" or len(parts) < start:
            return
        location = self._external_locations.get(parts[1]) if parts[0] == EXTERNAL else self._directory / parts[0]
        if location is None:
            return
        for depth in range(start, len(parts) + 1):
            path, key = location.joinpath(*parts[start:depth]), "/".join(parts[:depth])
            if (path / "__init__.py").is_file():
                self._add_file(f"{key}/__init__.py", path / "__init__.py")
            elif path.with_suffix(".py").is_file():
                self._add_file(f"{key}.py", path.with_suffix(".py"))

    def add_import(self, parts: Sequence[str], importer_key: str, *, use_sys_path: bool = True) -> None:
        """Add the files that an import in the file `importer_key` loads."""
        if parts[0] == EXTERNAL or not importer_key.startswith(f"{EXTERNAL}/"):
            self.add_module(parts)
            if any(key.removesuffix(".py").partition("/")[0] == parts[0] for key in self.sources):
                return
        if use_sys_path and (location := self._external_locations.get(parts[0]) or find_user_module(parts[0])):
            if location.parent == self._directory:
                self.add_module(parts)
            else:
                self._external_locations[parts[0]] = location
                self.add_module([EXTERNAL, *parts])

    def add_static_imports(self, get_globals: Callable[[str], Mapping[str, Any]] | None = None) -> None:
        """Follow every import statement, in functions too. Without `get_globals`, only to files beside the method."""
        visited_keys: set[str] = set()
        while key := next((key for key in self.sources if key not in visited_keys), None):
            visited_keys.add(key)
            tree = ast.parse(self.sources[key], self.paths[key])
            if get_globals:
                # A call inside a function has not run yet.
                for directory, is_inserted in PathEvaluator(tree, get_globals(key)).list_sys_path_additions():
                    if directory not in sys.path:
                        sys.path.insert(0 if is_inserted else len(sys.path), directory)
            for parts in list_imports(ast.walk(tree), key.split("/")[:-1]):
                self.add_import(parts, key, use_sys_path=get_globals is not None)

    def _add_file(self, key: str, path: Path) -> None:
        if key not in self.sources:
            self.sources[key], self.paths[key] = decode_source(path.read_bytes()), path
