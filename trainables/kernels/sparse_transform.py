"""A sparse linear map along both spatial axes of channels-last feature maps, on a CPU.

Each output pixel is a weighted sum of a few input pixels, which is what `embedding_bag` computes with vectorized code.
One call replaces the padding, gathering and dense matrix product that the map would otherwise need.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F


class _SparseMatrix(NamedTuple):
    """A matrix in compressed sparse row format."""

    column_indices: Tensor
    row_offsets: Tensor
    values: Tensor

    def multiply_rows(self, rows: Tensor) -> Tensor:
        return F.embedding_bag(self.column_indices, rows, self.row_offsets, mode="sum", per_sample_weights=self.values)


class SparseTransform:
    """Maps each tile of square feature maps to its values at pairs of points. Used for Winograd convolution."""

    def __init__(self, coefficients: NDArray[np.float64]) -> None:
        """`coefficients` is the map along one axis, as points × tiles × pixels."""
        self.coefficients = coefficients
        self.point_count, self.tile_count, self.size = coefficients.shape

    def map_to_points(self, feature_maps: Tensor) -> Tensor:
        """Return pairs of points × (images × tiles) × channels."""
        image_count, channels = feature_maps.shape[:2]
        horizontal, vertical = _build_matrices(self, image_count, feature_maps.dtype, is_transposed=False)
        pixels = feature_maps.detach().permute(0, 2, 3, 1).contiguous().view(-1, channels)
        return vertical.multiply_rows(horizontal.multiply_rows(pixels)).view(self.point_count**2, -1, channels)

    def map_to_pixels(self, values: Tensor) -> Tensor:
        """Apply the transpose of `map_to_points`, and return feature maps."""
        image_count, channels = values.shape[1] // self.tile_count**2, values.shape[2]
        horizontal, vertical = _build_matrices(self, image_count, values.dtype, is_transposed=True)
        pixels = horizontal.multiply_rows(vertical.multiply_rows(values.view(-1, channels)))
        return pixels.view(image_count, self.size, self.size, channels).permute(0, 3, 1, 2)


@lru_cache(maxsize=256)
def _build_matrices(
    transform: SparseTransform, image_count: int, dtype: torch.dtype, *, is_transposed: bool
) -> tuple[_SparseMatrix, _SparseMatrix]:
    """Return the matrices of the horizontal and the vertical pass."""

    def build_matrix(outer_count: int, inner_count: int) -> _SparseMatrix:
        """Map rows in the order outer × pixels × inner to rows in the order points × outer × tiles × inner."""
        point, tile, pixel = np.nonzero(transform.coefficients)
        outer, inner = np.arange(outer_count)[:, None, None], np.arange(inner_count)[:, None]
        rows = (((point * outer_count + outer) * transform.tile_count + tile) * inner_count + inner).ravel()
        columns = ((outer * transform.size + pixel) * inner_count + inner).ravel()
        values = np.tile(transform.coefficients[point, tile, pixel], outer_count * inner_count)
        row_count = outer_count * inner_count * transform.point_count * transform.tile_count
        if is_transposed:
            rows, columns, row_count = columns, rows, outer_count * inner_count * transform.size
        order = np.argsort(rows, kind="stable")
        return _SparseMatrix(
            torch.tensor(columns[order], dtype=torch.int32),
            torch.tensor(np.searchsorted(rows[order], np.arange(row_count)), dtype=torch.int32),
            torch.tensor(values[order], dtype=dtype),
        )

    return (
        build_matrix(image_count * transform.size, 1),
        build_matrix(transform.point_count * image_count, transform.tile_count),
    )
