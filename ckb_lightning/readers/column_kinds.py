"""Decide what each column of a source table holds: numbers, dates, categories or nothing usable.

The *source* is the labelled table that a model learns from. The answer for each of its columns is a
``Field``, the recipe by which the column is encoded. This is the first step of
``fields.learn_and_encode``, which goes on to learn the statistics of the numbers and dates.

A *slip* is a typing mistake. A column of numbers with a few slips still counts as numbers, so that
the parser refuses those cells with their row numbers, and the column does not become categories.
"""

import re
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import warn
from ckb_lightning.core.privacy import MIN_SHARED_ROWS
from ckb_lightning.core.schema import Field
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers import dates
from ckb_lightning.readers.categories import MAX_CATEGORIES, learn_category_field
from ckb_lightning.readers.images import is_image_name
from ckb_lightning.readers.numbers import NUMERIC_KINDS, cell_units, is_missing, is_number
from ckb_lightning.readers.options import ReadOptions

#: About how many of a column's distinct cells are parsed to tell whether it holds numbers.
_NUMERIC_SAMPLE_CELLS = 2000
#: A column may be one of levels, such as 1, 2-10 and 11-100, if it has at most this many values.
_MAX_LEVELS = 20
#: A value that is no number counts as a level, and not as a typing slip, from this many rows.
_MIN_LEVEL_ROWS = 3
#: Up to this many different cells that are no numbers may be slips, however short the column is.
_MAX_SLIPS = 10
#: A long column may have more than ``_MAX_SLIPS`` slips: one for every this many cells.
_CELLS_PER_SLIP = 10

#: Up to this many different texts may be categories, even if most rows of a short table differ.
_FEW_CATEGORIES = 20
#: A column is dropped if its ``MAX_CATEGORIES`` commonest values hold under this fraction of rows.
_MIN_COVERED_FRACTION = 0.05

#: A cell of prose has at least this many matches of ``_WORD_BREAK``, as three English words do.
_MIN_WORD_BREAKS = 2
#: A sentence has at least this many, as five English words do. A category's name seldom has.
_MIN_SENTENCE_BREAKS = 4
#: Sentences may still be categories if one of them fills this fraction of the rows.
_COMMON_SENTENCE_FRACTION = 0.02
#: About how many of a column's distinct cells, evenly spaced, tell whether it holds dates.
_DATE_SAMPLE_CELLS = 100
#: A column holds images' paths if this fraction of its cells do. The rest are then reported as
#: unreadable. With fewer, it is more likely a column of attachments of any kind.
_MIN_IMAGE_FRACTION = 0.9

#: A code of capitals and digits, as among medical diagnoses: "V57" or "E909.1".
_LETTER_CODE = re.compile(r"[A-Z]+\d[\d.]*")
#: White space, or one character of an Asian script, which may use no spaces: " " or "猫".
_WORD_BREAK = re.compile(r"\s+|[\u0e00-\ud7ff]")


def infer_fields(path: Path, frame: pd.DataFrame, options: ReadOptions) -> list[Field]:
    """Return a field for each usable column. Texts that mostly differ get a warning and no field.

    Args:
        path: The table's file, for messages.
        frame: The source's input columns. Numeric ids are for the caller to drop.
        options: How to read the cells. Whatever is inferred is added to its ``notes``.
    """
    declared_categorical = {name.casefold() for name in options.categorical_columns}
    fields = []
    for name, dtype in frame.dtypes.items():
        if name.casefold() in declared_categorical:
            # The field lists only the common categories, and may list none.
            fields.append(learn_category_field(frame[name], options.notes))
        elif dtype.kind in NUMERIC_KINDS:
            # The unit "" records that the numbers have no sign such as $ or % beside them.
            fields.append(Field(name, kind="number", unit=""))
        elif field := _infer_field_from_cells(path, frame[name], options):
            fields.append(field)
    return fields


def is_prose(cells: pd.Series) -> bool:
    """Return whether a column holds free text, such as reviews.

    Most of its distinct cells then have several words, and are no dates, numbers or names of
    categories. Each distinct cell counts once, so neither the order of the rows nor repeats matter.
    """
    value_counts = _count_values(cells)
    break_counts = _count_word_breaks(value_counts.index)
    n_phrases = np.count_nonzero(break_counts >= _MIN_WORD_BREAKS)
    if n_phrases <= len(value_counts) / 2:
        return False
    if _are_category_names(value_counts, break_counts):
        return False

    distinct_cells = pd.Series(value_counts.index)
    stride = max(len(distinct_cells) // _DATE_SAMPLE_CELLS, 1)
    if dates.looks_like_dates(distinct_cells[::stride]):
        return False
    return not _looks_like_numbers(distinct_cells)


def are_image_paths(cells: pd.Series) -> bool:
    """Return whether nearly all of a column's filled cells end like the name of an image file."""
    value_counts = _count_values(cells)
    if value_counts.empty:
        return False
    is_image = [is_image_name(str(cell).strip()) for cell in value_counts.index]
    return value_counts[is_image].sum() >= _MIN_IMAGE_FRACTION * value_counts.sum()


def _count_values(cells: pd.Series) -> pd.Series:
    """Return the number of rows that have each value, without the missing cells."""
    value_counts = cells.value_counts()
    return value_counts[value_counts > 0]  # A categorical dtype lists unused values too.


def _count_word_breaks(values: pd.Index) -> np.ndarray:
    """Return the number of breaks between words in each value, up to ``_MIN_SENTENCE_BREAKS``."""
    counts = []
    for value in values:
        breaks = _WORD_BREAK.finditer(str(value).strip())
        first_breaks = list(islice(breaks, _MIN_SENTENCE_BREAKS))
        counts.append(len(first_breaks))
    return np.array(counts, int)


def _are_category_names(value_counts: pd.Series, break_counts: np.ndarray) -> bool:
    """Return whether values of several words are few enough, and repeat enough, to be categories.

    A few values only have to repeat. More of them must also be shorter than sentences, and common
    enough to get an encoded column each.
    """
    n_values = len(value_counts)
    if n_values <= _FEW_CATEGORIES:
        return n_values <= value_counts.sum() / 2

    are_short = np.median(break_counts) < _MIN_SENTENCE_BREAKS
    are_common = value_counts.median() >= MIN_SHARED_ROWS
    return n_values <= MAX_CATEGORIES and are_short and are_common


def _are_rare_sentences(cells: pd.Series) -> bool:
    """Return whether a column holds many sentences, which may repeat but are all rare."""
    value_counts = _count_values(cells)
    if len(value_counts) <= _FEW_CATEGORIES:
        return False
    if value_counts.max() >= max(_COMMON_SENTENCE_FRACTION * len(cells), MIN_SHARED_ROWS):
        return False
    break_counts = _count_word_breaks(value_counts.index)
    return bool(np.median(break_counts) >= _MIN_SENTENCE_BREAKS)


def _infer_field_from_cells(path: Path, cells: pd.Series, options: ReadOptions) -> Field | None:
    """Return the field of a column whose dtype is not numeric, or None for ids or free text."""
    name = str(cells.name)
    is_typed_as_category = isinstance(cells.dtype, pd.CategoricalDtype)
    if not is_typed_as_category:
        # Texts such as "NA" count as missing too.
        present_cells = cells[~is_missing(cells, options.missing_values)]
        if dates.looks_like_dates(present_cells):
            return _date_field(path, present_cells, options)
        if _looks_like_numbers(present_cells):
            return Field(name, kind="number", unit=_first_unit(present_cells))

    if _has_too_many_values(cells) or _are_rare_sentences(cells):
        message = f"'{name}' in {path} has too many different texts, like an id, and is dropped."
        if not options.tabular:  # The estimators set ``tabular``, and cannot learn from texts.
            message += f" To learn from the texts, name it with {setting('text_column')}."
        warn(message)
        options.notes.append(f"'{name}' is dropped as an id or free text")
        return None
    return learn_category_field(cells, options.notes)


def _date_field(path: Path, cells: pd.Series, options: ReadOptions) -> Field:
    """Return the field of a column of dates. Its ``unit`` holds the first date's time zone."""
    name = str(cells.name)
    # A cell such as 31/1/24 overrules the setting ``dayfirst``. This raises if the order of day and
    # month matters and nothing settles it.
    dayfirst = dates.day_comes_first(f"{path}, column '{name}'", cells, options.dayfirst)
    if dayfirst is not None:  # With None, the dates read the same in either order.
        first_part = "day" if dayfirst else "month"
        options.notes.append(f"'{name}' has the {first_part} first ({setting('dayfirst')})")

    zone = dates.time_zone(cells.iloc[0])  # It is "" for none, and "UTC" for one such as +01:00.
    # ``first_year`` fixes the century of a year of two digits, for later tables too.
    return Field(
        name, kind="date", dayfirst=dayfirst, unit=zone, first_year=dates.FIRST_TWO_DIGIT_YEAR
    )


def _first_unit(cells: pd.Series) -> str:
    """Return the first currency or per cent sign in a column, or "" if it has none."""
    for unit in cell_units(cells):
        if unit:
            return str(unit)
    return ""


def _looks_like_numbers(cells: pd.Series) -> bool:
    """Return whether at least half of some cells are numbers, and any others look like slips.

    Cells such as "$1,200" and "5%" count as numbers. The cells that are no numbers, the *others*,
    are not slips if they show that the column holds levels such as 1 and 2-10, codes such as 250
    and V57, or ids. In a column of many distinct cells, an evenly spaced sample of them decides.
    """
    value_counts = cells.value_counts()
    step = max(len(value_counts) // _NUMERIC_SAMPLE_CELLS, 1)
    sampled_counts = value_counts.iloc[::step]
    is_other = [not is_number(value) for value in sampled_counts.index]
    other_counts = sampled_counts[is_other]
    if other_counts.empty:
        return True

    n_cells = sampled_counts.sum()
    n_other_cells = other_counts.sum()
    if n_other_cells > n_cells / 2:
        return False

    others = [str(other) for other in other_counts.index]
    are_levels = len(value_counts) <= _MAX_LEVELS and other_counts.max() >= _MIN_LEVEL_ROWS
    are_codes = n_other_cells > 1 and all(_LETTER_CODE.fullmatch(other) for other in others)
    are_ids = len(others) > max(n_cells / _CELLS_PER_SLIP, _MAX_SLIPS)
    return not (are_levels or are_codes or are_ids)


def _has_too_many_values(cells: pd.Series) -> bool:
    """Return whether a column differs in most rows, or its commonest values cover hardly any."""
    value_counts = cells.value_counts(dropna=False)
    n_values = int(np.count_nonzero(value_counts))  # A categorical dtype lists unused values too.
    mostly_differs = n_values > max(len(cells) / 2, _FEW_CATEGORIES)
    covered_fraction = value_counts.iloc[:MAX_CATEGORIES].sum() / len(cells)
    return mostly_differs or covered_fraction < _MIN_COVERED_FRACTION
