"""Encoders for test images, including the 16-bit color PNG files that Pillow cannot write."""

import io
import struct
import zlib

PNG_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by channel count


def encode_image(image, image_format, **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def make_png_chunk(chunk_type, data):
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


def encode_png(samples):
    """`samples` is height × width × channels, of uint8 or uint16."""
    height, width, channel_count = samples.shape
    header = struct.pack(">IIBB3x", width, height, 8 * samples.itemsize, PNG_COLOR_TYPES[channel_count])
    compressor = zlib.compressobj(1)
    rows = [compressor.compress(b"\0" + row.astype(samples.dtype.newbyteorder(">")).tobytes()) for row in samples]
    chunks = {b"IHDR": header, b"IDAT": b"".join([*rows, compressor.flush()]), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(make_png_chunk(*item) for item in chunks.items())
