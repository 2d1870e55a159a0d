"""Parsing and hashing of Python source without its comments, docstrings and formatting, and listing of its imports."""

import ast
from collections.abc import Iterable, Iterator, Sequence

from trainables.storage.digests import compute_bytes_digest


def parse_without_docstrings(text: str) -> ast.Module:
    tree = ast.parse(text)
    for node in walk_statements(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return tree


def walk_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but without expressions, which are most of a tree."""
    yield node
    for name in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, name, ()):
            yield from walk_statements(child)


def is_main_guard(statement: ast.stmt) -> bool:
    """Return whether `statement` is `if __name__ == "__main__":`, whose body an import does not run."""
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def list_imports(nodes: Iterable[ast.AST], package: Sequence[str]) -> Iterator[list[str]]:
    """Yield each imported name, split at its dots. After `from a import b`, `b` may be a module or an attribute."""
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (resolve_alias(node, alias, package) for alias in node.names)
        elif isinstance(node, ast.Call) and (name := get_dynamic_import(node)):
            yield name.split(".")


def resolve_alias(node: ast.Import | ast.ImportFrom, alias: ast.alias, package: Sequence[str]) -> list[str]:
    if isinstance(node, ast.Import):
        return alias.name.split(".")
    start = package[: len(package) + 1 - node.level] if node.level else []
    return [*start, *(node.module.split(".") if node.module else []), alias.name]


def get_dynamic_import(call: ast.Call) -> str | None:
    """Return the name in `import_module("name")` or `__import__("name")`."""
    match call:
        case ast.Call(
            func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
            args=[ast.Constant(value=str(name)), *_],
        ) if all(name.split(".")):
            return name
    return None


def compute_syntax_digest(tree: ast.AST) -> str:
    """Unlike `ast.dump` and `ast.unparse`, this is the same on Python 3.11 to 3.13."""
    return compute_bytes_digest(_serialize_node(tree).encode("utf-8", "backslashreplace"))[:20]


def _serialize_node(value: object) -> str:
    if isinstance(value, ast.Constant):
        return ascii(value.value)
    if isinstance(value, ast.JoinedStr):  # some versions add empty strings between an f-string's fields
        return f"f{_serialize_node([part for part in value.values if getattr(part, 'value', None) != ''])}"
    if isinstance(value, ast.AST):  # later versions add fields, which are empty in code that 3.11 accepts
        fields = [f"{name}={_serialize_node(item)}" for name, item in ast.iter_fields(value) if item not in (None, [])]
        return f"{type(value).__name__}({','.join(fields)})"
    return f"[{','.join(map(_serialize_node, value))}]" if isinstance(value, list) else str(value)
