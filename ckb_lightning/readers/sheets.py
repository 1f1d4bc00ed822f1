"""Workbooks, Parquet and DataFrames: the tables whose cells have types of their own."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError, listing, require, suggestion
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers import header
from ckb_lightning.readers.domain import ITEMS, reading
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.text_files import tidy
from ckb_lightning.storage.files import check_archive, check_expanded_size

WORKBOOKS, PARQUET = (".xlsx", ".xlsm"), (".parquet", ".pq")
_PIECE_CELLS = 2**21


def read_workbook(path: Path, options: ReadOptions, rows: int | None) -> pd.DataFrame:
    """One sheet's cells under the header, indexed by their row number."""
    require("openpyxl", "formats", "A workbook")
    check_archive(path)
    # Merged cells are known only if the whole workbook is loaded.
    loading = {"engine": "openpyxl", "engine_kwargs": {"read_only": rows is not None}}
    with reading(path, "a workbook"), pd.ExcelFile(path, **loading) as file:
        visible = [sheet.title for sheet in file.book.worksheets if sheet.sheet_state == "visible"]
        name = options.sheet or visible[0]
        if name not in file.sheet_names:
            raise InputError(
                f"{path} has no sheet '{name}'{suggestion(name, visible)}. Set {setting('sheet')} "
                "or "
                f"{setting('target_sheet')} to one of {listing(visible, 10)}."
            )
        most = rows and rows + header.SAMPLE_ROWS
        cells = pd.read_excel(file, name, header=None, dtype=object, na_filter=False, nrows=most)
        merged = [] if rows else [area.bounds for area in file.book[name].merged_cells.ranges]
    if cells.empty:
        raise InputError(
            f"The sheet '{name}' of {path} is empty. Name one with {setting('sheet')}."
        )
    if len(file.sheet_names) > 1:
        options.notes.append(f"the sheet '{name}' of {len(file.sheet_names)} ({setting('sheet')})")
    sample = [[tidy(str(cell)) for cell in row] for row in cells[: header.SAMPLE_ROWS].to_numpy()]
    start, names = header.find_header(path, sample, options)
    for left, top, _, bottom in merged:
        if start < top <= len(cells) and left <= cells.shape[1]:
            cells.iloc[top:bottom, left - 1] = cells.iloc[top - 1, left - 1]
    cells.index += 1
    names = names or header.default_names(cells.shape[1], options)
    frame = header.named_table(path, cells.iloc[start:].copy(), names).infer_objects()
    if frame.index[-1] - start > len(frame):
        frame = frame.assign(**{ITEMS: frame.index - frame.index[0]})
    return frame


def is_parquet(path: Path) -> bool:
    """A file, or a folder of parts, which may lie in subfolders such as ``year=2024``."""
    if not path.is_dir():
        return path.suffix.lower() in PARQUET
    entries = (entry for entry in path.iterdir() if not entry.name.startswith((".", "_")))
    only_parts = all(entry.suffix in PARQUET or "=" in entry.name for entry in entries)
    return only_parts and any(entry.suffix in PARQUET for entry in path.rglob("*"))


def read_parquet(path: Path, options: ReadOptions) -> pd.DataFrame:
    parquet = require("pyarrow.parquet", "formats", "A Parquet file")
    with reading(path, "a Parquet table"):
        dataset = parquet.ParquetDataset(path)
        parts = [fragment.metadata for fragment in dataset.fragments]
        groups = [part.row_group(i) for part in parts for i in range(part.num_row_groups)]
        cells = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
        check_expanded_size(path, max(8 * cells, sum(g.total_byte_size for g in groups)))
        table = dataset.read()
    if not table.num_rows:
        raise InputError(f"{path} has no rows. Export it again with its data.")
    return _arrow_frame(path, table, options)


def parquet_pieces(path: Path, options: ReadOptions) -> Iterator[pd.DataFrame]:
    arrow, parquet = (
        require(x, "formats", "A Parquet file") for x in ("pyarrow", "pyarrow.parquet")
    )
    done = 0
    with reading(path, "a Parquet table"):
        dataset = parquet.ParquetDataset(path)
        size = max(_PIECE_CELLS // len(dataset.schema), 1)
        for part in dataset.fragments:
            batches = part.to_batches(dataset.schema, batch_size=size, batch_readahead=1)
            for batch in (batch for batch in batches if batch.num_rows):
                frame = _arrow_frame(
                    path, arrow.Table.from_batches([batch], dataset.schema), options
                )
                yield frame.set_axis(frame.index + done)
                done += len(frame)


def _arrow_frame(path: Path, table: Any, options: ReadOptions) -> pd.DataFrame:
    with reading(path, "a Parquet table"):
        frame = table.flatten().to_pandas()
    # Arrow restores only the categories that are text.
    for column in (table.schema.pandas_metadata or {}).get("columns", []):
        if column["pandas_type"] == "categorical" and column["name"] in frame:
            frame[column["name"]] = frame[column["name"]].astype("category")
    return plain_frame(path, frame, options)


def plain_frame(
    name: object, frame: pd.DataFrame, options: ReadOptions | None = None
) -> pd.DataFrame:
    """With text for names, rows numbered from 0, and columns of embeddings spread out.

    An index of its own becomes the column ``ITEMS``, and so names the rows. An index that
    ``options`` names as a column becomes that column too.
    """
    index, wanted = frame.index, options.named_columns() if options else set()
    frame = frame.reset_index(drop=True).set_axis([tidy(str(c)) for c in frame.columns], axis=1)
    for level in index.names:
        if str(level).casefold() in wanted and str(level) not in frame:
            frame[str(level)] = index.get_level_values(level)
    if index.is_unique and not index.equals(frame.index):
        frame = frame.assign(**{ITEMS: list(map(str, index))})
    if not any(pd.api.types.is_object_dtype(dtype) for dtype in frame.dtypes):
        return frame
    return pd.concat([_spread(name, cells) for _, cells in frame.items()], axis=1)


def _spread(name: object, cells: pd.Series) -> pd.Series | pd.DataFrame:
    """Lists of numbers, all of one length, as a column for each. Other containers as text."""
    given = cells.dropna()
    if given.empty or not isinstance(given.iloc[0], np.ndarray | list | dict | set):
        return cells
    if np.asarray(given.iloc[0]).dtype.kind not in "fiub":
        return cells.map(str, na_action="ignore")
    if given.map(np.shape).nunique() > 1:
        raise InputError(
            f"The lists in the column '{cells.name}' of {name} differ in length. Pad them, or "
            "remove the column."
        )
    numbers = np.stack(given.tolist()).reshape(len(given), -1)
    return pd.DataFrame(numbers, given.index).reindex(cells.index).add_prefix(f"{cells.name}_")
