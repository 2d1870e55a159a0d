"""ETN (Cao et al. 2019): weight each source image by its similarity to the target."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from trainables.losses import compute_entropy
from trainables.methods.adversarial import Adversarial, build_mlp, compute_domain_loss
from trainables.methods.contract import Batch
from trainables.methods.entropy_rejection import EntropyRejection


class ETN(Adversarial, EntropyRejection):
    """Example Transfer Network: adversarial alignment, with source weights from an auxiliary classifier."""

    @dataclass(frozen=True)
    class Settings(Adversarial.Settings, EntropyRejection.Settings):
        """The authors' learning rate for a pretrained backbone."""

        fine_tuning_lr = 0.001

    def add_heads(self) -> None:
        super().add_heads()
        with self.fork_rng("auxiliary"):
            self.auxiliary = build_mlp(self.problem.classes)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        class_count, b = self.problem.classes, self.compute_bottleneck_features(batch)
        source, target = self.auxiliary(b.detach()).chunk(2)
        # With r_k = e^a_k / (K + Σ e^a_j), the logit of d = Σ r_k is logsumexp(a) − ln K.
        source_d, target_d = (a.logsumexp(1) - math.log(class_count) for a in (source, target))
        weight = len(source) * F.logsigmoid(-source_d).softmax(0).detach()  # (1 − d) / mean(1 − d)
        log_r = F.pad(source, (0, 1), value=math.log(class_count)).log_softmax(1)[:, :class_count]
        log_complement = (1e-12 - log_r.expm1()).log()  # ln(1 − r_k)
        is_label = F.one_hot(batch.labels, class_count).bool()
        return {
            "classification": (weight * F.cross_entropy(batch.logits["source"], batch.labels, reduction="none")).mean(),
            "domain": compute_domain_loss(*self.compute_domain_logits(b, batch), source_weight=weight),
            "target_entropy": 0.2 * compute_entropy(batch.logits["target"]).mean(),
            "auxiliary_domain": 10 * compute_domain_loss(source_d, target_d),
            "auxiliary_classification": -log_r.where(is_label, log_complement).sum(1).mean(),
        }
