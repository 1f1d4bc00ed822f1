"""Domain-Symmetric Networks, SymNets (Zhang, Tang, Jia and Tan, CVPR 2019)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ckb_lightning.losses.term import Context, DomainOutput, LossTerm, as_constant


class SymNetsTerm(LossTerm):
    """The paper's whole objective, Eq. 11. The model's own head is the target's classifier.

    The two classifiers learn the source's labels, and together tell the domains apart. The features
    learn to confuse them, class by class on the source and as a whole on the target, and to give
    sure predictions. The two losses on the target's features ramp up by tanh(5 progress).
    """

    needs_classes, supervises, warmups = True, True, 0

    def setup(self, context: Context) -> None:
        super().setup(context)
        self.source_head = nn.Linear(context.width, context.outputs)

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        heads, labels = (self.source_head, self.context.head), source.labels
        if (weights := self.context.class_weights) is not None:
            labels = labels * weights.to(labels)

        def joint(logits: list[Tensor]) -> Tensor:
            """Log-probabilities over both classifiers' outputs, (n, 2, classes)."""
            return torch.cat(logits, 1).to(labels).log_softmax(1).unflatten(1, (2, -1))

        known, new = ([head(x.features.detach()) for head in heads] for x in (source, target))
        task = sum(cross_entropy(logits.to(labels), labels) for logits in known)
        domain = -joint(known)[:, 0].logsumexp(1).mean() - joint(new)[:, 1].logsumexp(1).mean()

        on_source, on_target = (
            joint([as_constant(head, x.features) for head in heads]) for x in (source, target)
        )
        category = -(on_source.mean(1) * labels).sum(1).mean()
        confusion = -on_target.logsumexp(2).mean()
        classes = on_target.logsumexp(1)
        entropy = -(classes.exp() * classes).sum(1).mean()
        return task + domain + category + self.context.ramp * (confusion + entropy)
