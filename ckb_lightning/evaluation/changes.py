"""The statistical tests behind drift: which events changed, and whether class shares explain it.

An *event* is a yes-or-no question about one column of a row, such as "at most the median". A
``Profile`` counts the events over some rows, and an event's *frequency* is the fraction of the rows
that have it. A column's *shift* is the largest significant change in any of its frequencies. For
categories it may instead be the *total change*: the fraction of the rows that would have to change
their category. That finds a change which is spread thinly over many of them.

A column is an input, a projection of the row's embedding, or the prediction. *Class shares* are how
common each class is: if only they change, the rows of each class still look as they did.
"""

from collections.abc import Collection, Sequence

import numpy as np
from scipy.optimize import nnls
from scipy.stats import norm

from ckb_lightning.evaluation.columns import Column
from ckb_lightning.evaluation.reference import Profile
from ckb_lightning.labelling.intervals import MEAN_NORMAL_ERROR

#: The chance of any false alarm in one comparison. It is divided among all the events.
FALSE_ALARM_RATE = 0.02
#: With many rows, even a tiny change is beyond chance. So a frequency also has to move by this many
#: of its event's standard deviations, which is Cohen's "small" effect.
_MIN_EFFECT_SIZE = 0.2
#: A frequency has to move by more than this fraction of all rows, however many rows there are.
_MIN_CHANGE = 0.03

#: A category or a tail counts as rare if at most this fraction of the old rows were in it.
_RARE_FREQUENCY = 0.025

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
        false_alarm_rate: The chance of finding any change where there is none.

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
        false_alarm_rate: float = FALSE_ALARM_RATE,
    ) -> None:
        self.columns = columns
        self.old = old
        self.new = new
        self.old_frequencies = old.frequencies()
        self.new_frequencies = new.frequencies()

        # The events of all columns lie side by side. Column i has ``offsets[i]:offsets[i + 1]``.
        events_per_column = [column.n_events for column in columns]
        self._offsets = np.cumsum([0, *events_per_column])
        self.is_column_compared = ~np.isin(np.arange(len(columns)), list(skipped_columns))
        self._is_compared = np.repeat(self.is_column_compared, events_per_column)
        # The tests are two-sided, with Bonferroni's correction.
        self._critical_z = norm.isf(false_alarm_rate / 2 / self._offsets[-1])

        self.event_changes, self.shifts = self._test(self.old_frequencies, old.independent_rows())

    def moved_inputs(self) -> list[int]:
        """Return the indices of the input columns that have a shift, in rising order."""
        moved = np.flatnonzero(self.shifts).tolist()
        return [index for index in moved if self.columns[index].role == "input"]

    def novel_fractions(self) -> np.ndarray:
        """Return for each column that moved the share of new rows that lie where few old ones did.

        That is beyond its outer quantiles, or in a category or a blank that was rare.
        """
        fractions = np.zeros(len(self.columns))
        for index in self.moved_inputs():
            events = slice(*self._offsets[index : index + 2])
            shares = np.array([self.old_frequencies[events], self.new_frequencies[events]])
            if not self.columns[index].categories:
                # The events "at most this edge" also give the shares above each edge.
                up_to, blank = shares[:, :-1], shares[:, -1:]
                above = 1 - blank - up_to
                parts = [_widest_rare_tail(up_to), _widest_rare_tail(above), blank]
                shares = np.hstack(parts)
            old, new = shares
            fractions[index] = max((new - old)[old <= _RARE_FREQUENCY].sum(), 0)
        return fractions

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

        compared = self._is_compared
        class_frequencies = self.old.events / class_counts[:, None]  # (classes, events)
        shares = _best_class_shares(class_frequencies[:, compared], self.new_frequencies[compared])
        mixed_frequencies = shares @ class_frequencies
        # The mixture is as uncertain as a plain sample of this many of the old rows would be.
        n_mixed = self.old.independent_rows(1 / (shares**2 / class_counts).sum())

        # The last line tests each event against the mixture, which a small sample passes too
        # easily. So the mixture first has to explain most of the total squared change.
        total_change = np.square(self.new_frequencies - self.old_frequencies)[compared].sum()
        unexplained = np.square(self.new_frequencies - mixed_frequencies)[compared].sum()
        variances = mixed_frequencies * (1 - mixed_frequencies) * self._noise_by_event(n_mixed)
        if unexplained >= variances[compared].sum() + _MAX_UNEXPLAINED * total_change:
            return False
        _, shifts = self._test(mixed_frequencies, n_mixed)
        return not shifts.any()

    def _test(self, frequencies: np.ndarray, n_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ``event_changes`` and the ``shifts`` of the new rows, from some frequencies.

        ``n_rows`` is the number of independent rows that those rest on, for each column.
        """
        noise = self._noise_by_event(n_rows)
        min_effects = np.maximum(self._critical_z * np.sqrt(noise), _MIN_EFFECT_SIZE)
        changes = _significant_changes(frequencies, self.new_frequencies, min_effects)
        # ``reduceat`` takes the maximum within each column's stretch of events.
        shifts = np.maximum.reduceat(np.abs(changes), self._offsets[:-1])

        for index, column in enumerate(self.columns):
            if column.categories:
                events = slice(*self._offsets[index : index + 2])
                total = _total_change(
                    frequencies[events], self.new_frequencies[events], noise[events]
                )
                # By chance, a total change varies at most as much as an event that half of the rows
                # have. That event's standard deviation is 1/2.
                if total > min_effects[events.start] / 2:
                    shifts[index] = max(shifts[index], total)
        return changes * self._is_compared, shifts * self.is_column_compared

    def _noise_by_event(self, n_old_rows: np.ndarray) -> np.ndarray:
        """Return the variance of each frequency's change by chance, over that of its event."""
        noise = 1 / n_old_rows + 1 / self.new.independent_rows()
        return np.repeat(noise, np.diff(self._offsets))


def _significant_changes(
    old_frequencies: np.ndarray, new_frequencies: np.ndarray, min_effects: np.ndarray
) -> np.ndarray:
    """Return each frequency's change, or 0 if it is under ``min_effects`` standard deviations."""
    changes = new_frequencies - old_frequencies

    # The variance is the greatest that any frequency between the two has, which keeps the test
    # valid for rare events and few rows. As p (1 - p) peaks at 0.5, that frequency is 0.5 clipped
    # to their range.
    lower = np.minimum(old_frequencies, new_frequencies)
    upper = np.maximum(old_frequencies, new_frequencies)
    nearest_to_half = np.clip(0.5, lower, upper)
    variances = nearest_to_half * (1 - nearest_to_half)
    deviations = np.sqrt(variances.clip(0))  # A computed frequency can be just above 1.

    is_significant = np.abs(changes) > np.maximum(min_effects * deviations, _MIN_CHANGE)
    return changes * is_significant


def _widest_rare_tail(tails: np.ndarray) -> np.ndarray:
    """Return the widest of nested tails that was rare, from old and new frequencies (2, tails)."""
    return (tails * (tails[0] <= _RARE_FREQUENCY)).max(1, keepdims=True, initial=0)


def _total_change(old: np.ndarray, new: np.ndarray, noise: np.ndarray) -> float:
    """Return the total variation between two sets of categories' frequencies, less its chance part.

    ``noise`` is the variance of each change by chance, over the variance of its event.
    """
    typical = np.maximum(old, (old + new) / 2).clip(0, 1)
    by_chance = MEAN_NORMAL_ERROR * np.sqrt(typical * (1 - typical) * noise)
    return float((np.abs(new - old) - by_chance).sum() / 2)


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
