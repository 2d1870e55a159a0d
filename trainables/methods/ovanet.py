"""OVANet (Saito and Saenko 2021): L = cross-entropy + L_ova + 0.1 L_oem."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn
from torch.nn import functional as F

from trainables.losses import compute_one_vs_all_loss, compute_open_set_entropy_loss
from trainables.methods.contract import Batch, Method


class OVANet(Method):
    """The classifier C predicts a class, and the binary head of that class in O accepts or rejects the image."""

    baseline = "source_only"

    @dataclass(frozen=True)
    class Settings(Method.Settings):
        """The weak view by default."""

        augment: Literal["weak", "strong"] = "weak"

    def add_heads(self) -> None:
        with self.fork_rng("classifier"):
            self.classifier = nn.Linear(self.backbone.width, self.problem.classes, bias=False)
        with self.fork_rng("one_vs_all"):
            self.one_vs_all = nn.Linear(self.backbone.width, 2 * self.problem.classes, bias=False)

    def before_step(self) -> None:
        self.one_vs_all.weight.copy_(F.normalize(self.one_vs_all.weight))

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.classifier.weight)

    def compute_ova_probabilities(self, features: Tensor) -> Tensor:
        """Return B × 2 × K: 1 − q_k and q_k, where q_k is binary head k's probability that the image is of class k."""
        return F.linear(features, self.one_vs_all.weight).view(features.shape[0], 2, -1).softmax(1)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        source, target = (self.compute_ova_probabilities(batch.features[view]) for view in ("source", "target"))
        return {
            "classification": F.cross_entropy(batch.logits["source"], batch.labels),
            "one_vs_all": compute_one_vs_all_loss(source, batch.labels),
            "open_set_entropy": 0.1 * compute_open_set_entropy_loss(target),
        }

    def unknown_score(self, features: Tensor, logits: Tensor) -> Tensor:
        """1 − q, where q is the probability that the binary head of the predicted class gives the image."""
        return self.compute_ova_probabilities(features)[:, 0].gather(1, logits.argmax(1, keepdim=True))[:, 0]

    @property
    def threshold(self) -> float:
        return 0.5
