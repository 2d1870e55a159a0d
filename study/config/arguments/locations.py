"""Converts the arguments that identify a study, or its output directory."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from study.storage.path_settings import expand_home
from trainables.errors import InputError, prefix_errors

MAX_INLINE_BYTES = 120_000  # Linux limits one command-line argument to 128 KiB


class HasDirectory(Protocol):
    """A `Report`, which this layer cannot import."""

    @property
    def directory(self) -> Path: ...


PathArgument = str | os.PathLike[str]
StudyArgument = PathArgument | Mapping[str, Any]
DirectoryArgument = StudyArgument | HasDirectory


def to_optional_path(path: PathArgument | None) -> Path | None:
    return Path(path) if path else None


def format_study_argument(study: StudyArgument) -> str:
    """Return the `STUDY` argument of `study run`. For a dict, that is an inline study: one YAML mapping in braces."""
    if isinstance(study, str | os.PathLike):
        return os.fspath(study)
    if not isinstance(study, Mapping):
        raise InputError(f"study has the type {type(study).__name__}, but it should be a dict, a path or a recipe name")
    from study.config.arguments.inline_study import INLINE_ORIGIN
    from study.config.arguments.values import convert_mapping
    from study.config.yaml_io import format_inline_yaml

    with prefix_errors(INLINE_ORIGIN):
        text = format_inline_yaml(convert_mapping(study))
        if (size := len(text.encode())) > MAX_INLINE_BYTES:
            raise InputError(f"it has {size:,} bytes as YAML, and the limit is {MAX_INLINE_BYTES:,}; use a study file")
    return text


def resolve_study_directory(study: DirectoryArgument) -> Path:
    """Return the directory that `study` names: a path, the directory of a report, or the default one of a dict."""
    if isinstance(study, str | os.PathLike):
        return expand_home(os.fspath(study))
    if isinstance(study, Mapping):
        return _find_default_directory(study)
    if not isinstance(getattr(study, "directory", None), Path):
        raise InputError(
            f"the study directory has the type {type(study).__name__}, but it should be a path, a report or a dict"
        )
    return study.directory


def get_default_directory(study_name: object) -> Path:
    """Return the absolute path of `results/<name>`."""
    return Path("results", str(study_name).replace("/", "-").lstrip(".") or "study").absolute()


def _find_default_directory(study: Mapping[str, Any]) -> Path:
    from study.config.arguments.inline_study import parse_inline_study

    directory = get_default_directory(parse_inline_study(format_study_argument(study))[0]["name"])
    if not (directory / "store").is_dir():
        raise InputError(
            f"this dict has no results in its default directory, {directory}. Run it first; if it was run with `out`, "
            "or has been edited since, pass that directory or the report that `study.run` returned"
        )
    return directory
