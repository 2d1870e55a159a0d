"""Loads the built-in and custom methods that a study names."""

from dataclasses import dataclass, field, fields
from pathlib import Path

from analysis.metrics import BOOKKEEPING_COLUMNS, SCORE_COLUMNS
from study.config.schema import StudyConfig, StudySettings
from study.storage.code_changes import MethodRecord, compute_source_digest
from trainables.code_analysis.training_code import get_edit_digest, get_package_digest, list_declared_versions
from trainables.errors import InputError
from trainables.methods.contract import Method
from trainables.methods.inspection import MethodInspector
from trainables.methods.registry import find_method
from trainables.methods.user_method import get_version, list_training_imports, read_custom_method
from trainables.run_spec import RunSpec
from trainables.user_code.method_code import UserCode

# The study-file keys and runs.csv columns, which a custom method's setting may not be named after.
RESERVED_NAMES = {*BOOKKEEPING_COLUMNS, *SCORE_COLUMNS, *StudyConfig.model_fields, "extends", "pair"}
RESERVED_NAMES |= {item.name for item in fields(StudySettings)}


@dataclass(frozen=True, eq=False)
class LoadedMethod:
    """A method class with its name, its version and, for a custom method, its source code."""

    label: str  # the name in tables
    name: str  # the name in a run's hash
    version: str
    method_class: type[Method]
    code: UserCode | None = None
    _inspector: MethodInspector = field(default_factory=MethodInspector)

    def complete_spec(self, spec: RunSpec) -> RunSpec:
        """Return `spec` with the activated settings and file digests that are found by instantiating the method.

        An unmodified built-in method needs no inspection, because its `Settings` declare all that it uses.
        """
        is_edited = get_edit_digest(*list_training_imports(self.method_class)) is not None
        return self._inspector.complete_spec(spec) if self.code or is_edited else spec

    def create_record(self, file_digests: dict[str, str]) -> MethodRecord:
        """Return the digests with which later commands detect that the method's code has changed."""
        code, imports = self.code, list_training_imports(self.method_class, self.code)
        sources = {str(code.paths[key]): text for key, text in code.sources.items()} if code else {}
        return MethodRecord(
            source_digests={path: compute_source_digest(text) for path, text in sources.items()},
            file_digests=file_digests,
            has_stated_version=code is not None and "version" in vars(self.method_class),
            training_imports=imports,
            edit_digest=get_edit_digest(*imports),
            built_in_versions=list_declared_versions(imports),
            package_digest=get_package_digest(),
        )


class MethodLoader:
    """Loads each method once. A reference is a built-in method's name, or `file.py:Class`."""

    def __init__(self) -> None:
        self.loaded_methods: dict[str, LoadedMethod] = {}
        get_package_digest()  # cache it now, so that a worker rejects code that is edited after hashing

    def load_method(self, reference: str) -> LoadedMethod:
        if reference not in self.loaded_methods:
            if ":" in reference or reference.endswith(".py"):
                self.loaded_methods[reference] = self._load_custom_method(reference)
            else:
                method_class = find_method(reference)
                self.loaded_methods[reference] = LoadedMethod(
                    reference, reference, get_version(method_class), method_class
                )
        return self.loaded_methods[reference]

    def _load_custom_method(self, reference: str) -> LoadedMethod:
        name, code = read_custom_method(reference)
        method_class = find_method(name, code)
        version, label = get_version(method_class, code), Path(reference).name
        for item in fields(method_class.Settings):
            if item.name in RESERVED_NAMES:
                raise InputError(f"{label} has a setting called {item.name}, which is a reserved name; rename it")
        for other_reference, other_method in self.loaded_methods.items():
            if (
                other_method.code
                and (other_method.name, other_method.version) == (name, version)
                and other_method.code.digest != code.digest
            ):
                raise InputError(
                    f"{other_reference} and {reference} state the same version but have different code, so their "
                    "runs would have the same hash; change the `version` of one of them"
                )
            if other_method.label == label:
                label = reference
        return LoadedMethod(label, name, version, method_class, code)
