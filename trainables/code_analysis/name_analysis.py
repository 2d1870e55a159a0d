"""Static analysis of the names that a Python statement binds, reads and mutates."""

import ast
from collections.abc import Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but without the bodies of functions and classes."""
    yield node
    body = getattr(node, "body", []) if isinstance(node, Function | ast.ClassDef) else []
    for child in ast.iter_child_nodes(node):
        if child is not body and not (isinstance(body, list) and child in body):
            yield from walk_scope(child)


def get_alias_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def list_bound_names(statement: ast.AST) -> set[str]:
    names = set()
    for node in walk_scope(statement):
        if isinstance(node, Definition):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(get_alias_name(node))
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def list_global_reads(node: ast.AST, local_names: frozenset[str] = frozenset()) -> Iterator[ast.Name]:
    """Yield each read of a name that no enclosing function assigns. A name that a function imports counts too."""
    body: list[ast.AST] = []
    inner_names = local_names
    if isinstance(node, Function):
        body = [node.body] if isinstance(node, ast.Lambda) else list(node.body)
        nodes = [child for statement in body for child in walk_scope(statement)]
        inner_names |= {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
        inner_names |= {name for statement in body for name in list_bound_names(statement)}
        inner_names -= {name for child in nodes if isinstance(child, ast.Global) for name in child.names}
        inner_names -= {get_alias_name(child) for child in nodes if isinstance(child, ast.alias)}
    elif isinstance(node, ast.Name) and node.id not in local_names:
        yield node
    for child in ast.iter_child_nodes(node):
        yield from list_global_reads(child, inner_names if child in body else local_names)


def get_root_name(node: ast.AST) -> str:
    """Return `a` for `a.b[0].c()`, and an empty string if the expression starts with no name."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def get_last_name(node: ast.AST) -> str:
    """Return `c` for `a.b.c` and for `a.b.c(...)`."""
    while isinstance(node, ast.Call):
        node = node.func
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def list_mutated_names(node: ast.AST) -> list[str]:
    """Return the names that `node` itself may mutate, as in `a[0] = 1`, `a.add(1)`, `patch(a)` or `@a.register`."""
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return [get_root_name(node)]
    if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        return [get_root_name(call)] if isinstance(call.func, ast.Attribute) else [*map(get_root_name, call.args[:1])]
    if isinstance(node, Definition):
        return [get_root_name(item) for item in node.decorator_list if get_root_name(item) != get_last_name(item)]
    return node.names if isinstance(node, ast.Global) else []


def list_called_names(node: ast.AST) -> list[str]:
    """Return the names of the functions that `node` itself calls, including decorators."""
    if isinstance(node, Definition):
        return [get_last_name(decorator) for decorator in node.decorator_list]
    return [get_last_name(node)] if isinstance(node, ast.Call) else []
