"""Triton kernels for batch norm with separate statistics for each view, fused with the residual add and ReLU.

The input is channels-last, so it is an array of views × rows × channels. Both passes have three phases:

1. REDUCE sums over a subset of the rows (a split).
2. FINALIZE adds up the splits, and writes the values that exist once for each channel.
3. APPLY writes the elementwise result.

A small input runs all three in one launch. There are no atomic operations, so the results are deterministic.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

# Row counts are over all views. A tile is (elements, channels, warps). They were tuned on an H200.
SMALL_MAX_ROWS, SINGLE_LAUNCH_MAX_ROWS, TWO_LAUNCH_MAX_ROWS = 512, 2048, 32_768
SMALL_TILE, SINGLE_LAUNCH_TILE, TWO_LAUNCH_TILE = (2048, 16, 4), (8192, 16, 8), (2048, 32, 4)
LARGE_FORWARD_TILE, LARGE_BACKWARD_TILE = (4096, 64, 4), (2048, 64, 4)
TWO_LAUNCH_MAX_SPLITS, MIN_ROWS_PER_SPLIT = 32, 400
TARGET_ELEMENT_COUNT = 2**21  # in the tiles of all programs of a launch
_RUNTIME_INTEGERS = ["view_count", "row_count", "split_count", "has_relu", "has_second_gradient"]


@triton.jit
def _get_columns(view_count, channel_count, VIEWS: tl.constexpr, CHANNELS: tl.constexpr):
    views = tl.arange(0, VIEWS)[:, None]
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return views, channels, (views < view_count) & (channels < channel_count)


@triton.jit
def _get_tile(start, stop, stride, column_offsets, is_valid, ROWS: tl.constexpr):
    rows = start + tl.arange(0, ROWS)[:, None, None]
    return rows * stride + column_offsets[None, :, :], (rows < stop) & is_valid[None, :, :]


@triton.jit
def _store_pair(pairs, columns, column_count, is_valid, first, second):
    tl.store(pairs + columns, first, is_valid)
    tl.store(pairs + column_count + columns, second, is_valid)


@triton.jit
def _load_pair(pairs, columns, column_count, is_valid):
    return tl.load(pairs + columns, is_valid, 0.0), tl.load(pairs + column_count + columns, is_valid, 0.0)


@triton.jit
def _sum_splits(partials, columns, column_count, is_valid, split_count, SPLITS: tl.constexpr):
    first = tl.zeros((SPLITS, is_valid.shape[0], is_valid.shape[1]), tl.float32)
    second = tl.zeros_like(first)
    for start in range(0, split_count, SPLITS):
        offsets, mask = _get_tile(start, split_count, 2 * column_count, columns, is_valid, SPLITS)
        first += tl.load(partials + offsets, mask, 0.0)
        second += tl.load(partials + column_count + offsets, mask, 0.0)
    return tl.sum(first, 0), tl.sum(second, 0)


@triton.jit
def _compute_momentum_weights(views, view_count, momentum):
    """Return the weights of the old running average and of each view, after one update for each view in order."""
    old_weight, view_weights = 1.0, tl.zeros(views.shape, tl.float32)
    for view in range(view_count):
        view_weights = tl.where(views == view, momentum, view_weights * (1 - momentum))
        old_weight *= 1 - momentum
    return old_weight, view_weights


@triton.jit(do_not_specialize=_RUNTIME_INTEGERS[:4])
def _forward_kernel(
    x, residual, y, statistics, weight, bias, running_mean, running_var, batch_count, momentum, eps, has_relu,
    partials, view_count, row_count, channel_count, split_count,
    RESIDUAL: tl.constexpr, REDUCE: tl.constexpr, FINALIZE: tl.constexpr, APPLY: tl.constexpr,
    ROWS: tl.constexpr, VIEWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    views, channels, is_valid = _get_columns(view_count, channel_count, VIEWS, CHANNELS)
    columns, column_count = views * channel_count + channels, view_count * channel_count
    first_row = views * row_count * channel_count + channels
    first_start, start_stride = tl.program_id(1) * ROWS, tl.num_programs(1) * ROWS
    # The sums are taken around each view's first row, which avoids cancellation in the variance.
    shift = tl.load(x + first_row, is_valid, 0.0).to(tl.float32)
    gain = tl.load(weight + channels, channels < channel_count, 0.0)
    offset = tl.load(bias + channels, channels < channel_count, 0.0)
    if FINALIZE:  # loaded here, their latency overlaps that of the input
        is_updated = (channels < channel_count) & (tl.program_id(1) == 0)
        old_mean, old_var = tl.load(running_mean + channels, is_updated), tl.load(running_var + channels, is_updated)
        old_count = tl.load(batch_count)
    if REDUCE:
        sums = tl.zeros((ROWS, VIEWS, CHANNELS), tl.float32)
        square_sums = tl.zeros_like(sums)
        for start in range(first_start, row_count, start_stride):
            offsets, mask = _get_tile(start, row_count, channel_count, first_row, is_valid, ROWS)
            values = tl.where(mask, tl.load(x + offsets, mask, 0.0).to(tl.float32) - shift[None, :, :], 0.0)
            sums += values
            square_sums += values * values
        total, square_total = tl.sum(sums, 0), tl.sum(square_sums, 0)
        if not FINALIZE:
            split = partials + tl.program_id(1) * 2 * column_count
            _store_pair(split, columns, column_count, is_valid, total, square_total)
    elif FINALIZE:
        total, square_total = _sum_splits(partials, columns, column_count, is_valid, split_count, ROWS)
    else:
        mean, inverse_std = _load_pair(statistics, columns, column_count, is_valid)
    if FINALIZE:
        shifted_mean, mean_square = total * (1.0 / row_count), square_total * (1.0 / row_count)
        mean, variance = shift + shifted_mean, tl.maximum(mean_square - shifted_mean * shifted_mean, 0.0)
        inverse_std = tl.rsqrt(variance + eps)
    if APPLY:
        scale = inverse_std * gain
        for start in range(first_start, row_count, start_stride):
            offsets, mask = _get_tile(start, row_count, channel_count, first_row, is_valid, ROWS)
            values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
            values = (values - mean[None, :, :]) * scale[None, :, :] + offset[None, :, :]
            if RESIDUAL:
                values += tl.load(residual + offsets, mask, 0.0).to(tl.float32)
            # Unlike tl.maximum, this propagates NaN.
            tl.store(y + offsets, tl.where((has_relu != 0) & (values < 0), 0.0, values), mask)
    if FINALIZE:  # noqa: SIM102 (the outer condition is resolved at compile time)
        if tl.program_id(1) == 0:
            _store_pair(statistics, columns, column_count, is_valid, mean, inverse_std)
            old_weight, view_weights = _compute_momentum_weights(views, view_count, momentum)
            new_mean = tl.sum(view_weights * mean, 0, keep_dims=True)
            new_var = tl.sum(view_weights * variance, 0, keep_dims=True) * (row_count / (row_count - 1))
            tl.debug_barrier()  # several threads load each old value, and one stores the new value
            tl.store(running_mean + channels, old_weight * old_mean + new_mean, is_updated)
            tl.store(running_var + channels, old_weight * old_var + new_var, is_updated)
            tl.store(batch_count, old_count + view_count, tl.program_id(0) == 0)


@triton.jit
def _mask_gradient(gradient, centered, scale, offset, has_relu):
    """Apply the derivative of a ReLU that has no residual. Recomputing its input saves reading its output."""
    return tl.where((has_relu != 0) & (centered * scale[None, :, :] + offset[None, :, :] <= 0), 0.0, gradient)


@triton.jit(do_not_specialize=_RUNTIME_INTEGERS)
def _backward_kernel(
    x, y, dy, second_dy, dx, d_residual, statistics, weight, bias, d_weight, d_bias, totals,
    has_relu, has_second_gradient, partials, view_count, row_count, channel_count, split_count,
    RESIDUAL: tl.constexpr, REDUCE: tl.constexpr, FINALIZE: tl.constexpr, APPLY: tl.constexpr,
    ROWS: tl.constexpr, VIEWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    views, channels, is_valid = _get_columns(view_count, channel_count, VIEWS, CHANNELS)
    columns, column_count = views * channel_count + channels, view_count * channel_count
    first_row = views * row_count * channel_count + channels
    first_start, start_stride = tl.program_id(1) * ROWS, tl.num_programs(1) * ROWS
    mean, inverse_std = _load_pair(statistics, columns, column_count, is_valid)
    scale = inverse_std * tl.load(weight + channels, channels < channel_count, 0.0)
    offset = tl.load(bias + channels, channels < channel_count, 0.0)
    if REDUCE:
        sums = tl.zeros((ROWS, VIEWS, CHANNELS), tl.float32)
        product_sums = tl.zeros_like(sums)
        for start in range(first_start, row_count, start_stride):
            offsets, mask = _get_tile(start, row_count, channel_count, first_row, is_valid, ROWS)
            centered = tl.load(x + offsets, mask, 0.0).to(tl.float32) - mean[None, :, :]
            gradient = tl.load(dy + offsets, mask, 0.0).to(tl.float32)
            if RESIDUAL:
                gradient += tl.load(second_dy + offsets, mask & (has_second_gradient != 0), 0.0).to(tl.float32)
                gradient = tl.where((has_relu != 0) & (tl.load(y + offsets, mask, 0.0) <= 0), 0.0, gradient)
                tl.store(d_residual + offsets, gradient, mask)
            else:
                gradient = _mask_gradient(gradient, centered, scale, offset, has_relu)
            sums += gradient
            product_sums += gradient * centered
        total, product_total = tl.sum(sums, 0), tl.sum(product_sums, 0) * inverse_std
        if not FINALIZE:
            split = partials + tl.program_id(1) * 2 * column_count
            _store_pair(split, columns, column_count, is_valid, total, product_total)
        tl.debug_barrier()  # APPLY reads d_residual
    elif FINALIZE:
        total, product_total = _sum_splits(partials, columns, column_count, is_valid, split_count, ROWS)
    else:
        total, product_total = _load_pair(totals, columns, column_count, is_valid)
    if APPLY:
        intercept, slope = total * (1.0 / row_count), product_total * inverse_std * (1.0 / row_count)
        for start in range(first_start, row_count, start_stride):
            offsets, mask = _get_tile(start, row_count, channel_count, first_row, is_valid, ROWS)
            centered = tl.load(x + offsets, mask, 0.0).to(tl.float32) - mean[None, :, :]
            if RESIDUAL:
                gradient = tl.load(d_residual + offsets, mask, 0.0).to(tl.float32)
            else:
                gradient = tl.load(dy + offsets, mask, 0.0).to(tl.float32)
                gradient = _mask_gradient(gradient, centered, scale, offset, has_relu)
            gradient -= intercept[None, :, :] + centered * slope[None, :, :]
            tl.store(dx + offsets, gradient * scale[None, :, :], mask)
    if FINALIZE:  # noqa: SIM102
        if tl.program_id(1) == 0:
            if not APPLY:
                _store_pair(totals, columns, column_count, is_valid, total, product_total)
            tl.store(d_bias + channels, tl.sum(total, 0, keep_dims=True), channels < channel_count)
            tl.store(d_weight + channels, tl.sum(product_total, 0, keep_dims=True), channels < channel_count)


class _Launch(NamedTuple):
    phases: tuple[bool, bool, bool]  # REDUCE, FINALIZE, APPLY
    tile: tuple[int, int, int]
    split_count: int


def _plan_launches(total_rows: int, channel_count: int, large_tile: tuple[int, int, int]) -> list[_Launch]:
    """Return the launches of one pass. They depend only on the shape, not on a timing, so results are reproducible."""
    if total_rows <= SINGLE_LAUNCH_MAX_ROWS:
        return [_Launch((True, True, True), SMALL_TILE if total_rows <= SMALL_MAX_ROWS else SINGLE_LAUNCH_TILE, 1)]
    tile = TWO_LAUNCH_TILE if total_rows <= TWO_LAUNCH_MAX_ROWS else large_tile
    split_count = TARGET_ELEMENT_COUNT // tile[0] // triton.cdiv(channel_count, tile[1])
    split_count = max(1, min(split_count, total_rows // MIN_ROWS_PER_SPLIT))
    if total_rows <= TWO_LAUNCH_MAX_ROWS:  # with few splits, each program can add them up itself
        split_count = min(split_count, TWO_LAUNCH_MAX_SPLITS)
        return [_Launch(phases, tile, split_count) for phases in ((True, False, False), (False, True, True))]
    return [
        _Launch((True, False, False), tile, split_count),
        _Launch((False, True, False), SINGLE_LAUNCH_TILE, 1),
        _Launch((False, False, True), tile, split_count),
    ]


def _launch_phases(kernel: Any, x: Tensor, view_count: int, has_residual: bool, *arguments: object) -> None:
    channel_count, padded_views = x.shape[1], triton.next_power_of_2(view_count)
    row_count = x.numel() // channel_count // view_count
    large_tile = LARGE_BACKWARD_TILE if kernel is _backward_kernel else LARGE_FORWARD_TILE
    launches = _plan_launches(view_count * row_count, channel_count, large_tile)
    partials = x.new_empty((launches[0].split_count, 2, view_count, channel_count), dtype=torch.float32)
    sizes = view_count, row_count, channel_count, len(partials)
    for phases, (element_count, tile_channels, warp_count), split_count in launches:
        # A phase that ignores the residual shares one compiled variant.
        uses_residual = has_residual and (phases[2] or (phases[0] and kernel is _backward_kernel))
        tile_shape = max(1, element_count // tile_channels // padded_views), padded_views, tile_channels
        grid = triton.cdiv(channel_count, tile_channels), split_count
        kernel[grid](x, *arguments, partials, *sizes, uses_residual, *phases, *tile_shape, num_warps=warp_count)


def launch_forward(
    layer: nn.Module, x: Tensor, residual: Tensor | None, view_count: int, has_relu: bool
) -> tuple[Tensor, Tensor]:
    """Return the output and each view's mean and inverse std, and update the running statistics of `layer`."""
    y, statistics = torch.empty_like(x), x.new_empty((2, view_count, x.shape[1]), dtype=torch.float32)
    _launch_phases(
        _forward_kernel, x, view_count, residual is not None, x if residual is None else residual, y, statistics,
        layer.weight, layer.bias, layer.running_mean, layer.running_var, layer.num_batches_tracked,
        layer.momentum, layer.eps, int(has_relu),
    )  # fmt: skip
    return y, statistics


def launch_backward(
    x: Tensor, y: Tensor | None, output_gradients: list[Tensor], statistics: Tensor, weight: Tensor, bias: Tensor,
    has_relu: bool,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:  # fmt: skip
    """Return the gradients of `x`, the residual, `weight` and `bias`.

    `y` is the output if there was a residual, and otherwise None. With a residual, `output_gradients` may have two
    tensors, which are added.
    """
    dx, d_weight, d_bias = torch.empty_like(x), torch.empty_like(weight), torch.empty_like(bias)
    d_residual = dx if y is None else torch.empty_like(x)
    _launch_phases(
        _backward_kernel, x, statistics.shape[1], y is not None, x if y is None else y,
        output_gradients[0], output_gradients[-1], dx, d_residual, statistics, weight, bias, d_weight, d_bias,
        torch.empty_like(statistics), int(has_relu), len(output_gradients) - 1,
    )  # fmt: skip
    return dx, None if y is None else d_residual, d_weight, d_bias
