"""The table of built-in methods, and the construction of a method from its name."""

from dataclasses import replace
from typing import cast

from safetensors.torch import load_file

from trainables.errors import InputError, format_suggestion
from trainables.methods.clip_distillation import ClipDistillation
from trainables.methods.clip_zero_shot import ClipZeroShot
from trainables.methods.contract import Method, Problem
from trainables.methods.dance import Dance
from trainables.methods.dance_contrastive import DanceContrastive
from trainables.methods.dann import DANN
from trainables.methods.etn import ETN
from trainables.methods.lead import LEAD
from trainables.methods.mlnet import MLNet
from trainables.methods.ovanet import OVANet
from trainables.methods.ovanet_negatives import OVANetNegatives
from trainables.methods.source_contrastive import SourceContrastive
from trainables.methods.source_only import SourceOnly
from trainables.methods.sta import STA
from trainables.methods.uan import UAN
from trainables.methods.uniot import UniOT
from trainables.methods.user_method import load_custom_method, wrap_user_errors
from trainables.models.backbones import Adapter, Backbone
from trainables.run_spec import RunSpec
from trainables.user_code.file_access import FileAccesses, record_file_accesses
from trainables.user_code.method_code import UserCode

METHODS: dict[str, type[Method]] = {
    "source_only": SourceOnly,
    "source_contrastive": SourceContrastive,
    "dance": Dance,
    "dance_contrastive": DanceContrastive,
    "ovanet": OVANet,
    "ovanet_negatives": OVANetNegatives,
    "dann": DANN,
    "uan": UAN,
    "etn": ETN,
    "sta": STA,
    "uniot": UniOT,
    "mlnet": MLNet,
    "lead": LEAD,
    "clip_zero_shot": ClipZeroShot,
    "clip_distillation": ClipDistillation,
}


def find_method(name: str, code: UserCode | None = None) -> type[Method]:
    if code:
        return load_custom_method(name, code)
    if name not in METHODS:
        raise InputError(
            f"method is {name}, which is neither built in nor file.py:Class{format_suggestion(name, METHODS)}"
        )
    return METHODS[name]


def find_built_in_ancestor(method_class: type[Method]) -> str | None:
    """Return the name of the first built-in method in the MRO of `method_class`, which may be that class itself."""
    names = {cls: name for name, cls in METHODS.items()}
    return next((names[cls] for cls in method_class.__mro__ if cls in names), None)


def build_method(spec: RunSpec, backbone: Backbone, target_images: int) -> Method:
    text_embeddings = load_file(spec.prompts.embeddings_path)["embeddings"] if spec.prompts else None
    problem = Problem(spec.data.class_count, target_images, spec.seed, text_embeddings)
    settings = replace(spec.settings, **spec.local_settings) if spec.local_settings else spec.settings
    return find_method(spec.method, spec.code)(cast(Method.Settings, settings), backbone, problem)


def build_dummy_method(spec: RunSpec, accesses: FileAccesses | None = None) -> Method:
    """Build the run's method on a tiny backbone, to query its stages and views before training."""
    spec = replace(spec, prompts=None)  # their embeddings may not be cached yet
    if spec.code is None:
        return build_method(spec, Adapter(8), spec.settings.batch_size)
    with wrap_user_errors(), record_file_accesses(accesses or FileAccesses()):
        return build_method(spec, Adapter(8), spec.settings.batch_size)


def count_views(spec: RunSpec) -> int:
    """Estimate the number of views. A method with several stages is assumed to add one view later, as mining does."""
    method = build_dummy_method(spec)
    try:
        return len(method.views()) + (len(method.stages()) > 1)
    except Exception:  # a custom method may define its views only after its first stage has started
        return 3
