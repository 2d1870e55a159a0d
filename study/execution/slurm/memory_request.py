"""The host memory that a SLURM job requests per node."""

import math

from rich.filesize import decimal

from study.execution.host_memory import DRIVER_NODE_BYTES
from study.execution.placement import MAX_OVERESTIMATE_FACTOR, estimate_worker_memory
from study.execution.resources import DEFAULT_RUNS_PER_GPU
from study.execution.slurm.job_options import JobResources, parse_node_memory
from study.planning.plan import Plan
from trainables.errors import InputError

# Most nodes have this much. A larger request could be rejected, or wait for a node with more memory.
TYPICAL_BYTES_PER_CORE = 4 * 2**30
HEADROOM_FACTOR = 1.25  # for the driver's scoring and report, and for the page cache


def resolve_memory_request(resources: JobResources, plan: Plan | None) -> tuple[str, str] | None:
    """Return the name and value of sbatch's memory option, or None to omit it.

    By default, the request is the estimate for a worker on every GPU or core, up to `TYPICAL_BYTES_PER_CORE`, and at
    least that for one run. `plan` is None if the data is not on this machine.
    """
    if resources.uses_site_memory:
        return None
    typical_bytes = resources.cpus * TYPICAL_BYTES_PER_CORE
    if plan is None:
        return resources.memory or ("mem", _format_size(typical_bytes))
    memory = estimate_worker_memory(plan, uses_gpu=bool(resources.gpus))
    one_run_bytes = memory.compute_bytes(1)
    if resources.memory:
        if 0 < parse_node_memory(resources) < DRIVER_NODE_BYTES + one_run_bytes / MAX_OVERESTIMATE_FACTOR:
            raise InputError(
                f"--{resources.memory[0]} is {resources.memory[1]}, but a run may need {decimal(one_run_bytes)}, and "
                f"the driver and Ray {decimal(DRIVER_NODE_BYTES)}; pass --mem "
                f"{_format_size(DRIVER_NODE_BYTES + one_run_bytes)} or more, or omit it"
            )
        return resources.memory
    worker_bytes = resources.gpus * memory.compute_bytes(DEFAULT_RUNS_PER_GPU) or resources.cpus * one_run_bytes
    full_bytes = HEADROOM_FACTOR * (DRIVER_NODE_BYTES + worker_bytes) + _estimate_image_bytes(plan)
    return "mem", _format_size(max(min(full_bytes, typical_bytes), DRIVER_NODE_BYTES + one_run_bytes))


def _estimate_image_bytes(plan: Plan) -> int:
    """Return the size of the largest run's images. They are memory-mapped, and count against the job's limit."""
    return max(
        sum(map(len, task.subsets)) * 3 * spec.settings.stored_size**2 for task, spec in plan.list_boundary_runs()
    )


def _format_size(byte_count: float) -> str:
    return f"{math.ceil(byte_count / 2**30)}G"
