"""The driver's record of one node of the cluster."""

from dataclasses import dataclass
from typing import Any

from study.execution.resources import NodeResources


@dataclass
class Node:
    """A node that has a CPU or a GPU."""

    name: str
    resources: NodeResources
    is_alive: bool = True
    is_checked: bool = False  # its first check has ended
    is_reachable: bool = True  # Ray could run its latest check
    error: str | None = None  # why it gets no runs
    check_reference: Any = None  # of the check in progress
    check_deadline: float = 0.0
