"""Resolving the study file's `setting` and `classes` to the class split of a pair of domains.

Rule: `classes` takes precedence over `setting`.

- `classes` lists or counts the classes of each role. Counts that equal those of the domains' own classes, or of a
  published split of the data set, select that split. Other counts select consecutive classes.
- `setting` selects the published split of a built-in data set. For other data it must agree with the class names.
- With neither, two built-in domains get the `closed` split, and other domains use all their classes.

For a source with the classes a, b, c and a target with a, b, d, e:

    study file                              shared      source_private      unknown
    neither                                 a, b        c                   d, e
    classes: {shared: 2, unknown: 1}        a, b                            d
    setting: closed                         an error, because the class names imply open_partial
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, field_validator

from study.config.validation import BaseConfig
from study.config.yaml_io import format_inline_yaml
from trainables.data.class_matching import Alignment
from trainables.data.class_names import filter_matching_names, format_truncated_list, match_names, sort_class_names
from trainables.data.lists.list_classes import UNKNOWN_NUMBER
from trainables.data.published_splits import DATASETS, DIGITS, DOMAINNET, DatasetInfo
from trainables.data.splits import (
    Split,
    find_missing_classes,
    get_setting_name,
    infer_split,
    respell_split,
    restrict_split,
    select_split,
    split_consecutively,
)
from trainables.errors import InputError, format_suggestion

Role = Annotated[int, Field(ge=0)] | tuple[str, ...]

FULL_SOURCE_WARNING = "The source keeps all its {} classes. To exclude some, set `classes`."


class ClassesConfig(BaseConfig):
    """The `classes` block of a study file: a count, or a list of class names or list numbers, for each role."""

    shared: Role = 0
    source_private: Role = 0
    unknown: Role = 0

    @field_validator("*", mode="before")
    @classmethod
    def _validate_role(cls, role: Any) -> Any:
        if isinstance(role, list | tuple) and not any(isinstance(name, list | dict) for name in role):
            return tuple(name if isinstance(name, str) else format_inline_yaml(name) for name in role)
        if not str(role).removesuffix(".0").isdecimal():
            raise ValueError(f"is {format_inline_yaml(role)}, but it should be a count, or a list of names")
        return role

    def dump_specified_roles(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


def resolve_split(
    setting: str | None,
    classes: ClassesConfig | None,
    alignment: Alignment,
    datasets: Sequence[DatasetInfo | None],
    *,
    is_full_target: bool,
) -> tuple[Split, str | None, str | None]:
    """Return the split, the value of `setting` that describes it, and a warning.

    Args:
        alignment: The source, and the labeled target images, of which there may be none.
        datasets: The data sets of the source and of the target; None for one that is not a built-in domain.
        is_full_target: False if `alignment.target` is `target_labels`, which may not include every class. Then
            `setting` is not verified against the class names.
    """
    source, target = alignment.source.classes, alignment.target.classes
    is_fully_labeled = is_full_target and bool(target)
    warning = None
    if classes:
        split, warning = _select_classes(classes, alignment, datasets, is_fully_labeled=is_fully_labeled)
        # `split.unknown` has only the unknown classes that have labels, so `classes` decides whether there are any.
        setting = get_setting_name(has_source_private=bool(split.source_private), has_unknown=bool(classes.unknown))
    else:
        split = infer_split(source, target or source)
        if not setting and all(datasets) and is_fully_labeled:
            setting = "closed"
        if setting and (datasets[0] or (is_fully_labeled and (datasets[1] or split.setting != setting))):
            if not (dataset := _find_dataset(alignment, datasets)):
                raise InputError(
                    f"setting is {setting}, but the class names imply {split.setting} (only in the source: "
                    f"{format_truncated_list(split.source_private) or 'none'}; only in the target: "
                    f"{format_truncated_list(split.unknown) or 'none'}). Remove `setting`, or select classes with "
                    "`classes`"
                )
            if setting not in dataset.splits:
                raise InputError(
                    f"setting is {setting}, but {dataset.name} has no such published split. Set it to "
                    f"{' or '.join(dataset.splits)}, or select classes with `classes`"
                )
            expected = respell_split(dataset.splits[setting], [*source, *target])
            split = restrict_split(expected, source, target or source)
            warning = _describe_incomplete_copy(expected, split, dataset, setting)
        elif setting in ("open", "open_partial") and not is_fully_labeled:
            return _validate_split(split), setting, FULL_SOURCE_WARNING.format(len(source))
        setting = setting or (split.setting if target else None)
    return _validate_split(split), setting, warning if is_fully_labeled else None


def _validate_split(split: Split) -> Split:
    if len(split.known) < 2 or not split.shared:
        raise InputError(
            "a source needs two classes, and one in common with the target, but its classes in this split are: "
            f"{format_truncated_list(split.known) or 'none'}. Change `classes` or `setting`, or add the missing classes"
        )
    return split


def _select_classes(
    classes: ClassesConfig, alignment: Alignment, datasets: Sequence[DatasetInfo | None], *, is_fully_labeled: bool
) -> tuple[Split, str | None]:
    """Return the split that `classes` specifies, and a warning if a domain is missing some of its classes."""
    source, target = (_order_classes(domain.classes, alignment) for domain in (alignment.source, alignment.target))
    request = _resolve_class_names(classes, alignment)
    counts = tuple(role for role in request.values() if isinstance(role, int))
    if is_fully_labeled and (inferred_split := infer_split(source, target)).counts == counts:
        return inferred_split, None
    if published_result := _find_published_split(counts, alignment, datasets, is_fully_labeled=is_fully_labeled):
        return published_result
    if not is_fully_labeled:  # the labeled images may not include every class
        split = select_split(request, source, None)
        other_classes = [name for name in target if name not in split.known]
        return replace(split, unknown=tuple(_select_present_classes(request["unknown"], other_classes))), None

    # Counting over the union of both domains keeps one missing class from shifting the roles of the others.
    all_classes = _order_classes([*source, *target], alignment)
    is_nearly_equal = len(set(source) ^ set(target)) <= _get_max_missing_count(len(all_classes))
    union_result = None
    if len(counts) == len(request) and counts[-1] and sum(counts) <= len(all_classes):
        expected = split_consecutively(all_classes, *counts)
        split = restrict_split(expected, source, target)
        if len(split.shared) >= min(2, counts[0]) and split.unknown:
            union_result = split, _describe_missing_classes(expected, split, "complete split that `classes` specifies")
    if union_result and is_nearly_equal and alignment.is_ordered_by_number:
        return union_result
    try:
        return select_split(request, source, target), None
    except InputError:
        if union_result and (is_nearly_equal or alignment.is_ordered_by_number):
            return union_result
        raise


def _find_published_split(
    counts: tuple[int, ...], alignment: Alignment, datasets: Sequence[DatasetInfo | None], *, is_fully_labeled: bool
) -> tuple[Split, str | None] | None:
    """Return the data set's published split with these `counts` and a warning, or None if there is no such split."""
    source, target = alignment.source.classes, alignment.target.classes
    dataset = _find_dataset(alignment, datasets)
    # Any ten classes may be named 0 to 9, and some papers number DomainNet's classes in another order.
    if not dataset or (dataset in (DIGITS, DOMAINNET) and not any(datasets)):
        return None
    for setting, published_split in dataset.splits.items():
        if published_split.counts != counts:
            continue
        expected = respell_split(published_split, [*source, *target])
        split = restrict_split(expected, source, target if is_fully_labeled else [*expected.shared, *expected.unknown])
        if all(datasets) or len(find_missing_classes(expected, split)) <= _get_max_missing_count(len(dataset.classes)):
            warning = _describe_incomplete_copy(expected, split, dataset, setting)
            return replace(split, unknown=tuple(name for name in split.unknown if name in target)), warning
    return None


def _get_max_missing_count(class_count: int) -> int:
    """Return how many classes may be missing from a domain that still counts as a copy of its data set."""
    return max(1, class_count // 10)


def _order_classes(names: Sequence[str], alignment: Alignment) -> list[str]:
    """Return the distinct `names` in the order in which counts select them: by list number, or else by name."""

    def get_sort_key(name: str) -> float:
        number = alignment.numbers.get(name, UNKNOWN_NUMBER)
        return math.inf if number == UNKNOWN_NUMBER else number

    sorted_names = sort_class_names(names)
    return sorted(sorted_names, key=get_sort_key) if alignment.is_ordered_by_number else sorted_names


def _resolve_class_names(classes: ClassesConfig, alignment: Alignment) -> dict[str, int | tuple[str, ...]]:
    """Replace list numbers, and the target's names for shared classes, by class names.

    Integers are class names if every listed name is a class, and list numbers otherwise.
    """
    roles: dict[str, int | tuple[str, ...]] = dict(vars(classes))
    all_classes = sort_class_names([*alignment.source.classes, *alignment.target.classes])
    listed_names = [name for role in roles.values() if isinstance(role, tuple) for name in role]
    if len(matches := match_names(listed_names, all_classes)) == len(set(listed_names)):
        return roles
    replacements = {
        name: [alignment.aliases[alias]]
        for name, alias in match_names(listed_names, alignment.aliases).items()
        if name not in matches
    }
    for name in filter(lambda name: name.removeprefix("-").isdecimal(), listed_names):
        if class_names := [class_name for class_name, number in alignment.numbers.items() if number == int(name)]:
            replacements[name] = class_names
    for key, role in roles.items():
        if isinstance(role, tuple):
            roles[key] = tuple(class_name for name in role for class_name in replacements.get(name, [name]))
    return roles


def _select_present_classes(requested: int | tuple[str, ...], names: list[str]) -> list[str]:
    """Return the `requested` classes that are in `names`. An absent one is an error only if it looks misspelled."""
    if isinstance(requested, int):
        return names[:requested]
    present_names = filter_matching_names(names, requested)
    for name in requested:
        if filter_matching_names(names, [name]):
            continue
        if (hint := format_suggestion(name, set(names) - set(present_names))).endswith("?"):
            raise InputError(f"classes.unknown names {name}, which target_labels does not have{hint}")
    return present_names


def _find_dataset(alignment: Alignment, datasets: Sequence[DatasetInfo | None]) -> DatasetInfo | None:
    """Return the data set of a built-in domain, or else the built-in data set that has exactly the domains' classes."""
    if any(datasets):
        return datasets[0] or datasets[1]
    names = {*alignment.source.classes, *alignment.target.classes}
    for dataset in (*DATASETS, DOMAINNET):
        if len(names) == len(dataset.classes) == len(match_names(names, dataset.classes)):
            return dataset
    return None


def _describe_incomplete_copy(expected: Split, actual: Split, dataset: DatasetInfo, setting: str) -> str | None:
    if set(find_missing_classes(expected, actual)) <= set(dataset.incomplete_classes):
        return None
    return _describe_missing_classes(expected, actual, f"published {setting} split of {dataset.name}")


def _describe_missing_classes(expected: Split, actual: Split, description: str) -> str | None:
    if not (missing_classes := find_missing_classes(expected, actual)):
        return None
    return f"This is not the {description}: a domain is missing {format_truncated_list(missing_classes, 20)}."
