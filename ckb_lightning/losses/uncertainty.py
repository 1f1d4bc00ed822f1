"""Terms that make a classifier's predictions on the unlabelled target more decided.

They look at the target alone, so the model's ``alignment_weight`` does not apply to them, which is
what ``aligns = False`` says. With ``needs_classes = True``, a regression leaves them out. The
model's ``warmup`` is the first part of the run, in which it trains on the source alone.

The model calls every term's ``forward`` with a batch of both domains, so these take a ``source``
that they do not use. A batch's ``scores`` are its logits, (n, classes).
"""

from torch import Tensor

from ckb_lightning import functional
from ckb_lightning.losses.term import DomainOutput, LossTerm


class EntropyTerm(LossTerm):
    """The mean entropy of the target's predictions, in nats.

    Args:
        weight: The term's factor in the objective.
        start: When the term begins: a share of the run if below 1, otherwise a step. By default
            it waits for twice the model's ``warmup``, as in Luo and Ren (CVPR 2021).
    """

    aligns = False
    needs_classes = True
    warmups = 2  # The default start, as a multiple of the model's warm-up.

    def __init__(self, weight: float = 0.05, start: float | None = None) -> None:
        super().__init__(weight, start)

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        return functional.entropy(target.scores)


class MCCTerm(LossTerm):
    """Minimum class confusion in the target's predictions, MCC (Jin et al., 2020).

    The term penalises pairs of classes to which the same rows give probability.
    ``functional.class_confusion`` has the formula.

    Args:
        weight: The term's factor in the objective.
        start: When the term begins: a share of the run if below 1, otherwise a step. By default
            it follows the model's ``warmup``.
        temperature: What the logits are divided by. A higher one softens the predictions more.
    """

    aligns = False
    needs_classes = True

    def __init__(
        self, weight: float = 1.0, start: float | None = None, temperature: float = 2.5
    ) -> None:
        super().__init__(weight, start)
        self.temperature = temperature

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        return functional.class_confusion(target.scores, temperature=self.temperature)
