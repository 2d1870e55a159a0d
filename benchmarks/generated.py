"""Writes random images with the file formats, sizes and counts of the real data sets, for machines without them."""

import gzip
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import savemat

from trainables.data.catalog import KNOWN_DOMAINS
from trainables.data.published_splits import OFFICE_31

OFFICE_IMAGE_SIZES = {"amazon": 300, "dslr": 1000, "webcam": 500}


def write_digits(data_directory: Path, mnist_images: int = 60_000, svhn_images: int = 10_000) -> None:
    rng = np.random.default_rng(0)
    (mnist_directory := data_directory / "MNIST" / "raw").mkdir(parents=True)
    mnist_pixels = rng.bytes(mnist_images * 28 * 28)
    mnist_labels = (np.arange(mnist_images) % 10).astype(np.uint8).tobytes()
    (mnist_directory / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + mnist_pixels, 1))
    (mnist_directory / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + mnist_labels, 1))
    (svhn_directory := data_directory / "SVHN").mkdir()
    svhn_pixels = rng.integers(256, size=(32, 32, 3, svhn_images), dtype=np.uint8)
    savemat(svhn_directory / "test_32x32.mat", {"X": svhn_pixels, "y": np.arange(svhn_images)[:, None] % 10 + 1})


def write_office(data_directory: Path, domain: str) -> None:
    """Write one Office-31 domain. The noise is upsampled, so that a file decodes about as fast as a photo."""
    rng, image_size = np.random.default_rng(list(domain.encode())), OFFICE_IMAGE_SIZES[domain]
    for index in range(KNOWN_DOMAINS[f"office31/{domain}"].published_image_count or 0):
        class_name = OFFICE_31.classes[index % len(OFFICE_31.classes)]
        class_directory = data_directory / "office31" / domain / "images" / class_name
        class_directory.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(24, 24, 3), dtype=np.uint8))
        image.resize((image_size, image_size)).save(class_directory / f"{index}.jpg")
