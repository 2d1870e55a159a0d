"""Static evaluation of the file paths in a custom method's functions, without calling those functions."""

import ast
import os
import pathlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from trainables.code_analysis.name_analysis import get_last_name

# An expression is evaluated only if it calls nothing but these, which have no side effects.
PATH_FUNCTIONS = {"Path", "str", "fspath", "join", "joinpath", "dirname", "with_name", "with_suffix", "expanduser"}
PATH_FUNCTIONS |= {"abspath", "realpath", "normpath", "absolute", "resolve", "as_posix", "home", "getenv", "format"}
READ_FUNCTIONS = {"open", "read_text", "read_bytes", "read_csv", "load", "load_file", "loadtxt", "genfromtxt"}
READ_FUNCTIONS |= {"fromfile", "run_path", "spec_from_file_location"}
WRITE_FUNCTIONS = {"write_text", "write_bytes", "touch", "unlink", "remove", "save", "save_file", "savetxt", "savez"}
WRITE_FUNCTIONS |= {"to_csv", "tofile", "dump"}


class PathEvaluator:
    """Evaluates the path expressions of one module. `variables` are its global variables."""

    def __init__(self, tree: ast.Module, variables: Mapping[str, Any]) -> None:
        self._tree = tree
        self._variables = {"os": os, "pathlib": pathlib, "Path": pathlib.Path, **variables}

    def list_sys_path_additions(self) -> Iterator[tuple[str, bool]]:
        """Yield the directory of each `sys.path.insert` and `sys.path.append`, and whether it is inserted."""
        for call, variables in self._list_calls(self._tree):
            if ast.unparse(call.func) in ("sys.path.insert", "sys.path.append"):
                yield from ((path, len(call.args) > 1) for path in _evaluate_paths(call.args[-1:], variables))

    def list_file_accesses(self, used_names: set[str]) -> Iterator[tuple[str, bool]]:
        """Yield each path that a class or function in `used_names` opens, and whether it is written."""
        for statement in self._tree.body:
            if not isinstance(statement, ast.ClassDef | ast.FunctionDef) or statement.name not in used_names:
                continue
            for call, variables in self._list_calls(statement):
                if (name := get_last_name(call)) in READ_FUNCTIONS | WRITE_FUNCTIONS:
                    receivers = [call.func.value] if isinstance(call.func, ast.Attribute) else []
                    arguments = [*receivers, *call.args, *(keyword.value for keyword in call.keywords)]
                    texts = list(_evaluate_paths(arguments, variables))
                    has_write_mode = any({*text} <= {*"rwaxbt+"} and {*text} & {*"wax+"} for text in texts)
                    yield from ((text, name in WRITE_FUNCTIONS or has_write_mode) for text in texts)

    def _list_calls(self, root: ast.AST) -> Iterator[tuple[ast.Call, dict[str, Any]]]:
        """Yield the calls in source order, each with the path variables that were assigned before it."""
        variables = dict(self._variables)
        nodes = [node for node in ast.walk(root) if isinstance(node, ast.Assign | ast.Call)]
        for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset)):
            if isinstance(node, ast.Call):
                yield node, variables
            elif isinstance(target := node.targets[0], ast.Name) and (path := _evaluate_path(node.value, variables)):
                variables[target.id] = path


def _evaluate_paths(expressions: list[ast.expr], variables: dict[str, Any]) -> Iterator[str]:
    return (str(path) for expression in expressions if (path := _evaluate_path(expression, variables)))


def _evaluate_path(expression: ast.expr, variables: dict[str, Any]) -> str | pathlib.Path | None:
    if all(get_last_name(node) in PATH_FUNCTIONS for node in ast.walk(expression) if isinstance(node, ast.Call)):
        with suppress(Exception):  # it may use a parameter, or be no path at all
            value = eval(compile(ast.Expression(expression), "<path>", "eval"), variables)
            return value if isinstance(value, str | pathlib.Path) else None
    return None
