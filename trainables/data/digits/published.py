"""Loaders for MNIST's training set, SVHN's test set and USPS's training set, in torchvision's file layout."""

import gzip
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainables.data.digits.array_cache import LabeledImages, load_array_domain
from trainables.data.domain import Domain
from trainables.errors import InputError


def load_mnist(data_directory: Path) -> Domain:
    directory, paths = data_directory / "MNIST" / "raw", []
    with _wrap_read_errors(directory):
        for name in ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"):
            path, gzip_path = directory / name, directory / f"{name}.gz"
            if not path.exists():
                _download_if_missing(gzip_path, "MNIST", data_directory, "https://yann.lecun.com/exdb/mnist/")
            paths.append(path if path.exists() else gzip_path)
        return load_array_domain("mnist", _read_mnist, paths)


def _read_mnist(images_path: Path, labels_path: Path) -> LabeledImages:
    images = _read_idx_file(images_path, header_size=16).reshape(-1, 28, 28)
    return images, _read_idx_file(labels_path, header_size=8).reshape(len(images))


def _read_idx_file(path: Path, header_size: int) -> NDArray[np.uint8]:
    content = path.read_bytes()
    return np.frombuffer(gzip.decompress(content) if path.suffix == ".gz" else content, np.uint8, offset=header_size)


def load_svhn(data_directory: Path) -> Domain:
    path = data_directory / "SVHN" / "test_32x32.mat"
    _download_if_missing(path, "SVHN", path.parent, "http://ufldl.stanford.edu/housenumbers/", split="test")
    with _wrap_read_errors(path):
        return load_array_domain("svhn", _read_svhn, [path])


def _read_svhn(path: Path) -> LabeledImages:
    from scipy.io import loadmat

    content = loadmat(path)  # torchvision's reader rejects a file that contains only a subset
    return content["X"].transpose(3, 0, 1, 2).copy(), content["y"].ravel() % 10


def load_usps(data_directory: Path) -> Domain:
    path = data_directory / "USPS" / "usps.bz2"
    url = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass.html#usps"
    _download_if_missing(path, "USPS", path.parent, url)
    with _wrap_read_errors(path):
        return load_array_domain("usps", _read_usps, [path])


def _read_usps(path: Path) -> LabeledImages:
    from torchvision.datasets import USPS

    dataset = USPS(path.parent)
    return dataset.data, np.array(dataset.targets)


def _download_if_missing(path: Path, name: str, root: Path, url: str, **options: str) -> None:
    """Unless `path` exists, download the torchvision data set `name` to `root`. `url` is for the error message."""
    if path.exists():
        return
    from torchvision import datasets

    download: Callable[..., object] = getattr(datasets, name)
    try:
        root.mkdir(parents=True, exist_ok=True)
        download(root, download=True, **options)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{name} is not in the data directory, and downloading it failed ({' '.join(str(error).split())[:200]}). "
            f"Download {path.name} from {url} and put it in {path.parent}, or set another data directory with --data"
        ) from error


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # gzip, bz2, SciPy and NumPy raise different types
        raise InputError(f"{path} is damaged ({error}); delete it, and the next run downloads it again") from error
