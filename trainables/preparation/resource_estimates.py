"""Estimates of the disk space and memory that a run needs, computed without training it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from rich.filesize import decimal

from trainables.data.images.image_cache import get_image_cache_path
from trainables.data.task import Task
from trainables.errors import InputError
from trainables.methods.registry import build_method, count_views
from trainables.models.backbones import Adapter, Backbone, FrozenFeatures
from trainables.models.memory_profile import MemoryProfile, count_state_bytes, get_memory_profile
from trainables.preparation.feature_cache import get_features_path
from trainables.run_spec import RunSpec
from trainables.settings import TrainingSettings

LOSS_TERM_COUNT, SMALL_FILE_BYTES = 5, 12_000
PROCESS_BYTES = 800 * 10**6  # a worker after training, excluding the libraries that all workers share
WEIGHT_COPY_COUNT = 6  # the cached backbone, the run's copy, gradients, momentum, and two while checkpointing
ADAMW_WEIGHT_COPY_COUNT = 8  # also the second moment, and its copy while checkpointing
MEMORY_BANK_COPY_COUNT = 3  # DANCE's memory bank, and two copies while checkpointing
MAX_RUN_BYTES = 600 * 10**9  # in float32; in 16 bits, half of it exceeds the memory of any GPU
PEAK_ACTIVATION_FACTOR = 1.6  # a step's peak memory, relative to the tensors saved for the backward pass


def estimate_output_bytes(task: Task, spec: RunSpec) -> int:
    float_count = task.predicted_image_count * (spec.data.class_count + 1) + LOSS_TERM_COUNT * spec.settings.steps
    return 4 * float_count + SMALL_FILE_BYTES


def estimate_weight_bytes(task: Task, spec: RunSpec) -> int:
    """A checkpoint is larger, because it also contains the optimizer's state."""
    profile = get_memory_profile(spec.settings)
    backbone = Adapter(profile.width) if spec.settings.freeze else _build_placeholder_backbone(profile)
    spec = replace(spec, prompts=None)  # their embeddings may not be cached yet
    return count_state_bytes(build_method(spec, backbone, len(task.target)))


def estimate_uncached_bytes(runs: Sequence[tuple[Task, RunSpec]]) -> int:
    sizes_by_path = {}
    for task, spec in runs:
        profile = get_memory_profile(spec.settings)
        if spec.initial_weights:
            sizes_by_path[spec.initial_weights] = profile.weight_bytes
        for domain in (domain for subset in task.subsets for domain in (subset.domain, *subset.domain.parts)):
            image_count, image_size = len(domain.digests), spec.settings.stored_size
            sizes_by_path[get_image_cache_path(domain, image_size)] = image_count * 3 * image_size**2
            if spec.settings.freeze:
                features_path = get_features_path(domain, spec.settings, spec.initial_weights)
                sizes_by_path[features_path] = image_count * 4 * profile.width
    return sum(size for path, size in sizes_by_path.items() if not path.exists())


def _build_placeholder_backbone(profile: MemoryProfile) -> Backbone:
    """Return a module with the backbone's width and size. Building the backbone itself would import timm."""
    backbone = FrozenFeatures(profile.width)
    backbone.register_buffer("weights", torch.empty(profile.weight_bytes, dtype=torch.uint8))
    return backbone


@dataclass(frozen=True)
class PeakMemory:
    """The estimated memory of the largest of several runs, and that run's settings."""

    byte_count: int
    settings: TrainingSettings

    def check_limit(self, limit_bytes: int = MAX_RUN_BYTES, limit_name: str = "the limit is") -> None:
        settings = self.settings
        if self.byte_count > limit_bytes:
            raise InputError(
                f"batch_size {settings.batch_size} at image_size {settings.image_size} needs about "
                f"{decimal(self.byte_count)} of memory with {settings.backbone}, but {limit_name} "
                f"{decimal(limit_bytes)}; lower batch_size or image_size"
            )


def estimate_peak_memory(runs: Sequence[tuple[Task, RunSpec]]) -> PeakMemory:
    estimates = (PeakMemory(estimate_cpu_memory(task, spec), spec.settings) for task, spec in runs)
    return max(estimates, key=lambda estimate: estimate.byte_count)


def estimate_cpu_memory(task: Task, spec: RunSpec) -> int:
    """Return the peak memory, in bytes, of a worker that trains the run in float32."""
    profile = get_memory_profile(spec.settings)
    if spec.settings.freeze:
        profile = MemoryProfile(profile.width)
    # One run represents all runs of its method, and in others a setting may add the target view.
    view_count = max(2, count_views(spec))
    activation_bytes = int(PEAK_ACTIVATION_FACTOR * view_count * spec.settings.batch_size * profile.activation_bytes)
    memory_bank_bytes = MEMORY_BANK_COPY_COUNT * 4 * profile.width * len(task.target)
    copy_count = ADAMW_WEIGHT_COPY_COUNT if spec.settings.get_recipe().optimizer == "adamw" else WEIGHT_COPY_COUNT
    return PROCESS_BYTES + copy_count * profile.weight_bytes + memory_bank_bytes + activation_bytes
