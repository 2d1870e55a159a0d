"""Writing a run's images, features and weights to the cache, at the paths in its `RunSpec`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from trainables.data.domain import Domain
from trainables.data.images.image_cache import UnreadableImagesError, cache_images, check_images, get_image_cache_path
from trainables.data.task import Subset, Task
from trainables.models.memory_profile import cache_memory_profile
from trainables.models.pretrained import cache_weights, check_backbone
from trainables.preparation.feature_cache import cache_features, get_features_path
from trainables.preparation.run_inputs import find_strong_view_domains
from trainables.preparation.text_embeddings import cache_text_embeddings, check_text_packages
from trainables.run_spec import ImageSet, RunData, RunSpec
from trainables.runtime.gpu_process import reuse_gpu_process
from trainables.settings import TrainingSettings


def build_run_data(task: Task, settings: TrainingSettings, weights: Path | None) -> RunData:
    def build_image_set(subset: Subset) -> ImageSet:
        images = ImageSet(subset.digest, subset.indices_path, get_image_cache_path(subset.domain, settings.stored_size))
        if not settings.freeze:
            return images
        return replace(
            images,
            features_path=get_features_path(subset.domain, settings, weights),
            strong_features_path=get_features_path(subset.domain, settings, weights, strong=True),
        )

    bit_depth = task.target.domain.bit_depth or task.source.domain.bit_depth
    held_out = build_image_set(task.held_out) if task.held_out else None
    return RunData(
        len(task.split.known), build_image_set(task.source), build_image_set(task.target), held_out, bit_depth
    )


@reuse_gpu_process()
def populate_cache(runs: Sequence[tuple[Task, RunSpec]]) -> None:
    """Every step that can reject the input runs before the features are computed, which takes longest."""
    strong_domains_per_run = [find_strong_view_domains(spec) for _, spec in runs]
    check_text_packages(spec for _, spec in runs)
    for settings, weights in _list_distinct_backbones(runs):
        cache_weights(settings, weights)
    cache_text_embeddings(spec for _, spec in runs)
    _decode_domains((subset.domain, spec.settings.stored_size) for task, spec in runs for subset in task.subsets)
    for (task, spec), domains in zip(runs, strong_domains_per_run, strict=True):
        cache_memory_profile(spec.settings)
        for subset in task.subsets:
            subset.cache_indices()
            if spec.settings.freeze:
                cache_features(subset.domain, spec.settings, spec.initial_weights)
        for domain in domains:
            cache_features(getattr(task, domain).domain, spec.settings, spec.initial_weights, strong=True)


def validate_runs(runs: Sequence[tuple[Task, RunSpec]]) -> None:
    """Raise the errors that `populate_cache` would, without downloading weights or writing to the cache."""
    for _, spec in runs:
        find_strong_view_domains(spec)
    check_text_packages(spec for _, spec in runs)
    for settings, weights in _list_distinct_backbones(runs):
        if not (weights and weights.exists()):
            check_backbone(settings, load=settings.weights is not None)
    _decode_domains((subset.domain, None) for task, _ in runs for subset in task.subsets)


def _list_distinct_backbones(runs: Sequence[tuple[Task, RunSpec]]) -> Iterable[tuple[TrainingSettings, Path | None]]:
    specs = {(spec.settings.backbone, spec.settings.image_size, spec.initial_weights): spec for _, spec in runs}
    return [(spec.settings, spec.initial_weights) for spec in specs.values()]


def _decode_domains(requests: Iterable[tuple[Domain, int | None]]) -> None:
    """Cache each domain at its image size, or only check its images if the size is None.

    One error lists the unreadable images of all domains.
    """
    failures = []
    distinct_requests = {(domain.digest, image_size): (domain, image_size) for domain, image_size in requests}
    for domain, image_size in distinct_requests.values():
        try:
            if image_size:
                cache_images(domain, image_size)
            else:
                check_images(domain)
        except UnreadableImagesError as error:
            failures += error.failures
    if failures:
        raise UnreadableImagesError(failures)
