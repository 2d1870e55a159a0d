"""The memory use of a backbone. It is cached, because building a backbone would add seconds to every command."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from trainables.errors import InputError
from trainables.models.backbones import build_standard_network
from trainables.models.timm_names import get_timm_config
from trainables.settings import TrainingSettings
from trainables.storage.atomic_write import write_atomically
from trainables.storage.cache import get_cache_path, read_json_entry
from trainables.storage.digests import compute_digest

SMALL_BACKBONE_MAX_IMAGE_SIZE = 224


class MemoryProfile(NamedTuple):
    """The sizes of a backbone that determine a run's memory use, in float32."""

    width: int  # of its features
    weight_bytes: int = 0
    activation_bytes: int = 0  # saved for the backward pass, per additional image


def cache_memory_profile(settings: TrainingSettings) -> None:
    if read_json_entry(path := _get_cache_path(settings)) is None:
        write_atomically(path, json.dumps(get_memory_profile(settings)))


def get_memory_profile(settings: TrainingSettings) -> MemoryProfile:
    cache_entry = read_json_entry(_get_cache_path(settings))
    return (
        MemoryProfile(*cache_entry) if cache_entry else _measure_memory_profile(settings.backbone, settings.image_size)
    )


def count_state_bytes(module: torch.nn.Module) -> int:
    return sum(value.nbytes for value in module.state_dict().values())


def _get_cache_path(settings: TrainingSettings) -> Path:
    return get_cache_path("sizes", f"{compute_digest([settings.backbone, settings.image_size])}.json")


@cache
def _measure_memory_profile(backbone: str, image_size: int) -> MemoryProfile:
    """Above the backbone's default input size, extrapolate by area, because measuring would take gigabytes."""
    input_size = None if backbone == "small" else get_timm_config(backbone).get("input_size")
    measured_size = min(image_size, input_size[-1] if input_size else SMALL_BACKBONE_MAX_IMAGE_SIZE)
    network = build_standard_network(TrainingSettings(backbone=backbone, image_size=measured_size)).eval()
    saved_storages: dict[int, torch.UntypedStorage] = {}  # the references prevent addresses from being reused

    def record_storage(tensor: torch.Tensor) -> None:
        saved_storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    totals = []
    for image_count in (1, 2):
        try:
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_storage, lambda packed: packed):
                width = network(torch.zeros(image_count, 3, measured_size, measured_size)).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"{backbone} does not support image_size {image_size}: {error}") from error
        totals.append(sum(storage.nbytes() for storage in saved_storages.values()))
        saved_storages.clear()
    return MemoryProfile(
        width, count_state_bytes(network), int((totals[1] - totals[0]) * (image_size / measured_size) ** 2)
    )
