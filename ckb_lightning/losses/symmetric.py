"""Domain-Symmetric Networks, SymNets (Zhang, Tang, Jia and Tan, CVPR 2019).

SymNets has two classifiers on the same features, one for each domain. One softmax over both their
outputs gives *joint* probabilities of (domain, class). Summed over the classes, those act as a
domain discriminator, and summed over the domains as a classifier.

The term is a ``LossTerm``. The model calls its ``setup`` once the sizes are known, and its
``forward`` on a batch of each domain in every training step. The model fills in the ``context``:
``head`` is its last layer, which takes ``width`` features and gives ``outputs`` logits, and
``ramp`` is tanh(5 progress), where *progress* is the fraction of the run that has passed.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ckb_lightning.losses.term import Context, DomainOutput, LossTerm, call_frozen

#: The positions of the two classifiers on the domain axis of joint probabilities.
_SOURCE = 0
_TARGET = 1


class SymNetsTerm(LossTerm):
    """The whole objective of Domain-Symmetric Networks (Zhang et al., 2019, Eq. 11).

    The term adds a classifier for the source, and the model's own head is the target's. The two
    classifiers learn the source's labels, and together tell the domains apart. The features learn
    to confuse them, class by class on the source and as a whole on the target, and to give sure
    predictions. The two losses on the target's features ramp up by $tanh(5 progress)$, where
    progress is the fraction of the run that has passed.

    The term takes the place of the model's own loss on the source, and by default starts at the
    first step.
    """

    needs_classes = True  # A regression leaves the term out.
    supervises = True  # The model leaves out its own loss on the source.
    warmups = 0  # The default start, as a multiple of the model's warm-up.

    def setup(self, context: Context) -> None:
        super().setup(context)
        self.source_head = nn.Linear(context.width, context.outputs)

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        assert self.context.head is not None
        heads = [self.source_head, self.context.head]
        labels = source.labels  # They are one-hot rows.
        # Scaling a one-hot row by the user's weight for its class scales that row's label losses.
        if self.context.class_weights is not None:
            labels = labels * self.context.class_weights.to(labels)

        # The classifiers and the features have opposed losses. Each loss holds the other side
        # constant, so one backward pass gives every parameter the gradient of its own loss.
        # ``call_frozen`` applies a head with a gradient for the features, and none for its weights.
        classifier_loss = _classifier_loss(heads, source.features, target.features, labels)
        source_logits = [call_frozen(head, source.features) for head in heads]
        source_joint = _joint_log_probabilities(source_logits, like=labels)
        target_logits = [call_frozen(head, target.features) for head in heads]
        target_joint = _joint_log_probabilities(target_logits, like=labels)

        source_loss = _class_confusion(source_joint, labels)
        target_loss = _domain_confusion(target_joint) + _class_entropy(target_joint)
        return classifier_loss + source_loss + self.context.ramp * target_loss


def _classifier_loss(
    heads: list[nn.Module], source_features: Tensor, target_features: Tensor, labels: Tensor
) -> Tensor:
    """Return the loss that teaches both heads the source's labels, and each its own domain."""
    source_logits = [head(source_features.detach()) for head in heads]
    target_logits = [head(target_features.detach()) for head in heads]
    source_head_loss = cross_entropy(source_logits[_SOURCE].to(labels), labels)
    target_head_loss = cross_entropy(source_logits[_TARGET].to(labels), labels)
    label_loss = source_head_loss + target_head_loss

    source_joint = _joint_log_probabilities(source_logits, like=labels)
    # Summing a head's joint probabilities over the classes gives the probability of its domain.
    source_log_likelihood = source_joint[:, _SOURCE].logsumexp(1).mean()
    target_joint = _joint_log_probabilities(target_logits, like=labels)
    target_log_likelihood = target_joint[:, _TARGET].logsumexp(1).mean()
    domain_loss = -source_log_likelihood - target_log_likelihood
    return label_loss + domain_loss


def _joint_log_probabilities(logits: list[Tensor], like: Tensor) -> Tensor:
    """Return the log-softmax over both heads' logits, (n, 2, classes), in the dtype of ``like``."""
    side_by_side = torch.cat(logits, 1).to(like)
    return side_by_side.log_softmax(1).unflatten(1, (2, -1))


def _class_confusion(joint: Tensor, labels: Tensor) -> Tensor:
    """Return a loss that is least when both heads give a row's true class half the probability."""
    return -(joint.mean(1) * labels).sum(1).mean()


def _domain_confusion(joint: Tensor) -> Tensor:
    """Return a loss that is least when each domain gets half of every row's probability."""
    domain_log_probabilities = joint.logsumexp(2)
    return -domain_log_probabilities.mean()


def _class_entropy(joint: Tensor) -> Tensor:
    """Return the mean entropy of the class probabilities that the two heads give together."""
    class_log_probabilities = joint.logsumexp(1)
    return -(class_log_probabilities.exp() * class_log_probabilities).sum(1).mean()
