"""STA (Liu et al. 2019): first separate the unknown images, then adapt the others."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainables.feed import Views
from trainables.losses import compute_entropy
from trainables.methods.adversarial import BOTTLENECK_WIDTH, Adversarial, compute_domain_loss
from trainables.methods.contract import Batch, Stage

SOURCE, SEPARATE, ADAPT, REJECT = range(4)


class STA(Adversarial):
    """Separate to Adapt: learn a gate that estimates P(known), and then align the target weighted by that gate."""

    @dataclass(frozen=True)
    class Settings(Adversarial.Settings):
        """The authors' learning rate for a pretrained backbone."""

        fine_tuning_lr = 0.001

    def add_heads(self) -> None:
        super().add_heads()
        with self.fork_rng("sta"):
            # Both have an extra class for "unknown". `fresh` is untrained until it replaces `classifier` in the last
            # two stages. The attribute names are keys in checkpoints and model files.
            self.classifier, self.fresh = (
                nn.Linear(BOTTLENECK_WIDTH, self.problem.classes + 1, bias=False) for _ in range(2)
            )
            self.one_vs_rest = nn.Linear(BOTTLENECK_WIDTH, self.problem.classes, bias=False)
            self.gate = nn.Linear(BOTTLENECK_WIDTH, 1, bias=False)  # the logit of P(known)

    def stages(self) -> list[Stage]:
        """Return the authors' stages of 500, 400, 1,500 and 400 steps, scaled to `steps`."""
        is_frozen, lr_factor = (True, 0.5) if self.settings.is_fine_tuning else (False, 1)
        early_stages = [Stage(start / 2800, backbone_frozen=is_frozen) for start in (0, 500)]
        return early_stages + [Stage(start / 2800, rate=lr_factor) for start in (900, 2400)]

    def views(self) -> Views:
        return {"source": super().views()["source"]} if self.stage == SOURCE else super().views()

    def compute_all_logits(self, bottleneck_features: Tensor) -> Tensor:
        return F.linear(bottleneck_features, (self.fresh if self.stage >= ADAPT else self.classifier).weight)

    def logits(self, features: Tensor) -> Tensor:
        return self.compute_all_logits(self.bottleneck(features))[:, :-1]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        if self.stage == SOURCE:
            b = self.bottleneck(batch.features["source"])
        else:
            b = self.compute_bottleneck_features(batch)
        source, target = b[: len(batch.labels)], b[len(batch.labels) :]
        terms = {"classification": F.cross_entropy(self.compute_all_logits(source), batch.labels)}
        if self.stage < ADAPT:
            is_label = F.one_hot(batch.labels, self.problem.classes).to(source.dtype)
            terms["one_vs_rest"] = F.binary_cross_entropy_with_logits(self.one_vs_rest(source), is_label)
        if self.stage == SEPARATE:
            similarity, gate = self.one_vs_rest(target).amax(1), self.gate(target)[:, 0]
            known, unknown = (gate[similarity.topk(2, largest=largest).indices] for largest in (True, False))
            terms["gate"] = 0.5 * compute_domain_loss(known, unknown)
        if self.stage >= ADAPT:
            gate, logits = self.gate(target)[:, 0].detach(), self.compute_all_logits(target)
            source_d, target_d = self.compute_domain_logits(b, batch)
            terms["domain"] = 0.3 * compute_domain_loss(source_d, target_d, target_weight=gate.sigmoid())
            terms["target_entropy"] = 0.1 * (gate.sigmoid() * compute_entropy(logits)).mean()
        if self.stage == REJECT:
            terms["unknown"] = -0.3 * logits[gate.topk(2, largest=False).indices].log_softmax(1)[:, -1].mean()
        return terms

    def unknown_score(self, features: Tensor, logits: Tensor) -> Tensor:
        """The extra class's probability minus the highest other probability: above 0 exactly when it is the argmax."""
        probabilities = torch.softmax(self.compute_all_logits(self.bottleneck(features)), 1)
        return probabilities[:, -1] - probabilities[:, :-1].amax(1)

    @property
    def threshold(self) -> float:
        return 0.0
