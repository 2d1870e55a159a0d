"""LEAD (Qu et al. 2024): train on the source, and then on the target alone with L = λ L_label + L_split + L_nb."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainables.errors import InputError
from trainables.feed import Views
from trainables.losses import compute_training_entropy
from trainables.methods.contract import Batch, Stage, Target
from trainables.methods.entropy_rejection import EntropyRejection
from trainables.methods.solvers.clustering import compute_upper_mean, estimate_class_count
from trainables.runtime.coroutines import Coroutine, call_in_thread, record_event, wait_until
from trainables.settings import override_default, setting

SOURCE, TARGET = range(2)
EPSILON, ALPHA, NEIGHBOR_COUNT = 1e-5, 1e-4, 4
MAX_PERIOD_COUNT = 50  # the authors' largest number of target epochs
MIN_ESTIMATE_PERIODS, MIN_ESTIMATE_STEPS = 10, 1000  # between two estimates of the target's class count


class LEAD(EntropyRejection):
    """Learning Decomposition: an image is labeled unknown if much of its feature is outside the classifier's span."""

    baseline = "source_only"
    data_set_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "office_home": {"label_weight": 2.0},
        "visda": {"label_weight": 1.0, "lr": 0.001},
        "domainnet": {"label_weight": 2.0, "target_lr_factor": 0.01, "source_fraction": 0.8},
    }

    @dataclass(frozen=True)
    class Settings(EntropyRejection.Settings):
        """The authors' values for Office-31."""

        augment: Literal["weak", "strong"] = "weak"
        batch_size: int = override_default("batch_size", 64)
        weight_decay: float = override_default("weight_decay", 1e-3)
        rho_fraction: float = setting(0.55, label="ρ / ln K", hashed="never", ge=0, le=1)
        label_weight: float = setting(0.3, label="Weight of L_label", ge=0)  # λ
        target_lr_factor: float = setting(0.1, label="Target learning rate factor", gt=0)
        source_fraction: float = setting(0.5, label="Fraction of steps on the source", gt=0, lt=1)
        bottleneck_width: int | None = setting(None, label="Bottleneck width", ge=2, le=65_536)

        def resolve_defaults(self, class_count: int) -> Self:
            # The authors' 256, and their 1,024 for the 200 classes of DomainNet.
            width = self.bottleneck_width or (256 if class_count <= 128 else 2 ** math.ceil(math.log2(4 * class_count)))
            if width <= class_count:
                raise InputError(
                    f"bottleneck_width is {width}, but lead needs dimensions outside the span of the {class_count} "
                    f"source classes; raise it above {class_count}, or remove it"
                )
            return replace(super().resolve_defaults(class_count), bottleneck_width=width)

    settings: Settings
    basis: Tensor  # orthonormal columns that span the rows of W
    feature_bank: Tensor  # f
    probability_bank: Tensor  # p
    target_class_count: Tensor  # ⌊aK⌋
    pseudo_labels: Tensor  # K means unknown
    label_weights: Tensor  # w

    def add_heads(self) -> None:
        width, class_count, image_count = (
            self.settings.bottleneck_width,
            self.problem.classes,
            self.problem.target_images,
        )
        assert width
        with self.fork_rng("lead"):
            self.bottleneck, self.norm = nn.Linear(self.backbone.width, width), nn.BatchNorm1d(width)
            nn.init.xavier_normal_(self.bottleneck.weight)
            nn.init.zeros_(self.bottleneck.bias)
            self.direction = nn.Linear(width, class_count).weight
        self.length = nn.Parameter(self.direction.detach().norm(dim=1))
        self.bias = nn.Parameter(torch.zeros(class_count))
        self.register_buffer("basis", torch.zeros(width, class_count))
        self.register_buffer("feature_bank", torch.zeros(image_count, width))
        self.register_buffer("probability_bank", torch.zeros(image_count, class_count))
        self.register_buffer("target_class_count", torch.tensor(class_count))
        self.register_buffer("pseudo_labels", torch.zeros(image_count, dtype=torch.int64))
        self.register_buffer("label_weights", torch.zeros(image_count))

    def stages(self) -> list[Stage]:
        settings = self.settings
        return [
            Stage(0),
            Stage(
                settings.source_fraction, rate=settings.target_lr_factor, restart=True, period_steps=self.period_steps
            ),
        ]

    @property
    def period_steps(self) -> int:
        """One target epoch, or several if the target stage has more than MAX_PERIOD_COUNT epochs."""
        target_steps = (1 - self.settings.source_fraction) * self.settings.steps
        return max(self.problem.target_images // self.settings.batch_size, math.ceil(target_steps / MAX_PERIOD_COUNT))

    def is_estimate_due(self, period_index: int) -> bool:
        return period_index % max(MIN_ESTIMATE_PERIODS, math.ceil(MIN_ESTIMATE_STEPS / self.period_steps)) == 0

    def views(self) -> Views:
        domain = "source" if self.stage == SOURCE else "target"
        return {domain: super().views()[domain]}

    def logits(self, features: Tensor) -> Tensor:
        return self._apply_heads(features)[1]

    def compute_training_outputs(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self._apply_heads(features)

    def _apply_heads(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return b and z. In the target stage, the classifier has no gradient, and therefore no weight decay."""
        b = self.norm(self.bottleneck(features))
        weight, bias = self.length[:, None] * F.normalize(self.direction), self.bias
        return b, F.linear(b, weight, bias) if self.stage == SOURCE else F.linear(b, weight.detach(), bias.detach())

    def decompose_features(self, f: Tensor) -> Tensor:
        """Return two columns: the length k of each row's projection on the span of W, and that of the remainder, r."""
        coordinates = f @ self.basis
        return torch.stack([coordinates.norm(dim=1), (f - coordinates @ self.basis.T).norm(dim=1)], 1)

    def start_period(self, target: Target, index: int) -> Coroutine[None]:
        """Refill the banks, and compute each image's pseudo-label and weight."""
        features = yield from target.collect_features()
        with torch.no_grad():
            b, logits = self._apply_heads(features)
            self.feature_bank.copy_(F.normalize(b))
            self.probability_bank.copy_(logits.softmax(1))
        del features, b, logits
        yield from wait_until(record_event(self.basis.device))  # the copies to the host then block no other run
        self.basis.copy_(torch.linalg.qr(self.direction.detach().cpu().T).Q)
        residuals = self.decompose_features(self.feature_bank)[:, 1]
        if not residuals.isfinite().all():
            self.label_weights.fill_(math.nan)  # the next loss is NaN, which ends the run as diverged
            return
        if self.is_estimate_due(index):
            # t-SNE takes about as long for an image as a frozen step takes, so a short run embeds fewer images.
            bank, sample_size = self.feature_bank.numpy(force=True), min(self.settings.steps, MIN_ESTIMATE_STEPS)
            class_count = yield from call_in_thread(estimate_class_count, bank, self.problem.classes, sample_size)
            self.target_class_count.fill_(class_count)
        self.assign_labels(residuals, (yield from call_in_thread(compute_upper_mean, residuals.numpy(force=True))))

    def assign_labels(self, residuals: Tensor, unknown_mean: float) -> None:
        """Compare each image's r with its boundary θ, which is between its class's mean ρ_k and `unknown_mean`, μ."""
        f, top_count = self.feature_bank, max(self.problem.target_images // int(self.target_class_count), 1)
        top_indices = self.probability_bank.topk(top_count, dim=0).indices
        centers, class_residuals = F.normalize(f[top_indices].mean(0)), residuals[top_indices].mean(0)
        prototypes = F.normalize(self.length[:, None] * self.direction).detach()
        affinities = ((1 - (-(f @ centers.T).relu()).exp()) * ((f @ prototypes.T).relu() - 1).exp()).sqrt()
        affinity, classes = affinities.max(1)
        boundaries = class_residuals[classes] + affinity * (unknown_mean - class_residuals[classes]).relu()
        self.pseudo_labels.copy_(torch.where(residuals >= boundaries, self.problem.classes, classes))
        self.label_weights.copy_(1 - (1 + (residuals - boundaries).square() / ALPHA) ** (-(ALPHA + 1) / 2))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        if self.stage == SOURCE:
            return {"classification": F.cross_entropy(batch.logits["source"], batch.labels, label_smoothing=0.1)}
        f = F.normalize(batch.embeddings["target"])
        p, indices, class_count = batch.logits["target"].softmax(1), batch.target_indices, self.problem.classes
        labels, w = self.pseudo_labels[indices, None], self.label_weights[indices]
        is_unknown, log_p = labels == class_count, (p + EPSILON).log()
        known_term = log_p.gather(1, labels.clamp(max=class_count - 1)) / (1 + EPSILON)
        label_term = torch.where(is_unknown, log_p.sum(1, keepdim=True) / (class_count + EPSILON), known_term)
        sigma = self.decompose_features(f).softmax(1).gather(1, is_unknown.long())
        with torch.no_grad():
            neighbors = (f @ self.feature_bank.T).topk(min(NEIGHBOR_COUNT + 1, len(self.feature_bank))).indices[:, 1:]
            neighbor_p = self.probability_bank[neighbors].mean(1)
            self.feature_bank.index_copy_(0, indices, f)
            self.probability_bank.index_copy_(0, indices, p)
        return {
            "pseudo_label": -self.settings.label_weight * (w * label_term[:, 0]).mean(),
            "decomposition": -(w * (sigma[:, 0] + EPSILON).log()).mean(),
            "neighbor": -(neighbor_p * log_p).sum(1).mean(),
        }

    def unknown_score(self, features: Tensor, logits: Tensor) -> Tensor:
        """The entropy of the softmax of the logits, divided by ln K."""
        return compute_training_entropy(logits) / math.log(self.problem.classes)

    @property
    def threshold(self) -> float:
        return self.settings.rho_fraction
