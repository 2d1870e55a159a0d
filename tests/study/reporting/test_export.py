"""`study export --model` and `study predict`, with trained models."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save

import study
from tests.runs import EXAMPLE_PATH, generate_striped_images
from tests.studies import run_command, run_without_ray, write_study
from trainables.errors import InputError
from trainables.storage.array_dict import filter_by_prefix

CUSTOM_DATA_STUDY = {
    "source": "s",
    "target": "t",
    "setting": ...,
    "image_size": 16,
    "batch_size": 8,
    "steps": 12,
    "precision": "float32",
    "seeds": [3],
}
CUSTOM_SCORE_METHOD = (
    EXAMPLE_PATH.read_text()
    + "\n    def unknown_score(self, features, logits):\n        return (features @ self.memory.T).mean(1)\n"
)
CASES = {
    "dance": {"method": "dance"},
    "resnet": {"backbone": "resnet10t", "pretrained": False, "image_size": 32, "steps": 2},
    "frozen": {"freeze": True, "method": "ovanet"},
    "negatives": {"method": "ovanet_negatives", "negatives": "generation", "negative_threshold": 0, "gan_steps": 1},
    "sta": {"method": "sta"},
    "uan": {"method": "uan", "reject_threshold": "none"},
    "example": {"method": f"{EXAMPLE_PATH}:Mine"},
}


@pytest.fixture
def project_directory(tmp_path):
    for name, class_count in (("s", 3), ("t", 4)):
        images, labels = generate_striped_images(40, class_count, seed=class_count, image_size=24)
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            (tmp_path / name / f"c{label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(tmp_path / name / f"c{label}" / f"{index}.jpg")
    return tmp_path


def train_and_export(project_directory, **content):
    output_directory = run_without_ray(
        write_study(project_directory, **CUSTOM_DATA_STUDY | content), project_directory / "out"
    ).output_directory
    study.export(output_directory, model=True, predictions=True)
    return output_directory / "best" / "best.safetensors", pd.read_csv(output_directory / "best" / "best.seed3.csv")


def assert_predictions_match(predicted, stored):
    predicted = predicted.set_index("path").loc[stored["path"]].reset_index()
    columns = ["prediction", "best_class"]
    assert predicted[columns].to_numpy().tolist() == stored[columns].to_numpy().tolist()
    np.testing.assert_allclose(predicted["unknown_score"], stored["unknown_score"], atol=0.02)


@pytest.mark.parametrize("content", CASES.values(), ids=CASES)
def test_standalone_model_reproduces_stored_predictions(content, project_directory, monkeypatch):
    model, stored = train_and_export(project_directory, **content)
    model = shutil.move(model, project_directory / "standalone.safetensors")
    for name in ("out", "s"):
        shutil.rmtree(project_directory / name)
    monkeypatch.setenv("STUDY_CACHE", str(project_directory / "no cache"))
    assert_predictions_match(study.predict(model, project_directory / "t"), stored)
    assert not (project_directory / "no cache").exists()


def test_exported_predictions_match_reported_score(project_directory):
    _, stored = train_and_export(project_directory)
    run = pd.read_csv(project_directory / "out" / "runs.csv").iloc[0]
    accuracy_by_part = (stored["prediction"] == stored["label"]).groupby(stored["part"]).mean()
    assert (100 * accuracy_by_part).tolist() == pytest.approx([run["select_accuracy"], run["test_accuracy"]])
    assert stored["label"].tolist() == [path.split("/")[-2].replace("c3", "unknown") for path in stored["path"]]


def test_model_file_suffices_to_rebuild_network_with_timm(project_directory):
    model, stored = train_and_export(project_directory, **CASES["resnet"])
    with safe_open(model, "pt") as file:
        card = json.loads(file.metadata()["uda-study"])
    tensors, preprocessing = load_file(model), card["preprocessing"]
    network = timm.create_model(card["settings"]["backbone"], num_classes=0).eval()
    network.load_state_dict(filter_by_prefix("backbone.network.", tensors))
    start = round((preprocessing["resize"][0] - preprocessing["centre_crop"]) / 2)
    image = np.asarray(Image.open(stored["path"][0]).resize(preprocessing["resize"], Image.Resampling.BILINEAR))[
        start:, start:
    ][:32, :32]
    features = network(
        torch.tensor((image / 255 - preprocessing["mean"]) / preprocessing["std"]).permute(2, 0, 1)[None].float()
    )
    probabilities = (
        torch.nn.functional.normalize(features) @ tensors["classifier.weight"].T / card["settings"]["tau"]
    ).softmax(1)
    assert -(probabilities * probabilities.log()).sum().item() == pytest.approx(stored["unknown_score"][0], abs=0.02)
    assert (card["classes"], card["threshold"]) == (["c0", "c1", "c2"], pytest.approx(np.log(3) / 2))
    assert str(project_directory) not in json.dumps(card)


def test_export_retrains_missing_weights_and_prints_notice(project_directory, capsys):
    model, _ = train_and_export(project_directory)
    expected = load_file(model)
    assert "trained again" not in capsys.readouterr().out
    next((project_directory / "out").rglob("weights.safetensors")).unlink()
    study.export(project_directory / "out", model=True)
    assert "were not kept, so it is trained again" in capsys.readouterr().out
    torch.testing.assert_close(load_file(model), expected, rtol=0, atol=0)

    next((project_directory / "out").rglob("weights.safetensors")).unlink()
    next((project_directory / "t" / "c0").iterdir()).unlink()
    with pytest.raises(InputError, match="its data or its method has changed"):
        study.export(project_directory / "out", model=True)


def test_model_is_retained_until_selected_configuration_changes(project_directory):
    model, _ = train_and_export(project_directory)
    run_without_ray(project_directory / "out", project_directory / "out")
    assert model.exists()
    run_without_ray(project_directory / "out", project_directory / "out", tau=0.2)
    assert {path.suffix for path in model.parent.glob("best.*")} == {".yaml"}


def test_custom_prediction_code_requires_trust_code(project_directory):
    (project_directory / "mine.py").write_text(CUSTOM_SCORE_METHOD)
    model, stored = train_and_export(project_directory, method="mine.py:Mine")
    (project_directory / "mine.py").unlink()
    with pytest.raises(InputError, match="--trust-code"):
        study.predict(model, project_directory / "t")
    assert_predictions_match(study.predict(model, project_directory / "t", trust_code=True), stored)


def test_predict_command_applies_threshold_and_writes_features(project_directory):
    model, stored = train_and_export(project_directory)
    threshold = stored["unknown_score"].nlargest(11).iloc[-2:].mean()
    process = run_command(
        "predict",
        model,
        "t",
        "--out",
        "p.csv",
        "--threshold",
        threshold,
        "--features",
        "f.npy",
        cwd=project_directory,
        HF_HUB_OFFLINE="1",
    )
    assert "p.csv: 40 images, of which 10 are unknown" in process.stdout, process.stderr
    table = pd.read_csv(project_directory / "p.csv")
    assert list(table.columns) == ["path", "prediction", "best_class", "unknown_score"]
    assert table["path"][0] == "t/c0/0.jpg"
    assert np.load(project_directory / "f.npy").shape == (40, 64)


def test_predict_rejects_invalid_arguments(project_directory):
    model, _ = train_and_export(project_directory)
    (project_directory / "t" / "empty.png").touch()
    for arguments, options, message in (
        ((model, project_directory / "t"), {}, "empty.png: it is empty"),
        ((model, project_directory / "missing"), {}, "does not exist"),
        ((project_directory / "tiny.yaml", project_directory / "s"), {}, "is not a model"),
        ((model, project_directory / "s"), {"out": model}, "would be replaced"),
        ((model, project_directory / "s"), {"threshold": "high"}, "should be a number, or none"),
    ):
        with pytest.raises(InputError, match=message):
            study.predict(*arguments, **options)


def test_predict_overwrites_only_unmodified_earlier_outputs(project_directory):
    model, _ = train_and_export(project_directory)
    outputs = {"out": project_directory / "labels.csv", "features": project_directory / "features.npy"}
    for _ in range(2):
        table = study.predict(model, project_directory / "t", **outputs)
    assert len(np.load(outputs["features"])) == len(np.load(outputs["features"], mmap_mode="r")) == len(table)
    table.assign(checked=True).to_csv(outputs["out"], index=False)
    np.save(outputs["features"], np.zeros((len(table), 64), np.float32))
    for option, path in outputs.items():
        content = path.read_bytes()
        with pytest.raises(InputError, match="not an earlier output"):
            study.predict(model, project_directory / "t", **{option: path})
        assert path.read_bytes() == content
        study.predict(model, project_directory / "t", force=True, **{option: path})
        assert path.read_bytes() != content
    with pytest.raises(InputError, match="both name"):
        study.predict(
            model,
            project_directory / "t",
            out=project_directory / "new.csv",
            features=project_directory / "new.csv",
            force=True,
        )


FROZEN_HEAD = """
from trainables.methods.source_only import SourceOnly


class Custom(SourceOnly):
    def start_stage(self, target):
        self.classifier.requires_grad_(False)
"""
RUNNING_MEAN = """
import torch

from trainables.methods.source_only import SourceOnly


class Custom(SourceOnly):
    def add_heads(self):
        super().add_heads()
        {initialization}

    def after_step(self, batch):
        self.mean = {update}

    def unknown_score(self, features, logits):
        return (features - self.mean).norm(dim=1)
"""
MEAN_FEATURES = 'batch.features["source"].mean(0) + 1'
STATEFUL_METHODS = {
    "frozen head": FROZEN_HEAD,
    "tensor attribute": RUNNING_MEAN.format(initialization="self.mean = torch.zeros(())", update=MEAN_FEATURES),
    "non-persistent buffer": RUNNING_MEAN.format(
        initialization='self.register_buffer("mean", torch.zeros(64), persistent=False)', update=MEAN_FEATURES
    ),
}


@pytest.mark.parametrize("source", STATEFUL_METHODS.values(), ids=STATEFUL_METHODS)
def test_export_includes_every_tensor_that_prediction_reads(source, project_directory):
    (project_directory / "custom.py").write_text(source)
    model, stored = train_and_export(project_directory, method="custom.py:Custom")
    assert_predictions_match(study.predict(model, project_directory / "t", trust_code=True), stored)


def test_export_fails_if_prediction_reads_non_tensor_state(project_directory):
    (project_directory / "custom.py").write_text(
        RUNNING_MEAN.format(initialization="self.mean = 0.0", update="self.mean + 1")
    )
    with pytest.raises(InputError, match="cannot be restored from its tensors"):
        train_and_export(project_directory, method="custom.py:Custom")
    assert pd.read_csv(project_directory / "out" / "runs.csv")["status"].tolist() == ["complete"]


def remove_tensor(path, name):
    """Remove a tensor, and write the file without a checksum, as release 0.1.0 did."""
    with safe_open(path, "pt") as file:
        metadata = {"uda-study": file.metadata()["uda-study"]}
    path.write_bytes(save({key: value for key, value in load_file(path).items() if key != name}, metadata))


def write_zeros(path):
    path.write_bytes(path.read_bytes()[:-2000] + bytes(2000))


def test_predict_rejects_incomplete_or_damaged_model(project_directory):
    model, _ = train_and_export(project_directory)
    content = model.read_bytes()
    for name in ("classifier.weight", "backbone.network.0.weight"):
        remove_tensor(model, name)
        with pytest.raises(InputError, match=name.removeprefix("backbone.network.")):
            study.predict(model, project_directory / "t")
        model.write_bytes(content)
    write_zeros(model)
    with pytest.raises(InputError, match="do not match its checksum"):
        study.predict(model, project_directory / "t")


def test_export_retrains_incomplete_or_damaged_weights(project_directory, capsys):
    model, _ = train_and_export(project_directory)
    expected, weights = model.read_bytes(), next((project_directory / "out").rglob("weights.safetensors"))
    for apply_damage in (write_zeros, lambda path: remove_tensor(path, "classifier.weight")):
        apply_damage(weights)
        study.export(project_directory / "out", model=True)
        assert "are damaged or incomplete, so it is trained again" in capsys.readouterr().out
        assert model.read_bytes() == expected
