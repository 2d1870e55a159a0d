"""Pooling several sources into one domain.

Rule: the pool has every image and every class of its parts. Classes are matched by name (`class_names.match_names`),
and a numbered list's classes have the names of their directories. Numbered lists are matched by number instead if
`match_classes` is `number`, or if one of them has no class directories.

    parts                                   pool
    cat/, dog/ and Dog/, owl/               cat, dog, owl
    cat 0, dog 1 and dog 0, owl 1           cat, dog, owl, with no numbers, because the lists disagree

The parts are combined in digest order, so the result does not depend on their order, paths or names.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trainables.data.class_matching import MatchClasses, reject_ambiguous_names
from trainables.data.class_names import format_truncated_list, make_unique, match_names
from trainables.data.domain import Domain, build_domain
from trainables.errors import InputError


def pool_domains(name: str, parts: Sequence[Domain], match_classes: MatchClasses) -> tuple[Domain, list[str]]:
    """Return the pool, and warnings about it. Each part must be a result of `build_source_domain`."""
    parts = sorted(parts, key=lambda part: part.digest)
    bit_depth = _get_common_bit_depth(parts)
    named_parts = list(map(_name_classes_by_directory, parts))
    has_unnamed_part = any(part.only_numbers for part in named_parts)
    is_by_number = all(part.numbers for part in parts) and (
        match_classes == "number" or (match_classes == "auto" and has_unnamed_part)
    )
    named_parts.sort(key=lambda part: part.only_numbers)  # a class gets its name from the first part that has it
    pool = _merge_domains(named_parts, is_by_number=is_by_number)
    warnings = [] if is_by_number else _check_common_classes(named_parts)
    if repeat_count := sum(len(set(part.digests)) for part in parts) - len(set(pool.digests)):
        warnings.append(f"The sources of {name} repeat {repeat_count:,} of each other's images. Every copy is used.")
    return replace(pool, name=name, bit_depth=bit_depth, parts=tuple(parts)), warnings


def _get_common_bit_depth(parts: Sequence[Domain]) -> int | None:
    names_by_depth = {part.bit_depth: part.name for part in parts if part.bit_depth}
    if len(names_by_depth) > 1:
        depths = ", ".join(f"{name} has {bit_depth} bits" for bit_depth, name in names_by_depth.items())
        raise InputError(f"the pooled sources differ in bit depth: {depths}. Convert their images to one bit depth")
    return next(iter(names_by_depth), None)


def _name_classes_by_directory(part: Domain) -> Domain:
    """Name the classes of a list such as `cat/images/1.jpg 0`, whose class directories are not the images' parents."""
    if not (part.only_numbers and part.directories):
        return part
    new_names = {label: directories[0] for label, directories in part.directories.items()}
    return replace(part.rename_classes(new_names), only_numbers=False)


def _merge_domains(parts: Sequence[Domain], *, is_by_number: bool) -> Domain:
    """Match the classes of each part to those of the earlier parts, and then sort all images once."""
    merged, renamed_parts = parts[0], [parts[0]]
    for part in parts[1:]:
        renamed_parts.append(_match_classes(merged, part, is_by_number=is_by_number))
        merged = _merge_classes(merged, renamed_parts[-1])
    pool = build_domain(
        merged.name,
        [image for part in renamed_parts for image in part.images],
        [digest for part in renamed_parts for digest in part.digests],
        [label for part in renamed_parts for label in part.labels.tolist()],
    )
    return replace(pool, numbers=merged.numbers, only_numbers=merged.only_numbers, directories=merged.directories)


def _match_classes(first: Domain, second: Domain, *, is_by_number: bool) -> Domain:
    """Return `second`, in which each class that matches one of `first` has that name."""
    if is_by_number:
        number_to_name = {number: name for name, number in first.numbers.items()}
        new_names = {
            name: number_to_name.get(number) or make_unique(name, first.numbers, f"label {number}")
            for name, number in second.numbers.items()
        }
    else:
        new_names = match_names(second.classes, first.classes)
        reject_ambiguous_names(first, second, new_names)
    return second.rename_classes(new_names)


def _merge_classes(first: Domain, second: Domain) -> Domain:
    """Return a domain with no images, whose `labels` are the classes of both domains."""
    numbers = {**second.numbers, **first.numbers}
    is_numbered = (
        bool(first.numbers and second.numbers)
        and second.numbers.items() <= numbers.items()
        and len(set(numbers.values())) == len(numbers)
    )
    return Domain(
        f"{first.name} + {second.name}",
        images=(),
        digests=(),
        labels=np.array([*first.classes, *second.classes]),
        original_indices=(),
        numbers=numbers if is_numbered else {},
        only_numbers=is_numbered and first.only_numbers and second.only_numbers,
        directories={**second.directories, **first.directories},
    )


def _check_common_classes(parts: Sequence[Domain]) -> list[str]:
    """Return a warning for each part that shares no class name. Reject it if a list without names is the cause."""
    warnings = []
    for part in parts:
        others = [other for other in parts if other is not part]
        if any(match_names(part.classes, other.classes) for other in others):
            continue
        summary = f"{part.name} has no class in common with the other sources"
        if part.only_numbers:
            raise InputError(
                f"{summary}, because it has only the numbers {format_truncated_list(part.classes)}; write class names "
                f"as its labels, such as {others[0].classes[0]}"
            )
        warnings.append(f"{summary}: it has {format_truncated_list(part.classes)}.")
    return warnings
