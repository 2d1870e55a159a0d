"""The complete description of a run, which the driver sends to a worker. It contains no target label."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trainables.settings import TrainingSettings
from trainables.storage.digests import compute_digest
from trainables.user_code.method_code import UserCode


@dataclass(frozen=True)
class ImageSet:
    """A subset of a domain's images, as paths of cache entries."""

    digest: str  # of the images in order, and of their labels if the domain is the source
    index_path: Path  # .npz: the subset's `rows` in the arrays below, and their `labels` if the domain is the source
    pixels_path: Path  # .npy: all decoded images of the domain, N × stored_size × stored_size × 3 bytes
    features_path: Path | None = None  # .npy: their features under a frozen backbone, N × width
    strong_features_path: Path | None = None  # .npy: the features of one strong view; exists if the method uses it

    @property
    def array_path(self) -> Path:
        """The array that a run trains on: features with a frozen backbone, and otherwise pixels."""
        return self.features_path or self.pixels_path

    def map_paths(self, convert: Callable[[Path], Path]) -> "ImageSet":
        paths: dict[str, Any] = {name: convert(value) for name, value in vars(self).items() if isinstance(value, Path)}
        return replace(self, **paths)


@dataclass(frozen=True)
class RunData:
    """The images that a run trains on and predicts."""

    class_count: int  # of the source
    source: ImageSet
    target: ImageSet
    held_out: ImageSet | None = None  # predicted after the target, and not trained on
    bit_depth: int | None = None  # of the target's 16-bit images, else of the source's; an exported model records it

    @property
    def image_sets(self) -> list[ImageSet]:
        return [self.source, self.target, *([self.held_out] if self.held_out else [])]


@dataclass(frozen=True)
class ClassPrompts:
    """The text that describes the source classes to a CLIP method."""

    texts: tuple[tuple[str, ...], ...]  # the prompts of each class
    digest: str  # of `texts`
    embeddings_path: Path  # .safetensors: `embeddings`, K × width, in rows of unit length


@dataclass(frozen=True)
class RunSpec:
    """All inputs of one run: a method, its settings, a seed and the data."""

    method: str
    version: str
    settings: TrainingSettings
    seed: int
    data: RunData
    initial_weights: Path | None = None  # written by `pretrained.cache_weights`; None means random initialization
    weights_digest: str | None = None  # of the file that the `weights` setting names
    code: UserCode | None = None  # of a custom method; its digest is part of `version`
    prompts: ClassPrompts | None = None  # of a CLIP method
    # `methods.inspection` sets the next three fields.
    activated_settings: frozenset[str] = frozenset()  # used by the method, although in `settings.get_unused_names()`
    file_digests: tuple[tuple[str, str], ...] = ()  # the path and digest of each file that a custom method reads
    opened_paths: tuple[Path, ...] = ()  # the paths by which it opens its files, whether or not they are hashed
    # The settings whose value is a path on the driver, with the path that the method gets on this node.
    local_settings: dict[str, Any] = field(default_factory=dict, compare=False)

    def map_cache_paths(self, convert: Callable[[Path], Path]) -> "RunSpec":
        """Return a copy in which `convert` has replaced the path of each cache entry."""
        data, prompts = self.data, self.prompts
        return replace(
            self,
            data=replace(
                data,
                source=data.source.map_paths(convert),
                target=data.target.map_paths(convert),
                held_out=data.held_out and data.held_out.map_paths(convert),
            ),
            initial_weights=self.initial_weights and convert(self.initial_weights),
            prompts=prompts and replace(prompts, embeddings_path=convert(prompts.embeddings_path)),
        )

    def get_used_settings(self) -> dict[str, Any]:
        return self.settings.get_used_values() | self._get_activated_values()

    def _get_activated_values(self) -> dict[str, Any]:
        return {name: getattr(self.settings, name) for name in sorted(self.activated_settings)}

    @cached_property
    def identity(self) -> dict[str, object]:
        """The values that the result depends on. They include no path, so they are the same on every machine."""
        parts = {
            "method": self.method,
            "version": self.version,
            "settings": self.settings.get_hashed_values() | self._get_activated_values(),
            "seed": self.seed,
            "classes": self.data.class_count,
            "source": self.data.source.digest,
            "target": self.data.target.digest,
            "held_out": self.data.held_out and self.data.held_out.digest,
            "weights": self.weights_digest,
            "prompts": self.prompts and self.prompts.digest,
            "files": [digest for _, digest in self.file_digests] or None,
        }
        return {name: part for name, part in parts.items() if part is not None}

    @cached_property
    def hash(self) -> str:
        """The digest of `identity`, which names the run's directory."""
        return compute_digest(self.identity)
