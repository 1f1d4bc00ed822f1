"""What a model said of some rows, and what any labels show of it."""

import numpy as np

from ckb_lightning.core.schema import Schema
from ckb_lightning.evaluation.tally import ClassTally, ValueTally

#: The scores beside the accuracy that a model's own probabilities can foretell.
_EXPECTED = ("commonest_class_accuracy", "auroc", "recall", "precision")


class Outcomes:
    """Sums over a model's predictions. They take the same memory for any number of rows.

    Args:
        schema: The model's.
        positive: The index of the class to find, if there is one.
        class_weights: Those that the probabilities include. They are taken out again.

    Attributes:
        rows: How many were predicted.
        predicted: How many were given each class, or in regression the sum of the values.
        confidence: The sum of the likeliest classes' probabilities.
        labelled_confidence: The sum of the predicted classes' probabilities, over labelled rows.
        expected: The predicted classes against their own probabilities.
        measured_classes: The predicted classes against labels.
        measured_values: The predicted values against labels.
    """

    def __init__(
        self, schema: Schema, positive: int | None = None, class_weights: list[float] | None = None
    ) -> None:
        count = len(schema.outputs)
        self.class_weights = class_weights
        self.rows = 0
        self.predicted = np.zeros(count)
        self.confidence = 0.0
        self.labelled_confidence = 0.0
        self.expected = ClassTally(count, positive)
        self.measured_classes = ClassTally(count, positive, schema.unknown_index)
        self.measured_values = ValueTally(schema.label_mean or [0.0] * count)

    @property
    def labelled(self) -> int:
        """How many of the rows have a label."""
        return round(self.measured_classes.rows) + self.measured_values.rows

    def add(
        self, predictions: np.ndarray, probabilities: np.ndarray | None, labels: np.ndarray | None
    ) -> None:
        """Count a batch. Rows with no prediction, and labels of -1 or NaN, are passed over.

        Args:
            predictions: Class indices (n,), or values (n, outputs).
            probabilities: (n, classes), or None in regression.
            labels: In the form of the predictions, if there are any.
        """
        if probabilities is None:
            self._add_values(predictions, labels)
        else:
            self._add_classes(predictions, probabilities, labels)

    def merge(self, other: "Outcomes") -> None:
        """Add the rows of another process."""
        self.rows += other.rows
        self.predicted += other.predicted
        self.confidence += other.confidence
        self.labelled_confidence += other.labelled_confidence
        self.expected.merge(other.expected)
        self.measured_classes.merge(other.measured_classes)
        self.measured_values.merge(other.measured_values)

    def scores(self) -> dict[str, float]:
        """Return the scores against the labels, if there are any."""
        return self.measured_classes.scores() | self.measured_values.scores()

    def expected_scores(self) -> dict[str, float]:
        """Return the scores beside the accuracy that calibrated probabilities would give."""
        scores = self.expected.scores()
        if not scores.get("recall"):  # No row is flagged, so there is no precision to expect.
            scores.pop("precision", None)
        return {name: scores[name] for name in _EXPECTED if name in scores}

    def expected_shares(self) -> np.ndarray:
        """Return each class's mean probability."""
        return self.expected.support[:-1] / max(self.rows, 1)

    def _add_values(self, predictions: np.ndarray, labels: np.ndarray | None) -> None:
        is_predicted = np.isfinite(predictions).all(1)
        self.rows += int(is_predicted.sum())
        self.predicted += predictions[is_predicted].sum(0, dtype=float)
        if labels is not None:
            labels = labels.reshape(predictions.shape)
            is_scored = is_predicted & np.isfinite(labels).all(1)
            self.measured_values.add(predictions[is_scored], labels[is_scored])

    def _add_classes(
        self, predictions: np.ndarray, probabilities: np.ndarray, labels: np.ndarray | None
    ) -> None:
        is_predicted = np.isfinite(probabilities).all(1)
        predictions = predictions[is_predicted].astype(int)
        probabilities = probabilities[is_predicted]
        if self.class_weights is not None:
            probabilities = probabilities / self.class_weights
            probabilities /= probabilities.sum(1, keepdims=True)
        self.rows += len(predictions)
        self.predicted += np.bincount(predictions, minlength=len(self.predicted))
        self.confidence += float(probabilities.max(1).sum(dtype=float))
        self.expected.add(predictions, probabilities, probabilities)
        if labels is None:
            return
        labels = labels.reshape(-1)[is_predicted].astype(int)
        known = labels >= 0
        self.measured_classes.add(predictions[known], probabilities[known], labels[known])
        self.labelled_confidence += float(probabilities[known, predictions[known]].sum(dtype=float))
