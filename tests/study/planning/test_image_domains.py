"""Bit depths, pages, file names and class names, from a study's data to its exported predictions."""

import os

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import study
from tests.custom_data import CUSTOM_DATA_SETTINGS, build_base_configuration
from tests.image_files import encode_image, encode_png
from tests.photos import write_class_directories, write_image
from tests.studies import load_plan, run_without_ray, write_study
from trainables.data.images.image_cache import cache_images, get_image_cache_path
from trainables.storage.digests import compute_bytes_digest

ENCODERS = {
    "gray.tif": lambda gray: encode_image(Image.fromarray(gray), "TIFF"),
    "lzw.tif": lambda gray: encode_image(Image.fromarray(gray), "TIFF", compression="tiff_lzw"),
    "int32.tif": lambda gray: encode_image(Image.fromarray(gray.astype(np.int32)), "TIFF"),
    "rgb.png": lambda gray: encode_png(np.dstack([gray] * 3)),
    "rgb.ppm": lambda gray: b"P6 8 8 65535\n" + np.dstack([gray] * 3).astype(">u2").tobytes(),
    "gray_alpha.png": lambda gray: encode_png(np.dstack([gray, np.full_like(gray, 65535)])),
    "rgba.png": lambda gray: encode_png(np.dstack([gray, gray, gray, np.full_like(gray, 65535)])),
}


def write_16_bit_images(directory, classes, bit_depth, name="gray.tif"):
    """Return each file's 8-bit values. Each class's first image is dark, so its values alone suggest fewer bits."""
    generator, values = np.random.default_rng(len(classes)), {}
    for class_name in classes:
        (directory / class_name).mkdir(parents=True)
        for index in range(3):
            values[path := directory / class_name / f"{index}{name}"] = generator.integers(
                0, 256 if index else 40, (8, 8)
            )
            path.write_bytes(ENCODERS[name]((values[path] * (2**bit_depth - 1) / 255).round().astype(np.uint16)))
    return values


@pytest.mark.parametrize(
    ("name", "bit_depth"), [*((name, 12) for name in ENCODERS), *(("gray.tif", depth) for depth in (8, 10, 14, 16))]
)
def test_all_images_of_a_domain_are_scaled_by_its_bit_depth(name, bit_depth, tmp_path):
    write_class_directories(tmp_path / "s", "ab")
    values = write_16_bit_images(tmp_path / "t", "abc", bit_depth, name)
    domain = build_base_configuration(tmp_path, crop=False).task.task.target.domain
    cache_images(domain, 8)
    np.testing.assert_array_equal(
        np.load(get_image_cache_path(domain, 8))[..., 1], [values[path] for path in domain.images]
    )


@pytest.mark.parametrize(("bit_depth", "is_released_identity"), [(12, False), (16, True)])
def test_only_domains_that_were_decoded_correctly_keep_their_digests(bit_depth, is_released_identity, tmp_path):
    write_class_directories(tmp_path / "s", "ab")
    write_16_bit_images(tmp_path / "t", "abc", bit_depth)
    target = build_base_configuration(tmp_path).task.task.target
    released_digest = compute_bytes_digest("".join(target.domain.digests).encode())
    assert [target.digest == released_digest, target.domain.digest == released_digest] == [is_released_identity] * 2


def test_predict_scales_a_dark_image_by_the_bit_depth_of_the_training_data(tmp_path):
    write_16_bit_images(tmp_path / "s", "ab", 12)
    path, values = next(iter(write_16_bit_images(tmp_path / "t", "abc", 12).items()))
    Image.fromarray(values.astype(np.uint8)).save(tmp_path / "8-bit.png")
    output_directory = run_without_ray(write_study(tmp_path, **CUSTOM_DATA_SETTINGS), tmp_path / "out").output_directory
    study.export(output_directory, model=True)
    actual, expected = (
        study.predict(output_directory / "best" / "best.safetensors", file) for file in (path, tmp_path / "8-bit.png")
    )
    assert actual["unknown_score"].tolist() == expected["unknown_score"].tolist()


def test_count_of_multi_page_files_is_reported(tmp_path, files):
    for index, name in enumerate(["a.tif", "b.tif", "c.gif"]):
        first, *pages = (Image.new("L", (8, 8), 20 * page + index) for page in range(10))
        first.save(tmp_path / "t" / "mug" / name, save_all=True, append_images=pages)
    for _ in ("inspected", "cached"):
        warnings = load_plan(write_study(tmp_path, **CUSTOM_DATA_SETTINGS), tmp_path).resolver.task_loader.warnings
        assert any("t has 3 files with several pages" in warning for warning in warnings)


def test_latin_1_file_names_are_predicted_and_stay_distinct(tmp_path, files):
    for seed, name in enumerate([b"caf\xe9.png", b"caf\xe8.png"]):
        write_image(tmp_path / "t" / "mug" / os.fsdecode(name), seed)
    output_directory = run_without_ray(write_study(tmp_path, **CUSTOM_DATA_SETTINGS), tmp_path / "out").output_directory
    study.export(output_directory, model=True, predictions=True)
    study.predict(output_directory / "best" / "best.safetensors", tmp_path / "t", out=tmp_path / "labels.csv")
    for path in (tmp_path / "labels.csv", output_directory / "best" / "best.seed0.csv"):
        assert {f"{tmp_path}/t/mug/caf\\xe{digit}.png" for digit in "89"} < set(pd.read_csv(path)["path"])


def test_source_class_named_unknown_differs_from_rejection(tmp_path):
    write_class_directories(tmp_path / "s", ["cat", "unknown"])
    write_class_directories(tmp_path / "t", ["cat", "unknown", "zebra"])
    output_directory = run_without_ray(
        write_study(tmp_path, **CUSTOM_DATA_SETTINGS, reject_threshold=-1), tmp_path / "out"
    ).output_directory
    study.export(output_directory, model=True, predictions=True)
    stored, model = (
        pd.read_csv(output_directory / "best" / "best.seed0.csv"),
        output_directory / "best" / "best.safetensors",
    )
    assert stored["label"].unique().tolist() == ["cat", "unknown", "(unknown)"]
    assert {*stored["prediction"], *study.predict(model, tmp_path / "t")["prediction"]} == {"(unknown)"}
