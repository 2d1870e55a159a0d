"""Builders of small runs on generated images. They import only the dependencies of training."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from trainables.data.domain import build_domain_from_arrays
from trainables.data.splits import Split
from trainables.data.task import build_task
from trainables.methods.clip_classifier import ClipClassifier
from trainables.methods.registry import METHODS, find_method
from trainables.methods.user_method import read_custom_method
from trainables.preparation.cache_builder import build_run_data, populate_cache
from trainables.run_spec import ClassPrompts, RunSpec
from trainables.runtime.device import upload_arrays
from trainables.storage.cache import get_cache_path

EXAMPLE_PATH = Path(__file__).parents[1] / "docs" / "examples" / "mine.py"
MINING_SETTINGS = {"method": "ovanet_negatives", "negative_threshold": 0.2}
IMAGE_METHODS = [name for name, method in METHODS.items() if not issubclass(method, ClipClassifier)]  # need no text
# The arguments of `build_spec` for every method that trains, every type of negatives, and the docs' example.
METHOD_CASES = {name: {"method": name} for name in METHODS if name != "clip_zero_shot"} | {
    "ovanet_negatives": MINING_SETTINGS,
    "uniot": {"method": "uniot", "queue_size": 80, "cluster_count": 6, "alignment_start": 4},
    "mlnet": {"method": "mlnet", "refresh_steps": 4, "max_neighbors": 16},
    "warped negatives": MINING_SETTINGS | {"negatives": "augmentation"},
    "generated negatives": MINING_SETTINGS | {"negatives": "generation", "gan_steps": 2},
    "example": {"method": f"{EXAMPLE_PATH}:Mine"},
}


def generate_striped_images(count, class_count, seed, image_size=16):
    """Return noisy images and their labels. The label is the position of a bright horizontal stripe."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % class_count
    images = rng.integers(0, 110, (count, image_size, image_size, 3), dtype=np.uint8)
    width = image_size // 8
    for image, label in zip(images, labels, strict=True):
        image[label * width : (label + 1) * width] += 140
    return images, labels


def build_striped_task(image_size=16, target_images=60):
    source = build_domain_from_arrays("source", *generate_striped_images(48, 4, 0, image_size))
    target = build_domain_from_arrays("target", *generate_striped_images(target_images, 5, 1, image_size))
    return build_task(source, target, Split(("0", "1", "2", "3"), (), ("4",)))


def build_spec(method="dance_contrastive", seed=0, task=None, **settings_overrides):
    defaults = {"backbone": "small", "image_size": 16, "flip": False, "crop": False, "steps": 12, "batch_size": 8}
    name, code = read_custom_method(method) if ":" in method else (method, None)
    method_class = find_method(name, code)
    task = task or build_striped_task((defaults | settings_overrides)["image_size"])
    settings = method_class.Settings.from_values(settings_overrides, defaults, len(task.split.known))
    spec = RunSpec(name, method_class.version, settings, seed, build_run_data(task, settings, None), code=code)
    populate_cache([(task, spec)])
    return add_text_embeddings(spec, task) if issubclass(method_class, ClipClassifier) else spec


def add_text_embeddings(spec, task):
    """Use the centered mean feature of each source class instead of a text tower's embedding."""
    features = F.normalize(torch.from_numpy(np.load(spec.data.source.features_path)[task.source.rows]))
    means = torch.stack([features[task.source.labels == label].mean(0) for label in range(spec.data.class_count)])
    path = get_cache_path("features", f"{spec.hash}.safetensors")
    save_file({"embeddings": F.normalize(means - means.mean(0))}, path)
    return replace(spec, prompts=ClassPrompts((), "class means", path))


def run_jobs(driver, worker, requests):
    """Run `requests` of the `LocalDriver`, store what they return, and return their `JobResult`s."""
    job_results = worker.run_jobs(requests)
    for job_result in job_results:
        driver.store_result(job_result)
    return job_results


def build_step_inputs(loader, step, views):
    return loader.build_inputs(upload_arrays(loader.sample_batch(step, views), torch.device("cpu")), views)


def compute_step_gradients(trainer):
    views = trainer.method.views()
    return trainer.compute_gradients(views, upload_arrays(trainer.sample_inputs(views), trainer.device_config.device))
