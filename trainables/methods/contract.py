"""The base class of all methods, which defines settings, heads, views, loss and prediction.

A method contains no code for the optimizer, the schedule, precision, devices or checkpoints. All of its state is in
its `state_dict`. Its step uses fixed shapes and copies no value to the host, so the GPU never waits for Python.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn

from trainables.feed import Indices, View, Views
from trainables.models.backbones import Backbone
from trainables.runtime.coroutines import Condition, Coroutine
from trainables.runtime.rng import fork_torch_rng
from trainables.settings import TrainingSettings


@dataclass(frozen=True)
class Problem:
    """The properties of a run, other than its settings, that a method may use."""

    classes: int  # K
    target_images: int  # N
    seed: int
    text_embeddings: Tensor | None = None  # of the class names, K × width; only in training, and only for a CLIP method


@dataclass(frozen=True)
class Batch:
    """The input of `Method.loss` at one step, for B images per view."""

    features: dict[str, Tensor]  # the backbone's output for each view, B × width
    logits: dict[str, Tensor]  # for each view, B × K
    labels: Tensor  # of the source images
    target_indices: Tensor  # the indices, among the N target images, of the images in the target views
    progress: Tensor  # t / T
    embeddings: dict[str, Tensor] = field(default_factory=dict)  # for each view, from `compute_training_outputs`


@dataclass(frozen=True)
class Stage:
    """A range of consecutive steps with the same views and tensor shapes."""

    start: float  # as a fraction of `steps`
    backbone_frozen: bool = False  # its weights get no gradient; its batch norm statistics are still updated
    rate: float = 1.0  # multiplies the scheduled learning rate
    restart: bool = False  # it begins a new learning rate schedule, with a fresh optimizer state
    period_steps: int | None = None  # `start_period` is called before its first step, and then at this interval


class Target(Protocol):
    """The target domain, as `start_stage` and `start_period` access it. The entire network is in evaluation mode."""

    def unknown_scores(self) -> Tensor:
        """Return the unknown scores of all N images."""

    def images(self, indices: Indices) -> Iterator[Tensor]:
        """Yield the images at `indices` in batches, with the evaluation transform."""

    def features(self, images: Tensor) -> Tensor:
        """Return the backbone's output, with gradients."""

    def collect_features(self) -> Coroutine[Tensor]:
        """Return the backbone's output for all N images, without gradients. Call it with `yield from`."""

    def collect_source(self) -> Coroutine[tuple[Tensor, Tensor]]:
        """Like `collect_features`, but return the features and the labels of all source images."""


class Method(nn.Module, ABC):
    """A domain adaptation method: a backbone, heads on its features, a loss and a rule that rejects unknown images."""

    version: ClassVar[str] = "1"  # raise it whenever results change, so that stored runs no longer match
    baseline: ClassVar[str | None] = None  # the method that this one claims to improve on
    data_set_defaults: ClassVar[dict[str, dict[str, Any]]] = {}  # the authors' settings, by data set name

    @dataclass(frozen=True)
    class Settings(TrainingSettings):
        """The hyperparameters. A subclass adds fields with `setting`."""

    def __init__(self, settings: Settings, backbone: Backbone, problem: Problem) -> None:
        super().__init__()
        self.settings, self.backbone, self.problem = settings, backbone, problem
        self.stage = 0  # an index into `stages()`, which the trainer sets
        self.add_heads()

    def fork_rng(self, name: str) -> AbstractContextManager[None]:
        """Seed torch by `name`, so that a head built in this context has the same initial weights in every method."""
        return fork_torch_rng(self.problem.seed, f"head/{name}")

    @abstractmethod
    def add_heads(self) -> None:
        """Create the modules and buffers on top of the backbone."""

    def views(self) -> Views:
        """Return the backbone's inputs in the current stage, in the order in which they update batch norm."""
        return {"source": View("source", self.settings.augment), "target": View("target", self.settings.augment)}

    @abstractmethod
    def logits(self, features: Tensor) -> Tensor:
        """Return the B × K logits of the source classes."""

    def compute_training_outputs(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return a step's embeddings and logits, for the concatenated views. By default the embeddings are `features`.

        Override it if `loss` needs an intermediate result of `logits`, so that a step computes that result once.
        """
        return features, self.logits(features)

    @abstractmethod
    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted loss terms by name. The trainer minimizes their sum."""

    @abstractmethod
    def unknown_score(self, features: Tensor, logits: Tensor) -> Tensor:
        """For each image: higher means less likely to be of a source class."""

    @property
    @abstractmethod
    def threshold(self) -> float:
        """An image is unknown if its score is above this."""

    def stages(self) -> list[Stage]:
        return [Stage(0)]

    def start_stage(self, target: Target) -> Iterator[Condition | None] | None:
        """Called before each stage's first step. It may copy values to the host.

        If it takes long, make it a generator, and run slow host code with `yield from coroutines.call_in_thread(...)`.
        A checkpoint may be written at any `yield`, and a run that resumes from that checkpoint calls it again.
        """
        return None

    def start_period(self, target: Target, index: int) -> Iterator[Condition | None] | None:
        """Called like `start_stage`, every `Stage.period_steps` steps. `index` counts from 0 in each stage.

        It must update buffers in place, because the stage's CUDA graph is kept.
        """
        return None

    def fit_prediction(self, features: Tensor) -> None:
        """Called with the features of the whole target before it is predicted, with gradients disabled.

        It fills the buffers with which `logits` and `unknown_score` predict each image independently. It may be called
        at any step, and with a subsample for a learning curve, so training must not read those buffers.
        """

    def mined_images(self) -> Tensor | None:
        """Return a mask of the N target images that were mined as unknown, or None if the method mines none."""
        return None

    def before_step(self) -> None:
        """Called before each step, with gradients disabled."""

    def after_step(self, batch: Batch) -> None:
        """Called after each optimizer update, with gradients disabled."""
