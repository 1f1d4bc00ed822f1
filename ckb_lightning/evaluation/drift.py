"""Whether some rows differ from earlier ones, in which columns, and how much harm that may do.

Both sets of rows come as a ``Profile``, which counts how many rows are below each quantile of a
column, in each of its categories, or blank. A column's *shift* is the largest significant change in
any such fraction of the rows, from 0 to 1. A column is *damaged* if a grave fault in the data, such
as other units, seems to be the cause. A column's *importance* is how much of the model's reliance
on the input columns falls to it. The importances sum to 1.

After the inputs, the columns may include *projections* of a row's embedding on fixed random axes.
The last column is always the model's prediction. Both of those kinds have the importance 0.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ckb_lightning.core.errors import Issue
from ckb_lightning.core.phrases import short_list
from ckb_lightning.evaluation.changes import FALSE_ALARM_RATE, ProfileChange
from ckb_lightning.evaluation.columns import Column
from ckb_lightning.evaluation.far_cells import FarCells
from ckb_lightning.evaluation.faults import Faults, find_faults
from ckb_lightning.evaluation.reference import Profile, Reference

#: Above this ``Drift.damage``, a model's probabilities no longer tell what to expect.
MAX_TOLERATED_DAMAGE = 0.05
#: New blanks in over this fraction of the rows are shown to the user as damage.
_MANY_GAPS = 0.2
#: Up to this ``Drift.novelty``, the rows count as of a kind that the model knows.
_MAX_FAMILIAR_NOVELTY = 0.1
#: The fraction of the predictions that may be corrupted is this many times ``Drift.damage``.
_CORRUPTION_PER_DAMAGE = 2
#: In the list of columns that moved, a damaged one ranks as if it were this many times as
#: important, because its values have lost their meaning even if its shift is modest.
_DAMAGED_RANK_FACTOR = 3
#: A column in other units does this many times the damage, as values far outside their range can
#: swamp the other columns.
_OTHER_UNITS_DAMAGE_FACTOR = 5

#: The message for each fault, by its issue code, which is also its field in ``Faults``.
_ADVICE = {
    "other_units": (
        "These columns may be in other units than in {old_name}: {columns}. Check their units."
    ),
    "swapped_columns": "Columns may have swapped names: {columns} in {old_name}. Check the header.",
    "wild_values": (
        "These columns have values far outside anything in {old_name}: {columns}. Correct them, or "
        "blank them if they stand for a gap."
    ),
    "new_gaps": (
        "These columns are blank more often than in {old_name}: {columns}. Check how the file was "
        "made."
    ),
    "new_categories": (
        "These columns have categories that the model never learnt: {columns}. If they are new "
        "spellings, change them back."
    ),
}


@dataclass
class Drift:
    """How some new rows differ from earlier ones. The defaults mean that nothing has moved.

    Attributes:
        kind: ``"none"`` if nothing moved, ``"class_shares"`` if another mix of the same classes
            explains all that moved and no column has a fault, and otherwise ``"inputs"``.
        max_shift: The largest shift of any column, from 0 to 1.
        columns: The shift of each input column that moved, by name, with those that matter most
            first.
        issues: A message for each kind of fault that some columns seem to have.
        damaged_columns: The names of those that are damaged or have many new blanks, in that order.
        damage: The sum of the damaged columns' shifts, weighted by importance, and capped at 1. A
            column in other units counts several times.
        novelty: The fraction of the rows that lie where the earlier rows hardly did, as a mean over
            the columns by importance. A season moves a column far, and has little novelty if the
            earlier rows covered a year. The projections' mean shift counts if it is larger. It is
            0 if class shares explain the drift.
        is_novel: Whether so many rows are of a new kind that the earlier ones say little of them.
            An embedding has no known range, so any move of its projections counts.
    """

    kind: Literal["none", "class_shares", "inputs"] = "none"
    max_shift: float = 0.0
    columns: dict[str, float] = field(default_factory=dict)
    issues: list[Issue] = field(default_factory=list)
    damaged_columns: list[str] = field(default_factory=list)
    damage: float = 0.0
    novelty: float = 0.0
    is_novel: bool = False

    @property
    def is_damaged(self) -> bool:
        """Whether the damage is so great that the model's probabilities cannot be trusted."""
        return self.damage > MAX_TOLERATED_DAMAGE

    def corrupted_fraction(self, n_classes: int) -> float:
        """Return the fraction of a classifier's predictions that the damage may make wrong.

        The model's confidence cannot tell this, as damage often makes a model surer.
        """
        affected = min(_CORRUPTION_PER_DAMAGE * self.damage, 1)
        error_rate_of_guessing = 1 - 1 / n_classes
        return affected * error_rate_of_guessing


def detect_drift(
    columns: Sequence[Column],
    old: Profile,
    new: Profile,
    old_name: str,
    skipped_columns: Collection[int] = (),
    far_cells: FarCells | None = None,
    false_alarm_rate: float = FALSE_ALARM_RATE,
) -> Drift:
    """Find how the rows of a new profile differ from those of an old one.

    Args:
        columns: The columns that both profiles count.
        old: The profile of the earlier rows.
        new: The profile of the later rows.
        old_name: What messages call the earlier rows, such as "the source".
        skipped_columns: The indices of the columns that are not compared.
        far_cells: The later rows' cells that lie far outside the old ones, if they were counted.
        false_alarm_rate: The chance of finding a drift where there is none.

    Returns:
        The drift, whose kind is ``"none"`` if nothing moved or either profile has no rows.
    """
    if not (old.n_rows and new.n_rows):
        return Drift()
    change = ProfileChange(columns, old, new, skipped_columns, false_alarm_rate)
    far_cells = far_cells or FarCells(columns, old)
    # Wild cells do harm even if they are too few to move a quantile.
    wild_fractions = far_cells.wild_fractions() * change.is_column_compared
    change.shifts = np.maximum(change.shifts, wild_fractions)
    if not change.shifts.any():
        return Drift()

    faults = find_faults(change, far_cells)
    # Blanks and new categories count as damage only if the column's shift is large.
    damaged = faults.damaged_columns(change.shifts)
    ranked_inputs = _rank_moved_inputs(change, damaged)
    many_gaps = {index for index in faults.new_gaps if change.shifts[index] > _MANY_GAPS}
    to_mend = damaged | many_gaps
    drift = Drift(
        max_shift=float(change.shifts.max()),
        columns={columns[index].name: float(change.shifts[index]) for index in ranked_inputs},
        issues=_fault_issues(faults, ranked_inputs, old_name),
        damaged_columns=[columns[index].name for index in ranked_inputs if index in to_mend],
        damage=_total_damage(change, faults, damaged),
    )

    if not drift.issues and change.is_explained_by_class_shares():
        drift.kind = "class_shares"
    else:
        drift.kind = "inputs"
        of_inputs = float(change.novel_fractions() @ [column.importance for column in columns])
        of_projections = _mean_projection_shift(change)
        drift.novelty = max(of_inputs, of_projections)
        drift.is_novel = of_inputs > _MAX_FAMILIAR_NOVELTY or of_projections > 0
    return drift


def drift_from_source(reference: Reference, later: Profile | None = None) -> Drift | None:
    """Return how a fit's target, or else some ``later`` rows, differ from its labelled source.

    It is None if the checkpoint's ``reference`` lacks a profile that is needed, because the fit had
    no source or a domain had too few rows.
    """
    new = later or reference.target
    if reference.source is None or new is None:
        return None
    # The model was trained on the source's rows, so its predictions for them are not comparable.
    prediction_column = len(reference.columns) - 1
    return detect_drift(
        reference.columns,
        old=reference.source,
        new=new,
        old_name="the source",
        skipped_columns=[prediction_column],
    )


def _rank_moved_inputs(change: ProfileChange, damaged: set[int]) -> list[int]:
    """Return the moved inputs' indices, by falling shift times importance. Damage ranks higher."""

    def priority(index: int) -> tuple[float, float]:
        importance = change.columns[index].importance
        if index in damaged:
            importance *= _DAMAGED_RANK_FACTOR
        shift = change.shifts[index]
        return shift * importance, shift  # The shift breaks ties, as when importances are 0.

    return sorted(change.moved_inputs(), key=priority, reverse=True)


def _fault_issues(faults: Faults, ranked_inputs: list[int], old_name: str) -> list[Issue]:
    """Return an issue for each kind of fault that occurs. It lists the columns by their rank."""
    issues = []
    for code, advice in _ADVICE.items():
        phrases = getattr(faults, code)  # A phrase for each column with that fault, by its index.
        if not phrases:
            continue
        columns = short_list(phrases[index] for index in ranked_inputs if index in phrases)
        issues.append(Issue(code, advice.format(columns=columns, old_name=old_name)))
    return issues


def _total_damage(change: ProfileChange, faults: Faults, damaged: set[int]) -> float:
    """Return ``Drift.damage``, given the indices of the damaged columns."""
    damages = []
    for index in damaged:
        damage = float(change.shifts[index]) * change.columns[index].importance
        if index in faults.other_units:
            damage *= _OTHER_UNITS_DAMAGE_FACTOR
        damages.append(damage)
    return min(sum(damages), 1.0)


def _mean_projection_shift(change: ProfileChange) -> float:
    is_projection = np.array([column.role == "projection" for column in change.columns])
    if not is_projection.any():
        return 0.0
    return float(change.shifts[is_projection].mean())
