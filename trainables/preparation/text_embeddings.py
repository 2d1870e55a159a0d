"""The cache of the classes' text embeddings. Only this module imports open_clip, and only if an entry is missing."""

import importlib
from collections.abc import Iterable
from functools import cache

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn import functional as F

from trainables.data.parallel import track_progress
from trainables.errors import InputError
from trainables.models.clip_models import CLIP_MODELS, CLIP_WEIGHTS_FILE
from trainables.models.pretrained import read_backbone_state
from trainables.models.timm_names import get_timm_config
from trainables.run_spec import RunSpec
from trainables.settings import TrainingSettings
from trainables.storage.atomic_write import write_atomically
from trainables.storage.cache import is_intact, lock_cache_entry


def check_text_packages(specs: Iterable[RunSpec]) -> None:
    """Raise InputError if embeddings have to be computed, and the `clip` extra is not installed."""
    for spec in specs:
        if spec.prompts and not is_intact(spec.prompts.embeddings_path):
            try:
                importlib.import_module("open_clip")
            except ImportError as error:
                raise InputError(
                    f"{spec.method} needs open_clip, from the clip extra ({error}); install it with "
                    "`pip install '.[clip]'` in the source directory"
                ) from error


def cache_text_embeddings(specs: Iterable[RunSpec]) -> None:
    """Write each run's K × width embeddings. Runs with the same backbone share the tower and each class's result."""
    load_tower, embed_class = cache(_load_text_tower), cache(_embed_class)
    for spec in specs:
        if prompts := spec.prompts:
            with lock_cache_entry(prompts.embeddings_path) as is_missing:
                if is_missing:
                    settings = spec.settings
                    tower = load_tower(settings.backbone, settings.image_size, settings.weights)
                    description = f"Computing {settings.backbone} embeddings of {len(prompts.texts):,} class names"
                    class_texts = track_progress(prompts.texts, len(prompts.texts), description)
                    embeddings = torch.stack([embed_class(tower, texts) for texts in class_texts])
                    write_atomically(prompts.embeddings_path, save({"embeddings": embeddings}))


@torch.no_grad()
def _embed_class(tower: nn.Module, texts: tuple[str, ...]) -> Tensor:
    """Return n(mean n(embedding)) over the prompts of one class."""
    import open_clip

    tokens = open_clip.tokenize(list(texts))
    # The end token has the highest id. Attention is causal, so the padding after it cannot affect the result.
    tokens = tokens[:, : int(tokens.argmax(1).max()) + 1]
    return F.normalize(F.normalize(tower(tokens)).mean(0), dim=0)


def _load_text_tower(backbone: str, image_size: int, weights: str | None) -> nn.Module:
    import open_clip
    from huggingface_hub import hf_hub_download
    from open_clip.transformer import QuickGELU, TextTransformer

    config = open_clip.get_model_config(CLIP_MODELS[backbone].open_clip_name)
    with torch.random.fork_rng(devices=[]):
        tower: nn.Module = TextTransformer(**config["text_cfg"], output_dim=config["embed_dim"], act_layer=QuickGELU)
    try:
        if weights:
            state = read_backbone_state(TrainingSettings(backbone=backbone, image_size=image_size, weights=weights))
        else:
            state = load_file(hf_hub_download(get_timm_config(backbone)["hf_hub_id"], CLIP_WEIGHTS_FILE))
        missing_names = tower.load_state_dict(state, strict=False).missing_keys
    except Exception as error:  # the hub, torch and safetensors each raise different types
        origin = weights or "the model hub (without network access, set `weights` to a local file)"
        raise InputError(f"could not load the text tower of {backbone} from {origin}: {str(error)[:400]}") from error
    if missing_names:
        raise InputError(
            f"weights is {weights}, which has no {missing_names[0]} of CLIP's text tower; use a checkpoint with both "
            f"towers, such as {CLIP_WEIGHTS_FILE}"
        )
    return tower.eval()
