"""Decoding an image file to 8-bit RGB, as an image viewer would display it."""

import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile

from trainables.data.images.image_file import open_image, reserve_memory

# The last two cannot be decoded. They are listed so that such files cause an error, and are not skipped silently.
IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"),
    *(".heic", ".heif"),
)
MAX_BLOCK_PIXELS = 2**22  # a larger image is converted in blocks of rows, so that it is in memory only once
TRANSPOSITIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
COLOR_16_BIT_RAW_MODE = re.compile(r"(RGB[AX]?|LA|R);16[BLN]")  # R is the first plane of a planar TIFF file
OPPOSITE_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

Box = tuple[int, int, int, int]


def decode_image(content: bytes, image_size: int, bit_depth: int | None = None) -> Image.Image:
    """Apply the EXIF orientation, scale `bit_depth` bits to 8, composite over white, convert to RGB, and resize.

    A large JPEG is decoded at a reduced scale, but at no less than twice `image_size`.
    """
    bit_depth = bit_depth or 16
    image = open_image(content) if bit_depth == 16 else _open_unscaled(content)
    if image.mode == "F":
        raise ValueError(
            "its pixels are floating-point numbers, which have no defined range; convert them to 8 or 16 bits"
        )
    if _has_raw_16_bit_planes(image):
        raise ValueError(
            "this Pillow misreads uncompressed 16-bit color planes; upgrade it, or interleave the channels"
        )
    image.draft(None, (2 * image_size, 2 * image_size))
    with reserve_memory(image):
        low_bytes = _open_low_bytes(content) if bit_depth != 16 and _is_16_bit_color(image) else None
        image.load()
        orientation = _read_orientation(image)
        blocks = (
            _apply_orientation(_convert_to_rgb(image, low_bytes, box, bit_depth), orientation)
            for box in _split_into_blocks(image.size, orientation)
        )
        if image.width * image.height <= MAX_BLOCK_PIXELS:
            return resize_image(next(blocks), image_size)
        return _resize_blocks(blocks, _get_oriented_size(image.size, orientation), image_size)


def resize_image(image: Image.Image, image_size: int) -> Image.Image:
    """Return a new square image. Its pixels are no part of a run's hash, so they must never change."""
    return image.resize((image_size, image_size), Image.Resampling.BILINEAR)


def find_max_value(content: bytes) -> int | None:
    """Return the largest sample of an image that has more than 8 bits per sample, and None for any other."""
    image = _open_unscaled(content)
    if not (image.mode.startswith("I") or _is_16_bit_color(image)):
        return None
    with reserve_memory(image):
        low_bytes = _open_low_bytes(content) if _is_16_bit_color(image) else None
        image.load()
        return max(int(_read_samples(image, low_bytes, box).max()) for box in _split_into_blocks(image.size, 1))


def _resize_blocks(blocks: Iterator[Image.Image], size: tuple[int, int], image_size: int) -> Image.Image:
    """Return the result of `resize_image` for the image of `size` that consists of these blocks of rows.

    Pillow resizes horizontally first, so that pass is applied to each block, to save memory. The exception is a tall
    image, which Pillow 13 resizes vertically first. The order affects the rounding, so that image is assembled in full.
    """
    width, height = size
    is_tall = height - image_size > 2 * (width - image_size)
    assembled, top = Image.new("RGB", (width if is_tall else image_size, height)), 0
    for block in blocks:
        assembled.paste(block.resize((assembled.width, block.height), Image.Resampling.BILINEAR), (0, top))
        top += block.height
    return resize_image(assembled, image_size)


def _read_orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Pillow's parser raises many types for malformed EXIF, which viewers ignore
        return 1
    return int(orientation) if orientation in TRANSPOSITIONS else 1


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(TRANSPOSITIONS[orientation]) if orientation in TRANSPOSITIONS else image


def _get_oriented_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return size[::-1] if orientation in AXIS_SWAPPING_ORIENTATIONS else size


def _split_into_blocks(size: tuple[int, int], orientation: int) -> Iterator[Box]:
    """Yield the regions that are blocks of rows after `orientation` is applied, from top to bottom."""
    width, height = _get_oriented_size(size, orientation)
    row_count = max(1, MAX_BLOCK_PIXELS // width)
    starts = range(0, height, row_count)
    if orientation in (3, 4, 7, 8):  # these orientations reverse the order of the blocks
        starts = starts[::-1]
    for start in starts:
        end = min(start + row_count, height)
        yield (start, 0, end, width) if orientation in AXIS_SWAPPING_ORIENTATIONS else (0, start, width, end)


def _convert_to_rgb(image: Image.Image, low_bytes: Image.Image | None, box: Box, bit_depth: int) -> Image.Image:
    block = image if box == (0, 0, *image.size) else image.crop(box)
    if low_bytes or image.mode.startswith("I"):
        samples = _read_samples(image, low_bytes, box) / ((2**bit_depth - 1) / 255)
        scaled = Image.fromarray(samples.round().clip(0, 255).astype(np.uint8))
        block = Image.merge("RGBA", [*scaled.split(), block.getchannel("A")]) if block.mode == "RGBA" else scaled
    if block.has_transparency_data:
        block = Image.alpha_composite(Image.new("RGBA", block.size, "white"), block.convert("RGBA"))
    return block if block.mode == "RGB" else block.convert("RGB")


def _read_samples(image: Image.Image, low_bytes: Image.Image | None, box: Box) -> NDArray[np.integer]:
    """Return the gray or RGB samples of a region, with all their bits."""
    samples = np.asarray(image.crop(box))
    if low_bytes is None:
        return samples
    samples = samples[..., :3].astype(np.uint16) << 8
    samples |= np.asarray(low_bytes.crop(box))[..., :3]
    return samples


def _open_unscaled(content: bytes) -> ImageFile.ImageFile:
    """Open an image, and make a 16-bit color PPM file decode like a PNG file. Pillow would round it to 8 bits."""
    image = open_image(content)
    if image.format == "PPM" and (image.tile[0].codec_name, image.tile[0].args) == ("ppm", ("RGB", 65535)):
        image.tile = [image.tile[0]._replace(codec_name="raw", args="RGB;16B")]
    return image


def _has_raw_16_bit_planes(image: ImageFile.ImageFile) -> bool:
    return (
        isinstance(image, TiffImageFile)
        and image.tag_v2.get(BITSPERSAMPLE, ())[:1] == (16,)
        and any(_get_arguments(tile.args)[0] == "R" for tile in image.tile)
    )


def _is_16_bit_color(image: ImageFile.ImageFile) -> bool:
    """Return whether Pillow would keep only the high byte of each sample. Call this before `image.load`."""
    return bool(image.tile and COLOR_16_BIT_RAW_MODE.fullmatch(str(_get_arguments(image.tile[0].args)[0])))


def _open_low_bytes(content: bytes) -> Image.Image:
    """Decode a 16-bit color image with the opposite byte order, so that Pillow keeps the low byte of each sample."""
    image = _open_unscaled(content)
    if image.tile[0].args == "LA;16B":  # Pillow has no other byte order for it, but its four bytes can be read as RGBA
        image.tile = [tile._replace(args="RGBA") for tile in image.tile]
        return image.getchannel("G").convert("RGB")
    for index, tile in enumerate(image.tile):
        raw_mode, *other_arguments = _get_arguments(tile.args)
        swapped_mode = raw_mode[:-1] + OPPOSITE_BYTE_ORDERS[raw_mode[-1]]
        image.tile[index] = tile._replace(args=(swapped_mode, *other_arguments) if other_arguments else swapped_mode)
    return image


def _get_arguments(arguments: tuple[Any, ...] | str | None) -> tuple[Any, ...]:
    """Return a tile's decoder arguments as a tuple. The first is the raw mode."""
    return arguments if isinstance(arguments, tuple) else (arguments,)
