"""The rule that turns probabilities into a predicted class."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.schema import Schema
from ckb_lightning.readers.labels import resolve_class_name


@dataclass(frozen=True)
class Decision:
    """By default the likeliest class is predicted.

    Attributes:
        positive_class: The name of the class to find, if the user has named one.
        threshold: The probability from which the class to find is predicted, if there is one.
    """

    positive_class: str | None = None
    threshold: float | None = None

    def positive(self, schema: Schema) -> int | None:
        """Return the index of the class to find, if there is one."""
        if self.positive_class is None:
            return schema.default_positive
        return schema.outputs.index(self.positive_class)

    def changed(
        self, schema: Schema, positive_class: object | None, threshold: float | None
    ) -> "Decision":
        """Return this rule with whichever of the two is given. A new class drops the threshold."""
        if not schema.task.is_classification:
            raise InputError("A regression has no positive class or threshold. Leave them out.")
        decision = self
        if positive_class is not None:
            name = resolve_class_name(str(positive_class), schema.outputs)
            is_same_class = schema.outputs.index(name) == self.positive(schema)
            decision = Decision(name, self.threshold if is_same_class else None)
        if threshold is None:
            return decision
        if decision.positive(schema) is None:
            raise InputError("With over two classes, a threshold needs a positive_class. Name it.")
        if not 0 < threshold < 1:
            raise InputError(f"threshold is {threshold}. Give a probability, such as 0.2.")
        return Decision(decision.positive_class, threshold)


def decided(probabilities: Tensor, positive: int | None, threshold: float | None) -> Tensor:
    """Return the positive class where it reaches the threshold, and else the likeliest other."""
    if threshold is None or positive is None:
        return probabilities.argmax(1)
    is_positive = torch.arange(probabilities.shape[1], device=probabilities.device) == positive
    above_or_below_all = torch.where(probabilities >= threshold, 2.0, -1.0)
    return torch.where(is_positive, above_or_below_all, probabilities).argmax(1)
