"""Loading a domain from a list file. Start here: `load_list_domain` calls the other modules of this package in order.

1. `list_parser` parses the text into a path and a label per line, with `list_columns` if it is a table.
2. `list_paths` finds the directory that the paths are relative to.
3. `list_classes` groups the lines into classes by label, and names the classes after their directories.

`numbering` is used later, by `class_matching`, to compare two lists.

Rule: lines with the same file and the same label count once. Lines with the same file and different labels all remain,
and `label_conflicts` applies to them later (`duplicates.py`).

    cat/1.jpg 0
    cat/1.jpg 0      two images, of the classes cat and dog
    dog/2.jpg 1
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from trainables.data.domain import Domain, build_domain
from trainables.data.images.file_digests import compute_file_digests
from trainables.data.lists.list_classes import assign_classes, normalize_labels
from trainables.data.lists.list_parser import Line, read_list_lines
from trainables.data.lists.list_paths import locate_images
from trainables.errors import prefix_errors


def load_list_domain(
    name: str, path: Path, data_directory: Path, *, labeled: bool = True, keep_labels: bool = False
) -> Domain:
    """Load the images that the list file `path` names.

    Args:
        labeled: If False, the labels are ignored.
        keep_labels: If True, an image may have a different label than the other images of its class directory.
    """
    with prefix_errors(path):
        lines = normalize_labels(read_list_lines(path, labeled=labeled))
        root, listed_files = locate_images({line.number: line.path for line in lines}, path, data_directory)
        entries: dict[tuple[str, str], tuple[Line, Path]] = {}
        for line, file in zip(lines, listed_files, strict=True):
            entries.setdefault((str(file), line.label), (line, file))
        lines, files = [line for line, _ in entries.values()], [file for _, file in entries.values()]
        label_counts = Counter(file for file, _ in entries)
        single_label_lines = [line for line, file in entries.values() if label_counts[str(file)] == 1]
        classes = assign_classes(lines, single_label_lines, keep_labels=keep_labels)
    return replace(
        build_domain(name, files, compute_file_digests(files, path), classes.labels),
        numbers=classes.numbers,
        only_numbers=classes.only_numbers,
        directories=classes.directories,
        origin=path,
        list_root=root,
        listed_labels=[(line.number, line.label) for line in lines],
    )
