"""The types with which a method declares the views of each step. `loaders.batch_loader` builds the images."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class View:
    """A batch of B augmented images of one domain, which passes through the backbone.

    All views of a domain contain the same images, except those that set `indices`.
    """

    domain: Literal["source", "target"]
    augment: Literal["weak", "strong", "warped"]
    indices: Indices | None = None  # sample a separate batch from these images, with replacement


@dataclass(frozen=True)
class GeneratedView:
    """A batch of B images that `generator` computes from B × `latent_size` values of standard normal noise.

    The images have values from 0 to 1, and the size `image_size`.
    """

    generator: Callable[[Tensor], Tensor]
    latent_size: int

    def sample_noise(self, rng: np.random.Generator, count: int) -> NDArray[np.float32]:
        return rng.standard_normal((count, self.latent_size), np.float32)


Views = dict[str, View | GeneratedView]


def find_repeated_domains(views: Views) -> list[str]:
    """Return the domains whose batch appears in more than one view."""
    return [domain for domain, count in Counter(list_batch_domains(views)).items() if count > 1]


def list_batch_domains(views: Views) -> list[str]:
    """Return the domain of each view that contains its domain's batch, as opposed to separate or generated images."""
    return [view.domain for view in views.values() if isinstance(view, View) and view.indices is None]
