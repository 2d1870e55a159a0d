"""Short, distinct domain names for the directories and list files of a study."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from analysis.metadata import POOL_SEPARATOR


def get_domain_name(path: Path) -> str:
    if path.is_file():
        return path.stem
    return path.parent.name if path.name == "images" else path.name


def assign_domain_names(paths: Iterable[str]) -> dict[str, str]:
    """Return the name of each path: its base name or, if that is not unique, the last component that is.

    For example, `train/image_list.txt` and `clinic/image_list.txt` are named `train` and `clinic`.
    """
    base_names = {path: get_domain_name(Path(path)) for path in paths}
    names = dict(base_names)
    for path, base_name in base_names.items():
        others = [Path(other).parts for other, name in base_names.items() if name == base_name and other != path]
        if not others:
            continue
        parts = Path(path).parts
        for depth in range(1, len(parts)):
            if all(other[-depth:] != parts[-depth:] for other in others):
                names[path] = parts[-depth]
                break
    counts = Counter(names.values())
    names = {
        path: f"{name}/{base_names[path]}" if counts[name] > 1 and name != base_names[path] else name
        for path, name in names.items()
    }
    if len(set(names.values())) == len(names):
        return names
    return {path: _find_unique_suffix(path, names) for path in names}


def _find_unique_suffix(path: str, paths: Iterable[str]) -> str:
    """Return the fewest last components of `path` with which no other of `paths` ends."""
    parts, others = Path(path).parts, [Path(other).parts for other in paths if other != path]
    for depth in range(1, len(parts)):
        if all(other[-depth:] != parts[-depth:] for other in others):
            return "/".join(parts[-depth:])
    return path


def join_source_names(names: Iterable[str]) -> str:
    """Return the name of pooled sources, which does not depend on their order."""
    return POOL_SEPARATOR.join(sorted(names))
