"""Tracks each worker's node, to find the workers that must end, and the cause of a worker's loss."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from study.execution.cluster.capacity import ClusterCapacity, WorkerRequest
from study.execution.cluster.status import ClusterStatus, format_count

if TYPE_CHECKING:
    from study.execution.cluster.node_monitor import NodeMonitor

PENDING_TIMEOUT_SECONDS = 120  # after this time, a worker that has not reported is assumed to have no device


@dataclass
class _Worker:
    request: WorkerRequest
    failed_node_count: int  # when the worker was requested
    request_time: float = field(default_factory=time.monotonic)
    node_id: str | None = None  # None until its first report


class WorkerTracker:
    """Follows each worker from its request until its jobs can be requeued."""

    def __init__(self, monitor: "NodeMonitor", capacity: ClusterCapacity, notify: Callable[[str], None]) -> None:
        self._monitor, self._capacity, self._notify = monitor, capacity, notify
        self._workers: dict[str, _Worker] = {}
        self._pending_workers: dict[str, _Worker] = {}  # those that have not reported, oldest first
        self._lost_workers: dict[str, _Worker] = {}  # those whose node is being checked
        self._announced_wait: str | None = None

    def add_worker(self, worker_id: str) -> None:
        worker = _Worker(self._capacity.request, self._count_failed_nodes())
        self._workers[worker_id] = self._pending_workers[worker_id] = worker

    def handle_report(self, worker_id: str, node_id: str, node_error: str | None) -> None:
        self._workers[worker_id].node_id = node_id
        self._pending_workers.pop(worker_id, None)
        if node_id not in self._monitor.nodes:
            self._monitor.update_nodes()
        if node_error and (node := self._monitor.nodes.get(node_id)):
            node.error = node.error or node_error

    def remove_worker(self, worker_id: str, *, is_lost: bool) -> None:
        """With `is_lost`, check its node: Ray reports the loss of an actor before it detects the loss of the node."""
        worker = self._workers.pop(worker_id)
        self._pending_workers.pop(worker_id, None)
        if is_lost:
            self._lost_workers[worker_id] = worker
            for node_id in self._list_possible_nodes(worker):
                self._monitor.start_check(node_id)

    def pop_lost_workers(self, *, should_wait: bool) -> dict[str, bool]:
        """Return the lost workers with whether their node is the cause. With `should_wait`, omit unchecked ones."""
        is_node_lost = {}
        for worker_id, worker in list(self._lost_workers.items()):
            nodes = [self._monitor.nodes[node_id] for node_id in self._list_possible_nodes(worker)]
            if not (should_wait and any(node.check_reference for node in nodes)):
                del self._lost_workers[worker_id]
                if worker.node_id:
                    is_node_lost[worker_id] = self._has_failed(worker.node_id)
                else:
                    is_node_lost[worker_id] = self._count_failed_nodes() > worker.failed_node_count
        return is_node_lost

    def list_obsolete_workers(self) -> list[str]:
        """Return the pending workers with an outdated request, and the others on a failed node or the wrong device."""
        request = self._capacity.request
        return [
            worker_id
            for worker_id, worker in self._workers.items()
            if worker.node_id in request.excluded_node_ids
            or worker.request.resources.uses_gpu != request.resources.uses_gpu
            or (worker.node_id is None and worker.request != request)
        ]

    def find_unplaced_worker(self, *, is_urgent: bool) -> str | None:
        """Return a pending worker whose job a running worker may take.

        Unless `is_urgent`, that is only one that has timed out, because an autoscaler may be starting its node.
        """
        if not self._pending_workers:
            return None
        if is_urgent and len(self._workers) > self._capacity.device_count:
            return next(reversed(self._pending_workers))
        worker_id, worker = next(iter(self._pending_workers.items()))
        return worker_id if _has_timed_out(worker) else None

    def update_status(self) -> ClusterStatus:
        """Return the cluster's status, and announce a wait that differs from the previous one."""
        pending_resources = self._describe_wait()
        if pending_resources and pending_resources != self._announced_wait:
            self._announced_wait = pending_resources
            self._notify(f"Waiting for {pending_resources}.")
        return ClusterStatus(pending_resources, self._capacity.list_node_errors())

    def _describe_wait(self) -> str | None:
        device_count, uses_gpu = self._capacity.device_count, self._capacity.request.resources.uses_gpu
        device_name = "GPU" if uses_gpu else "CPU"
        if (missing_count := min(len(self._pending_workers), len(self._workers) - device_count)) > 0:
            if device_count:
                return f"{format_count(missing_count, f'more {device_name}')} to join the cluster"
            return f"{format_count(missing_count, 'GPU') if uses_gpu else 'a node'} to join the cluster"
        if timed_out_count := sum(map(_has_timed_out, self._pending_workers.values())):
            return f"{format_count(timed_out_count, device_name)} to become free"
        return None

    def _list_possible_nodes(self, worker: _Worker) -> list[str]:
        return [node_id for node_id in self._monitor.nodes if worker.node_id in (None, node_id)]

    def _has_failed(self, node_id: str) -> bool:
        node = self._monitor.nodes.get(node_id)
        return node is None or not (node.is_alive and node.is_reachable) or node.error is not None

    def _count_failed_nodes(self) -> int:
        return sum(map(self._has_failed, self._monitor.nodes))


def _has_timed_out(worker: _Worker) -> bool:
    return time.monotonic() - worker.request_time > PENDING_TIMEOUT_SECONDS
