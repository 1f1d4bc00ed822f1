"""What a loss term is, and what it is given. A method is a set of named terms."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.func import functional_call

from ckb_lightning.core.errors import InputError
from ckb_lightning.kernels import Kernel


@dataclass
class DomainOutput:
    """One domain's batch after the forward pass, gathered from every device.

    Attributes:
        features: The bottleneck's output, (n, width).
        scores: Logits, or standardised predictions in regression, (n, outputs).
        labels: Floats, (n, outputs), with no gradient. For the source they are the true labels,
            one-hot for classes. For the target they are pseudo-labels: those of
            ``SelfTraining`` if it runs, and otherwise the model's own predictions.
        answers: The target's true labels, if the user gave some, with NaN in the other rows. They
            stand in ``labels`` too.
        origins: With several sources, each source row's, numbered from 0.
        weights: Under a ``Labeller``, how far each target row's label is trusted, from 0 to 1.
    """

    features: Tensor
    scores: Tensor
    labels: Tensor
    answers: Tensor | None = None
    origins: Tensor | None = None
    weights: Tensor | None = None

    @property
    def trusted_labels(self) -> Tensor:
        return self.labels if self.weights is None else self.labels * self.weights[:, None]

    def only(self, rows: Tensor) -> "DomainOutput":
        parts = self.features[rows], self.scores[rows], self.labels[rows]
        weights = None if self.weights is None else self.weights[rows]
        return DomainOutput(*parts, weights=weights)


@dataclass
class Context:
    """The settings that a model's terms share, and the place in the run.

    Attributes:
        width: Of the features.
        outputs: The number of classes, or of predicted values.
        classification: Whether the labels are classes.
        epsilon: The model's, as are the two kernels.
        progress: The share of the run's ``steps`` that has passed.
        fixed_embeddings: Whether the backbone has nothing to train.
        fine_tunes: Whether a pretrained backbone is unfrozen, or is self-trained with batch norm.
        class_weights: The user's, if any.
        foreign: The outputs that are no class of the source.
        unknown: The one of those for rows that fit no class.
        sourceless: Whether there is no source. Terms then get the target in its place.
        head: The model's last layer, which turns features into scores.
    """

    width: int
    outputs: int
    classification: bool
    epsilon: float = 1e-2
    feature_kernel: Kernel | None = None
    label_kernel: Kernel | None = None
    progress: float = 0.0
    fixed_embeddings: bool = False
    steps: int = 1
    fine_tunes: bool = False
    class_weights: Tensor | None = None
    foreign: list[int] = field(default_factory=list)
    unknown: int | None = None
    sourceless: bool = False
    head: Any = None

    @property
    def ramp(self) -> float:
        """Rises from 0 to 1 as 2 / (1 + exp(-10 progress)) - 1 (Ganin et al., 2016)."""
        return math.tanh(5 * self.progress)


class LossTerm(nn.Module):
    """Base class: a batch in, a scalar out, and no memory of earlier batches.

    Keep each constructor argument in an attribute of the same name.

    Args:
        weight: The term's factor in the objective.
        start: When the term begins: a share of the run if below 1, otherwise a step. By default
            it follows the model's ``warmup``.
    """

    #: Whether the model's ``alignment_weight`` (λ₂) multiplies the weight.
    aligns: ClassVar[bool] = True
    #: Whether the term has no meaning in regression.
    needs_classes: ClassVar[bool] = False
    #: The default start, as a multiple of the model's ``warmup``.
    warmups: ClassVar[int] = 1
    #: Whether it reads the target's labels, and so should not get rows that a ``Labeller`` rejects.
    conditional: ClassVar[bool] = False
    #: Whether it includes the loss on the source's labels, which the model then leaves out.
    supervises: ClassVar[bool] = False
    #: The kind of last layer that the model must have, if it is not a plain one.
    head: ClassVar[str | None] = None

    context: Context

    def __init__(self, weight: float = 1.0, start: float | None = None) -> None:
        super().__init__()
        for name, value in (("weight", weight), ("start", start or 0)):
            if not 0 <= value < math.inf:
                raise InputError(f"A loss term's {name} must be 0 or more, got {value}.")
        self.weight, self.start = weight, start

    def setup(self, context: Context) -> None:
        """Called once the sizes are known. Create parameters here."""
        self.context = context

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        """The unweighted value, as a scalar."""
        raise NotImplementedError


class Labeller(LossTerm):
    """A term that also gives the target its pseudo-labels, for itself and for every other term.

    With a ``PairedDataModule``, the whole target is labelled from time to time, and each row keeps
    its label until the next time. With other loaders, each batch is labelled by itself.

    Args:
        weight: The term's factor in the objective. With 0, it only labels.
        start: When the term begins.
        period: How often the target is labelled again, as a share of the run.
    """

    needs_classes = True
    #: Whether half of each batch should have the same few classes in both domains.
    class_aware: ClassVar[bool] = False

    def __init__(
        self, weight: float = 1.0, start: float | None = None, period: float = 0.1
    ) -> None:
        super().__init__(weight, start)
        if not 0 < period <= 1:
            raise InputError(f"period is {period}. Give a share of the run, such as 0.1.")
        self.period = period

    def assign(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        """Each target row's one-hot label times its weight, (m, classes). Zeros reject the row."""
        raise NotImplementedError


def as_constant(layer: nn.Module, inputs: Tensor) -> Tensor:
    """``layer(inputs)``, with no gradient for the layer's own parameters."""
    return functional_call(layer, {n: x.detach() for n, x in layer.named_parameters()}, (inputs,))
