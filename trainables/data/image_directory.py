"""Loading a domain from a directory of images.

Rule: an image's class is the top-level directory that contains it, at any depth. A directory with no subdirectories is
an unlabeled domain. A single directory that wraps all the classes is skipped:

    images/cat/1.jpg, images/cat/2019/2.jpg, images/dog/3.jpg    classes cat, cat, dog

A layout that suggests that the top-level directories are not classes raises `LabelError`: split names (`train`,
`test`), a directory called `unlabeled`, or images beside the class directories. If the top-level directories repeat the
same subdirectories, as in `{full,extra}/{bird,car}`, either level could be the classes. `class_level` selects one;
without it, the repeated names are returned in `Domain.inner_classes`, for the caller to check against the other domain.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from trainables.data.class_names import escape_undecodable, format_truncated_list, normalize_name, sort_class_names
from trainables.data.domain import Domain, LabelError, build_domain
from trainables.data.images.decoding import IMAGE_EXTENSIONS
from trainables.data.images.file_digests import compute_file_digests
from trainables.data.skipped_files import check_skipped_files, find_unreadable_directories
from trainables.errors import InputError

IGNORED_NAMES = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
UNLABELED_NAMES = {"unlabelled", "unlabeled"}
SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing", "eval", "pred"}

ClassLevel = Literal["outer", "inner"]
PathParts = tuple[str, ...]  # the components of a path, relative to the domain's directory


def is_ignored_name(name: str) -> bool:
    return name.startswith(".") or name in IGNORED_NAMES


def has_image_extension(name: str) -> bool:
    return name.lower().endswith(IMAGE_EXTENSIONS)


def list_image_files(directory: Path) -> list[Path]:
    """List the image files at any depth. Symbolic links are followed, unless they form a cycle."""
    return _scan_directory(directory, [])


def _scan_directory(directory: Path, skipped: list[Path], ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    """Return the image files. Append the other files, and dangling links, to `skipped`."""
    if (real_path := directory.resolve()) in ancestors:
        return []
    files = []
    for entry in _list_entries(directory):
        if _is_directory(entry):
            files += _scan_directory(directory / entry.name, skipped, ancestors | {real_path})
        elif has_image_extension(entry.name):
            files.append(directory / entry.name)
        else:
            skipped.append(directory / entry.name)
    return files


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return sorted((entry for entry in entries if not is_ignored_name(entry.name)), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"{directory} cannot be read: {error.strerror}") from error


def _is_directory(entry: os.DirEntry[str]) -> bool:
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()  # DirEntry raises on a link cycle


def list_subdirectories(directory: Path) -> list[Path]:
    return [directory / entry.name for entry in _list_entries(directory) if _is_directory(entry)]


def find_directories_by_name(name: str, root: Path, max_depth: int = 4) -> Iterator[Path]:
    """Yield the directories under `root`, and `root` itself, whose name equals `name` after `normalize_name`."""
    if normalize_name(root.name) == normalize_name(name):
        yield root
    if max_depth and os.access(root, os.R_OK | os.X_OK) and root.is_dir():
        for directory in list_subdirectories(root):
            yield from find_directories_by_name(name, directory, max_depth - 1)


def load_directory_domain(
    name: str, directory: Path, *, labeled: bool = True, class_level: ClassLevel | None = None
) -> Domain:
    """Load the images under `directory`. If `labeled` is False, subdirectories are not read as classes."""
    skipped: list[Path] = []
    files = _scan_directory(directory, skipped)
    paths = [file.parts[len(directory.parts) :] for file in files]
    root = directory
    while paths and _has_wrapper_directory(paths):
        root, paths = root / paths[0][0], [path[1:] for path in paths]
    nonempty_names = {path[0] for path in paths}
    empty_directories = [child for child in list_subdirectories(root) if child.name not in nonempty_names]
    warnings = check_skipped_files(directory, skipped, empty_directories)
    if not files:
        raise InputError(f"{directory} contains no images")
    labels, inner_classes = _assign_classes(root, paths, class_level) if labeled else ([""] * len(files), ())
    return replace(
        build_domain(name, files, compute_file_digests(files, directory), labels),
        origin=root,
        inner_classes=inner_classes,
        unreadable_directories=find_unreadable_directories(skipped, empty_directories),
        warnings=tuple(warnings),
    )


def _has_wrapper_directory(paths: list[PathParts]) -> bool:
    """Return whether all paths are in one directory that is not a class: Office-31's `images`, or an archive's root."""
    outer_name = paths[0][0]
    if any(len(path) == 1 or path[0] != outer_name for path in paths) or normalize_name(outer_name) in UNLABELED_NAMES:
        return False
    return normalize_name(outer_name) == "images" or all(len(path) > 2 for path in paths)


def _assign_classes(
    root: Path, paths: list[PathParts], class_level: ClassLevel | None
) -> tuple[list[str], tuple[str, ...]]:
    """Return the class name of each image, and the value of `Domain.inner_classes`."""
    inner_labels = _get_inner_labels(paths)
    inner_classes = _find_recurring_names(paths, inner_labels)
    if inner_classes and class_level == "inner":
        labels = inner_labels
    else:
        labels = [path[0] if len(path) > 1 else "" for path in paths]
    _validate_labels(root, paths, labels)
    escaped_names = {name: escape_undecodable(name) for name in set(labels)}
    return [escaped_names[label] for label in labels], () if class_level else inner_classes


def _validate_labels(root: Path, paths: list[PathParts], labels: list[str]) -> None:
    names = sorted(set(labels) - {""})
    for name in names:
        if normalize_name(name) in UNLABELED_NAMES:
            raise LabelError(
                f"{root} has a subdirectory called {name}, which is not a class. "
                "Set `target` to that subdirectory, and `target_labels` to a directory of the labeled images"
            )
    if names and "" in labels:
        unlabeled_paths = ["/".join(path) for path, label in zip(paths, labels, strict=True) if not label]
        raise LabelError(
            f"{root} contains both class directories and images of no class "
            f"({format_truncated_list(unlabeled_paths, 3)}). Move those images elsewhere. If they are the unlabeled "
            "target, move the class directories instead, and set `target_labels` to their new location"
        )
    if _is_split_level(names):
        raise LabelError(
            f"{root} contains {format_truncated_list(names)}, which are not classes; specify the path of one of them"
        )


def _is_split_level(names: list[str]) -> bool:
    """Return True for `train_images` and `test1`, and False for `freight train` and `passenger train`."""
    split_names = [SPLIT_NAMES.intersection(re.findall("[a-z]+", name.casefold())) for name in names]
    return all(split_names) and len(set().union(*split_names)) > 1


def _get_inner_labels(paths: list[PathParts]) -> list[str]:
    """Return the class that each image would have if its top-level directory were the domain, or "" for none."""
    outer_to_paths: dict[str, list[PathParts]] = defaultdict(list)
    for directory in {path[:-1] for path in paths} - {()}:
        outer_to_paths[directory[0]].append((*directory[1:], ""))  # "" represents the directory's files
    class_depths = {}
    for outer_name, inner_paths in outer_to_paths.items():
        class_depths[outer_name] = 1
        while _has_wrapper_directory(inner_paths):
            class_depths[outer_name] += 1
            inner_paths = [path[1:] for path in inner_paths]
    return [path[depth] if len(path) > (depth := class_depths.get(path[0], 0)) + 1 else "" for path in paths]


def _find_recurring_names(paths: list[PathParts], inner_labels: list[str]) -> tuple[str, ...]:
    """Return the subdirectory names that half or more of the top-level directories repeat, as splits repeat classes."""
    image_counts = Counter((path[0], label) for path, label in zip(paths, inner_labels, strict=True) if len(path) > 1)
    # For each top-level directory, its subdirectory names by their normalized form.
    subdirectories: dict[str, dict[str, str]] = {outer_name: {} for outer_name, _ in image_counts}
    for (outer_name, label), image_count in image_counts.items():
        # A directory that directly contains as many images as its subdirectory is a class. One image may be misplaced.
        if label and image_counts[outer_name, ""] < max(2, image_count):
            subdirectories[outer_name][normalize_name(label)] = label
    key_counts = Counter(key for names in subdirectories.values() for key in names)
    recurring_keys = {key for key, count in key_counts.items() if count > 1} - SPLIT_NAMES
    # One recurring name is sufficient only if every top-level directory has it.
    has_universal_name = any(key_counts[key] == len(subdirectories) for key in recurring_keys)
    min_count = 1 if has_universal_name and len(key_counts) > 1 else 2
    split_candidates = [names for names in subdirectories.values() if len(recurring_keys & names.keys()) >= min_count]
    if len(split_candidates) < max(2, len(subdirectories) / 2):
        return ()
    return tuple(sort_class_names(names[key] for names in split_candidates for key in recurring_keys & names.keys()))
