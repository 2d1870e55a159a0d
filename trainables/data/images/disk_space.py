"""A check of the disk space that decoded images need, before any of them is written."""

import shutil
from collections.abc import Iterable

from rich.filesize import decimal

from trainables.data.domain import Domain
from trainables.data.images.image_cache import get_image_cache_path
from trainables.errors import InputError
from trainables.storage.cache import get_cache_directory

MIN_REPORTED_BYTES = 5 * 10**9


def check_image_cache_space(requests: Iterable[tuple[Domain, int]]) -> str | None:
    """Return a warning if caching each domain at its image size takes much space. Raise `InputError` if too much."""
    sizes_by_path = {
        get_image_cache_path(cached_domain, image_size): 3 * image_size**2 * len(cached_domain.digests)
        for domain, image_size in requests
        for cached_domain in (domain, *domain.parts)
    }
    required_bytes = sum(size for path, size in sizes_by_path.items() if not path.exists())
    if required_bytes < MIN_REPORTED_BYTES:  # `create_array_file` checks each entry
        return None
    directory = get_cache_directory()
    free_bytes = shutil.disk_usage(next(path for path in (directory, *directory.parents) if path.exists())).free
    summary = f"decoded images need {decimal(required_bytes)} more in {directory}, which has {decimal(free_bytes)} free"
    if required_bytes > free_bytes:
        raise InputError(
            f"the {summary}; set STUDY_CACHE to a directory on a larger disk, or set `max_images_per_class`"
        )
    return f"The {summary}. For a smaller pilot study, set `max_images_per_class`."
