"""Decides the device type and the number of workers from the nodes that are currently usable."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from study.execution.cluster.node import Node
from study.execution.placement import Placement
from study.execution.resources import NodeResources, ResourceOptions, WorkerResources
from trainables.errors import InputError

if TYPE_CHECKING:
    from study.execution.cluster.node_monitor import NodeMonitor

# `plan_placement`, as a function of the usable nodes and the number of GPUs
PlanPlacement = Callable[[list[NodeResources], int], Placement]

NO_GPU_MESSAGE = (
    "The cluster has no GPU, so runs use CPUs until a node with a GPU joins. "
    "Pass --gpus N to request GPUs from an autoscaler, or --gpus 0 to stay on CPUs."
)


@dataclass(frozen=True)
class WorkerRequest:
    """The resources and the slot count of a new worker, and the nodes on which Ray must not place it."""

    resources: WorkerResources
    slot_count: int
    excluded_node_ids: frozenset[str]


class ClusterCapacity:
    """The request of a new worker, and the number of workers. `update_capacity` sets them."""

    request: WorkerRequest
    device_count: int  # the number of workers that fit on the usable nodes
    # The workers in excess of `device_count` stay pending in Ray, which makes an autoscaler add nodes.
    # Unlike `request_resources`, that demand ends with the driver's process, and replaces no other job's request.
    worker_limit: int

    def __init__(
        self,
        monitor: "NodeMonitor",
        options: ResourceOptions,
        plan_placement: PlanPlacement,
        notify: Callable[[str], None],
    ) -> None:
        self._monitor, self._options, self._plan_placement, self._notify = monitor, options, plan_placement, notify
        self._usable_ids: list[str] | None = None
        self._description = ""
        self._announced_ids: set[str] = set()
        monitor.wait_for_checks()
        # Unusable nodes count here, so that a study whose GPUs are all unusable stops instead of training on CPUs.
        gpu_count = _count_gpus([node.resources for node in monitor.nodes.values() if node.is_alive])
        if not options.address:
            self._uses_gpu = options.resolve_gpu_count(gpu_count) > 0
        elif options.gpus is not None or gpu_count:
            self._uses_gpu = options.gpus != 0
        elif options.runs_per_gpu:
            raise InputError(
                f"--runs-per-gpu is {options.runs_per_gpu}, but the cluster has no GPU; "
                "pass --gpus N to wait for GPUs, or omit --runs-per-gpu"
            )
        else:
            self._uses_gpu = False
            notify(NO_GPU_MESSAGE)
        if options.gpus == 0:
            options.resolve_gpu_count(0)  # rejects --runs-per-gpu
        self.update_capacity()

    def update_capacity(self) -> None:
        """Apply the changes in the nodes. Raise `InputError` if nodes have failed, and no other node can train."""
        self._monitor.update_nodes()
        live_nodes = {node_id: node for node_id, node in self._monitor.nodes.items() if node.is_alive}
        failed_nodes = {node_id: node for node_id, node in live_nodes.items() if node.error}
        usable_nodes = {
            node_id: node.resources for node_id, node in live_nodes.items() if node.is_checked and not node.error
        }
        if self._options.gpus is None and not self._uses_gpu and _count_gpus(list(usable_nodes.values())):
            self._uses_gpu = True
            self._notify("A node with a GPU has joined, so the runs move to GPUs.")
        candidates = [node for node in live_nodes.values() if node.resources.get("GPU" if self._uses_gpu else "CPU")]
        if candidates and all(node.error for node in candidates):
            raise InputError("\n".join(f"the node {node.name} cannot train: {node.error}" for node in candidates))
        for node_id in failed_nodes.keys() - self._announced_ids:
            self._announced_ids.add(node_id)
            self._notify(_describe_node_error(failed_nodes[node_id]))
        if list(usable_nodes) != self._usable_ids or self._announced_ids != self.request.excluded_node_ids:
            self._usable_ids = list(usable_nodes)
            self._update_placement(list(usable_nodes.values()))

    def list_node_errors(self) -> list[str]:
        return [_describe_node_error(node) for node in self._monitor.nodes.values() if node.is_alive and node.error]

    def _update_placement(self, nodes: list[NodeResources]) -> None:
        options, gpu_count = self._options, _count_gpus(nodes)
        placement = self._plan_placement(nodes, (options.gpus or max(1, gpu_count)) if self._uses_gpu else 0)
        resources = placement.resources
        self.device_count = options.count_workers(nodes, resources)
        missing_gpu_count = max(0, min(options.gpus or 0, options.workers or options.gpus or 0) - gpu_count)
        self.worker_limit = max(1, self.device_count + missing_gpu_count)
        # An autoscaler adds no node for a request with memory, unless its node type declares that much.
        if not self.device_count or (missing_gpu_count and self.device_count == gpu_count):
            resources = replace(resources, memory=0)
        self.request = WorkerRequest(resources, placement.slot_count, frozenset(self._announced_ids))
        if self.device_count and placement.description != self._description:
            self._description = placement.description
            self._notify(placement.description)


def _count_gpus(nodes: list[NodeResources]) -> int:
    return int(sum(node.get("GPU", 0) for node in nodes))


def _describe_node_error(node: Node) -> str:
    return f"The node {node.name} gets no more runs: {node.error}"
