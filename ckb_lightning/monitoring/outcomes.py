"""Sums over predictions, from which scores follow. They take the same memory for any row count."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import logit

#: The positive class's probabilities are counted in so many bins of their logit.
_BINS, _LOGITS = 1024, 12


@dataclass
class Tally:
    """Predicted classes against the truth, which may be labels or the model's own probabilities.

    With probabilities, the scores are those to expect if they are calibrated.

    Attributes:
        right: How many of the predictions are.
        classes: How many rows are truly of each class.
        ranked: The rows by whether they were flagged, whether they are positive, and their bin.
    """

    right: float = 0.0
    classes: np.ndarray = field(default_factory=lambda: np.zeros(1))
    ranked: np.ndarray | None = None

    @property
    def rows(self) -> float:
        return float(self.classes.sum())

    def add(
        self, chances: np.ndarray, chosen: np.ndarray, truth: np.ndarray, positive: int | None
    ) -> None:
        self.right += float(truth[np.arange(len(chosen)), chosen].sum(dtype=float))
        self.classes = self.classes + truth.sum(0, dtype=float)
        if positive is not None:
            bins = (logit(chances[:, positive]) / _LOGITS + 1) * _BINS / 2
            places = bins.clip(0, _BINS - 1).astype(int) + _BINS * (chosen == positive)
            sides = 1 - truth[:, positive], truth[:, positive]
            counts = np.stack([np.bincount(places, x, 2 * _BINS).reshape(2, -1) for x in sides], 1)
            self.ranked = counts if self.ranked is None else self.ranked + counts

    def scores(self) -> dict[str, float]:
        """Under the names that a fit's own scores have."""
        if not self.rows:
            return {}
        found = {"accuracy": self.right / self.rows}
        found["commonest_class_accuracy"] = self.classes.max() / self.rows
        if self.ranked is not None and self.ranked.sum((0, 2)).all():
            others, positives = self.ranked.sum(0)
            beaten = (others.cumsum() - others / 2) / others.sum()
            alarms, hits = self.ranked[1].sum(1)
            found["auroc"] = positives @ beaten / positives.sum()
            found["recall"] = hits / positives.sum()
            found |= {"precision": hits / (hits + alarms)} if hits + alarms else {}
        return {name: float(value) for name, value in found.items()}


@dataclass
class Outcomes:
    """What a model said of some rows, and what any labels show of it.

    Attributes:
        positive: The index of the class to find, if there is one.
        class_weights: Those that the probabilities include. They are taken out again.
        rows: How many were predicted.
        predicted: How many were given each class, or in regression the sum of the values.
        confidence: The sum of the likeliest classes' probabilities.
        expected: The predictions against their own probabilities.
        measured: The same against labels.
        labelled: How many rows have one.
        claimed: The sum of the confidence of those. In regression, of their absolute errors.
    """

    positive: int | None = None
    class_weights: np.ndarray | None = None
    rows: int = 0
    predicted: np.ndarray = field(default_factory=lambda: np.zeros(1))
    confidence: float = 0.0
    expected: Tally = field(default_factory=Tally)
    measured: Tally = field(default_factory=Tally)
    labelled: int = 0
    claimed: float = 0.0

    def add(
        self, predictions: np.ndarray, chances: np.ndarray | None, labels: np.ndarray | None
    ) -> None:
        """Class indices and probabilities, or values and None. -1 and NaN are passed over."""
        made = np.isfinite(predictions if chances is None else chances).all(1)
        predictions, labels = predictions[made], None if labels is None else labels[made]
        self.rows += len(predictions)
        if chances is None:
            self.predicted = self.predicted + predictions.sum(0, dtype=float)
            if labels is not None:
                errors = np.abs(predictions - labels).mean(1, dtype=float)
                self.labelled += int(np.isfinite(errors).sum())
                self.claimed += float(np.nansum(errors))
            return
        chosen, chances, count = predictions.astype(int), chances[made], chances.shape[1]
        if self.class_weights is not None:
            chances = chances / self.class_weights
            chances /= chances.sum(1, keepdims=True)
        self.predicted = self.predicted + np.bincount(chosen, minlength=count)
        self.confidence += float(chances.max(1).sum(dtype=float))
        self.expected.add(chances, chosen, chances, self.positive)
        if labels is not None and (known := labels >= 0).any():
            truth = labels[known, None] == np.arange(count + 1)  # The last is a class it lacks.
            self.measured.add(
                chances[known], chosen[known], truth.astype(np.float32), self.positive
            )
            self.labelled += int(known.sum())
            self.claimed += float(chances[known, chosen[known]].sum(dtype=float))

    def scores(self) -> dict[str, float]:
        """Against the labels, if there are any."""
        if self.labelled and not self.measured.rows:
            return {"mae": self.claimed / self.labelled}
        return self.measured.scores()
