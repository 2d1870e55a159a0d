"""The loaders that supply a trainer with the views of each step, and with evaluation batches.

A step's input is built in two phases. `sample_batch` samples arrays on the host, and `build_inputs` computes the views
from them on the device. The second phase runs the same operations at every step of a stage, so a CUDA graph can
capture it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from trainables.feed import GeneratedView, Indices, View, Views, list_batch_domains
from trainables.loaders.array_reader import ArrayReader, DeviceDataCache
from trainables.loaders.augmentation import apply_eval_transform, apply_train_transform, sample_transform_params
from trainables.loaders.samplers import BalancedSampler, sample_shuffled_batch
from trainables.run_spec import RunSpec
from trainables.runtime.rng import create_rng
from trainables.settings import TrainingSettings
from trainables.storage.array_dict import ArrayDict, add_prefix, filter_by_prefix

FEATURE_EVAL_BATCH_SIZE = 1024


@dataclass(frozen=True)
class StepInputs:
    """The inputs of one training step, on the device."""

    images: Tensor  # the concatenated views; features if the backbone is frozen
    labels: Tensor  # of the source images
    target_indices: Tensor


class BatchLoader(Protocol):
    """The interface through which a `Trainer` reads its data."""

    def sample_batch(self, step: int, views: Views) -> ArrayDict:
        """Return the images or their indices, the labels and the augmentation parameters of `step`, on the host."""

    def build_inputs(self, samples: dict[str, Tensor], views: Views) -> StepInputs:
        """Compute the views from `samples`, the uploaded result of `sample_batch`."""

    @property
    def scored_image_count(self) -> int:
        """The number of held-out images if there are any, or else of target images."""

    def iter_eval_batches(self, indices: Indices | None = None, *, prefer_held_out: bool = False) -> Iterator[Tensor]:
        """Yield the target images at `indices`. The default is all of them, followed by any held-out images.

        With `prefer_held_out`, `indices` refers to the held-out images if there are any.
        """

    @property
    def source_labels(self) -> Indices:
        """The class index of each source image."""

    def iter_source_batches(self) -> Iterator[Tensor]:
        """Yield all source images, with the evaluation transform."""


def get_eval_batch_size(settings: TrainingSettings, device: torch.device, *, is_augmented: bool = False) -> int:
    """Return a batch size with a fixed pixel count.

    On a CPU, small images stay within the processor's cache, and large ones amortize the cost of reading the weights.
    The size for `is_augmented` must never change: the cached strong features are sampled with one generator per batch.
    """
    is_cuda = device.type == "cuda"
    min_batch_size = 4 if is_cuda or is_augmented else 12
    return max(min_batch_size, (2**23 if is_cuda else 2**17) // int(settings.image_size**2))


class CachedLoader(ABC):
    """The base class of the `BatchLoader`s that read arrays from the cache. It applies no augmentation."""

    def __init__(
        self, spec: RunSpec, device: torch.device, cache: DeviceDataCache | None = None, *, is_fused: bool = False
    ) -> None:
        self._spec, self._device, self._is_fused = spec, device, is_fused
        self._open_reader = partial(ArrayReader, device=device, cache=cache)
        self.source, *self._eval_readers = (
            self._open_reader(image_set.array_path, image_set.index_path) for image_set in spec.data.image_sets
        )
        self.target = self._eval_readers[0]
        self._readers = {"source": self.source, "target": self.target}
        self._sampler = BalancedSampler(self.source.labels, spec.seed)

    @property
    def scored_image_count(self) -> int:
        return len(self._eval_readers[-1])

    @property
    def source_labels(self) -> Indices:
        return self.source.labels

    def sample_batch(self, step: int, views: Views) -> ArrayDict:
        batch_size, batch_indices = self._spec.settings.batch_size, self._sample_indices(step)
        samples: ArrayDict = {
            "labels": self.source.labels[batch_indices["source"]],
            "target_indices": batch_indices["target"],
        }
        for view_index, (name, view) in enumerate(views.items()):
            rng = create_rng(self._spec.seed, f"view/{name}", step)
            if isinstance(view, GeneratedView):
                samples[f"{view_index}/noise"] = view.sample_noise(rng, batch_size)
            else:
                indices = batch_indices[view.domain] if view.indices is None else rng.choice(view.indices, batch_size)
                samples[f"{view_index}/images"] = self._get_reader(views, view_index, view).prepare_batch(indices)
                samples |= add_prefix(f"{view_index}/", self._sample_transform_params(view, rng))
        self._prefetch_batch(step + 1, views)
        return samples

    def build_inputs(self, samples: dict[str, Tensor], views: Views) -> StepInputs:
        images = []
        for view_index, view in enumerate(views.values()):
            view_samples = filter_by_prefix(f"{view_index}/", samples)
            if isinstance(view, GeneratedView):
                images.append(view.generator(view_samples["noise"]))
            else:
                batch = self._get_reader(views, view_index, view).gather_batch(view_samples["images"])
                images.append(self._apply_transform(batch, view_samples))
        return StepInputs(torch.cat(images), samples["labels"], samples["target_indices"])

    def _prefetch_batch(self, step: int, views: Views) -> None:
        if domains := {domain for domain in list_batch_domains(views) if self._readers[domain].should_prefetch}:
            batch_indices = self._sample_indices(step)
            for domain in domains:
                self._readers[domain].prefetch_rows(batch_indices[domain])

    def _sample_indices(self, step: int) -> dict[str, Indices]:
        batch_size, seed = self._spec.settings.batch_size, self._spec.seed
        return {
            "source": self._sampler.sample_batch(step, batch_size),
            "target": sample_shuffled_batch(len(self.target), seed, step, batch_size),
        }

    def iter_eval_batches(self, indices: Indices | None = None, *, prefer_held_out: bool = False) -> Iterator[Tensor]:
        readers = self._eval_readers if indices is None else [self._eval_readers[-1 if prefer_held_out else 0]]
        return (batch for reader in readers for batch in self._iter_batches(reader, indices))

    def iter_source_batches(self) -> Iterator[Tensor]:
        return self._iter_batches(self.source, None)

    def _get_reader(self, views: Views, view_index: int, view: View) -> ArrayReader:
        return self._readers[view.domain]

    def _sample_transform_params(self, view: View, rng: np.random.Generator) -> ArrayDict:
        return {}

    def _apply_transform(self, batch: Tensor, params: dict[str, Tensor]) -> Tensor:
        return batch

    @abstractmethod
    def _iter_batches(self, reader: ArrayReader, indices: Indices | None) -> Iterator[Tensor]:
        """Yield the rows of `reader` at `indices`, or all of them, with the evaluation transform."""


class ImageLoader(CachedLoader):
    """A loader of decoded images, which it augments on the device."""

    def _sample_transform_params(self, view: View, rng: np.random.Generator) -> ArrayDict:
        return sample_transform_params(rng, self._spec.settings.batch_size, view.augment, self._spec.settings)

    def _apply_transform(self, batch: Tensor, params: dict[str, Tensor]) -> Tensor:
        return apply_train_transform(batch, params, is_fused=self._is_fused)

    def _iter_batches(self, reader: ArrayReader, indices: Indices | None) -> Iterator[Tensor]:
        settings = self._spec.settings
        batches = reader.iter_batches(get_eval_batch_size(settings, self._device), indices)
        return (apply_eval_transform(batch, settings.image_size) for batch in batches)


class FeatureLoader(CachedLoader):
    """A loader of the cached features of a frozen backbone.

    A domain's first view reads the features of the evaluation transform. Its later views read those of one fixed
    strong augmentation of the same images.
    """

    @cached_property
    def _strong_readers(self) -> dict[str, ArrayReader]:
        return {}

    def _get_reader(self, views: Views, view_index: int, view: View) -> ArrayReader:
        earlier_views = dict(islice(views.items(), view_index))
        if view.indices is not None or view.domain not in list_batch_domains(earlier_views):
            return self._readers[view.domain]
        if view.domain not in self._strong_readers:
            image_set = getattr(self._spec.data, view.domain)
            self._strong_readers[view.domain] = self._open_reader(image_set.strong_features_path, image_set.index_path)
        return self._strong_readers[view.domain]

    def _iter_batches(self, reader: ArrayReader, indices: Indices | None) -> Iterator[Tensor]:
        return reader.iter_batches(FEATURE_EVAL_BATCH_SIZE, indices)
