"""A batch of new rows for a deployed model, kept as the sums that its diagnosis needs.

A batch here is a unit of monitoring, such as a file or a month. It can be added a piece at a time.
It is compared with the *fit's target*, which is the data that the model was adapted to. The numbers
of a row that are *watched* for drift are its prediction and, depending on the kind of data, its
input columns and projections of its embedding.
"""

from collections.abc import Collection

import numpy as np

from ckb_lightning.evaluation.diagnoses import diagnose_batch
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.evaluation.reference import Profile, Reference
from ckb_lightning.labelling.diagnosis import Diagnosis


class BatchSummary:
    """The sums over some new rows, to which more rows can be added.

    For each piece, the caller adds its length to ``rows``, adds its predictions to ``outcomes``,
    and passes its watched numbers to ``add_watched_values``.

    Attributes:
        reference: The summary of the fit's data, which the rows are compared with. It has one of
            its ``columns`` for each watched number.
        outcomes: The counts of the predictions, and their scores against any labels.
        profile: How the watched numbers are distributed, over the rows that gave a prediction.
        rows: How many rows there are, with or without a prediction.
    """

    def __init__(self, reference: Reference, outcomes: Outcomes) -> None:
        self.reference = reference
        self.outcomes = outcomes
        # The profile of no rows is all zeros, in the shapes that later rows are added to.
        no_values = np.empty((0, len(reference.columns)))
        self.profile = Profile.from_values(reference.columns, no_values)
        self.rows = 0

    def add_watched_values(self, values: np.ndarray) -> None:
        """Add the watched numbers of n rows to the profile, given as (n, columns)."""
        self.profile += Profile.from_values(self.reference.columns, values)

    def diagnose(self, skipped_columns: Collection[int] = ()) -> Diagnosis:
        """Return how the rows so far differ from the fit's target, and what accuracy to expect.

        The reference must have a profile of the target, which it lacks if that had too few rows.

        Args:
            skipped_columns: The indices of the reference's columns that are not compared, such as
                the month by which the rows were grouped into batches.
        """
        return diagnose_batch(self.outcomes, self.profile, self.reference, skipped_columns)
