"""Rules that recognise a fault in how data was prepared, among the input columns that moved.

There are five faults: a column that is wholly or partly in other units, columns that swapped names,
wild values, more blank cells, and categories that the model never learnt. A column's *shift* is the
largest significant change in the fraction of rows that are below one of its quantiles, in one of
its categories, or blank.

The rules read a ``ProfileChange``, which compares the counts and sums of some ``old`` rows with
those of some ``new`` ones. An *event* is one of those conditions, and ``event_changes`` holds the
significant change in each one's frequency, or 0. A column's ``edges`` are its distinct quantiles,
and a column of categories has none. A *quantity* is a column of numbers, and not of categories. An
``index`` is always that of a column.
"""

from dataclasses import dataclass, field

import numpy as np

from ckb_lightning.core.phrases import format_share
from ckb_lightning.evaluation.changes import ProfileChange
from ckb_lightning.evaluation.columns import Column
from ckb_lightning.evaluation.far_cells import FarCells
from ckb_lightning.evaluation.reference import Profile

#: Some more blanks or new categories are usual in another domain. They are a grave fault only in a
#: column whose shift is above this.
_MAX_USUAL_SHIFT = 0.5

#: Only a column whose shift is above this can have been swapped.
_MIN_SWAP_SHIFT = 0.3
#: A column looks like another if its mean is within this many of the other's deviations.
_SWAP_TOLERANCE = 0.1
#: ``_SWAP_TOLERANCE`` is widened by this many standard errors of the new rows' mean.
_SWAP_STANDARD_ERRORS = 3

#: Zeros are taken for blanks only in a column with at least this many distinct quantiles.
_MIN_EDGES_FOR_ZEROS = 4
#: Zeros are taken for blanks only if they were less than this fraction of the old values.
_MAX_OLD_ZEROS = 0.2
#: Zeros are taken for blanks only if they are more than this fraction of the new values.
_MIN_NEW_ZEROS = 0.8

#: Other units are looked for only in a column with at least this many distinct quantiles.
_MIN_EDGES_FOR_UNITS = 2
#: Other units move the mean logarithm of a column by more than this many of its deviations.
_UNIT_DEVIATIONS = 3
#: A change in size by a factor up to this is not put down to units, however narrow the spread.
_MIN_UNIT_FACTOR = 2
#: A change in size by a factor above this is too large for a column's spread to explain.
_MAX_NATURAL_FACTOR = 8
#: A column whose logarithms have at most this deviation counts as having one value.
_MAX_CONSTANT_LOG_STD = 1e-4


@dataclass
class Faults:
    """The columns that have each fault. A field maps a column's index to a phrase for a message.

    The fields are named as the issue codes that report them. No column has more than one fault.
    """

    other_units: dict[int, str] = field(default_factory=dict)
    swapped_columns: dict[int, str] = field(default_factory=dict)
    wild_values: dict[int, str] = field(default_factory=dict)
    new_gaps: dict[int, str] = field(default_factory=dict)
    new_categories: dict[int, str] = field(default_factory=dict)

    def damaged_columns(self, shifts: np.ndarray) -> set[int]:
        """Return the indices of the columns whose fault is grave, given every column's shift."""
        damaged = {*self.other_units, *self.swapped_columns, *self.wild_values}
        perhaps_usual = (*self.new_gaps, *self.new_categories)
        damaged |= {index for index in perhaps_usual if shifts[index] > _MAX_USUAL_SHIFT}
        return damaged


def find_faults(change: ProfileChange, far_cells: FarCells) -> Faults:
    """Give each input column that moved the first fault whose rule it meets, if any."""
    faults = Faults()
    swaps = _find_swaps(change)
    coded_fractions = far_cells.coded_fractions()
    wild_fractions = far_cells.wild_fractions()

    for index in change.moved_inputs():
        name = f"'{change.columns[index].name}'"
        if index in swaps:
            other_name = change.columns[swaps[index]].name
            faults.swapped_columns[index] = f"{name} looks as '{other_name}' did"
        elif coded_fractions[index] > wild_fractions[index] / 2:
            share = format_share(coded_fractions[index])
            faults.wild_values[index] = f"{name} (a code such as -9999 in {share} of rows)"
        elif evidence := _describe_new_gaps(change, index):
            faults.new_gaps[index] = f"{name} ({evidence})"
        elif evidence := _describe_new_categories(change, index):
            faults.new_categories[index] = f"{name} ({evidence})"
        elif part := far_cells.resized_part(index):
            evidence = f"{_describe_factor(part.factor)} in {part.fraction:.0%} of rows"
            faults.other_units[index] = f"{name} ({evidence})"
        elif evidence := _describe_other_units(change, index):
            faults.other_units[index] = f"{name} ({evidence})"
        elif wild_fractions[index]:
            faults.wild_values[index] = f"{name} ({format_share(wild_fractions[index])} of rows)"
    return faults


def _describe_new_gaps(change: ProfileChange, index: int) -> str | None:
    """Say how much of a column is blank, if that has risen. A *gap* is a blank cell.

    Some programs write 0 for a blank, so a column of few zeros that is now mostly 0 counts too.
    """
    missing = change.missing_event(index)  # The index of the event that the column is blank.
    if change.event_changes[missing] > 0:
        old_frequency = change.old_frequencies[missing]
        new_frequency = change.new_frequencies[missing]
        return f"{new_frequency:.0%} of rows, from {old_frequency:.0%}"

    if len(change.columns[index].edges) < _MIN_EDGES_FOR_ZEROS:
        return None
    old_zeros = _zero_fraction(change.old, index)
    new_zeros = _zero_fraction(change.new, index)
    if old_zeros < _MAX_OLD_ZEROS and new_zeros > _MIN_NEW_ZEROS:
        return f"0 in {new_zeros:.0%} of rows"
    return None


def _zero_fraction(profile: Profile, index: int) -> float:
    """Return the fraction of a column's known values that are 0."""
    n_known = profile.value_moments.counts[index]
    if not n_known:
        return 0.0
    n_nonzero = profile.log_moments.counts[index]  # Only these values have a logarithm.
    return 1 - n_nonzero / n_known


def _describe_new_categories(change: ProfileChange, index: int) -> str | None:
    """Say how many rows have a category that the model never learnt, if that has risen."""
    # ``categories`` is 0 for a quantity. Otherwise it counts the *listed* categories, which the
    # model learnt, and one more for all the rest. A column with only one listed category just names
    # the domain, so a new category there is no fault.
    n_listed = change.columns[index].categories - 1
    if n_listed <= 1:
        return None
    unlisted = change.unlisted_event(index)  # The index of the event for any other category.
    if change.event_changes[unlisted] > 0:
        return f"{change.new_frequencies[unlisted]:.0%} of rows"
    return None


def _describe_other_units(change: ProfileChange, index: int) -> str | None:
    """Say by what factor a column's typical size has changed, if that suggests other units."""
    if len(change.columns[index].edges) < _MIN_EDGES_FOR_UNITS:
        return None
    factor = _unit_factor(change.old, change.new, index)
    if not factor:
        return None
    return _describe_factor(factor)


def _describe_factor(factor: float) -> str:
    if factor > 1:
        return f"about {_round_factor(factor)} times its usual size"
    return f"about 1/{_round_factor(1 / factor)} of its usual size"


def _round_factor(factor: float) -> str:
    """Return a factor with two significant digits, as in "2.5" or "1,000"."""
    rounded = float(f"{factor:.2g}")
    return f"{rounded:,.10g}"


def _unit_factor(old: Profile, new: Profile, index: int) -> float | None:
    """Return a column's new geometric mean over its old, or None if its spread can explain that."""
    # The ``log_moments`` are those of log |value|. With no such values they give NaN, and so None.
    old_log_mean, old_log_std = old.log_moments.of_column(index).mean_and_std()
    new_log_mean, _ = new.log_moments.of_column(index).mean_and_std()
    log_factor = new_log_mean - old_log_mean

    # A column that had only one value marks the domain, as a site's number does, and has no unit.
    is_varied = old_log_std > _MAX_CONSTANT_LOG_STD
    threshold = np.clip(
        _UNIT_DEVIATIONS * old_log_std, np.log(_MIN_UNIT_FACTOR), np.log(_MAX_NATURAL_FACTOR)
    )
    if is_varied and abs(log_factor) > threshold:
        return float(np.exp(log_factor))
    return None


def _find_swaps(change: ProfileChange) -> dict[int, int]:
    """Find the columns that have taken each other's mean and spread, and no third column's.

    Returns:
        For the index of each such column, the index of the column that it now looks like.
    """
    old_mean, old_std = change.old.value_moments.mean_and_std()
    new_mean, new_std = change.new.value_moments.mean_and_std()
    is_quantity = np.array([_is_input_quantity(column) for column in change.columns])
    tolerance = _SWAP_TOLERANCE + _SWAP_STANDARD_ERRORS / change.new.n_rows**0.5

    lookalikes = {}
    is_suspect = is_quantity & (change.shifts > _MIN_SWAP_SHIFT)
    for index in np.flatnonzero(is_suspect).tolist():
        # Compare this column as it is now with every column as it was. The deviations may differ by
        # twice as much as the means.
        mean_differences = np.abs(new_mean[index] - old_mean)
        std_differences = np.abs(new_std[index] - old_std) / 2
        is_alike = np.maximum(mean_differences, std_differences) < tolerance * old_std
        matches = np.flatnonzero(is_quantity & is_alike)
        if len(matches) == 1 and matches[0] != index:
            lookalikes[index] = int(matches[0])
    return _keep_cycles(lookalikes)


def _is_input_quantity(column: Column) -> bool:
    """Return whether a column is an input of numbers, and not one that the model computed."""
    return column.role == "input" and bool(column.edges)


def _keep_cycles(links: dict[int, int]) -> dict[int, int]:
    """Return the links that lie on a cycle, as a → b and b → a do.

    Each pass drops the links that no link leads to, or that lead to no link. A pass that changes
    anything drops at least one, so there are enough passes.
    """
    for _ in range(len(links)):
        ends = set(links.values())
        links = {start: end for start, end in links.items() if start in ends and end in links}
    return links
