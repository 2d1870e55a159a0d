"""The form in which a `RunSpec` is sent to a worker."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from trainables.errors import InputError
from trainables.methods.inspection import trace_opened_paths
from trainables.methods.registry import find_method
from trainables.models.timm_names import HUB_NAME, get_hub_model, register_hub_model
from trainables.preparation.artifacts.artifact import Artifact
from trainables.preparation.artifacts.fetcher import ArtifactFetcher
from trainables.preparation.artifacts.method_files import register_method_files
from trainables.preparation.artifacts.mirror import Mirror, create_mirror, needs_mirror
from trainables.preparation.artifacts.registry import ArtifactRegistry, get_entry_name
from trainables.run_spec import RunSpec
from trainables.storage.cache import get_cache_directory
from trainables.storage.cache_lease import lease_entries, record_entry
from trainables.user_code.file_access import FileAccesses, record_file_accesses
from trainables.user_code.method_code import UserCode


@dataclass(frozen=True)
class LocalFiles:
    """The location of a run's input files on one node."""

    entries: dict[Path, Path]  # by the name of the cache entry
    method_copies: dict[Path, Path] = field(default_factory=dict)  # see `MethodFiles.fetch_missing_files`

    @contextmanager
    def lease_fetched_files(self) -> Iterator[None]:
        """Protect them from `study cache --clear`. The driver's lease covers the entries of a shared cache."""
        paths = [
            path for path in (*self.entries.values(), *self.method_copies.values()) if path.parent.name == "fetched"
        ]
        with lease_entries(get_cache_directory) if paths else nullcontext():
            for path in paths:
                record_entry(path)
            yield


class SerializedRunSpec:
    """A `RunSpec` as plain data: it describes its files by content, and contains no instance of a custom class.

    The driver creates it, which registers the files. A worker calls `fetch_files`, and then `load_spec`.
    """

    def __init__(self, spec: RunSpec, registry: ArtifactRegistry | None = None) -> None:
        registry = registry or ArtifactRegistry()
        self.artifacts: list[Artifact] = []
        self._method_files = self._error = None
        try:
            self._method_files = register_method_files(spec, registry) if spec.code else None
            self.artifacts = registry.add_cache_entries(spec)
        except InputError as error:  # it fails this run, and not the study
            self._error = str(error)
        spec = spec.map_cache_paths(get_entry_name)
        self._fields: dict[str, Any] = {spec_field.name: getattr(spec, spec_field.name) for spec_field in fields(spec)}
        self._settings = vars(self._fields.pop("settings"))
        self._hub_model = get_hub_model(spec.settings.backbone) if HUB_NAME.fullmatch(spec.settings.backbone) else None
        self.data = spec.data  # its paths are relative to the cache
        self.method_key = spec.method, spec.version
        self.common_settings = spec.settings.get_common_settings()

    def list_local_paths(self) -> list[Path]:
        """Return every path at which this node may have one of the run's cache entries."""
        return [path for item in self.artifacts for path in (get_cache_directory() / item.name, item.fetched_path)]

    def fetch_files(self, fetcher: ArtifactFetcher) -> LocalFiles:
        """Block until every input file is on this node."""
        entries = {Path(artifact.name): fetcher.resolve_entry(artifact) for artifact in self.artifacts}
        return LocalFiles(entries, self._method_files.fetch_missing_files(fetcher) if self._method_files else {})

    @contextmanager
    def load_spec(self, local_files: LocalFiles | None = None) -> Iterator[RunSpec]:
        """Yield the spec with a private import of the user's code, so that no two runs share its global variables.

        The driver's process needs no `local_files`.
        """
        if self._error:
            raise InputError(self._error)
        if self._hub_model:
            register_hub_model(self.common_settings.backbone, self._hub_model)
        local_files = local_files or LocalFiles(
            {Path(artifact.name): get_cache_directory() / artifact.name for artifact in self.artifacts}
        )
        code, mirror = self._fields["code"], None
        with ExitStack() as stack:
            stack.enter_context(local_files.lease_fetched_files())
            if self._method_files and needs_mirror(code, local_files.method_copies):
                mirror = stack.enter_context(create_mirror(code, self._method_files, local_files.method_copies))
                code = mirror.relocate_code(code)
                self._check_mirror(code, mirror)
            spec = self._build_spec(code and stack.enter_context(code.isolate_modules()), mirror)
            yield spec.map_cache_paths(lambda name: local_files.entries.get(name, name))

    def _build_spec(self, code: UserCode | None, mirror: Mirror | None) -> RunSpec:
        values: dict[str, Any] = self._fields | {
            "code": code,
            "settings": find_method(self._fields["method"], code).Settings(**self._settings),
            "local_settings": mirror.relocate_settings(self._settings) if mirror else {},
        }
        return RunSpec(**values)

    def _check_mirror(self, code: UserCode, mirror: Mirror) -> None:
        """Inspect the method as the driver did. It may test whether a file exists, so an exception is not certain."""
        if not mirror.list_unverified_paths(self.method_key):
            return
        with replace(code, import_accesses=FileAccesses()).isolate_modules() as inspected_code:
            accesses = inspected_code.import_accesses
            try:
                with record_file_accesses(accesses):
                    spec = self._build_spec(inspected_code, mirror)
            except InputError:
                mirror.check_opened_paths(self.method_key, accesses.list_read_paths(), is_complete=False)
                raise
            opened_paths, is_complete = trace_opened_paths(replace(spec, seed=0))
            mirror.check_opened_paths(self.method_key, opened_paths, is_complete=is_complete)
