"""Batches of a raw table for a monitor to judge: sound ones, other domains, and damaged ones.

A model has been fitted with half of a target. That half is the *reference*, which a monitor
compares each batch with. The batches come from the other half, or from all of the target if that
half is too small.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from common.awkward_tables import PERSON, VISIT_NOISE, TableDomain, measurements
from common.raw_tables import TableShift, list_shifts, load_shift

#: The most rows in a batch that is from another domain, or is damaged.
DRIFTED_BATCH_SIZE = 500
#: The rows in a batch of repeated subjects.
SOUND_BATCH_SIZE = 200
#: The most rows in a reference of repeated subjects.
REFERENCE_SIZE = 2000
#: A numeric column is only damaged if the batch has more distinct values in it than this.
FEW_DISTINCT_VALUES = 5
#: A rescaled column is multiplied by one of these, at random.
RESCALING_FACTORS = (0.001, 2.54, 12)
#: The fractions of a batch's rows that are damaged.
DAMAGED_FRACTIONS = (1.0, 0.4)
#: How the rows of a subject differ: by a little noise in each measurement, by every third
#: measurement being drawn anew, or not at all.
REPETITIONS = ("noise", "redrawn", "copies")

OTHER_DOMAIN = "Alarms on another domain"


class Batch(NamedTuple):
    """Some rows to monitor.

    Attributes:
        figure: The name of the reported rate that this batch counts in.
        rows: The batch's rows.
        labels: Their labels, if the estimate is to be scored on them.
        damaged_column: The column that the monitor should name, if one was damaged.
    """

    figure: str
    rows: pd.DataFrame
    labels: np.ndarray | None = None
    damaged_column: str | None = None


def sample_rows(table: pd.DataFrame, max_rows: int, rng: np.random.Generator) -> pd.DataFrame:
    return table.sample(min(max_rows, len(table)), random_state=rng)


def repeat_subjects(
    table: pd.DataFrame,
    n_rows: int,
    visits: int,
    kind: str,
    whole: pd.DataFrame,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Take random rows of a table for subjects, and return several rows of each, shuffled.

    The column ``PERSON`` names them. ``whole`` is the domain, which sets the noise and the draws.
    """
    subjects = sample_rows(table, n_rows // visits, rng)
    people = rng.permutation(np.repeat(np.arange(len(subjects)), visits))
    rows = subjects.iloc[people].reset_index(drop=True)
    for index, name in enumerate(measurements(whole)):
        if kind == "noise":
            rows[name] += rng.normal(0, VISIT_NOISE * whole[name].std(), len(rows))
        elif kind == "redrawn" and index % 3 == 0:
            rows[name] = rng.choice(whole[name].to_numpy(), len(rows))
    return rows.assign(**{PERSON: people})


def other_domain_batches(
    folder: Path, shift: TableShift, count: int, rng: np.random.Generator
) -> Iterator[Batch]:
    """Yield labelled batches of each domain in the table's pairs, except the fit's target."""
    domain_names = set()
    for listed in list_shifts(folder):
        if listed.table == shift.table:
            domain_names |= {listed.source, listed.target}

    for name in sorted(domain_names - {shift.target}):
        domain = load_shift(folder, shift._replace(target=name)).target
        for _ in range(count):
            rows = sample_rows(domain.inputs, DRIFTED_BATCH_SIZE, rng)
            yield Batch(OTHER_DOMAIN, rows, domain.labels[rows.index])


def damaged_batches(
    unseen_inputs: pd.DataFrame, source: TableDomain, n_columns: int, rng: np.random.Generator
) -> Iterator[Batch]:
    """Yield copies of one batch of the target, with a column rescaled, blanked or swapped.

    The damaged columns are the numeric ones that correlate most with the source's label.
    """
    rows = sample_rows(unseen_inputs, DRIFTED_BATCH_SIZE, rng)
    numeric_columns = source.inputs.select_dtypes("number").columns
    candidates = [name for name in numeric_columns if rows[name].nunique() > FEW_DISTINCT_VALUES]
    labels = pd.Series(source.labels, source.inputs.index).astype(float)
    correlations = source.inputs[candidates].corrwith(labels, method="spearman").abs()

    for column in correlations.nlargest(n_columns).index:
        partner = rng.choice([name for name in candidates if name != column])
        factor = rng.choice(RESCALING_FACTORS)
        cells, partner_cells = rows[column].astype(float), rows[partner].astype(float)
        for fraction in DAMAGED_FRACTIONS:
            is_hit = np.arange(len(rows)) < fraction * len(rows)  # The rows are in a random order.
            changes = {
                "rescaled": {column: cells.mask(is_hit, cells * factor)},
                "blanked": {column: cells.mask(is_hit)},
                "swapped": {
                    column: cells.mask(is_hit, partner_cells),
                    partner: partner_cells.mask(is_hit, cells),
                },
            }
            for damage, new_columns in changes.items():
                figure = f"Named first or second: {damage} in {fraction:.0%} of the rows"
                yield Batch(figure, rows.assign(**new_columns), damaged_column=column)
