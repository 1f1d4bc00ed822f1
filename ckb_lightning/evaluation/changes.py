"""The statistical tests behind drift: which events changed, and whether class shares explain it.

An *event* is a yes-or-no question about one column of a row, such as "at most the median". A
``Profile`` counts the events over some rows, and an event's *frequency* is the fraction of the rows
that have it. A column's *shift* is the largest significant change in any of its frequencies.

A column is an input, a projection of the row's embedding, or the prediction. *Class shares* are how
common each class is: if only they change, the rows of each class still look as they did.
"""

from collections.abc import Collection, Sequence

import numpy as np
from scipy.optimize import nnls
from scipy.stats import norm

from ckb_lightning.evaluation.columns import Column
from ckb_lightning.evaluation.reference import Profile

#: The chance of any false alarm in one comparison. It is divided among all the events.
_FALSE_ALARM_RATE = 0.02
#: With many rows, even a tiny change is beyond chance. So a frequency also has to move by this many
#: of its event's standard deviations, which is Cohen's "small" effect.
_MIN_EFFECT_SIZE = 0.2
#: A frequency has to move by more than this fraction of all rows, however many rows there are.
_MIN_CHANGE = 0.03

#: Class shares are fitted only if there are at least this many events for each class.
_MIN_EVENTS_PER_CLASS = 4
#: The weight of the equation that makes the fitted class shares add up to 1.
_SUM_TO_ONE_WEIGHT = 100
#: The fitted shares may leave this fraction of the frequencies' squared change unexplained, on top
#: of what chance would leave.
_MAX_UNEXPLAINED = 0.1


class ProfileChange:
    """The significant differences between the profiles of some old rows and some new ones.

    Args:
        columns: The columns whose events both profiles count.
        old: The profile of the earlier rows, which are counted by class. It must not be empty, and
            nor may any of its classes.
        new: The profile of the later rows. It must not be empty.
        skipped_columns: The indices of the columns that are not compared. Their shift is 0.

    Attributes:
        old_frequencies: Each event's frequency in the old rows, (events,).
        new_frequencies: Each event's frequency in the new rows, (events,).
        event_changes: The new frequency minus the old where that is significant, and 0 elsewhere.
        shifts: The size of each column's largest significant change, from 0 to 1, (columns,).
    """

    def __init__(
        self,
        columns: Sequence[Column],
        old: Profile,
        new: Profile,
        skipped_columns: Collection[int] = (),
    ) -> None:
        self.columns = columns
        self.old = old
        self.new = new
        self.old_frequencies = old.frequencies()
        self.new_frequencies = new.frequencies()

        # The events of all columns lie side by side. Column i has ``offsets[i]:offsets[i + 1]``.
        events_per_column = [column.n_events for column in columns]
        self._offsets = np.cumsum([0, *events_per_column])
        is_column_compared = [index not in skipped_columns for index in range(len(columns))]
        self._is_compared = np.repeat(is_column_compared, events_per_column)

        changes = _significant_changes(
            self.old_frequencies, self.new_frequencies, old.n_rows, new.n_rows
        )
        self.event_changes = self._is_compared * changes
        # ``reduceat`` takes the maximum within each column's stretch of events.
        self.shifts = np.maximum.reduceat(np.abs(self.event_changes), self._offsets[:-1])

    def moved_inputs(self) -> list[int]:
        """Return the indices of the input columns that have a shift, in rising order."""
        moved = np.flatnonzero(self.shifts).tolist()
        return [index for index in moved if self.columns[index].role == "input"]

    def missing_event(self, column_index: int) -> int:
        """Return the index of the event that a column's value is missing, which is its last."""
        return self._offsets[column_index + 1] - 1

    def unlisted_event(self, column_index: int) -> int:
        """Return the index of the event that an input's category is one that the model lacks.

        Only a column of categories has that event, just before the one for a missing value.
        """
        return self.missing_event(column_index) - 1

    def is_explained_by_class_shares(self) -> bool:
        """Return whether the old classes, mixed in other shares, give the new frequencies.

        It is False with only one class, as in regression, or with too few events to fit the shares.
        """
        class_counts = self.old.rows  # The number of old rows in each class, (classes,).
        max_classes = self._is_compared.sum() / _MIN_EVENTS_PER_CLASS
        if not 1 < len(class_counts) <= max_classes:
            return False

        old_counts = self.old.events[:, self._is_compared]  # (classes, compared events)
        class_frequencies = old_counts / class_counts[:, None]
        new_frequencies = self.new_frequencies[self._is_compared]
        shares = _best_class_shares(class_frequencies, new_frequencies)
        mixed_frequencies = shares @ class_frequencies
        # The mixture is as uncertain as a plain sample of ``n_mixed`` rows would be.
        n_mixed = 1 / (shares**2 / class_counts).sum()
        n_new = self.new.n_rows

        # The last line tests each event against the mixture, which a small sample passes too
        # easily. So the mixture first has to explain most of the total squared change.
        old_frequencies = old_counts.sum(0) / self.old.n_rows
        total_change = np.square(new_frequencies - old_frequencies).sum()
        unexplained = np.square(new_frequencies - mixed_frequencies).sum()
        variances = mixed_frequencies * (1 - mixed_frequencies)
        by_chance = variances.sum() * (1 / n_mixed + 1 / n_new)
        explains_most = unexplained < by_chance + _MAX_UNEXPLAINED * total_change
        if not explains_most:
            return False
        return not _significant_changes(mixed_frequencies, new_frequencies, n_mixed, n_new).any()


def _significant_changes(
    old_frequencies: np.ndarray, new_frequencies: np.ndarray, n_old: float, n_new: float
) -> np.ndarray:
    """Return each frequency's change, or 0 where it is small or could be chance.

    This is a two-sided z-test of two proportions, with Bonferroni's correction.
    """
    changes = new_frequencies - old_frequencies

    # The variance is the greatest that any frequency between the two has, which keeps the test
    # valid for rare events and few rows. As p (1 - p) peaks at 0.5, that frequency is 0.5 clipped
    # to their range.
    lower = np.minimum(old_frequencies, new_frequencies)
    upper = np.maximum(old_frequencies, new_frequencies)
    nearest_to_half = np.clip(0.5, lower, upper)
    variances = nearest_to_half * (1 - nearest_to_half)
    deviations = np.sqrt(variances.clip(0))  # A computed frequency can be just above 1.

    critical_z = norm.isf(_FALSE_ALARM_RATE / 2 / len(changes))
    effect_by_chance = critical_z * np.sqrt(1 / n_old + 1 / n_new)
    min_effect = max(effect_by_chance, _MIN_EFFECT_SIZE)
    thresholds = np.maximum(min_effect * deviations, _MIN_CHANGE)
    is_significant = np.abs(changes) > thresholds
    return changes * is_significant


def _best_class_shares(class_frequencies: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Return the class shares whose mixture is nearest ``frequencies``, by least squares.

    Args:
        class_frequencies: Each event's frequency within each class, (classes, events).
        frequencies: The frequencies to reproduce, (events,).
    """
    # One more equation, with a large weight, makes the shares add up to 1.
    sum_to_one = np.full(len(class_frequencies), _SUM_TO_ONE_WEIGHT)
    coefficients = np.vstack([class_frequencies.T, sum_to_one])
    shares, _ = nnls(coefficients, np.append(frequencies, _SUM_TO_ONE_WEIGHT))
    return shares
