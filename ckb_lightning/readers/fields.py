"""A table's columns as numbers. How to encode each is learnt from the source, as plain data."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ckb_lightning.errors import InputError, listing, warn
from ckb_lightning.files import check_dense_size
from ckb_lightning.readers import dates
from ckb_lightning.readers.domain import ReadOptions
from ckb_lightning.readers.labels import class_key
from ckb_lightning.readers.numbers import is_missing, looks_numeric, refuse_cell, to_numbers
from ckb_lightning.readers.text import tidy
from ckb_lightning.schema import Field

MOST_CATEGORIES = 100
_REMEDY = (
    "Correct it or leave it blank, or name the column in --data.categorical_columns or "
    "--data.exclude_columns."
)


def learn(name: Path, frame: pd.DataFrame, options: ReadOptions) -> tuple[list[Field], np.ndarray]:
    """A field for each usable column, and what ``encode`` makes of them."""
    forced, fields = {column.casefold() for column in options.categorical_columns}, []
    for column, dtype in frame.dtypes.items():
        if dtype.kind in "fiub" and column.casefold() not in forced:
            saved = column in ("index", "level_0") and dtype.kind == "i" and frame[column].is_unique
            if saved:
                options.notes.append(f"'{column}' is dropped as a saved index")
            else:
                fields.append(Field(column, "number"))
        elif field := _of_text(name, frame[column], column.casefold() in forced, options):
            fields.append(field)
    values = _values(name, frame, fields, options)
    scalar = [field for field in fields if field.kind != "category"]
    empty = np.isnan(values).all(0)
    if empty.any():
        gone = [field.name for field, flag in zip(scalar, empty, strict=True) if flag]
        options.notes.append(f"dropped, as they are empty: {listing(gone)}")
        fields, values = [f for f in fields if f.name not in gone], values[:, ~empty]
    if not fields:
        raise InputError(
            f"{name} has no usable columns beside its labels. Check its delimiter, or name a "
            "column of free text with --data.text_column."
        )
    _learn_scalars([field for field in fields if field.kind != "category"], values)
    return fields, _assemble(name, frame, fields, values, options)


def encode(name: Path, frame: pd.DataFrame, options: ReadOptions) -> np.ndarray:
    """By ``options.fields``, whose columns the frame has."""
    values = _values(name, frame, options.fields, options)
    return _assemble(name, frame, options.fields, values, options)


def column_names(fields: Sequence[Field]) -> list[str]:
    """Of the encoded columns, in order."""
    names = []
    for field in fields:
        names += [field.name] * (field.kind == "number")
        names += [f"{field.name}={category}" for category in field.categories]
        names += [f"{field.name} {part}" for part in field.parts + ["missing"] * field.flagged]
    return names


def readable(fields: Sequence[Field], row: np.ndarray) -> Iterator[tuple[str, str]]:
    """An encoded row as each field's name and value."""
    start = 0
    for field in fields:
        block = row[start : (start := start + len(column_names([field])))].astype(float)
        if field.kind == "category":
            yield field.name, field.categories[block.argmax()] if block.any() else "(other)"
        elif field.flagged and block[-1]:
            yield field.name, ""
        elif field.kind == "date":
            yield field.name, str(pd.Timestamp(block[0] + field.offset, unit="D").round("min"))[:16]
        else:
            yield field.name, f"{block[0] + field.offset:.{12 if field.offset else 6}g}"


def unscaled(fields: Sequence[Field]) -> list[bool]:
    """The encoded columns that lie within ±1 already. Scaling would blow up a rare category."""
    flags = []
    for field in fields:
        count = len(column_names([field]))
        first = field.kind == "number" or field.parts[:1] == ["days"]
        flags += [not first] + [True] * (count - 1)
    return flags


def _of_text(name: Path, cells: pd.Series, forced: bool, options: ReadOptions) -> Field | None:
    from sklearn.preprocessing import OneHotEncoder

    column, given = str(cells.name), cells[~is_missing(cells, options.missing_values)]
    if not forced and dates.looks_like_dates(given):
        first = dates.day_comes_first(f"{name}, column '{column}'", given, options.dayfirst)
        if first is not None:
            order = "day" if first else "month"
            options.notes.append(f"'{column}' has the {order} first (--data.dayfirst)")
        return Field(column, "date", dayfirst=first)
    if not forced and looks_numeric(given, len(cells)):
        return Field(column, "number")
    codes, keys = _categories(cells)
    if not forced and len(set(keys)) > max(len(cells) / 2, 20):
        warn(
            f"'{column}' in {name} has a different text in most rows, like an id, and is dropped. "
            "To learn from the texts, name it with --data.text_column."
        )
        options.notes.append(f"'{column}' is dropped as an id or free text")
        return None
    encoder = OneHotEncoder(max_categories=MOST_CATEGORIES + 1).fit(keys[codes[:100_000], None])
    rare = encoder.infrequent_categories_[0]
    if rare is not None:
        options.notes.append(f"'{column}' keeps its {MOST_CATEGORIES} commonest categories")
    common = set(encoder.categories_[0]) - set(() if rare is None else rare)
    return Field(column, "category", categories=sorted(common))


def _categories(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's position among some keys. A missing cell has the key ""."""
    codes, distinct = pd.factorize(cells)
    keys = [class_key(tidy(str(cell))).lower() for cell in distinct]
    return codes, np.array(keys + [""] * bool((codes < 0).any()), dtype=object)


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
        values = np.empty(frame.shape)
        values[:, numeric] = to_numbers(name, frame.loc[:, numeric], options.decimal, options.notes)
    for place in np.flatnonzero(~numeric):
        cells, field = frame.iloc[:, place], scalar[place]
        assumed = field.dayfirst if options.dayfirst is None else options.dayfirst
        first = dates.day_comes_first(f"{name}, column '{field.name}'", cells.dropna(), assumed)
        values[:, place] = dates.to_days(cells, first)
    codes = pd.to_numeric(pd.Series(options.missing_values or [], dtype=object), errors="coerce")
    coded = np.isin(values, codes.dropna()) & numeric if codes.notna().any() else None
    limit = np.finfo(np.float32).max
    for place in np.flatnonzero(~((values.max(0) < limit) & (values.min(0) > -limit))):
        cells = frame.iloc[:, place]
        bad = ~(np.abs(values[:, place]) < limit) & ~is_missing(cells, options.missing_values)
        refuse_cell(name, cells, bad, scalar[place].kind, _REMEDY)
    return values if coded is None else np.where(coded, np.nan, values)


def _learn_scalars(fields: list[Field], values: np.ndarray) -> None:
    from sklearn.impute import SimpleImputer

    if not fields:
        return
    sample = values[:: -(-len(values) // 20_000)]
    gaps, fills = np.isnan(values).any(0), np.median(sample, 0)
    if gaps.any():
        fills[gaps] = SimpleImputer(strategy="median").fit(values[:, gaps]).statistics_
    spreads = np.ptp(np.where(np.isnan(sample), fills, sample), axis=0)
    for place, field in enumerate(fields):
        field.fill, field.flagged = float(fills[place]), bool(gaps[place])
        # float32 would lose the column's changes beside its size.
        size = abs(field.fill)
        if field.kind == "date" or max(1e-13 * size, 1e-6) < spreads[place] < 1e-4 * size:
            field.offset = field.fill
        if field.kind == "date":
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
    if (counts := gaps.sum(0)).any():
        if len(empty := np.flatnonzero(counts == len(values))) and len(values) > 20:
            warn(f"The column '{scalar[empty[0]].name}' of {name} is empty. Check the export.")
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
                yield from map(dates.parts(column, field.offset).get, field.parts)  # type: ignore[misc]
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
    places = pd.Index(field.categories).get_indexer(keys)
    if options.fields and (places < 0).any() and len(field.categories) < MOST_CATEGORIES:
        new = listing(f"'{key}'" for key in keys[places < 0])
        warn(
            f"In {(places[codes] < 0).sum():,} row(s) of {name}, '{field.name}' has a category "
            f"that the source lacks: {new}. They count as none of the known ones."
        )
        options.notes.append(f"new categories of '{field.name}': {new}")
    rows = places[codes]
    return (rows == place for place in range(len(field.categories)))
