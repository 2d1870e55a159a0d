"""Checks that a study directory belongs to the study being run, so that no other study overwrites its results.

The owner of a directory is the path of the study file, or the name of the recipe, that created it.
A dict has only its `name`, which another dict may repeat, so it must also have a task in common with the directory.
So must the study file of a Ray job, which has only its path relative to the job's working directory.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from study.config.loader import StudyDocument
from study.config.yaml_io import format_inline_yaml
from study.storage.manifest import Manifest
from study.storage.path_settings import is_absolute_path, is_present, map_paths
from study.storage.provenance import read_provenance
from study.storage.ray_job_paths import get_job_relative_path
from study.storage.relocation import find_relocation
from study.storage.store import StoreReader
from trainables.errors import InputError

if TYPE_CHECKING:
    from study.planning.plan import Plan


def resolve_owner(document: StudyDocument, store: StoreReader, plan: "Plan | None" = None) -> str | None:
    """Return the owner to record when `document` runs in `store`. Raise `InputError` if another study owns it.

    Without `plan`, the data is not compared, so only a study that is certainly different is rejected.
    """
    directory, candidate = store.directory.resolve(), document.identifier
    provenance, relocation = read_provenance(directory), find_relocation(directory)
    recorded_owner = provenance.owner if provenance else None
    owner = recorded_owner and relocation.resolve_path(recorded_owner)
    if candidate == str(directory / "study.yaml"):
        return owner
    if not (directory / "study.yaml").exists():
        return candidate
    if candidate in (owner, recorded_owner):
        if document.is_inline:
            _check_common_task(document, store, plan)
        return candidate
    if owner and (job_path := get_job_relative_path(candidate)) and job_path == get_job_relative_path(owner):
        _check_common_task(document, store, plan)
        return candidate
    content = relocation.resolve_settings([provenance.content])[0] if provenance else {}
    if owner and (not is_absolute_path(owner) or is_present(owner)):
        if _remove_name(content) == _remove_name(document.content):  # a copy of the owner's file
            return owner
        raise _build_ownership_error(document, store, f"the study {owner}")
    is_renamed = owner is not None and Path(owner).parent == Path(candidate).parent
    is_moved = _remove_paths(content) in map(_remove_paths, (document.content, document.file_content))
    if owner and not (is_renamed or is_moved):
        raise _build_ownership_error(document, store, f"the study {owner}")
    _check_common_task(document, store, plan)
    return candidate


def _check_common_task(document: StudyDocument, store: StoreReader, plan: "Plan | None") -> None:
    try:
        manifest = store.read_manifest()
    except InputError:  # the manifest is corrupt, and this run rewrites it
        return
    if plan is not None and not _has_common_task(plan, manifest, store):
        raise _build_ownership_error(document, store, f"a study of other data ({next(iter(manifest.metadata.tasks))})")


def _build_ownership_error(document: StudyDocument, store: StoreReader, description: str) -> InputError:
    out_option, reuse_option = ("`out`", "reuse=") if document.is_inline else ("--out DIR", "--reuse ")
    return InputError(
        f"{store.directory} contains the results of {description}, which {document.origin} would replace. "
        f"Set another `name` in {document.origin}, or pass {out_option}; {reuse_option}{store.directory} reuses the "
        f"matching runs. To continue in that directory regardless, delete {store.directory / 'study.yaml'}."
    )


def _has_common_task(plan: "Plan", manifest: Manifest, store: StoreReader) -> bool:
    """Return whether a stored cell has the source and target of the study file, by path or by content."""
    cells = {entry.cell: entry for entry in reversed(manifest.entries)}.values()
    expected_pairs = _list_pairs([plan.document.file_content, *(cell.base.values for cell in plan.cells)])
    if any(pair in expected_pairs for pair in _list_pairs(entry.raw_settings for entry in cells)):
        return True
    expected_digests = _list_pairs(cell.base.build_run_spec(0).identity for cell in plan.cells)
    results = [store.get_run_directory(run).read_result() for entry in cells for run in entry.runs.values()]
    return any(pair in expected_digests for pair in _list_pairs(result.identity for result in results if result))


def _list_pairs(mappings: Iterable[Mapping[str, Any]]) -> set[tuple[str, str]]:
    return {(format_inline_yaml(mapping.get("source")), str(mapping.get("target"))) for mapping in mappings}


def _remove_name(content: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in content.items() if key != "name"}


def _remove_paths(content: Mapping[str, Any]) -> dict[str, Any]:
    return map_paths(_remove_name(content), lambda *_: "")
