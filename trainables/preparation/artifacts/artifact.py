"""The description of an input file by its content."""

from dataclasses import dataclass
from pathlib import Path

from trainables.storage.cache import get_cache_path
from trainables.storage.digests import compute_digest


@dataclass(frozen=True)
class Artifact:
    """One input file of a run.

    An entry's name does not determine its bytes: features, for example, differ between devices. Hence the checksum.
    """

    name: str  # `category/file` for a cache entry, and the content digest for a file that a custom method reads
    byte_count: int
    checksum: str  # CRC-32

    @property
    def key(self) -> str:
        """The name under which the driver serves the file, and a node caches it."""
        return compute_digest([self.name, self.byte_count, self.checksum])

    @property
    def fetched_path(self) -> Path:
        return get_cache_path("fetched", self.key)
