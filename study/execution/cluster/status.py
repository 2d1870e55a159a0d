"""The part of a study's status that comes from its cluster."""

from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class ClusterStatus:
    """See the fields of `StudyStatus` with the same names."""

    pending_resources: str | None = None
    node_errors: list[str] = field(default_factory=list)


class ProgressCallback(Protocol):
    """An executor calls this whenever a job starts or ends, and periodically with the cluster's status."""

    def __call__(self, cluster_status: ClusterStatus | None = None) -> None: ...


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
