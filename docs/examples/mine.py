from dataclasses import dataclass

from trainables.methods.dance import Dance
from trainables.settings import setting


class Mine(Dance):
    """DANCE, with a term that spreads the target's predictions over the classes."""

    @dataclass(frozen=True)
    class Settings(Dance.Settings):
        diversity: float = setting(0.1, low=0.01, high=1, log=True)

    def loss(self, batch):
        mean = batch.logits["target"].softmax(1).mean(0)
        return super().loss(batch) | {"diversity": self.settings.diversity * (mean * (mean + 1e-8).log()).sum()}
