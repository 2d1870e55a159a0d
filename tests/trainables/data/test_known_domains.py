"""Loading, splitting and caching the digit domains."""

import gzip
import shutil
import urllib.request

import numpy as np
import pytest
from PIL import Image
from torchvision import datasets

from benchmarks.generated import write_digits
from trainables.data.catalog import KNOWN_DOMAINS
from trainables.data.images.image_cache import cache_images, get_image_cache_path
from trainables.data.published_splits import DIGITS
from trainables.data.task import build_task
from trainables.errors import InputError


@pytest.mark.parametrize(
    ("setting", "source_classes", "target_classes"),
    [
        ("closed", "0123456789", "0123456789"),
        ("partial", "0123456789", "01234"),
        ("open", "01234", "0123456789"),
        ("open_partial", "0123456", "0123789"),
    ],
)
def test_digit_splits_select_expected_classes(setting, source_classes, target_classes, tmp_path):
    write_digits(tmp_path, 40, 30)
    source, target = (KNOWN_DOMAINS[name].load(tmp_path) for name in ("mnist", "svhn"))
    task = build_task(source, target, DIGITS.splits[setting])
    assert "".join(task.split.known) == source_classes
    assert np.array(task.split.known)[task.source.labels].tolist() == source.labels[task.source.rows].tolist()
    assert "".join(sorted(task.true_classes)) == "".join(name * 3 for name in target_classes)


def test_mnist_loads_compressed_or_uncompressed(tmp_path):
    write_digits(tmp_path, 20, 10)
    compressed_domain = KNOWN_DOMAINS["mnist"].load(tmp_path)
    for path in list((tmp_path / "MNIST" / "raw").iterdir()):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    assert KNOWN_DOMAINS["mnist"].load(tmp_path).digest == compressed_domain.digest


@pytest.mark.parametrize("name", ["mnist", "svhn", "usps"])
def test_failed_download_error_has_url_and_directory(name, tmp_path, monkeypatch):
    def raise_url_error(*_arguments, **_options):
        raise urllib.error.URLError("no route")

    monkeypatch.setattr(urllib.request, "urlopen", raise_url_error)
    with pytest.raises(InputError, match=rf"Download \S+ from http.* and put it in {tmp_path}/{name.upper()}"):
        KNOWN_DOMAINS[name].load(tmp_path)


def test_truncated_file_is_reported_as_damaged(tmp_path):
    write_digits(tmp_path, 20, 10)
    path = tmp_path / "SVHN" / "test_32x32.mat"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"test_32x32\.mat is damaged"):
        KNOWN_DOMAINS["svhn"].load(tmp_path)


def test_cached_pixels_are_the_resized_images_in_digest_order(tmp_path):
    domain = KNOWN_DOMAINS["handwriting"].load(tmp_path)
    cache_images(domain, 16)
    pixels = np.load(get_image_cache_path(domain, 16))
    assert pixels.shape == (1797, 16, 16, 3)
    assert list(domain.digests) == sorted(domain.digests)
    expected = Image.fromarray(domain.images[5]).convert("RGB").resize((16, 16), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(pixels[5], expected)


@pytest.mark.full
def test_real_digits_agree_with_torchvision(real_data, tmp_path):
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for path in (real_data / "MNIST" / "raw").glob("*.gz"):
        with gzip.open(path) as compressed_file, (raw / path.stem).open("wb") as uncompressed_file:
            shutil.copyfileobj(compressed_file, uncompressed_file)
    reference, domain = datasets.MNIST(tmp_path), KNOWN_DOMAINS["mnist"].load(real_data)
    expected = {
        (image.tobytes(), str(label))
        for image, label in zip(reference.data.numpy(), reference.targets.tolist(), strict=True)
    }
    assert {(image.tobytes(), label) for image, label in zip(domain.images, domain.labels, strict=True)} == expected
    assert len(KNOWN_DOMAINS["usps"].load(real_data).digests) == 7291
    svhn = KNOWN_DOMAINS["svhn"].load(real_data)
    assert svhn.classes == list("0123456789")
    assert max(svhn.classes, key=svhn.labels.tolist().count) == "1"
