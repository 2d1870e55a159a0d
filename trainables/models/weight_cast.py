"""Casting all weights of a network in a few multi-tensor kernels. Autocast launches two kernels for each weight."""

from typing import Any

import torch
from torch import Tensor, nn

from trainables.models.dense_conv import DenseConv
from trainables.models.fast_conv import PointwiseConv, StemConv, WinogradConv

# Exact types: a subclass may compute with its weight in float32 first, as weight standardization does.
_CAST_LAYERS = (nn.Conv2d, nn.Linear, DenseConv, PointwiseConv, StemConv, WinogradConv)


def forward_with_cast_weights(network: nn.Module, images: Tensor, dtype: torch.dtype) -> Tensor:
    """Return what `network(images)` returns under autocast to `dtype`."""
    weights = {
        f"{name}.weight": layer.weight
        for name, layer in network.named_modules()
        if type(layer) in _CAST_LAYERS and isinstance(layer.weight, nn.Parameter) and layer.weight.requires_grad
    }
    copies = _CastTensors.apply(dtype, *weights.values()) if weights else ()
    replacements = dict(zip(weights, copies, strict=True))
    features: Tensor = torch.func.functional_call(network, replacements, images, tie_weights=False)
    return features


class _CastTensors(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.input_dtype = tensors[0].dtype
        ctx.set_materialize_grads(False)  # a weight with no gradient gets no weight decay
        copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
        torch._foreach_copy_(copies, list(tensors))
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        defined = [gradient for gradient in gradients if gradient is not None]
        copies = iter(_CastTensors.apply(ctx.input_dtype, *defined) if defined else ())
        return None, *(None if gradient is None else next(copies) for gradient in gradients)
