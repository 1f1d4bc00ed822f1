"""The base classes of loss terms, and the data that a term is given.

An adaptation method is a set of named terms. In each training step, the model runs a batch of the
labelled source and one of the unlabelled target through its network, gives every term both
``DomainOutput``s, and adds the weighted values to its loss. A *pseudo-label* is the label that a
target row is assumed to have. *Target labels* are the few true ones that the user may give.
"""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor, nn
from torch.func import functional_call

from ckb_lightning.core.defaults import DEFAULT_EPSILON
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tasks import CLASSIFICATION, REGRESSION, Task
from ckb_lightning.kernels import Kernel

#: The γ of the schedule 2 / (1 + exp(-γ progress)) - 1 (Ganin et al., 2016).
_RAMP_GAMMA = 10


@dataclass
class DomainOutput:
    """One domain's batch after the forward pass, gathered from every device.

    Attributes:
        features: What the model's last layer is given, (n, width). The network is a *backbone*,
            then a *bottleneck* that turns its output into these features, and then that layer.
        scores: Logits, or standardised predictions in regression, (n, outputs).
        labels: Floats, (n, outputs), with no gradient. For the source they are the true labels,
            one-hot for classes. For the target they are pseudo-labels: those of a ``Labeller`` or
            of the ``SelfTraining`` callback if one runs, and otherwise the model's own predictions.
        answers: The target labels that the user gave, (n, outputs), with NaN in the other rows.
            In ``labels`` they replace the pseudo-labels. It is None if there are none.
        origins: With several sources, the index of the source that each row came from, (n,).
        weights: Under a ``Labeller``, how far each target row's label is trusted, from 0 to 1. It
            is None otherwise.
    """

    features: Tensor
    scores: Tensor
    labels: Tensor
    answers: Tensor | None = None
    origins: Tensor | None = None
    weights: Tensor | None = None

    @property
    def trusted_labels(self) -> Tensor:
        """The labels, each multiplied by its row's weight if there are weights."""
        if self.weights is None:
            return self.labels
        return self.labels * self.weights[:, None]

    def select_rows(self, rows: Tensor) -> "DomainOutput":
        """Return the rows that a mask or indices pick, without ``answers`` and ``origins``."""
        subset = DomainOutput(self.features[rows], self.scores[rows], self.labels[rows])
        if self.weights is not None:
            subset.weights = self.weights[rows]
        return subset


@dataclass
class Context:
    """The settings that a model's terms share, and how far the run has come.

    The model keeps it up to date, and each term has it as ``self.context``.

    Attributes:
        width: The number of features in a row.
        outputs: The number of classes, or of predicted values.
        classification: Whether the labels are classes.
        epsilon: The regulariser ε of the Conditional Kernel Bures distance.
        feature_kernel: The model's kernel on features. None is a Gaussian whose bandwidth is the
            mean squared distance over both batches together.
        label_kernel: The model's kernel on labels. None is that Gaussian too.
        progress: The fraction of the run that has passed, from 0 to 1.
        fixed_embeddings: Whether the backbone has nothing to train, so that its outputs, the
            *embeddings*, never change. The bottleneck turns those into the features.
        steps: The length of the run, in training steps.
        fine_tunes: Whether a pretrained backbone gets the gentler learning rates for fine-tuning.
            It does if it is unfrozen during the run, or if it has batch norm and learns from the
            pseudo-labels of ``SelfTraining``.
        class_weights: The weight that the user gave each class, (outputs,), if any.
        foreign: The indices of the outputs for classes that the source lacks.
        unknown: The index of the output for rows that fit no class, if there is one. It is among
            the ``foreign`` ones.
        sourceless: Whether there is no source. Terms then get the target in its place.
        head: The model's last layer, which turns features into scores.
    """

    width: int
    outputs: int
    classification: bool
    epsilon: float = DEFAULT_EPSILON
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
    head: nn.Module | None = None

    @property
    def task(self) -> Task:
        """The model's task, which is classification or regression."""
        if self.classification:
            return CLASSIFICATION
        return REGRESSION

    @property
    def ramp(self) -> float:
        """A factor that phases a loss in. It rises from 0 to nearly 1 over the run.

        It is $2 / (1 + exp(-10 progress)) - 1$ (Ganin et al., 2016), or equally $tanh(5 progress)$.
        """
        return math.tanh(_RAMP_GAMMA / 2 * self.progress)


class LossTerm(nn.Module):
    """The base class of terms, each of which turns a batch of both domains into a scalar.

    A subclass implements ``forward``, and creates any parameters in ``setup``. Keep each
    constructor argument in an attribute of the same name, so that a checkpoint can rebuild it.

    Args:
        weight: The term's factor in the objective.
        start: When the term begins: a share of the run if below 1, otherwise a step. By default
            it follows the model's ``warmup``, in which the model trains on the source alone.

    Raises:
        InputError: If ``weight`` or ``start`` is negative or not finite.

    Example:
        >>> class MeanTerm(LossTerm):
        ...     def forward(self, source, target):
        ...         return (source.features.mean(0) - target.features.mean(0)).square().sum()
        >>> losses = {"mean": MeanTerm(weight=0.1)}
    """

    #: Whether the term aligns the domains. The model then multiplies its weight by the setting
    #: ``alignment_weight``, and withholds target rows that seem to be of a class the source lacks.
    aligns: ClassVar[bool] = True
    #: Whether the term has no meaning in regression, so that a regression leaves it out.
    needs_classes: ClassVar[bool] = False
    #: The default start, as a multiple of the model's ``warmup``.
    warmups: ClassVar[int] = 1
    #: Whether it reads the pseudo-labels, so the model withholds rows that a ``Labeller`` rejects.
    conditional: ClassVar[bool] = False
    #: Whether it includes the loss on the source's labels, which the model then leaves out.
    supervises: ClassVar[bool] = False
    #: The kind of last layer that the model must have, such as "spherical". With None, any will do.
    head: ClassVar[str | None] = None

    context: Context

    def __init__(self, weight: float = 1.0, start: float | None = None) -> None:
        super().__init__()
        _check_not_negative(name="weight", value=weight)
        _check_not_negative(name="start", value=start or 0)
        self.weight = weight
        self.start = start

    def setup(self, context: Context) -> None:
        """Receive the model's context, once the sizes are known.

        Override this to create parameters, and call ``super().setup(context)`` there.
        """
        self.context = context

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        """Return the term's value on a batch of each domain, as a scalar and without its weight."""
        raise NotImplementedError


class Labeller(LossTerm):
    """A term that also gives the target its pseudo-labels, for itself and for every other term.

    A subclass implements ``assign`` as well as ``forward``. With a ``PairedDataModule``, the whole
    target is labelled from time to time, and each row keeps its label until the next time. With
    other loaders, each batch is labelled by itself.

    Args:
        weight: The term's factor in the objective. With 0, it only labels.
        start: When the term begins: a share of the run if below 1, otherwise a step. By default it
            follows the model's ``warmup``. Until then, it does not label either.
        period: The time between two labellings of the target, as a share of the run.

    Raises:
        InputError: If ``period`` is not above 0 and at most 1.
    """

    needs_classes = True  # The pseudo-labels that it gives are classes.
    #: Whether half of each batch should have the same few classes in both domains. Only the loaders
    #: of a ``PairedDataModule`` arrange that.
    class_aware: ClassVar[bool] = False

    def __init__(
        self, weight: float = 1.0, start: float | None = None, period: float = 0.1
    ) -> None:
        super().__init__(weight, start)
        if not 0 < period <= 1:
            raise InputError(f"period is {period}. Give a share of the run, such as 0.1.")
        self.period = period

    def assign(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        """Return each target row's one-hot pseudo-label times its weight, (m, classes).

        The weight says how far the label is trusted, from 0 to 1. A row of zeros is rejected.
        """
        raise NotImplementedError


def call_frozen(layer: nn.Module, inputs: Tensor) -> Tensor:
    """Return ``layer(inputs)``, with a gradient for the inputs but not for the layer's weights."""
    frozen = {name: parameter.detach() for name, parameter in layer.named_parameters()}
    return functional_call(layer, frozen, (inputs,))


def _check_not_negative(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise InputError(f"A loss term's {name} must be 0 or more, got {value}.")
