"""A batch of new rows, kept as the sums that its diagnosis needs."""

from collections.abc import Collection

import numpy as np

from ckb_lightning.evaluation.diagnoses import diagnose_batch
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.evaluation.reference import Profile, Reference
from ckb_lightning.labelling.diagnosis import Diagnosis


class BatchSummary:
    """The sums over some new rows, to which more can be added.

    Attributes:
        reference: The fit's, which the rows are compared with.
        outcomes: The predictions, and what any labels show of them.
        profile: The watched numbers of the rows that gave a prediction.
        rows: How many rows there are, with or without a prediction.
    """

    def __init__(self, reference: Reference, outcomes: Outcomes) -> None:
        self.reference, self.outcomes = reference, outcomes
        self.profile = Profile.of(reference.columns, np.empty((0, len(reference.columns))))
        self.rows = 0

    def watch(self, values: np.ndarray) -> None:
        """Add rows of ``columns.watched`` to the profile."""
        self.profile += Profile.of(self.reference.columns, values)

    def diagnose(self, skipped_columns: Collection[int] = ()) -> Diagnosis:
        return diagnose_batch(self.outcomes, self.profile, self.reference, skipped_columns)
