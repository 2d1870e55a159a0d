"""Decoding of each color mode and bit depth to RGB."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.image_files import encode_image
from trainables.data.images.decoding import decode_image

COLORS = np.zeros((16, 32, 3), np.uint8)
COLORS[:, :16], COLORS[:, 16:] = (204, 51, 0), (0, 102, 255)
GRAYS = COLORS[..., 1]


def encode_rotated_jpeg():
    exif = Image.Exif()
    exif[0x0112] = 6  # rotate 90 degrees clockwise for display
    return encode_image(Image.fromarray(np.rot90(COLORS)), "JPEG", exif=exif, quality=100, subsampling=0)


def encode_half_transparent_png(mode):
    rgba = Image.fromarray(np.dstack([COLORS, np.where(GRAYS == 51, 255, 0).astype(np.uint8)]))
    return encode_image(rgba if mode == "RGBA" else rgba.quantize(), "PNG")


OVER_WHITE = np.where(GRAYS[..., None] == 51, COLORS, 255)
CASES = {
    "bmp": (encode_image(Image.fromarray(COLORS), "BMP"), COLORS),
    "webp": (encode_image(Image.fromarray(COLORS), "WEBP", lossless=True), COLORS),
    "palette": (encode_image(Image.fromarray(COLORS).quantize(), "PNG"), COLORS),
    "cmyk": (encode_image(Image.fromarray(COLORS).convert("CMYK"), "JPEG", quality=100), COLORS),
    "gray": (encode_image(Image.fromarray(GRAYS), "PNG"), np.dstack([GRAYS] * 3)),
    "16-bit png": (encode_image(Image.fromarray(GRAYS.astype(np.uint16) * 257), "PNG"), np.dstack([GRAYS] * 3)),
    "16-bit tiff": (encode_image(Image.fromarray(GRAYS.astype(">u2") * 257), "TIFF"), np.dstack([GRAYS] * 3)),
    "rgba": (encode_half_transparent_png("RGBA"), OVER_WHITE),
    "transparent palette": (encode_half_transparent_png("P"), OVER_WHITE),
    "exif": (encode_rotated_jpeg(), COLORS),
}


@pytest.mark.parametrize(("content", "expected"), CASES.values(), ids=CASES)
def test_decoded_image_matches_expected_rgb_pixels(content, expected):
    resized = Image.fromarray(expected.astype(np.uint8)).resize((32, 32), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(np.asarray(decode_image(content, 32), int), np.asarray(resized, int), atol=3)


def test_pixel_limit_is_enforced_from_header():
    content = encode_image(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", 30_000, 30_000) + content[24:29]
    with pytest.raises(ValueError, match="900,000,000 pixels, and the limit is 250,000,000"):
        decode_image(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:], 32)
