"""A batch of new rows for a deployed model, kept as the sums that its diagnosis needs.

A batch here is a unit of monitoring, such as a file or a month. It can be added a piece at a time.
It is compared with the *fit's target*, which is the data that the model was adapted to. The numbers
of a row that are *watched* for drift are its prediction and, depending on the kind of data, its
input columns and projections of its embedding.
"""

from ckb_lightning.evaluation.column_tally import ColumnTally
from ckb_lightning.evaluation.diagnoses import diagnose_batch
from ckb_lightning.evaluation.drift import Drift
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.evaluation.reference import Reference
from ckb_lightning.labelling.diagnosis import Diagnosis


class BatchSummary:
    """The sums over some new rows.

    For each piece, the caller adds its length to ``rows``, its predictions to ``outcomes``, and its
    watched numbers to ``watched``.

    Attributes:
        reference: The summary of the fit's data, which must have a profile of its target.
        outcomes: The counts of the predictions, and their scores against any labels.
        watched: The counts of the watched numbers, over the rows that gave a prediction.
        rows: How many rows there are, with or without a prediction.
    """

    def __init__(self, reference: Reference, outcomes: Outcomes) -> None:
        assert reference.target is not None
        self.reference = reference
        self.outcomes = outcomes
        self.watched = ColumnTally(reference.columns, reference.target)
        self.rows = 0

    def diagnose(self, drift: Drift) -> Diagnosis:
        """Return what accuracy or error to expect of the rows, given the drift of ``watched``."""
        return diagnose_batch(self.outcomes, self.watched.profile, self.reference, drift)
