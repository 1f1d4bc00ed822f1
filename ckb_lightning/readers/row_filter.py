"""Keep only some rows of a target's table, such as the months that ``ckb monitor`` has named."""

from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.batch_names import BatchNamer, Period, name_periods
from ckb_lightning.readers.options import ReadOptions


def filter_rows(
    path: Path, frame: pd.DataFrame, positions: np.ndarray | None, options: ReadOptions
) -> np.ndarray | None:
    """Return the positions of the rows whose ``filter_column`` has one of the ``filter_values``.

    A date has each period that it falls in as a value, such as "2024-03" and "2024-Q1".

    Args:
        path: The table's file, for messages.
        frame: The table's cells.
        positions: The rows to choose among, or None for all. With no filter, they are returned.
        options: The filter, and how to read dates.

    Raises:
        InputError: If the table lacks the column, or no row has one of the values.
    """
    if options.filter_column is None:
        return positions
    if positions is None:
        positions = np.arange(len(frame))
    rows = frame.iloc[positions]

    namer = BatchNamer(options.filter_column, None, options, setting("filter_column"))
    own_names, days = namer.name_rows(rows, str(path))
    names = [own_names]
    if not np.isnan(days).all():
        names += [name_periods(days, period) for period in get_args(Period)]

    absent = set(options.filter_values) - set(np.concatenate(names))
    if absent:
        raise InputError(
            f"No row of {path} has {short_list(sorted(absent))} in '{options.filter_column}'. Set "
            f"{setting('filter_values')} to some of {short_list(sorted(set(own_names)))}."
        )
    return positions[np.isin(names, options.filter_values).any(0)]
