"""Batch norm that treats each view of a batch as a separate batch, with PyTorch's layers or a fused kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from trainables.kernels import cpu_batch_norm
from trainables.kernels.validation import compute_relative_error, is_kernel_valid

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
KERNEL_MAX_ELEMENTS = 2**30  # the kernels compute offsets in int32
CPU_KERNEL_DTYPES = (torch.float32, torch.float64)  # in 16 bits, PyTorch's layers are faster
CPU_KERNEL_MIN_ELEMENTS = 2**20  # a smaller input stays in the cache, and PyTorch's layers need fewer calls


@dataclass
class NormOptions:
    """State that all batch norm layers of one backbone share."""

    view_count: int = 1
    is_fused: bool = False  # whether the Triton kernels are enabled


def convert_to_view_norm(network: nn.Module, options: NormOptions) -> None:
    """Replace the `forward` of each batch norm layer. Classes and the state dict do not change."""
    for layer in network.modules():
        if isinstance(layer, _BatchNorm):
            layer.forward = partial(_forward_layer, layer, options)  # type: ignore[method-assign]


def apply_norm_and_relu(
    layer: Any, options: NormOptions, x: Tensor, residual: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return relu(layer(x) + residual) twice.

    The next residual block reads one tensor in each branch. The backward kernel then adds their gradients itself,
    which saves autograd a pass over memory. Without `residual`, use only the first.
    """
    if _can_fuse(layer, options, x, residual is not None):
        return _apply_fused(layer, options, x, residual, has_relu=True)
    if not (layer.training or torch.is_grad_enabled()) and _can_use_cpu_kernel(layer, x):
        y = cpu_batch_norm.launch_inference(layer, x, None if residual is None else _to_channels_last(residual))
        return y, y
    y = layer(x)
    y = (y if residual is None else y.add_(residual)).relu_()
    return y, y


def apply_after_norm_and_relu(
    next_layer: Callable[[Tensor], Tensor], layer: Any, options: NormOptions, x: Tensor
) -> Tensor:
    """Return next_layer(relu(layer(x))).

    With the CPU kernel, `next_layer` does not save its input, which the backward pass recomputes from `x`. That is
    one elementwise pass, and saves a sixth of a ResNet-50's activations.
    """
    y = apply_norm_and_relu(layer, options, x)[0]
    norm_context: Any = y.grad_fn
    if getattr(norm_context, "kernels", None) is not cpu_batch_norm:
        return next_layer(y)
    address = y.untyped_storage().data_ptr()  # the hooks outlive this call, so they must not reference `y`

    def pack_tensor(tensor: Tensor) -> Any:
        if tensor.untyped_storage().data_ptr() != address:
            return tensor.detach()
        return tensor.shape, tensor.stride(), tensor.storage_offset()

    @torch.no_grad()
    def unpack_tensor(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        norm_input, _, statistics, weight, bias = norm_context.saved_tensors
        return cpu_batch_norm.recompute_output(norm_input, statistics, weight, bias).as_strided(*packed)

    with torch.autograd.graph.saved_tensors_hooks(pack_tensor, unpack_tensor):
        return next_layer(y)


def _forward_layer(layer: Any, options: NormOptions, x: Tensor) -> Tensor:
    # timm's subclass ends with dropout and an activation. It is matched by name, because importing timm is slow.
    has_activation = (type(layer).__module__, type(layer).__name__) == ("timm.layers.norm_act", "BatchNormAct2d")
    is_supported = has_activation or type(layer) in (nn.BatchNorm1d, nn.BatchNorm2d)
    if not is_supported or not _can_fuse(layer, options, x, has_residual=False):
        return _apply_per_view(partial(type(layer).forward, layer), x, options.view_count)
    y = _apply_fused(layer, options, x, None, has_relu=False)[0]
    return layer.act(layer.drop(y)) if has_activation else y


def _apply_per_view(function: Callable[[Tensor], Tensor], x: Tensor, view_count: int) -> Tensor:
    return function(x) if view_count == 1 else torch.cat([function(view) for view in x.chunk(view_count)])


def _can_fuse(layer: Any, options: NormOptions, x: Tensor, has_residual: bool) -> bool:
    view_count = options.view_count
    if not (layer.training and layer.momentum and _is_standard_call(layer, x)):
        return False
    if len(x) % view_count or x.numel() <= view_count * x.shape[1]:
        return False
    if not options.is_fused:
        return _can_use_cpu_kernel(layer, x)
    if x.dtype not in KERNEL_DTYPES or x.numel() > KERNEL_MAX_ELEMENTS:
        return False
    return is_kernel_valid(
        ("batch norm", tuple(x.shape), x.dtype, view_count, has_residual),
        partial(_measure_kernel_error, x, options, has_residual),
    )


def _is_standard_call(layer: Any, x: Tensor) -> bool:
    has_state = layer.affine and layer.track_running_stats and layer.running_mean is not None
    return bool(has_state and x.dim() in (2, 4) and x.shape[1] == layer.num_features)


def _can_use_cpu_kernel(layer: Any, x: Tensor) -> bool:
    if not (x.is_cpu and x.dtype in CPU_KERNEL_DTYPES and x.numel() >= CPU_KERNEL_MIN_ELEMENTS):
        return False
    return x.is_contiguous(memory_format=torch.channels_last) and _is_standard_call(layer, x)


def _apply_fused(
    layer: Any, options: NormOptions, x: Tensor, residual: Tensor | None, *, has_relu: bool
) -> tuple[Tensor, Tensor]:
    residual = None if residual is None else _to_channels_last(residual)
    inputs = _to_channels_last(x), residual, layer.weight, layer.bias
    outputs = _FusedNorm.apply(*inputs, layer, options, has_relu)
    return outputs[0], outputs[-1]


def _to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last if x.dim() == 4 else torch.contiguous_format)


def _get_kernels(options: NormOptions) -> ModuleType:
    if not options.is_fused:
        return cpu_batch_norm
    import trainables.kernels.batch_norm as batch_norm  # it imports Triton, which may be missing

    return batch_norm


class _FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, layer: Any,
        options: NormOptions, has_relu: bool,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        ctx.kernels = _get_kernels(options)
        y, statistics = ctx.kernels.launch_forward(layer, x, residual, options.view_count, has_relu)
        ctx.save_for_backward(x, None if residual is None else y, statistics, weight, bias)
        ctx.has_relu, ctx.eps = has_relu, layer.eps
        ctx.set_materialize_grads(False)
        return (y,) if residual is None else (y, y.detach())

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        x, y, statistics, weight, bias = ctx.saved_tensors
        gradients = [_to_channels_last(gradient) for gradient in output_gradients if gradient is not None]
        if not gradients:
            return (None,) * 7
        if not torch.is_grad_enabled():
            input_gradients = ctx.kernels.launch_backward(x, y, gradients, statistics, weight, bias, ctx.has_relu)
            return *input_gradients, None, None, None
        # With create_graph=True, the gradients must be differentiable, so they come from PyTorch's operations.
        inputs = [tensor if tensor.requires_grad else tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
        normalize = partial(F.batch_norm, running_mean=None, running_var=None, weight=inputs[1], bias=inputs[2])
        normalized = _apply_per_view(partial(normalize, training=True, eps=ctx.eps), inputs[0], statistics.shape[1])
        gradient = torch.stack(gradients).sum(0)
        if ctx.has_relu:
            gradient = gradient * ((normalized if y is None else y) > 0)
        dx, d_weight, d_bias = torch.autograd.grad(normalized, inputs, gradient, create_graph=True)
        return dx, None if y is None else gradient, d_weight, d_bias, None, None, None


@torch.enable_grad()
def _measure_kernel_error(example: Tensor, options: NormOptions, has_residual: bool) -> float:
    """Compare the output, gradients and running statistics with float32 layers, on noise of the example's shape."""
    generator = torch.Generator(example.device).manual_seed(0)
    x, residual, dy = (torch.empty_like(example).normal_(generator=generator) for _ in range(3))
    results = []
    for is_fused in (True, False):
        layer = (nn.BatchNorm2d if x.dim() == 4 else nn.BatchNorm1d)(x.shape[1], device=x.device)
        inputs = [(tensor if is_fused else tensor.float()).detach().requires_grad_() for tensor in (x, residual)]
        if is_fused:
            y = _apply_fused(layer, options, inputs[0], inputs[1] if has_residual else None, has_relu=True)[0]
            is_active = y > 0  # shared, because rounding decides the derivative of the ReLU near zero
            output = y
        else:
            y = _apply_per_view(layer, inputs[0], options.view_count)
            if has_residual:
                y = y + inputs[1]
            output, dy = y.relu(), dy.float() * is_active
        used_inputs = inputs if has_residual else inputs[:1]
        gradients = torch.autograd.grad(y, [*used_inputs, *layer.parameters()], dy)
        results.append([output.detach(), *gradients, *layer.buffers()])
    return compute_relative_error(*results)
