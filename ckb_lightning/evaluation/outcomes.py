"""The sums over a model's predictions for some rows, and over any labels that those rows have.

They give two kinds of score. A *measured* score compares predictions with labels. An *expected*
score needs no labels: it is what the model would get if its own probabilities were right.

The labels are always true ones, and never pseudo-labels. ``tally.py`` does the counting.
"""

from collections.abc import Sequence

import numpy as np

from ckb_lightning.core.schema import Schema
from ckb_lightning.evaluation.tally import ClassTally, ValueTally
from ckb_lightning.labelling.intervals import ErrorProfile

#: The scores beside the accuracy that a model's own probabilities can foretell.
_EXPECTED_SCORES = ("commonest_class_accuracy", "auroc", "recall", "precision")


class Outcomes:
    """Sums over a model's predictions. They take the same memory for any number of rows.

    The class serves both tasks. The sums for the other task stay at 0, and give no score.

    Args:
        schema: The model's description of its classes or values.
        positive: The index of the class that recall, precision and AUROC are about. With None,
            those scores are left out.
        class_weights: The weights that the model's probabilities include, one for each class, or
            None. They are divided out again, so that the probabilities can be read as chances.
        error_profiles: In regression, how each output's error depends on its prediction, if the
            fit has found that.

    Attributes:
        rows: How many rows have a prediction.
        predicted: How many rows were predicted as each class, or in regression the sum of each
            output's values, (outputs,).
        confidence: The sum, over all rows, of the likeliest class's probability.
        labelled_confidence: The sum, over the labelled rows, of the predicted class's probability.
            A threshold or class weights may make that another class than the likeliest.
        expected: The tally of the predicted classes against their own probabilities.
        measured_classes: The tally of the predicted classes against labels.
        measured_values: The tally of the predicted values against labels.
        expected_values: The tally of the predicted values, taken as their own labels.
        expected_error_sum: The sum, over all rows, of the absolute error that the profiles expect.
    """

    def __init__(
        self,
        schema: Schema,
        positive: int | None = None,
        class_weights: list[float] | None = None,
        error_profiles: Sequence[ErrorProfile] = (),
    ) -> None:
        n_outputs = len(schema.outputs)
        self.task = schema.task
        self.class_weights = class_weights
        self.error_profiles = error_profiles
        self.expected_error_sum = 0.0
        self.rows = 0
        self.predicted = np.zeros(n_outputs)
        self.confidence = 0.0
        self.labelled_confidence = 0.0
        self.expected = ClassTally(n_outputs, positive)
        # ``unknown_index`` is that of the output for rows that fit no class, or None.
        self.measured_classes = ClassTally(n_outputs, positive, unknown=schema.unknown_index)
        # Labels are summed about the source's mean, for precision. A classifier has no such mean.
        centre = schema.label_mean or [0.0] * n_outputs
        self.measured_values = ValueTally(centre, schema.label_median)
        self.expected_values = ValueTally(centre, schema.label_median)

    @property
    def n_labelled(self) -> int:
        """The number of rows that have both a prediction and a label."""
        # One of the two is 0. The tally of classes counts in floats, hence the rounding.
        return round(self.measured_classes.rows) + self.measured_values.rows

    @property
    def mean_confidence(self) -> float:
        """The mean probability of the likeliest class. It is 0 in regression, or with no rows."""
        return self.confidence / max(self.rows, 1)

    def add(
        self, predictions: np.ndarray, probabilities: np.ndarray | None, labels: np.ndarray | None
    ) -> None:
        """Count a batch. A row whose probabilities or values are not finite is passed over.

        Args:
            predictions: The predicted class indices (n,), or values (n, outputs).
            probabilities: The class probabilities (n, classes), or None in regression.
            labels: The true class indices or values, if any, with -1 or NaN for an unlabelled row.
                An index beyond the last class names a class that the model lacks.
        """
        if probabilities is not None:
            self._add_classes(predictions, probabilities, labels)
        else:
            self._add_values(predictions, labels)

    def merge(self, other: "Outcomes") -> None:
        """Add the rows that another process has counted."""
        self.rows += other.rows
        self.predicted += other.predicted
        self.confidence += other.confidence
        self.labelled_confidence += other.labelled_confidence
        self.expected_error_sum += other.expected_error_sum
        self.expected.merge(other.expected)
        self.measured_classes.merge(other.measured_classes)
        self.measured_values.merge(other.measured_values)
        self.expected_values.merge(other.expected_values)

    def scores(self) -> dict[str, float]:
        """Return the scores against the labels, by name. With no labels there is none."""
        return self.measured_classes.scores() | self.measured_values.scores()

    def expected_scores(self) -> dict[str, float]:
        """Return the scores that calibrated probabilities would give, except for the accuracy.

        The fit makes its own estimate of the accuracy.
        """
        scores = self.expected.scores()
        # The expected recall is 0 if no row is predicted as the positive class. The tally then
        # gives a precision of 0, though there is none to expect.
        if not scores.get("recall"):
            scores.pop("precision", None)
        return {name: scores[name] for name in _EXPECTED_SCORES if name in scores}

    def mean_probabilities(self) -> np.ndarray:
        """Return each class's mean probability, (classes,)."""
        # This tally's ``support`` is the sum of each class's probabilities. Its last entry is for
        # classes that the model lacks, and stays 0.
        probability_sums = self.expected.support[:-1]
        return probability_sums / max(self.rows, 1)

    def _add_classes(
        self, predictions: np.ndarray, probabilities: np.ndarray, labels: np.ndarray | None
    ) -> None:
        is_predicted = np.isfinite(probabilities).all(1)
        predictions = predictions[is_predicted].astype(int)
        probabilities = self._without_class_weights(probabilities[is_predicted])

        self.rows += len(predictions)
        self.predicted += np.bincount(predictions, minlength=len(self.predicted))
        self.confidence += float(probabilities.max(1).sum(dtype=float))
        self.expected.add_expected(predictions, probabilities)
        if labels is None:
            return

        labels = labels.reshape(-1)[is_predicted].astype(int)
        is_labelled = labels >= 0
        self.measured_classes.add(
            predictions[is_labelled], probabilities[is_labelled], labels[is_labelled]
        )
        confidences = probabilities[is_labelled, predictions[is_labelled]]
        self.labelled_confidence += float(confidences.sum(dtype=float))

    def _add_values(self, predictions: np.ndarray, labels: np.ndarray | None) -> None:
        is_predicted = np.isfinite(predictions).all(1)
        self.rows += int(is_predicted.sum())
        self.predicted += predictions[is_predicted].sum(0, dtype=float)
        self.expected_values.add(predictions[is_predicted], labels=predictions[is_predicted])
        for profile, column in zip(self.error_profiles, predictions[is_predicted].T, strict=False):
            output_sum = float(profile.size_at(column).sum())
            self.expected_error_sum += output_sum / len(self.error_profiles)
        if labels is None:
            return

        labels = labels.reshape(predictions.shape)
        is_scored = is_predicted & np.isfinite(labels).all(1)
        self.measured_values.add(predictions[is_scored], labels[is_scored])

    def _without_class_weights(self, probabilities: np.ndarray) -> np.ndarray:
        if self.class_weights is None:
            return probabilities
        unweighted = probabilities / self.class_weights
        unweighted /= unweighted.sum(1, keepdims=True)
        return unweighted
