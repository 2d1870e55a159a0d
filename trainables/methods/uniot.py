"""UniOT (Chang et al. 2022): L = cross-entropy + λ (L_pcd + L_ccd), with targets from optimal transport."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainables.methods.contract import Batch, Method, Target
from trainables.methods.solvers import transport
from trainables.runtime.device import disable_autotuning
from trainables.runtime.rng import create_rng
from trainables.settings import setting

HIDDEN_WIDTH, EMBEDDING_WIDTH = 2048, 256
TRAINING_RULE, PREDICTION_RULE = transport.StoppingRule(1e-4, 100), transport.StoppingRule(1e-6, 1000)


class UniOT(Method):
    """Optimal transport clusters the target, and selects the target images that belong to a shared class."""

    baseline = "source_only"
    data_set_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "office_home": {"cluster_count": 150, "queue_size": 4000, "prior_momentum": 1.0},
        "visda": {"cluster_count": 500, "queue_size": 5000},
        "domainnet": {"cluster_count": 1000, "queue_size": 5000, "prior_momentum": 1.0},
    }

    @dataclass(frozen=True)
    class Settings(Method.Settings):
        """The authors' values for Office-31."""

        augment: Literal["weak", "strong"] = "weak"
        tau: float = setting(0.1, label="τ", gt=0)
        transport_weight: float = setting(0.1, label="Weight of L_pcd + L_ccd", ge=0)  # λ
        cluster_count: int = setting(50, label="Clusters", ge=2, le=10_000)  # L
        queue_size: int = setting(2000, label="Queue size", ge=1, le=100_000)
        prior_momentum: float = setting(0.7, label="μ", ge=0, le=1)
        alignment_start: int = setting(101, label="First step of L_ccd", ge=0)

    settings: Settings
    queue: Tensor
    queue_indices: Tensor  # of each queue row's image
    queue_position: Tensor  # the next row to write
    prior: Tensor  # β
    log_v: Tensor
    log_previous_v: Tensor
    log_score_scale: Tensor

    def add_heads(self) -> None:
        settings, class_count = self.settings, self.problem.classes
        with self.fork_rng("projector"):
            self.projector = nn.Sequential(
                nn.Linear(self.backbone.width, HIDDEN_WIDTH), nn.ReLU(), nn.Linear(HIDDEN_WIDTH, EMBEDDING_WIDTH)
            )
            self.prototypes = nn.Parameter(F.normalize(torch.rand(class_count, EMBEDDING_WIDTH) - 0.5))  # W
            self.clusters = nn.Parameter(F.normalize(torch.rand(settings.cluster_count, EMBEDDING_WIDTH) - 0.5))  # C
        queue_size = max(settings.queue_size // settings.batch_size, 1) * settings.batch_size
        self.register_buffer("queue", torch.zeros(queue_size, EMBEDDING_WIDTH))
        self.register_buffer("queue_indices", torch.zeros(queue_size, dtype=torch.int64))
        self.register_buffer("queue_position", torch.zeros((), dtype=torch.int64))
        self.register_buffer("prior", torch.full((class_count,), 1 / class_count, dtype=torch.float64))
        for name, shape in (("log_v", (class_count,)), ("log_previous_v", (class_count,)), ("log_score_scale", ())):
            self.register_buffer(name, torch.zeros(shape), persistent=False)  # `fit_prediction` computes them

    def start_stage(self, target: Target) -> Iterator[None]:
        """Fill the queue with shuffled target images. A target smaller than the queue is repeated."""
        indices = create_rng(self.problem.seed, "queue").permutation(self.problem.target_images)[: len(self.queue)]
        embeddings = []
        for images in target.images(indices):
            with torch.no_grad(), disable_autotuning():
                embeddings.append(self.embed_features(target.features(images)))
            yield
        rows = np.arange(len(self.queue)) % len(indices)
        self.queue.copy_(torch.cat(embeddings)[torch.from_numpy(rows)])
        self.queue_indices.copy_(torch.from_numpy(indices[rows]))

    def embed_features(self, features: Tensor) -> Tensor:
        return F.normalize(self.projector(features))

    def logits(self, features: Tensor) -> Tensor:
        """z in training. In prediction, an offset for each class makes the argmax that of the transport plan."""
        similarities = F.linear(self.embed_features(features), self.prototypes)
        offsets = 0 if self.training else transport.CLASS_EPSILON * self.log_v
        return (similarities + offsets) / self.settings.tau

    def compute_training_outputs(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return f and z."""
        embeddings = self.embed_features(features)
        return embeddings, F.linear(embeddings, self.prototypes) / self.settings.tau

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        settings, target, target_logits = self.settings, batch.embeddings["target"], batch.logits["target"]
        is_aligning = batch.progress > (settings.alignment_start - 0.5) / settings.steps
        terms = {
            "classification": F.cross_entropy(batch.logits["source"], batch.labels),
            "clustering": settings.transport_weight * self._compute_clustering_loss(target, batch.target_indices),
            "alignment": settings.transport_weight * self._compute_alignment_loss(target, target_logits, is_aligning),
        }
        rows = self.queue_position + torch.arange(len(target), device=target.device)
        self.queue.index_copy_(0, rows, target.detach())
        self.queue_indices.index_copy_(0, rows, batch.target_indices)
        self.queue_position.add_(len(target)).remainder_(len(self.queue))
        return terms

    def after_step(self, batch: Batch) -> None:
        for weight in (self.prototypes, self.clusters):
            weight.copy_(F.normalize(weight))

    def fit_prediction(self, features: Tensor) -> None:
        generator = torch.Generator(features.device)
        generator.manual_seed(int(create_rng(self.problem.seed, "filling").integers(2**62)))
        embeddings = torch.cat([self.embed_features(chunk) for chunk in features.split(1024)])
        solution = transport.transport_to_classes(embeddings, self.prototypes, self.prior, PREDICTION_RULE, generator)
        self.log_v.copy_(solution.v.log())
        self.log_previous_v.copy_(solution.previous_v.log())
        self.log_score_scale.copy_((1 - transport.EXPONENT) * solution.row_count.log() - solution.total.log())

    def unknown_score(self, features: Tensor, logits: Tensor) -> Tensor:
        """−R max Q: the largest entry that the image would have in the target's transport plan, relative to 1/R."""
        log_entries = logits * (self.settings.tau / transport.CLASS_EPSILON)  # log E + log v
        log_u = -transport.EXPONENT * (log_entries - self.log_v + self.log_previous_v).logsumexp(1)
        return -(self.log_score_scale + log_u + log_entries.amax(1)).exp()

    @property
    def threshold(self) -> float:
        return -1.0

    def _compute_clustering_loss(self, embeddings: Tensor, indices: Tensor) -> Tensor:
        """L_pcd: an image and its nearest neighbor should each predict the cluster assigned to the other."""
        batch_size = len(embeddings)
        candidates = torch.cat([embeddings, self.queue])
        with torch.no_grad():
            is_stale = (self.queue_indices[:, None] == indices).any(1).expand(batch_size, -1)
            is_self = torch.eye(batch_size, dtype=torch.bool, device=indices.device)
            nearest = (embeddings @ candidates.T).masked_fill_(torch.cat([is_self, is_stale], 1), -math.inf).argmax(1)
        rows = torch.cat([embeddings, candidates.index_select(0, nearest)])
        similarities = F.linear(rows, self.clusters)
        with torch.no_grad():
            sampled_similarities = F.linear(self._sample_queue(len(self.clusters)), self.clusters)
            a, b = transport.assign_clusters(torch.cat([similarities, sampled_similarities]))[: len(rows)].chunk(2)
        image_log_p, neighbor_log_p = (similarities / self.settings.tau).log_softmax(1).chunk(2)
        return -((a / 2 + b / 4) * image_log_p + a / 4 * neighbor_log_p).sum(1).mean()

    def _compute_alignment_loss(self, embeddings: Tensor, logits: Tensor, is_aligning: Tensor) -> Tensor:
        """L_ccd: the cross-entropy toward the transport's confident labels. This also updates β."""
        with torch.no_grad():
            rows = torch.cat([self._sample_queue(len(self.queue)), embeddings])
            solution = transport.transport_to_classes(rows, self.prototypes, self.prior, TRAINING_RULE)
            labels, is_confident = (values[len(self.queue) : len(rows)] for values in solution.compute_pseudo_labels())
            is_confident = is_confident & is_aligning
            updated_prior = self.prior.lerp(solution.plan.sum(0), 1 - self.settings.prior_momentum)
            self.prior.copy_(torch.where(is_aligning, updated_prior, self.prior))
        losses = F.cross_entropy(logits, labels, reduction="none")
        return (losses * is_confident).sum() / is_confident.sum().clamp(min=1)

    def _sample_queue(self, count: int) -> Tensor:
        is_eligible = torch.ones_like(self.queue_indices, dtype=torch.bool)
        return self.queue.index_select(0, transport.sample_rows(is_eligible, count))
