"""The number of workers, and which of them end, as nodes join, leave and fail, with fake nodes."""

from types import SimpleNamespace

import pytest

from study.execution.cluster import worker_tracker
from study.execution.cluster.capacity import ClusterCapacity
from study.execution.cluster.node import Node
from study.execution.cluster.worker_tracker import WorkerTracker
from study.execution.placement import WorkerMemory, fit_placement
from study.execution.resources import ResourceOptions
from trainables.errors import InputError


def create_node(name, cpus=0, gpus=0, **fields):
    return Node(name, {"CPU": cpus, "GPU": gpus, "memory": 10**10}, **{"is_checked": True} | fields)


def create_cluster(*initial_nodes, **option_values):
    nodes, lines = {node.name: node for node in initial_nodes}, []
    options = ResourceOptions("head:6400", **option_values)

    def plan_placement(node_resources, gpu_count):
        return fit_placement(options, node_resources, WorkerMemory(0, 10**9), 1, uses_gpu=bool(gpu_count))

    def start_check(node_id):
        nodes[node_id].check_reference = nodes[node_id].is_alive

    monitor = SimpleNamespace(
        nodes=nodes, update_nodes=lambda: None, wait_for_checks=lambda: None, start_check=start_check
    )
    capacity = ClusterCapacity(monitor, options, plan_placement, lines.append)
    tracker = WorkerTracker(monitor, capacity, lines.append)
    return SimpleNamespace(nodes=nodes, lines=lines, capacity=capacity, tracker=tracker)


def start_worker(cluster, worker_id, node_id):
    cluster.tracker.add_worker(worker_id)
    cluster.tracker.handle_report(worker_id, node_id, None)


def test_requested_gpus_are_awaited_from_zero():
    cluster = create_cluster(create_node("head", cpus=8), gpus=3)
    assert cluster.capacity.worker_limit == 3
    assert cluster.capacity.request.resources.get_request() == {"CPU": 0, "GPU": 1, "memory": 0}
    for worker_id in "abc":
        cluster.tracker.add_worker(worker_id)
    assert [cluster.tracker.update_status().pending_resources for _ in range(2)] == ["3 GPUs to join the cluster"] * 2
    cluster.nodes["first"] = create_node("first", gpus=1)
    cluster.capacity.update_capacity()
    cluster.tracker.update_status()
    assert cluster.lines == [
        "Waiting for 3 GPUs to join the cluster.",
        "Training 1 at a time, on 1 GPU.",
        "Waiting for 2 more GPUs to join the cluster.",
    ]
    assert cluster.tracker.list_obsolete_workers() == []
    cluster.nodes["second"] = create_node("second", gpus=2)
    cluster.capacity.update_capacity()
    assert cluster.tracker.list_obsolete_workers() == ["a", "b", "c"]  # they have reserved no memory


def test_gpus_that_exceed_host_memory_are_not_awaited():
    cluster = create_cluster(create_node("node", gpus=16), gpus=16)
    assert (cluster.capacity.worker_limit, cluster.capacity.request.resources.memory) == (10, 10**9)


@pytest.mark.parametrize(("gpus", "expected"), [(None, ["a"]), (0, [])])
def test_runs_move_to_gpu_that_joins_unless_cpu_was_requested(gpus, expected):
    cluster = create_cluster(create_node("head", cpus=2), gpus=gpus)
    assert any("--gpus N" in line for line in cluster.lines) == (gpus is None)
    start_worker(cluster, "a", "head")
    cluster.nodes["late"] = create_node("late", gpus=1, is_checked=False)
    cluster.capacity.update_capacity()
    assert cluster.tracker.list_obsolete_workers() == []
    cluster.nodes["late"].is_checked = True
    cluster.capacity.update_capacity()
    assert cluster.tracker.list_obsolete_workers() == expected


def test_failed_node_is_named_once_and_only_last_one_stops_study():
    cluster = create_cluster(create_node("first", cpus=2), create_node("second", cpus=1))
    for worker_id, node_id in {"a": "first", "b": "first", "c": "second"}.items():
        start_worker(cluster, worker_id, node_id)
    for worker_id in "ab":
        cluster.tracker.handle_report(worker_id, "first", "its disk is full")
        cluster.capacity.update_capacity()
    assert [line for line in cluster.lines if "first" in line] == cluster.tracker.update_status().node_errors
    assert (cluster.capacity.worker_limit, cluster.capacity.request.excluded_node_ids) == (1, {"first"})
    assert cluster.tracker.list_obsolete_workers() == ["a", "b"]
    cluster.nodes["second"].is_alive = False
    with pytest.raises(InputError, match="the node first cannot train: its disk is full"):
        cluster.capacity.update_capacity()


def test_study_does_not_fall_back_to_cpu_if_its_only_gpu_is_unusable():
    with pytest.raises(InputError, match="it has timm"):
        create_cluster(create_node("head", cpus=4), create_node("old", gpus=1, error="it has timm 0.1"))


@pytest.mark.parametrize("has_reported", [True, False])
@pytest.mark.parametrize("is_alive", [True, False])
def test_loss_of_worker_is_attributed_after_its_node_is_checked(is_alive, has_reported):
    cluster = create_cluster(create_node("dead", cpus=1, is_alive=False), node := create_node("node", cpus=1))
    cluster.tracker.add_worker("a")
    if has_reported:
        cluster.tracker.handle_report("a", "node", None)
    cluster.tracker.remove_worker("a", is_lost=True)
    assert cluster.tracker.pop_lost_workers(should_wait=True) == {}
    node.is_alive, node.check_reference = is_alive, None
    assert cluster.tracker.pop_lost_workers(should_wait=True) == {"a": not is_alive}


def test_job_of_worker_without_device_goes_to_running_worker(monkeypatch):
    cluster = create_cluster(create_node("first", gpus=1), create_node("second", gpus=1))
    start_worker(cluster, "a", "first")
    cluster.tracker.add_worker("b")
    assert cluster.tracker.find_unplaced_worker(is_urgent=True) is None  # it is still starting
    cluster.nodes["second"].is_alive = False
    cluster.capacity.update_capacity()
    assert cluster.tracker.find_unplaced_worker(is_urgent=True) == "b"
    assert cluster.tracker.find_unplaced_worker(is_urgent=False) is None
    monkeypatch.setattr(worker_tracker, "PENDING_TIMEOUT_SECONDS", -1)
    assert cluster.tracker.find_unplaced_worker(is_urgent=False) == "b"
