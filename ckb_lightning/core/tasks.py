"""The two tasks, classification and regression, and the arithmetic that differs between them.

Three words are used for a model's outputs throughout the package:

=================  ===============================  ========================
Word               Classification                   Regression
=================  ===============================  ========================
scores             Logits                           Values
predictions        Class probabilities              Values
dense labels       One-hot or soft rows             Values
=================  ===============================  ========================

Each has the shape (rows, outputs). Plain *labels* are class indices (rows,) with -1
for an unlabelled row, or values (rows, outputs) with NaN for one.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss, one_hot

from ckb_lightning.core.errors import InputError

TaskName = Literal["classification", "regression"]

#: The class index of a row whose label is absent or unknown. No metric counts such a row.
UNLABELLED = -1


@dataclass(frozen=True)
class Task(ABC):
    """What a model predicts. The two instances are ``CLASSIFICATION`` and ``REGRESSION``.

    Attributes:
        name: How settings and stored files spell the task.
        is_classification: Whether the labels are classes.
        score_name: The name of the main metric. Despite the word, it has nothing to do with logits.
        missing_label: What stands in the labels of a row that has none.
    """

    name: ClassVar[TaskName]
    is_classification: ClassVar[bool]
    score_name: ClassVar[str]
    missing_label: ClassVar[float]

    def __str__(self) -> str:
        return self.name

    def require_classes(self, lacks: str, remedy: str) -> None:
        """Refuse a setting that has no meaning in regression.

        Args:
            lacks: What the setting needs, such as "class probabilities".
            remedy: A sentence that tells the user what to do.

        Raises:
            InputError: If this is a regression.
        """
        if not self.is_classification:
            raise InputError(f"A regression has no {lacks}. {remedy}")

    def require_probabilities(self) -> None:
        """Refuse the option that writes each class's probability, if this is a regression."""
        self.require_classes(lacks="class probabilities", remedy="Leave that option out.")

    @abstractmethod
    def to_predictions(self, scores: Tensor) -> Tensor:
        """Turn scores into probabilities or values, along the last axis."""

    @abstractmethod
    def to_scores(self, predictions: Tensor) -> Tensor:
        """Turn probabilities or values into scores."""

    @abstractmethod
    def to_labels(self, scores: Tensor) -> Tensor:
        """Return the labels that the scores predict: class indices, or the values themselves."""

    @abstractmethod
    def hard_labels(self, scores: Tensor) -> Tensor:
        """Return the dense labels that the scores predict. For classes they are one-hot."""

    @abstractmethod
    def dense_labels(self, labels: Tensor, outputs: int) -> Tensor:
        """Return plain labels as (rows, outputs), with NaN in each unlabelled row."""

    @abstractmethod
    def no_labels(self, rows: int, outputs: int) -> Tensor:
        """Return plain labels that mark every row as unlabelled."""

    @abstractmethod
    def is_labelled(self, labels: Tensor) -> Tensor:
        """Return whether each row has a label."""

    @abstractmethod
    def strata(self, dense_labels: Tensor) -> Tensor:
        """Return the group that each row has in a stratified split: its class, or else 0."""

    @abstractmethod
    def label_scale(self, dense_labels: Tensor, correction: int = 1) -> tuple[Tensor, Tensor]:
        """Return the mean and the deviation by which each output is standardised for training.

        Classes are left as they are, with 0 and 1. ``correction`` is that of ``torch.std``.
        """

    @abstractmethod
    def loss(self, scores: Tensor, dense_labels: Tensor) -> Tensor:
        """Return the mean training loss: the cross-entropy, or the squared error."""

    @abstractmethod
    def negative_log_likelihood(self, predictions: Tensor, dense_labels: Tensor) -> Tensor:
        """Return the negative log-likelihood of all the rows together, up to a constant."""

    @abstractmethod
    def disagreement(self, first: Tensor, second: Tensor) -> float:
        """Return how far two sets of predictions differ. Against dense labels, it is the error."""

    @abstractmethod
    def improvement(self, before: float, after: float) -> float:
        """Return the change in the main metric, with a sign that is positive if it got better."""


class Classification(Task):
    """Each row has one class."""

    name = "classification"
    is_classification = True
    score_name = "accuracy"
    missing_label = UNLABELLED

    def to_predictions(self, scores: Tensor) -> Tensor:
        return scores.softmax(-1)

    def to_scores(self, predictions: Tensor) -> Tensor:
        return predictions.clamp_min(1e-9).log()

    def to_labels(self, scores: Tensor) -> Tensor:
        return scores.argmax(1)

    def hard_labels(self, scores: Tensor) -> Tensor:
        classes = scores.argmax(1)
        return one_hot(classes, scores.shape[1]).to(scores)

    def dense_labels(self, labels: Tensor, outputs: int) -> Tensor:
        one_hot_rows = torch.eye(outputs)[labels]  # A -1 picks the last row, and is masked below.
        return one_hot_rows.where(labels[:, None] >= 0, torch.nan)

    def no_labels(self, rows: int, outputs: int) -> Tensor:
        return torch.full((rows,), UNLABELLED)

    def is_labelled(self, labels: Tensor) -> Tensor:
        return labels >= 0

    def strata(self, dense_labels: Tensor) -> Tensor:
        return dense_labels.argmax(1)

    def label_scale(self, dense_labels: Tensor, correction: int = 1) -> tuple[Tensor, Tensor]:
        outputs = dense_labels.shape[1]
        return torch.zeros(outputs), torch.ones(outputs)

    def loss(self, scores: Tensor, dense_labels: Tensor) -> Tensor:
        return cross_entropy(scores, dense_labels)

    def negative_log_likelihood(self, predictions: Tensor, dense_labels: Tensor) -> Tensor:
        probability_of_label = (predictions * dense_labels).sum(1)
        return -probability_of_label.clamp_min(1e-6).log().sum()

    def disagreement(self, first: Tensor, second: Tensor) -> float:
        """Return the fraction of the rows whose likeliest classes differ."""
        differs = first.argmax(1) != second.argmax(1)
        return float(differs.float().mean())

    def improvement(self, before: float, after: float) -> float:
        return after - before


class Regression(Task):
    """Each row has one number, or several."""

    name = "regression"
    is_classification = False
    score_name = "mae"
    missing_label = torch.nan

    def to_predictions(self, scores: Tensor) -> Tensor:
        return scores

    def to_scores(self, predictions: Tensor) -> Tensor:
        return predictions

    def to_labels(self, scores: Tensor) -> Tensor:
        return scores

    def hard_labels(self, scores: Tensor) -> Tensor:
        return scores

    def dense_labels(self, labels: Tensor, outputs: int) -> Tensor:
        return labels

    def no_labels(self, rows: int, outputs: int) -> Tensor:
        return torch.full((rows, outputs), torch.nan)

    def is_labelled(self, labels: Tensor) -> Tensor:
        return labels.isfinite().all(1)

    def strata(self, dense_labels: Tensor) -> Tensor:
        return torch.zeros(len(dense_labels), dtype=torch.long)

    def label_scale(self, dense_labels: Tensor, correction: int = 1) -> tuple[Tensor, Tensor]:
        deviation = dense_labels.std(0, correction=correction)
        # The floor lets a constant output be divided by its deviation.
        return dense_labels.mean(0), deviation.clamp_min(1e-12)

    def loss(self, scores: Tensor, dense_labels: Tensor) -> Tensor:
        return mse_loss(scores, dense_labels)

    def negative_log_likelihood(self, predictions: Tensor, dense_labels: Tensor) -> Tensor:
        """Take the errors to follow Laplace's distribution, with the best scale for each output."""
        mean_errors = (predictions - dense_labels).abs().mean(0)
        return len(dense_labels) * (mean_errors + 1e-9).log().sum()

    def disagreement(self, first: Tensor, second: Tensor) -> float:
        """Return the mean absolute difference."""
        return float((first - second).abs().float().mean())

    def improvement(self, before: float, after: float) -> float:
        return -(after - before)  # The metric is an error, so a fall is a gain.


CLASSIFICATION = Classification()
REGRESSION = Regression()


def task_named(name: str | None) -> Task:
    """Return the task of that name. None, like any unknown name, gives classification."""
    if name == REGRESSION.name:
        return REGRESSION
    return CLASSIFICATION


def task_of(labels: Tensor) -> Task:
    """Return the task that labels imply: integers are class indices, and floats are values."""
    if labels.is_floating_point():
        return REGRESSION
    return CLASSIFICATION


def task_of_raw_labels(labels: np.ndarray) -> Task:
    """Return the task of labels as read from a file: class names are (n,), and values (n, k)."""
    if labels.ndim == 1:
        return CLASSIFICATION
    return REGRESSION
