"""A fake CUDA graph for the CPU. A replay reruns the recorded operators on the same memory, and no Python code."""

import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainables.training.capture_check import SYNC_WARNING


class KernelRecorder(TorchDispatchMode):
    """Records each operator call, and warns about those that would synchronize a GPU."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in func.tags or func is torch.ops.aten.nonzero.default:
            warnings.warn(SYNC_WARNING, stacklevel=1)
        self.calls.append((func, args, kwargs or {}, result := func(*args, **kwargs or {})))
        return result


class FakeCudaGraph:
    def __init__(self, pool):
        pass

    def run_eagerly(self, function):
        with KernelRecorder():
            return function()

    def capture_kernels(self, function):
        with KernelRecorder() as self.kernels:
            return function()

    @torch.no_grad()
    def replay_kernels(self):
        for func, args, kwargs, result in self.kernels.calls:
            if func.is_view or func.namespace != "aten" or torch.Tag.inplace_view in func.tags:
                continue
            for recorded, computed in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if recorded is not None and recorded.data_ptr() != computed.data_ptr():
                    recorded.data.copy_(computed)
