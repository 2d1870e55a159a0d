"""The cores and GPUs that this process may use, and the allocator settings and imports of a worker process."""

import gc
import importlib
import os
import sys
from functools import cache

# By default glibc returns large allocations to the kernel, which must then map and zero them again at every step. That
# takes a quarter of a step's time on photos. Only the main arena can retain them, and training runs in a second thread,
# so all threads must use that arena.
MALLOC_TUNABLES = {"arena_max": 1, "mmap_max": 0, "trim_threshold": 2**48, "hugetlb": 1}


@cache
def count_usable_cores() -> int:
    """Return the minimum of the CPU affinity, the cgroup quota and the SLURM allocation, which may be unenforced."""
    import joblib

    allocated = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or ""
    return min(int(joblib.cpu_count()), int(allocated) if allocated.isdecimal() else sys.maxsize)


def hide_gpus() -> None:
    """Hide NVIDIA and AMD GPUs from this process and its children. Call it before CUDA is initialized."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")


def get_worker_environment() -> dict[str, str]:
    """Return the variables to start a worker with. The user's tunables come last, so they take precedence."""
    # glibc reads these only when a process starts.
    tunables = [f"glibc.malloc.{name}={value}" for name, value in MALLOC_TUNABLES.items()]
    return {"GLIBC_TUNABLES": ":".join(filter(None, [*tunables, os.environ.get("GLIBC_TUNABLES")]))}


def preload_modules(*names: str) -> None:
    """Import modules without garbage collection, and exempt all objects that then exist from later collections."""
    gc.disable()
    try:
        for name in names:
            importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
