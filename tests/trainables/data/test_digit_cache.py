"""The cache of the digit domains' arrays."""

import numpy as np
import pytest
import scipy.io
from sklearn.datasets import load_digits

from benchmarks.generated import write_digits
from trainables.data.catalog import KNOWN_DOMAINS
from trainables.storage.cache import clear_cache, get_cache_directory

load_svhn = KNOWN_DOMAINS["svhn"].load


@pytest.fixture(autouse=True)
def data_and_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STUDY_CACHE", str(tmp_path / "cache"))
    write_digits(tmp_path, 20, 10)


def assert_equal_domains(actual, expected):
    assert (actual.digests, actual.original_indices) == (expected.digests, expected.original_indices)
    np.testing.assert_array_equal(actual.labels, expected.labels)
    np.testing.assert_array_equal(actual.images, expected.images)


def test_unchanged_file_is_not_parsed_again(tmp_path, monkeypatch):
    expected = load_svhn(tmp_path)
    monkeypatch.delattr(scipy.io, "loadmat")
    assert_equal_domains(load_svhn(tmp_path), expected)
    clear_cache()
    assert not list(get_cache_directory().iterdir())


def test_modified_file_is_parsed_again(tmp_path):
    original, path = load_svhn(tmp_path), tmp_path / "SVHN" / "test_32x32.mat"
    content = scipy.io.loadmat(path)
    scipy.io.savemat(path, {"X": 255 - content["X"], "y": content["y"]})
    assert load_svhn(tmp_path).digest != original.digest


def test_damaged_entry_is_reported_once_and_rebuilt(tmp_path, capsys):
    expected = load_svhn(tmp_path)
    (entry,) = (get_cache_directory() / "digits").iterdir()
    content = entry.read_bytes()
    entry.write_bytes(content[:1000] + bytes(1000) + content[2000:])
    for _ in range(2):
        assert_equal_domains(load_svhn(tmp_path), expected)
    assert capsys.readouterr().out.count(f"{entry} is damaged") == 1


def test_unwritable_cache_does_not_prevent_loading(tmp_path):
    get_cache_directory().touch()
    assert len(load_svhn(tmp_path).digests) == 10


def test_handwriting_equals_the_digits_of_scikit_learn(tmp_path):
    actual, expected = KNOWN_DOMAINS["handwriting"].load(tmp_path), load_digits()
    np.testing.assert_array_equal(actual.labels.astype(int), expected.target[actual.original_indices])
    np.testing.assert_array_equal(actual.images, (expected.images[actual.original_indices] * 255 / 16).round())
