"""Comparing, sorting and formatting class names.

Rule: within one domain, different names are different classes. Across two domains, equal names match first. The
remaining names match if they are equal up to case, spaces, `_` and `-`, and no other remaining name is:

    match_names(["Back Pack", "q"], ["back_pack", "Q", "q"]) == {"Back Pack": "back_pack", "q": "q"}
    match_names(["Back Pack"], ["back_pack", "backpack"]) == {}
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from functools import partial


def normalize_name(name: str) -> str:
    """Fold case, and remove spaces, `_`, `-` and an integer's leading zeros: `Back_Pack` becomes `backpack`."""
    key = re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())
    return str(int(key)) if key.isdecimal() else key


def sort_class_names(names: Iterable[str]) -> list[str]:
    """Return the distinct names in natural order: `class2` precedes `class10`. This order defines class indices."""

    def get_sort_key(name: str) -> list[str | int]:
        parts = re.split(r"(\d+)", normalize_name(name))
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    return sorted(sorted(set(names)), key=get_sort_key)


def get_match_key(name: str) -> str:
    """Return the key by which names match loosely. It is `normalize_name`, but -1 differs from 1, and 1_2 from 12."""
    return normalize_name(re.sub(r"(?<=\d)[\s_-]+(?=\d)|^-(?=\d)", "/", name))


def match_names(names: Iterable[str], candidates: Iterable[str]) -> dict[str, str]:
    """Map names to candidates, one to one, by the module's rule. A name with no unique match is omitted."""
    matches: dict[str, str] = {}
    names, candidates = list(dict.fromkeys(names)), list(dict.fromkeys(candidates))
    for get_key in (str, partial(unicodedata.normalize, "NFC"), get_match_key):
        key_to_names, key_to_candidates = group_by_key(names, get_key), group_by_key(candidates, get_key)
        for key, group in key_to_names.items():
            if len(group) == len(key_to_candidates.get(key, ())) == 1:
                matches[group[0]] = key_to_candidates[key][0]
        matched_candidates = set(matches.values())
        names = [name for name in names if name not in matches]
        candidates = [name for name in candidates if name not in matched_candidates]
    return matches


def group_by_key(names: Iterable[str], get_key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[get_key(name)].append(name)
    return dict(groups)


def filter_matching_names(names: Iterable[str], requested: Iterable[str]) -> list[str]:
    """Return the `names` that match one of `requested`, in the order of `names`."""
    names = list(names)
    matches = match_names(names, requested)
    return [name for name in names if name in matches]


def join_names(names: Iterable[str], max_count: int = 3) -> str:
    """Return the name of a class that consists of several directories, such as `cat+dog`."""
    sorted_names = sort_class_names(names)
    return "+".join(sorted_names[:max_count]) + ("+..." if len(sorted_names) > max_count else "")


def escape_undecodable(text: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, as in `caf\\xe9`, so that it can be printed and stored."""
    return os.fsencode(text).decode("utf-8", "backslashreplace")


def make_unique(name: str, existing_names: Container[str], qualifier: str) -> str:
    """Append ` (qualifier)` to `name` until it is not in `existing_names`."""
    while name in existing_names:
        name = f"{name} ({qualifier})"
    return name


def format_truncated_list(items: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` items and count the others, as in `a, b and 3 more`."""
    texts = list(map(str, items))
    return ", ".join(texts[:max_count]) + (f" and {len(texts) - max_count:,} more" if len(texts) > max_count else "")
