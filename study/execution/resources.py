"""Computes the number of workers, and of concurrent runs per GPU, from the options and the nodes' resources."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainables.errors import InputError

DEFAULT_RUNS_PER_GPU = 8  # an upper limit: a worker starts only as many runs as fit in its GPU's memory

NodeResources = Mapping[str, float]  # by Ray's resource names: "CPU", "GPU" and "memory" (bytes)


@dataclass(frozen=True)
class WorkerResources:
    """The resources of one worker process: one GPU or one core, and `memory` bytes of host memory."""

    uses_gpu: bool = False
    memory: int = 0

    def get_request(self) -> dict[str, float]:
        """Return the bundle of the worker's placement group."""
        # A GPU worker requests no core, so that no GPU is left idle on a node with few cores.
        return {"CPU": int(not self.uses_gpu), "GPU": int(self.uses_gpu), "memory": self.memory}

    def count_workers(self, node: NodeResources) -> int:
        """Return how many workers Ray can place on `node`."""
        max_count_by_memory = node.get("memory", 0) // self.memory if self.memory else math.inf
        return int(min(node.get("GPU" if self.uses_gpu else "CPU", 0), max_count_by_memory))


@dataclass(frozen=True)
class ResourceOptions:
    """The resource options of `study run`, each named after its flag. None selects the value automatically."""

    address: str | None = None
    gpus: int | None = None
    runs_per_gpu: int | None = None
    workers: int | None = None

    def resolve_gpu_count(self, available_gpu_count: int) -> int:
        """Return the number of GPUs to use, after validating `gpus` and `runs_per_gpu`."""
        gpu_count = available_gpu_count if self.gpus is None else self.gpus
        if gpu_count > available_gpu_count:
            raise InputError(
                f"--gpus is {gpu_count}, but the number of GPUs visible to this process is {available_gpu_count}; "
                "reduce or omit --gpus"
            )
        if self.runs_per_gpu and not gpu_count:
            raise InputError(f"--runs-per-gpu is {self.runs_per_gpu}, but there is no GPU to use; omit --runs-per-gpu")
        return gpu_count

    def count_workers(self, nodes: Sequence[NodeResources], resources: WorkerResources) -> int:
        """Return how many workers fit on `nodes`, limited by `gpus` and `workers`."""
        capacity = sum(map(resources.count_workers, nodes))
        return min(capacity, self.gpus or capacity, self.workers or capacity)


def compute_slot_count(runs_per_gpu: int, run_count: int, gpu_count: int) -> int:
    """Return the maximum number of concurrent runs on one GPU.

    It is below `runs_per_gpu` when there are few runs, so that the first worker to start does not take all of them.
    """
    return max(1, min(runs_per_gpu, math.ceil(run_count / gpu_count)))
