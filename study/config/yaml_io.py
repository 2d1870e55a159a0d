"""Reads and writes the YAML of study files, within size limits.

Unlike in PyYAML's defaults, `1e-3` is a number, `no` and `007` are strings, and a duplicate key is an error.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from trainables.errors import InputError
from trainables.storage.text_files import decode_text, is_undecodable

MAX_BYTES = 200_000
MAX_VALUES = 200_000  # counted with aliases expanded, because they can nest exponentially or recursively
MAX_CHARACTERS = 2_000_000  # also counted with aliases expanded
MAX_DEPTH = 30

SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*(_[0-9]{3})*)",
    "float": r"[-+]?(([0-9][0-9_]*\.[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    """Resolves only the scalars in `SCALAR_PATTERNS`. Every other scalar is a string."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012


class _Dumper(yaml.SafeDumper):
    """Quotes every string that this module or a standard YAML parser would read as another type."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def choose_scalar_style(self) -> Any:
        assert isinstance(self.event, yaml.ScalarEvent)
        return '"' if "\xa0" in self.event.value else super().choose_scalar_style()  # for the escape in `_dump_yaml`


for _tag, _pattern in SCALAR_PATTERNS.items():
    for _yaml_class in (_Loader, _Dumper):
        _yaml_class.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def parse_yaml(text: str) -> Any:
    try:
        # Text pasted from a web page has non-breaking spaces where YAML requires ASCII spaces.
        loader = _Loader(re.sub(r"(?m)(?:^|(?<=[:,-]))[ \xa0]+", lambda spaces: " " * len(spaces[0]), text))
        root = loader.get_single_node()
        return None if root is None else loader.construct_document(_validate_nodes(root))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        problem = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        raise InputError(f"{line}not valid YAML: {problem}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"not valid YAML: {str(error).splitlines()[0]}") from error


def _validate_nodes(root: yaml.Node) -> yaml.Node:
    """Reject duplicate keys and documents that exceed a limit, and tag every key as a string. Return `root`."""
    pending, value_count, character_count = [(root, 1)], 0, 0
    while pending:
        node, depth = pending.pop()
        value_count += 1
        if value_count + len(pending) > MAX_VALUES:
            raise InputError(f"the document has more than {MAX_VALUES:,} values, which is the limit")
        if character_count > MAX_CHARACTERS:
            raise InputError(
                f"the document's aliases expand to more than {MAX_CHARACTERS:,} characters, which is the limit"
            )
        if depth > MAX_DEPTH:
            line = node.start_mark.line + 1
            raise InputError(f"line {line}: the value is nested more than {MAX_DEPTH} levels deep, which is the limit")
        if isinstance(node, yaml.ScalarNode):
            _check_encoding(node)
            character_count += len(node.value)
        elif isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            line_by_key: dict[str, int] = {}
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise InputError(f"line {line}: a key must be a name, not a list or a block")
                _check_encoding(key)
                if key.value in line_by_key:
                    raise InputError(f"{key.value} is specified twice, on lines {line_by_key[key.value]} and {line}")
                line_by_key[key.value] = line
                if key.value != "<<":
                    key.tag = "tag:yaml.org,2002:str"
                pending.append((value, depth + 1))
                character_count += len(key.value)
    return root


def _check_encoding(node: yaml.ScalarNode) -> None:
    if is_undecodable(node.value):
        raise InputError(f"line {node.start_mark.line + 1}: the line is not UTF-8 text; save the file as UTF-8")


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise InputError(f"the file has {size:,} bytes, and the limit for a study file is {MAX_BYTES:,}")
        content = parse_yaml(decode_text(path.read_bytes()))
    except OSError as error:
        raise InputError(f"the file cannot be read: {error.strerror}") from error
    if not isinstance(content, dict):
        raise InputError("a study file should consist of `key: value` lines, such as `source: mnist`")
    return content


def format_yaml(content: object) -> str:
    return _dump_yaml(content, is_inline=False, width=120)


def format_inline_yaml(value: object) -> str:
    """Return `value` as single-line YAML, as it would be written in a study file or after `--set`."""
    return _dump_yaml([value], is_inline=True, width=10**9).strip()[1:-1]


def _dump_yaml(value: object, *, is_inline: bool, width: int) -> str:
    """Escape non-breaking spaces, which `parse_yaml` might otherwise replace."""
    text = yaml.dump(
        value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=is_inline, width=width
    )
    return text.replace("\xa0", "\\_")
