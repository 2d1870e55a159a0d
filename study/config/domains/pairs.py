"""Expands `pair` into an axis that has one preset per ordered pair of domains."""

from collections.abc import Callable, Iterable
from itertools import permutations
from typing import Any

from study.config.domains.names import assign_domain_names
from study.config.merge import wrap_in_list
from study.config.yaml_io import format_inline_yaml
from trainables.data.catalog import list_domain_pairs
from trainables.errors import InputError, format_suggestion

MAX_DOMAINS = 100  # their pairs are within the limit on the grid's cells
Presets = dict[str, dict[str, str]]


def expand_pairs(document: dict[str, Any], resolve_domain: Callable[[str], str]) -> dict[str, Any]:
    """Replace `pair`, in the grid or at the top level, with an axis of presets.

    Its value is a data set's name, a list of those, or a list of domains. `resolve_domain` returns a domain's absolute
    path, or its key in the catalog.
    """
    grid = document.get("grid") or {}
    value = document.get("pair") or (grid.get("pair") if isinstance(grid, dict) else None)
    if not isinstance(grid, dict) or value is None or isinstance(value, dict):
        return document
    items = wrap_in_list(value)
    if any(isinstance(item, list | dict | bool | None) or item == "" for item in items):
        raise InputError(
            f"pair is {format_inline_yaml(value)}, but each item should be one domain. To select pairs or to pool "
            "sources, write presets, as in `pair: {first: {source: [a, b], target: c}}`"
        )
    names, dataset_pairs = list(map(str, items)), list_domain_pairs()
    if len(names) > 1 and not dataset_pairs.keys() & names:
        presets = _build_presets(permutations(_resolve_domains(names, resolve_domain), 2))
    else:
        presets = {}
        for name in names:
            if name not in dataset_pairs:
                raise InputError(
                    f"pair {'has' if len(names) > 1 else 'is'} {name}, which is not a data set with several domains"
                    f"{format_suggestion(name, dataset_pairs)}\nFor pairs of other domains, list two or more domains "
                    "and no data set, as in `pair: [a, b, c]`"
                )
            presets |= _build_presets(dataset_pairs[name])
    return {key: item for key, item in document.items() if key != "pair"} | {"grid": grid | {"pair": presets}}


def _resolve_domains(names: list[str], resolve_domain: Callable[[str], str]) -> list[str]:
    if len(names) > MAX_DOMAINS:
        raise InputError(f"pair has {len(names):,} domains, and the limit is {MAX_DOMAINS}")
    domains = list(map(resolve_domain, names))
    for domain in domains:
        if domains.count(domain) > 1:
            raise InputError(f"pair is {format_inline_yaml(names)}, which lists {domain} twice; remove one of them")
    return domains


def _build_presets(pairs: Iterable[tuple[str, str]]) -> Presets:
    pair_list = list(pairs)
    names = assign_domain_names({domain for pair in pair_list for domain in pair})
    return {f"{names[source]} → {names[target]}": {"source": source, "target": target} for source, target in pair_list}
