"""The CLIP backbones. Their features are projected into the space of the text embeddings.

The image tower is timm's, so only `preparation.text_embeddings` needs open_clip.
"""

from typing import NamedTuple

CLIP_WEIGHTS_FILE = "open_clip_model.safetensors"  # it contains both towers, so the two libraries share one download


class ClipModel(NamedTuple):
    """The names of one CLIP model in the two libraries."""

    timm_name: str
    open_clip_name: str


# OpenAI's weights were trained with QuickGELU, which each library provides as a separate architecture.
CLIP_MODELS = {
    "clip_vit_b32": ClipModel("vit_base_patch32_clip_quickgelu_224.openai", "ViT-B-32-quickgelu"),
    "clip_vit_b16": ClipModel("vit_base_patch16_clip_quickgelu_224.openai", "ViT-B-16-quickgelu"),
    "clip_vit_l14": ClipModel("vit_large_patch14_clip_quickgelu_224.openai", "ViT-L-14-quickgelu"),
    "clip_vit_l14_336": ClipModel("vit_large_patch14_clip_quickgelu_336.openai", "ViT-L-14-336-quickgelu"),
}


def get_timm_name(backbone: str) -> str:
    return CLIP_MODELS[backbone].timm_name if backbone in CLIP_MODELS else backbone
