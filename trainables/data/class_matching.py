"""Matching the target's classes to the source's, by name or by number.

A *numbered list* is a list file with integer labels. Its classes have both a number and, usually, a directory name.
Below, `cat 0` is a class with the directory name `cat` and the label 0.

Rule, for `match_classes: auto`:

- Two numbered lists are matched by number, unless their directory names show that they were numbered independently
  (`lists/numbering.py` decides that). Then they are matched by directory name.
- Any other pair is matched by name (`class_names.match_names`). If one domain is a numbered list and no name matches,
  its numbers are matched to class names that are integers.
- A target class with no match is unknown, and so is the label -1.

    source           target                  result
    real 0, fake 1   real 0, deepfake 1      by number: deepfake is the class fake
    cat 0, dog 1     dog 0, cat 1, owl 2     by name: cat is cat, dog is dog, and owl is unknown

`match_classes: name` or `number` overrides the choice. The result is an `Alignment`, in which matched classes are
renamed to one name, so that all later code compares class names with `==`.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from trainables.data.class_names import (
    format_truncated_list,
    get_match_key,
    group_by_key,
    join_names,
    make_unique,
    match_names,
)
from trainables.data.domain import Domain, LabelError
from trainables.data.lists.list_classes import UNKNOWN_LABEL, UNKNOWN_NUMBER
from trainables.data.lists.numbering import compare_numbering
from trainables.errors import InputError

MatchClasses = Literal["auto", "name", "number"]


@dataclass(frozen=True)
class Alignment:
    """Two domains in which the same class has the same name, and different classes have different names."""

    source: Domain
    target: Domain
    rule: str | None = None  # a description of how the classes were matched; None if the target is unlabeled
    numbers: Mapping[str, int] = field(default_factory=dict)  # the list number of each class; empty if lists disagree
    is_ordered_by_number: bool = False  # True if counts in `classes` select classes in the order of `numbers`
    aliases: Mapping[str, str] = field(default_factory=dict)  # maps a renamed target class's original name to its name
    warnings: list[str] = field(default_factory=list)


def build_source_domain(domain: Domain) -> Domain:
    """Check that `domain` can be a source, and merge the classes that have the same number."""
    if not domain.classes:
        raise InputError(
            f"{domain.name} has no labels, but a source needs them; use class directories, or a list of `path label`"
        )
    if line_numbers := [line_number for line_number, label in domain.listed_labels if label == UNKNOWN_LABEL]:
        raise InputError(
            f"{domain.origin}: the label -1 means unknown, but a source has no unknown classes. Remove or relabel "
            f"each such line ({len(line_numbers):,} in all: {format_truncated_list(line_numbers)})"
        )
    merged_names: dict[str, str] = {}
    for number, names in _group_by_number(domain).items():
        if len(names) > 1:
            merged_names |= dict.fromkeys(names, make_unique(join_names(names), domain.numbers, f"label {number}"))
    return domain.rename_classes(merged_names)


def align_domains(source: Domain, target: Domain, match_classes: MatchClasses = "auto") -> Alignment:
    """Match the classes by the module's rule. `source` must be a result of `build_source_domain`."""
    if not target.classes:
        return Alignment(source, target, numbers=source.numbers, is_ordered_by_number=True)
    if source.numbers and target.numbers:
        return _align_numbered_lists(source, target, match_classes)
    if (source.numbers or target.numbers) and match_classes != "name":
        numbered_source, numbered_target = map(_derive_numbers_from_names, (source, target))
        has_common_number = set(numbered_source.numbers.values()) & set(numbered_target.numbers.values())
        has_common_name = any(map(any, _find_source_classes(source, target).values()))
        if has_common_number and (match_classes == "number" or not has_common_name):
            return _align_by_number(numbered_source, numbered_target, "only one domain is a numbered list")
    alignment = _align_by_name(source, target, "by name")
    return replace(alignment, numbers={**alignment.source.numbers, **alignment.target.numbers})


def _align_numbered_lists(source: Domain, target: Domain, match_classes: MatchClasses) -> Alignment:
    numbering, disagreements = compare_numbering(source, target)
    differences = format_truncated_list(disagreements, 3)
    if match_classes != "auto":
        is_by_name, reason = match_classes == "name", f"match_classes is {match_classes}"
    elif numbering == "different":
        is_by_name, reason = True, "directory names show that the numbering differs"
    elif numbering == "same":
        is_by_name, reason = False, "no directory name has two numbers"
    else:
        raise InputError(
            f"{source.origin or source.name} and {target.origin} agree on their first labels, and then assign one "
            f"label to different directories: {differences}. If those are different classes, set "
            "`match_classes: name`. If they are the same class, set `match_classes: number`"
        )
    if is_by_name:
        for domain in (source, target):
            if not domain.directories:
                raise InputError(
                    f"match_classes is name, but {domain.origin or domain.name} has no directory for each label; "
                    "set `match_classes: number`"
                )
        alignment = _align_by_name(source, target, f"by directory name ({reason})")
        if not differences:
            numbers = {**alignment.target.numbers, **alignment.source.numbers}
            return replace(alignment, numbers=numbers, is_ordered_by_number=True)
    else:
        alignment = _align_by_number(source, target, reason)
    if differences and match_classes == "auto":
        criterion, alternative = ("directory name", "number") if is_by_name else ("number", "name")
        warning = (
            f"The lists' numbers and directory names disagree: {differences}. Classes are matched by {criterion}; "
            f"set `match_classes: {alternative}` if that is wrong."
        )
        return replace(alignment, warnings=[warning, *alignment.warnings])
    return alignment


def _align_by_number(source: Domain, target: Domain, reason: str) -> Alignment:
    target_groups = _group_by_number(target)
    if source.only_numbers and not target.only_numbers:  # use the target's class names, unless that merges two classes
        new_names = {str(number): names[0] for number, names in target_groups.items() if len(names) == 1}
        if len({new_names.get(label, label) for label in source.classes}) == len(source.classes):
            source = source.rename_classes(new_names)
    matches = {
        target_class: source_class
        for source_class, number in source.numbers.items()
        for target_class in target_groups.get(number, [])
    }
    alignment = _apply_matches(source, target, matches, f"by number ({reason})")
    return replace(alignment, numbers={**alignment.target.numbers, **source.numbers}, is_ordered_by_number=True)


def _align_by_name(source: Domain, target: Domain, rule: str) -> Alignment:
    target_to_source = _find_source_classes(source, target)
    _reject_number_conflicts(source, target, target_to_source)
    matches = {name: match for name, (match,) in target_to_source.items() if match}
    if not (source.only_numbers or target.only_numbers):
        reject_ambiguous_names(source, target, matches)
        if inexact_matches := [f"{name} = {match}" for name, match in matches.items() if name != match]:
            rule += f", with {format_truncated_list(inexact_matches)}"
    return _apply_matches(source, target, matches, rule)


def _find_source_classes(source: Domain, target: Domain) -> dict[str, set[str | None]]:
    """Map each target class to the source classes that match its directory names. None marks a name with no match."""
    name_to_classes = defaultdict(list)
    for source_class in source.classes:
        for name in source.directories.get(source_class, (source_class,)):
            name_to_classes[name].append(source_class)
    target_names = {
        target_class: target.directories.get(target_class, (target_class,))
        for target_class in target.classes
        if target.numbers.get(target_class) != UNKNOWN_NUMBER
    }
    matches = match_names([name for names in target_names.values() for name in names], name_to_classes)
    target_to_source: dict[str, set[str | None]] = {}
    for target_class, names in target_names.items():
        source_classes: set[str | None] = set()
        for name in names:
            source_classes.update(name_to_classes[matches[name]] if name in matches else [None])
        # A qualified name, such as odd/k01, distinguishes the classes that have the same directory name.
        is_qualified_match = "/" in target_class and target_class in source_classes
        target_to_source[target_class] = {target_class} if is_qualified_match else source_classes
    return target_to_source


def _reject_number_conflicts(source: Domain, target: Domain, target_to_source: dict[str, set[str | None]]) -> None:
    """Reject a match by name that would split one target label, or merge two target numbers."""
    label_to_classes: dict[int | str, set[str | None]] = defaultdict(set)
    for name, source_classes in target_to_source.items():
        label_to_classes[target.numbers.get(name, name)] |= source_classes
    class_to_numbers: dict[str, list[int]] = defaultdict(list)
    conflicts = []
    for label, source_classes in label_to_classes.items():
        if len(source_classes) > 1:
            names = [name for name in target_to_source if target.numbers.get(name, name) == label]
            directories = [directory for name in names for directory in target.directories.get(name, (name,))]
            conflicts.append(
                f"{target.name} assigns the label {label} to {format_truncated_list(directories)}, which are not one "
                f"class of {source.name}"
            )
        elif isinstance(label, int) and (source_class := next(iter(source_classes))):
            class_to_numbers[source_class].append(label)
    for name, numbers in class_to_numbers.items():
        if len(numbers) > 1:
            conflicts.append(f"{name} has the labels {format_truncated_list(sorted(numbers))} in {target.name}")
    if conflicts:
        raise InputError(
            f"numbers and directory names conflict: {format_truncated_list(conflicts)}. Correct the labels, or specify "
            "both domains as numbered lists and set `match_classes: number`"
        )


def reject_ambiguous_names(source: Domain, target: Domain, matches: dict[str, str]) -> None:
    """Reject a target class that is unmatched only because its loose match is not unique."""
    matched_classes = set(matches.values())
    key_to_unmatched = group_by_key((name for name in source.classes if name not in matched_classes), get_match_key)
    ambiguities = [
        f"{name} and {' or '.join(key_to_unmatched[key])}"
        for name in target.classes
        if name not in matches
        and (key := get_match_key(name)) in key_to_unmatched
        and target.numbers.get(name) != UNKNOWN_NUMBER
    ]
    if ambiguities:
        raise InputError(
            f"classes of {target.name} and of {source.name} have similar names that match in more than one way: "
            f"{format_truncated_list(ambiguities)}. Use the same name for each class in both domains"
        )


def _apply_matches(source: Domain, target: Domain, matches: dict[str, str], rule: str) -> Alignment:
    """Rename each target class to its match. An unmatched class with a source class's name gets a distinct name."""
    if not matches:
        raise LabelError(
            f"the domains have no class name in common: {source.name} has {format_truncated_list(source.classes)}, "
            f"and {target.name} has {format_truncated_list(target.classes)}"
        )
    source_classes = set(source.classes)
    all_classes = source_classes | set(target.classes)
    qualified_names = {
        name: make_unique(name, all_classes, f"label {target.numbers.get(name, name)}")
        for name in target.classes
        if name not in matches and name in source_classes
    }
    warnings = []
    if qualified_names:
        warnings.append(
            f"According to their labels, these classes of {target.name} are unknown, although {source.name} has "
            f"classes of the same names: {format_truncated_list(qualified_names.values())}."
        )
    aliases = {name: match for name, match in matches.items() if name != match and not target.only_numbers}
    return Alignment(source, target.rename_classes(matches | qualified_names), rule, aliases=aliases, warnings=warnings)


def _group_by_number(domain: Domain) -> dict[int, list[str]]:
    groups = defaultdict(list)
    for name in domain.classes:
        if name in domain.numbers:
            groups[domain.numbers[name]].append(name)
    return groups


def _derive_numbers_from_names(domain: Domain) -> Domain:
    """Number the classes whose names are integers, unless `domain` has numbers or two names have one value."""
    if domain.numbers:
        return domain
    numbers = {name: int(name) for name in domain.classes if name.isdecimal()}
    return replace(domain, numbers=numbers) if len(set(numbers.values())) == len(numbers) else domain
