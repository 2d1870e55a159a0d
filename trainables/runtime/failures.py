"""The classification of the exceptions that end a run, which decides whether the driver retries it."""

import re
from enum import Enum, auto

import torch

from trainables.errors import is_disk_full
from trainables.storage.job_files import NodeError


class FailureKind(Enum):
    """The cause of a `failed` result."""

    RUN = auto()
    GPU_OUT_OF_MEMORY = auto()
    GPU = auto()  # CUDA and its libraries do not always report a lack of memory as such

    @property
    def is_gpu_error(self) -> bool:
        return self is not FailureKind.RUN


def classify_failure(error: BaseException) -> FailureKind:
    if isinstance(error, torch.OutOfMemoryError):
        return FailureKind.GPU_OUT_OF_MEMORY
    # torch has no exception types for the errors of cuDNN and cuBLAS, nor for allocations outside its own allocator.
    if isinstance(error, RuntimeError):
        summary = str(error).partition("\n")[0]
        if re.search("out of memory|ALLOC_FAILED", summary):
            return FailureKind.GPU_OUT_OF_MEMORY
        if re.search("CUDA|cuDNN|CUDNN|CUBLAS|find an engine", summary):
            return FailureKind.GPU
    return FailureKind.RUN


def describe_node_error(error: BaseException) -> str | None:
    """Return a message if `error` belongs to this node, so that the run could succeed on another."""
    if isinstance(error, NodeError):
        return str(error)
    if isinstance(error, OSError) and is_disk_full(error):
        return f"its disk is full ({error})"
    return None
