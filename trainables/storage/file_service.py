"""The interface through which a worker reads and writes the driver's files."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

Chunk = bytes | memoryview


class FileKey(NamedTuple):
    """Names one of the driver's files. It is not a path: the driver serves only the keys that it has registered."""

    job_id: str | None  # None for an artifact, which is an input that jobs share
    name: str


class FileService(Protocol):
    """The driver implements this interface, and a worker process has a proxy for it. Calls block, in any thread."""

    def read_chunks(self, key: FileKey) -> Iterator[Chunk]:
        """Yield the file's content in chunks of bounded size."""

    def write_chunks(self, key: FileKey, chunks: Iterable[Chunk]) -> None:
        """Replace the file atomically, and return when it is on disk."""
