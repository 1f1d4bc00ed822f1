"""What differs between classification and regression when the LightningModule trains.

This adds to the ``Task`` of ``core/tasks.py``, and uses its words. Scores are logits or values, and
dense labels are one-hot rows, probabilities or values. Both have the shape (rows, outputs). Partial
labels are the ``target_labels``, true labels that the user gave for only some of the target's rows.
The other rows have -1 for a class, or NaN for values.

The default loss terms are CKB (the conditional kernel Bures distance between the domains) and, for
classes, the entropy of the target's predictions and the MMD between the domains' labels.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ckb_lightning.core.tasks import CLASSIFICATION, REGRESSION, Task
from ckb_lightning.data.batches import class_probabilities
from ckb_lightning.losses import CKBTerm, EntropyTerm, LabelMMDTerm, LossTerm
from ckb_lightning.networks import Network


class TrainingTask(ABC):
    """A task's losses and labels in training, and the names that messages use for it.

    Attributes:
        task: The task itself.
        module_name: The name of the LightningModule's class for this task.
        output_count_argument: That class's argument for the number of outputs.
        min_outputs: The smallest number of outputs that a model can have.
        score_to_monitor: A validation score that does not use the target's own labels.
    """

    task: ClassVar[Task]
    module_name: ClassVar[str]
    output_count_argument: ClassVar[str]
    min_outputs: ClassVar[int]
    score_to_monitor: ClassVar[str]

    def pseudo_labels(self, scores: Tensor, hard: bool) -> Tensor:
        """Return the scores' predictions as dense labels.

        For classes they are probabilities, or one-hot rows if ``hard``. Values stay as they are.
        """
        if hard:
            return self.task.hard_labels(scores)
        return self.task.to_predictions(scores)

    @abstractmethod
    def default_losses(self) -> dict[str, LossTerm]:
        """Return the terms that are added to the supervised loss by default, by name."""

    @abstractmethod
    def dense_labels(self, labels: Tensor, network: Network) -> Tensor:
        """Return a batch's labels in the shape and on the scale of a network's scores."""

    @abstractmethod
    def dense_partial_labels(self, labels: Tensor, network: Network) -> Tensor:
        """Return dense labels with a row of NaN for each row that is unlabelled."""

    @abstractmethod
    def weighted_loss(
        self,
        scores: Tensor,
        labels: Tensor,
        class_weights: Tensor | None,
        row_weights: Tensor | None,
    ) -> Tensor:
        """Return the mean supervised loss.

        Args:
            scores: The network's scores, (rows, outputs).
            labels: The true labels, dense.
            class_weights: How much each class counts, (outputs,), or None for equally.
            row_weights: How much each row counts, (rows,), or None for equally.
        """

    @abstractmethod
    def partial_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return the supervised loss on dense labels in which the unlabelled rows are NaN.

        Those rows add 0 to a mean over all rows. A labelled row therefore counts as much as a
        source row, if both domains' batches have the same size.
        """


class ClassificationTraining(TrainingTask):
    """A batch's labels are class indices or probabilities, and the loss is the cross-entropy."""

    task = CLASSIFICATION
    module_name = "CKBClassifier"
    output_count_argument = "num_classes"
    min_outputs = 2
    score_to_monitor = "val/score"

    def default_losses(self) -> dict[str, LossTerm]:
        return {"entropy": EntropyTerm(), "ckb": CKBTerm(), "label_mmd": LabelMMDTerm()}

    def dense_labels(self, labels: Tensor, network: Network) -> Tensor:
        # Indices become one-hot, probabilities pass, and other labels raise an ``InputError``.
        return class_probabilities(labels, n_classes=network.head.out_features)

    def dense_partial_labels(self, labels: Tensor, network: Network) -> Tensor:
        one_hot_rows = self.dense_labels(labels.clamp_min(0), network)  # -1 would be refused.
        is_unlabelled = labels.reshape(-1, 1) < 0
        return torch.where(is_unlabelled, torch.nan, one_hot_rows)

    def weighted_loss(
        self,
        scores: Tensor,
        labels: Tensor,
        class_weights: Tensor | None,
        row_weights: Tensor | None,
    ) -> Tensor:
        if row_weights is not None:
            labels = labels * row_weights[:, None]  # The cross-entropy is linear in the labels.
        if class_weights is not None:
            class_weights = class_weights.to(labels)
        return cross_entropy(scores, labels, class_weights)

    def partial_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        return self.task.loss(scores, labels.nan_to_num())  # A row of zeros has no cross-entropy.


class RegressionTraining(TrainingTask):
    """A batch's labels are values, and the loss is the squared error. Class weights are ignored."""

    task = REGRESSION
    module_name = "CKBRegressor"
    output_count_argument = "num_outputs"
    min_outputs = 1
    score_to_monitor = "val/source_mae"

    def default_losses(self) -> dict[str, LossTerm]:
        return {"ckb": CKBTerm()}

    def dense_labels(self, labels: Tensor, network: Network) -> Tensor:
        values = labels.reshape(len(labels), network.head.out_features)
        # This layer scales the labels. With the user's own loaders it leaves them as they are.
        standardise = network.labels
        return standardise(values)

    def dense_partial_labels(self, labels: Tensor, network: Network) -> Tensor:
        return self.dense_labels(labels, network)  # The unlabelled rows are NaN already.

    def weighted_loss(
        self,
        scores: Tensor,
        labels: Tensor,
        class_weights: Tensor | None,
        row_weights: Tensor | None,
    ) -> Tensor:
        if row_weights is None:
            return self.task.loss(scores, labels)
        squared_errors = (scores - labels).square()
        return (row_weights[:, None] * squared_errors).mean()

    def partial_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        # An unlabelled row takes its own prediction as its label, and so has no error.
        filled_labels = torch.where(labels.isnan(), scores.detach(), labels)
        return self.task.loss(scores, filled_labels)


def training_task(task: Task) -> TrainingTask:
    """Return the training losses and labels of a task."""
    if task.is_classification:
        return ClassificationTraining()
    return RegressionTraining()
