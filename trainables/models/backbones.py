"""Feature extractors: the built-in `small` network, timm's networks, and the adapter on a frozen one's features."""

from collections.abc import Sequence
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from trainables.models.clip_models import CLIP_MODELS, CLIP_WEIGHTS_FILE, get_timm_name
from trainables.models.dense_conv import convert_to_dense_convs
from trainables.models.fast_conv import convert_to_fast_convs
from trainables.models.fused_resnet import convert_to_fused_resnet
from trainables.models.timm_names import HUB_NAME, get_hub_model, get_timm_config
from trainables.models.view_norm import NormOptions, convert_to_view_norm
from trainables.models.weight_cast import forward_with_cast_weights
from trainables.runtime.rng import fork_torch_rng
from trainables.settings import TrainingSettings

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Backbone(nn.Module):
    """The feature extractor G. It is called with all views concatenated, and the number of views."""

    width: int
    pretrained: bool  # if true, it trains at a tenth of the learning rate


class Adapter(Backbone):
    """A residual adapter on frozen features: x + B relu(A x).

    B starts at zero, because rejection depends on the geometry of the pretrained features.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, self.pretrained = width, False
        self.down, self.up = nn.Linear(width, 128, bias=False), nn.Linear(128, width, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, features: Tensor, view_count: int = 1) -> Tensor:
        return torch.add(features, self.up(self.down(features).relu()))


class FrozenFeatures(Backbone):
    """The identity, with which a method replaces the adapter to use the frozen features unchanged."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, self.pretrained = width, False

    def forward(self, features: Tensor, view_count: int = 1) -> Tensor:
        return features


class ImageBackbone(Backbone):
    """A network that maps images with values from 0 to 1 to features, for several views in one pass.

    Weights are read once for all views, but batch norm treats each view as a separate batch, in order. The result
    equals that of one pass per view.
    """

    def __init__(
        self, network: nn.Module, width: int, *, pretrained: bool, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        super().__init__()
        self.network, self.width, self.pretrained = network, width, pretrained
        self.mean: Tensor
        self.std: Tensor
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)
        self.norm_options = NormOptions()
        convert_to_view_norm(network, self.norm_options)
        convert_to_fused_resnet(network, self.norm_options)

    def forward(self, images: Tensor, view_count: int = 1) -> Tensor:
        self.norm_options.view_count, device_type = view_count, images.device.type
        images = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        if self.norm_options.is_fused and self.training and torch.is_autocast_enabled(device_type):
            return forward_with_cast_weights(self.network, images, torch.get_autocast_dtype(device_type))
        features: Tensor = self.network(images)
        return features


def build_small_network(image_size: int) -> nn.Module:
    layers: list[nn.Module] = []
    feature_map_size = image_size
    for input_channels, output_channels in ((3, 16), (16, 32), (32, 64)):
        layers += [
            nn.Conv2d(input_channels, output_channels, 3, 2, 1, bias=False),
            nn.BatchNorm2d(output_channels),
            nn.ReLU(inplace=True),
        ]
        feature_map_size = (feature_map_size + 1) // 2
    if feature_map_size > 4:
        layers.append(nn.AdaptiveAvgPool2d(feature_map_size := 4))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * feature_map_size**2, 64, bias=False), nn.BatchNorm1d(64))


def build_standard_network(
    settings: TrainingSettings, *, load: bool = False, state: dict[str, Tensor] | None = None
) -> nn.Module:
    """Build the network as its library defines it. Load the weights in `state` or, with `load`, download timm's."""
    if settings.backbone == "small":
        network = build_small_network(settings.image_size)
        if state:
            network.load_state_dict(state, strict=False)
        return network
    import timm  # the import takes seconds, and `small` does not need it

    config, is_clip = get_timm_config(settings.backbone), settings.backbone in CLIP_MODELS
    hub_overlay = {"hf_hub_filename": CLIP_WEIGHTS_FILE} if is_clip else None
    name = get_timm_name(settings.backbone)
    arguments: dict[str, Any] = {}
    if HUB_NAME.fullmatch(settings.backbone):  # given that name, timm would read the repository's config.json again
        model = get_hub_model(settings.backbone)
        name, arguments = model.architecture, model.arguments | {"pretrained_cfg": dict(config)}
    arguments["num_classes"] = config["num_classes"] if is_clip else 0  # timm stores CLIP's projection as classifier
    if config.get("fixed_input_size"):
        arguments["img_size"] = settings.image_size
    overlay = {"state_dict": dict(state), "custom_load": False} if state else hub_overlay
    return timm.create_model(name, pretrained=load or bool(state), pretrained_cfg_overlay=overlay, **arguments)


def build_image_backbone(
    settings: TrainingSettings, weights: Path | dict[str, Tensor] | None, seed: int
) -> ImageBackbone:
    with fork_torch_rng(seed, "backbone"):
        if isinstance(weights, Path):
            network, width = deepcopy(_load_cached_network(settings.backbone, settings.image_size, weights))
        else:
            network, width = _build_fast_network(settings, weights)
    config = getattr(network, "pretrained_cfg", {}) | settings.get_normalization()
    return ImageBackbone(
        network,
        width,
        pretrained=weights is not None,
        mean=config.get("mean", IMAGENET_MEAN),
        std=config.get("std", IMAGENET_STD),
    )


@lru_cache(maxsize=1)
def _load_cached_network(backbone: str, image_size: int, weights: Path) -> tuple[nn.Module, int]:
    """A worker's next run copies the result, which is faster than loading it. A file in the cache never changes."""
    return _build_fast_network(TrainingSettings(backbone=backbone, image_size=image_size), load_file(weights))


def _build_fast_network(settings: TrainingSettings, state: dict[str, Tensor] | None) -> tuple[nn.Module, int]:
    """Return the network with optimized convolutions, and the width of its features."""
    network = build_standard_network(settings)
    if state:
        network.load_state_dict(state)
    width = convert_to_dense_convs(network, torch.zeros(1, 3, settings.image_size, settings.image_size)).shape[1]
    convert_to_fast_convs(network)
    for tensor in (*network.parameters(), *network.buffers()):
        if tensor.ndim == 4:  # `Module.to` would also convert the weights of 3D convolutions, and raise
            tensor.data = tensor.to(memory_format=torch.channels_last)
    return network, width
