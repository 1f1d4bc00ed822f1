"""Workbooks and Parquet files as tables."""

from pathlib import Path

import numpy as np
import pandas as pd

from ckb_lightning.errors import InputError, first_line, listing, require, suggestion
from ckb_lightning.files import check_archive, check_expanded_size
from ckb_lightning.readers.domain import ReadOptions
from ckb_lightning.readers.text import tidy


def sheet_as_text(path: Path, options: ReadOptions, rows: int | None) -> str:
    """With commas and decimal points, so that titles and padding are found as in a CSV file."""
    require("openpyxl", "formats", "A workbook")
    check_archive(path)
    try:
        with pd.ExcelFile(path, engine="openpyxl") as book:
            names = list(map(str, book.sheet_names))
            name = options.sheet or names[0]
            if name not in names:
                raise InputError(
                    f"{path} has no sheet '{name}'{suggestion(name, names)}. Set --data.sheet or "
                    f"--data.target_sheet to one of {listing(names, 10)}."
                )
            most = rows and rows + 200
            cells = book.parse(name, header=None, dtype=object, na_filter=False, nrows=most)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} is damaged or is not a workbook ({first_line(error)}). Save it again."
        ) from error
    if cells.empty:
        raise InputError(f"The sheet '{name}' of {path} is empty. Name one with --data.sheet.")
    if len(names) > 1:
        options.notes.append(f"the sheet '{name}' of {len(names)} (--data.sheet)")
    return cells.to_csv(header=False, index=False, lineterminator="\n")


def read_parquet(path: Path) -> pd.DataFrame:
    parquet = require("pyarrow.parquet", "formats", "A Parquet file")
    try:
        file = parquet.ParquetFile(path)
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        cells = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
        check_expanded_size(path, max(8 * cells, sum(g.total_byte_size for g in groups)))
        frame = file.read().to_pandas(ignore_metadata=True)
        saved_index = [name for name in frame if name.startswith("__index_level_")]
        return plain_frame(path, frame.drop(columns=saved_index))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} is damaged or is not a Parquet table ({first_line(error)}). Save it again."
        ) from error


def plain_frame(name: object, frame: pd.DataFrame) -> pd.DataFrame:
    """With text for names, rows numbered from 0, and a column of embeddings spread out."""
    if frame.empty:
        raise InputError(f"{name} has no rows. Export it again with its data.")
    frame = frame.reset_index(drop=True).set_axis([tidy(str(c)) for c in frame.columns], axis=1)
    if not any(isinstance(cell, np.ndarray) for cell in frame.iloc[0]):
        return frame
    parts = [
        pd.DataFrame(np.stack(cells)).add_prefix(f"{column}_")
        if isinstance(cells.iloc[0], np.ndarray)
        else cells
        for column, cells in frame.items()
    ]
    return pd.concat(parts, axis=1)
