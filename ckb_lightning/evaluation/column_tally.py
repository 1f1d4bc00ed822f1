"""All that is counted of later rows' columns, so that they can be compared with a fit's target.

``ckb monitor`` and the check within ``ckb predict`` both count with a ``ColumnTally``. A ``Column``
is one watched number of a row, such as an input or the prediction.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ckb_lightning.evaluation.changes import FALSE_ALARM_RATE
from ckb_lightning.evaluation.columns import Column
from ckb_lightning.evaluation.drift import Drift, detect_drift
from ckb_lightning.evaluation.far_cells import FarCells
from ckb_lightning.evaluation.reference import Profile
from ckb_lightning.evaluation.relatedness import Grouping, RowSample

#: What messages call the rows that later ones are compared with.
FIT_TARGET = "the fit's target"


class ColumnTally:
    """Counts later rows a piece at a time, in bounded memory. Add them all before anything else.

    Args:
        columns: The watched columns.
        old: The profile of the fit's target, for those columns.
    """

    def __init__(self, columns: Sequence[Column], old: Profile) -> None:
        self.columns = columns
        self.old = old
        # The profile of no rows is all zeros, in the shapes that later rows are added to.
        self._counts = Profile.from_values(columns, np.empty((0, len(columns))))
        self._far_cells = FarCells(columns, old)
        self._sample = RowSample(columns)

    def add(self, values: np.ndarray, grouping: Grouping) -> None:
        """Count the watched numbers of n rows, (n, columns)."""
        self._counts += Profile.from_values(self.columns, values)
        self._far_cells.add(values)
        self._sample.add(values, grouping)

    @cached_property
    def profile(self) -> Profile:
        """The profile of all the rows, with their relatedness."""
        return replace(self._counts, relatedness=self._sample.relatedness())

    def drift(
        self, skipped_columns: Collection[int] = (), false_alarm_rate: float = FALSE_ALARM_RATE
    ) -> Drift:
        """Return how the rows differ from the fit's target. ``detect_drift`` has the arguments."""
        return detect_drift(
            self.columns,
            self.old,
            self.profile,
            FIT_TARGET,
            skipped_columns,
            self._far_cells,
            false_alarm_rate,
        )
