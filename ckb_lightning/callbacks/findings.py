"""What a finished fit shows."""

from dataclasses import dataclass, field

import numpy as np

from ckb_lightning.monitoring.outcomes import Outcomes
from ckb_lightning.schema import Schema


@dataclass
class Findings:
    """Class arrays hold indices, with -1 for none. Regression arrays hold (n, k) values.

    Attributes:
        schema: The model's classes or outputs.
        scores: The final scores, by their logged names.
        history: The (step, value) pairs of each logged name.
        predictions: For each target row.
        confidence: For each target row, in classification.
        source_labels: Of the source's training rows.
        target_labels: For each target row, if it has labels.
        snapshots: A sample of both domains "before" and "after" adaptation: its ``features``,
            ``labels`` (true for the source, predicted for the target) and ``is_target``.
        strange: Target rows that fit no class of the source, perhaps of a sample.
        chances: The probability of the class to find for each target row, if there is one.
        outcomes: The sums over the predictions.
    """

    schema: Schema
    scores: dict[str, float]
    history: dict[str, list[list[float]]]
    predictions: np.ndarray
    confidence: np.ndarray | None
    source_labels: np.ndarray
    target_labels: np.ndarray | None
    snapshots: dict[str, dict[str, np.ndarray]]
    strange: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    chances: np.ndarray | None = None
    outcomes: Outcomes = field(default_factory=Outcomes)

    def shares(self, labels: np.ndarray) -> np.ndarray:
        counts = np.bincount(labels[labels >= 0].astype(int), minlength=len(self.schema.outputs))
        return counts / max(counts.sum(), 1)
