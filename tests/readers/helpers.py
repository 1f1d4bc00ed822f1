"""Small tables, and short ways to read them as a source or a target."""

import numpy as np
import pandas as pd

from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.readers.formats import read
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.schemas import input_schema


def all_rows(domain):
    """Return all of a domain's rows as an array."""
    return domain.rows.take(np.arange(len(domain))).numpy()


def small_table(count=60, **columns):
    """Return a table of the given columns, a column ``x`` of noise, and alternating labels."""
    noise = np.random.default_rng(0).normal(size=count).round(3)
    return pd.DataFrame({**columns, "x": noise, "label": np.resize(["a", "b"], count)})


def write_column(cells, name="table.csv"):
    """Write a ``small_table`` whose first column, ``v``, has these cells, and return its name."""
    small_table(len(cells), v=cells).to_csv(name, index=False)
    return name


def read_source(data, **options):
    """Read a path or an object as a source."""
    return read(data, ReadOptions(**options))


def read_target(data, of, **options):
    """Read a path or an object as the target of the source domain ``of``."""
    return read(data, ReadOptions(**options).for_model(input_schema(of, CLASSIFICATION)))


def first_column(domain):
    """Return the numbers in a domain's first column, or its dates as days."""
    return (domain.rows.array[:, 0].astype(float) + domain.fields[0].offset).tolist()


NOISE = np.random.default_rng(1).normal(size=60)
