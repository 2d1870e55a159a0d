"""Messages about stored runs that no longer match, because their method's code has changed."""

from collections.abc import Mapping

from study.storage.store import StoreReader
from trainables.errors import InputError


def describe_stale_runs(store: StoreReader, method_versions: Mapping[str, str]) -> list[str]:
    """Return a line for each method with stored runs whose version differs from that in `method_versions`."""
    try:
        manifest = store.read_manifest()
    except InputError:
        return []
    lines = []
    for label, version in method_versions.items():
        if manifest.versions.get(label, version) != version:
            runs = {run for entry in manifest.entries if entry.values["method"] == label for run in entry.runs.values()}
            if run_count := sum(store.get_run_directory(run).read_result() is not None for run in runs):
                lines.append(
                    f"{label} has changed, so its {run_count} stored runs no longer match. They are kept, and not used."
                )
    return lines
