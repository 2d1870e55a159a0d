"""Memory limits of SLURM and cgroups, and the placement of workers within them."""

import os
import random

import pytest

from study.execution import host_memory
from study.execution.host_memory import compute_worker_memory, read_cgroup_limits, read_memory_limit
from study.execution.placement import WorkerMemory, fit_placement
from study.execution.resources import ResourceOptions
from trainables.errors import InputError

GB = 10**9


@pytest.mark.parametrize(
    ("environment", "cgroup_mebibytes", "expected_mebibytes"),
    [
        ({}, [], None),
        ({"SLURM_MEM_PER_NODE": "0"}, [2**40], None),
        ({"SLURM_MEM_PER_NODE": "900"}, [], 900),
        ({"SLURM_MEM_PER_NODE": "900"}, [2**40, 700], 700),
        ({"SLURM_MEM_PER_CPU": "100"}, [], 400),
        ({"SLURM_MEM_PER_CPU": "100", "SLURM_CPUS_ON_NODE": "8"}, [], 800),
        ({"SLURM_MEM_PER_GPU": "300", "SLURM_MEM_PER_CPU": "1"}, [], 600),
        ({"SLURM_MEM_PER_GPU": "300", "SLURM_GPUS_ON_NODE": "3"}, [], 900),
    ],
)
def test_memory_limit_is_lowest_of_slurm_and_cgroups(environment, cgroup_mebibytes, expected_mebibytes, monkeypatch):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(host_memory, "read_cgroup_limits", lambda: [size * 2**20 for size in cgroup_mebibytes])
    assert read_memory_limit(core_count=4, gpu_count=2) == (expected_mebibytes and expected_mebibytes * 2**20)


@pytest.mark.parametrize(
    ("cgroup_line", "limit_files"),
    [
        ("0::/slurm/job_7/step_0", {"slurm/job_7/step_0/memory.max": "max", "slurm/job_7/memory.max": "512"}),
        ("0::/", {"memory.max": "512"}),
        ("4:memory:/slurm/job_7", {"memory/slurm/job_7/memory.limit_in_bytes": "512"}),
        ("4:memory:/kubepods/not_mounted", {"memory/memory.limit_in_bytes": "512"}),
    ],
)
def test_cgroup_limit_is_read_from_current_cgroup_and_ancestors(cgroup_line, limit_files, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in (limit_files | {"other/memory.max": "1"}).items()}
    for name, text in (files | {"proc/self/cgroup": f"5:cpu:/other\n{cgroup_line}"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(read_cgroup_limits(tmp_path)) == [512]


def test_worker_memory_excludes_ray_and_driver():
    assert compute_worker_memory(50 * GB, 8 * GB, has_driver=True) == 7 * GB
    assert compute_worker_memory(50 * GB, 8 * GB, has_driver=False) == 7.6 * GB
    assert compute_worker_memory(3 * GB, 8 * GB, has_driver=True) == 3 * GB


def test_cpu_workers_are_placed_node_by_node():
    nodes = [{"CPU": cores, "memory": size * GB} for cores, size in ((16, 60), (4, 100), (2, 8), (0, 999))]
    placement = fit_placement(ResourceOptions(), nodes, WorkerMemory(0, 15 * GB), 1, uses_gpu=False)
    assert [placement.resources.count_workers(node) for node in nodes] == [4, 4, 0, 0]
    assert placement.resources.get_request() == {"CPU": 1, "GPU": 0, "memory": 15 * GB}
    assert placement.description.startswith("Training 8 at a time, on the CPU, because a run may need 15.0 GB")


@pytest.mark.parametrize(
    ("node_gigabytes", "options", "expected_worker_count", "expected_slot_count"),
    [
        (100, ResourceOptions(), 4, 8),
        (20, ResourceOptions(), 4, 3),
        (20, ResourceOptions(gpus=2), 2, 8),
        (7, ResourceOptions(), 2, 1),
        (7, ResourceOptions(runs_per_gpu=8), 4, 8),
    ],
)
def test_gpu_slots_are_reduced_before_workers(node_gigabytes, options, expected_worker_count, expected_slot_count):
    nodes = [{"GPU": 4, "memory": node_gigabytes * GB}, {"CPU": 1, "memory": 1}]
    placement = fit_placement(options, nodes, WorkerMemory(2 * GB, GB), 8, uses_gpu=True)
    assert options.count_workers(nodes, placement.resources) == expected_worker_count
    assert placement.slot_count == expected_slot_count
    assert ("because" in placement.description) == (expected_slot_count < 8)


def test_limit_too_small_for_one_run_is_rejected_unless_overridden():
    nodes, memory = [{"CPU": 8, "memory": GB, "memory_limit": 2 * GB}], WorkerMemory(0, 5 * GB)
    with pytest.raises(InputError, match=r"need 5.0 GB .* limit is 2.0 GB; raise .* to 6G .* --workers 1"):
        fit_placement(ResourceOptions(), nodes, memory, 1, uses_gpu=False)
    assert "Training 1 at" in fit_placement(ResourceOptions(workers=1), nodes, memory, 1, uses_gpu=False).description
    nodes[0]["memory_limit"] = 50 * GB  # other processes use the memory, which may be temporary
    assert "Training 1 at" in fit_placement(ResourceOptions(), nodes, memory, 1, uses_gpu=False).description


def test_random_placements_start_a_worker_and_fit_every_node():
    rng = random.Random(0)
    for _ in range(500):
        nodes = [
            {"CPU": rng.randint(1, 8), "GPU": rng.randint(1, 4), "memory": rng.randint(1, 100)}
            for _ in range(rng.randint(1, 4))
        ]
        uses_gpu, process_bytes, run_bytes = rng.random() < 0.5, rng.randint(0, 30), rng.randint(1, 30)
        memory = WorkerMemory(process_bytes, run_bytes)
        placement = fit_placement(ResourceOptions(), nodes, memory, 8 if uses_gpu else 1, uses_gpu=uses_gpu)
        worker_counts = [placement.resources.count_workers(node) for node in nodes]
        assert sum(worker_counts) >= 1
        if any(node["memory"] >= process_bytes + run_bytes for node in nodes):
            for node, worker_count in zip(nodes, worker_counts, strict=True):
                assert worker_count * (process_bytes + placement.slot_count * run_bytes) <= node["memory"]
        else:
            assert max(worker_counts) == placement.slot_count == 1
