"""Tracks the nodes of the Ray cluster, and checks that they can train the study.

This module imports Ray, so import it only after `local_ray` has started or joined a cluster.
"""

import os
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from study.execution.cluster.node import Node
from study.execution.cluster.status import format_count
from study.execution.resources import NodeResources
from trainables.runtime.node_check import NodeCheck

NODE_TIMEOUT_SECONDS = 120


class NodeMonitor:
    """Keeps a `Node` for each node that has been in the cluster, and runs a check on each one that joins."""

    def __init__(self, check: NodeCheck | None, notify: Callable[[str], None]) -> None:
        """`check` is None for a local Ray instance, whose only node is the driver's."""
        self._check, self._notify = check, notify
        self._check_task: Any = ray.remote(num_cpus=0)(lambda check: check.find_error()) if check else None
        self.nodes: dict[str, Node] = {}  # by Ray's node id

    def update_nodes(self) -> None:
        """Collect the checks that have ended, and read the cluster's nodes. This does not wait for a check."""
        self._collect_checks()  # first, because a check fails only after Ray has marked its node as dead
        live_records = {record["NodeID"]: record for record in ray.nodes() if record["Alive"]}
        for node_id, node in self.nodes.items():
            if node.is_alive and node_id not in live_records:
                node.is_alive, node.check_reference = False, None
                self._notify(f"The node {node.name} has left the cluster. Any runs on it resume on other nodes.")
        for node_id, record in live_records.items():
            if node_id not in self.nodes and (record["Resources"].get("CPU") or record["Resources"].get("GPU")):
                name = f"{record['NodeManagerAddress']} ({record['NodeManagerHostname']})"
                self.nodes[node_id] = Node(name, record["Resources"], is_checked=self._check is None)
                self.start_check(node_id)

    def wait_for_checks(self) -> None:
        """Wait until the current nodes are checked. Ray lists a node that has just died until its check fails."""
        self.update_nodes()
        if references := [node.check_reference for node in self.nodes.values() if node.check_reference]:
            ray.wait(references, num_returns=len(references), timeout=NODE_TIMEOUT_SECONDS)
            self.update_nodes()

    def start_check(self, node_id: str) -> None:
        node = self.nodes[node_id]
        if self._check and node.is_alive and not node.check_reference:
            strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
            node.check_reference = self._check_task.options(scheduling_strategy=strategy).remote(self._check)
            node.check_deadline = time.monotonic() + NODE_TIMEOUT_SECONDS

    def _collect_checks(self) -> None:
        for node in self.nodes.values():
            if not node.check_reference:
                continue
            try:
                error_message, node.is_reachable = ray.get(node.check_reference, timeout=0), True
            except ray.exceptions.GetTimeoutError:
                if time.monotonic() < node.check_deadline:
                    continue
                error_message = None  # it may be installing a runtime environment, and its workers also run the check
            except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
                cause = str(error).strip().splitlines()[-1]
                error_message = f"it cannot load uda-study ({cause}); install the driver's versions on it"
            except ray.exceptions.RayError:
                error_message, node.is_reachable = None, False
            node.error, node.is_checked, node.check_reference = node.error or error_message, True, None


def get_live_nodes() -> list[NodeResources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def describe_cluster() -> str:
    nodes = get_live_nodes()
    counts = {name: int(sum(node.get(name, 0) for node in nodes)) for name in ("GPU", "CPU")}
    contents = [format_count(count, name) for name, count in {"node": len(nodes), **counts}.items()]
    return f"the Ray cluster at {ray.get_runtime_context().gcs_address}: {', '.join(contents)}"


def wait_for_allocation() -> None:
    """Under SLURM, wait for all of the job's nodes to join, so that the first runs are distributed over them."""
    deadline = time.monotonic() + NODE_TIMEOUT_SECONDS
    while len(get_live_nodes()) < int(os.environ.get("SLURM_JOB_NUM_NODES") or 0) and time.monotonic() < deadline:
        time.sleep(1)
