"""Detection of a custom method's inputs other than its code: the files that it reads and the settings that it uses."""

import ast
from contextlib import suppress
from copy import deepcopy
from dataclasses import fields, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from trainables.code_analysis.name_analysis import get_last_name
from trainables.code_analysis.syntax_trees import is_main_guard
from trainables.errors import InputError
from trainables.feed import View
from trainables.methods.contract import Method
from trainables.methods.dance import Dance
from trainables.methods.entropy_rejection import EntropyRejection
from trainables.methods.registry import build_dummy_method
from trainables.run_spec import RunSpec
from trainables.settings import TrainingSettings
from trainables.storage.digests import compute_file_digest
from trainables.user_code.file_access import FileAccesses, is_user_file
from trainables.user_code.method_code import UserCode
from trainables.user_code.static_paths import PathEvaluator

STRONG_VIEW_SETTINGS = {"augment_strength", "invert"}


class _Inspection(NamedTuple):
    activated_settings: frozenset[str]
    opened_paths: tuple[Path, ...]
    hashed_paths: list[Path]


class MethodInspector:
    """Builds one method on a tiny backbone, once for each combination of settings that may take another branch."""

    def __init__(self) -> None:
        self._results: dict[object, _Inspection] = {}
        self._get_digest = cache(compute_file_digest)

    def complete_spec(self, spec: RunSpec) -> RunSpec:
        """Return `spec` with its `activated_settings`, `file_digests` and `opened_paths`."""
        result = self._get_result(_get_branch_key(spec), spec)
        if result.opened_paths:  # a file's name may contain the value of any setting
            result = self._get_result((spec.data.class_count, repr(spec.settings)), spec)
        return replace(
            spec,
            activated_settings=result.activated_settings,
            file_digests=tuple((str(path), self._get_digest(path)) for path in result.hashed_paths),
            opened_paths=result.opened_paths,
        )

    def _get_result(self, key: object, spec: RunSpec) -> _Inspection:
        if key not in self._results:
            self._results[key] = _inspect_method(spec)
        return self._results[key]


def list_threshold_settings(method_class: type[Method], code: UserCode | None) -> set[str]:
    """Return the settings that only determine the method's rejection threshold, and do not affect its training."""
    names = {"rho", "rho_fraction"}
    is_read_by_custom_code = code is not None and bool({*names, "threshold"}.intersection(_list_attributes(code)))
    is_trained_with_rho = issubclass(method_class, Dance) or is_read_by_custom_code  # DANCE's entropy separation
    return names if issubclass(method_class, EntropyRejection) and not is_trained_with_rho else set()


def _get_branch_key(spec: RunSpec) -> object:
    """Only the sign of a float is part of the key, so that a search does not build the method for each trial."""
    values = [getattr(spec.settings, item.name) for item in fields(spec.settings)]
    return spec.data.class_count, repr([value > 0 if isinstance(value, float) else value for value in values])


def trace_opened_paths(spec: RunSpec) -> tuple[list[Path], bool]:
    """Return the paths that a custom method tries to read, and whether it was built without an exception."""
    method, paths = _trace_method(spec)
    return paths, method is not None


def list_seed_paths(spec: RunSpec) -> tuple[Path, ...]:
    """Return the `opened_paths` of the run's seed, if they may differ from those of seed 0, which `spec` has."""
    may_differ = spec.seed and spec.opened_paths and spec.code and "seed" in _list_attributes(spec.code)
    return _inspect_method(spec).opened_paths if may_differ else ()


def _trace_method(spec: RunSpec) -> tuple[Method | None, list[Path]]:
    accesses, method = deepcopy(spec.code.import_accesses) if spec.code else FileAccesses(), None
    with suppress(InputError):  # `validate_runs` reports it for the configurations that will be trained
        method = build_dummy_method(spec, accesses)
    if spec.code:
        _add_later_accesses(spec.code, method, accesses)
    return method, accesses.list_read_paths()


def _inspect_method(spec: RunSpec) -> _Inspection:
    method, read_paths = _trace_method(spec)
    names = set(_list_attributes(spec.code)) if spec.code else set()
    if _may_use_strong_view(method, spec.code):
        names |= STRONG_VIEW_SETTINGS
    if spec.settings.freeze:  # the cached features do not depend on these, whatever the views are
        names -= TrainingSettings(freeze=True).get_unused_names()
    source_paths = {path.resolve() for path in spec.code.paths.values()} if spec.code else set()
    opened_paths = tuple(path for path in read_paths if is_user_file(path) and path.resolve() not in source_paths)
    hashed_paths = [] if "version" in vars(type(method)) else list(dict.fromkeys(map(Path.resolve, opened_paths)))
    return _Inspection(frozenset(names & spec.settings.get_unused_names()), opened_paths, hashed_paths)


def _add_later_accesses(code: UserCode, method: Method | None, accesses: FileAccesses) -> None:
    """Add the files that training may open, by paths that follow from global variables and `method`'s attributes."""
    trees = _parse_sources(code)
    statements = [statement for tree in trees.values() for statement in tree.body if not is_main_guard(statement)]
    used_names = {get_last_name(node) for statement in statements for node in ast.walk(statement)}
    used_names |= {node.name for node in trees[code.entry].body if isinstance(node, ast.ClassDef)}
    for key, tree in trees.items():
        evaluator = PathEvaluator(tree, code.get_globals(key) | {"self": method})
        for path, is_written in evaluator.list_file_accesses(used_names):
            accesses.add_path(path, is_written=is_written)


def _may_use_strong_view(method: Method | None, code: UserCode | None) -> bool:
    # A view may appear only once training has changed the method's state, as mined negatives do.
    if method is None or (code and _has_strong_argument(code)):
        return True
    try:
        for stage in range(len(method.stages())):
            method.stage = stage
            if any(isinstance(view, View) and view.augment == "strong" for view in method.views().values()):
                return True
    except Exception:  # a custom method may define its views only after its first stage has started
        return True
    return False


@lru_cache(maxsize=64)
def _parse_sources(code: UserCode) -> dict[str, ast.Module]:
    return {key: ast.parse(text) for key, text in code.sources.items()}


@cache
def _list_nodes(code: UserCode) -> list[ast.Attribute | ast.Call]:
    nodes = (node for tree in _parse_sources(code).values() for node in ast.walk(tree))
    return [node for node in nodes if isinstance(node, ast.Attribute | ast.Call)]


def _list_attributes(code: UserCode) -> list[str]:
    return [node.attr for node in _list_nodes(code) if isinstance(node, ast.Attribute)]


def _has_strong_argument(code: UserCode) -> bool:
    """Return whether the code contains a call such as `View("target", "strong")`."""
    calls = [node for node in _list_nodes(code) if isinstance(node, ast.Call) and "View" in ast.unparse(node.func)]
    return any(isinstance(node, ast.Constant) and node.value == "strong" for call in calls for node in ast.walk(call))
