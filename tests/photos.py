"""Writers for small image directories and list files."""

import zlib

import numpy as np
from PIL import Image


def write_image(path, seed=None, image_size=12):
    """Write random pixels. The default seed is a hash of the last three components of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(zlib.crc32("/".join(path.parts[-3:]).encode()) if seed is None else seed)
    Image.fromarray(rng.integers(0, 256, (image_size, image_size, 3), dtype=np.uint8)).save(path)
    return path


def write_class_directories(root, classes, count=4):
    """Write `count` images per class, and return the path and the class of each."""
    return [(write_image(root / name / f"photo {i}.png"), name) for name in classes for i in range(count)]


def write_list(path, lines):
    path.write_text("".join(f"{image} {label}\n" for image, label in lines), encoding="utf-8")
    return path
