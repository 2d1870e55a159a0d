"""Selecting and configuring the training device and its precision, and uploading arrays to it."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from trainables.errors import InputError
from trainables.settings import Precision
from trainables.storage.array_dict import ArrayDict

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

# CUDA maps streams onto 8 hardware queues by default, and streams in one queue wait for each other. It reads this
# variable when it initializes.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


@dataclass(frozen=True)
class DeviceConfig:
    """The device that a run trains on, its precision, and the optimizations that are enabled."""

    device: torch.device
    dtype: torch.dtype = torch.float32  # of the backbone
    uses_cuda_graphs: bool = False  # whether steps are replayed from CUDA graphs
    uses_fused_kernels: bool = False  # whether the Triton kernels may replace PyTorch's operations

    def select_precision(self, precision: Precision) -> Self:
        """Apply a run's `precision` setting. `auto` keeps the type that `configure_device` selected."""
        return self if precision == "auto" else replace(self, dtype=DTYPES[precision])

    def enable_autocast(self) -> torch.autocast:
        device_type = "cuda" if self.device.type == "cuda" else "cpu"
        is_enabled = self.dtype != torch.float32
        return torch.autocast(device_type, self.dtype if is_enabled else None, enabled=is_enabled)

    @contextmanager
    def allow_tf32(self) -> Iterator[None]:
        """Enable TF32 for float32 matrix products if the backbone runs in 16 bits, which is no more precise."""
        if self.device.type != "cuda" or self.dtype == torch.float32:
            yield
            return
        # Reading `allow_tf32` raises once `fp32_precision` alone was set, and setting `allow_tf32` sets both.
        matmul = torch.backends.cuda.matmul
        was_allowed, matmul.allow_tf32 = matmul.fp32_precision == "tf32", True
        try:
            yield
        finally:
            matmul.allow_tf32 = was_allowed

    def describe_location(self) -> str:
        """Return the host name, and the GPU that is assigned to this process."""
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        return platform.node() + (f", GPU {visible_devices}" if visible_devices else "")

    def describe_environment(self) -> dict[str, str]:
        """Return the device name, precision and versions, which a run records but does not hash."""
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        else:
            name = f"CPU ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
        return {
            "device": name,
            "precision": str(self.dtype).removeprefix("torch."),
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        }


def configure_device(thread_count: int = 1) -> DeviceConfig:
    """Configure this process to train on its GPU, or else on the CPU, at the fastest precision that is not emulated."""
    # One thread for each run gives the best throughput, and a summation order that is independent of the load.
    torch.set_num_threads(thread_count)
    if not torch.cuda.is_available():
        capabilities = torch.cpu.get_capabilities()
        has_bfloat16 = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
        return DeviceConfig(torch.device("cpu"), torch.bfloat16 if has_bfloat16 else torch.float32)
    _check_gpu_runs_kernels()
    torch.backends.cudnn.benchmark = True
    return DeviceConfig(torch.device("cuda"), _select_gpu_dtype(), uses_cuda_graphs=True, uses_fused_kernels=True)


def _select_gpu_dtype() -> torch.dtype:
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    has_tensor_cores = torch.cuda.get_device_capability() >= (7, 0)
    return torch.float16 if has_tensor_cores else torch.float32


def _check_gpu_runs_kernels() -> None:
    """Run one kernel, because `torch.cuda.is_available()` is also True for a GPU that torch has no kernels for."""
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        if "no kernel image" not in cause:
            raise InputError(
                f"{platform.node()} cannot run a CUDA kernel ({cause}); check with nvidia-smi that no other process "
                "is using the GPU, or pass --gpus 0"
            ) from error
        major, minor = torch.cuda.get_device_capability()
        build = "the CUDA 12.6 build (+cu126)" if (major, minor) < (7, 5) else "a build for a later CUDA version"
        raise InputError(
            f"{platform.node()} has a {torch.cuda.get_device_name()} (sm_{major}{minor}), but torch "
            f"{torch.__version__} has kernels only for {', '.join(torch.cuda.get_arch_list())}; install {build} "
            "of torch and torchvision, or pass --gpus 0"
        ) from error


@contextmanager
def disable_autotuning() -> Iterator[None]:
    """Disable cuDNN autotuning, for shapes that occur only a few times. It takes seconds, and all free memory."""
    was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled


def upload_array(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy to the device without waiting for the kernels that are queued on it."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def upload_arrays(arrays: ArrayDict, device: torch.device) -> dict[str, Tensor]:
    return {name: upload_array(array, device) for name, array in arrays.items()}


def check_gpu_is_visible() -> None:
    """Raise InputError if a machine with an NVIDIA GPU would train on its CPU."""
    if not torch.cuda.is_available() and Path("/dev/nvidiactl").exists():
        raise InputError(
            f"{platform.node()} has an NVIDIA device, but torch.cuda.is_available() is False with torch "
            f"{torch.__version__}; install a CUDA build that matches the driver, or pass --gpus 0"
        )
