"""Starts a local Ray instance, or joins a cluster, with safe settings. No other module may call `ray.init`.

By default, a local Ray instance listens on a routable address, where anyone who connects can run code, and its API
server contacts cloud metadata addresses even when usage statistics are disabled.
"""

import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import chdir, contextmanager
from functools import cache, partial
from pathlib import Path

from study.execution.cluster.address import has_auth_token
from study.execution.host_memory import MEMORY_LIMIT_RESOURCE, compute_worker_memory, read_memory_limit
from study.execution.ray_processes import create_launcher_thread, kill_node
from trainables.errors import InputError
from trainables.runtime.process import get_worker_environment
from trainables.storage.job_files import CHUNK_BYTES

COMMON_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # a call after `ray.shutdown` would start Ray with its default settings
    "TUNE_DISABLE_AUTO_INIT": "1",
    # Ray then sends file chunks directly between processes, which takes 40% less CPU time than its object store.
    "RAY_max_direct_call_object_size": str(2 * CHUNK_BYTES),
}
# Despite its name, this variable also makes Ray use the loopback address on Linux.
LOOPBACK_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
MAX_TEMPORARY_PATH_BYTES = 20  # about 85 bytes are appended, and a Unix socket path is limited to 107
WORKER_PROCESS_BYTES = 10**9  # an upper bound for a worker that has only imported torch
OBJECT_STORE_BYTES = 100 * 2**20  # small, because files are transferred in chunks
PACKAGE_PARENT = Path(__file__).resolve().parents[2]
# These modules must not initialize CUDA, because Ray sets a worker's CUDA_VISIBLE_DEVICES later.
CPU_PRELOADED_MODULES = ("trainables.runtime.preload",)
GPU_PRELOADED_MODULES = (*CPU_PRELOADED_MODULES, "timm")
# `ray.init` makes many system calls. With Python's default of 5 ms, it would wait that long after each of them for the
# main thread, which is importing torch.
THREAD_SWITCH_SECONDS = 0.0002


@cache
def set_ray_environment(address: str | None) -> None:
    """Set Ray's environment variables for the cluster at `address`, or for a local instance if it is None.

    Call this before anything imports Ray, including a user-defined method.
    """
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before its environment was set, so it cannot be started safely")
    if address is None:
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # it would replace the driver's SIGTERM handler
    elif address == "local" or "://" in address:
        raise InputError(f"--address is {address}, but it must be the HOST:PORT of a cluster's head node, or auto")
    os.environ.update(COMMON_ENVIRONMENT | get_worker_environment())
    if address is None or address.startswith(("127.", "localhost:")):
        os.environ.update(LOOPBACK_ENVIRONMENT)
    if has_auth_token():
        os.environ["RAY_AUTH_MODE"] = "token"
    _translate_rocr_devices()


def _translate_rocr_devices() -> None:
    """SLURM selects AMD GPUs with ROCR_VISIBLE_DEVICES, but Ray raises unless HIP_VISIBLE_DEVICES is also set.

    HIP's indices refer to the devices that ROCR_VISIBLE_DEVICES has selected, so they start at 0.
    """
    if (devices := os.environ.get("ROCR_VISIBLE_DEVICES")) is not None:
        device_count = 0 if devices in ("", "NoDevFiles") else len(devices.split(","))
        os.environ.setdefault("HIP_VISIBLE_DEVICES", ",".join(map(str, range(device_count))))


def import_ray(address: str | None) -> None:
    """Set Ray's environment, import Ray, and disable the API server of every node that this process starts."""
    set_ray_environment(address)
    import ray
    from ray._private.node import Node

    if not hasattr(Node, "start_api_server"):
        raise RuntimeError(f"Ray {ray.__version__} has moved Node.start_api_server, so it cannot be started safely")
    Node.start_api_server = lambda *_args, **_options: None  # type: ignore[method-assign]


def measure_memory_resources(core_count: int, gpu_count: int, *, has_driver: bool) -> tuple[int, dict[str, float]]:
    """Return the `memory` resource and the custom resources of a new node. Call `import_ray` first."""
    from ray._private.utils import estimate_available_memory

    limit_bytes = read_memory_limit(core_count, gpu_count)
    free_bytes = estimate_available_memory() - OBJECT_STORE_BYTES
    custom_resources: dict[str, float] = {MEMORY_LIMIT_RESOURCE: limit_bytes} if limit_bytes else {}
    return compute_worker_memory(free_bytes, limit_bytes, has_driver=has_driver), custom_resources


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Yield a temporary directory for Ray's files. Ray makes it world-writable, so its parent has mode 0700.

    Inside the context, the working directory is `PACKAGE_PARENT`. Workers on every node import from the driver's
    working directory, so this keeps them from importing another user's files or the user's `study.py`.
    """
    parent = tempfile.gettempdir() if len(tempfile.gettempdirb()) <= MAX_TEMPORARY_PATH_BYTES else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="uda", dir=parent, ignore_cleanup_errors=True) as private_directory,
        chdir(PACKAGE_PARENT),
    ):
        (directory := Path(private_directory, "ray")).mkdir()
        yield directory


@contextmanager
def start_local_ray(core_count: int, gpu_count: int, min_job_count: int = 0) -> Iterator[Callable[[], Path]]:
    """Start Ray in a background thread. Yield a function that waits for it and returns its scratch directory.

    Ray prestarts one idle process per core, and these become the workers. They import the training code at once if all
    of them will be used: on GPUs, or if `min_job_count` and the memory suffice for a worker on every core.
    """
    import_ray(None)
    import ray

    memory, custom_resources = measure_memory_resources(core_count, gpu_count, has_driver=True)
    if gpu_count:
        core_count = gpu_count
        _enable_preloading(GPU_PRELOADED_MODULES)
    elif core_count <= min(min_job_count, memory // WORKER_PROCESS_BYTES):
        _enable_preloading(CPU_PRELOADED_MODULES)
    # By default, Ray kills the idle processes for which no core is free, and a new worker first reserves its core.
    os.environ["RAY_num_workers_soft_limit"] = str(core_count)  # noqa: SIM112
    # The processes of the autoscaler and of log forwarding have no work here, and would delay the workers' imports.
    for name in ("start_monitor", "start_log_monitor"):
        setattr(ray._private.node.Node, name, lambda _node: None)
    switch_seconds = sys.getswitchinterval()
    sys.setswitchinterval(THREAD_SWITCH_SECONDS)
    with create_scratch_directory() as directory, create_launcher_thread() as thread_pool:
        init_future = thread_pool.submit(
            ray.init,
            address="local",
            include_dashboard=False,
            num_cpus=core_count,
            num_gpus=gpu_count,
            resources=custom_resources,
            object_store_memory=OBJECT_STORE_BYTES,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _memory=memory,
            _temp_dir=str(directory),
        )

        init_future.add_done_callback(lambda _: sys.setswitchinterval(switch_seconds))

        def wait_until_started() -> Path:
            init_future.result()
            return directory

        try:
            yield wait_until_started
        finally:
            wait([init_future])
            if node := ray._private.worker._global_node:
                node.kill_all_processes = partial(kill_node, node)
            ray.shutdown()


def _enable_preloading(module_names: tuple[str, ...]) -> None:
    os.environ.setdefault("RAY_preload_python_modules", ",".join(module_names))
    if (PACKAGE_PARENT / "pyproject.toml").exists():  # Ray adds a checkout to `sys.path` only after preloading
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PACKAGE_PARENT), os.environ.get("PYTHONPATH")]))


@contextmanager
def join_ray_cluster(address: str) -> Iterator[Path]:
    """Connect to a running cluster, and yield a scratch directory.

    This machine must be one of the cluster's nodes. Ray reads the token from its environment variables.
    """
    import_ray(address)
    import ray

    with create_scratch_directory() as directory:
        try:
            try:
                ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
            except (ray.exceptions.RayError, OSError, RuntimeError, ValueError) as error:
                raise InputError(
                    f"could not join the Ray cluster at {address}: {str(error).strip().splitlines()[0][:200]}\n"
                    "Run this command on one of its nodes, with its token in RAY_AUTH_TOKEN."
                ) from error
            yield directory
        finally:
            ray.shutdown()
