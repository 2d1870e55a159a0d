"""The check that a node has the driver's code and package versions."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from trainables.code_analysis.training_code import TRAINING_PACKAGES, get_package_digest


@cache
def get_versions() -> dict[str, str]:
    """Return the versions that must match. This package has a digest, since edits do not change its version number."""
    # The local suffix (+cpu, +cu126) is dropped, because a CPU build and a CUDA build are compatible.
    return {
        "uda-study": f"at code {get_package_digest()[:8]}",
        **{name: get_package_version(name).partition("+")[0] for name in TRAINING_PACKAGES},
    }


def get_package_version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:  # as for a clone that is run with `python -m study`
        return "not installed"


@dataclass(frozen=True)
class NodeCheck:
    """The versions that the driver requires on every node."""

    versions: dict[str, str]  # the driver's `get_versions()`

    def find_error(self) -> str | None:
        """Return a description of the mismatches on the calling machine and their fix, or None if there is none."""
        mismatches = [
            f"{name} {get_versions()[name]}, but the driver has {expected}"
            for name, expected in self.versions.items()
            if get_versions()[name] != expected
        ]
        return f"it has {', and '.join(mismatches)}; install the driver's versions on it" if mismatches else None
