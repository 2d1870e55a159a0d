"""Per-view batch norm with an optional residual add and ReLU, for channels-last feature maps on a CPU.

These operations are limited by memory bandwidth. All of them are therefore applied to one chunk of rows while it is in
the cache, and write directly into the result. The training functions have the interface of `kernels.batch_norm`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

CHUNK_ELEMENT_COUNT = 2**19


def launch_forward(
    layer: Any, x: Tensor, residual: Tensor | None, view_count: int, has_relu: bool
) -> tuple[Tensor, Tensor]:
    """Return the output and each view's mean and inverse std, and update the running statistics of `layer`."""
    y, statistics = torch.empty_like(x), layer.weight.new_empty((2, view_count, x.shape[1]))
    for view_index, (x_rows, y_rows, residual_rows) in enumerate(_split_views(view_count, x, y, residual)):
        mean, variance = torch.batch_norm_update_stats(x_rows, layer.running_mean, layer.running_var, layer.momentum)
        statistics[0, view_index], statistics[1, view_index] = mean, (variance + layer.eps).rsqrt()
        scale, shift = _compute_affine(layer.weight, layer.bias, *statistics[:, view_index])
        _normalize_rows(x_rows, y_rows, residual_rows, scale, shift, has_relu)
    layer.num_batches_tracked += view_count
    return y, statistics


def recompute_output(x: Tensor, statistics: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return the output of `launch_forward` with a ReLU and no residual, from the statistics that it returned."""
    y = torch.empty_like(x)
    for view_index, (x_rows, y_rows) in enumerate(_split_views(statistics.shape[1], x, y)):
        _normalize_rows(x_rows, y_rows, None, *_compute_affine(weight, bias, *statistics[:, view_index]), has_relu=True)
    return y


def launch_inference(layer: Any, x: Tensor, residual: Tensor | None) -> Tensor:
    """Return relu(layer(x) + residual) with the running statistics of `layer`. It is not differentiable."""
    y, inverse_std = torch.empty_like(x), (layer.running_var + layer.eps).rsqrt()
    scale, shift = _compute_affine(layer.weight, layer.bias, layer.running_mean, inverse_std)
    x_rows, y_rows, residual_rows = next(_split_views(1, x, y, residual))
    _normalize_rows(x_rows, y_rows, residual_rows, scale, shift, has_relu=True)
    return y


def launch_backward(
    x: Tensor, y: Tensor | None, output_gradients: list[Tensor], statistics: Tensor, weight: Tensor, bias: Tensor,
    has_relu: bool,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:  # fmt: skip
    """Return the gradients of `x`, the residual, `weight` and `bias`.

    `y` is the output if there was a residual, and otherwise None. With a residual, `output_gradients` may have two
    tensors, which are added.
    """
    dx, totals = torch.empty_like(x), torch.zeros_like(statistics)
    d_residual = None if y is None else torch.empty_like(x)
    # The gradient of the normalized input. Without a residual, `dx` contains it until the second pass.
    d_normalized = (dx if y is None else d_residual) if has_relu else output_gradients[0]
    views = _split_views(statistics.shape[1], x, dx, d_normalized, y, *output_gradients)
    for view_index, rows in enumerate(views):
        mean, inverse_std = statistics[:, view_index]
        scale, shift = _compute_affine(weight, bias, mean, inverse_std)
        (d_weight, d_bias), chunks = totals[:, view_index], _split_chunks(*rows)
        for x_chunk, _, gradient, y_chunk, dy, *other_dy in chunks:
            if has_relu:
                activation = torch.addcmul(shift, x_chunk, scale) if y_chunk is None else y_chunk
                dy_total = torch.add(dy, other_dy[0], out=gradient) if other_dy else dy
                torch.ops.aten.threshold_backward.grad_input(dy_total, activation, 0, grad_input=gradient)
            _, chunk_d_weight, chunk_d_bias = torch.ops.aten.native_batch_norm_backward.default(
                gradient, x_chunk, weight, None, None, mean, inverse_std, True, 0.0, [False, True, True]
            )
            d_weight += chunk_d_weight
            d_bias += chunk_d_bias
        slope = scale * inverse_std * d_weight / -len(rows[0])
        intercept = scale * d_bias / -len(rows[0]) - mean * slope
        for x_chunk, dx_chunk, gradient, *_ in reversed(chunks):  # the last chunks are still in the cache
            torch.addcmul(torch.addcmul(intercept, x_chunk, slope), gradient, scale, out=dx_chunk)
    d_weight, d_bias = totals.sum(1)
    return dx, d_residual, d_weight, d_bias


def _compute_affine(weight: Tensor, bias: Tensor, mean: Tensor, inverse_std: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale and shift that normalize each channel."""
    scale = weight * inverse_std
    return scale, bias - mean * scale


def _normalize_rows(
    x: Tensor, y: Tensor, residual: Tensor | None, scale: Tensor, shift: Tensor, has_relu: bool
) -> None:
    for x_chunk, y_chunk, residual_chunk in _split_chunks(x, y, residual):
        torch.addcmul(shift, x_chunk, scale, out=y_chunk)
        if residual_chunk is not None:
            y_chunk.add_(residual_chunk)
        if has_relu:
            y_chunk.relu_()


def _split_views(view_count: int, *tensors: Tensor | None) -> Iterator[tuple[Any, ...]]:
    """Yield each view's part of every tensor, as pixels × channels. None stays None."""
    parts = (
        [None] * view_count if tensor is None else tensor.permute(0, 2, 3, 1).view(view_count, -1, tensor.shape[1])
        for tensor in tensors
    )
    return zip(*parts, strict=True)


def _split_chunks(first: Tensor, *others: Tensor | None) -> list[tuple[Any, ...]]:
    """Return the corresponding chunks of rows of every tensor. None stays None."""
    row_count = max(1, CHUNK_ELEMENT_COUNT // first.shape[1])
    chunks = first.split(row_count)
    parts = ([None] * len(chunks) if tensor is None else tensor.split(row_count) for tensor in others)
    return list(zip(chunks, *parts, strict=True))
