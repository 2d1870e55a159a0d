"""The image cache: each domain is decoded and resized once, into one `.npy` file that workers memory-map."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from trainables.code_analysis.training_code import get_edit_digest
from trainables.data.domain import Domain, ImageSource
from trainables.data.images.decoding import decode_image, resize_image
from trainables.data.images.pooled_array import write_pooled_array
from trainables.data.parallel import map_in_parallel, track_progress
from trainables.errors import InputError
from trainables.storage.atomic_write import write_atomically
from trainables.storage.cache import create_array_file, get_cache_path, lock_cache_entry, wrap_cache_write_errors
from trainables.storage.digests import compute_bytes_digest


class UnreadableImagesError(InputError):
    """Images cannot be decoded. `failures` has a message `PATH: CAUSE` for each of them."""

    def __init__(self, failures: list[str]) -> None:
        self.failures = sorted(set(failures))
        subject = "1 image" if len(self.failures) == 1 else f"{len(self.failures):,} images"
        super().__init__("\n  ".join([f"{subject} cannot be read; replace or remove them:", *self.failures]))


def get_image_cache_path(domain: Domain, image_size: int) -> Path:
    """Return the path of the cache entry. Edited decoding code gets a separate entry."""
    suffix = f"-{edit_digest}" if (edit_digest := get_edit_digest(__name__)) else ""
    return get_cache_path("pixels", f"{domain.digest}-{image_size}{suffix}.npy")


def cache_images(domain: Domain, image_size: int) -> None:
    path = get_image_cache_path(domain, image_size)
    with lock_cache_entry(path) as is_missing:
        if is_missing and domain.parts:
            for part in domain.parts:
                cache_images(part, image_size)
            write_pooled_array(domain, [get_image_cache_path(part, image_size) for part in domain.parts], path)
        elif is_missing:
            with create_array_file(path, (len(domain.images), image_size, image_size, 3), np.uint8) as file:
                _decode_domain(domain, image_size, "Decoding", file.write)


def check_images(domain: Domain) -> None:
    """Raise the `UnreadableImagesError` that `cache_images` would raise, without storing the decoded images."""
    for part in domain.parts or [domain]:
        has_files = any(isinstance(image, Path) for image in part.images)
        if has_files and not get_cache_path("checked", part.digest).exists():
            _decode_domain(part, 8, "Checking", lambda _pixels: None)


def decode_images(
    images: Sequence[ImageSource],
    digests: Sequence[str] | None,
    image_size: int,
    bit_depth: int | None,
    description: str,
) -> Iterator[bytes]:
    """Yield the resized RGB bytes of each image, in order. If `digests` is not None, verify each file against it.

    After a failure nothing more is yielded, but the remaining images are still decoded, so that one
    `UnreadableImagesError` lists all failures.
    """

    def decode_row(row: int) -> bytes | str:
        """Return the pixels, or an error message."""
        image_source = images[row]
        try:
            if isinstance(image_source, Path):
                image = _load_image(image_source, digests[row] if digests else None, image_size, bit_depth)
            else:
                image = resize_image(Image.fromarray(image_source), image_size).convert("RGB")
            return image.tobytes()
        except UnidentifiedImageError:
            return f"{image_source}: it is not a JPEG, PNG, BMP, WebP, AVIF, TIFF, GIF or PPM image"
        except MemoryError:
            return f"{image_source}: there is not enough memory to decode it"
        except Exception as error:  # Pillow's decoders raise many different types
            return f"{image_source}: {str(error) or type(error).__name__}"

    failures = []
    for result in track_progress(map_in_parallel(decode_row, range(len(images))), len(images), description):
        if isinstance(result, str):
            failures.append(result)
        elif not failures:
            yield result
    if failures:
        raise UnreadableImagesError(failures)


def _decode_domain(domain: Domain, image_size: int, action: str, write_pixels: Callable[[bytes], object]) -> None:
    """Pass each decoded image to `write_pixels`, and then record that the domain has no unreadable image."""
    description = f"{action} {len(domain.images):,} images of {domain.name}"
    for pixels in decode_images(domain.images, domain.digests, image_size, domain.bit_depth, description):
        write_pixels(pixels)
    with wrap_cache_write_errors():
        write_atomically(get_cache_path("checked", domain.digest), b"")


def _load_image(path: Path, expected_digest: str | None, image_size: int, bit_depth: int | None) -> Image.Image:
    content = path.read_bytes()
    if not content:
        raise ValueError("it is empty")
    if expected_digest and compute_bytes_digest(content) != expected_digest:
        raise ValueError("it changed while the study was starting")
    return decode_image(content, image_size, bit_depth)
