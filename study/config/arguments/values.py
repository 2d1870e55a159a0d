"""Converts Python values to the types that a study file has: dict, list, str, int, float, bool and None."""

import math
import os
import sys
from collections.abc import Mapping, MappingView, Sequence
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any

from study.config.yaml_io import MAX_DEPTH, MAX_VALUES
from trainables.errors import InputError


def convert_mapping(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a deep copy of `mapping` in built-in types. Raise `InputError` with the key of an unsupported value."""
    value_count = 0

    def convert_value(value: Any, location: str, depth: int) -> Any:
        nonlocal value_count
        value_count += 1
        if value_count > MAX_VALUES:
            raise InputError(f"{location} exceeds the limit of {MAX_VALUES:,} values in one study")
        if depth > MAX_DEPTH:
            raise InputError(f"{location} contains itself, or is nested more than {MAX_DEPTH} levels deep")
        value = _unwrap_value(value)
        if isinstance(value, Mapping):
            block = {}
            for key, item in value.items():
                if (name := _convert_key(key, location)) in block:
                    raise InputError(f"{location or 'the top level'} has the key {name} twice")
                block[name] = convert_value(item, f"{location}.{name}" if location else name, depth + 1)
            return block
        if isinstance(value, Sequence | MappingView) and not isinstance(value, str | bytes | bytearray):
            items: Any = value
            return [convert_value(item, f"{location}[{index}]", depth + 1) for index, item in enumerate(items)]
        return _convert_scalar(value, location)

    return dict(convert_value(mapping, "", 1))


def _unwrap_value(value: Any) -> Any:
    """Replace a path, an enum member, an exact number, or a NumPy, pandas or torch value with its content."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Decimal | Fraction):
        return float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type) or not hasattr(value, "__array__"):
        return value
    import numpy as np

    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError):  # a tensor on a GPU, or with a gradient
        return value
    if array.dtype.kind == "f":  # through the shortest decimal, so that float32(0.1) is 0.1 and not 0.10000000149
        array = array.astype(str).astype(float)
    return array.tolist()


def _convert_key(key: Any, location: str) -> str:
    """Return the text of `key`, because every key of a study file is a string."""
    name = _unwrap_value(key)
    if not isinstance(name, str | int | float):
        raise InputError(f"{location or 'the top level'} has the key {key!r}, but a key should be a string or a number")
    return str(name).lower() if isinstance(name, bool) else str(name)


def _convert_scalar(value: Any, location: str) -> str | float | None:
    if value is None:
        return None
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{location} is {value}, but a number should be finite")
    for scalar_type in (bool, int, float, str):
        if isinstance(value, scalar_type):
            return scalar_type(value)  # the YAML dumper rejects subclasses
    if method_class := _get_method_class(value):
        raise InputError(f"{location} is {_explain_method_class(method_class)}")
    if isinstance(value, set | frozenset):
        raise InputError(f"{location} is a set, which has no order; pass a list, such as sorted(values)")
    raise InputError(
        f"{location} has the type {type(value).__name__}, but it should be a string, a number, a boolean, None, "
        "a path, or a list, tuple, range, array or dict of those"
    )


def _get_method_class(value: Any) -> type | None:
    """Return `value` if it is a method class. Importing `Method` would import torch, which its subclasses have done."""
    contract = sys.modules.get("trainables.methods.contract")
    return value if contract and isinstance(value, type) and issubclass(value, contract.Method) else None


def _explain_method_class(method_class: type) -> str:
    name, module_name = method_class.__name__, method_class.__module__
    if module_name.startswith("trainables.methods."):
        return f'the class {name}; pass the name of a built-in method as a string, such as "dance"'
    if module_name != "__main__" and (file := getattr(sys.modules.get(module_name), "__file__", None)):
        return f'the class {name}, but workers load a method from its file; pass "{file}:{name}"'
    return (
        f"the class {name}, but workers load a method from a file. Save the class and its imports as mine.py "
        f'(in a notebook, start its cell with `%%writefile mine.py`), and pass "mine.py:{name}"'
    )
