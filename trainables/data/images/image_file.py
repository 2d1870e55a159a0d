"""Opening an image file with Pillow, in bounded memory and even if its metadata is corrupt."""

import io
import struct
import threading
import warnings
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager

from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

MAX_PIXELS = 250_000_000  # the limit for one image, and for all threads together; it admits 200-megapixel photos
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")
JPEG_SIGNATURE = b"\xff\xd8"
JPEG_METADATA_MARKERS = (0xE1, 0xE2, 0xED)  # EXIF and XMP; ICC and multi-picture; Photoshop
JPEG_START_OF_SCAN = 0xDA
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT")
PNG_ORIENTATION_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")


class PixelBudget:
    """A counting semaphore for the pixels that threads have in memory."""

    def __init__(self, pixel_count: int) -> None:
        self._available, self._condition = pixel_count, threading.Condition()

    @contextmanager
    def reserve_pixels(self, pixel_count: int) -> Iterator[None]:
        with self._condition:
            self._condition.wait_for(lambda: self._available >= pixel_count)
            self._available -= pixel_count
        try:
            yield
        finally:
            with self._condition:
                self._available += pixel_count
                self._condition.notify_all()


_BUDGET = PixelBudget(MAX_PIXELS)


def open_image(content: bytes) -> ImageFile.ImageFile:
    """Parse the header. No pixel is decoded yet."""
    Image.MAX_IMAGE_PIXELS = None  # Pillow would warn below MAX_PIXELS
    warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin", append=True)  # corrupt EXIF
    if content.startswith(PNG_SIGNATURE):
        content = _remove_unreadable_png_metadata(content)
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
    except UnidentifiedImageError:
        if not content.startswith(JPEG_SIGNATURE):
            raise
        content, exif = _split_jpeg_metadata(content)
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        image.info["exif"] = exif  # its orientation may still be readable
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it has {image.width * image.height:,} pixels, and the limit is {MAX_PIXELS:,}")
    return image


@contextmanager
def reserve_memory(image: Image.Image) -> Iterator[None]:
    """Wait until the pixels of `image` fit in the budget that all threads use, and close `image` on exit."""
    with _BUDGET.reserve_pixels(image.width * image.height), closing(image):
        yield


def _split_jpeg_metadata(content: bytes) -> tuple[bytes, bytes]:
    """Return the file without its metadata segments, some of which Pillow parses on opening, and its EXIF data."""
    segments, exif, start = [JPEG_SIGNATURE], b"", len(JPEG_SIGNATURE)
    while start + 4 <= len(content):
        prefix, marker, length = struct.unpack_from(">BBH", content, start)
        if prefix != 0xFF or marker in (JPEG_START_OF_SCAN, 0xFF):
            break
        segment = content[start : start + length + 2]
        if marker not in JPEG_METADATA_MARKERS:
            segments.append(segment)
        elif segment[4:].startswith(b"Exif"):
            exif = exif or segment[4:]
        start += length + 2
    return b"".join([*segments, content[start:]]), exif


def _remove_unreadable_png_metadata(content: bytes) -> bytes:
    """Drop unneeded and unreadable metadata chunks. Pillow rejects a file if one is corrupt or very large."""
    chunks, start, view = [], len(PNG_SIGNATURE), memoryview(content)
    while start + 12 <= len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, start)
        chunk = view[start : start + length + 12]
        if chunk_type in PNG_PIXEL_CHUNKS or _is_readable_png_chunk(chunk_type, chunk):
            chunks.append(chunk)
        start += length + 12
    return b"".join([PNG_SIGNATURE, *chunks, view[start:]])


def _is_readable_png_chunk(chunk_type: bytes, chunk: memoryview) -> bool:
    """Return whether this metadata chunk can contain the orientation, and Pillow's parser accepts it."""
    if chunk_type not in PNG_ORIENTATION_CHUNKS or zlib.crc32(chunk[4:-4]).to_bytes(4) != chunk[-4:]:
        return False
    try:
        PngImagePlugin.PngStream(io.BytesIO(chunk[8:-4])).call(chunk_type, 0, len(chunk) - 12)
    except (ValueError, SyntaxError):
        return False
    return True
