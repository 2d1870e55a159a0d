"""Detection of edits to the training code, by comparison with the digests in `accepted_code.json`.

Accepted code adds nothing to a run's hash, so hashes stay the same from release to release. Any other code, as in an
edited clone, adds its digest. `make accept-code` accepts the current code. This loads no torch.
"""

import ast
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.util import decode_source
from pathlib import Path

from trainables.code_analysis.name_analysis import list_bound_names, list_global_reads
from trainables.code_analysis.syntax_trees import (
    compute_syntax_digest,
    list_imports,
    parse_without_docstrings,
    walk_statements,
)
from trainables.storage.digests import compute_digest, compute_file_digest

PACKAGE_DIRECTORY = Path(__file__).parents[1]
TABLE_PATH = PACKAGE_DIRECTORY / "accepted_code.json"
TRAINING_PACKAGES = ("torch", "torchvision", "timm", "numpy", "safetensors")
# Every run depends on these modules and on those that they import.
SHARED_MODULES = ("trainables.training.trainer", "trainables.preparation.feature_cache")
# These modules only store, look up or report data, and affect no result. Their imports are not followed.
IGNORED_MODULES = {
    f"trainables.{name}"
    for name in (
        *("errors", "run_spec", "code_analysis.training_code", "runtime.gpu_process", "runtime.process"),
        *("storage.atomic_write", "storage.cache", "storage.digests", "storage.run_directory"),
        *("data.domain", "data.images.inspection", "data.parallel", "data.task"),
        *("methods.registry", "training.timing"),
    )
}
# Each function of this module counts only for the methods that use it.
LOSS_MODULE = "trainables.losses"


@dataclass(frozen=True)
class _CodeUnit:
    """A module, or one top-level name of `LOSS_MODULE`."""

    digest: str
    imports: list[str]  # dotted names
    versions: list[str]  # the values of its `version` attributes


def compute_edit_digest(imports: Iterable[str]) -> str | None:
    """Return a digest of the edited code that the dotted names in `imports` reach, or None if all is accepted."""
    accepted_digests = json.loads(TABLE_PATH.read_bytes())
    edits = {
        name: unit.digest
        for name, unit in _find_units(imports).items()
        if accepted_digests.get(name, "") not in (unit.digest, None)
    }
    return compute_digest(edits) if edits else None


@cache
def get_edit_digest(*imports: str) -> str | None:
    """Return `compute_edit_digest`, cached because the code that a process has imported does not change."""
    return compute_edit_digest(imports)


def list_declared_versions(imports: Iterable[str]) -> list[str]:
    """Return the `version` attributes of the classes that `imports` reach, for a caller that cannot import them."""
    return sorted(version for unit in _find_units(imports).values() for version in unit.versions)


def compute_package_digest() -> str:
    """Return a digest of the bytes of every module and of `accepted_code.json`."""
    return compute_digest(
        [compute_file_digest(path) for path in [*sorted(PACKAGE_DIRECTORY.rglob("*.py")), TABLE_PATH]]
    )


@cache
def get_package_digest() -> str:
    """Return `compute_package_digest`, cached for the process."""
    return compute_package_digest()


def compute_table(method_modules: Iterable[str]) -> dict[str, str | None]:
    """Return the content of `accepted_code.json`: the digest of each code unit, by dotted name.

    A module that affects no built-in method's result maps to None, to distinguish it from a module that a user added.
    """
    paths = [path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("") for path in PACKAGE_DIRECTORY.rglob("*.py")]
    table: dict[str, str | None] = dict.fromkeys(".".join(path.parts).removesuffix(".__init__") for path in paths)
    table |= {name: unit.digest for name, unit in _find_units([*SHARED_MODULES, LOSS_MODULE, *method_modules]).items()}
    return dict(sorted(table.items()))


def _find_units(imports: Iterable[str]) -> dict[str, _CodeUnit]:
    units: dict[str, _CodeUnit] = {}
    pending, visited = list(imports), set()
    while pending:
        if (name := pending.pop()) in visited or name.partition(".")[0] != "trainables":
            continue
        visited.add(name)
        module = name
        while not (path := _find_file(module)):
            module = module.rpartition(".")[0]
        if module in IGNORED_MODULES or module in units.keys() - {LOSS_MODULE}:
            continue
        module_units = _parse_units(module, path.name == "__init__.py", path.read_bytes())
        if name != module and name in module_units:
            module_units = {key: module_units[key] for key in (module, name)}
        units |= module_units
        pending += [imported for unit in module_units.values() for imported in unit.imports]
    return units


def _find_file(module: str) -> Path | None:
    path = PACKAGE_DIRECTORY.joinpath(*module.split(".")[1:])
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)


@cache
def _parse_units(module: str, is_package: bool, source: bytes) -> dict[str, _CodeUnit]:
    statements_by_unit: dict[str, list[ast.stmt]] = {module: []}
    for statement in parse_without_docstrings(decode_source(source)).body:
        names = [f"{module}.{name}" for name in list_bound_names(statement)] if module == LOSS_MODULE else []
        for name in names or [module]:
            statements_by_unit.setdefault(name, []).append(statement)
    units, package = {}, module.split(".")[: None if is_package else -1]
    for name, statements in statements_by_unit.items():
        tree = ast.Module(statements, [])
        imports = [".".join(parts) for parts in list_imports(walk_statements(tree), package)]
        if module == LOSS_MODULE:
            imports += statements_by_unit.keys() & {f"{module}.{read.id}" for read in list_global_reads(tree)}
        class_statements = [
            member for statement in statements if isinstance(statement, ast.ClassDef) for member in statement.body
        ]
        versions = [
            ast.unparse(member.value)
            for member in class_statements
            if isinstance(member, ast.Assign | ast.AnnAssign) and member.value and "version" in list_bound_names(member)
        ]
        units[name] = _CodeUnit(compute_syntax_digest(tree), imports, versions)
    return units
