"""Small tables, and short ways to read them as a source or a target."""

import numpy as np
import pandas as pd

from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.readers.formats import form_of, read
from ckb_lightning.readers.options import ReadOptions


def all_rows(domain):
    return domain.rows.take(np.arange(len(domain))).numpy()


def small_table(count=60, **columns):
    noise = np.random.default_rng(0).normal(size=count).round(3)
    return pd.DataFrame({**columns, "x": noise, "label": np.resize(["a", "b"], count)})


def write_column(cells, name="table.csv"):
    """A file whose first column, 'v', has these cells."""
    small_table(len(cells), v=cells).to_csv(name, index=False)
    return name


def read_source(data, **options):
    return read(data, ReadOptions(**options))


def read_target(data, of, **options):
    return read(data, ReadOptions(**options).for_model(form_of(of, CLASSIFICATION)))


def first_column(domain):
    """The first column's numbers, or its dates as days."""
    return (domain.rows.array[:, 0].astype(float) + domain.fields[0].offset).tolist()


NOISE = np.random.default_rng(1).normal(size=60)
