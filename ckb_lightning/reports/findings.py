"""What a finished fit shows."""

from dataclasses import dataclass, field

import numpy as np

from ckb_lightning.advice.assessment import Training
from ckb_lightning.core.schema import Schema
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.prediction.predictor import Predictor

#: A sample of both domains: its ``features``, its ``labels`` (true for the source and predicted for
#: the target), and ``is_target``.
Snapshot = dict[str, np.ndarray]


@dataclass
class FitRecord:
    """What a fit has noted on the way, for its report.

    Attributes:
        training: How it trained.
        is_adapted_once: Whether no Trainer ran.
        history: The (step, value) pairs of each logged name.
        before: A snapshot from before adapting, if one was taken.
        previous: A model to compare the fitted one with, such as that which it started from.
        thorough: Whether the report may pass further rows through the model to judge it.
    """

    training: Training
    history: dict[str, list[list[float]]] = field(default_factory=dict)
    before: Snapshot | None = None
    previous: Predictor | None = None
    thorough: bool = True
    is_adapted_once: bool = False


@dataclass
class Findings:
    """Class arrays hold indices, with -1 for none. Regression arrays hold (n, k) values.

    Attributes:
        schema: The model's classes or outputs.
        history: The (step, value) pairs of each logged name.
        outcomes: The sums over the target's predictions.
        is_adapted_once: Whether no Trainer ran, so that there are no curves.
        scores: The final scores, by their logged names.
        predictions: For each target row.
        confidence: For each target row, in classification.
        source_labels: Of the source's training rows.
        target_labels: For each target row, if it has labels.
        snapshots: Both domains "before" and "after" adaptation.
        strange: Target rows that fit no class of the source, perhaps of a sample.
    """

    schema: Schema
    history: dict[str, list[list[float]]]
    outcomes: Outcomes
    is_adapted_once: bool = False
    scores: dict[str, float] = field(default_factory=dict)
    predictions: np.ndarray = field(default_factory=lambda: np.empty(0))
    confidence: np.ndarray | None = None
    source_labels: np.ndarray = field(default_factory=lambda: np.empty(0))
    target_labels: np.ndarray | None = None
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
    strange: np.ndarray = field(default_factory=lambda: np.empty(0, int))

    def shares(self, labels: np.ndarray) -> np.ndarray:
        """Return each class's share of some labels."""
        counts = np.bincount(labels[labels >= 0].astype(int), minlength=len(self.schema.outputs))
        return counts / max(counts.sum(), 1)
