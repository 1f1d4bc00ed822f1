"""What the recommended method returns: a model of the target, and one that did not adapt.

A model's prediction is a *blend*, or weighted mean, of two parts. The *stack* is boosted trees and
linear models that learn only the source. The *student* is a small network that is distilled from an
ensemble's pseudo-labels of the target.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ckb_lightning.labelling.estimate import Estimate
from ckb_lightning.labelling.intervals import ErrorProfile
from ckb_lightning.labelling.stack import Stack
from ckb_lightning.labelling.stack_fit import HeldOut
from ckb_lightning.labelling.student import Student


@dataclass
class Adaptation:
    """A model of the target's vectors, and what was learnt on the way to it.

    Attributes:
        student: The network that was distilled from the pseudo-labels.
        stack: The model that does not adapt. It is None if none was fitted, or its weight is 0.
        temperature: The student's logits are divided by it before they are blended.
        floor: In regression, the lowest value that each output may be given, or minus infinity.
        has_target: Whether the target had enough rows to adapt to.
        adapted: Whether the pseudo-labels have any say in a prediction.
        estimate: The estimated accuracy on the target's unlabelled rows. It is None in regression,
            with an unknown class, with no source, and with too few such rows.
        is_calibrated: Whether the mean confidence has been made to match that estimate.
        deviation: In regression, each output's expected root-mean-square error on the target.
        error: In regression, each output's expected mean absolute error on the target.
        error_growth: The factor by which that error allows for the target's distance.
        error_profiles: In regression, how each output's error depends on the prediction. The list
            is empty if no stack was fitted.
        learner_weights: Each learner's weight in the pseudo-labels.
        source_weights: With several sources, each one's weight in the pseudo-labels.
        held_out: The stack's cross-validated predictions of the source, if a stack was fitted. They
            are kept even if it got the weight 0.
    """

    student: Student
    stack: Stack | None = None
    temperature: float = 1.0
    floor: Tensor | None = None
    has_target: bool = False
    adapted: bool = False
    estimate: Estimate | None = None
    is_calibrated: bool = False
    deviation: Tensor | None = None
    error: Tensor | None = None
    error_growth: float = 1.0
    error_profiles: list[ErrorProfile] = field(default_factory=list)
    learner_weights: dict[str, float] = field(default_factory=dict)
    source_weights: list[float] = field(default_factory=list)
    held_out: HeldOut | None = None

    @property
    def student_weight(self) -> float:
        """How far the model adapted, from 0 to 1, which is the student's weight in a prediction.

        It is 0 if nothing adapted, even where there is no stack and the student predicts alone.
        """
        if self.stack is not None:
            return 1 - self.stack.blend_weight
        return float(self.adapted)

    def scores(self, vectors: Tensor) -> Tensor:
        """Return the model's logits or values for some vectors, (n, outputs)."""
        scores = self.student(vectors) / self.temperature
        if self.stack is not None:
            scores = self.stack.blend(vectors, scores)
        if self.floor is not None:
            scores = scores.maximum(self.floor)
        return scores


class AdaptResult(NamedTuple):
    """What ``adapt`` returns.

    Attributes:
        model: The adapted model.
        unadapted: The stack alone, or where there is none a student of the source. Like the
            adapted model, it has used any true labels of the target that the user gave.
    """

    model: Adaptation
    unadapted: Adaptation
