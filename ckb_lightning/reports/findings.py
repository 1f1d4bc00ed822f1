"""The raw material of a fit's report: its predictions, and the labels to compare them with.

``fit.write_report`` gathers the ``Findings`` while it writes ``predictions.csv``. The pictures, the
page and the metrics for Weights & Biases are drawn from them.
"""

from dataclasses import dataclass, field

import numpy as np

from ckb_lightning.advice.fit_record import FitRecord, Snapshot
from ckb_lightning.core.schema import Schema
from ckb_lightning.evaluation.outcomes import Outcomes


@dataclass
class Findings:
    """What a finished fit shows.

    Predictions and labels are class indices (rows,) with -1 for none, or in regression values
    (rows, outputs) with NaN for none. With the user's own loaders nothing is predicted, and the
    defaults stay.

    Attributes:
        schema: The model's task, and the names of its classes or outputs.
        record: What the fit noted while it ran, such as its logged losses and scores.
        outcomes: The sums over the target's predictions, and over any labels that score them.
        predictions: The prediction of each target row.
        confidence: The probability of each target row's predicted class. A regression has none.
        source_labels: The labels of the source's training rows. With no source, they are made up
            from the class counts that the model recalls, if it has any.
        own_target_labels: The label that the target's file holds for each row, or None if it has no
            labels. They only score the model, so a row that was trained on has none here.
        snapshots: A sample of both domains as the model sees it "after" adapting, and perhaps
            "before". They are taken only if pictures are drawn.
    """

    schema: Schema
    record: FitRecord
    outcomes: Outcomes
    predictions: np.ndarray = field(default_factory=lambda: np.empty(0))
    confidence: np.ndarray | None = None
    source_labels: np.ndarray = field(default_factory=lambda: np.empty(0))
    own_target_labels: np.ndarray | None = None
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
