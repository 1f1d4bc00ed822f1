"""The rule that turns a classifier's probabilities into a predicted class.

By default it picks the likeliest class. A user who looks for one class, such as fraud, can name it
as the *positive class*, and set the probability from which it is predicted.

A ``Schema`` records what a model takes and gives. Its ``outputs`` are the class names, in order.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.schema import Schema
from ckb_lightning.readers.labels import resolve_class_name

#: The class index of a row that gave no prediction, such as an unreadable image.
NO_PREDICTION = -1


@dataclass(frozen=True)
class Decision:
    """The user's settings of the rule. With no threshold, the likeliest class is predicted.

    Attributes:
        positive_class: The name of the class to find, if the user has named one.
        threshold: The probability from which the positive class is predicted, if there is one.
    """

    positive_class: str | None = None
    threshold: float | None = None

    def positive_index(self, schema: Schema) -> int | None:
        """Return the index of the positive class, or None if there is none.

        Only a model of two classes has a default. That is the first class if it was rare in the
        training data, and otherwise the second.
        """
        if self.positive_class is None:
            return schema.default_positive
        return schema.outputs.index(self.positive_class)

    def updated(
        self, schema: Schema, positive_class: object, threshold: float | None
    ) -> "Decision":
        """Return this rule with a new positive class, a new threshold or both.

        Args:
            schema: The model's task and classes.
            positive_class: The class's name, or None to keep the present class. A change drops the
                old threshold, which was chosen for the old class.
            threshold: A probability above 0 and below 1, or None to keep the present threshold.

        Raises:
            InputError: If the task is regression, if no class has that name, or if the threshold
                is no probability or has no positive class to apply to.
        """
        schema.task.require_classes(lacks="positive class or threshold", remedy="Leave them out.")
        decision = self
        if positive_class is not None:
            decision = decision._with_positive_class(schema, positive_class)
        if threshold is not None:
            decision = decision._with_threshold(schema, threshold)
        return decision

    def _with_positive_class(self, schema: Schema, positive_class: object) -> "Decision":
        # This gives the model's own spelling of a name such as "FRAUD" or "1.0", or raises.
        name = resolve_class_name(str(positive_class), schema.outputs)
        # The threshold is kept only if the class is the same as before.
        if schema.outputs.index(name) == self.positive_index(schema):
            return Decision(name, self.threshold)
        return Decision(name)

    def _with_threshold(self, schema: Schema, threshold: float) -> "Decision":
        if self.positive_index(schema) is None:
            raise InputError("With over two classes, a threshold needs a positive_class. Name it.")
        if not 0 < threshold < 1:
            raise InputError(f"threshold is {threshold}. Give a probability, such as 0.2.")
        return Decision(self.positive_class, threshold)


class Decoded(NamedTuple):
    """A batch's predictions as tensors.

    Attributes:
        predictions: Class indices (n,), with -1 for a row that gave no prediction. In regression,
            values (n, outputs).
        confidence: The predicted class's probability, (n,). It is None in regression.
        probabilities: Every class's probability, (n, classes). It is None in regression.
    """

    predictions: Tensor
    confidence: Tensor | None = None
    probabilities: Tensor | None = None


def decode_logits(logits: Tensor, positive: int | None, threshold: float | None) -> Decoded:
    """Return the classes that the rule picks for logits (n, classes), with their probabilities.

    A row of NaN gets ``NO_PREDICTION``. The other arguments are those of ``choose_classes``.
    """
    probabilities = logits.softmax(1)
    classes = choose_classes(probabilities, positive, threshold)
    confidence = probabilities.gather(1, classes[:, None])[:, 0]
    classes = torch.where(confidence.isnan(), NO_PREDICTION, classes)
    return Decoded(classes, confidence, probabilities)


def choose_classes(probabilities: Tensor, positive: int | None, threshold: float | None) -> Tensor:
    """Return the positive class where it reaches the threshold, and else the likeliest other.

    Args:
        probabilities: Every class's probability, (n, classes).
        positive: The index of the positive class, if there is one.
        threshold: The probability that it must reach. Unless both are given, every row gets its
            likeliest class.

    Returns:
        A class index for each row, (n,).

    Example:
        >>> probabilities = torch.tensor([[0.7, 0.3], [0.9, 0.1]])
        >>> choose_classes(probabilities, positive=1, threshold=0.2).tolist()
        [1, 0]
    """
    if threshold is None or positive is None:
        return probabilities.argmax(1)

    # The positive class gets a number above or below every probability, and so must win or lose.
    class_indices = torch.arange(probabilities.shape[1], device=probabilities.device)
    is_positive = class_indices == positive
    above_or_below_all = torch.where(probabilities >= threshold, 2.0, -1.0)
    return torch.where(is_positive, above_or_below_all, probabilities).argmax(1)
