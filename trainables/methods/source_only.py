"""No adaptation: L = L_cls. Cho (2021) calls it SO-R with the weak view, and SO-A with the strong one."""

from dataclasses import dataclass

from trainables.feed import Views
from trainables.methods.prototypes import Prototypes


class SourceOnly(Prototypes):
    """The prototype classifier, trained on the source alone."""

    @dataclass(frozen=True)
    class Settings(Prototypes.Settings):
        """Whether the target is used for batch norm statistics."""

        target_statistics: bool = False  # if true, target batches update the batch norm statistics, and nothing else

    settings: Settings

    def views(self) -> Views:
        views = super().views()
        return views if self.settings.target_statistics else {"source": views["source"]}
