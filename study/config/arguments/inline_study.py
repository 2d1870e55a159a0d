"""Parses an inline study, which is how the Python API passes a dict to the command."""

import hashlib
import json
from typing import Any

from study.config.yaml_io import parse_yaml
from trainables.errors import InputError

INLINE_ORIGIN = "the study dict"


def parse_inline_study(text: str) -> tuple[dict[str, Any], str]:
    """Return the content of a YAML mapping in braces, with a `name`, and its `StudyDocument.identifier`.

    The default name is a hash of the content, so that each study has its own default directory. The hash omits
    `report`, which changes no run.
    """
    if not isinstance(content := parse_yaml(text), dict):
        raise InputError("it should be one mapping, such as {source: mnist, target: usps}")
    if (name := content.pop("name", None)) is not None:
        return {"name": name} | content, f"dict named {name}"
    hashed_text = json.dumps(content | {"report": None}, sort_keys=True, default=str)
    return {"name": f"study-{hashlib.sha256(hashed_text.encode()).hexdigest()[:10]}"} | content, "dict with no name"
