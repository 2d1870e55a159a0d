"""Reads a matplotlib style as text values, which a manifest can store."""

import re
from pathlib import Path

import matplotlib
import matplotlib.style


def list_style_names() -> list[str]:
    return ["default", *matplotlib.style.available]


def read_style(source: str) -> dict[str, str]:
    """Return the rcParams of a style's name or file. Raise `ValueError`, naming the line, if one is invalid.

    matplotlib's own reader only logs an invalid line, and then ignores it.
    """
    if source == "default":
        return {}
    style: dict[str, str] = {}
    for number, line in enumerate(_find_style_file(source).read_text("utf-8-sig").splitlines(), 1):
        try:
            if not (content := _remove_comment(line)):
                continue
            key, separator, value = (part.strip() for part in content.partition(":"))
            if not separator or key not in matplotlib.rcParams:
                raise ValueError(f"{key} is not a matplotlib setting; write `name: value`, such as `font.size: 9`")
            style[key] = value.removeprefix('"').removesuffix('"') if value.count('"') == 2 else value
            matplotlib.RcParams({key: style[key]})
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from error
    return style


def _find_style_file(source: str) -> Path:
    directories = (Path(matplotlib.get_configdir()), Path(matplotlib.get_data_path()))
    paths = [directory / "stylelib" / f"{source}.mplstyle" for directory in directories]
    return next((path for path in paths if source in matplotlib.style.library and path.is_file()), Path(source))


def _remove_comment(line: str) -> str:
    """Remove the text from the first `#` that is not inside double quotes."""
    return re.sub(r'("[^"]*")|#.*', lambda match: match[1] or "", line).strip()
