"""Terms that make the target's predictions more decided."""

from torch import Tensor

from ckb_lightning import functional
from ckb_lightning.losses.term import DomainOutput, LossTerm


class EntropyTerm(LossTerm):
    """The entropy of the target's predictions. As in the paper, it starts after two warm-ups."""

    aligns = False
    needs_classes = True
    warmups = 2

    def __init__(self, weight: float = 0.05, start: float | None = None) -> None:
        super().__init__(weight, start)

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        return functional.entropy(target.scores)


class MCCTerm(LossTerm):
    """Minimum class confusion in the target's predictions."""

    aligns = False
    needs_classes = True

    def __init__(
        self, weight: float = 1.0, start: float | None = None, temperature: float = 2.5
    ) -> None:
        super().__init__(weight, start)
        self.temperature = temperature

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        return functional.class_confusion(target.scores, temperature=self.temperature)
