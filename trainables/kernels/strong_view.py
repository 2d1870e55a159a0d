"""Triton kernels for the strong view: four launches in place of about a hundred.

`trainables.loaders.augmentation` defines each transform, and the layout of the parameter arrays.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 1024


@triton.jit
def _compute_luma(red, green, blue):
    return 0.2989 * red + 0.587 * green + 0.114 * blue


@triton.jit
def _clamp_to_unit(values):
    return tl.minimum(tl.maximum(values, 0.0), 1.0)


@triton.jit
def _compute_channel(value, chroma, hue_distance):
    return value - chroma * _clamp_to_unit(6 * tl.abs(hue_distance - tl.floor(hue_distance + 0.5)) - 1)


@triton.jit
def _rotate_hue(red, green, blue, rotation):
    value = tl.maximum(tl.maximum(red, green), blue)
    chroma = value - tl.minimum(tl.minimum(red, green), blue)
    hue = tl.where(green == value, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = tl.where(red == value, green - blue, hue) / tl.maximum(chroma, 1e-12) / 6 + rotation
    red = _compute_channel(value, chroma, hue)
    return red, _compute_channel(value, chroma, hue - 1 / 3), _compute_channel(value, chroma, hue - 2 / 3)


@triton.jit(do_not_specialize=["image_count", "pixel_count"])
def _recolor_kernel(
    pixels, switches, blends, mean_terms, output, image_count, pixel_count,
    MEASURE: tl.constexpr, BLOCKS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """With MEASURE, store each block's part of the mean luma at the contrast slot. Without it, store the image."""
    image, block, block_count = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    positions = block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    offsets, mask = 3 * (image.to(tl.int64) * pixel_count + positions), positions < pixel_count
    invert = tl.load(switches + image)
    red = tl.abs(invert - tl.load(pixels + offsets, mask, 0).to(tl.float32) / 255)
    green = tl.abs(invert - tl.load(pixels + offsets + 1, mask, 0).to(tl.float32) / 255)
    blue = tl.abs(invert - tl.load(pixels + offsets + 2, mask, 0).to(tl.float32) / 255)
    if MEASURE:
        mean_luma, contrast_luma = 0.0, tl.zeros_like(red)
    else:
        blocks = tl.arange(0, BLOCKS)
        mean_luma = tl.sum(tl.load(mean_terms + image * block_count + blocks, blocks < block_count, 0.0))
    for slot in tl.static_range(6):
        if slot == 3:
            red, green, blue = _rotate_hue(red, green, blue, tl.load(switches + image_count + image))
        weights = blends + 3 * slot * image_count + image
        image_weight, mean_weight = tl.load(weights), tl.load(weights + 2 * image_count)
        luma = _compute_luma(red, green, blue)
        if MEASURE:  # at most one slot of an image has a mean_weight, so its input does not depend on mean_luma
            contrast_luma = tl.where(mean_weight != 0, luma, contrast_luma)
        addend = mean_weight * mean_luma + tl.load(weights + image_count) * luma
        red = _clamp_to_unit(image_weight * red + addend)
        green = _clamp_to_unit(image_weight * green + addend)
        blue = _clamp_to_unit(image_weight * blue + addend)
    if MEASURE:
        tl.store(mean_terms + image * block_count + block, tl.sum(tl.where(mask, contrast_luma, 0.0)) / pixel_count)
    else:
        is_gray, luma = tl.load(switches + 2 * image_count + image) != 0, _compute_luma(red, green, blue)
        tl.store(output + offsets, tl.where(is_gray, luma, red), mask)
        tl.store(output + offsets + 1, tl.where(is_gray, luma, green), mask)
        tl.store(output + offsets + 2, tl.where(is_gray, luma, blue), mask)


@triton.jit(do_not_specialize=["image_size", "stride", "tap_count"])
def _blur_kernel(images, taps, output, image_size, stride, tap_count, BLOCK_SIZE: tl.constexpr):
    """Convolve along the axis that has this `stride`, with reflection at the borders."""
    image, element_count = tl.program_id(0), 3 * image_size * image_size
    elements = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    offsets, mask = image.to(tl.int64) * element_count + elements, elements < element_count
    coordinates = elements // stride % image_size
    total = tl.zeros((BLOCK_SIZE,), tl.float32)
    for tap in range(tap_count):
        weight = tl.load(taps + 3 * image * tap_count + tap)
        if weight != 0:
            reflected = image_size - 1 - tl.abs(image_size - 1 - tl.abs(coordinates + tap - tap_count // 2))
            total += weight * tl.load(images + offsets + (reflected - coordinates) * stride, mask, 0.0)
    tl.store(output + offsets, total, mask)


def launch_strong_view(pixels: Tensor, switches: Tensor, blends: Tensor, blur_taps: Tensor) -> Tensor:
    """Convert B × size × size × 3 bytes to recolored and blurred images of B × 3 × size × size, in channels-last."""
    image_count, image_size = pixels.shape[:2]
    images, intermediate = (pixels.new_empty(pixels.shape, dtype=torch.float32) for _ in range(2))
    block_count = triton.cdiv(image_size**2, BLOCK_SIZE)
    mean_terms = images.new_empty((image_count, block_count))
    inputs = pixels.contiguous(), switches.contiguous(), blends.contiguous()
    for measure in (True, False):
        _recolor_kernel[image_count, block_count](
            *inputs, mean_terms, images, image_count, image_size**2,
            measure, triton.next_power_of_2(block_count), BLOCK_SIZE,
        )  # fmt: skip
    grid, taps = (image_count, triton.cdiv(3 * image_size**2, BLOCK_SIZE)), blur_taps.contiguous()
    for source, destination, stride in ((images, intermediate, 3), (intermediate, images, 3 * image_size)):
        _blur_kernel[grid](source, taps, destination, image_size, stride, taps.shape[1], BLOCK_SIZE)
    return images.permute(0, 3, 1, 2)
