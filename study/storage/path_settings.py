"""The settings of a study file whose values are paths."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainables.errors import InputError

DOMAIN_SETTINGS = ("source", "target", "target_labels")
PATH_SETTINGS = (*DOMAIN_SETTINGS, "weights", "extends", "published", "report.published", "report.style")


def map_paths(settings: Mapping[str, Any], convert: Callable[[str, str], str]) -> dict[str, Any]:
    """Replace each path with `convert(setting_name, path)`, including those in the grid and its exclusions."""

    def map_value(name: str, value: Any) -> Any:
        if name == "report" and isinstance(value, dict):
            return {key: map_value(key if key == "published" else f"report.{key}", item) for key, item in value.items()}
        # The keys of `report.labels` can be names of path settings. A style's name has no dot and no slash.
        if name == "report.labels" or (name == "report.style" and not {".", "/", os.sep} & set(str(value))):
            return value
        if isinstance(value, list | tuple):
            return [map_value(name, item) for item in value]
        if isinstance(value, dict):
            return {key: map_value(key, item) for key, item in value.items()}
        if name == "method" and isinstance(value, str) and ".py:" in value:
            file, _, class_name = value.rpartition(":")
            return f"{convert(name, file)}:{class_name}"
        if name not in PATH_SETTINGS or value is None or isinstance(value, bool):
            return value
        return convert(name, str(value))

    return {name: map_value(name, value) for name, value in settings.items()}


def list_paths(settings: Mapping[str, Any]) -> dict[Path, str]:
    """Return each absolute path in `settings`, with the name of a setting that has it."""
    names: dict[str, str] = {}
    map_paths(settings, lambda name, path: names.setdefault(path, name))
    return {Path(path): name for path, name in names.items() if is_absolute_path(path)}


def is_absolute_path(path: str) -> bool:
    """On Windows this is also True for a POSIX path, which a study directory from another machine contains."""
    return path.startswith("/") or Path(path).is_absolute()


def expand_home(path: str | Path) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise InputError(
            f"{path} starts with {Path(path).parts[0]}, but this machine has no such home directory; "
            "use an absolute path"
        ) from error


def is_present(path: str | Path) -> bool:
    """Unlike `Path.exists`, this raises no PermissionError for a path in another user's home directory."""
    return os.access(path, os.F_OK)
