"""Running counts of predictions against labels, which give scores such as accuracy and R².

Validation, tests, a fit's summary and monitoring all count with these tallies. A tally takes
predictions a batch at a time in bounded memory, and two tallies add up.
``ClassTally`` is for classification, and ``ValueTally`` for regression.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import logit

#: Rows are ranked by the logit of the positive class's probability, log(p / (1 - p)). It is rounded
#: to this many steps for each unit, which bounds the memory.
_STEPS_PER_LOGIT = 1024
#: Logits beyond this size, on either side, are ranked as ties.
_MAX_LOGIT = 16
#: Labels whose variance is at most this fraction of their mean square count as constant.
_MIN_RELATIVE_VARIANCE = 1e-12


class ClassTally:
    """Counts of predicted classes against the truth, from which a classifier's scores follow.

    The truth may be labels, or the model's own probabilities. With probabilities, the scores are
    those to expect if the model is calibrated.

    Args:
        n_classes: The number of the model's classes.
        positive: The index of the class to find, for scores such as recall and AUROC, or None.
        unknown: The index of the class for rows that fit no other, if there is one.

    Attributes:
        support: How many rows are truly of each class, (n_classes + 1,). The last entry is for
            labels that name a class which the model lacks.
        predicted: How many rows were predicted as each class, in the same shape.
        correct: How many rows were predicted correctly as each class, in the same shape.
        ranking: The rows by their probability of the positive class. It stays empty if ``positive``
            is None.

    Example:
        >>> tally = ClassTally(n_classes=2)
        >>> probabilities = np.array([[0.9, 0.1], [0.2, 0.8]])
        >>> tally.add(probabilities.argmax(1), probabilities, labels=np.array([0, 0]))
        >>> tally.scores()["accuracy"]
        0.5
    """

    def __init__(
        self, n_classes: int, positive: int | None = None, unknown: int | None = None
    ) -> None:
        self.positive = positive
        self.unknown = unknown
        self.support = np.zeros(n_classes + 1)
        self.predicted = np.zeros(n_classes + 1)
        self.correct = np.zeros(n_classes + 1)
        self.ranking = Ranking()

    @property
    def rows(self) -> float:
        """The number of rows that have been counted."""
        return float(self.predicted.sum())

    def add(self, predictions: np.ndarray, probabilities: np.ndarray, labels: np.ndarray) -> None:
        """Count a batch against its labels.

        Args:
            predictions: The predicted class indices, (n,).
            probabilities: The predicted probabilities, (n, n_classes).
            labels: The true class indices, (n,). The caller has to leave out unlabelled rows, whose
                index is -1. An index of ``n_classes`` or more is a class that the model lacks.
        """
        n_bins = len(self.support)
        self.support += np.bincount(labels.clip(max=n_bins - 1), minlength=n_bins)
        is_correct = predictions == labels
        self._count_predictions(predictions, is_correct.astype(float))
        if self.positive is not None:
            is_positive = labels == self.positive
            self.ranking.add(probabilities[:, self.positive], is_positive.astype(float))

    def add_expected(self, predictions: np.ndarray, probabilities: np.ndarray) -> None:
        """Count a batch with no labels, as if each row were of each class by its probability.

        Args:
            predictions: The predicted class indices, (n,).
            probabilities: The predicted probabilities, (n, n_classes).
        """
        self.support[:-1] += probabilities.sum(0, dtype=float)
        probability_correct = probabilities[np.arange(len(probabilities)), predictions]
        self._count_predictions(predictions, probability_correct)
        if self.positive is not None:
            probability_positive = probabilities[:, self.positive]
            # The probability both ranks a row, and says how far it counts as positive.
            self.ranking.add(probability_positive, probability_positive.astype(float))

    def merge(self, other: "ClassTally") -> None:
        """Add the rows that another tally has counted."""
        self.support += other.support
        self.predicted += other.predicted
        self.correct += other.correct
        self.ranking.merge(other.ranking)

    def recalls(self) -> np.ndarray:
        """Return each class's recall, or NaN if it has no row, in the shape of ``support``."""
        return self.correct / np.where(self.support > 0, self.support, np.nan)

    def precisions(self) -> np.ndarray:
        """Return each class's precision, or NaN if never predicted, in the shape of ``support``."""
        return self.correct / np.where(self.predicted > 0, self.predicted, np.nan)

    def scores(self) -> dict[str, float]:
        """Return every score that these rows allow, by name. With no rows there is none."""
        if not self.rows:
            return {}
        scores = {
            "accuracy": self.correct.sum() / self.rows,
            "mean_class_accuracy": np.nanmean(self.recalls()),
            "commonest_class_accuracy": self.support.max() / self.rows,
        }
        if self.positive is not None and self._occurs_beside_others(self.positive):
            scores |= self._detection_scores(self.positive)
        if self.unknown is not None and self._occurs_beside_others(self.unknown):
            scores |= self._open_set_scores(self.unknown)
        return {name: float(value) for name, value in scores.items()}

    def _count_predictions(self, predictions: np.ndarray, correctness: np.ndarray) -> None:
        """Count predicted classes, given how far each is correct, from 0 to 1."""
        n_bins = len(self.predicted)
        self.predicted += np.bincount(predictions, minlength=n_bins)
        self.correct += np.bincount(predictions, weights=correctness, minlength=n_bins)

    def _occurs_beside_others(self, index: int) -> bool:
        """Return whether some rows are truly of this class, and some are not."""
        return bool(self.support[index] > 0 and np.count_nonzero(self.support) > 1)

    def _detection_scores(self, positive: int) -> dict[str, float]:
        """Return the scores for finding one class. Its precision is 0 if it is never predicted."""
        true_positives = self.correct[positive]
        n_flagged = self.predicted[positive]
        n_negatives = np.delete(self.support, positive).sum()
        return {
            "auroc": self.ranking.auroc(),
            "average_precision": self.ranking.average_precision(),
            "recall": self.recalls()[positive],
            "precision": true_positives / max(n_flagged, 1),
            "false_alarm_rate": (n_flagged - true_positives) / n_negatives,
        }

    def _open_set_scores(self, unknown: int) -> dict[str, float]:
        """Return the unknown class's recall, and the H-score.

        The H-score is the harmonic mean of that recall and the other classes' mean recall.
        """
        recalls = self.recalls()
        unknown_recall = recalls[unknown]
        known_recall = np.nanmean(np.delete(recalls, unknown))
        total = max(known_recall + unknown_recall, 1e-12)
        return {
            "unknown_recall": unknown_recall,
            "h_score": 2 * known_recall * unknown_recall / total,
        }


@dataclass
class Ranking:
    """A histogram of rows by their probability of the positive class, for scores of their order.

    Attributes:
        levels: The rounded logits that occur, in rising order, (levels,).
        counts: At each level, the number of negative rows and that of positive rows, (2, levels).
            A row may count in part as each.
    """

    levels: np.ndarray = field(default_factory=lambda: np.empty(0))
    counts: np.ndarray = field(default_factory=lambda: np.empty((2, 0)))

    def add(self, probabilities: np.ndarray, is_positive: np.ndarray) -> None:
        """Count n rows. ``is_positive`` is 0 or 1 by a label, or else a probability, (n,)."""
        logits = logit(probabilities.astype(float)).clip(-_MAX_LOGIT, _MAX_LOGIT)
        levels = np.round(logits * _STEPS_PER_LOGIT)
        counts = np.stack([1 - is_positive, is_positive])
        self.merge(Ranking(levels, counts))

    def merge(self, other: "Ranking") -> None:
        """Add another ranking's rows. Its levels may repeat, and come in any order."""
        all_levels = np.concatenate([self.levels, other.levels])
        negatives, positives = np.hstack([self.counts, other.counts])

        self.levels, bins = np.unique(all_levels, return_inverse=True)
        negatives = np.bincount(bins, weights=negatives, minlength=len(self.levels))
        positives = np.bincount(bins, weights=positives, minlength=len(self.levels))
        self.counts = np.stack([negatives, positives])

    def auroc(self) -> float:
        """Return the chance that a positive row ranks above a negative one. A tie counts half."""
        negatives, positives = self.counts
        # The running sum includes a level's own negatives. They are ties, so half is taken off.
        negatives_below = negatives.cumsum() - negatives / 2
        n_pairs = negatives.sum() * positives.sum()
        return positives @ negatives_below / n_pairs

    def average_precision(self) -> float:
        """Return the mean, over the positive rows, of the precision at each one's level."""
        negatives, positives = self.counts[:, ::-1]  # The highest level comes first.
        precisions = positives.cumsum() / (positives + negatives).cumsum()
        return positives @ precisions / positives.sum()


class ValueTally:
    """Sums over predicted values and their labels, from which a regression's scores follow.

    Args:
        centre: Roughly each output's mean. Labels are squared about it, so that a large mean does
            not round their spread away.
        median: Each output's median in the source, which is the baseline's prediction. If it is
            empty, the baseline gets no score.

    Attributes:
        rows: The number of rows that have been counted.
        sums: For each output, the sums of the absolute errors, the squared errors, the centred
            labels, the squares of those, the baseline's absolute errors and the signed errors,
            (6, outputs).
    """

    def __init__(self, centre: list[float], median: Sequence[float] = ()) -> None:
        self.centre = np.array(centre)
        self.has_median = len(median) > 0
        self.median = np.array(median or centre)
        self.rows = 0
        self.sums = np.zeros((6, len(centre)))

    def add(self, predictions: np.ndarray, labels: np.ndarray) -> None:
        """Count predicted values against labels, both (n, outputs)."""
        errors = predictions.astype(float) - labels
        centred = labels - self.centre
        median_errors = np.abs(labels - self.median)
        terms = np.stack([np.abs(errors), errors**2, centred, centred**2, median_errors, errors])
        self.sums += terms.sum(1)
        self.rows += len(labels)

    def merge(self, other: "ValueTally") -> None:
        """Add the rows that another tally with the same centre has counted."""
        self.sums += other.sums
        self.rows += other.rows

    def scores(self) -> dict[str, float]:
        """Return the mean absolute error and R², each averaged over the outputs.

        ``median_mae`` is the error of always predicting the source's median. An output whose labels
        are constant has the R² 0. With no rows there is no score.
        """
        if not self.rows:
            return {}
        absolute_error, squared_error, mean, mean_square, median_error, _ = self.sums / self.rows
        variance = mean_square - mean**2
        varies = variance > _MIN_RELATIVE_VARIANCE * mean_square
        safe_variance = np.where(varies, variance, 1)
        r2 = np.where(varies, 1 - squared_error / safe_variance, 0)
        scores = {"mae": float(absolute_error.mean()), "r2": float(r2.mean())}
        if self.has_median:
            scores["median_mae"] = float(median_error.mean())
        return scores

    def biases(self) -> np.ndarray:
        """Return each output's mean of prediction minus label, (outputs,). There must be rows."""
        return self.sums[5] / self.rows

    def absolute_error_std(self) -> float:
        """Return the standard deviation of one row's absolute error, as a mean over the outputs."""
        absolute_error, squared_error = self.sums[:2] / self.rows
        return float(np.sqrt((squared_error - absolute_error**2).clip(0)).mean())

    def label_stds(self) -> np.ndarray:
        """Return the standard deviation of each output's labels, (outputs,)."""
        mean, mean_square = self.sums[2:4] / self.rows
        return np.sqrt((mean_square - mean**2).clip(0))
