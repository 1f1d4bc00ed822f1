"""Real tables with the troubles of ordinary work: drift in time, repeated people and bad cells.

The troubles are made from the raw tables of ``raw_tables.py``, except for the drift, which is real.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from common.domains import LabelledDomain, SourceAndTarget

TableDomain = LabelledDomain[pd.DataFrame]

#: The column that names each row's person.
PERSON = "person"
#: Each domain has this many people, or as many as half of the table allows.
N_PEOPLE = 300
#: The fewest and the most rows of a person.
VISITS = (5, 10)
#: A column counts as a measurement if it has more values than this.
MAX_LEVELS = 10
#: In the kind "noise", each measurement varies between visits by this fraction of its deviation.
VISIT_NOISE = 0.1

#: How each kind of damage changes a column's cells, given the column's standard deviation.
DAMAGES = {
    "gap code": lambda cells, _: np.full(len(cells), -9999.0),
    "spike": lambda cells, deviation: cells + 15 * deviation,
    "times 1000": lambda cells, _: cells * 1000,
    "times 2.54": lambda cells, _: cells * 2.54,
}


def bike_quarter(data: Path, quarter: int) -> SourceAndTarget[pd.DataFrame]:
    """Return the hourly bike rentals before a quarter as the source, and it as the target.

    The quarters count from 0, over two years. The two columns that add up to the label are dropped.
    """
    table = pd.read_csv(data / "tables/bike_hours.csv").drop(columns=["casual", "registered"])
    dates = pd.to_datetime(table.dteday).dt
    quarters = (4 * (dates.year - dates.year.min()) + dates.quarter - 1).to_numpy()
    counts = table.pop("cnt").to_numpy(float)
    whole = LabelledDomain(table, counts)
    return SourceAndTarget(select(whole, quarters < quarter), select(whole, quarters == quarter))


def select(domain: TableDomain, rows: np.ndarray) -> TableDomain:
    """Return the rows at some positions, or those that a mask marks, numbered from 0."""
    return LabelledDomain(domain.inputs.iloc[rows].reset_index(drop=True), domain.labels[rows])


def random_halves(domain: TableDomain, rng: np.random.Generator) -> SourceAndTarget[pd.DataFrame]:
    """Return two random halves of one domain, between which there is no shift."""
    first, second = np.array_split(rng.permutation(domain.n_rows), 2)
    return SourceAndTarget(select(domain, first), select(domain, second))


def measurements(table: pd.DataFrame) -> list[str]:
    """Return the names of the columns of numbers that have many values."""
    return [name for name in table.select_dtypes("number") if table[name].nunique() > MAX_LEVELS]


def repeat_people(domain: TableDomain, kind: str, rng: np.random.Generator) -> TableDomain:
    """Take each of the first rows for a person, and give that person several visits with one label.

    In the kind "noise", every measurement varies a little between visits. In the kind "redrawn",
    every third is drawn anew for each visit, and the others stay.
    """
    n_people = min(N_PEOPLE, domain.n_rows)
    n_visits = rng.integers(*VISITS, size=n_people, endpoint=True)
    people = rng.permutation(np.repeat(np.arange(n_people), n_visits))
    visits = select(domain, people)

    table = visits.inputs
    for index, name in enumerate(measurements(domain.inputs)):
        if kind == "noise":
            table[name] += rng.normal(0, VISIT_NOISE * table[name].std(), len(table))
        elif index % 3 == 0:
            table[name] = rng.permutation(table[name].to_numpy())
    return LabelledDomain(table.assign(**{PERSON: people}), visits.labels)


def damage(table: pd.DataFrame, column: str, kind: str, rows: np.ndarray) -> pd.DataFrame:
    """Return a copy of a table in which one column's cells are damaged in some rows."""
    cells = table[column].to_numpy(float, copy=True)
    cells[rows] = DAMAGES[kind](cells[rows], np.nanstd(cells))
    return table.assign(**{column: cells})
