"""Deciding from their directory names whether two numbered lists use the same numbering.

Below, `cat 0` is the label 0 with the directory name `cat`. A *collision* is a number that has unrelated names in the
two lists. It is either one class with two names, or two classes of independently numbered lists.

Rule: the numbering is `different` if one name has two numbers. Otherwise it is `same`, unless the lists have common
names and collisions, which `_classify_collisions` then examines:

    source                  target                    numbering
    cat 0, dog 1            dog 0, cat 1              different: cat has two numbers
    cat 0, dog 1, fox 2     cat 0, dog 1, owl 2       different: each list numbers its directories alphabetically
    dog 0, cat 1, sofa 2    dog 0, cat 1, couch 2     ambiguous: couch may be a synonym or an unknown class
    dog 0, sofa 1, cat 2    dog 0, couch 1, cat 2     same: the lists agree again after the collision
"""

import re
from collections import Counter, defaultdict
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

from trainables.data.class_names import filter_matching_names, get_match_key, join_names, match_names
from trainables.data.domain import Domain
from trainables.data.lists.list_classes import UNKNOWN_NUMBER
from trainables.data.published_splits import DATASETS

MIN_SYNONYM_SIMILARITY = 0.75

LabelDirectories = dict[int, list[str]]  # the directory names of each label, in the order of the labels
Numbering = Literal["same", "different", "ambiguous"]


class NumberingComparison(NamedTuple):
    """The result of `compare_numbering`."""

    numbering: Numbering
    differences: list[str]  # a description of each disagreement between numbers and names


def compare_numbering(source: Domain, target: Domain) -> NumberingComparison:
    source_labels, target_labels = map(_get_label_directories, (source, target))
    source_numbers, target_numbers = (
        {join_names(names): number for number, names in labels.items()} for labels in (source_labels, target_labels)
    )
    name_to_numbers = {
        name: (source_numbers[name], target_numbers[target_name])
        for target_name, name in match_names(target_numbers, source_numbers).items()
    }
    conflicts = [
        f"{name} is {source_number} in {source.name} and {target_number} in {target.name}"
        for name, (source_number, target_number) in name_to_numbers.items()
        if source_number != target_number
    ]
    if conflicts:
        return NumberingComparison("different", conflicts)
    common_numbers = {number for number, _ in name_to_numbers.values()}
    differing_names = {
        number: (join_names(source_labels[number]), join_names(target_labels[number]))
        for number in sorted((source_labels.keys() & target_labels.keys()) - common_numbers)
    }
    collisions = [number for number, names in differing_names.items() if not _is_similar_name(*names)]
    return NumberingComparison(
        _classify_collisions(source_labels, target_labels, common_numbers, collisions),
        [f"{number} is {' and '.join(names)}" for number, names in differing_names.items()],
    )


def _classify_collisions(
    source: LabelDirectories, target: LabelDirectories, common_numbers: set[int], collisions: list[int]
) -> Numbering:
    """Return `same` if the collisions are classes with two names, and `different` if they are distinct classes.

    Args:
        common_numbers: The numbers that have the same name in both lists.
        collisions: The numbers that have unrelated names, in ascending order.
    """
    if not common_numbers or not collisions:
        return "same"
    # Open-partial lists number the shared classes first, and then each list continues with its private classes.
    is_shared_first = collisions[0] > max(common_numbers)
    # A label with several directories is weak evidence: it may be a coarse class, or all unknown classes pooled.
    one_to_one = [number for number in collisions if len(source[number]) == len(target[number]) == 1]
    if len(common_numbers) == 1:
        return "ambiguous" if is_shared_first and len(one_to_one) > 1 else "same"
    has_more_private_classes = max(source) > collisions[0] == max(target)
    if not one_to_one and not (is_shared_first and has_more_private_classes):
        return "same"
    if any(_is_known_class_set([*source[number], *target[number]]) for number in one_to_one or collisions):
        return "different"
    if one_to_one and _is_alphabetical(source) and _is_alphabetical(target):
        return "different"
    if not is_shared_first:
        return "same"
    return "different" if len(one_to_one) > 1 else "ambiguous"


def _get_label_directories(domain: Domain) -> LabelDirectories:
    """Return the directory names of each label, except -1 and labels that have a directory name in common."""
    labels: LabelDirectories = defaultdict(list)
    for name, directories in domain.directories.items():
        labels[domain.numbers[name]] += directories
    label_counts = Counter(name for names in labels.values() for name in names)
    return {
        number: names
        for number, names in sorted(labels.items())
        if number != UNKNOWN_NUMBER and all(label_counts[name] == 1 for name in names)
    }


def _is_similar_name(first: str, second: str) -> bool:
    """Return True for `plane` and `planes` or `aeroplane`, and False for `class2` and `class5`."""
    first, second = get_match_key(first), get_match_key(second)
    has_same_digits = re.findall(r"\d+", first) == re.findall(r"\d+", second)
    if first.endswith(second) or second.endswith(first):
        return has_same_digits
    return has_same_digits and SequenceMatcher(None, first, second).ratio() >= MIN_SYNONYM_SIMILARITY


def _is_known_class_set(names: list[str]) -> bool:
    """Return whether the names are different classes of one built-in data set, and therefore not synonyms."""
    return any(len(filter_matching_names(dataset.classes, names)) == len(names) for dataset in DATASETS)


def _is_alphabetical(labels: LabelDirectories) -> bool:
    """Return whether the labels enumerate the sorted directory names, as those of torchvision's ImageFolder do."""
    numbers = [number for number, names in labels.items() if len(names) == 1]
    names = [labels[number][0] for number in numbers]
    return names == sorted(names) and numbers[-1] - numbers[0] == len(numbers) - 1
