"""The transfer of a run's cache entries to a node that does not see the driver's cache."""

import pickle
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from tests.nodes import HiddenDriver, train_on_node, train_spec
from tests.runs import MINING_SETTINGS, build_spec
from trainables.errors import InputError
from trainables.preparation.artifacts.fetcher import ArtifactFetcher
from trainables.preparation.serialized_spec import SerializedRunSpec
from trainables.runtime.job_file_client import TransferCanceledError
from trainables.storage import cache
from trainables.storage.file_service import FileKey
from trainables.storage.job_files import CHUNK_BYTES, NodeError


@pytest.fixture
def driver(tmp_path, monkeypatch):
    monkeypatch.setenv("STUDY_CACHE", str(tmp_path / "driver"))
    return HiddenDriver(tmp_path / "driver")


@pytest.fixture
def move_to_node(driver, tmp_path, monkeypatch):
    def send_and_move(spec):
        serialized_spec = driver.send_spec(spec)
        driver.hide_files()
        monkeypatch.setenv("STUDY_CACHE", str(tmp_path / "node"))
        return serialized_spec

    return send_and_move


def list_fetched_files():
    return [path for path in cache.get_cache_directory().glob("fetched/*") if path.suffix != ".lock"]


@pytest.mark.parametrize(
    ("settings", "expected_categories"),
    [
        ({}, ["members"] * 2 + ["pixels"] * 2),
        ({"method": "source_only", "freeze": True}, ["features"] * 2 + ["members"] * 2),
        ({"freeze": True}, ["features"] * 3 + ["members"] * 2),
        (MINING_SETTINGS | {"freeze": True}, ["features"] * 2 + ["members"] * 2 + ["pixels"]),
        ({"method": "clip_distillation"}, ["features"] * 3 + ["members"] * 2),  # the test's embeddings are the third
    ],
    ids=["images", "frozen", "strong view", "mined negatives", "text embeddings"],
)
def test_node_fetches_only_what_run_reads_and_computes_same_bytes(settings, expected_categories, driver, move_to_node):
    build_spec(freeze=True)  # so that the driver has entries that the run does not read
    expected = train_spec(spec := build_spec(**settings))
    serialized_spec = move_to_node(spec)
    assert bytes(driver.directory) not in pickle.dumps(serialized_spec)
    assert train_on_node(serialized_spec, driver) == expected
    assert sorted(artifact.name.partition("/")[0] for artifact in serialized_spec.artifacts) == expected_categories
    assert len(driver.read_keys) == len(expected_categories)


def test_shared_cache_is_neither_copied_nor_read(driver, monkeypatch):
    spec = build_spec()
    monkeypatch.delattr(cache, "compute_checksum")
    serialized_spec = driver.send_spec(spec)
    with serialized_spec.load_spec(serialized_spec.fetch_files(ArtifactFetcher(driver))) as loaded_spec:
        assert (loaded_spec.data, driver.read_keys, list_fetched_files()) == (spec.data, [], [])


def test_concurrent_workers_fetch_once_and_damaged_copy_is_fetched_again(driver, move_to_node):
    serialized_spec = move_to_node(build_spec())
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(serialized_spec.fetch_files, [ArtifactFetcher(driver)] * 6))
    assert (len(driver.read_keys), results) == (4, results[:1] * 6)
    rng = np.random.default_rng(0)
    for path in list_fetched_files():
        damaged = bytearray(content := path.read_bytes())
        damaged[rng.integers(len(content))] ^= 1
        path.write_bytes(damaged)
        serialized_spec.fetch_files(ArtifactFetcher(driver))
        assert (path.read_bytes(), driver.read_keys[-1]) == (content, path.name)
    assert len(driver.read_keys) == 8
    assert cache.get_cache_size() > sum(artifact.byte_count for artifact in serialized_spec.artifacts)
    with serialized_spec.load_spec(results[0]):
        cache.clear_cache()
        assert len(list_fetched_files()) == 4
    cache.clear_cache()
    assert list_fetched_files() == []


def test_entry_with_same_name_and_other_bytes_is_neither_used_nor_changed(driver, move_to_node):
    expected = train_spec(spec := build_spec("source_only", freeze=True))
    serialized_spec = move_to_node(spec)
    path = build_spec("source_only", freeze=True).data.source.features_path
    features = np.load(path)[::-1].copy()
    path.unlink()
    with cache.lock_cache_entry(path):
        np.save(path, features)
    assert train_on_node(serialized_spec, driver) == expected
    assert cache.is_intact(path)
    np.testing.assert_array_equal(np.load(path), features)
    assert len(driver.read_keys) == 1


def test_interrupted_or_damaged_transfer_leaves_no_file(driver, move_to_node):
    def read_and_disconnect(key):
        yield b"1"
        raise ConnectionError

    serialized_spec = move_to_node(build_spec())
    flip_bytes = SimpleNamespace(read_chunks=lambda key: (chunk[::-1] for chunk in driver.read_chunks(key)))
    for fetcher, error_type in [
        (ArtifactFetcher(SimpleNamespace(read_chunks=read_and_disconnect)), ConnectionError),
        (ArtifactFetcher(flip_bytes), InputError),
        (ArtifactFetcher(driver, is_canceled=lambda: True), TransferCanceledError),
    ]:
        with pytest.raises(error_type):
            serialized_spec.fetch_files(fetcher)
        assert list_fetched_files() == []


def test_full_or_unwritable_cache_is_node_error_before_transfer(driver, move_to_node, tmp_path, monkeypatch):
    serialized_spec = move_to_node(build_spec())
    (tmp_path / "node").touch()
    with pytest.raises(NodeError, match=rf"{tmp_path}/node, cannot be written to .* a file of \d.* set STUDY_CACHE"):
        serialized_spec.fetch_files(ArtifactFetcher(driver))
    (tmp_path / "node").unlink()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(NodeError, match="has 100 bytes free"):
        serialized_spec.fetch_files(ArtifactFetcher(driver))
    assert driver.read_keys == []


def test_registry_serves_only_registered_files(driver):
    spec = build_spec()
    unregistered_key = SerializedRunSpec(spec).artifacts[0].key
    for name in (unregistered_key, str(spec.data.source.pixels_path), "../members"):
        with pytest.raises(InputError, match="not the key of a registered artifact"):
            list(driver.registry.read_chunks(FileKey(None, name)))


def test_entry_that_driver_has_lost_fails_run(driver):
    spec = build_spec()
    spec.data.target.pixels_path.write_bytes(b"damaged")
    with pytest.raises(InputError, match="is missing or damaged; run the study again"):
        train_on_node(driver.send_spec(spec), driver)


def test_transfer_uses_bounded_memory(driver):
    (path := driver.directory.with_name("large")).write_bytes(bytes(12 * CHUNK_BYTES))
    artifact = driver.registry.add_method_file(path, None)
    tracemalloc.start()
    try:
        fetched_path = ArtifactFetcher(driver.registry).fetch_file(artifact, "large")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (fetched_path.stat().st_size, peak_bytes < 4 * CHUNK_BYTES) == (12 * CHUNK_BYTES, True)
