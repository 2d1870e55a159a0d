"""A backbone's pretrained weights. They are downloaded, checked and cached once, so workers need no network access."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn

from trainables.errors import InputError
from trainables.models.backbones import build_standard_network
from trainables.models.weights_file import find_backbone_prefix, read_state
from trainables.settings import TrainingSettings
from trainables.storage.array_dict import filter_by_prefix
from trainables.storage.atomic_write import write_atomically
from trainables.storage.cache import get_cache_path, lock_cache_entry, read_json_entry
from trainables.storage.digests import compute_digest, compute_file_digest


def compute_weights_digest(settings: TrainingSettings, file_digest: str) -> str:
    """Identify the tensors that the backbone takes from the file `settings.weights`, or reject the file.

    Release 0.1.0 loaded nothing from under a prefix, so its runs and cache entries for such a file must not match.
    """
    prefix = _get_backbone_prefix(settings, file_digest)
    digest = compute_digest([file_digest, prefix]) if prefix else file_digest
    # Frozen features are cached under this digest, and depend on the normalization too.
    return compute_digest([digest, normalization]) if (normalization := settings.get_normalization()) else digest


def _get_backbone_prefix(settings: TrainingSettings, file_digest: str) -> str:
    """The prefix is cached, because finding it reads the file and builds networks."""
    path = get_cache_path("prefixes", f"{compute_digest([settings.backbone, settings.image_size, file_digest])}.json")
    if (prefix := read_json_entry(path)) is not None:
        return str(prefix)
    with torch.random.fork_rng(devices=[]):
        prefix = find_backbone_prefix(
            Path(settings.weights or ""), lambda state: build_standard_network(settings, state=state)
        )
    with suppress(OSError):  # the cache may be read-only
        write_atomically(path, json.dumps(prefix))
    return prefix


def get_weights_path(settings: TrainingSettings, weights_digest: str | None) -> Path | None:
    """Return the path of the weights in the cache, or None if the backbone is randomly initialized."""
    if not settings.has_pretrained_weights:
        return None
    # The key includes the image size, because a transformer's position embeddings are resampled to it.
    key = compute_digest([settings.backbone, settings.image_size, weights_digest])
    return get_cache_path("weights", f"{key}.safetensors")


def cache_weights(settings: TrainingSettings, path: Path | None) -> None:
    if path is None:
        check_backbone(settings, load=False)
        return
    with lock_cache_entry(path) as is_missing:
        if is_missing:
            state = check_backbone(settings, load=True).state_dict()
            write_atomically(path, save({name: value.contiguous().clone() for name, value in state.items()}))


def read_backbone_state(settings: TrainingSettings) -> dict[str, Tensor]:
    """Return the tensors of the file `settings.weights` that are under the backbone's prefix."""
    path = Path(settings.weights or "")
    return filter_by_prefix(_get_backbone_prefix(settings, compute_file_digest(path)), read_state(path))


def check_backbone(settings: TrainingSettings, *, load: bool) -> nn.Module:
    """Build the network, with its weights if `load`, and check that it accepts `settings.image_size`."""
    state = read_backbone_state(settings) if load and settings.weights else None
    try:
        network = build_standard_network(settings, load=load, state=state)
    except Exception as error:  # the hub, timm, torch and safetensors each raise different types
        origin = settings.weights or "the model hub (without network access, set `weights` to a local file)"
        raise InputError(f"could not load {settings.backbone} from {origin}: {str(error)[:400]}") from error
    try:
        with torch.no_grad():
            network.eval()(torch.zeros(1, 3, settings.image_size, settings.image_size))
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"{settings.backbone} does not support image_size {settings.image_size}: {error}") from error
    return network
