"""A table's columns as numbers. How to encode each is learnt from the source, as plain data."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import listing, warn
from ckb_lightning.core.privacy import FEWEST_SHARING, shared_median
from ckb_lightning.core.schema import Field
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers import dates, numbers
from ckb_lightning.readers.labels import class_key
from ckb_lightning.readers.numbers import is_missing, refuse_cell, to_numbers
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.text_files import tidy
from ckb_lightning.storage.files import check_dense_size

MOST_CATEGORIES = 100
#: A column is no use if its commonest categories hold a smaller share of the rows.
_LEAST_COVERED = 0.05
#: Rows of no listed category are worth a warning from this multiple of their share in the source.
_MORE_THAN_POOLED = 2


def learn(name: Path, frame: pd.DataFrame, options: ReadOptions) -> tuple[list[Field], np.ndarray]:
    """A field for each usable column, and what ``encode`` makes of them."""
    forced, fields = {column.casefold() for column in options.categorical_columns}, []
    for column, dtype in frame.dtypes.items():
        if column.casefold() in forced:
            fields.append(_category(frame[column], options))
        elif dtype.kind in "fiub":
            fields.append(Field(column, "number", unit=""))
        elif field := _of_text(name, frame[column], options):
            fields.append(field)
    if unlisted := [x.name for x in fields if x.kind == "category" and not any(x.categories)]:
        options.notes.append(
            f"dropped, as no category has {FEWEST_SHARING} rows or more: {listing(unlisted)}"
        )
        fields = [field for field in fields if field.name not in unlisted]
    values = _values(name, frame, fields, options)
    scalar = [field for field in fields if field.kind != "category"]
    empty = np.isnan(values[0])
    empty[empty] = np.isnan(values[:, empty]).all(0)
    if empty.any():
        gone = [field.name for field, flag in zip(scalar, empty, strict=True) if flag]
        options.notes.append(f"dropped, as they are empty: {listing(gone)}")
        fields, values = [f for f in fields if f.name not in gone], values[:, ~empty]
    if not fields:
        return [], values
    _learn_scalars([field for field in fields if field.kind != "category"], values)
    return fields, _assemble(name, frame, fields, values, options)


def encode(
    name: Path, frame: pd.DataFrame, options: ReadOptions
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """By ``options.fields``, whose columns the frame has. ``Domain.gaps`` come with it."""
    values = _values(name, frame, options.fields, options)
    scalar = [field.name for field in options.fields if field.kind != "category"]
    gaps = dict(zip(scalar, np.isnan(values).T, strict=True))
    gaps |= {x.name: frame[x.name].isna().to_numpy() for x in options.fields if x.categories}
    numbers = _assemble(name, frame, options.fields, values, options)
    return numbers, {column: rows.copy() for column, rows in gaps.items() if rows.any()}


def column_names(fields: Sequence[Field]) -> list[str]:
    """Of the encoded columns, in order."""
    return [name for field in fields for name in field.columns]


def unscaled(fields: Sequence[Field]) -> list[bool]:
    """The encoded columns that lie within ±1 already. Scaling would blow up a rare category."""
    flags = []
    for field in fields:
        first = field.kind == "number" or field.parts[:1] == ["days"]
        flags += [place > 0 or not first for place in range(len(field.columns))]
    return flags


def is_prose(cells: pd.Series) -> bool:
    """Whether a column's first cells mostly differ, and have three words or Asian characters."""
    cells = cells[:50].dropna()
    several_words = [len(re.findall(r"\s+|[\u0e00-\ud7ff]", str(cell))) >= 2 for cell in cells]
    free = 2 * sum(several_words) > len(cells) and 2 * cells.nunique() > len(cells)
    return free and not dates.looks_like_dates(cells) and not _looks_numeric(cells)


def _of_text(name: Path, cells: pd.Series, options: ReadOptions) -> Field | None:
    """The field of a column that is not typed as numbers. An id or free text has none."""
    column, given = str(cells.name), cells[~is_missing(cells, options.missing_values)]
    stated = isinstance(cells.dtype, pd.CategoricalDtype)
    if not stated and dates.looks_like_dates(given):
        first = dates.day_comes_first(f"{name}, column '{column}'", given, options.dayfirst)
        if first is not None:
            order = "day" if first else "month"
            options.notes.append(f"'{column}' has the {order} first ({setting('dayfirst')})")
        zone = dates.zone_of(given.iloc[0])
        return Field(column, "date", dayfirst=first, unit=zone, first_year=dates.FIRST_YEAR)
    if not stated and _looks_numeric(given):
        unit = next(filter(None, numbers.units_of(given)), "")
        return Field(column, "number", unit=str(unit))
    counts = cells.value_counts(dropna=False)
    covered = counts.iloc[:MOST_CATEGORIES].sum() / len(cells)
    if np.count_nonzero(counts) > max(len(cells) / 2, 20) or covered < _LEAST_COVERED:
        message = f"'{column}' in {name} has too many different texts, like an id, and is dropped."
        if not options.tabular:
            message += f" To learn from the texts, name it with {setting('text_column')}."
        warn(message)
        options.notes.append(f"'{column}' is dropped as an id or free text")
        return None
    return _category(cells, options)


def _looks_numeric(cells: pd.Series) -> bool:
    """Whether half of the cells are numbers, and the others are slips and not levels or codes."""
    counts = cells.value_counts()
    sample = counts.iloc[:: max(len(counts) // 2000, 1)]
    words = sample[[not numbers.is_number(cell) for cell in sample.index]]
    if words.empty:
        return True
    levels = len(counts) <= 20 and words.max() >= 3
    codes = words.sum() > 1 and all(re.fullmatch(r"[A-Z]+\d[\d.]*", str(x)) for x in words.index)
    ids = len(words) > max(sample.sum() / 10, 10)
    return 2 * words.sum() <= sample.sum() and not (levels or codes or ids)


def _category(cells: pd.Series, options: ReadOptions) -> Field:
    """Spellings that differ in letter case are one category, unless two of them are common.

    Rare categories are not listed, as they could name a person. They all count as "none of these".
    """
    codes, keys = _categories(cells)
    spellings = pd.Series(np.bincount(codes % len(keys))).groupby(keys).sum()
    folded = spellings.index.map(str.lower)  # Arrow has other rules for İ and Σ.
    common = (spellings >= 5) & (spellings >= 0.05 * spellings.groupby(folded).transform("sum"))
    distinct = common.groupby(folded).transform("sum") > 1
    counts = spellings.groupby(np.where(common & distinct, spellings.index, folded)).sum()
    is_shared = (counts >= FEWEST_SHARING) | (counts.index == "")
    if is_shared.sum() > MOST_CATEGORIES:
        options.notes.append(f"'{cells.name}' keeps its {MOST_CATEGORIES} commonest categories")
    elif is_shared.any() and not is_shared.all():
        options.notes.append(
            f"'{cells.name}' pools {(~is_shared).sum():,} categories of under {FEWEST_SHARING} rows"
        )
    kept = counts[is_shared].nlargest(MOST_CATEGORIES, keep="last")
    pooled_share = float(1 - kept.sum() / len(cells))
    return Field(
        str(cells.name), "category", categories=sorted(kept.index), pooled_share=pooled_share
    )


def _categories(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's position among some keys. A missing cell has the last key, ""."""
    codes, distinct = pd.factorize(cells)
    keys = [class_key(tidy(str(cell))) for cell in distinct]
    return codes, np.array([*keys, ""] if (codes < 0).any() else keys, dtype=object)


def _values(
    name: Path, frame: pd.DataFrame, fields: Sequence[Field], options: ReadOptions
) -> np.ndarray:
    """The numbers, and the dates as days, with NaN for a missing cell."""
    scalar = [field for field in fields if field.kind != "category"]
    if len(scalar) < frame.shape[1]:
        frame = frame[[field.name for field in scalar]]
    numeric = np.array([field.kind == "number" for field in scalar], dtype=bool)
    if numeric.all():
        values = to_numbers(name, frame, options.decimal, options.notes)
    else:
        values = np.full(frame.shape, np.nan)
        values[:, numeric] = to_numbers(name, frame.loc[:, numeric], options.decimal, options.notes)
    usable = np.einsum("ij,ij->j", values, values) < numbers.LARGEST**2
    for place, (field, dtype) in enumerate(zip(scalar, frame.dtypes, strict=True)):
        plain = usable[place] and dtype.kind in "fiub" and field.unit != "%"
        if plain and not options.missing_values:
            continue
        cells, column = frame.iloc[:, place], values[:, place]
        given = ~numbers.is_code(column, options.missing_values)
        given &= ~is_missing(cells, options.missing_values)
        column[~given] = np.nan
        if field.kind == "date":
            column[given] = _days(name, cells[given], field, options)
        elif field.unit is not None:
            column[given] = _in_one_unit(name, cells[given], column[given], field, options)
        bad = given & ~(np.abs(column) < numbers.LARGEST)
        remedy = (
            f"Correct it or leave it blank, or name the column in {setting('categorical_columns')} "
            f"or {setting('exclude_columns')}."
        )
        refuse_cell(name, cells, bad, f"is not a usable {field.kind}", remedy)
    return values


def _days(name: Path, cells: pd.Series, field: Field, options: ReadOptions) -> np.ndarray:
    assumed = field.dayfirst if options.dayfirst is None else options.dayfirst
    first = dates.day_comes_first(f"{name}, column '{field.name}'", cells, assumed)
    days = dates.to_days(cells, first, field.unit == "UTC", field.first_year)
    if field.unit is not None:
        codes, distinct = pd.factorize(cells)
        zones = np.array(list(map(dates.zone_of, distinct)), dtype=str)[codes]
        fault = f"is not in the time zone of the source's first date ({field.unit or 'none'})"
        remedy = "Write every date with an offset such as +01:00, or none with a zone."
        refuse_cell(name, cells, (zones != field.unit) & ~np.isnan(days), fault, remedy)
    return days


def _in_one_unit(
    name: Path, cells: pd.Series, values: np.ndarray, field: Field, options: ReadOptions
) -> np.ndarray:
    """Per cents become fractions. Two currencies are refused, and so is 50 beside 50%."""
    units = numbers.units_of(cells)
    signed, remedy = units != "", "Write the column in one unit, in every domain."
    unit = field.unit or next(iter(units[signed]), "")
    refuse_cell(name, cells, signed & (units != unit), f"is in another unit than {unit}", remedy)
    if unit != "%":
        return values
    bare = values[~signed & ~np.isnan(values)]
    if len(bare) and np.median(np.abs(bare)) > 1:
        refuse_cell(name, cells, ~signed, "lacks the % sign of the source's cells", remedy)
    if options.fields and not field.unit and abs(field.fill) > 1:
        refuse_cell(name, cells, signed, "has a % sign, and the source's cells have none", remedy)
    return np.where(signed, values / 100, values)


def needs_offset(lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """Return whether float32 would lose each column's changes beside its size."""
    size = np.abs(lowest)
    extent = highest - lowest
    return (np.maximum(1e-13 * size, 1e-6) < extent) & (extent < 1e-4 * size)


def column_fills(values: np.ndarray) -> list[float]:
    """Return what stands in for a gap in each column of numbers, which is about its median."""
    step = -(-len(values) // 20_000)
    fills = []
    for column in values.T:
        has_gaps = np.isnan(column).any()
        fills.append(shared_median(column if has_gaps else column[::step]))
    return fills


def _learn_scalars(fields: list[Field], values: np.ndarray) -> None:
    has_gaps = np.isnan(values.max(0))
    is_far_out = needs_offset(np.nanmin(values, 0), np.nanmax(values, 0))
    for place, (field, fill) in enumerate(zip(fields, column_fills(values), strict=True)):
        field.fill, field.flagged = fill, bool(has_gaps[place])
        if field.kind == "date" or is_far_out[place]:
            field.offset = field.fill
        if field.kind == "date":
            field.reach = 1.5 * float(np.nanmax(values[:, place]) - np.nanmin(values[:, place]))
            timed = np.nanmax(values[:, place] % 1) > 0
            field.parts = [part for part in dates.PARTS if timed or not part.startswith("day ")]


def _assemble(
    name: Path,
    frame: pd.DataFrame,
    fields: Sequence[Field],
    values: np.ndarray,
    options: ReadOptions,
) -> np.ndarray:
    scalar = [field for field in fields if field.kind != "category"]
    gaps = np.isnan(values)
    if gaps.any():
        counts = gaps.sum(0)
        if len(empty := np.flatnonzero(counts == len(values))) and len(values) > 20:
            warn(f"The column '{scalar[empty[0]].name}' of {name} is empty. Check how it was made.")
        where = listing(f"{f.name} ({n:,})" for f, n in zip(scalar, counts, strict=True) if n)
        options.notes.append(f"missing cells get the source's median: {where}")
        values = np.where(gaps, [field.fill for field in scalar], values)
    if all(field.kind == "number" and not field.flagged for field in fields):
        offsets = np.array([field.offset for field in fields])
        return values - offsets if offsets.any() else values
    width = len(column_names(fields))
    check_dense_size(name, len(frame), width, "Drop columns of many categories")
    places = {field.name: place for place, field in enumerate(scalar)}

    def columns() -> Iterator[np.ndarray]:
        for field in fields:
            if field.kind == "category":
                yield from _one_hot(name, frame[field.name], field, options)
                continue
            column = values[:, places[field.name]]
            if field.kind == "date":
                yield from map(dates.parts(column, field.offset, field.reach).get, field.parts)  # type: ignore[misc]
            else:
                yield column - field.offset
            if field.flagged:
                yield gaps[:, places[field.name]]

    encoded = np.empty((len(frame), width), np.float32)
    for place, column in enumerate(columns()):
        encoded[:, place] = column
    return encoded


def _one_hot(
    name: Path, cells: pd.Series, field: Field, options: ReadOptions
) -> Iterator[np.ndarray]:
    codes, keys = _categories(cells)
    known = {category: place for place, category in enumerate(field.categories)}
    places = np.array([known.get(key, known.get(key.lower(), -1)) for key in keys], dtype=int)
    # A column with one category taught nothing, and only names the domain.
    is_informative = 1 < len(field.categories) < MOST_CATEGORIES
    unlisted_share = (places[codes] < 0).sum() / max(len(codes), 1)
    if (
        options.fields
        and is_informative
        and unlisted_share > _MORE_THAN_POOLED * field.pooled_share
    ):
        lack = "lacks or seldom has" if field.pooled_share else "lacks"
        new = listing(f"'{key}'" if key else "a blank" for key in keys[places < 0])
        warn(
            f"In {(places[codes] < 0).sum():,} row(s) of {name}, '{field.name}' has a category "
            f"that the source {lack}: {new}. They count as none of the known ones."
        )
        options.notes.append(f"new categories of '{field.name}': {new}")
    rows = places[codes]
    return (rows == place for place in range(len(field.categories)))
