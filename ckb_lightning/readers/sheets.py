"""Read the tables whose cells have types of their own: workbooks, Parquet and DataFrames.

Each becomes a DataFrame with text for its column names, as ``tables.from_frame`` takes it. Where
the rows are not simply numbered from 0, the further column ``ITEM_COLUMN`` holds the names by which
a file of predictions refers to them. Such a name is called an *item*.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError, import_optional
from ckb_lightning.core.phrases import did_you_mean, short_list
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers import header
from ckb_lightning.readers.domain import ITEM_COLUMN, refusing_damaged_file
from ckb_lightning.readers.header import no_rows_error
from ckb_lightning.readers.numbers import NUMERIC_KINDS
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.text_files import normalise_text
from ckb_lightning.storage.size_limits import check_archive_size, check_expanded_size

if TYPE_CHECKING:
    import pyarrow
    import pyarrow.parquet

#: The suffixes of Excel workbooks.
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
#: The suffixes of Parquet files.
PARQUET_SUFFIXES = (".parquet", ".pq")
#: About how many cells are in each piece of a Parquet table that is read a piece at a time.
_PIECE_CELLS = 2**21
#: The memory that a cell is taken to need once it is read, which is that of a float64.
_BYTES_PER_CELL = 8

#: The left, top, right and bottom of some merged cells. They count from 1, and include both ends.
_Bounds = tuple[int, int, int, int]


def read_workbook(path: Path, options: ReadOptions, n_rows: int | None) -> pd.DataFrame:
    """Read the cells below the header of one sheet.

    Args:
        path: The workbook.
        options: How to read it. Its ``sheet`` is by default the first that is visible.
        n_rows: For a quick look, how many rows of data are wanted. Somewhat more may be read, and
            merged cells are not filled in. With None, all rows are read.

    Returns:
        The cells, indexed by their row numbers in the sheet, without any empty rows.

    Raises:
        InputError: If the workbook is damaged, or the sheet is absent or holds no table.
    """
    cells, merged_areas = _load_sheet(path, options, n_rows)

    first_rows = cells[: header.SAMPLE_ROWS].to_numpy()
    sample = [_cells_as_text(row) for row in first_rows]
    # ``n_header_rows`` includes any title above the table. ``names`` is empty if it has no header.
    n_header_rows, names = header.find_header(path, sample, options)
    if not names:
        # The names of a model's input columns are used if the sheet has just as many columns.
        # Otherwise the names are "column 1" and so on.
        names = header.default_names(cells.shape[1], options)
    _fill_merged_cells(cells, merged_areas, n_header_rows)

    cells.index += 1  # A spreadsheet counts from 1.
    # This names the columns, drops empty rows, and refuses a last row of totals. It changes its
    # argument in place, and so gets a copy.
    frame = header.apply_header(path, cells.iloc[n_header_rows:].copy(), names)
    frame = frame.infer_objects()  # With the header gone, a column of numbers gets their dtype.

    # If empty rows were dropped, a row's item is its distance from the first row of data, so that
    # the items still count the empty rows between. The last row's number shows whether any were.
    has_dropped_rows = frame.index[-1] - n_header_rows > len(frame)
    if has_dropped_rows:
        items = frame.index - frame.index[0]
        frame = frame.assign(**{ITEM_COLUMN: items})
    return frame


def _load_sheet(
    path: Path, options: ReadOptions, n_rows: int | None
) -> tuple[pd.DataFrame, list[_Bounds]]:
    """Return a sheet's grid of cells, and its merged areas if all its rows are read."""
    import_optional("openpyxl", extra="formats", purpose="A workbook")
    check_archive_size(path)  # A workbook is a zip file, which might expand to fill the memory.

    # openpyxl's quicker ``read_only`` mode does not report merged cells, so only a quick look uses
    # it.
    engine_kwargs = {"read_only": n_rows is not None}
    with (
        refusing_damaged_file(path, kind="a workbook"),
        pd.ExcelFile(path, engine="openpyxl", engine_kwargs=engine_kwargs) as file,
    ):
        sheet = _choose_sheet(path, file, options.sheet)
        n_sheets = len(file.sheet_names)
        # The further rows leave room for a title and the header.
        max_rows = n_rows + header.SAMPLE_ROWS if n_rows else None
        # The cells stay as they are: pandas is to find no header, no dtypes and no words such as
        # "NA".
        cells = pd.read_excel(
            file, sheet, header=None, dtype=object, na_filter=False, nrows=max_rows
        )
        merged_areas = []
        if n_rows is None:
            merged_areas = [area.bounds for area in file.book[sheet].merged_cells.ranges]

    if cells.empty:
        raise InputError(
            f"The sheet '{sheet}' of {path} is empty. Name one with {setting('sheet')}."
        )
    if n_sheets > 1:
        options.notes.append(f"the sheet '{sheet}' of {n_sheets} ({setting('sheet')})")
    return cells, merged_areas


def _choose_sheet(path: Path, file: pd.ExcelFile, requested_sheet: str | None) -> str:
    """Return the name of the sheet that the user asked for, or else of the first visible one."""
    visible = [sheet.title for sheet in file.book.worksheets if sheet.sheet_state == "visible"]
    name = requested_sheet or visible[0]
    if name not in file.sheet_names:
        raise InputError(
            f"{path} has no sheet '{name}'{did_you_mean(name, visible)}. Set {setting('sheet')} "
            f"or {setting('target_sheet')} to one of {short_list(visible, limit=10)}."
        )
    return name


def _cells_as_text(cells: np.ndarray | pd.Index) -> list[str]:
    """Return cells as stripped texts, with one spelling of their accents and spaces."""
    return [normalise_text(str(cell)) for cell in cells]


def _fill_merged_cells(
    cells: pd.DataFrame, merged_areas: list[_Bounds], n_header_rows: int
) -> None:
    """Copy each cell that is merged down several rows of data into all those rows, in place."""
    n_rows, n_columns = cells.shape
    for left, top, _, bottom in merged_areas:
        is_within_data = n_header_rows < top <= n_rows and left <= n_columns
        if is_within_data:
            # The bounds count from 1, so ``top - 1`` is the cell with the value, and the slice
            # holds the cells below it.
            column = left - 1
            cells.iloc[top:bottom, column] = cells.iloc[top - 1, column]


def is_parquet(path: Path) -> bool:
    """Return whether a path is a Parquet file, or a folder of the parts of one table.

    The parts may lie in subfolders such as ``year=2024``. Names that start with "." or "_", such as
    ``_SUCCESS``, are passed over, and any other entry means that the folder is no such table.
    """
    if not path.is_dir():
        return path.suffix.lower() in PARQUET_SUFFIXES

    for entry in path.iterdir():
        is_hidden = entry.name.startswith((".", "_"))
        is_part = entry.suffix in PARQUET_SUFFIXES or "=" in entry.name
        if not is_hidden and not is_part:
            return False
    return any(entry.suffix in PARQUET_SUFFIXES for entry in path.rglob("*"))


def read_parquet(path: Path, options: ReadOptions) -> pd.DataFrame:
    """Read a Parquet file or folder whole, into the form that ``plain_frame`` gives.

    Raises:
        InputError: If it is damaged, has no rows, or would fill the memory.
    """
    parquet = import_optional("pyarrow.parquet", extra="formats", purpose="A Parquet file")
    with refusing_damaged_file(path, kind="a Parquet table"):
        dataset = parquet.ParquetDataset(path)
        check_expanded_size(path, _expanded_size(dataset))
        table = dataset.read()
    if not table.num_rows:
        raise no_rows_error(path)
    return _arrow_to_frame(path, table, options)


def read_parquet_pieces(path: Path, options: ReadOptions) -> Iterator[pd.DataFrame]:
    """Yield what ``read_parquet`` returns a piece at a time, with the rows numbered through."""
    arrow = import_optional("pyarrow", extra="formats", purpose="A Parquet file")
    parquet = import_optional("pyarrow.parquet", extra="formats", purpose="A Parquet file")
    n_rows_read = 0
    with refusing_damaged_file(path, kind="a Parquet table"):
        dataset = parquet.ParquetDataset(path)
        for batch in _record_batches(dataset):
            table = arrow.Table.from_batches([batch], dataset.schema)
            frame = _arrow_to_frame(path, table, options)
            yield frame.set_axis(frame.index + n_rows_read)
            n_rows_read += len(frame)


def _expanded_size(dataset: "pyarrow.parquet.ParquetDataset") -> int:
    """Estimate from its metadata how many bytes a Parquet table takes once it is read."""
    n_cells = 0
    n_bytes = 0
    for fragment in dataset.fragments:
        metadata = fragment.metadata
        for group_index in range(metadata.num_row_groups):
            group = metadata.row_group(group_index)
            n_cells += sum(group.column(index).num_values for index in range(group.num_columns))
            n_bytes += group.total_byte_size
    return max(_BYTES_PER_CELL * n_cells, n_bytes)


def _record_batches(dataset: "pyarrow.parquet.ParquetDataset") -> Iterator["pyarrow.RecordBatch"]:
    """Yield a Parquet table's rows in batches of about ``_PIECE_CELLS``, none of them empty."""
    batch_size = max(_PIECE_CELLS // len(dataset.schema), 1)
    for fragment in dataset.fragments:
        # A fragment is one file. Reading only one batch ahead keeps little of it in memory.
        for batch in fragment.to_batches(dataset.schema, batch_size=batch_size, batch_readahead=1):
            if batch.num_rows:
                yield batch


def _arrow_to_frame(path: Path, table: "pyarrow.Table", options: ReadOptions) -> pd.DataFrame:
    """Convert an Arrow table, with a column for each member of a struct."""
    with refusing_damaged_file(path, kind="a Parquet table"):
        frame = table.flatten().to_pandas()

    # Arrow restores pandas' categorical dtype only for text. Categories that are numbers need that
    # dtype too, or they would be read as amounts.
    pandas_metadata = table.schema.pandas_metadata or {}
    for column in pandas_metadata.get("columns", []):
        name = column["name"]
        if column["pandas_type"] == "categorical" and name in frame:
            frame[name] = frame[name].astype("category")
    return plain_frame(path, frame, options)


def plain_frame(
    name: object, frame: pd.DataFrame, options: ReadOptions | None = None
) -> pd.DataFrame:
    """Bring any DataFrame into the form that ``tables.from_frame`` takes.

    Args:
        name: How messages refer to the table, usually its path.
        frame: The table, which is not changed.
        options: They name the columns that the user or a model asks for. A level of the index with
            such a name becomes a column. With None, no level does.

    Returns:
        The table with text for its column names and with its rows numbered from 0. Any other index
        without repeats becomes the column ``ITEM_COLUMN``, and so names the rows. A column of lists
        of numbers, such as embeddings, becomes a column for each position in the lists.

    Raises:
        InputError: If the lists in a column differ in length.
    """
    index = frame.index
    column_names = _cells_as_text(frame.columns)
    frame = frame.reset_index(drop=True).set_axis(column_names, axis=1)

    requested_columns = options.named_columns() if options else set()
    for level in index.names:
        level_name = str(level)
        if level_name.casefold() in requested_columns and level_name not in frame:
            frame[level_name] = index.get_level_values(level)

    if index.is_unique and not index.equals(frame.index):
        items = [str(item) for item in index]
        frame = frame.assign(**{ITEM_COLUMN: items})

    # Only a column of Python objects can hold lists.
    may_hold_lists = any(pd.api.types.is_object_dtype(dtype) for dtype in frame.dtypes)
    if not may_hold_lists:
        return frame
    columns = [_expand_lists(name, cells) for _, cells in frame.items()]
    return pd.concat(columns, axis=1)


def _expand_lists(table_name: object, cells: pd.Series) -> pd.Series | pd.DataFrame:
    """Spread a column of lists of numbers over several columns, and turn other containers to text.

    The first cell that is not missing decides. A column that holds no containers is left as it is.
    """
    present_cells = cells.dropna()
    if present_cells.empty:
        return cells
    first_cell = present_cells.iloc[0]
    if not isinstance(first_cell, np.ndarray | list | dict | set):
        return cells
    if np.asarray(first_cell).dtype.kind not in NUMERIC_KINDS:
        return cells.map(str, na_action="ignore")

    if present_cells.map(np.shape).nunique() > 1:
        raise InputError(
            f"The lists in the column '{cells.name}' of {table_name} differ in length. Pad them, "
            "or remove the column."
        )
    numbers = np.stack(present_cells.tolist()).reshape(len(present_cells), -1)
    columns = pd.DataFrame(numbers, present_cells.index).reindex(cells.index)
    return columns.add_prefix(f"{cells.name}_")
