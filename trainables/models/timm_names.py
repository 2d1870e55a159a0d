"""Resolution of backbone names: timm's models, with the tags of their weights, and `hf-hub:` repositories."""

import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from trainables.errors import InputError, format_suggestion
from trainables.models.clip_models import CLIP_MODELS, get_timm_name
from trainables.settings import TrainingSettings

PAPER_WEIGHT_TAGS = {"resnet18": "resnet18.tv_in1k", "resnet50": "resnet50.tv_in1k"}
HUB_NAME = re.compile(r"hf[-_]hub:(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[\w.-]+))?")


class HubModel(NamedTuple):
    """The content of a hub repository's config.json, as timm parses it."""

    pretrained_config: dict[str, Any]
    architecture: str
    arguments: dict[str, Any]


_hub_models: dict[str, HubModel] = {}


@cache
def resolve_backbone_name(backbone: str) -> str:
    """Return the name with the tag or commit of its weights, so that a run's hash does not depend on timm's default."""
    if backbone == "small" or backbone in CLIP_MODELS:
        return backbone
    if backbone in PAPER_WEIGHT_TAGS:
        return PAPER_WEIGHT_TAGS[backbone]
    import timm  # the import takes seconds

    if match := HUB_NAME.fullmatch(backbone):
        return _resolve_hub_name(match["repository"], match["revision"])
    architecture, _, tag = backbone.partition(".")
    if not re.fullmatch(r"[\w.-]+", backbone) or not timm.is_model(architecture):
        hint = format_suggestion(architecture, ["small", *CLIP_MODELS, *timm.list_models()])
        raise InputError(f"backbone is {backbone}, which is neither small, a timm model nor hf-hub:OWNER/NAME{hint}")
    if tag and backbone not in (tagged_names := _list_tagged_names(architecture)):
        raise InputError(
            f"backbone is {backbone}, but timm has no such weights{format_suggestion(backbone, tagged_names)}"
        )
    default_tag = get_timm_config(backbone).get("tag")
    return f"{architecture}.{default_tag}" if default_tag else backbone


@cache
def get_timm_config(backbone: str) -> dict[str, Any]:
    """Return timm's `pretrained_cfg`."""
    import timm

    if HUB_NAME.fullmatch(backbone):
        return dict(get_hub_model(backbone).pretrained_config)
    config = timm.get_pretrained_cfg(get_timm_name(backbone))
    return dict(config.to_dict()) if config else {}


def get_hub_model(backbone: str) -> HubModel:
    """Read the configuration of an `hf-hub:` backbone from the hub or its cache, unless it has been registered."""
    import timm

    if backbone not in _hub_models:
        config, architecture, arguments = timm.models.load_model_config_from_hf(backbone.partition(":")[2])
        # Recent releases of timm ignore these arguments in a repository's file.
        reserved_names = getattr(timm.models._factory, "_RESERVED_MODEL_ARG_KEYS", ())
        arguments = {name: value for name, value in arguments.items() if name not in reserved_names}
        _hub_models[backbone] = HubModel(config, architecture, arguments)
    return _hub_models[backbone]


def register_hub_model(backbone: str, model: HubModel) -> None:
    """A worker registers the driver's result of `get_hub_model`, so that it needs no network access."""
    _hub_models[backbone] = model


def check_normalization(settings: TrainingSettings) -> None:
    """Reject a `weights` file whose image normalization is ambiguous; the file itself does not specify one.

    `settings.backbone` must be the name from the study file, before `resolve_backbone_name`.
    """
    normalization, backbone = settings.get_normalization(), settings.backbone
    if normalization and not (settings.weights and len(normalization) == 2):
        raise InputError("mean and std describe a file of weights, so specify weights, mean and std together")
    if (
        normalization
        or not settings.weights
        or backbone in ("small", *PAPER_WEIGHT_TAGS)
        or re.search(r"[.:]", backbone)
    ):
        return
    examples: dict[str, str] = {}
    for name in _list_tagged_names(backbone):
        config = get_timm_config(name)
        mean, std = ([round(value, 3) for value in config[key]] for key in ("mean", "std"))
        examples.setdefault(f"mean {mean}, std {std}", name)
    if len(examples) > 1:
        options = "; ".join(f"{name} has {values}" for values, name in examples.items())
        raise InputError(
            f"weights is {settings.weights}, but timm's versions of {backbone} normalize images differently "
            f"({options}). Add the tag with the file's normalization to backbone, or specify mean and std"
        )


def _list_tagged_names(architecture: str) -> list[str]:
    import timm

    return list(timm.list_models(f"{architecture}.*", include_tags=True))


def _resolve_hub_name(repository: str, revision: str | None) -> str:
    """Map a repository of the owner `timm` to its registered name, which needs only the weights from the hub."""
    from huggingface_hub import hf_hub_download

    owner, _, name = repository.partition("/")
    if owner == "timm" and revision is None and name in _list_tagged_names(name.partition(".")[0]):
        return name
    try:
        commit = Path(hf_hub_download(repository, "config.json", revision=revision)).parent.name
        get_timm_config(pinned_name := f"hf-hub:{repository}@{commit}")
    except Exception as error:  # the hub and its HTTP client raise different types, and timm raises KeyError
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"backbone is hf-hub:{repository}, which has no readable timm config.json: {cause}") from error
    return pinned_name
