"""Class splits: the assignment of classes to the roles `shared`, `source_private` and `unknown`.

The functions here take the class names of aligned domains (see `class_matching.py`), in which one class has one name.
"""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property

from trainables.data.class_names import (
    filter_matching_names,
    format_truncated_list,
    get_match_key,
    group_by_key,
    match_names,
    sort_class_names,
)
from trainables.errors import InputError, format_suggestion

SplitRequest = Mapping[str, int | Sequence[str]]  # a count or a list of class names, by role


@dataclass(frozen=True)
class Split:
    """The class names of each role. Images of any other class are excluded from the task."""

    shared: tuple[str, ...]  # in both domains
    source_private: tuple[str, ...]  # only in the source
    unknown: tuple[str, ...]  # only in the target

    @cached_property
    def known(self) -> tuple[str, ...]:
        """The source's classes, in the order of the classifier's outputs."""
        return tuple(sort_class_names(self.shared + self.source_private))

    @property
    def setting(self) -> str:
        """The value of the study file's `setting` that describes this split."""
        return get_setting_name(has_source_private=bool(self.source_private), has_unknown=bool(self.unknown))

    @property
    def counts(self) -> tuple[int, int, int]:
        return len(self.shared), len(self.source_private), len(self.unknown)


def get_setting_name(*, has_source_private: bool, has_unknown: bool) -> str:
    if has_unknown:
        return "open_partial" if has_source_private else "open"
    return "partial" if has_source_private else "closed"


def split_consecutively(
    names: Sequence[str], shared_count: int, source_private_count: int, unknown_count: int
) -> Split:
    known_count = shared_count + source_private_count
    return Split(
        tuple(names[:shared_count]),
        tuple(names[shared_count:known_count]),
        tuple(names[known_count : known_count + unknown_count]),
    )


def infer_split(source: Sequence[str], target: Sequence[str]) -> Split:
    """Return the split that uses every class of both domains."""
    source_names, target_names = set(source), set(target)
    return Split(
        tuple(name for name in source if name in target_names),
        tuple(name for name in source if name not in target_names),
        tuple(name for name in target if name not in source_names),
    )


def respell_split(split: Split, names: Sequence[str]) -> Split:
    """Replace each class name of a published split by the matching entry of `names`, if there is one."""
    spellings = match_names(split.shared + split.source_private + split.unknown, names)
    return Split(*(tuple(spellings.get(name, name) for name in role) for role in astuple(split)))


def restrict_split(split: Split, source: Sequence[str], target: Sequence[str]) -> Split:
    """Restrict `split` to the classes that the domains have.

    A shared class that is missing from the target becomes source-private. One that is missing from the source is
    excluded, and does not become unknown.
    """
    known_names = set(split.known)
    known = [name for name in source if name in known_names]
    scored_names = (set(split.shared) & set(known)) | set(split.unknown)
    return infer_split(known, [name for name in target if name in scored_names])


def find_missing_classes(expected: Split, actual: Split) -> list[str]:
    """Return the classes of `expected` that do not have the same role in `actual`."""
    roles = zip(astuple(expected), map(set, astuple(actual)), strict=True)
    return [name for expected_names, actual_names in roles for name in expected_names if name not in actual_names]


def select_split(request: SplitRequest, source: Sequence[str], target: Sequence[str] | None) -> Split:
    """Fill the roles that `request` lists by name. Then fill those that it counts, with the first unassigned classes.

    If `target` is None, its classes are not available: any source class can be shared, and `unknown` stays empty.
    """
    role_to_candidates = {
        "shared": list(source if target is None else infer_split(source, target).shared),
        "source_private": list(source),
        "unknown": list(target or []),
    }
    descriptions = {"shared": "both domains have", "source_private": "the source has", "unknown": "the target has"}
    selected: dict[str, list[str]] = {role: [] for role in role_to_candidates}
    for role in sorted(selected, key=lambda role: isinstance(request.get(role, 0), int)):
        if role == "unknown" and target is None:
            continue
        requested, candidates = request.get(role, 0), role_to_candidates[role]
        assigned_names = {name for names in selected.values() for name in names}
        available = [name for name in candidates if name not in assigned_names]
        if not isinstance(requested, int):
            selected[role] = _select_by_name(role, requested, candidates, available, descriptions[role])
        elif requested <= len(available):
            selected[role] = available[:requested]
        else:
            raise InputError(
                f"classes.{role} is {requested}, but {descriptions[role]} only {len(available)} classes with no other "
                "role; reduce the count"
            )
    if not selected["shared"]:
        raise InputError("classes.shared is empty, but the domains need a class in common; specify at least one")
    return Split(*map(tuple, selected.values()))


def _select_by_name(
    role: str, requested: Sequence[str], candidates: list[str], available: list[str], description: str
) -> list[str]:
    """Return the `candidates` that `requested` names. `available` are the candidates that have no other role."""
    selected, available_names = set(), set(available)
    key_to_candidates = group_by_key(candidates, get_match_key)
    for name in requested:
        if not (matches := filter_matching_names(key_to_candidates.get(get_match_key(name), ()), [name])):
            hint = format_suggestion(name, candidates)
            if len(candidates) >= 20:
                hint = f"; they include {format_truncated_list(candidates)}"
            raise InputError(f"classes.{role} names {name}, which is not among the classes that {description}{hint}")
        if matches[0] not in available_names:
            raise InputError(f"classes names {name} in two roles; remove it from one of them")
        selected.update(matches)
    return [name for name in candidates if name in selected]
