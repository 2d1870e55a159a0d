"""Assigning a class name to each line of one list file.

Rule: the labels decide which images are in the same class. Directories only name the classes.

    lines of the list                           classes
    a/1.jpg cat, a/2.jpg dog                    cat, dog        text labels are the names
    cat/1.jpg 0, dog/2.jpg 1                    cat, dog        integer labels are named after their directories
    a/1.jpg 0, a/2.jpg 1                        0, 1            the directories do not follow the labels
    cat/1.jpg 0, owl/2.jpg 1, rat/3.jpg 1       cat, owl, rat   1 is a pooled label

A *pooled label* is -1 or the highest number, which published lists assign to all unknown classes together. It gives one
class per directory, all with the same number, and `class_matching` merges them if the label is not unknown. Any other
label with several directories gives one class, with a name such as `owl+rat`.

Labels that look like mistakes are rejected: a missing value, a rare non-integer among integers and, unless
`keep_labels` is set, a label that differs from the majority label of its class directory.
"""

import os
import re
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from statistics import median

from trainables.data.class_names import format_truncated_list, group_by_key, join_names, make_unique, normalize_name
from trainables.data.image_directory import UNLABELED_NAMES
from trainables.data.lists.list_parser import NUMBER, Line
from trainables.errors import InputError

UNKNOWN_NUMBER = -1
UNKNOWN_LABEL = str(UNKNOWN_NUMBER)
INTEGER = re.compile(r"-?\d{1,30}")
ERROR_VALUE = re.compile(r"NaN|<NA>|#?[Nn]/[Aa]|#[A-Z/0]+[!?]")  # written by pandas and spreadsheets; never a class
MISSING_VALUE = re.compile(r"nan|na|null|none|\?+|-+", re.IGNORECASE)  # rejected only among integer labels
# If a larger fraction of the labels differs from their directory's majority label, the directories are not classes.
MAX_NOISE_FRACTION = 0.2


@dataclass(frozen=True)
class ListClasses:
    """The classes of a list file. `labels` has the class name of each line, and the other fields are as in `Domain`."""

    labels: list[str]
    numbers: dict[str, int] = field(default_factory=dict)
    only_numbers: bool = False
    directories: dict[str, tuple[str, ...]] = field(default_factory=dict)


def normalize_labels(lines: list[Line]) -> list[Line]:
    """Convert integer labels to canonical form. If all labels are -1, `unlabeled` or empty, set them all to ""."""
    labels = {line.label for line in lines}
    normalized = {label: _normalize_integer(label) for label in labels}
    if all(map(INTEGER.fullmatch, normalized.values())):
        normalized |= {label: label for label in _find_zero_padded_names(lines, labels)}
    else:  # among text labels, 01 and 1e1 are text too
        normalized |= {label: label for label in labels if label.isascii() and label.isalnum()}
    normalized |= {label: "" for label in labels if normalize_name(label) in UNLABELED_NAMES}
    if set(normalized.values()) <= {"", UNKNOWN_LABEL}:
        normalized = dict.fromkeys(labels, "")
    lines = [Line(number, path, normalized[label]) for number, path, label in lines]
    unlabeled_numbers = [line.number for line in lines if not line.label]
    if 0 < len(unlabeled_numbers) < len(lines):
        raise InputError(
            f"line {unlabeled_numbers[0]} has no class, but other lines do ({len(unlabeled_numbers):,} of "
            f"{len(lines):,} have none). List unlabeled images in `target`, and labeled ones in `target_labels`"
        )
    return lines


def _normalize_integer(label: str) -> str:
    """Return `3` for each of `3`, `03`, `3.0`, `3,0` and `3e+00`, and the NFC form of any non-integer."""
    text = re.sub(r",00?$", "", label.replace("\N{MINUS SIGN}", "-"))
    if NUMBER.fullmatch(text) and len(text) < 40 and abs(float(text)) < 1e30 and Decimal(text) == int(Decimal(text)):
        return str(int(Decimal(text)))
    return unicodedata.normalize("NFC", label)


def _find_zero_padded_names(lines: list[Line], labels: set[str]) -> list[str]:
    """Return labels such as `01` and `1` that occur in one list and must remain different classes.

    They are one class if some directory has several labels, and all labels within each directory have one value.
    """
    value_to_labels = group_by_key(filter(str.isdecimal, labels), _normalize_integer)
    padded_labels = [label for group in value_to_labels.values() if len(group) > 1 for label in group]
    if not padded_labels:
        return []
    directory_to_labels = defaultdict(set)
    for line in lines:
        directory_to_labels[line.directory].add(line.label)
    mixed_groups = [group for group in directory_to_labels.values() if len(group) > 1]
    if mixed_groups and all(len(set(map(_normalize_integer, group))) == 1 for group in mixed_groups):
        return []
    return padded_labels


def assign_classes(lines: list[Line], single_label_lines: list[Line], *, keep_labels: bool) -> ListClasses:
    """Apply the module's rule to the result of `normalize_labels`.

    Args:
        single_label_lines: The lines whose file is listed under one label only. The label of a directory is inferred
            from these, because `label_conflicts` handles the others.
        keep_labels: If True, accept a label that differs from the majority label of its class directory.
    """
    labels = [line.label for line in lines]
    label_counts = Counter(labels)
    if not all(INTEGER.fullmatch(label) and str(int(label)) == label for label in label_counts):
        _reject_invalid_labels(lines, label_counts)
        if not _has_numbered_directories(single_label_lines):
            return ListClasses(labels)
        lines, single_label_lines = _encode_text_labels(lines), _encode_text_labels(single_label_lines)
    if not _has_class_directories(single_label_lines):
        numbers = {label: int(label) for label in label_counts}
        return ListClasses(labels, numbers, only_numbers=True, directories=_find_class_ancestors(single_label_lines))
    directory_to_label = _find_majority_labels(single_label_lines, lambda line: line.directory)
    if not keep_labels:
        _reject_label_noise(single_label_lines, directory_to_label)
    return _name_classes_by_directory(lines, directory_to_label)


def _has_numbered_directories(lines: list[Line]) -> bool:
    """Return whether a list that mixes integers and text, such as `cat 0, dog 1, owl other`, is a numbered list."""
    integer_lines = [line for line in lines if INTEGER.fullmatch(line.label)]
    if any(str(int(line.label)) != line.label for line in integer_lines):  # 01 and 1 are text labels
        return False
    return (
        not any(line.directory_name.isdecimal() for line in integer_lines)
        and _has_class_directories(integer_lines)
        and _has_class_directories(_encode_text_labels(lines))
    )


def _encode_text_labels(lines: list[Line]) -> list[Line]:
    """Replace each text label by an integer that is the same in every list, and larger than any realistic label."""
    return [
        line if INTEGER.fullmatch(line.label) else line._replace(label=str(2**32 + zlib.crc32(os.fsencode(line.label))))
        for line in lines
    ]


def _reject_invalid_labels(lines: list[Line], label_counts: Counter[str]) -> None:
    """Reject a missing value and, if most labels are integers, a fraction or a text label that occurs only once."""
    integer_counts = [count for label, count in label_counts.items() if INTEGER.fullmatch(label)]
    if 2 * sum(integer_counts) <= len(lines):
        if invalid_lines := [line for line in lines if ERROR_VALUE.fullmatch(line.label)]:
            raise _build_label_error(invalid_lines, "which marks a missing value")
        return
    invalid_labels = {
        label
        for label, count in label_counts.items()
        if not INTEGER.fullmatch(label)
        and (
            any(pattern.fullmatch(label) for pattern in (ERROR_VALUE, MISSING_VALUE, NUMBER))
            or (count == 1 and median(integer_counts) > 1)
        )
    }
    if invalid_lines := [line for line in lines if line.label in invalid_labels and line.label != line.directory_name]:
        raise _build_label_error(invalid_lines, "but most labels are integers")


def _build_label_error(lines: list[Line], cause: str) -> InputError:
    return InputError(
        f"line {lines[0].number} has the label {lines[0].label!r}, {cause}. Correct or remove each such line "
        f"({len(lines):,} in all: {format_truncated_list(line.number for line in lines)})"
    )


def _find_majority_labels(lines: Sequence[Line], get_group: Callable[[Line], str]) -> dict[str, str]:
    """Return the most frequent label of each group. It is -1 only in a group with no other label."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for line in lines:
        counts[get_group(line)][line.label] += 0 if line.label == UNKNOWN_LABEL else 1
    return {group: label_counts.most_common(1)[0][0] for group, label_counts in counts.items()}


def _has_class_directories(lines: list[Line]) -> bool:
    """Return whether the images' directories follow the labels.

    They do if few lines differ from their directory's majority label, and most labels have only one directory name.
    """
    name_to_label = _find_majority_labels(lines, lambda line: line.directory_name)
    directory_counts = Counter(name_to_label.values())
    if "" in name_to_label or len(directory_counts) < 2:
        return False
    noise_count = sum(line.label not in (name_to_label[line.directory_name], UNKNOWN_LABEL) for line in lines)
    pooled_labels = _get_pooled_labels(directory_counts)
    merged_count = sum(count > 1 and label not in pooled_labels for label, count in directory_counts.items())
    return noise_count <= MAX_NOISE_FRACTION * len(lines) and 2 * merged_count < len(directory_counts)


def _get_pooled_labels(labels: Iterable[str]) -> tuple[str, str]:
    return UNKNOWN_LABEL, max(labels, key=int)


def _reject_label_noise(lines: list[Line], directory_to_label: dict[str, str]) -> None:
    noisy_lines = [line for line in lines if line.label not in (directory_to_label[line.directory], UNKNOWN_LABEL)]
    if not noisy_lines:
        return
    example = noisy_lines[0]
    expected_label = directory_to_label[example.directory]
    majority_line = next(line for line in lines if (line.directory, line.label) == (example.directory, expected_label))
    raise InputError(
        f"numbers and directory names conflict: {example.directory_name} is class {example.label} on line "
        f"{example.number}, and {expected_label} on line {majority_line.number}. {len(noisy_lines):,} of "
        f"{len(lines):,} lines differ from their directory's label "
        f"({format_truncated_list(line.number for line in noisy_lines)}). Correct them, or set "
        "`match_classes: number` to keep the list's labels"
    )


def _name_classes_by_directory(lines: list[Line], directory_to_label: dict[str, str]) -> ListClasses:
    """Create one class per label, or one per directory name for a pooled label, named after its directories."""
    base_names = {directory: directory.rpartition("/")[2] for directory in directory_to_label}
    name_label_pairs = {(base_names[directory], label) for directory, label in directory_to_label.items()}
    label_counts = Counter(name for name, _ in name_label_pairs)
    pooled_labels = _get_pooled_labels(directory_to_label.values())
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for directory, label in directory_to_label.items():
        groups[label, base_names[directory] if label in pooled_labels else ""].append(directory)

    def get_qualified_name(directory: str) -> str:
        """Include the parent if the base name has two labels, as in blur/k01 and odd/k01."""
        return "/".join(directory.split("/")[-2:]) if label_counts[base_names[directory]] > 1 else base_names[directory]

    numbers: dict[str, int] = {}
    directories: dict[str, tuple[str, ...]] = {}
    directory_to_class: dict[tuple[str, str], str] = {}
    label_to_class: dict[str, str] = {}  # for lines whose label differs from their directory's
    for (label, _), group in groups.items():
        name = make_unique(join_names(map(get_qualified_name, group)), numbers, f"label {label}")
        numbers[name] = int(label)
        directories[name] = tuple(dict.fromkeys(base_names[directory] for directory in group))
        directory_to_class |= {(directory, label): name for directory in group}
        label_to_class.setdefault(label, name)
    for label in sorted({line.label for line in lines} - label_to_class.keys()):  # labels with no directory
        label_to_class[label] = make_unique(label, numbers, f"label {label}")
        numbers[label_to_class[label]] = int(label)
    labels = [directory_to_class.get((line.directory, line.label)) or label_to_class[line.label] for line in lines]
    return ListClasses(labels, numbers, only_numbers=False, directories=directories)


def _find_class_ancestors(lines: list[Line]) -> dict[str, tuple[str, ...]]:
    """Return the directory names of each label at the deepest level where no name has two labels.

    In `cat/images/1.jpg`, that is the level of `cat`. A level with several directories for one label is used only if
    no level has one directory per label, and if its names are not integers, which could be mistaken for labels.
    """
    pairs = {(line.directory, line.label) for line in lines}
    paths = [(directory.split("/"), label) for directory, label in pairs]
    merged_levels = []
    for level in reversed(range(min((len(parts) for parts, _ in paths), default=0))):
        directories: dict[str, tuple[str, ...]] = defaultdict(tuple)
        for name, label in sorted({(parts[level], label) for parts, label in paths}):
            directories[label] += (name,)
        names = [name for group in directories.values() for name in group]
        pooled_labels = _get_pooled_labels(directories) if len(directories) > 1 else ()
        is_merged = any(len(group) > 1 and label not in pooled_labels for label, group in directories.items())
        if len(set(names)) == len(names) and "" not in names:
            if not is_merged:
                return dict(directories)
            if not any(map(str.isdecimal, names)):
                merged_levels.append(dict(directories))
    return merged_levels[0] if merged_levels else {}
