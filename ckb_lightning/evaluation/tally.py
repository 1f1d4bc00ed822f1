"""The one tally of scores: validation, tests, a fit's summary and monitoring all count with it.

A tally takes predictions a batch at a time in bounded memory, and two tallies add up.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import logit

#: The positive class's logits are ranked in steps of one over this, up to this size.
_STEPS_PER_LOGIT, _LARGEST_LOGIT = 1024, 16


@dataclass
class Ranking:
    """Rows ordered by their probability of the positive class.

    Attributes:
        levels: The rounded logits that occur, in rising order.
        counts: At each level, the weight of the other rows and of the positive ones, (2, levels).
    """

    levels: np.ndarray = field(default_factory=lambda: np.empty(0))
    counts: np.ndarray = field(default_factory=lambda: np.empty((2, 0)))

    def add(self, probabilities: np.ndarray, is_positive: np.ndarray) -> None:
        logits = logit(probabilities.astype(float)).clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        levels = np.round(logits * _STEPS_PER_LOGIT)
        self.merge(Ranking(levels, np.stack([1 - is_positive, is_positive])))

    def merge(self, other: "Ranking") -> None:
        both = np.concatenate([self.levels, other.levels])
        self.levels, places = np.unique(both, return_inverse=True)
        counts = np.hstack([self.counts, other.counts])
        self.counts = np.stack([np.bincount(places, side, len(self.levels)) for side in counts])

    def auroc(self) -> float:
        """Return the chance that a positive row ranks above another. A tie counts half."""
        others, positives = self.counts
        beaten = others.cumsum() - others / 2
        return positives @ beaten / (others.sum() * positives.sum())

    def average_precision(self) -> float:
        """Return the mean, over the positive rows, of the precision at each one's level."""
        others, positives = self.counts[:, ::-1]
        precisions = positives.cumsum() / (positives + others).cumsum()
        return positives @ precisions / positives.sum()


class ClassTally:
    """Predicted classes against the truth, which may be labels or the model's own probabilities.

    With probabilities, the scores are those to expect if they are calibrated. Each array has a
    further last place, for labels that name a class which the model lacks.

    Args:
        classes: The number of the model's classes.
        positive: The index of the class to find, if there is one.
        unknown: The index of the class for rows that fit no other, if there is one.

    Attributes:
        support: How many rows are truly of each class.
        predicted: How many were predicted as each.
        right: How many of those were right.
    """

    def __init__(self, classes: int, positive: int | None = None, unknown: int | None = None):
        self.positive, self.unknown = positive, unknown
        self.support = np.zeros(classes + 1)
        self.predicted = np.zeros(classes + 1)
        self.right = np.zeros(classes + 1)
        self.ranking = Ranking()

    @property
    def rows(self) -> float:
        return float(self.predicted.sum())

    def add(self, predictions: np.ndarray, probabilities: np.ndarray, truth: np.ndarray) -> None:
        """Count class indices (n,) against labels (n,), or against probabilities (n, classes)."""
        size = len(self.support)
        if truth.ndim == 1:
            self.support += np.bincount(truth.clip(max=size - 1), minlength=size)
            is_right = (predictions == truth).astype(float)
        else:
            self.support[:-1] += truth.sum(0, dtype=float)
            is_right = truth[np.arange(len(truth)), predictions]
        self.predicted += np.bincount(predictions, minlength=size)
        self.right += np.bincount(predictions, is_right, size)
        if self.positive is not None:
            is_positive = truth == self.positive if truth.ndim == 1 else truth[:, self.positive]
            self.ranking.add(probabilities[:, self.positive], is_positive.astype(float))

    def merge(self, other: "ClassTally") -> None:
        self.support += other.support
        self.predicted += other.predicted
        self.right += other.right
        self.ranking.merge(other.ranking)

    def recalls(self) -> np.ndarray:
        """Return each class's recall, or NaN if it has no row."""
        return self.right / np.where(self.support > 0, self.support, np.nan)

    def precisions(self) -> np.ndarray:
        """Return each class's precision, or NaN if it was never predicted."""
        return self.right / np.where(self.predicted > 0, self.predicted, np.nan)

    def scores(self) -> dict[str, float]:
        """Return every score that these rows allow, by name. With no rows there is none."""
        if not self.rows:
            return {}
        recalls = self.recalls()
        scores = {
            "accuracy": self.right.sum() / self.rows,
            "mean_class_accuracy": np.nanmean(recalls),
            "commonest_class_accuracy": self.support.max() / self.rows,
        }
        if self.positive is not None and self._occurs_beside_others(self.positive):
            hits, flagged = self.right[self.positive], self.predicted[self.positive]
            others = np.delete(self.support, self.positive).sum()
            scores["auroc"] = self.ranking.auroc()
            scores["average_precision"] = self.ranking.average_precision()
            scores["recall"] = recalls[self.positive]
            scores["precision"] = hits / max(flagged, 1)
            scores["false_alarm_rate"] = (flagged - hits) / others
        if self.unknown is not None and self._occurs_beside_others(self.unknown):
            unknown_recall = recalls[self.unknown]
            known_recall = np.nanmean(np.delete(recalls, self.unknown))
            scores["unknown_recall"] = unknown_recall
            total = max(known_recall + unknown_recall, 1e-12)
            scores["h_score"] = 2 * known_recall * unknown_recall / total
        return {name: float(value) for name, value in scores.items()}

    def _occurs_beside_others(self, index: int) -> bool:
        return bool(self.support[index] > 0 and np.count_nonzero(self.support) > 1)


class ValueTally:
    """Predicted values against labels.

    Args:
        centre: About each output's mean. Squares are summed about it, so that they keep the spread.
    """

    def __init__(self, centre: list[float]) -> None:
        self.centre = np.array(centre)
        self.rows = 0
        #: The absolute errors, the squared errors, the centred labels and their squares.
        self.sums = np.zeros((4, len(centre)))

    def add(self, predictions: np.ndarray, labels: np.ndarray) -> None:
        """Count values against labels, both (n, outputs)."""
        errors = predictions.astype(float) - labels
        centred = labels - self.centre
        self.sums += np.stack([np.abs(errors), errors**2, centred, centred**2]).sum(1)
        self.rows += len(labels)

    def merge(self, other: "ValueTally") -> None:
        self.sums += other.sums
        self.rows += other.rows

    def scores(self) -> dict[str, float]:
        """Return the mean absolute error and R², each averaged over the outputs."""
        if not self.rows:
            return {}
        absolute_error, squared_error, mean, mean_square = self.sums / self.rows
        variance = mean_square - mean**2
        varies = variance > 1e-12 * mean_square
        r2 = np.where(varies, 1 - squared_error / np.where(varies, variance, 1), 0)
        return {"mae": float(absolute_error.mean()), "r2": float(r2.mean())}
