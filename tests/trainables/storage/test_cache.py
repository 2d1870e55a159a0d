import os
import subprocess
import sys
import tracemalloc

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import study
from tests.photos import write_class_directories, write_image
from tests.runs import build_spec, build_step_inputs, build_striped_task
from trainables.data.domain import build_domain_from_arrays
from trainables.data.image_directory import load_directory_domain
from trainables.data.images import file_digests, image_cache
from trainables.data.images.image_cache import cache_images, get_image_cache_path
from trainables.feed import View
from trainables.loaders import array_reader
from trainables.loaders.batch_loader import ImageLoader


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STUDY_CACHE", str(tmp_path / "cache"))


def test_unchanged_files_are_neither_read_nor_decoded_again(tmp_path, monkeypatch):
    write_class_directories(tmp_path / "d", "ab")
    cache_images(first := load_directory_domain("d", tmp_path / "d"), 8)
    expected = [Image.open(path).resize((8, 8), Image.Resampling.BILINEAR) for path in first.images]
    np.testing.assert_array_equal(np.load(get_image_cache_path(first, 8)), expected)
    monkeypatch.delattr(file_digests, "compute_file_digest")
    monkeypatch.delattr(image_cache, "decode_image")
    cache_images(second := load_directory_domain("d", tmp_path / "d"), 8)
    assert get_image_cache_path(second, 8) == get_image_cache_path(first, 8)


def test_modified_file_with_same_size_and_mtime_changes_digest(tmp_path):
    path = write_image(tmp_path / "d" / "a.bmp", seed=0)
    original, status = load_directory_domain("d", path.parent), path.stat()
    os.utime(write_image(path, seed=1), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert load_directory_domain("d", path.parent).digest != original.digest


def test_only_one_of_two_concurrent_processes_decodes(tmp_path):
    write_class_directories(tmp_path / "d", "ab", 300)
    script = (
        "import sys, pathlib; from trainables.data.image_directory import load_directory_domain; "
        "from trainables.data.images.image_cache import cache_images; "
        "domain = load_directory_domain('d', pathlib.Path(sys.argv[1])); print('ready', flush=True); input(); "
        "cache_images(domain, 64)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen([sys.executable, "-c", script, tmp_path / "d"], **pipes) for _ in range(2)]
    for child in children:
        while child.stdout.readline() not in ("ready\n", ""):
            pass
    for child in children:
        print(file=child.stdin, flush=True)
    assert sorted("Decoding" in child.communicate()[0] for child in children) == [False, True]
    assert [child.returncode for child in children] == [0, 0]
    assert np.load(get_image_cache_path(load_directory_domain("d", tmp_path / "d"), 64)).shape == (600, 64, 64, 3)


def test_decoding_does_not_keep_all_pixels_in_memory(monkeypatch):
    monkeypatch.setattr("trainables.data.parallel.MAX_THREADS", 2)
    domain = build_domain_from_arrays(
        "d", np.random.default_rng(0).integers(0, 256, (2000, 4, 4), np.uint8), np.zeros(2000, int)
    )
    tracemalloc.start()
    cache_images(domain, 128)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < get_image_cache_path(domain, 128).stat().st_size / 10


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's memory maps")
def test_two_workers_map_one_copy_of_images():
    images = build_spec(task=build_striped_task(), image_size=512).data.target
    script = (
        "import sys, torch; from trainables.loaders.array_reader import ArrayReader; "
        "reader = ArrayReader(*sys.argv[1:], torch.device('cpu')); [batch.sum() for batch in reader.iter_batches(4)]; "
        "print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, images.array_path, images.index_path]
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2)]
    for worker in workers:
        worker.stdout.readline()
    mappings = [
        memory_map
        for worker in workers
        for memory_map in psutil.Process(worker.pid).memory_maps()
        if memory_map.path == str(images.array_path)
    ]
    for worker in workers:
        worker.communicate(b"\n")
    size = images.array_path.stat().st_size
    assert [mapping.rss for mapping in mappings] == pytest.approx([size, size], rel=0.02)
    assert sum(mapping.pss for mapping in mappings) == pytest.approx(size, rel=0.02)


def test_prefetching_gives_same_batches(monkeypatch):
    spec, views = build_spec(), {"source": View("source", "weak"), "target": View("target", "strong")}
    direct = ImageLoader(spec, torch.device("cpu"))
    monkeypatch.setattr(array_reader, "MIN_PREFETCH_ROW_BYTES", 0)
    prefetching = ImageLoader(spec, torch.device("cpu"))
    assert (direct.target.should_prefetch, prefetching.target.should_prefetch) == (False, True)
    for step in (0, 1, 2, 7, 8, 3):
        assert torch.equal(
            build_step_inputs(prefetching, step, views).images, build_step_inputs(direct, step, views).images
        )
    assert torch.equal(torch.cat(list(prefetching.target.iter_batches(7))), next(direct.target.iter_batches(60)))


def test_clearing_removes_every_entry_and_no_file_of_the_user(tmp_path):
    build_spec(), build_spec(freeze=True)
    partial_file = build_spec().data.source.array_path.with_name(
        f".0123abcd.{build_spec().data.source.array_path.name}"
    )
    user_files = [
        "notes.txt",
        "weights/run7/thesis.pth",
        "features/clip.npy",
        f"pixels/{'a' * 32}.npy",
        "leases/a.lease",
    ]
    for path in (partial_file, *(tmp_path / "cache" / name for name in user_files)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("content")
    cache = study.cache(clear=True)
    assert {str(path.relative_to(cache)) for path in cache.rglob("*") if path.is_file()} == set(user_files)
