"""Batched data augmentation on the device, with independent random parameters for each image.

The parameters are sampled on the host and uploaded as a few arrays. A transform that an image skips is applied with
identity parameters. The device therefore runs the same kernels at every step, and no value is read back.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from trainables.kernels.validation import compute_relative_error, is_kernel_valid
from trainables.settings import TrainingSettings
from trainables.storage.array_dict import ArrayDict

JITTER = (0.8, 0.8, 0.8, 0.2)  # brightness, contrast, saturation, hue
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
JITTER_PROBABILITY, GRAYSCALE_PROBABILITY, BLUR_PROBABILITY = 0.8, 0.2, 0.5
BLUR_SIGMA = (0.1, 2.0)


@dataclass(frozen=True)
class CropParams:
    """The parameters of the weak view: each crop's top left corner, and whether the crop is flipped horizontally."""

    top: NDArray[np.int64]
    left: NDArray[np.int64]
    flip: NDArray[np.bool_]

    def to_arrays(self, image_size: int) -> ArrayDict:
        offsets = np.arange(image_size)
        columns = self.left[:, None] + np.where(self.flip[:, None], offsets[::-1], offsets)
        return {"rows_and_columns": np.stack([self.top[:, None] + offsets, columns])}


@dataclass(frozen=True)
class ColorParams:
    """The parameters of the transforms that the strong view adds, in the order that they are applied."""

    invert: NDArray[np.bool_]
    jitter: NDArray[np.float64]  # B × 4: the brightness, contrast and saturation factors, and the hue rotation
    order: NDArray[np.int64]  # B × 4: the order of the four jitter operations
    grayscale: NDArray[np.bool_]
    sigma: NDArray[np.float64]  # of the Gaussian blur; 0 means no blur

    def to_arrays(self, image_size: int) -> ArrayDict:
        """`switches` is 3 × B: the invert flag, the hue rotation and the grayscale flag."""
        switches = np.stack([self.invert, self.jitter[:, HUE], self.grayscale])
        arrays = {
            "switches": switches,
            "blends": _compute_blend_weights(self),
            "blur": _compute_gaussian_kernels(self.sigma, image_size),
        }
        return {name: array.astype(np.float32) for name, array in arrays.items()}


@dataclass(frozen=True)
class AffineParams:
    """The parameters of the warped view, which `negatives: augmentation` applies to mined images."""

    matrix: NDArray[np.float64]  # B × 2 × 2: maps output coordinates to input coordinates, about the center
    sigma: NDArray[np.float64]  # of the Gaussian blur

    def to_arrays(self, image_size: int) -> ArrayDict:
        arrays = {
            "affine": np.pad(self.matrix, [(0, 0), (0, 0), (0, 1)]),
            "blur": _compute_gaussian_kernels(self.sigma, image_size),
        }
        return {name: array.astype(np.float32) for name, array in arrays.items()}


def sample_affine_params(rng: np.random.Generator, batch_size: int) -> AffineParams:
    return AffineParams(np.eye(2) + rng.normal(0, 0.1, (batch_size, 2, 2)), rng.uniform(*BLUR_SIGMA, batch_size))


def sample_crop_params(rng: np.random.Generator, batch_size: int, settings: TrainingSettings) -> CropParams:
    top, left = rng.integers(settings.stored_size - settings.image_size + 1, size=(2, batch_size))
    return CropParams(top, left, (rng.random(batch_size) < 0.5) & settings.flip)


def sample_color_params(rng: np.random.Generator, batch_size: int, settings: TrainingSettings) -> ColorParams:
    invert, jitter, grayscale, blur = rng.random((4, batch_size))
    neutral, half_width = np.array([1.0, 1.0, 1.0, 0.0]), settings.augment_strength * np.array(JITTER)
    low, high = np.maximum(neutral - half_width, [0, 0, 0, -0.5]), neutral + half_width
    amounts = low + (high - low) * rng.random((batch_size, 4))  # `uniform` is much slower with array bounds
    return ColorParams(
        invert=invert < settings.invert,
        jitter=np.where(jitter[:, None] < JITTER_PROBABILITY, amounts, neutral),
        order=rng.random((batch_size, 4)).argsort(1),
        grayscale=grayscale < GRAYSCALE_PROBABILITY,
        sigma=rng.uniform(*BLUR_SIGMA, batch_size) * (blur < BLUR_PROBABILITY),
    )


def sample_transform_params(
    rng: np.random.Generator, batch_size: int, augment: str, settings: TrainingSettings
) -> ArrayDict:
    """Return the arrays that `apply_train_transform` needs for a view whose augmentation is `augment`."""
    arrays: ArrayDict = {}
    if settings.crop or settings.flip:
        arrays |= sample_crop_params(rng, batch_size, settings).to_arrays(settings.image_size)
    if augment == "strong":
        arrays |= sample_color_params(rng, batch_size, settings).to_arrays(settings.image_size)
    elif augment == "warped":
        arrays |= sample_affine_params(rng, batch_size).to_arrays(settings.image_size)
    return arrays


def apply_train_transform(pixels: Tensor, params: dict[str, Tensor], *, is_fused: bool = False) -> Tensor:
    """Augment B × H × W × 3 bytes with `params`, and return float images. `is_fused` allows the Triton kernels."""
    if "rows_and_columns" in params:
        pixels = _crop_and_flip(pixels, *params["rows_and_columns"])
    if is_fused and "blends" in params:
        measure_error = partial(_measure_kernel_error, pixels, params)
        if is_kernel_valid(("strong view", tuple(pixels.shape)), measure_error):
            return _apply_fused_transforms(pixels, params)
    return _apply_transforms(pixels, params)


def _measure_kernel_error(pixels: Tensor, params: dict[str, Tensor]) -> float:
    return compute_relative_error([_apply_fused_transforms(pixels, params)], [_apply_transforms(pixels, params)])


def _apply_fused_transforms(pixels: Tensor, params: dict[str, Tensor]) -> Tensor:
    from trainables.kernels.strong_view import launch_strong_view

    return launch_strong_view(pixels, params["switches"], params["blends"], params["blur"])


def _apply_transforms(pixels: Tensor, params: dict[str, Tensor]) -> Tensor:
    images = _to_float_images(pixels)
    if "blends" in params:
        images = _apply_color_transform(images, params["switches"], params["blends"])
    if "affine" in params:
        images = _apply_affine_transform(images, params["affine"])
    return _apply_blur(images, params["blur"]) if "blur" in params else images


def apply_eval_transform(pixels: Tensor, image_size: int) -> Tensor:
    """Crop the center of B × H × W × 3 bytes, and return float images."""
    start = round((pixels.shape[1] - image_size) / 2)
    return _to_float_images(pixels[:, start : start + image_size, start : start + image_size])


def _crop_and_flip(pixels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Crop and flip with one gather operation."""
    return pixels[torch.arange(len(pixels), device=pixels.device)[:, None, None], rows[:, :, None], columns[:, None, :]]


def _to_float_images(pixels: Tensor) -> Tensor:
    """Convert B × H × W × 3 bytes to B × 3 × H × W floats from 0 to 1."""
    return pixels.permute(0, 3, 1, 2) / 255


def _apply_color_transform(images: Tensor, switches: Tensor, blends: Tensor) -> Tensor:
    invert, rotation, grayscale = switches[..., None, None, None]
    images = (invert - images.contiguous()).abs_()  # planar channels vectorize, and interleaved ones do not
    for slot, (image_weight, luma_weight, mean_weight) in enumerate(blends[..., None, None, None]):
        if slot == 3:
            images = _rotate_hue(images, rotation)
        luma = _compute_luma(images)
        addend = torch.addcmul(mean_weight * luma.mean((2, 3), keepdim=True), luma_weight, luma)
        images = torch.addcmul(addend, image_weight, images).clamp_(0, 1)
    return images.lerp_(_compute_luma(images), grayscale)


def _apply_affine_transform(images: Tensor, affine: Tensor) -> Tensor:
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    # Black corners would identify the negatives, so the border pixels are repeated.
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _compute_blend_weights(params: ColorParams) -> NDArray[np.float64]:
    """Return 6 × 3 × B weights: for each of six slots, those of the image, its luma and its mean luma.

    Brightness, contrast and saturation are each a weighted sum of these three. With three slots before the hue rotation
    and three after it, each image can have a different order, while the expensive hue rotation runs only once.
    """
    batch_size = len(params.order)
    weights = np.zeros((6, 3, batch_size))
    weights[:, 0] = 1
    positions, image_indices = params.order.argsort(1), np.arange(batch_size)
    for effect in (BRIGHTNESS, CONTRAST, SATURATION):
        slot = positions[:, effect] + 2 * (positions[:, effect] > positions[:, HUE])
        weights[slot, 0, image_indices] = params.jitter[:, effect]
        if effect != BRIGHTNESS:
            weights[slot, 1 if effect == SATURATION else 2, image_indices] = 1 - params.jitter[:, effect]
    return weights


def _compute_luma(images: Tensor) -> Tensor:
    red, green, blue = images.chunk(3, 1)
    return (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _rotate_hue(images: Tensor, rotation: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    green_or_blue_hue = torch.where(
        green == value, (blue - red).add_(chroma, alpha=2), (red - green).add_(chroma, alpha=4)
    )
    hue = (
        torch.where(red == value, green - blue, green_or_blue_hue).div_(chroma.clamp(min=1e-12)).div_(6).add_(rotation)
    )
    # A channel equals `value` within a hue distance of 1/6, and falls linearly to `value - chroma` at 1/3.
    hue_distance = hue - torch.arange(3, device=images.device).view(3, 1, 1) / 3
    chroma_fraction = hue_distance.sub_(hue_distance.round()).abs_().mul_(6).sub_(1).clamp_(0, 1)
    return torch.addcmul(value, chroma, chroma_fraction, value=-1)


def _compute_gaussian_kernels(sigma: NDArray[np.float64], image_size: int) -> NDArray[np.float64]:
    """Return a 1-D Gaussian kernel for each image and channel. Its width is about a tenth of `image_size`."""
    radius = max(1, image_size // 20)
    kernels: NDArray[np.float64] = np.exp(
        -0.5 * (np.arange(-radius, radius + 1) / np.maximum(sigma, 1e-3)[:, None]) ** 2
    )
    kernels[kernels < 1e-12] = 0  # avoids subnormal products, which are slow on a CPU
    kernels /= kernels.sum(1, keepdims=True)
    return kernels.repeat(3, 0)


def _apply_blur(images: Tensor, kernels: Tensor) -> Tensor:
    planes = F.pad(images, [kernels.shape[1] // 2] * 4, mode="reflect").flatten(0, 1)[None]
    planes = F.conv2d(planes, kernels[:, None, None, :], groups=len(kernels))
    return F.conv2d(planes, kernels[:, None, :, None], groups=len(kernels)).reshape_as(images)
