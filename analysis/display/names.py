"""`DisplayNames`, the names of methods, tasks, axis values and settings in tables and figures.

`StudyMetadata` has the same `format_*` methods. They return code names, which CSV files and exports use.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from analysis.metadata import POOL_SEPARATOR, Axis, StudyMetadata

# A method's index here selects its color and marker, so add a new method at the end.
PUBLISHED_METHOD_NAMES = {
    "dance": "DANCE",
    "dance_contrastive": "DANCE + contrastive",
    "ovanet": "OVANet",
    "ovanet_negatives": "OVANet + negatives",
    "dann": "DANN",
    "uan": "UAN",
    "source_only": "Source only",
    "etn": "ETN",
    "sta": "STA",
    "source_contrastive": "Source + contrastive",
    "uniot": "UniOT",
    "mlnet": "MLNet",
    "lead": "LEAD",
    "clip_zero_shot": "CLIP zero-shot",
    "clip_distillation": "CLIP distillation",
}
# A task's name is its domains, then optionally its class split, its subsample and a number that makes it unique.
TASK_PATTERN = re.compile(
    r"(?P<source>.+?) → (?P<target>.+?)(?:, (?P<split>\d+/\d+/\d+|closed|partial|open|open_partial))?"
    r"(?P<subsample>, max \d+ per class)?(?P<number> \(\d+\))?",
    re.DOTALL,
)
SPLIT_COUNTS_PATTERN = re.compile(r", (\d+/\d+/\d+)")
MAX_UNABBREVIATED_LENGTH = 3  # of a domain's name


class DisplayNames:
    """Applies `report.labels`, and the published names of the built-in methods."""

    def __init__(self, metadata: StudyMetadata, labels: Mapping[str, str]) -> None:
        self._metadata, self._labels = metadata, dict(labels)
        self._default_names = _build_default_names(metadata)
        for method in {cell.method for cell in metadata.cells}:
            if (class_name := method.rpartition(":")[2]) in labels:
                self._labels.setdefault(method, labels[class_name])
        for domain, short_name in _map_short_domain_names(metadata).items():
            if label := labels.get(domain) or labels.get(short_name):
                self._labels = {domain: label, short_name: label} | self._labels
        self._task_names = {task: self._format_task(task) for task in metadata.tasks}
        self._short_task_names = self._abbreviate_tasks()
        self._display_metadata = self._relabel_metadata()

    def get_method_name(self, method: str) -> str:
        """Return the name of a method, or of a preset."""
        return self._labels.get(method) or self._default_names.get(method, method)

    def get_task_name(self, task: str) -> str:
        return self._task_names.get(task) or self._format_task(task)

    def get_short_task_name(self, task: str) -> str:
        """Return a name such as `A→W` that is unique in the study. It omits a class split that all tasks share."""
        return self._short_task_names.get(task) or self.get_task_name(task)

    def get_setting_label(self, name: str) -> str:
        """Return the name of a setting, or of an axis of the grid."""
        return self._labels.get(name) or self._metadata.get_setting_label(name)

    def get_value_name(self, value: Any) -> Any:
        """Return the label of a setting's or an axis's value, or `value` itself if it has none."""
        return self._labels.get(value, value) if isinstance(value, str) else value

    def get_variant_name(self, cell: int) -> str:
        return self._display_metadata.cells[cell].variant

    def format_axis_values(self, cell: int, axes: list[Axis]) -> str:
        return self._display_metadata.format_axis_values(cell, axes, self.get_setting_label)

    def format_series_name(self, cell: int) -> str:
        return self._display_metadata.format_series_name(cell, self.get_setting_label)

    def format_row_name(self, cell: int, row_axes: list[Axis]) -> str:
        return self.format_axis_values(cell, row_axes) or self._display_metadata.cells[cell].method

    def format_column_name(self, cell: int, column_axes: list[Axis]) -> str:
        return self.format_axis_values(cell, column_axes) or self._display_metadata.cells[cell].task

    def format_short_column_name(self, cell: int, column_axes: list[Axis]) -> str:
        """Return the column's name with the short task name, if the columns' axes include every task axis."""
        task_axes = [axis for axis in self._metadata.axes if axis.is_task_axis]
        has_domain_axis = any({"source", "target"} & set(axis.settings) for axis in task_axes)
        is_task_column = has_domain_axis and all(axis in column_axes for axis in task_axes)
        if column_axes and not is_task_column:
            return self.format_column_name(cell, column_axes)
        axis_values = self.format_axis_values(cell, [axis for axis in column_axes if not axis.is_task_axis])
        return ", ".join(filter(None, [self.get_short_task_name(self._metadata.cells[cell].task), axis_values]))

    def format_full_name(self, cell: int) -> str:
        return self._display_metadata.format_full_name(cell, self.get_setting_label)

    def describe_class_split(self, texts: Iterable[str]) -> str:
        """Return a sentence to append to a caption if one of `texts` has a task's class counts, and else ""."""
        splits = {match["split"] for match in filter(None, map(TASK_PATTERN.fullmatch, self._metadata.tasks))}
        split = next((split for split in SPLIT_COUNTS_PATTERN.findall("\n".join(texts)) if split in splits), None)
        return f" A class split such as {split} counts the shared, source-private and unknown classes." if split else ""

    def _format_task(self, task: str) -> str:
        if task in self._labels or not (match := TASK_PATTERN.fullmatch(task)):
            return self._labels.get(task, task)
        source, target = (POOL_SEPARATOR.join(self._list_domain_names(match[role])) for role in ("source", "target"))
        pair_name = self._labels.get(f"{match['source']} → {match['target']}", f"{source} → {target}")
        return pair_name + self._format_split(match)

    def _list_domain_names(self, domain: str) -> list[str]:
        """Return the display name of `domain`, or that of each source if it is a pool that has no label."""
        parts = [domain] if domain in self._labels else domain.split(POOL_SEPARATOR)
        return list(map(self.get_value_name, parts))

    def _format_split(self, match: re.Match[str]) -> str:
        split_name = f", {self.get_value_name(match['split'])}" if match["split"] else ""
        return split_name + (match["subsample"] or "") + (match["number"] or "")

    def _abbreviate_tasks(self) -> dict[str, str]:
        matches = {task: match for task in self._metadata.tasks if (match := TASK_PATTERN.fullmatch(task))}
        domains = {match[role] for match in matches.values() for role in ("source", "target")}
        part_abbreviations = abbreviate_domains(
            {name for domain in domains for name in self._list_domain_names(domain)}
        )
        abbreviations = {
            domain: "+".join(part_abbreviations[name] for name in self._list_domain_names(domain)) for domain in domains
        }
        has_several_splits = len({self._format_split(match) for match in matches.values()}) > 1
        names = dict(self._task_names)
        for task, match in matches.items():
            if task not in self._labels:
                pair_name = "→".join(abbreviations[match[role]] for role in ("source", "target"))
                names[task] = self._labels.get(f"{match['source']} → {match['target']}", pair_name)
                names[task] += self._format_split(match) if has_several_splits else ""
        return names if len(set(names.values())) == len(names) else self._task_names

    def _relabel_metadata(self) -> StudyMetadata:
        task_axis_names = {axis.name for axis in self._metadata.axes if axis.is_task_axis}

        def get_axis_value_name(axis_name: str, value: Any) -> Any:
            if not isinstance(value, str):
                return value
            if axis_name not in task_axis_names:
                return self.get_method_name(value)
            # A built-in domain is `office31/amazon` on an axis, and `amazon` in the label of a pair.
            return self._labels.get(value) or self._labels.get(value.rpartition("/")[2]) or self._format_task(value)

        cells = [
            replace(
                cell,
                labels={name: get_axis_value_name(name, value) for name, value in cell.labels.items()},
                task=self._task_names[cell.task],
                variant=", ".join(map(self.get_method_name, cell.variant.split(", "))),
                method=self.get_method_name(cell.method),
            )
            for cell in self._metadata.cells
        ]
        return replace(self._metadata, cells=cells)


def _build_default_names(metadata: StudyMetadata) -> dict[str, str]:
    """Return the published names and the custom methods' class names, except those that would be ambiguous."""
    methods = {cell.method for cell in metadata.cells}
    code_names = methods | {
        value for cell in metadata.cells for value in cell.labels.values() if isinstance(value, str)
    }
    class_names = {method: method.rpartition(":")[2] for method in methods if ".py:" in method}
    names = PUBLISHED_METHOD_NAMES | class_names
    counts = Counter(names.get(name, name) for name in code_names)
    return {code_name: name for code_name, name in names.items() if counts[name] <= 1}


def _map_short_domain_names(metadata: StudyMetadata) -> dict[str, str]:
    """Map each domain, such as `office31/amazon`, to its last component, unless another domain has that too."""
    matches = filter(None, map(TASK_PATTERN.fullmatch, metadata.tasks))
    domains = {name for match in matches for name in (*match["source"].split(POOL_SEPARATOR), match["target"])}
    short_names = {domain: domain.rpartition("/")[2] for domain in domains}
    counts = Counter(short_names.values())
    return {domain: short_name for domain, short_name in short_names.items() if counts[short_name] == 1}


def list_label_keys(metadata: StudyMetadata) -> set[str]:
    """Return the keys that `report.labels` accepts."""
    keys = {*PUBLISHED_METHOD_NAMES, *metadata.settings, *metadata.tasks, *(axis.name for axis in metadata.axes)}
    for cell in metadata.cells:
        keys |= {cell.method, cell.method.rpartition(":")[2]}
        keys |= {value for value in cell.labels.values() if isinstance(value, str)}
    for match in filter(None, map(TASK_PATTERN.fullmatch, metadata.tasks)):
        keys |= {match["source"], match["target"], f"{match['source']} → {match['target']}"}
        keys |= {*match["source"].split(POOL_SEPARATOR), match["split"]} - {None}
    return keys | set(_map_short_domain_names(metadata).values())


def abbreviate_domains(domains: Collection[str]) -> dict[str, str]:
    """Return a distinct abbreviation for each name: the first of `_list_abbreviations` that no other name shares."""
    prefixes = {domain.rpartition("/")[0] for domain in domains}
    prefix = f"{prefixes.pop()}/" if len(prefixes) == 1 else ""  # such as `office31/`
    candidates = {domain: _list_abbreviations(domain.removeprefix(prefix) or domain) for domain in domains}
    counts = Counter(abbreviation for options in candidates.values() for abbreviation in set(options))
    return {
        domain: next((option for option in options if counts[option] == 1), domain)
        for domain, options in candidates.items()
    }


def _list_abbreviations(domain: str) -> list[str]:
    """Return the first letter, the words' initials with whole numbers, two prefixes, and `domain` itself."""
    tokens = re.findall(r"\d+|[^\W\d_]+", domain)
    if len(domain) <= MAX_UNABBREVIATED_LENGTH or not tokens:
        return [domain]
    initials = [token if token.isdecimal() else token[0].upper() for token in tokens]
    letters = "".join(tokens).capitalize()
    return [initials[0], *(["".join(initials)] if len(tokens) > 1 else []), letters[:2], letters[:3], domain]
