"""Compile each kernel variant that a ResNet step launches, for the given architectures, with no GPU."""

import inspect
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from trainables.kernels import batch_norm, strong_view

POINTER_TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64", torch.uint8: "*u8"}


class LaunchRecorder:
    """Replaces a kernel, and records the signature of each launch."""

    def __init__(self, kernel, variants):
        self._kernel, self._variants = kernel, variants

    def __getitem__(self, grid):
        return self._record_launch

    def _record_launch(self, *arguments, **options):
        signature, constants = {}, {}
        for (name, parameter), value in zip(
            inspect.signature(self._kernel.fn).parameters.items(), arguments, strict=True
        ):
            if parameter.annotation is triton.language.constexpr:
                signature[name], constants[name] = "constexpr", value
            elif isinstance(value, torch.Tensor):
                signature[name] = POINTER_TYPES[value.dtype]
            else:
                signature[name] = "fp32" if isinstance(value, float) else "i32"
        self._variants[self._kernel.__name__, repr(constants)] = ASTSource(self._kernel, signature, constants), options


def record_variants():
    variants = {}
    for module in (batch_norm, strong_view):
        for name in [name for name in vars(module) if name.endswith("_kernel")]:
            setattr(module, name, LaunchRecorder(getattr(module, name), variants))
    layer = torch.nn.BatchNorm2d(64)
    for image_size in (2, 8, 56):
        x = torch.empty(108, 64, image_size, image_size, dtype=torch.bfloat16)
        for residual in (None, x):
            _, statistics = batch_norm.launch_forward(layer, x, residual, 3, True)
            batch_norm.launch_backward(x, residual, [x], statistics, layer.weight, layer.bias, True)
    strong_view.launch_strong_view(torch.empty(36, 32, 32, 3, dtype=torch.uint8), *torch.empty(3, 108, 3))
    return list(variants.values())


if __name__ == "__main__":
    sources = record_variants()
    for capability in map(int, sys.argv[1:]):
        binaries = [
            triton.compile(source, GPUTarget("cuda", capability, 32), options).asm["cubin"]
            for source, options in sources
        ]
        print(f"sm_{capability}: {len(binaries)} variants")
