"""The executor interface, and its Ray implementation. It imports little, so that Ray can start during other imports."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from study.execution.cluster.address import is_authentication_disabled, resolve_cluster_address
from study.execution.cluster.status import ProgressCallback
from study.execution.local_ray import join_ray_cluster, set_ray_environment, start_local_ray
from study.execution.resources import ResourceOptions
from study.execution.signals import install_interrupt_handlers
from trainables.runtime.process import count_usable_cores, hide_gpus
from trainables.storage.cache import get_cache_directory

if TYPE_CHECKING:
    from study.scheduling.driver import Driver

# Runs a driver's jobs.
RunJobs = Callable[["Driver", ProgressCallback], None]
# Entered only if there are jobs. It may then start its workers while the cache is populated.
Executor = AbstractContextManager[RunJobs]
GPU_DEVICE_PATHS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # of NVIDIA, AMD and WSL


@contextmanager
def create_ray_executor(
    resource_options: ResourceOptions, log: Callable[[str], None], *, is_new_study: bool, min_run_count: int
) -> Iterator[Executor]:
    """With `is_new_study`, a local Ray starts now, while the data is read: a valid new study has jobs."""
    resource_options = replace(resource_options, address=resolve_cluster_address(resource_options.address, log))
    set_ray_environment(resource_options.address)
    # The paths become absolute, because the working directory changes while Ray runs.
    os.environ["STUDY_CACHE"] = str(get_cache_directory())
    for name in os.environ.keys() & {"HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"}:
        os.environ[name] = str(Path(os.environ[name]).expanduser().absolute())
    if resource_options.gpus == 0:
        hide_gpus()  # for the features that the driver computes
    gpu_count = 0 if resource_options.address else resource_options.resolve_gpu_count(count_local_gpus())
    ray_stack = ExitStack()

    def join_cluster(address: str) -> Path:
        scratch_directory = ray_stack.enter_context(join_ray_cluster(address))
        from study.execution.cluster.node_monitor import describe_cluster

        log(f"Joined {describe_cluster()}.")
        if is_authentication_disabled():
            log("This cluster requires no token, so anyone who can connect to it can run code and change this study.")
        return scratch_directory

    @cache
    def start_ray() -> Callable[[], Path]:
        if address := resource_options.address:
            return lambda: join_cluster(address)
        core_count = min(count_usable_cores(), resource_options.workers or sys.maxsize)
        return ray_stack.enter_context(start_local_ray(core_count, gpu_count, min_run_count))

    def run_jobs(driver: "Driver", on_change: ProgressCallback) -> None:
        scratch_directory = start_ray()()
        from study.execution import tune_executor

        install_interrupt_handlers()  # again, because Ray has replaced them
        tune_executor.run_jobs(driver, resource_options, scratch_directory, on_change, log)

    @contextmanager
    def enter_executor() -> Iterator[RunJobs]:
        with ray_stack:
            start_ray()
            yield run_jobs

    with ray_stack:
        if is_new_study and not resource_options.address:
            start_ray()
        yield enter_executor()


def count_local_gpus() -> int:
    """Return `torch.cuda.device_count()`. Without any GPU driver it is 0, and Ray can start before torch's import."""
    if "torch" not in sys.modules and not _has_gpu_driver():
        return 0
    import torch

    return torch.cuda.device_count()


def _has_gpu_driver() -> bool:
    with suppress(OSError):  # NVIDIA's library creates the device files when it is first used
        return bool(ctypes.CDLL("libcuda.so.1"))
    return any(map(os.path.exists, GPU_DEVICE_PATHS))
