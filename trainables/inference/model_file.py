"""The format of a trained model: safetensors, with a JSON card under the metadata key `uda-study`.

`backbone.network.*` is the backbone under its library's tensor names. With `freeze`, it is the frozen backbone, and
`adapter.*` is the adapter on its features. The other tensors are the method's heads.
"""

import inspect
import json
import math
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from trainables.errors import InputError
from trainables.inference.prediction_state import (
    find_missing_tensors,
    find_prediction_tensors,
    is_same_prediction,
    restore_method,
)
from trainables.methods.contract import Method, Problem
from trainables.methods.prediction_code import TRAINING_HOOKS, extract_prediction_code
from trainables.methods.registry import METHODS, find_built_in_ancestor
from trainables.models.backbones import Adapter, ImageBackbone, build_image_backbone
from trainables.models.dense_conv import build_standard_state_dict
from trainables.models.pretrained import cache_weights, compute_weights_digest, get_weights_path
from trainables.run_spec import RunSpec
from trainables.settings import TrainingSettings
from trainables.storage.array_dict import add_prefix
from trainables.storage.cache import is_intact
from trainables.storage.digests import compute_file_digest
from trainables.storage.integrity import add_checksum, is_intact_safetensors
from trainables.user_code.migration import migrate_sources

METADATA_KEY = "uda-study"
# The formats differ only in the names that embedded code uses: format 1 has those of release 0.1.0. A model with no
# code is written as format 1.
BASE_FORMAT_VERSION, FORMAT_VERSION = 1, 2


@dataclass(frozen=True)
class ModelCard:
    """The JSON metadata of a model file. The field names are its stored keys."""

    method: str
    settings: dict[str, Any]
    target_images: int
    run: str
    weights_digest: str | None = None
    code: dict[str, Any] | None = None  # a custom method's `entry` and `sources`, if they affect prediction
    classes: list[str] = field(default_factory=list)
    threshold: float | None = None  # None rejects nothing
    rejection: str = ""
    preprocessing: dict[str, Any] = field(default_factory=dict)
    format: int = BASE_FORMAT_VERSION
    export_error: str | None = None  # only in a run's weights: why the tensors do not reproduce its predictions

    @property
    def training_settings(self) -> TrainingSettings:
        return TrainingSettings(
            **{item.name: self.settings[item.name] for item in fields(TrainingSettings) if item.name in self.settings}
        )


def serialize_trained_model(method: Method, spec: RunSpec, device: torch.device) -> bytes:
    """Return the weights file of a run. A worker has no class names, so `serialize_exported_model` adds them."""
    built_in_name = _find_built_in_equivalent(type(method))
    name = built_in_name or spec.method
    tensors = build_standard_state_dict(method)
    if built_in_name:  # its other state, such as a memory bank or a GAN, is used only in training
        trainable_names = {name for name, value in method.named_parameters() if value.requires_grad}
        tensors = {
            key: value for key, value in tensors.items() if key.startswith("backbone.") or key in trainable_names
        }
    if spec.settings.freeze:
        tensors = {
            key.replace("backbone.", "adapter.", 1) if key.startswith("backbone.") else key: value
            for key, value in tensors.items()
        }
    setting_fields = fields(METHODS[name].Settings if built_in_name else spec.settings)
    card = ModelCard(
        method=name,
        settings={
            item.name: getattr(spec.settings, item.name) for item in setting_fields if item.name in vars(spec.settings)
        },
        target_images=1 if built_in_name else method.problem.target_images,
        run=spec.hash,
        weights_digest=spec.weights_digest,
        code=None if built_in_name or not spec.code else extract_prediction_code(vars(spec.code), name),
        rejection=" ".join((inspect.getdoc(method.unknown_score) or "").split()),
        preprocessing={"bit_depth": spec.data.bit_depth} if spec.data.bit_depth else {},
    )
    try:
        tensors |= find_prediction_tensors(method, device)
        if spec.code:
            local_values = {key: spec.local_settings.get(key, value) for key, value in card.settings.items()}
            method_class = METHODS[name] if built_in_name else type(method)
            _check_restoration(method, method_class, replace(card, settings=local_values), tensors, device)
    except Exception as error:  # a custom method may raise any type, and its run's results stay valid
        card = replace(card, export_error=f"{type(error).__name__}: {error}")
    return _serialize_model(tensors, card)


def has_complete_weights(trained_path: Path) -> bool:
    """Return False if a run's file is missing or damaged, or omits a frozen head, as release 0.1.0 did."""
    if not is_intact_safetensors(trained_path):
        return False
    card, tensors = read_model(trained_path)
    if card.code:
        return True
    method_class = METHODS[card.method]
    method = method_class(method_class.Settings(**card.settings), Adapter(8), Problem(2, 1, 0))
    method.stage = len(method.stages()) - 1
    return not find_missing_tensors(method, tensors, torch.device("cpu"))


def serialize_exported_model(trained_path: Path, classes: list[str], threshold: float) -> bytes:
    """Return the weights file `trained_path` with everything else that prediction needs."""
    card, tensors = read_model(trained_path)
    if card.export_error:
        raise InputError(
            f"the trained method cannot be restored from its tensors ({card.export_error}). Store everything that "
            "`logits` and `unknown_score` read in parameters or buffers that `add_heads` creates, and rerun the study"
        )
    settings = card.training_settings
    if settings.freeze:
        tensors |= add_prefix("backbone.", build_standard_state_dict(_load_frozen_backbone(card)))
    backbone = build_image_backbone(settings, None, 0)
    preprocessing = {
        "decode": "turn by the EXIF tag, lay over white, RGB",
        "resize": [settings.stored_size] * 2,
        "interpolation": "Pillow's bilinear",
        "centre_crop": settings.image_size,
        "divide_by": 255,
        "mean": [round(value, 7) for value in backbone.mean.flatten().tolist()],
        "std": [round(value, 7) for value in backbone.std.flatten().tolist()],
    }
    exported_card = replace(
        card,
        settings=card.settings | {"weights": None},  # a path on the machine that trained it
        code=card.code and extract_prediction_code(card.code, card.method),  # release 0.1.0 stored all of it
        classes=classes,
        threshold=threshold if math.isfinite(threshold) else None,
        rejection=f"An image is unknown if its unknown score is above the threshold. The score: {card.rejection}",
        preprocessing=preprocessing | card.preprocessing,
    )
    return _serialize_model(tensors, exported_card)


def read_model(path: Path) -> tuple[ModelCard, dict[str, Tensor]]:
    """Return the card, with any embedded code migrated to the current names, and the tensors. This runs no code."""
    try:
        with safe_open(path, "pt") as file:
            content = json.loads((file.metadata() or {})[METADATA_KEY])
        if content["format"] > FORMAT_VERSION:
            raise InputError(f"{path} was written by a later uda-study; upgrade to open it")
        card = ModelCard(**content)
        if card.code and card.format == BASE_FORMAT_VERSION:
            code = card.code | {"sources": migrate_sources(card.code["sources"])}
            card = replace(card, code=code, format=FORMAT_VERSION)
        return card, load_file(path)
    except (OSError, SafetensorError, AttributeError, KeyError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is not a model that `study export --model` wrote") from error


def _check_restoration(
    method: Method, method_class: type[Method], card: ModelCard, tensors: dict[str, Tensor], device: torch.device
) -> None:
    """Raise ValueError if the method that `study predict` would build predicts differently from `method`."""
    settings, problem = method_class.Settings(**card.settings), Problem(method.problem.classes, card.target_images, 0)
    restored = restore_method(method_class, settings, method.backbone, problem, tensors, device)
    if not is_same_prediction(method, restored, device):
        raise ValueError("its predictions depend on other state, such as a Python number or list")


def _find_built_in_equivalent(method_class: type[Method]) -> str | None:
    """Return the name of the nearest built-in ancestor, unless `method_class` overrides how that ancestor predicts."""
    if (ancestor_name := find_built_in_ancestor(method_class)) is None:
        return None
    ancestor = METHODS[ancestor_name]
    custom_names = {name for cls in method_class.__mro__ if not issubclass(ancestor, cls) for name in vars(cls)}
    overridden_names = {name for name in custom_names if callable(getattr(ancestor, name, None))}
    return ancestor_name if overridden_names <= TRAINING_HOOKS | {"Settings"} else None


def _load_frozen_backbone(card: ModelCard) -> ImageBackbone:
    settings = card.training_settings
    path = get_weights_path(settings, card.weights_digest)
    if path and not is_intact(path):
        weights_file = Path(settings.weights or "")
        if settings.weights and not (
            weights_file.is_file()
            and compute_weights_digest(settings, compute_file_digest(weights_file)) == card.weights_digest
        ):
            raise InputError(
                f"weights is {weights_file}, which is missing or has changed since training; restore that file"
            )
        cache_weights(settings, path)
    return build_image_backbone(settings, path, 0)


def _serialize_model(tensors: dict[str, Tensor], card: ModelCard) -> bytes:
    cpu_tensors = {
        name: value.detach().cpu().clone(memory_format=torch.contiguous_format) for name, value in tensors.items()
    }
    if card.code:
        card = replace(card, format=FORMAT_VERSION)
    content = {name: value for name, value in asdict(card).items() if name != "export_error" or value}
    return add_checksum(save(cpu_tensors, {METADATA_KEY: json.dumps(content)}))
