"""Loading the domains that a study file names: built-in domains, directories and list files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from study.config.domains.names import get_domain_name, join_source_names
from trainables.data.catalog import KNOWN_DOMAINS
from trainables.data.class_matching import MatchClasses
from trainables.data.class_names import (
    filter_matching_names,
    format_truncated_list,
    get_match_key,
    group_by_key,
    match_names,
)
from trainables.data.domain import Domain, LabelError
from trainables.data.duplicates import LabelConflicts, resolve_label_conflicts
from trainables.data.image_directory import ClassLevel, load_directory_domain
from trainables.data.images.inspection import inspect_domain
from trainables.data.lists.list_file import load_list_domain
from trainables.data.pooling import pool_domains
from trainables.errors import InputError, format_suggestion


@dataclass(frozen=True)
class ReadOptions:
    """The options of `load_directory_domain` and `load_list_domain`."""

    labeled: bool = True  # if False, the labels are ignored
    keep_labels: bool = False  # if True, a list's label may differ from the majority label of its directory
    class_level: ClassLevel | None = None


class DomainLoader:
    """Loads and validates each domain once per study, and passes the warnings about it to `add_warning`."""

    def __init__(self, data_directory: Path, add_warning: Callable[[str], None]) -> None:
        self._data_directory, self._add_warning = data_directory, add_warning
        self._domains: dict[tuple[str, ReadOptions], Domain] = {}
        self._validated_domains: dict[tuple[Domain, LabelConflicts | None], Domain] = {}

    def load_domain(self, key: str, name: str, options: ReadOptions) -> Domain:
        """Load a built-in domain or a path. `name` is the value of `key` (such as `source`) in the study file."""
        if (name, options) not in self._domains:
            domain, image_warnings = inspect_domain(self._read_domain(key, name, options))
            for warning in (*domain.warnings, *image_warnings):
                self._add_warning(warning)
            self._domains[name, options] = domain
        return self._domains[name, options]

    def validate_labels(self, domain: Domain, other: Domain, label_conflicts: LabelConflicts | None) -> Domain:
        """Return `domain` with `label_conflicts` applied. `other` is the task's other domain."""
        _check_class_level(domain, other)
        if unreadable_classes := filter_matching_names(domain.unreadable_directories, other.classes):
            raise InputError(
                f"{domain.origin} has files but no images in {format_truncated_list(unreadable_classes, 20)}, although "
                f"{other.name} has such classes. Convert those files to PNG or JPEG, or move the directories elsewhere"
            )
        if (domain, label_conflicts) not in self._validated_domains:
            policy = label_conflicts or _get_default_policy([domain])
            self._validated_domains[domain, label_conflicts], warning = resolve_label_conflicts(domain, policy)
            for text in filter(None, (warning, _describe_similar_names(domain))):
                self._add_warning(text)
        return self._validated_domains[domain, label_conflicts]

    def pool_sources(
        self, sources: list[Domain], match_classes: MatchClasses, label_conflicts: LabelConflicts | None
    ) -> Domain:
        """Pool validated `sources`, and apply `label_conflicts` to the images that they label differently."""
        pool, warnings = pool_domains(join_source_names(source.name for source in sources), sources, match_classes)
        pool, conflict_warning = resolve_label_conflicts(pool, label_conflicts or _get_default_policy(sources))
        for warning in filter(None, (*warnings, conflict_warning)):
            self._add_warning(warning)
        return pool

    def _read_domain(self, key: str, name: str, options: ReadOptions) -> Domain:
        if known_domain := KNOWN_DOMAINS.get(name):
            domain = known_domain.load(self._data_directory)
            image_count, published_count = len(domain.digests), known_domain.published_image_count
            if published_count and image_count != published_count:
                self._add_warning(
                    f"This copy of {name} has {image_count:,} images; the published set has {published_count:,}."
                )
            return domain if options.labeled else domain.rename_classes(dict.fromkeys(domain.classes, ""))
        path = Path(name)
        if path.is_dir():
            return load_directory_domain(
                get_domain_name(path), path, labeled=options.labeled, class_level=options.class_level
            )
        if path.is_file():
            return load_list_domain(
                path.stem, path, self._data_directory, labeled=options.labeled, keep_labels=options.keep_labels
            )
        # `name` has been resolved to a path, so a misspelled built-in domain is its last one or two components.
        hints = (format_suggestion("/".join(path.parts[-count:]), KNOWN_DOMAINS) for count in (1, 2))
        hint = next((text for text in hints if text.endswith("?")), "")
        raise InputError(f"{key} is {name}, which is not a directory, a list file or a built-in domain{hint}")


def _get_default_policy(domains: list[Domain]) -> LabelConflicts:
    """Published results use the built-in domains unmodified, and Office-Home has images with two labels."""
    for domain in domains:
        is_custom_list = domain.list_root and domain.origin and domain.name == domain.origin.stem
        if domain.name in KNOWN_DOMAINS and not is_custom_list:
            return "keep"
    return "error"


def _check_class_level(domain: Domain, other: Domain) -> None:
    """Reject a tree whose classes could be at either of two levels, unless the other domain has the outer names."""
    if not domain.inner_classes:
        return
    if not other.inner_classes and 2 * len(match_names(domain.classes, other.classes)) >= len(domain.classes):
        return
    raise LabelError(
        f"{domain.origin} contains {format_truncated_list(domain.classes)}, which are not classes, since they repeat "
        f"the subdirectories {format_truncated_list(domain.inner_classes)}; specify the path of one of them, such as "
        f"{Path(str(domain.origin), domain.classes[0])}. To pool them, set `class_level: inner`. If they are the "
        "classes, set `class_level: outer`"
    )


def _describe_similar_names(domain: Domain) -> str | None:
    groups = [" and ".join(names) for names in group_by_key(domain.classes, get_match_key).values() if len(names) > 1]
    if not groups:
        return None
    return f"In {domain.name}, these similar names are different classes: {format_truncated_list(groups)}."
