"""Choose the shipped config that suits a table: that for images, for texts or for features.

A *shipped config* is a file of default settings that comes with the package. The choice has to
agree with what ``tables.from_frame`` makes of the table, which goes by all of its cells. The first
rows serve only to spare a large table of numbers from being read twice.
"""

from pathlib import Path

import pandas as pd

from ckb_lightning.readers import dates, sheets
from ckb_lightning.readers.column_roles import (
    find_image_column,
    find_text_column,
    split_inputs_and_labels,
)
from ckb_lightning.readers.header import non_numeric_columns
from ckb_lightning.readers.id_columns import id_columns
from ckb_lightning.readers.numbers import is_number
from ckb_lightning.readers.one_table import rows_of_part
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.tables import PREVIEW_ROWS, read_frame


def config_for_table(path: Path, options: ReadOptions) -> str:
    """Return "images", "texts", or "features" for any other table."""
    first_inputs, _ = split_inputs_and_labels(path, _read_first_rows(path, options), options)
    if _are_several_columns_of_numbers(first_inputs):
        return "features"

    frame = read_frame(path, options)
    inputs, label_columns = split_inputs_and_labels(path, frame, options)
    positions = rows_of_part(path, frame[label_columns], options)
    if positions is not None:
        inputs = inputs.iloc[positions]

    if find_image_column(inputs, options):
        return "images"
    if find_text_column(inputs, options):
        return "texts"
    return "features"


def _read_first_rows(path: Path, options: ReadOptions) -> pd.DataFrame:
    """Return the start of a table, without reading the rest of a large file."""
    if sheets.is_parquet(path):
        for piece in sheets.read_parquet_pieces(path, options):
            return piece
    return read_frame(path, options, n_rows=PREVIEW_ROWS)


def _are_several_columns_of_numbers(inputs: pd.DataFrame) -> bool:
    """Return whether some rows show numbers or dates in every column, and in two that are no ids.

    A table of texts has only one input, and a column of images' paths holds no numbers. A column
    that is blank in these rows could still be anything.
    """
    if inputs.isna().all().any():
        return False
    for name in non_numeric_columns(inputs):
        cells = inputs[name].dropna()[:PREVIEW_ROWS]
        if not any(map(is_number, cells)) and not dates.looks_like_dates(cells):
            return False
    return inputs.shape[1] - len(id_columns(inputs)) > 1
