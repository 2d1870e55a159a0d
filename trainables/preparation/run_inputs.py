"""The cache entries that a worker reads to train a run."""

from pathlib import Path

from trainables.errors import InputError
from trainables.feed import GeneratedView, find_repeated_domains
from trainables.methods.contract import Method
from trainables.methods.registry import build_dummy_method, find_method
from trainables.run_spec import RunSpec


def list_cache_entries(spec: RunSpec) -> list[Path]:
    paths: list[Path | None] = [
        path for image_set in spec.data.image_sets for path in (image_set.index_path, image_set.array_path)
    ]
    if spec.settings.freeze:
        paths += [getattr(spec.data, domain).strong_features_path for domain in sorted(find_strong_view_domains(spec))]
        if find_method(spec.method, spec.code).mined_images is not Method.mined_images:
            paths.append(spec.data.target.pixels_path)  # for the grid of negatives
    else:
        paths.append(spec.initial_weights)
    paths.append(spec.prompts.embeddings_path if spec.prompts else None)
    return list(dict.fromkeys(filter(None, paths)))


def find_strong_view_domains(spec: RunSpec) -> set[str]:
    """Return the domains for which a frozen run needs features of the strong view."""
    method = build_dummy_method(spec)  # built for every run, to detect errors in a custom method early
    if not spec.settings.freeze:
        return set()
    domains: set[str] = set()
    for stage in range(len(method.stages())):
        method.stage = stage
        views = method.views()
        if any(isinstance(view, GeneratedView) or view.augment == "warped" for view in views.values()):
            raise InputError(
                f"{spec.method} warps or generates images, but freeze: true keeps only features; set freeze: false"
            )
        domains.update(find_repeated_domains(views))
    return domains
