import json
import sys

import numpy as np
import open_clip
import pandas as pd
import pytest
import timm
import torch
from open_clip.transformer import TextTransformer
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import study
from tests.photos import write_class_directories
from tests.studies import load_plan, run_without_ray, write_study
from tests.study.reporting.test_onnx import assert_onnx_matches
from trainables.errors import InputError
from trainables.models.clip_models import CLIP_MODELS, ClipModel
from trainables.storage.array_dict import add_prefix

CLASSES = ["back_pack", "café {0}", "mug"]
CLIP_METHODS = ["clip_zero_shot", "clip_distillation"]
TEXT_CONFIG = {"width": 16, "heads": 2, "layers": 1}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """The settings of a study with `clip_tiny`, a random CLIP whose two towers are in a file of weights."""
    directory = tmp_path_factory.mktemp("clip")
    write_class_directories(directory / "source", CLASSES)
    write_class_directories(directory / "target", [*CLASSES, "other"], count=5)
    config = {"embed_dim": 1000, "vision_cfg": {}, "text_cfg": TEXT_CONFIG}
    (directory / "tiny.json").write_text(json.dumps(config))
    open_clip.add_model_config(directory / "tiny.json")
    torch.manual_seed(0)
    state = add_prefix("visual.trunk.", timm.create_model("test_vit").state_dict())
    save_file(state, directory / "image_tower.safetensors")
    save_file(state | TextTransformer(**TEXT_CONFIG, output_dim=1000).state_dict(), directory / "clip.safetensors")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(CLIP_MODELS, "clip_tiny", ClipModel("test_vit", "tiny"))
        paths = {"source": "source", "target": "target", "weights": "clip.safetensors"}
        yield {name: str(directory / path) for name, path in paths.items()} | {
            "method": "clip_distillation",
            "backbone": "clip_tiny",
            "setting": ...,
            "image_size": 32,
            "batch_size": 4,
            "seeds": 1,
            "precision": "float32",
        }


def load_spec(directory, settings, **overrides):
    return load_plan(write_study(directory, **settings | overrides)).cells[0].base.build_run_spec(0)


def test_both_methods_export_and_predict_without_open_clip(settings, tmp_path, monkeypatch):
    grid = {"method": CLIP_METHODS}
    path = write_study(tmp_path, **settings | {"method": ...}, grid=grid, class_names={"mug": "a & b"})
    load_plan(path).prepare_cache()
    monkeypatch.setitem(sys.modules, "open_clip", None)
    execution = run_without_ray(path, tmp_path / "out")
    assert dict(zip(execution.runs["method"], execution.runs["steps"], strict=True)) == {
        "clip_zero_shot": 1,
        "clip_distillation": 4,
    }
    paths = study.export(tmp_path / "out", model=True, onnx=True, predictions=True)
    models = [path for path in paths if path.match("*clip_*.safetensors")]
    assert len(models) == 2
    for model in models:
        assert [name for name in load_file(model) if not name.startswith("backbone.")] == ["classifier"]
        expected = pd.read_csv(model.with_suffix(".seed0.csv"))
        assert_onnx_matches(model.with_suffix(".onnx"), expected)
        [actual] = study.predict(model, expected["path"][3]).to_dict("records")
        assert actual["prediction"] == expected["prediction"][3]
        assert actual["unknown_score"] == pytest.approx(expected["unknown_score"][3], abs=1e-3)
        exported_run = load_plan(model.with_suffix(".yaml")).cells[0].base.build_run_spec(0)
        assert exported_run.hash in {spec.hash for spec in execution.trained_specs}


def test_missing_package_names_the_extra(settings, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "open_clip", None)
    plan = load_plan(write_study(tmp_path, **settings, prompt="an uncached {}"))
    for check in (plan.check_inputs, plan.prepare_cache):
        with pytest.raises(InputError, match=r"install it with `pip install '\.\[clip\]'`"):
            check()


def test_hash_depends_on_text_of_prompts_and_not_on_its_settings(settings, tmp_path):
    spec = load_spec(tmp_path, settings, prompt="the {}")
    assert spec.prompts.texts == (("the back pack",), ("the café {0}",), ("the mug",))
    assert load_spec(tmp_path, settings, prompt="the {}", class_names={"back_pack": "back pack"}).hash == spec.hash
    others = [{}, {"prompt": "a {}"}, {"prompt": "the {}", "class_names": {"Mug": "cup"}}]
    specs = [spec, *(load_spec(tmp_path, settings, **overrides) for overrides in others)]
    assert len({spec.hash for spec in specs}) == len({spec.prompts.embeddings_path for spec in specs}) == 4
    assert "prompts" not in load_spec(tmp_path, settings, method="dance").identity


def test_numbered_classes_need_names_and_use_image_size_of_backbone(tmp_path):
    digits = {"method": "clip_zero_shot", "backbone": ...}
    with pytest.raises(InputError, match=r"5 of the source's classes have only numbers \(0, 1, 2, 3, 4\).*class_names"):
        load_spec(tmp_path, digits)
    spec = load_spec(tmp_path, digits, class_names={digit: f"digit {digit}" for digit in range(10)})
    assert [texts[0] for texts in spec.prompts.texts] == [f"a photo of a digit {digit}." for digit in range(5)]
    assert (spec.settings.backbone, spec.settings.freeze, spec.settings.image_size) == ("clip_vit_b32", True, 224)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"backbone": "resnet50"}, "backbone is resnet50, which has no text tower.*variant"),
        ({"freeze": False}, "freeze is false, but clip_distillation needs"),
        ({"weights": ..., "pretrained": False}, "pretrained is false, but clip_distillation needs"),
        ({"prompt": "a photo"}, "prompt is a photo, but it needs {}"),
        ({"class_names": "cat, dog"}, "class_names is cat, dog, but it should map"),
        ({"class_names": {"mugg": "cup"}}, "class_names has the key mugg, .*mug"),
        ({"class_names": {"mug": " "}}, "class_names.mug is empty"),
        ({"class_names": {"mug": "Back pack"}}, "back_pack, mug have the same text"),
    ],
)
def test_invalid_setting_is_rejected(overrides, message, settings, tmp_path):
    with pytest.raises(InputError, match=message):
        load_spec(tmp_path, settings, **overrides)


def test_weights_without_text_tower_are_rejected_only_for_clip_methods(settings, tmp_path):
    settings = settings | {"weights": settings["weights"].replace("clip.safetensors", "image_tower.safetensors")}
    with pytest.raises(InputError, match="of CLIP's text tower"):
        load_plan(write_study(tmp_path, **settings)).prepare_cache()
    path = write_study(tmp_path, **settings | {"method": "ovanet"}, grid={"freeze": [False, True]})
    assert run_without_ray(path, tmp_path / "out").runs["status"].tolist() == ["complete"] * 2


def test_search_varies_no_training_setting_of_zero_shot(settings, tmp_path):
    settings = settings | {"method": ..., "steps": ..., "images_seen": 40, "grid": {"method": CLIP_METHODS}}
    path = write_study(tmp_path, **settings, search={"trials": 2, "space": ["lr"], "seeds": 1})
    assert [list(cell.space) for cell in load_plan(path).cells] == [[], ["lr"]]
    path = write_study(tmp_path, **settings, search={"trials": 3, "seeds": 2})
    execution = run_without_ray(path, tmp_path / "out")
    assert list(execution.plan.cells[0].space) == ["tau"]
    assert not execution.failures
    assert {spec.settings.steps for spec in execution.trained_specs} == {1, 10}


@pytest.mark.full
def test_embeddings_of_real_model_match_open_clip(tmp_path):
    for domain in ("source", "target"):
        write_class_directories(tmp_path / domain, CLASSES, count=1)
    settings = {"source": "source", "target": "target", "setting": ..., "backbone": ..., "precision": "float32"}
    plan = load_plan(write_study(tmp_path, **settings, method="clip_zero_shot"))
    plan.prepare_cache()
    spec = plan.cells[0].base.build_run_spec(0)
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    images = torch.stack([transform(Image.fromarray(pixels)) for pixels in np.load(spec.data.source.pixels_path)])
    with torch.no_grad():
        expected_features = model.eval().encode_image(images)
        text_features = model.encode_text(open_clip.tokenize(list(spec.prompts.texts[0])), normalize=True)
    np.testing.assert_allclose(np.load(spec.data.source.features_path), expected_features, atol=1e-3)
    embeddings = load_file(spec.prompts.embeddings_path)["embeddings"]
    np.testing.assert_allclose(embeddings[0], F.normalize(text_features.mean(0), dim=0), atol=1e-5)
