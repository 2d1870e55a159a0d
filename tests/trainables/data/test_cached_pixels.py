"""Run hashes do not cover the decoder, so the cached pixels must equal those of Pillow's standard operations."""

import io
import os
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.image_files import encode_image
from trainables.data.image_directory import load_directory_domain
from trainables.data.images import decoding
from trainables.data.images.image_cache import cache_images, get_image_cache_path
from trainables.errors import InputError
from trainables.storage import cache

IMAGE_SIZE = 16
SIZES = [(1, 1), (16, 16), (16, 41), (23, 9), (90, 71), (30, 44), (30, 45), (5, 700)]
MODES_BY_FORMAT = {
    "JPEG": ["RGB", "L", "CMYK"],
    "PNG": ["RGB", "RGBA", "L", "LA", "P", "1"],
    "TIFF": ["RGB", "RGBA", "CMYK"],
    "WEBP": ["RGB", "RGBA"],
    "BMP": ["RGB", "L"],
    "GIF": ["P"],
    "PPM": ["RGB", "L"],
}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STUDY_CACHE", str(tmp_path / "cache"))


def decode_with_pillow(content):
    image = Image.open(io.BytesIO(content))
    image.draft(None, (2 * IMAGE_SIZE, 2 * IMAGE_SIZE))
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)


@pytest.mark.parametrize("max_block_pixels", [decoding.MAX_BLOCK_PIXELS, 500])
@pytest.mark.parametrize("image_format", MODES_BY_FORMAT)
def test_cached_pixels_equal_those_of_pillow(image_format, max_block_pixels, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_BLOCK_PIXELS", max_block_pixels)
    rng, exif = np.random.default_rng(0), Image.Exif()
    (directory := tmp_path / "images").mkdir()
    for width, height in SIZES:
        for mode in MODES_BY_FORMAT[image_format]:
            image = Image.fromarray(rng.integers(0, 256, (height, width, 4), np.uint8)).convert(mode)
            for orientation in (1, int(rng.integers(2, 9))):
                exif[0x0112] = orientation
                path = directory / f"{width}-{height}-{mode}-{orientation}.{image_format}"
                path.write_bytes(encode_image(image, image_format, exif=exif))
    cache_images(domain := load_directory_domain("images", directory), IMAGE_SIZE)
    for path, actual in zip(domain.images, np.load(get_image_cache_path(domain, IMAGE_SIZE)), strict=True):
        np.testing.assert_array_equal(actual, decode_with_pillow(path.read_bytes()), path.name)


def write_array_entry(rows):
    path = cache.get_cache_path("pixels", "entry.npy")
    with cache.lock_cache_entry(path), cache.create_array_file(path, rows.shape, np.uint8) as writer:
        for row in rows:
            writer.write(row.tobytes())
    return path


def test_array_checksum_is_recorded_without_reading_the_file(monkeypatch):
    monkeypatch.setattr(cache, "SYNC_INTERVAL_BYTES", 1000)
    monkeypatch.delattr(cache, "compute_checksum")
    path = write_array_entry(rows := np.random.default_rng(0).integers(0, 256, (20, 300), np.uint8))
    np.testing.assert_array_equal(np.load(path), rows)
    assert cache.get_checksum(path) == f"{zlib.crc32(path.read_bytes()):08x}"


def test_failed_background_sync_leaves_no_entry(tmp_path, monkeypatch):
    errors = [OSError("disk failure")]

    def fail_first_sync(_descriptor):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(cache, "SYNC_INTERVAL_BYTES", 1000)
    monkeypatch.setattr(os, "fsync", fail_first_sync)
    with pytest.raises(InputError, match="disk failure"):
        write_array_entry(np.zeros((20, 300), np.uint8))
    assert not list((tmp_path / "cache").rglob("*.npy"))
