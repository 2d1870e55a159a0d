"""Extraction of the code that a model file needs from a custom method: its constructor and its prediction.

Everything else is removed, comments too, because a model is shared and training code may contain credentials. The
analysis is static, so an export runs none of the code. Where a reference is dynamic, its entire module is retained.
"""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainables.code_analysis import name_analysis as names
from trainables.code_analysis.syntax_trees import (
    get_dynamic_import,
    is_main_guard,
    parse_without_docstrings,
    resolve_alias,
)
from trainables.methods.contract import Method
from trainables.methods.registry import METHODS
from trainables.user_code.method_code import get_module_name, resolve_import

TRAINING_HOOKS = {
    "loss",
    "compute_training_outputs",
    "views",
    "threshold",
    "before_step",
    "after_step",
    "start_stage",
    "start_period",
    "fit_prediction",
    "mined_images",
}
CONFIGURED_LIBRARIES = {"torch", "timm", "sys"}  # a top-level statement that configures one may affect predictions
Import = ast.Import | ast.ImportFrom


def extract_prediction_code(code: Mapping[str, Any], class_name: str) -> dict[str, Any]:
    """`code` and the result have the keys `entry` and `sources`, as `ModelCard.code` does."""
    return {"entry": code["entry"], "sources": _Slicer(code["sources"], code["entry"], class_name).format_sources()}


@dataclass
class _Module:
    """One source file, and which of its names the retained code uses."""

    key: str
    statements: list[ast.stmt]  # each import has one alias
    required_names: set[str] = field(default_factory=set)
    escaping_names: set[str] = field(default_factory=set)  # read other than as `name.attribute`
    is_imported: bool = False
    is_referenced: bool = False  # as a module object, so any attribute name may be one of its names
    is_complete: bool = False


class _Slicer:
    """Marks statements and class members as retained, until a pass over all modules changes nothing."""

    def __init__(self, sources: Mapping[str, str], entry: str, class_name: str) -> None:
        self._keys = list(sources)
        self._modules = {get_module_name(key): _Module(key, _split_statements(text)) for key, text in sources.items()}
        all_nodes = [
            node for module in self._modules.values() for statement in module.statements for node in ast.walk(statement)
        ]
        self._definitions = [node for node in all_nodes if isinstance(node, names.Definition)]
        self._aliases = [node for node in all_nodes if isinstance(node, ast.alias)]
        self._method_classes = self._find_ancestors(class_name)
        self._attributes: set[str] = set()
        self._escaping_attributes: set[str] = set()
        self._inherited_names = {name for method in METHODS.values() for name in dir(method)} - TRAINING_HOOKS
        self._has_dynamic_getattr = False
        self._retained: set[ast.AST] = set()
        self._effect_importers: set[str] = set()
        self._modules[get_module_name(entry)].required_names.add(class_name)
        self._modules[get_module_name(entry)].is_imported = True
        previous_state = None
        while (state := self._get_state()) != previous_state:
            previous_state = state
            for module in self._modules.values():
                self._visit_module(module)

    def format_sources(self) -> dict[str, str]:
        return {
            module.key: "".join(f"{ast.unparse(statement)}\n" for statement in self._list_output(module))
            for module in self._modules.values()
            if module.is_imported
        }

    def _get_state(self) -> object:
        modules = [
            (len(item.required_names), len(item.escaping_names), item.is_imported, item.is_referenced, item.is_complete)
            for item in self._modules.values()
        ]
        return len(self._retained), len(self._effect_importers), modules

    def _find_ancestors(self, class_name: str) -> set[ast.ClassDef]:
        ancestors: set[ast.ClassDef] = set()
        pending = [class_name]
        while pending:
            name = pending.pop()
            original_names = {name, *(alias.name for alias in self._aliases if alias.asname == name)}
            for node in self._definitions:
                if isinstance(node, ast.ClassDef) and node.name in original_names and node not in ancestors:
                    ancestors.add(node)
                    pending += map(names.get_last_name, node.bases)
        return ancestors

    def _visit_module(self, module: _Module) -> None:
        if module.is_referenced:
            module.required_names |= self._attributes | {"__getattr__"}
        for statement in module.statements:
            is_required = module.is_complete or names.list_bound_names(statement) & {*module.required_names}
            if statement not in self._retained and (is_required or self._has_required_effect(module, statement)):
                self._retain_statement(module, statement)
            if statement in self._method_classes and statement in self._retained:
                assert isinstance(statement, ast.ClassDef)
                for member in statement.body:
                    if member not in self._retained and self._is_member_required(member):
                        self._retain_statement(module, member)
                        if not isinstance(member, names.Definition):  # as in `logits = _compute_logits`
                            self._attributes |= {name.id for name in names.list_global_reads(member)}
            if statement in self._retained:
                for part in self._list_retained_parts(statement):
                    for node in ast.walk(part):
                        self._follow_import(module, node)
            elif isinstance(statement, Import):
                self._visit_unused_import(module, statement)

    def _is_member_required(self, member: ast.stmt) -> bool:
        bound_names = names.list_bound_names(member)
        return not bound_names or any(
            name in self._attributes
            or name in self._inherited_names
            or name.startswith("__")
            or (self._has_dynamic_getattr and name not in TRAINING_HOOKS)
            for name in bound_names
        )

    def _list_retained_parts(self, statement: ast.stmt) -> list[ast.AST]:
        if not (isinstance(statement, ast.ClassDef) and statement in self._method_classes):
            return [statement]
        retained_body = [member for member in statement.body if member in self._retained]
        return [*statement.bases, *statement.keywords, *statement.decorator_list, *retained_body]

    def _retain_statement(self, module: _Module, statement: ast.stmt) -> None:
        self._retained.add(statement)
        module.is_imported = True
        for part in self._list_retained_parts(statement):
            attribute_nodes = [node for node in ast.walk(part) if isinstance(node, ast.Attribute)]
            qualifiers = {node.value for node in attribute_nodes}
            self._attributes |= {node.attr for node in attribute_nodes}
            self._escaping_attributes |= {node.attr for node in attribute_nodes if node not in qualifiers}
            for name in names.list_global_reads(part):
                module.required_names.add(name.id)
                if name not in qualifiers:
                    module.escaping_names.add(name.id)
                module.is_complete |= name.id in ("globals", "eval", "exec")
            module.is_complete |= any(ast.unparse(node) == "sys.modules" for node in attribute_nodes)
            for node in ast.walk(part):
                match node:
                    case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(value=str(key)), *_]):
                        self._attributes.add(key)
                    case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[receiver, *_]):
                        self._has_dynamic_getattr |= not self._is_library_import(module, names.get_root_name(receiver))

    def _is_library_import(self, module: _Module, name: str) -> bool:
        """Return whether `name` is an installed library, as in `getattr(torch.nn, key)`, and so is not the method."""
        is_bound = any(name in names.list_bound_names(statement) for statement in module.statements)
        return is_bound and self._is_library(module, name)

    def _has_required_effect(self, module: _Module, statement: ast.stmt) -> bool:
        """Return whether `statement` may mutate an object that retained code reads, such as a registry."""
        if isinstance(statement, Import):
            return module.is_imported and getattr(statement, "module", None) == "__future__"
        nodes = list(names.walk_scope(statement))
        mutated_names = {name for node in nodes for name in names.list_mutated_names(node)}
        called_names = {name for node in nodes for name in names.list_called_names(node)}
        if isinstance(statement, ast.ClassDef) and any(
            node.name == "__init_subclass__" and self._is_in_retained_class(node) for node in self._definitions
        ):
            return bool(statement.bases)
        if "register_model" in called_names or (module.is_imported and mutated_names & CONFIGURED_LIBRARIES):
            return True
        visited: set[ast.AST] = set()
        while callees := [node for node in self._definitions if node.name in called_names and node not in visited]:
            visited.update(callees)
            for callee in [callee for callee in callees if not isinstance(callee, ast.ClassDef)]:
                global_names = {name.id for name in names.list_global_reads(callee)}
                for node in ast.walk(callee):
                    mutated_names |= global_names & {*names.list_mutated_names(node)}
                    called_names.update(names.list_called_names(node))
        return any(
            name in other.required_names and not self._is_library(other, name)
            for name in mutated_names
            for other in self._modules.values()
        )

    def _is_in_retained_class(self, member: ast.AST) -> bool:
        return any(isinstance(node, ast.ClassDef) and member in node.body for node in self._retained)

    def _is_library(self, module: _Module, name: str) -> bool:
        """Return whether `name` is not a user-defined variable, function, class or module."""
        return all(
            isinstance(statement, Import) and self._resolve_target(module, statement, statement.names[0]) is None
            for statement in module.statements
            if name in names.list_bound_names(statement)
        )

    def _resolve_target(self, module: _Module, node: Import, alias: ast.alias) -> str | None:
        """Return the dotted name, within the private package, of what `alias` imports; None if it is installed."""
        name = ".".join(resolve_alias(node, alias, module.key.split("/")[:-1]))
        is_relative = isinstance(node, ast.ImportFrom) and node.level
        return name if is_relative else resolve_import(name, module.key, self._keys)

    def _mark_imported(self, target: str) -> list[_Module]:
        modules = [module for name, module in self._modules.items() if f"{target}.".startswith(f"{name}.")]
        for module in modules:
            module.is_imported = True
        return modules

    def _reference_module(self, target: str, *, is_escaping: bool) -> None:
        """Record that retained code references the module `target`, and through attributes, its submodules."""
        for name, module in self._modules.items():
            parts = name.removeprefix(target).split(".")[1:]
            if f"{name}.".startswith(f"{target}.") and (is_escaping or {*parts} <= self._attributes):
                module.is_imported = module.is_referenced = True
                module.is_complete |= is_escaping or bool({*parts[-1:]} & self._escaping_attributes)

    def _follow_import(self, module: _Module, node: ast.AST) -> None:
        if isinstance(node, ast.Call) and names.get_last_name(node) in ("import_module", "__import__"):
            name = get_dynamic_import(node)
            # A computed name may be that of any module.
            targets = [resolve_import(name, module.key, self._keys)] if name else [*self._modules]
            for target in targets:
                if target:
                    self._mark_imported(target)
                    self._reference_module(target, is_escaping=True)
        if not isinstance(node, Import):
            return
        for alias in node.names:
            if (target := self._resolve_target(module, node, alias)) is None:
                continue
            self._mark_imported(target)
            is_escaping = module.is_complete or names.get_alias_name(alias) in module.escaping_names
            if isinstance(node, ast.Import) and not alias.asname:  # `import a.b` binds `a`
                target = target.rsplit(".", alias.name.count("."))[0]
            self._reference_module(target, is_escaping=is_escaping)
            if isinstance(node, ast.ImportFrom) and (parent := self._modules.get(target.rpartition(".")[0])):
                parent.required_names |= module.required_names if alias.name == "*" else {alias.name}
                if is_escaping:
                    parent.escaping_names.add(alias.name)
                parent.is_complete |= module.is_complete and alias.name == "*"

    def _visit_unused_import(self, module: _Module, statement: Import) -> None:
        """A star import may bind any required name. Another import is retained if its module has retained code."""
        alias = statement.names[0]
        target = self._resolve_target(module, statement, alias)
        if alias.name == "*" and module.is_imported:
            parent = self._modules.get((target or "").rpartition(".")[0])
            required_names = {*module.required_names, "*"}
            if parent is None or any(names.list_bound_names(item) & required_names for item in parent.statements):
                self._retain_statement(module, statement)
        if target and self._find_used_module(target) and self._is_unreachable(target):
            module.is_imported = True
            self._effect_importers.add(module.key)

    def _find_used_module(self, target: str) -> str | None:
        name = target if target in self._modules else target.rpartition(".")[0]
        return name if name in self._modules and self._modules[name].is_imported else None

    def _is_unreachable(self, target: str) -> bool:
        """Return whether the module is retained only for side effects, so its importers must be retained too."""
        module = self._modules[self._find_used_module(target) or ""]
        defined_names = {
            name for item in module.statements if not isinstance(item, Import) for name in names.list_bound_names(item)
        }
        has_retained_statements = module.key in self._effect_importers or not self._retained.isdisjoint(
            module.statements
        )
        return has_retained_statements and not module.is_referenced and not defined_names & module.required_names

    def _list_output(self, module: _Module) -> Iterator[ast.stmt]:
        for statement in module.statements:
            if statement in self._retained:
                if isinstance(statement, ast.ClassDef) and statement in self._method_classes:
                    removed_body = [member for member in statement.body if member not in self._retained]
                    hooks = {name for member in removed_body for name in names.list_bound_names(member)}
                    # The class can be instantiated only if it still overrides its abstract members.
                    overrides = "\n".join(f"{name} = None" for name in sorted(hooks & Method.__abstractmethods__))
                    retained_body = [member for member in statement.body if member in self._retained]
                    statement.body = [*retained_body, *ast.parse(overrides).body] or [ast.Pass()]
                yield statement
            elif isinstance(statement, Import):
                target = self._resolve_target(module, statement, statement.names[0])
                if name := target and self._find_used_module(target):  # imported only for its side effects
                    yield ast.ImportFrom(name, [ast.alias("__name__", "_imported")], module.key.count("/") + 1)


def _split_statements(text: str) -> list[ast.stmt]:
    statements: list[ast.stmt] = []
    for statement in parse_without_docstrings(text).body:
        if isinstance(statement, ast.Import):
            statements += [ast.Import([alias]) for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            statements += [ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names]
        elif not is_main_guard(statement):
            statements.append(statement)
    return statements
