import json
import shutil

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from tests.studies import load_plan, run_without_ray, write_study
from trainables.errors import InputError
from trainables.models import timm_names
from trainables.models.backbones import build_image_backbone
from trainables.preparation.serialized_spec import SerializedRunSpec
from trainables.settings import TrainingSettings

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
CUSTOM_STD = """
from dataclasses import dataclass

from trainables.methods.source_only import SourceOnly


class Noisy(SourceOnly):
    @dataclass(frozen=True)
    class Settings(SourceOnly.Settings):
        std: float = 0.1
"""


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    """The tags of this architecture disagree on the normalization."""
    path = tmp_path_factory.mktemp("weights") / "weights.safetensors"
    save_file(timm.create_model("regnety_002", num_classes=0).state_dict(), path.with_name("regnet.safetensors"))
    save_file(timm.create_model("vit_small_patch16_224", num_classes=0).state_dict(), path)
    return {"backbone": "vit_small_patch16_224", "weights": str(path), "image_size": 32}


def test_weights_require_tag_or_normalization_when_tags_disagree(transformer, tmp_path):
    with pytest.raises(InputError, match=r"normalize images differently.*0\.229.*specify mean and std"):
        load_plan(write_study(tmp_path, **transformer))
    for change in ({"backbone": "vit_small_patch16_224.dino"}, IMAGENET):
        settings = load_plan(write_study(tmp_path, **transformer | change)).cells[0].base.build_run_spec(0).settings
        assert build_image_backbone(settings, None, 0).std.flatten().tolist() == pytest.approx(IMAGENET["std"])


def test_normalization_changes_the_run_and_its_frozen_features(transformer, tmp_path):
    weights = transformer["weights"].replace("weights.safetensors", "regnet.safetensors")
    content = transformer | {"backbone": "regnety_002", "weights": weights, "freeze": True}
    grid = {"normalization": {"tag": {}, "half": {"mean": 0.5, "std": 0.5}, "ImageNet": IMAGENET}}
    specs = [cell.base.build_run_spec(0) for cell in load_plan(write_study(tmp_path, **content, grid=grid)).cells]
    assert len({spec.hash for spec in specs}) == len({spec.data.target.features_path for spec in specs}) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"mean": 0.5}, "specify weights, mean and std together"),
        ({"mean": [0.5, 0.5], "std": 0.5}, "three numbers"),
        ({"mean": [123.7, 116.3, 103.5], "std": 0.5}, "less than or equal to 1"),
        ({"mean": 0.5, "std": 0}, "greater than 0"),
    ],
)
def test_invalid_normalization_is_rejected(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_plan(write_study(tmp_path, **content))


def test_custom_method_may_define_setting_named_std(tmp_path):
    (tmp_path / "noisy.py").write_text(CUSTOM_STD)
    result = run_without_ray(write_study(tmp_path, seeds=1, method="noisy.py:Noisy", std=3), tmp_path / "out")
    assert result.runs[["status", "std"]].to_numpy().tolist() == [["complete", 3]]


def test_hub_name_of_timm_model_resolves_to_registered_name(tmp_path):
    grid = {"backbone": ["hf-hub:timm/resnet18.a1_in1k", "resnet18.a1_in1k"]}
    first, second = load_plan(write_study(tmp_path, backbone=..., grid=grid)).cells
    assert first.base.identity == second.base.identity


def test_hub_repository_provides_weights_and_normalization(tmp_path, monkeypatch):
    commit, repository = "c" * 40, tmp_path / "hub" / "models--lab--cells"
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    config = {"architecture": "test_resnet", "num_classes": 0, "pretrained_cfg": {"mean": [0.7] * 3, "std": [0.2] * 3}}
    (snapshot / "config.json").write_text(json.dumps(config))
    save_file(state := timm.create_model("test_resnet", num_classes=0).state_dict(), snapshot / "model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    result = run_without_ray(write_study(tmp_path, seeds=1, backbone="hf-hub:lab/cells"), tmp_path / "out")
    assert result.runs[["status", "backbone"]].to_numpy().tolist() == [["complete", f"hf-hub:lab/cells@{commit}"]]
    backbone = build_image_backbone(result.trained_specs[0].settings, result.trained_specs[0].initial_weights, 0)
    np.testing.assert_allclose(backbone.mean.flatten(), 0.7)
    assert torch.equal(backbone.network.conv1[0].weight, state["conv1.0.weight"])
    # A node has neither the hub's cache nor network access.
    serialized_spec = SerializedRunSpec(result.trained_specs[0])
    shutil.rmtree(repository)
    monkeypatch.setattr(timm_names, "_hub_models", {})
    timm_names.get_timm_config.cache_clear()
    with serialized_spec.load_spec() as spec:
        np.testing.assert_allclose(build_image_backbone(spec.settings, None, 0).mean.flatten(), 0.7)
    with pytest.raises(InputError, match="hf-hub:lab/missing, which has no readable timm config"):
        load_plan(write_study(tmp_path, backbone="hf-hub:lab/missing"))


def test_backbone_with_3d_convolutions_trains():
    backbone = build_image_backbone(TrainingSettings(backbone="lambda_resnet26t", image_size=32), None, 0).train()
    backbone(torch.rand(4, 3, 32, 32), 2).square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in backbone.parameters())
