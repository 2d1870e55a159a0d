"""3×3 convolutions with fewer multiplications (Lavin and Gray 2016), for a CPU that computes in float32.

Such a CPU is limited by arithmetic, and torch has no Winograd kernel for it. Feature maps and kernels are treated as
polynomials and evaluated at a few points. At each pair of points, the convolution is one matrix product over the
channels: 36 products for a 4×4 output tile, against 144 for direct convolution, and with stride 2, 25 for a 2×2 tile,
against 36. The relative error is about 2e-6, but would be far too large in bfloat16.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_input, conv2d_weight

from trainables.kernels.sparse_transform import SparseTransform

POINTS = (0, 1, -1, 0.5, -2)  # and infinity; of the common choices, these have the least rounding error
TILE_SIZES = {1: len(POINTS) - 1, 2: 2}  # of the output, by stride
MIN_TILE_COUNTS = {1: 24, 2: 96}  # by stride; with stride 2, a tile saves fewer products
# Images are processed in chunks of about this many tiles: enough for efficient matrix products, and few enough that
# the transformed values stay in the cache.
CHUNK_TILE_COUNT = 512


@dataclass(frozen=True)
class _Transforms:
    inputs: SparseTransform
    outputs: SparseTransform
    kernel: Tensor  # pairs of points × 9


def is_cpu_full_precision(feature_maps: Tensor) -> bool:
    return feature_maps.is_cpu and not torch.is_autocast_enabled("cpu")


def is_supported(conv: nn.Conv2d) -> bool:
    geometry = conv.kernel_size, conv.padding, conv.dilation, conv.groups, conv.padding_mode
    return geometry == ((3, 3), (1, 1), (1, 1), 1, "zeros") and conv.stride in ((1, 1), (2, 2)) and conv.bias is None


def is_faster(feature_maps: Tensor, stride: int = 1) -> bool:
    """The input transform needs many channels to amortize, and the kernel transform many tiles."""
    if not is_cpu_full_precision(feature_maps):
        return False
    image_count, channels, height, size = feature_maps.shape
    tile_count = image_count * _count_tiles(size, stride) ** 2
    return height == size > stride and channels >= 64 and tile_count >= MIN_TILE_COUNTS[stride]


def convolve_3x3(feature_maps: Tensor, taps: Tensor, stride: int = 1) -> Tensor:
    """Convolve with padding 1. `taps` is the kernel, as output channels × 9 × input channels."""
    result: Tensor = _WinogradFunction.apply(feature_maps, taps, stride)
    return result


class _WinogradFunction(torch.autograd.Function):
    """The backward pass is the same products, transposed.

    It transforms the input and the kernel again, because their transformed values are up to four times as large.
    """

    @staticmethod
    def forward(context: Any, feature_maps: Tensor, taps: Tensor, stride: int) -> Tensor:
        transforms = _build_transforms(feature_maps.shape[-1], stride, feature_maps.dtype)
        kernels = _transform_kernel(transforms, taps)
        result = _allocate_feature_maps(feature_maps, len(taps), transforms.outputs.size)
        for inputs, outputs in _split_chunks(transforms, feature_maps, result):
            outputs.copy_(transforms.outputs.map_to_pixels(transforms.inputs.map_to_points(inputs) @ kernels.mT))
        context.transforms, context.stride = transforms, stride
        context.save_for_backward(feature_maps, taps)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        transforms, (feature_maps, taps) = context.transforms, context.saved_tensors
        if torch.is_grad_enabled():  # with create_graph=True, the gradients must be differentiable
            weight, options = taps.unflatten(1, (3, 3)).permute(0, 3, 1, 2), (gradient, context.stride, 1)
            weight_gradient = conv2d_weight(feature_maps, weight.shape, *options)
            input_gradient = conv2d_input(feature_maps.shape, weight, *options)
            return input_gradient, weight_gradient.permute(0, 2, 3, 1).flatten(1, 2), None
        input_gradient = _allocate_feature_maps(feature_maps, feature_maps.shape[1], transforms.inputs.size)
        kernels = _transform_kernel(transforms, taps)
        kernel_gradients = kernels.new_empty(kernels.shape)
        chunks = _split_chunks(transforms, feature_maps, gradient, input_gradient)
        for index, (inputs, output_gradients, input_gradients) in enumerate(chunks):
            products = transforms.outputs.map_to_points(output_gradients)
            input_gradients.copy_(transforms.inputs.map_to_pixels(products @ kernels))
            values = transforms.inputs.map_to_points(inputs)
            torch.baddbmm(kernel_gradients, products.mT, values, beta=1 if index else 0, out=kernel_gradients)
        return input_gradient, _multiply_batch(transforms.kernel.T, kernel_gradients.transpose(0, 1)), None


def _allocate_feature_maps(example: Tensor, channels: int, size: int) -> Tensor:
    return torch.empty(len(example), channels, size, size, dtype=example.dtype, memory_format=torch.channels_last)


def _split_chunks(transforms: _Transforms, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Return the corresponding chunks of images of every tensor."""
    chunk_count = math.ceil(len(tensors[0]) * transforms.inputs.tile_count**2 / CHUNK_TILE_COUNT)
    return list(zip(*(tensor.chunk(chunk_count) for tensor in tensors), strict=True))


def _transform_kernel(transforms: _Transforms, taps: Tensor) -> Tensor:
    """Return pairs of points × output channels × input channels."""
    return _multiply_batch(transforms.kernel, taps).transpose(0, 1)


def _multiply_batch(matrix: Tensor, stack: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(len(stack), -1, -1), stack)  # `@` would copy the stack to fold it


def _count_tiles(size: int, stride: int) -> int:
    return math.ceil(size / stride / TILE_SIZES[stride])


@cache
def _build_transforms(size: int, stride: int, dtype: torch.dtype) -> _Transforms:
    """Each `_build_*_matrices` returns the input, output and kernel transforms of one axis, with a row per point."""

    def build_transform(matrix: Any, map_size: int, step: int, padding: int) -> SparseTransform:
        point_count, width = matrix.shape
        coefficients = np.zeros((point_count, tile_count, tile_count * step + width))
        for tile in range(tile_count):
            coefficients[:, tile, tile * step : tile * step + width] = matrix
        return SparseTransform(coefficients[..., padding : padding + map_size])

    if stride == 2:
        matrices = _build_strided_matrices()
    else:
        matrices = _build_karatsuba_matrices() if size == 2 else _build_toom_cook_matrices()
    (inputs, outputs, kernel), tile_count = map(np.array, matrices), _count_tiles(size, stride)
    return _Transforms(
        build_transform(inputs, size, TILE_SIZES[stride] * stride, padding=1),
        build_transform(outputs, math.ceil(size / stride), TILE_SIZES[stride], padding=0),
        torch.tensor(np.kron(kernel, kernel), dtype=dtype),
    )


def _build_karatsuba_matrices() -> tuple[Any, Any, Any]:
    """On an axis of size 2, zero padding leaves only three products."""
    return [[0, 1, 1], [0, 0, 1], [0, 1, 0]], [[1, 1], [1, 0], [0, 1]], [[0, 1, 0], [0, -1, 1], [1, -1, 0]]


def _build_strided_matrices() -> tuple[Any, Any, Any]:
    """With stride 2, the outer taps of two outputs share an input and need three products. The center tap needs two."""
    return (
        [[1, 0, -1, 0, 0], [0, 0, 1, 0, 0], [0, 0, -1, 0, 1], [0, 1, 0, 0, 0], [0, 0, 0, 1, 0]],
        [[1, 0], [1, 1], [0, 1], [1, 0], [0, 1]],
        [[1, 0, 0], [1, 0, 1], [0, 0, 1], [0, 1, 0], [0, 1, 0]],
    )


def _build_toom_cook_matrices() -> tuple[Any, Any, Any]:
    def build_evaluation_matrix(term_count: int) -> Any:
        return np.vstack([np.vander(POINTS, term_count, increasing=True), np.eye(term_count)[-1]])

    inputs = np.linalg.inv(build_evaluation_matrix(len(POINTS) + 1)).T
    inputs[abs(inputs) < 1e-12] = 0  # rounding errors, which would not be skipped as zeros
    return inputs, build_evaluation_matrix(TILE_SIZES[1]), build_evaluation_matrix(3)
