"""Decides how much host memory each worker reserves and how many runs share a GPU, and explains the result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rich.filesize import decimal

from study.execution.cluster.status import format_count
from study.execution.host_memory import (
    DRIVER_NODE_BYTES,
    MEMORY_LIMIT_RESOURCE,
    read_machine_memory,
)
from study.execution.resources import (
    DEFAULT_RUNS_PER_GPU,
    NodeResources,
    ResourceOptions,
    WorkerResources,
    compute_slot_count,
)
from study.planning.plan import Plan
from trainables.errors import InputError
from trainables.models.memory_profile import get_memory_profile

if TYPE_CHECKING:
    from study.scheduling.driver import Driver

GPU_PROCESS_BYTES = 2 * 10**9  # the host memory of a worker with a CUDA context, excluding its runs
# A run on a GPU needs host memory for its checkpoint: the weights, up to two optimizer states and the memory bank,
# once as tensors and twice while safetensors serializes them.
CHECKPOINT_WEIGHT_COPY_COUNT, CHECKPOINT_MEMORY_BANK_COPY_COUNT = 9, 3
# The estimates are upper bounds: bfloat16 needs about half the memory of float32.
MAX_OVERESTIMATE_FACTOR = 2


@dataclass(frozen=True)
class WorkerMemory:
    """The estimated host memory of a worker. Any worker may get the largest run, and then retains the memory."""

    process_bytes: int
    run_bytes: int

    def compute_bytes(self, slot_count: int) -> int:
        return self.process_bytes + slot_count * self.run_bytes

    def count_slots(self, available_bytes: float) -> int:
        """Return how many concurrent runs fit in `available_bytes`, and at least 1."""
        return max(1, int((available_bytes - self.process_bytes) // self.run_bytes))


@dataclass(frozen=True)
class Placement:
    """The resources and the number of slots of every worker, with a description for the user."""

    resources: WorkerResources
    slot_count: int
    description: str


def estimate_worker_memory(plan: Plan, *, uses_gpu: bool) -> WorkerMemory:
    if not uses_gpu:
        return WorkerMemory(0, plan.peak_memory.byte_count)
    checkpoint_sizes = []
    for task, spec in plan.list_boundary_runs():
        profile = get_memory_profile(spec.settings)
        weight_bytes = 0 if spec.settings.freeze else CHECKPOINT_WEIGHT_COPY_COUNT * profile.weight_bytes
        checkpoint_sizes.append(weight_bytes + CHECKPOINT_MEMORY_BANK_COPY_COUNT * 4 * profile.width * len(task.target))
    return WorkerMemory(GPU_PROCESS_BYTES, max(checkpoint_sizes))


def plan_placement(
    driver: "Driver", options: ResourceOptions, nodes: Sequence[NodeResources], gpu_count: int
) -> Placement:
    """Return the placement of the driver's remaining runs on `gpu_count` GPUs, or on the CPU if that is 0."""
    slot_count = 1
    if gpu_count:
        run_count = sum(count for _, count in driver.scheduler.list_remaining_runs())
        run_count = min(run_count, options.workers or run_count)
        slot_count = compute_slot_count(options.runs_per_gpu or DEFAULT_RUNS_PER_GPU, run_count, gpu_count)
    elif not options.address:
        max_run_bytes = MAX_OVERESTIMATE_FACTOR * read_machine_memory()
        driver.plan.peak_memory.check_limit(max_run_bytes, "twice this machine's memory is")
    memory = estimate_worker_memory(driver.plan, uses_gpu=bool(gpu_count))
    return fit_placement(options, nodes, memory, slot_count, uses_gpu=bool(gpu_count))


def fit_placement(
    options: ResourceOptions, nodes: Sequence[NodeResources], memory: WorkerMemory, slot_count: int, *, uses_gpu: bool
) -> Placement:
    """Reduce `slot_count`, and then the number of workers, until the workers fit in each node's host memory."""
    unlimited = WorkerResources(uses_gpu)
    nodes = [node for node in nodes if unlimited.count_workers(node)]
    one_run_bytes = memory.compute_bytes(1)
    is_overridden = bool(options.runs_per_gpu if uses_gpu else options.workers)
    if not nodes:
        return Placement(unlimited, slot_count, "No node can train yet.")
    if is_overridden:
        return Placement(unlimited, slot_count, f"{_describe_concurrency(options, nodes, unlimited, slot_count)}.")

    largest_node = max(nodes, key=lambda node: node["memory"])
    _check_memory_limit(largest_node, one_run_bytes, "--runs-per-gpu" if uses_gpu else "--workers")
    fitted_slot_count = slot_count
    if uses_gpu:  # all workers have the same number of slots, and an idle GPU costs more than fewer slots
        bytes_per_gpu = [
            node["memory"] / min(node["GPU"], options.gpus or math.inf)
            for node in nodes
            if node["memory"] >= one_run_bytes
        ]
        fitted_slot_count = min(slot_count, memory.count_slots(min(bytes_per_gpu, default=0)))
    # Ray would wait indefinitely for more memory than any node has.
    resources = replace(unlimited, memory=int(min(memory.compute_bytes(fitted_slot_count), largest_node["memory"])))
    description = _describe_concurrency(options, nodes, resources, fitted_slot_count)
    is_reduced = options.count_workers(nodes, resources) < options.count_workers(nodes, unlimited)
    if is_reduced or fitted_slot_count < slot_count or resources.memory < one_run_bytes:
        smallest_node = min(nodes, key=lambda node: node["memory"] / unlimited.count_workers(node))
        description += (
            f", because a run may need {decimal(one_run_bytes)} of {'host memory' if uses_gpu else 'memory'}, "
            f"and {'a' if len(nodes) > 1 else 'this'} node has {_describe_memory(smallest_node)}"
        )
    return Placement(resources, fitted_slot_count, f"{description}.")


def _check_memory_limit(node: NodeResources, one_run_bytes: int, override_option: str) -> None:
    """Reject a limit at which a run would be killed. Low free memory is accepted, because it may be temporary."""
    limit_bytes = int(node.get(MEMORY_LIMIT_RESOURCE, 0))
    is_limit_binding = 0 < limit_bytes <= node["memory"] + DRIVER_NODE_BYTES
    if is_limit_binding and MAX_OVERESTIMATE_FACTOR * node["memory"] < one_run_bytes:
        required_gibibytes = math.ceil((DRIVER_NODE_BYTES + one_run_bytes) / 2**30)
        raise InputError(
            f"a run may need {decimal(one_run_bytes)} of memory, and the driver and Ray "
            f"{decimal(DRIVER_NODE_BYTES)}, but the memory limit is {decimal(limit_bytes)}; "
            f"raise the limit of the job or container to {required_gibibytes}G (--mem of `study slurm`), "
            f"or pass {override_option} 1 to train anyway"
        )


def _describe_memory(node: NodeResources) -> str:
    if MEMORY_LIMIT_RESOURCE not in node:
        return f"{decimal(int(node['memory']))} free"
    return f"{decimal(int(node['memory']))} for runs, within its limit of {decimal(int(node[MEMORY_LIMIT_RESOURCE]))}"


def _describe_concurrency(
    options: ResourceOptions, nodes: Sequence[NodeResources], resources: WorkerResources, slot_count: int
) -> str:
    worker_count = options.count_workers(nodes, resources)
    if not resources.uses_gpu:
        return f"Training {worker_count} at a time, on the CPU"
    job_count = min(worker_count * slot_count, options.workers or math.inf)
    qualifier = "up to " if slot_count > 1 and options.runs_per_gpu is None else ""
    return f"Training {qualifier}{job_count} at a time, on {format_count(worker_count, 'GPU')}"
