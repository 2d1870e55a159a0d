"""The source code of a custom method: its file, and every module that it imports from outside the installed packages.

The source is sent with each run, so workers train exactly the code that was hashed, even if the files are edited later.
It is imported as a private package, so that a user's `analysis.py`, or two users' `losses.py`, cause no name collision.
"""

import ast
import builtins
import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from trainables.code_analysis.syntax_trees import list_imports, parse_without_docstrings
from trainables.storage.digests import compute_digest
from trainables.user_code.file_access import FileAccesses, record_file_accesses
from trainables.user_code.module_lookup import find_user_module
from trainables.user_code.source_collector import EXTERNAL, SourceCollector


@dataclass(frozen=True, eq=False)
class UserCode:
    """A snapshot of a custom method's source files, which can be hashed, sent to a worker and imported."""

    directory: Path
    entry: str  # the file that defines the method
    sources: dict[str, str]  # by path relative to `directory`, or under `EXTERNAL` if found through `sys.path`
    namespace: str = ""  # copies with different namespaces are imported separately
    paths: dict[str, Path] = field(default_factory=dict)  # where each source was read; empty for a model file's code
    import_accesses: FileAccesses = field(default_factory=FileAccesses)  # the files that importing it opened

    @cached_property
    def digest(self) -> str:
        """A digest of the code, excluding comments, docstrings, formatting and the name of the entry file."""
        return compute_digest(
            {"" if key == self.entry else key: normalize_source(text) for key, text in self.sources.items()}
        )

    @cached_property
    def _package(self) -> str:
        return f"_user_{self.namespace or compute_digest([str(self.directory), self.sources])}"

    def list_imports(self) -> list[str]:
        nodes = (node for text in self.sources.values() for node in ast.walk(ast.parse(text)))
        return [".".join(parts) for parts in list_imports(nodes, [])]

    def get_globals(self, key: str) -> dict[str, Any]:
        """Return the global variables of the source `key`. A module that is not imported yet has only `__file__`."""
        module = sys.modules.get(f"{self._package}.{get_module_name(key)}")
        return vars(module) if module else {"__file__": str(self.paths[key])}

    def import_entry_module(self) -> ModuleType:
        if self._package not in sys.modules:
            sys.meta_path.insert(0, _Importer(self))
        return importlib.import_module(f"{self._package}.{get_module_name(self.entry)}")

    @contextmanager
    def isolate_modules(self) -> Iterator["UserCode"]:
        """Yield a copy whose modules have separate global variables, and unload them afterwards."""
        code = replace(self, namespace=uuid.uuid4().hex)
        try:
            yield code
        finally:
            sys.meta_path[:] = [finder for finder in sys.meta_path if getattr(finder, "code", None) is not code]
            for name in [name for name in list(sys.modules) if name.startswith(code._package)]:
                del sys.modules[name]


def read_user_code(path: Path) -> UserCode:
    """Read the file and the modules beside it that it imports. This runs none of them."""
    collector = SourceCollector(path)
    collector.add_static_imports()
    return UserCode(path.parent, path.name, collector.sources, paths=collector.paths)


def import_user_code(path: Path) -> UserCode:
    """Import the file, and collect every module that it loads. Only executing it shows how it changes `sys.path`."""
    collector, original_sys_path = SourceCollector(path), list(sys.path)
    collector.add_static_imports()
    code = UserCode(path.parent, path.name, collector.sources, uuid.uuid4().hex, collector.paths)
    importlib.invalidate_caches()
    sys.meta_path.insert(0, importer := _Importer(code, collector))
    try:
        with record_file_accesses(code.import_accesses):
            importlib.import_module(f"{code._package}.{get_module_name(code.entry)}")
        collector.add_static_imports(code.get_globals)
    finally:
        importer.collector, sys.path[:] = None, original_sys_path
    return code


def normalize_source(text: str) -> str:
    return ast.unparse(parse_without_docstrings(text))


def get_module_name(key: str) -> str:
    return key.removesuffix(".py").removesuffix("/__init__").replace(".", "_").replace("/", ".")


def resolve_import(name: str, importer_key: str, keys: Iterable[str]) -> str | None:
    """Return the name within the private package of an absolute import in `importer_key`, if it is one of `keys`."""
    prefixes = [f"{EXTERNAL}.", ""] if importer_key.startswith(f"{EXTERNAL}/") else ["", f"{EXTERNAL}."]
    modules = [f"{get_module_name(key)}." for key in keys]
    for prefix in prefixes:
        if any(module.startswith(f"{prefix}{name.partition('.')[0]}.") for module in modules):
            return prefix + name
    return None


class _Importer(importlib.abc.MetaPathFinder):
    """Imports one `UserCode`. While it has a `collector`, each imported module is added to the sources."""

    def __init__(self, code: UserCode, collector: SourceCollector | None = None) -> None:
        self.code, self.collector = code, collector
        self._package = code._package
        self._installed_names: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != self._package:
            return None
        if self.collector and module:
            self.collector.add_module(module.split("."))
        keys = {get_module_name(key): key for key in self.code.sources}
        is_package = not module or any(other.startswith(f"{module}.") for other in keys)
        if key := keys.get(module):
            file = self.code.paths.get(key, self.code.directory / key)
            # Line numbers in a model's code differ from those of the original file, so tracebacks must not read it.
            source_name = str(file) if self.code.paths else f"{file} (in the model)"
            loader = _Loader(name, source_name, self.code.sources[key], partial(self._import_name, key))
            # The real directory serves a package's data files and compiled modules.
            locations = [str(file.parent)] if key.endswith("/__init__.py") else [] if is_package else None
            return importlib.util.spec_from_file_location(
                name, file, loader=loader, submodule_search_locations=locations
            )
        if is_package:
            return ModuleSpec(name, None, is_package=True)
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            raise _build_unhashed_import_error(module.removeprefix(f"{EXTERNAL}."), spec.origin)
        return None

    def find_distributions(self, context: Any) -> Iterable[importlib.metadata.Distribution]:
        """For a package that calls `importlib.metadata.version(__name__)`."""
        prefix = f"{self._package}.{EXTERNAL}."
        is_private = (context.name or "").startswith(prefix)
        return importlib.metadata.distributions(name=context.name.removeprefix(prefix)) if is_private else []

    def _resolve_name(self, name: str, importer_key: str) -> str | None:
        """Return the full name of a private module, or None for an installed one."""
        if self.collector:
            self.collector.add_import(name.split("."), importer_key)
        if private_name := resolve_import(name, importer_key, self.code.sources):
            return f"{self._package}.{private_name}"
        if self.code.paths and (top_name := name.partition(".")[0]) not in self._installed_names:
            if not self.collector and (location := find_user_module(top_name)):
                raise _build_unhashed_import_error(name, location)
            self._installed_names.add(top_name)
        return None

    def _import_name(
        self,
        importer_key: str,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        if level:
            return __import__(name, globals, locals, fromlist, level)
        if self.collector:  # `from namespace_package import module` has no file for its top-level name
            for attribute in fromlist or ():
                self.collector.add_import([*name.split("."), attribute], importer_key)
        if private_name := self._resolve_name(name, importer_key):
            module = __import__(private_name, globals, locals, fromlist)
            return module if fromlist else sys.modules[private_name.rsplit(".", name.count("."))[0]]
        with record_file_accesses(None):  # a library's configuration files are not part of the method
            module = __import__(name, globals, locals, fromlist)
        if module is importlib:
            module = ModuleType("importlib")
            import_module = partial(self._import_module, importer_key)
            vars(module).update(__getattr__=partial(getattr, importlib), import_module=import_module)
        return module

    def _import_module(self, importer_key: str, name: str, package: str | None = None) -> ModuleType:
        is_absolute = not name.startswith((".", self._package))
        return importlib.import_module((is_absolute and self._resolve_name(name, importer_key)) or name, package)


class _Loader(SourceFileLoader):
    """Executes the text that was hashed, with `import_function` as its `__import__`."""

    def __init__(self, name: str, path: str, text: str, import_function: object) -> None:
        super().__init__(name, path)
        self._text, self._import_function = text, import_function

    def get_source(self, fullname: str) -> str:
        """For tracebacks and `torch.jit.script`, where the file does not exist, as with a model's code."""
        return self._text

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import_function}
        exec(compile(self._text, self.path, "exec"), vars(module))


def _build_unhashed_import_error(name: str, location: object) -> ImportError:
    return ImportError(
        f"{name} ({location}) was not found when the study started, so it is not part of the run's hash; "
        f"add `import {name}`, and any change to sys.path, at the top of the method's file"
    )
