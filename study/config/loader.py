"""Loads a study file, a recipe, a study directory or an inline study into one self-contained `StudyDocument`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from study.config.arguments.inline_study import INLINE_ORIGIN, parse_inline_study
from study.config.domains.pairs import expand_pairs
from study.config.extends import resolve_extends
from study.config.overrides import apply_overrides
from study.config.recipes import list_published_paths, list_recipe_paths
from study.config.yaml_io import read_yaml
from study.storage.path_settings import DOMAIN_SETTINGS, expand_home, is_present, list_paths, map_paths
from study.storage.relocation import relocate_settings
from trainables.data.catalog import find_known_domain_name
from trainables.errors import InputError, format_suggestion, prefix_errors

MAX_EXTENDS_DEPTH = 30


@dataclass(frozen=True)
class StudyDocument:
    """The content of a study file before validation, and where it was loaded from."""

    content: dict[str, Any]  # with `extends`, `pair` and `--set` applied, and every path absolute
    origin: str  # the prefix of error messages
    study_directory: Path | None  # set if the `STUDY` argument is a study directory
    is_recipe: bool
    inherited_names: frozenset[str]  # the settings that only extended files specify
    identifier: str  # the file's absolute path, the recipe's name, or a description of the inline study
    file_content: dict[str, Any]  # `content` before `--set`
    is_inline: bool = False  # the `STUDY` argument is the content itself, which is how the Python API passes a dict

    @property
    def has_custom_method(self) -> bool:
        return "method" in list_paths(self.content).values()


def load_document(study: str, overrides: Mapping[str, Any], data_directory: Path | None = None) -> StudyDocument:
    """Load `study` and apply `overrides`. It is a study file or directory, a recipe name, or an inline study."""
    extended_names: set[str] = set()
    expanded_files: dict[Path, dict[str, Any]] = {}

    def read_file(file: Path) -> dict[str, Any]:
        content = _read_relocated(file)
        _check_domain_names(content, file.parent, data_directory)
        return content

    def expand_content(
        content: Mapping[str, Any], base_directory: Path, extends_chain: tuple[Path, ...], inherited_names: set[str]
    ) -> dict[str, Any]:
        def read_parent(parent_path: Path) -> dict[str, Any]:
            if parent_path in extends_chain:
                raise InputError("these files extend each other in a cycle; remove one `extends`")
            if len(extends_chain) > MAX_EXTENDS_DEPTH:
                raise InputError(f"files extend each other more than {MAX_EXTENDS_DEPTH} deep, which is the limit")
            if parent_path not in expanded_files:
                expanded_files[parent_path] = expand_content(
                    read_file(parent_path), parent_path.parent, (*extends_chain, parent_path), set()
                )
            return expanded_files[parent_path]

        def resolve_domain(name: str) -> str:
            _check_domain_names({"source": name}, base_directory, data_directory, key="a domain of pair")
            return str(resolve_paths({"source": name}, base_directory)["source"])

        expanded_content = expand_pairs(resolve_paths(content, base_directory), resolve_domain)
        return resolve_extends(expanded_content, read_parent, inherited_names)

    if is_inline := study.startswith("{") and not is_present(study):
        origin, study_directory, is_recipe = INLINE_ORIGIN, None, False
        with prefix_errors(origin):
            inline_content, identifier = parse_inline_study(study)
            _check_domain_names(inline_content, Path.cwd(), data_directory)
            file_content = expand_content(inline_content, Path.cwd(), (), extended_names)
    else:
        path, study_directory = _locate_study_file(study)
        origin, is_recipe = str(path) if study_directory else study, path == list_recipe_paths().get(study)
        identifier = study if is_recipe else str(path.parent.resolve() / path.name)
        with prefix_errors(origin):
            file_content = expand_content(
                {"name": path.stem} | read_file(path), path.parent, (path.resolve(),), extended_names
            )
    with prefix_errors("--set"):
        _check_domain_names(overrides, Path.cwd(), data_directory)
        absolute_overrides = resolve_paths(overrides, Path.cwd())
    content = apply_overrides(file_content, absolute_overrides)
    with prefix_errors(origin):  # the overrides may have added `extends` or `pair`
        content = expand_content(content, Path.cwd(), (), extended_names)
    inherited_names = frozenset(extended_names - overrides.keys())
    return StudyDocument(
        content, origin, study_directory, is_recipe, inherited_names, identifier, file_content, is_inline
    )


@contextmanager
def explain_missing_paths(document: StudyDocument) -> Iterator[None]:
    """Add the `--set` options that replace all missing paths to an `InputError` about a path of another machine.

    An exported study file contains such paths.
    """
    try:
        yield
    except InputError as error:
        if document.is_inline:
            raise
        paths = list_paths(document.content | {"selected_on": None})  # a record's target need not exist
        missing_paths = {path: name for path, name in paths.items() if not is_present(path)}
        base_directory = Path(document.identifier).parent  # a missing path below it is a mistyped relative path
        if not any(str(path) in str(error) and not path.is_relative_to(base_directory) for path in missing_paths):
            raise
        options = {"method": "method=FILE.py:CLASS", "published": "report.published=PATH"}
        if isinstance(sources := document.content.get("source"), list):
            options["source"] = f"'source=[{', '.join(['PATH'] * len(sources))}]'"
        assignments = dict.fromkeys(f"--set {options.get(name, f'{name}=PATH')}" for name in missing_paths.values())
        raise InputError(
            f"{error}\nMissing on this machine ({len(missing_paths)}): {', '.join(map(str, missing_paths))}. "
            f"Edit the file, or pass {' '.join(assignments)}"
        ) from error


def _locate_study_file(study: str) -> tuple[Path, Path | None]:
    """Return the path of the study file, and the study directory if `study` names one."""
    path, recipes = expand_home(study), list_recipe_paths()
    if path.is_file():
        return path, None
    if (path / "study.yaml").is_file():
        return path / "study.yaml", path if (path / "store").is_dir() else None
    if study in recipes:
        return recipes[study], None
    raise InputError(f"{study} is not a study file, a study directory or a recipe{format_suggestion(study, recipes)}")


def _read_relocated(path: Path) -> dict[str, Any]:
    """Read a study file. If it is stored in a study directory that has moved with its project, update its paths."""
    content, parent = read_yaml(path), path.parent.resolve()
    for directory, is_stored_there in ((parent, path.name == "study.yaml"), (parent.parent, parent.name == "best")):
        if is_stored_there and (directory / "store").is_dir():
            return relocate_settings(directory, content)
    return content


def _check_domain_names(
    settings: Mapping[str, Any], base_directory: Path, data_directory: Path | None, *, key: str | None = None
) -> None:
    """Reject a value that names both a built-in domain and a path, unless that path is the domain's download.

    `key` replaces the setting's name in the message.
    """
    conflicts: dict[str, None] = {}

    def check_value(name: str, value: str) -> str:
        if (
            name in DOMAIN_SETTINGS
            and (domain_name := find_known_domain_name(value))
            and (path := base_directory / value).exists()
        ):
            # Photo data sets are found anywhere under the data directory, and digits in MNIST/, SVHN/ and USPS/.
            # `value` is also a location, because it may pass through a link.
            locations = (".", value) if "/" in domain_name else (domain_name.upper(),)
            downloads = [(data_directory / location).resolve() for location in locations if data_directory]
            if not any(map(path.resolve().is_relative_to, downloads)):
                conflict = f"{key or name} is {value}, which is both the built-in domain {domain_name}"
                conflicts[f"{conflict} and {path.absolute()}; write ./{value} for that path"] = None
        return value

    map_paths(settings, check_value)
    if conflicts:
        raise InputError("\n".join([*conflicts, "For a built-in domain, rename the path or move the study file."]))


def resolve_paths(settings: Mapping[str, Any], base_directory: Path) -> dict[str, Any]:
    """Return `settings` with every path made absolute, including those in the grid, its presets and `exclude`."""

    def resolve_path(name: str, value: str) -> str:
        if name.endswith("published") and value in list_published_paths():
            return value
        domain_name = find_known_domain_name(value) if name in DOMAIN_SETTINGS else None
        return domain_name or str((base_directory / expand_home(value)).resolve())

    return map_paths(settings, resolve_path)
