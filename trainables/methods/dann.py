"""DANN (Ganin et al. 2016): L = cross-entropy + ½ [BCE(D_s, 1) + BCE(D_t, 0)], with gradient reversal."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from trainables.methods.adversarial import Adversarial, compute_domain_loss
from trainables.methods.contract import Batch
from trainables.methods.entropy_rejection import EntropyRejection


class DANN(Adversarial, EntropyRejection):
    """Domain-adversarial training, with rejection by entropy."""

    @dataclass(frozen=True)
    class Settings(Adversarial.Settings, EntropyRejection.Settings):
        """The settings of both parents."""

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return {
            "classification": F.cross_entropy(batch.logits["source"], batch.labels),
            "domain": 0.5
            * compute_domain_loss(*self.compute_domain_logits(self.compute_bottleneck_features(batch), batch)),
        }
