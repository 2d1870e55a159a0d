"""The cache of a frozen backbone's features, with one array for all images of a domain."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from trainables.code_analysis.training_code import get_edit_digest
from trainables.data.domain import Domain
from trainables.data.images.image_cache import cache_images, get_image_cache_path
from trainables.data.images.pooled_array import write_pooled_array
from trainables.data.parallel import track_progress
from trainables.data.task import Subset
from trainables.loaders.augmentation import apply_eval_transform, apply_train_transform, sample_transform_params
from trainables.loaders.batch_loader import get_eval_batch_size
from trainables.models.backbones import build_image_backbone
from trainables.models.pretrained import cache_weights
from trainables.runtime.device import configure_device, disable_autotuning, upload_array, upload_arrays
from trainables.runtime.gpu_process import call_in_gpu_process
from trainables.runtime.process import count_usable_cores
from trainables.runtime.rng import create_rng
from trainables.settings import TrainingSettings
from trainables.storage.cache import create_array_file, get_cache_path, lock_cache_entry
from trainables.storage.digests import compute_digest


def get_features_path(
    domain: Domain, settings: TrainingSettings, weights: Path | None, *, strong: bool = False
) -> Path:
    key = [settings.backbone, weights and weights.name, settings.image_size, settings.crop, strong]
    if settings.precision != "auto":
        key.append(settings.precision)
    if edit_digest := get_edit_digest(__name__):
        key.append(edit_digest)
    return get_cache_path("features", f"{domain.digest}-{compute_digest(key)}.npy")


def cache_features(domain: Domain, settings: TrainingSettings, weights: Path | None, *, strong: bool = False) -> None:
    """Cache the features of the evaluation view or, with `strong`, of one strong view that all runs share."""
    with lock_cache_entry(path := get_features_path(domain, settings, weights, strong=strong)) as is_missing:
        if not is_missing:
            return
        if domain.parts and not strong:  # an image's strong view depends on its index in the domain
            for part in domain.parts:
                cache_features(part, settings, weights)
            write_pooled_array(domain, [get_features_path(part, settings, weights) for part in domain.parts], path)
            return
        cache_images(domain, settings.stored_size)
        description = f"Computing {settings.backbone} features of {domain.name}"
        if strong:
            description += ", strong view"
        pixel_file = get_image_cache_path(domain, settings.stored_size)
        arguments = pixel_file, path, settings.get_common_settings(), weights, strong, description
        call_in_gpu_process(_write_features, *arguments)


@torch.no_grad()
def _write_features(
    pixel_file: Path, path: Path, settings: TrainingSettings, weights: Path | None, strong: bool, description: str
) -> None:
    pixels = np.load(pixel_file, mmap_mode="r")
    device_config = configure_device(thread_count=count_usable_cores()).select_precision(settings.precision)
    backbone = build_image_backbone(settings, weights, seed=0).to(device_config.device).eval()
    # A horizontal flip preserves the class only in some data sets, and frozen runs ignore `flip`, so never flip.
    transform_settings = TrainingSettings(image_size=settings.image_size, crop=settings.crop, flip=False)
    batch_starts = range(0, len(pixels), get_eval_batch_size(settings, device_config.device, is_augmented=strong))
    with create_array_file(path, (len(pixels), backbone.width), np.float32) as file:
        for start in track_progress(batch_starts, len(batch_starts), description):
            batch = upload_array(np.array(pixels[start : start + batch_starts.step]), device_config.device)
            if strong:
                params = sample_transform_params(
                    create_rng(0, "frozen", start), len(batch), "strong", transform_settings
                )
                images = apply_train_transform(batch, upload_arrays(params, device_config.device))
            else:
                images = apply_eval_transform(batch, settings.image_size)
            with device_config.enable_autocast(), disable_autotuning():
                file.write(backbone(images).float().cpu().numpy().tobytes())


def load_untrained_features(
    images: Subset, settings: TrainingSettings, weights: Path | None, max_count: int
) -> NDArray[np.float32]:
    """Return the pretrained backbone's features of the first `max_count` images.

    If `weights` is None, return their pixels instead, at an image size of at most 32.
    """
    if weights is None:
        cache_images(images.domain, image_size := min(32, settings.stored_size))
        path = get_image_cache_path(images.domain, image_size)
    else:
        cache_weights(settings, weights)
        cache_features(images.domain, settings, weights)
        path = get_features_path(images.domain, settings, weights)
    rows: NDArray[np.float32] = np.load(path, mmap_mode="r")[images.rows[:max_count]].astype(np.float32)
    return rows.reshape(len(rows), -1)
