"""The classifier of DANCE and its variants: cosine similarity to one prototype per class."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional as F

from trainables.methods.contract import Batch
from trainables.methods.entropy_rejection import EntropyRejection
from trainables.settings import setting


class Prototypes(EntropyRejection):
    """A base class with the logits z = W n(G(x)) / τ, trained with L_cls, the source cross-entropy."""

    @dataclass(frozen=True)
    class Settings(EntropyRejection.Settings):
        """The softmax temperature τ."""

        tau: float = setting(0.05, label="τ", gt=0)

    settings: Settings

    def add_heads(self) -> None:
        with self.fork_rng("classifier"):
            self.classifier = nn.Linear(self.backbone.width, self.problem.classes, bias=False)

    def before_step(self) -> None:
        self.classifier.weight.copy_(F.normalize(self.classifier.weight))

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features), self.classifier.weight) / self.settings.tau

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return {"classification": F.cross_entropy(batch.logits["source"], batch.labels)}
