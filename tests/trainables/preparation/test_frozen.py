import numpy as np
import timm
import torch
from safetensors.torch import save_file
from torchvision.transforms.v2 import functional as TF

from tests.runs import build_spec, build_step_inputs, build_striped_task
from trainables.data.images.image_cache import get_image_cache_path
from trainables.models.pretrained import cache_weights, get_weights_path
from trainables.preparation.feature_cache import cache_features, get_features_path
from trainables.runtime.device import DeviceConfig
from trainables.settings import TrainingSettings
from trainables.training.trainer import build_trainer

CPU = DeviceConfig(torch.device("cpu"))


def test_cached_features_match_timm_network_with_its_normalization(tmp_path, monkeypatch):
    monkeypatch.setattr("trainables.preparation.feature_cache.configure_device", lambda thread_count: CPU)
    name, domain = "test_vit.r160_in1k", build_striped_task().target.domain
    network = timm.create_model(name, num_classes=0).eval()
    assert network.pretrained_cfg["mean"] == (0.5, 0.5, 0.5)
    save_file(network.state_dict(), tmp_path / "mine.safetensors")
    settings = TrainingSettings(backbone=name, weights=str(tmp_path / "mine.safetensors"), image_size=160, freeze=True)
    cache_weights(settings, weights := get_weights_path(settings, "digest"))
    cache_features(domain, settings, weights)

    images = torch.from_numpy(np.load(get_image_cache_path(domain, 183))).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        expected = network((TF.center_crop(images, [160]) - 0.5) / 0.5)
    np.testing.assert_allclose(np.load(get_features_path(domain, settings, weights)), expected, atol=1e-4)


def test_strong_features_are_cached_only_for_contrastive_method():
    task = build_striped_task(target_images=41)
    dance_spec = build_spec("dance", task=task, freeze=True)
    assert not dance_spec.data.target.strong_features_path.exists()
    trainer = build_trainer(build_spec("dance_contrastive", task=task, freeze=True), CPU)
    inputs = build_step_inputs(trainer.loader, 0, trainer.method.views())
    _, eval_features, strong_features = inputs.images.chunk(3)
    np.testing.assert_array_equal(eval_features, np.load(dance_spec.data.target.array_path)[inputs.target_indices])
    np.testing.assert_array_equal(
        strong_features, np.load(dance_spec.data.target.strong_features_path)[inputs.target_indices]
    )
    assert not torch.equal(eval_features, strong_features)


def test_adapter_starts_as_identity_and_trains():
    trainer = build_trainer(build_spec("dance", freeze=True), CPU)
    features = next(trainer.loader.iter_eval_batches())
    assert torch.equal(trainer.method.backbone(features), features)
    trainer.train_until(2)
    assert not torch.equal(trainer.method.backbone(features), features)
