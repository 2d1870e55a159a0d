"""`study export --onnx`. The files are run by onnxruntime, and compared with `study predict` and stored predictions."""

import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import ExifTags, Image
from typer.testing import CliRunner

import study
from study.cli import app
from tests.custom_methods import write_method
from tests.runs import IMAGE_METHODS, generate_striped_images
from tests.studies import run_without_ray, write_study
from trainables.errors import InputError
from trainables.inference.onnx_graph import ServingNetwork

ROOT = Path(__file__).parents[3]
CLASSES = ["a & b", 'c "d"', "猫"]
BASE_SETTINGS = {"setting": ..., "image_size": 14, "batch_size": 8, "steps": 6, "seeds": 1, "precision": "float32"}
SCORE_FUNCTION = "def unknown_score(self, features, logits):\n        return {}"
BLOCK_TORCH = "import sys; sys.modules.update(dict.fromkeys(['torch', 'onnx', 'study', 'trainables']))\n"


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("domains")
    for domain, class_count in (("source", 3), ("target", 4)):
        images, labels = generate_striped_images(24, class_count, seed=class_count, image_size=24)
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            class_directory = directory / domain / [*CLASSES, "other"][label]
            class_directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(class_directory / f"{index}.png")
    return BASE_SETTINGS | {domain: str(directory / domain) for domain in ("source", "target")}


def train_study(path):
    return run_without_ray(path, path.parent / "out").output_directory


def assert_onnx_matches(model_path, expected):
    """Compare with a table of predictions, for one image and for all of them in one batch."""
    session = onnxruntime.InferenceSession(model_path)
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    size, names = metadata["preprocessing"]["resize"], np.array([*metadata["classes"], "unknown"])
    assert [(port.name, port.shape) for port in (*session.get_inputs(), *session.get_outputs())] == [
        ("images", ["N", *size, 3]),
        ("logits", ["N", len(metadata["classes"])]),
        ("unknown_score", ["N"]),
        ("prediction", ["N"]),
    ]
    images = np.stack(
        [Image.open(path).convert("RGB").resize(size, Image.Resampling.BILINEAR) for path in expected["path"]]
    )
    for row_count in (1, len(images)):
        logits, scores, predictions = session.run(None, {"images": images[:row_count]})
        assert names[predictions].tolist() == expected["prediction"].tolist()[:row_count]
        assert names[logits.argmax(1)].tolist() == expected["best_class"].tolist()[:row_count]
        np.testing.assert_allclose(scores, expected["unknown_score"][:row_count], atol=2e-3)
    for directory in (ROOT, sys.prefix, model_path.parents[2]):
        assert str(directory).encode() not in model_path.read_bytes()
    return metadata


def run_documented_example(model_path, image_paths):
    """Return the labels that the program in docs/exports.md prints, in a process that cannot import torch."""
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "exports.md").read_text(), re.DOTALL)
    command = [sys.executable, "-c", BLOCK_TORCH + source, model_path, *image_paths]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [line.split("\t")[1] for line in output.splitlines()]


@pytest.mark.parametrize("freeze", [False, True])
def test_every_built_in_method_reproduces_its_stored_predictions(freeze, settings, tmp_path, monkeypatch, capfd):
    monkeypatch.delattr("trainables.inference.onnx_file.convert_by_export")  # the fast exporter must suffice
    directory = train_study(write_study(tmp_path, **settings, freeze=freeze, grid={"method": IMAGE_METHODS}))
    capfd.readouterr()
    paths = study.export(directory, onnx=True, predictions=True)
    assert capfd.readouterr() == ("", "")
    all_metadata = [
        assert_onnx_matches(path, pd.read_csv(path.with_suffix(".seed0.csv")))
        for path in paths
        if path.suffix == ".onnx"
    ]
    assert {metadata["method"] for metadata in all_metadata} == set(IMAGE_METHODS)
    assert all(metadata["classes"] == CLASSES for metadata in all_metadata)
    assert not list(directory.glob("best/*.safetensors"))


@pytest.mark.parametrize("backbone", ["resnet10t", "test_vit"])
def test_timm_backbone_matches_predict_despite_bfloat16_device(backbone, settings, tmp_path, monkeypatch):
    overrides = {"backbone": backbone, "pretrained": False, "image_size": 32, "steps": 2, "precision": "auto"}
    directory = train_study(write_study(tmp_path, **settings | overrides))
    assert CliRunner().invoke(app, ["export", str(directory), "--model", "--onnx"]).exit_code == 0
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert_onnx_matches(
        directory / "best/best.onnx", study.predict(directory / "best/best.safetensors", settings["target"])
    )


def test_threshold_is_inside_and_a_changed_one_removes_the_file(settings, tmp_path):
    directory = train_study(write_study(tmp_path, **settings, reject_threshold="fitted"))
    model_path = directory / "best/best.onnx"
    study.export(directory, onnx=True, predictions=True)
    expected = pd.read_csv(directory / "best/best.seed0.csv")
    assert 0 < (expected["prediction"] == "unknown").mean() < 1
    threshold = pd.read_csv(directory / "runs.csv")["threshold"][0]
    assert assert_onnx_matches(model_path, expected)["threshold"] == pytest.approx(threshold, rel=1e-4)
    study.export(directory)
    assert model_path.exists()

    train_study(write_study(tmp_path, **settings, reject_threshold="none"))
    assert not list(directory.glob("best/*.onnx"))
    study.export(directory, onnx=True)
    assert assert_onnx_matches(model_path, expected.assign(prediction=expected["best_class"]))["threshold"] is None


def test_documented_example_decodes_and_resizes_like_predict(settings, tmp_path):
    directory = train_study(write_study(tmp_path, **settings | {"steps": 40}, reject_threshold="none"))
    study.export(directory, model=True, onnx=True)
    (tmp_path / "new").mkdir()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for index, pixels in enumerate(generate_striped_images(6, 3, seed=0, image_size=24)[0]):
        image = Image.fromarray(pixels).resize((300, 200))
        image.rotate(90, expand=True).save(tmp_path / "new" / f"rotated{index}.jpg", exif=exif)
        image.convert("L").save(tmp_path / "new" / f"gray{index}.png")
        transparent = Image.new("RGBA", image.size, "black")
        transparent.putalpha(image.convert("L").point(lambda value: 255 - value))
        transparent.save(tmp_path / "new" / f"transparent{index}.png")
    expected = study.predict(directory / "best/best.safetensors", tmp_path / "new")
    assert set(expected["prediction"]) == set(CLASSES)
    assert run_documented_example(directory / "best/best.onnx", expected["path"]) == expected["prediction"].tolist()


@pytest.mark.parametrize(
    "expression",
    ["-(logits.double() * 50).exp().sum(1).log() / 50", "features.view(len(features), 2, -1).amax(2).mean(1)"],
    ids=["float64", "len"],
)
def test_custom_score_is_exported(expression, settings, tmp_path, capfd):
    directory = train_study(write_method(tmp_path, settings, members=SCORE_FUNCTION.format(expression)))
    capfd.readouterr()
    study.export(directory, onnx=True, predictions=True)
    assert capfd.readouterr() == ("", "")
    assert_onnx_matches(directory / "best/best.onnx", pd.read_csv(directory / "best/best.seed0.csv"))


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("logits.amax(1) if features.sum() < 1e9 else logits.amin(1)", "cannot be converted to ONNX"),
        ("logits.amax(1) - logits.amax(1).mean()", "at batch size 1, its unknown_score is 0 where"),
    ],
    ids=["branch", "batch statistic"],
)
def test_unsupported_custom_method_keeps_all_other_files(expression, cause, settings, tmp_path, capfd):
    grid = {"method": ..., "grid": {"method": ["mine.py:Mine", "dance"]}}
    directory = train_study(write_method(tmp_path, settings | grid, members=SCORE_FUNCTION.format(expression)))
    capfd.readouterr()
    with pytest.raises(InputError, match=f"{cause}.*In mine.py, .*\nAll other files were written"):
        study.export(directory, model=True, onnx=True, predictions=True)
    assert capfd.readouterr() == ("", "")
    for method, extra_suffixes in (("mine", set()), ("dance", {".onnx"})):
        suffixes = {path.suffix for path in directory.glob(f"best/*{method}.*")}
        assert suffixes == {".yaml", ".csv", ".safetensors"} | extra_suffixes


@pytest.fixture
def released_directory(tmp_path):
    with tarfile.open(ROOT / "tests/study/storage/release_0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "results"


def test_released_study_exports_its_released_predictions(released_directory, tmp_path):
    study.export(released_directory, onnx=True)
    model_path = released_directory / "best/best.safetensors"
    released = pd.read_csv(tmp_path / "predictions.csv")[["prediction", "unknown_score"]]
    expected = study.predict(model_path, tmp_path / "target").assign(**released)
    assert_onnx_matches(model_path.with_suffix(".onnx"), expected)


def test_check_detects_a_crop_that_is_off_by_one_pixel(settings, tmp_path, monkeypatch):
    class ShiftedNetwork(ServingNetwork):
        def __init__(self, predictor):
            super().__init__(predictor)
            self.crop_start, self.crop_end = self.crop_start + 1, self.crop_end + 1

    monkeypatch.setattr("trainables.inference.onnx_file.ServingNetwork", ShiftedNetwork)
    directory = train_study(write_study(tmp_path, **settings))
    with pytest.raises(InputError, match="differs from the model: at batch size 1, its logits"):
        study.export(directory, onnx=True)
    assert not list(directory.glob("best/*.onnx"))


def test_oversized_model_is_rejected(released_directory, monkeypatch):
    monkeypatch.setattr("trainables.inference.onnx_file.MAX_FILE_BYTES", 1000)
    with pytest.raises(InputError, match="limited to 2 GiB"):
        study.export(released_directory, onnx=True)


@pytest.mark.parametrize("package", ["onnx", "onnxruntime", "onnxscript"])
def test_missing_package_names_the_extra_before_retraining(package, released_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delattr("study.reporting.export.model_file.serialize_model")
    with pytest.raises(InputError, match=rf"{package}.*with `pip install '\.\[onnx\]'`"):
        study.export(released_directory, onnx=True)


@pytest.mark.full
def test_documented_example_agrees_with_predict_on_office31(real_data, tmp_path):
    content = {
        "source": "office31/dslr",
        "target": "office31/webcam",
        "backbone": "resnet18",
        "image_size": 64,
        "steps": 40,
        "seeds": 1,
    }
    path = write_study(tmp_path, **content, method="ovanet", batch_size=16, reject_threshold="fitted")
    directory = run_without_ray(path, tmp_path / "out", data=real_data).output_directory
    study.export(directory, model=True, onnx=True)
    expected = study.predict(directory / "best/best.safetensors", real_data / "office31" / "webcam")
    assert expected["prediction"].nunique() > 5
    actual = run_documented_example(directory / "best/best.onnx", expected["path"])
    assert (expected["prediction"] == actual).mean() >= 0.999
