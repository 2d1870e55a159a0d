"""The prompts of a CLIP method's classes, and the checks that its backbone and class names are usable."""

from collections.abc import Sequence
from pathlib import Path

from trainables.data.class_names import format_truncated_list, group_by_key, match_names
from trainables.data.task import Task
from trainables.errors import InputError, format_suggestion
from trainables.methods.clip_classifier import ClipClassifier
from trainables.models.clip_models import CLIP_MODELS
from trainables.run_spec import ClassPrompts
from trainables.storage.cache import get_cache_path
from trainables.storage.digests import compute_digest

# They cover the types of image in domain adaptation's data sets. An edit changes the hash of every CLIP run.
TEMPLATES = (
    "a photo of a {}.",
    "a photo of the {}.",
    "a close-up photo of a {}.",
    "a product photo of a {}.",
    "a snapshot of a {}.",
    "a low-quality photo of a {}.",
    "a photo of a {} in everyday use.",
    "a picture that shows a {}.",
    "an image of a {}.",
    "a {} on a plain background.",
    "a sketch of a {}.",
    "a line drawing of a {}.",
    "a painting of a {}.",
    "an illustration of a {}.",
    "clip art of a {}.",
    "a 3D rendering of a {}.",
)


def check_clip_backbone(method: str, settings: ClipClassifier.Settings) -> None:
    """Reject a backbone whose features are not comparable to a text embedding."""
    if settings.backbone not in CLIP_MODELS:
        problem = f"backbone is {settings.backbone}, which has no text tower, but {method} needs one of "
        problem += ", ".join(CLIP_MODELS)
    elif not settings.freeze:
        problem = f"freeze is false, but {method} needs the frozen CLIP backbone"
    elif not settings.has_pretrained_weights:
        problem = f"pretrained is false, but {method} needs CLIP's weights"
    else:
        return
    raise InputError(
        f"{problem}. Remove that key, or move it into the presets of the other methods, as in "
        f"`grid: {{variant: {{A: {{method: {method}}}, B: {{method: dance, backbone: resnet50}}}}}}`"
    )


def build_class_prompts(task: Task, settings: ClipClassifier.Settings, weights: Path) -> ClassPrompts:
    """Return the prompts of the task's source classes. `weights` is the cache entry of the image tower."""
    names = _resolve_names(task.split.known, task.source.domain.classes, settings.get_class_names())
    templates = (settings.prompt,) if settings.prompt else TEMPLATES
    texts = tuple(tuple(template.replace("{}", name) for template in templates) for name in names)
    digest = compute_digest(texts)
    return ClassPrompts(
        texts, digest, get_cache_path("weights", f"{compute_digest([weights.name, digest])}.safetensors")
    )


def _resolve_names(classes: Sequence[str], source_classes: Sequence[str], custom_names: dict[str, str]) -> list[str]:
    """Return the text of each of `classes`. `custom_names` may also name `source_classes` that the split omits."""
    matches = match_names(custom_names, source_classes)
    for key, name in custom_names.items():
        if key not in matches:
            suggestion = format_suggestion(key, source_classes)
            raise InputError(f"class_names has the key {key}, which is not a class of the source{suggestion}")
        if not name.strip():
            raise InputError(f"class_names.{key} is empty, but it should be the text that describes the class")
    names = {matches[key]: name for key, name in custom_names.items()}
    if numbered := [name for name in classes if name not in names and not any(map(str.isalpha, name))]:
        raise InputError(
            f"CLIP compares images with the names of the classes, but {len(numbered):,} of the source's classes have "
            f"only numbers ({format_truncated_list(numbered)}). Put the images in directories that are named by class, "
            f"or name the classes, as in `class_names: {{'{numbered[0]}': coffee mug, ...}}`"
        )
    texts = {name: " ".join(names.get(name, name.replace("_", " ")).split()) for name in classes}
    for text, group in group_by_key(classes, lambda name: texts[name].lower()).items():  # as CLIP's tokenizer does
        if len(group) > 1:
            raise InputError(
                f"the classes {format_truncated_list(group)} have the same text, {text}, so CLIP cannot tell them "
                "apart; give them different `class_names`"
            )
    return list(texts.values())
