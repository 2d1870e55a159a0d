"""Image files with unusual metadata, formats and sizes."""

import io
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.image_files import encode_image, encode_png, make_png_chunk
from trainables.data.images import decoding
from trainables.data.images.decoding import decode_image

PIXELS = np.random.default_rng(0).integers(0, 256, (23, 37, 3), np.uint8)
IMAGE = Image.fromarray(PIXELS)


def resize_pixels(pixels):
    return Image.fromarray(pixels).resize((32, 32), Image.Resampling.BILINEAR)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_randomly_corrupted_exif_never_prevents_decoding(image_format):
    exif, generator = Image.Exif(), random.Random(0)
    exif.update({0x010F: "manufacturer", 0x0112: 1, 0x011A: 72.0, 0x0128: 2})
    uniform_image = Image.new("RGB", (8, 8), "white")  # it is the same in every orientation
    for _ in range(200):
        corrupted = bytearray(exif.tobytes())
        for _ in range(3):
            corrupted[generator.randrange(6, len(corrupted))] = generator.choice([0, 1, 2, 5, 255])
        content = encode_image(uniform_image, image_format, exif=bytes(corrupted[: generator.randrange(8, 200)]))
        np.testing.assert_array_equal(decode_image(content, 8), uniform_image)


def test_orientation_is_applied_despite_malformed_exif_tag():
    # Orientation 6, and a horizontal resolution that is text and not a fraction.
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    np.testing.assert_array_equal(
        decode_image(encode_image(IMAGE, "PNG", exif=exif), 32), resize_pixels(np.rot90(PIXELS, -1))
    )


@pytest.mark.parametrize(
    ("chunk_type", "header"), [(b"zTXt", b"Comment\0\0"), (b"iTXt", b"Comment\0\1\0\0\0"), (b"iCCP", b"Profile\0\0")]
)
def test_large_compressed_png_metadata_is_ignored(chunk_type, header):
    content, chunk = encode_image(IMAGE, "PNG"), make_png_chunk(chunk_type, header + zlib.compress(b"x" * 2**21))
    for position in (33, len(content) - 12):  # before and after the pixels
        actual = decode_image(content[:position] + chunk + content[position:], 32)
        np.testing.assert_array_equal(actual, resize_pixels(PIXELS))


def test_avif_is_decoded():
    expected = np.full((16, 16, 3), (200, 60, 20), np.uint8)
    actual = decode_image(encode_image(Image.fromarray(expected), "AVIF", quality=100), 16)
    np.testing.assert_allclose(np.asarray(actual, int), expected, atol=3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_conversion_in_blocks_equals_conversion_of_full_image(orientation, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_BLOCK_PIXELS", 200)
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode_image(IMAGE, "PNG", exif=exif)
    actual, expected = decode_image(content, 8), ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    np.testing.assert_array_equal(actual, expected.resize((8, 8), Image.Resampling.BILINEAR))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_225_megapixel_pngs_are_decoded_in_bounded_memory_and_time(tmp_path):
    paths = []
    for channel_count in (3, 4):
        paths.append(tmp_path / f"{channel_count}.png")
        paths[-1].write_bytes(encode_png(np.broadcast_to(np.uint8(0), (15_000, 15_000, channel_count))))
    script = """
import pathlib, resource, sys
import numpy as np
from trainables.data import parallel
from trainables.data.domain import build_domain
from trainables.data.images.image_cache import cache_images, get_image_cache_path
from trainables.storage.digests import compute_bytes_digest
resource.setrlimit(resource.RLIMIT_DATA, (1_600_000_000, -1))
resource.setrlimit(resource.RLIMIT_CPU, (60, -1))
parallel.CHUNK_SIZE = 1  # one thread per image
paths = [pathlib.Path(name) for name in sys.argv[1:]]
domain = build_domain("large", paths, [compute_bytes_digest(path.read_bytes()) for path in paths], ["", ""])
cache_images(domain, 8)
print(sorted(set(np.load(get_image_cache_path(domain, 8)).flatten().tolist())))
"""
    process = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True, timeout=300)
    assert process.stdout.endswith("[0, 255]\n"), process.stderr
