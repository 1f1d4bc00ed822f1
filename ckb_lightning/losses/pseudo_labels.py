"""The loss of self-training."""

from functools import partial

from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from ckb_lightning.labelling import Learner, default_panel
from ckb_lightning.labelling.learners import Activations
from ckb_lightning.losses.term import DomainOutput, LossTerm

#: Fixed pseudo-labels count so much more than the source's labels that the network follows them.
EMPHASIS = 4.0


class NeighbourTerm(LossTerm):
    """The soft cross-entropy, or the squared error, of the target against its pseudo-labels.

    A model that has this term is self-trained: when the term starts, a callback fits the estimator
    to both domains' embeddings, and it becomes the teacher that gives the pseudo-labels. A
    ``CKBTerm`` or ``MCCTerm`` beside this one is not added to the loss, and trains a member of the
    estimator's ensemble instead.

    The value is multiplied by 4 if the backbone is fixed. If the backbone learns from scratch, the
    factor rises from 0.1 to 1, or it would learn the first teacher's mistakes.
    """

    aligns = False

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        context = self.context
        loss = (cross_entropy if context.classification else mse_loss)(target.scores, target.labels)
        if context.fixed_embeddings:
            return EMPHASIS * loss
        return loss if context.fine_tunes else (0.1 + 0.9 * context.progress**3) * loss

    def panel(self, steps: int) -> dict[str, Learner]:
        """The estimator's learners, by name. Override this to add or remove one."""
        penalties = {name: partial(_penalty, *pair) for name, pair in self.context.voters.items()}
        return default_panel(self.context.classification, penalties, steps)


def _penalty(weight: float, term: LossTerm, source: Activations, target: Activations) -> Tensor:
    return weight * term(DomainOutput(*source), DomainOutput(*target))
