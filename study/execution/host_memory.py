"""The limit that SLURM or a cgroup sets on this node's memory, and the part of it that Ray and the driver need."""

import os
from collections.abc import Iterator
from pathlib import Path

RAY_BYTES = 400 * 10**6  # the processes and the object store of one node, excluding workers
DRIVER_BYTES = 600 * 10**6
DRIVER_NODE_BYTES = RAY_BYTES + DRIVER_BYTES  # the memory that runs cannot use on the node of the driver
MIN_WORKER_BYTES = 10**6  # Ray omits a resource whose quantity is 0
# The Ray resource in which a node publishes its limit, in bytes. Nothing requests it.
MEMORY_LIMIT_RESOURCE = "memory_limit"


def read_machine_memory() -> int:
    """Return the physical memory in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def read_memory_limit(core_count: int, gpu_count: int) -> int | None:
    """Return the lowest limit in bytes, or None if this process may use all of the machine's memory.

    The counts are used only if SLURM grants memory per core or per GPU, and does not state how many it allocated.
    """
    limits = [read_slurm_limit(core_count, gpu_count), *read_cgroup_limits()]
    return min((limit for limit in limits if 0 < limit < read_machine_memory()), default=None)


def compute_worker_memory(free_bytes: int, limit_bytes: int | None, *, has_driver: bool) -> int:
    """Return the bytes that all workers of a node may use together."""
    if limit_bytes is not None:
        free_bytes = min(free_bytes, limit_bytes - (DRIVER_NODE_BYTES if has_driver else RAY_BYTES))
    return max(MIN_WORKER_BYTES, free_bytes)


def read_slurm_limit(core_count: int, gpu_count: int) -> int:
    """Return the job's bytes on this node, or 0 for no limit. Not every site enforces this limit with a cgroup."""
    mebibytes = (
        _read_integer("SLURM_MEM_PER_NODE")
        or _read_integer("SLURM_MEM_PER_GPU") * (_read_integer("SLURM_GPUS_ON_NODE") or gpu_count)
        or _read_integer("SLURM_MEM_PER_CPU") * (_read_integer("SLURM_CPUS_ON_NODE") or core_count)
    )
    return mebibytes * 2**20


def read_cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the limits of this process's cgroup and of its ancestors. Ray reads only that of the root cgroup."""
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount, file_name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, file_name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        cgroup = Path(name.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            if (text := _read_text(mount / ancestor / file_name)).isdecimal():
                yield int(text)


def _read_integer(variable_name: str) -> int:
    text = os.environ.get(variable_name, "")
    return int(text) if text.isdecimal() else 0


def _read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
