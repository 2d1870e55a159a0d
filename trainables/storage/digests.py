"""Content digests, which name runs, images and cache entries."""

import hashlib
import json
from pathlib import Path

BLOCK_BYTES = 2**18


def compute_digest(value: object) -> str:
    """Return a digest of JSON-serializable data. Floats are rounded to 12 digits, as the rest varies by platform."""
    rounded = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.12g}"))
    return hashlib.sha256(json.dumps(rounded, sort_keys=True).encode()).hexdigest()[:20]


def compute_bytes_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def compute_file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    # `hashlib.file_digest` zeroes a buffer for each file, which takes longer than hashing a small image.
    with path.open("rb", buffering=0) as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()[:32]
