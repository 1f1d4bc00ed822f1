"""What a loss term is, and what it is given. A method is a set of named terms."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor, nn

from ckb_lightning.errors import InputError
from ckb_lightning.kernels import Kernel


@dataclass
class DomainOutput:
    """One domain's batch after the forward pass, gathered from every device.

    Attributes:
        features: The bottleneck's output, (n, width).
        scores: Logits, or standardised predictions in regression, (n, outputs).
        labels: Floats, (n, outputs), with no gradient. For the source they are the true labels,
            one-hot for classes. For the target they are the model's own predictions.
        clean: The batch for ``LossTerm.observe``. It is without augmentation.
        class_weights: How much each class counts in the target, if a term has estimated it.
        answers: The target's true labels, if the user gave some, with NaN in the other rows. They
            stand in ``labels`` too.
        origins: With several sources, each source row's, numbered from 0.
    """

    features: Tensor
    scores: Tensor
    labels: Tensor
    clean: "CleanView | None" = None
    class_weights: Tensor | None = None
    answers: Tensor | None = None
    origins: Tensor | None = None

    def only(self, rows: Tensor) -> "DomainOutput":
        parts = self.features[rows], self.scores[rows], self.labels[rows]
        return DomainOutput(*parts, class_weights=self.class_weights)

    def heed_answers(self) -> None:
        if self.answers is not None:
            self.labels = torch.where(self.answers.isnan(), self.labels, self.answers)


@dataclass
class CleanView:
    """Outputs with no gradient. Equal inputs have equal integer ``keys``."""

    keys: Tensor
    embeddings: Tensor
    features: Tensor
    scores: Tensor


@dataclass
class Context:
    """The settings that a model's terms share, and the state of the run.

    ``voters`` holds the weight and the term of each that trains a network for a panel.
    ``fine_tunes`` is set if a panel is training a pretrained backbone that has batch norm.
    ``foreign`` lists the outputs that are no class of the source, and ``unknown`` is the one for
    rows that fit none. In a ``sourceless`` run, terms get the target in the source's place.
    """

    width: int
    outputs: int
    classification: bool
    epsilon: float = 1e-2
    feature_kernel: Kernel | None = None
    label_kernel: Kernel | None = None
    target_size: int | None = None
    progress: float = 0.0
    fixed_embeddings: bool = False
    steps: int = 1
    seed: int = 0
    fine_tunes: bool = False
    class_weights: Tensor | None = None
    foreign: list[int] = field(default_factory=list)
    unknown: int | None = None
    sourceless: bool = False
    voters: "dict[str, tuple[float, LossTerm]]" = field(default_factory=dict)


class LossTerm(nn.Module):
    """Base class. Keep each constructor argument in an attribute of the same name.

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
    #: Whether the term consults a panel, and whether beside such a term it is one of the voices.
    polls: ClassVar[bool] = False
    votes: ClassVar[bool] = False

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

    def begin(self, resumed: bool) -> None:
        """Called as training starts. What was observed in another run may no longer hold."""

    def finish(self) -> float:
        """Called after the last step. The result multiplies the logits, to calibrate them."""
        return 1.0

    @property
    def suspends_others(self) -> bool:
        """Whether, from what it has observed, the other terms should not count for now."""
        return False

    @property
    def keeps_source_statistics(self) -> bool:
        """Whether predictions should use the source's batch statistics, not the target's."""
        return False

    def source_weights(self, labels: Tensor) -> Tensor | None:
        """How much each source row should count in batch norm, if not equally."""
        return None

    def source_scores(self, scores: Tensor) -> Tensor:
        """The source's scores as they are compared with its labels."""
        return scores

    def lead(self, batch_size: int) -> int | None:
        """How many steps before its start the term begins to ``observe``. None means never."""
        return None

    def observe(self, source: DomainOutput, target: DomainOutput, age: int) -> None:
        """Runs before any term, with no gradient, and may improve ``target.labels`` for them all.

        ``age`` counts the steps since this term's start, and is negative before it.
        """

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        """The unweighted value, as a scalar."""
        raise NotImplementedError
