"""Read labels as users write them, check them, and match them to a model's outputs.

A label takes two steps. A reader first gives a ``Domain`` its raw labels: class names from
``class_labels``, or a regression's numbers from ``value_labels``. Then ``encode_labels`` turns
those into the tensor that a model takes. The *source* is the data that a model learns from, so
every row of it needs a valid label. A *target* is the data to predict. Its own labels, which its
file may happen to hold, only score the model, so most of their faults are forgiven. The
``target_labels`` that a user gives for training are read in ``target_labels.py``.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ckb_lightning.core.errors import MULTI_LABEL_REMEDY, InputError, warn
from ckb_lightning.core.phrases import did_you_mean, short_list
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.spelling import regression_setting, setting
from ckb_lightning.core.tasks import UNLABELLED
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.images import is_image_name
from ckb_lightning.readers.numbers import USUAL_CODES, is_missing_code
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.text_files import normalise_text

#: The fewest other labels against which a usual code is judged to lie far out.
_MIN_OTHER_LABELS = 10
#: Up to this many different numbers are always accepted as classes.
_MAX_UNQUESTIONED_CLASSES = 20
#: Many consecutive whole numbers look continuous if they average fewer rows each than this.
_MIN_ROWS_PER_CLASS = 2
#: Many whole numbers with gaps between them look continuous if they average fewer rows than this.
_MIN_ROWS_PER_SCATTERED_CLASS = 4
#: How many of the classes that a model lacks get a hint at the name that was meant.
_MAX_HINTS = 20
#: The width to which the numbers within names are padded, so that they sort by value.
_SORT_DIGITS = 20

#: A number as ``np.savetxt`` writes it: "2.000000000000000000e+00".
_SAVETXT_NUMBER = re.compile(r"-?\d\.\d{6,}e[-+]\d\d")
#: A whole number that is written with a fraction of zeros: "5.0" or "-5,00".
_WHOLE_NUMBER_WITH_FRACTION = re.compile(r"(?P<integer>-?\d+)[.,]0+")
#: A run of digits: "10" in "class10b".
_DIGITS = re.compile(r"\d+")


# Reading raw labels


def class_labels(values: Iterable[object]) -> np.ndarray:
    """Return labels of any type as class names.

    Names such as "5" and "5.0" are one class, and all get the spelling that comes first.

    Returns:
        An object array (rows,) of text, with None for a label that is missing or blank.

    Example:
        >>> class_labels([" cat ", 2.0, float("nan"), "5", "5.0"]).tolist()
        ['cat', '2', None, '5', '5']
    """
    if not isinstance(values, pd.Series):
        # The dtype ``object`` keeps pandas from converting labels of mixed types to one type.
        values = pd.Series(list(values), dtype=object)
    codes, distinct_values = pd.factorize(values)

    first_spellings: dict[str, str] = {}
    names = []
    for value in distinct_values:
        name = _to_class_name(value)
        if name is not None:
            name = first_spellings.setdefault(class_key(name), name)
        names.append(name)

    # A missing label has the code -1, and so gets the None at the end.
    return np.array([*names, None], dtype=object)[codes]


def _to_class_name(value: object) -> str | None:
    """Return one label as text, with no fraction on a whole number, or None if it is missing."""
    if isinstance(value, bytes):
        value = value.decode("utf-8", errors="replace")
    if isinstance(value, str) and _SAVETXT_NUMBER.fullmatch(value):
        value = float(value)

    if value is None:
        return None
    if not isinstance(value, float | np.floating):
        return normalise_text(str(value)) or None  # Stripped, and with one spelling of accents.
    if not np.isfinite(value):
        return None
    if value == int(value):
        return str(int(value))
    return str(value)


def value_labels(
    values: np.ndarray, name: str, options: ReadOptions, row_numbers: Sequence[int] | None = None
) -> np.ndarray:
    """Return a regression's labels as floats.

    A label is missing if it is no finite number, or is a code such as -999. The codes are the
    user's ``missing_values``, so that an empty list means none. If that setting is None, a usual
    code counts only where it lies far from all the other labels.

    Args:
        values: Numbers or texts, (rows,) or (rows, outputs).
        name: How messages refer to the data.
        options: Whether the data is a source, and any ``missing_values``.
        row_numbers: The number that messages give each row. By default, rows count from 0.

    Returns:
        Floats (rows, outputs), with NaN where a target's own label is missing.

    Raises:
        InputError: If a source's label is missing.
    """
    values = values.reshape(len(values), -1)
    rows = np.arange(len(values)) if row_numbers is None else np.asarray(row_numbers)

    may_hold_text = values.dtype.kind in "OUS"
    if may_hold_text:
        numbers = np.vectorize(_to_float, otypes=[float])(values)
    else:
        numbers = values.astype(float)

    is_invalid = ~np.isfinite(numbers)
    if options.is_source and is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        raise InputError(
            f"{name}, row {rows[row]}: the label '{values[row, column]}' is not a number. "
            "Regression needs one in every source row."
        )

    if options.missing_values is None:
        is_coded = np.column_stack([_is_stray_code(column) for column in numbers.T])
    else:
        is_coded = is_missing_code(numbers, options.missing_values)
    if is_coded.any():
        first_code = numbers[is_coded][0]
        coded_rows = rows[is_coded.any(axis=1)]
        _report_missing_codes(name, first_code, coded_rows, options)

    return np.where(is_invalid | is_coded, np.nan, numbers)


def _is_stray_code(values: np.ndarray) -> np.ndarray:
    """Return whether each value is a code such as -999 that lies far from the other values.

    It must lie outside their range by more than the width of that range, or be negative where
    none of them is.
    """
    is_usual_code = np.isin(values, USUAL_CODES)
    others = values[~is_usual_code & np.isfinite(values)]
    if len(others) < _MIN_OTHER_LABELS:
        return np.zeros_like(is_usual_code)

    distance_outside = np.maximum(others.min() - values, values - others.max())
    is_lone_negative = (values < 0) & (others.min() >= 0)
    return is_usual_code & ((distance_outside > np.ptp(others)) | is_lone_negative)


def _report_missing_codes(name: str, code: float, rows: np.ndarray, options: ReadOptions) -> None:
    """Refuse a source whose labels include a code for missing, and only note it in a target."""
    finding = f"the label {code:.0f} of row(s) {short_list(rows)} stands for none"
    if options.is_source:
        raise InputError(
            f"In {name}, {finding}. Remove those rows. If it is a true value, add "
            f"{setting('missing_values', [])}."
        )
    options.notes.append(f"{finding} ({setting('missing_values')})")


def _to_float(value: Any) -> float:
    """Return what ``float`` makes of any value, or NaN if it fails."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return np.nan


def unlabel_missing_classes(domain: Domain, options: ReadOptions) -> None:
    """Replace by None, in place, the class labels that are among the user's ``missing_values``.

    Labels that come from the names of folders are left alone.

    Raises:
        InputError: If ``missing_values`` is None, and a source has the label -1 beside classes such
            as 0, 1 and 2. The -1 may then mark rows without a label. Beside only 0 and 1, it is a
            class.
    """
    has_written_classes = options.task.is_classification and not domain.labels_are_folders
    if domain.labels is None or not has_written_classes:
        return

    if options.missing_values is not None:
        is_missing = pd.Series(domain.labels).isin(options.missing_values).to_numpy()
        domain.labels[is_missing] = None
    elif options.is_source:
        _refuse_ambiguous_minus_one(domain.name, domain.labels)


def _refuse_ambiguous_minus_one(source_name: str, labels: np.ndarray) -> None:
    """Refuse the label -1 beside numbered classes, unless those are only 0 and 1."""
    classes = {class_key(name) for name in pd.unique(labels) if name}
    if "-1" not in classes:
        return

    other_classes = classes - {"-1"}
    are_numbered = all(name.isdigit() for name in other_classes)
    are_zero_or_one = other_classes <= {"0", "1"}
    if are_numbered and not are_zero_or_one:
        raise InputError(
            f"{source_name} has the label -1 beside {short_list(sorted(other_classes))}. If it "
            "marks rows without a label, remove them from the source. If it is a class, add "
            f"{setting('missing_values', [])}."
        )


# The names of classes


def class_names(source: Domain) -> list[str]:
    """Return a labelled source's classes, in the order that a model's outputs will have.

    That is the order of ``source.classes``, if the data gave one, or else that of ``natural_key``.
    ``source.classes`` may include classes that have no rows.

    Raises:
        InputError: If there is only one class, or the labels look like values or masks.
    """
    # ``schemas.check_labelled`` has already refused a source with any unlabelled row.
    assert source.labels is not None
    present_classes = set(source.labels)
    if len(present_classes) < 2:
        raise InputError(
            f"{source.name} has only one class, '{source.labels[0]}'. A classifier needs two or "
            "more: check the labels, or give the folder that holds one subfolder per class."
        )

    names = source.classes or sorted(present_classes, key=natural_key)
    if all(is_image_name(name) for name in names):
        raise InputError(
            f"The labels of {source.name} name images, such as '{names[0]}'. {MULTI_LABEL_REMEDY}"
        )

    n_present = len(present_classes)
    if _look_continuous(names, n_present, len(source)):
        raise InputError(
            f"The labels of {source.name} look continuous: they are {n_present:,} different "
            f"numbers ({short_list(names, limit=3)}). To predict a number, use "
            f"{regression_setting()}. If they are classes, write them as names, such as c17."
        )

    _warn_of_case_variants(source.name, names)
    return names


def _look_continuous(names: list[str], n_present: int, n_rows: int) -> bool:
    """Return whether class names are many numbers that have fractions, or few rows each.

    ``n_present`` counts the classes that have any of the ``n_rows`` rows.
    """
    # A name such as "1,5" is a number with a decimal comma.
    numbers = np.array([_to_float(name.replace(",", ".")) for name in names])
    if n_present <= _MAX_UNQUESTIONED_CLASSES or not np.isfinite(numbers).all():
        return False

    has_fractions = (numbers % 1).any()
    if has_fractions:
        return True
    # Whole numbers with no gaps span one less than their count.
    are_consecutive = np.ptp(numbers) < len(names)
    if are_consecutive:
        return n_rows < _MIN_ROWS_PER_CLASS * n_present
    return n_rows < _MIN_ROWS_PER_SCATTERED_CLASS * n_present


def _warn_of_case_variants(source_name: str, names: list[str]) -> None:
    """Warn of classes such as "cat" and "Cat", which stay apart but may be meant as one."""
    first_spellings: dict[str, str] = {}
    for name in names:
        first = first_spellings.setdefault(name.casefold(), name)
        if first != name:
            warn(
                f"{source_name} has both '{first}' and '{name}'. Rename one if they are one class."
            )


def resolve_class_name(name: str, classes: Sequence[str]) -> str:
    """Return the class that a user means by a name, as it is spelt among the ``classes``.

    Letter case does not matter, unless it tells two classes apart.

    Raises:
        InputError: If no class has the name, or several might be meant.
    """
    if name in classes:
        return name

    key = class_key(name).casefold()
    matches = [candidate for candidate in classes if class_key(candidate).casefold() == key]
    if len(matches) != 1:
        raise InputError(
            f"No class is called '{name}'. Choose one of {short_list(classes, limit=12)}."
        )
    return matches[0]


def class_key(name: str) -> str:
    """Return the form in which class names are compared, so that 5, 5.0 and 5,0 are one class."""
    match = _WHOLE_NUMBER_WITH_FRACTION.fullmatch(name)
    if match is None:
        return name
    return match["integer"]


def cell_key(cell: object) -> str:
    """Return the form in which a cell of any type is compared, as a class, a category or an id."""
    return class_key(normalise_text(str(cell)))


def natural_key(name: str) -> list[float | str]:
    """Return a key that sorts numbers first and by value, and then names with "a2" before "a10".

    Example:
        >>> sorted(["a10", "10", "a2", "9.5"], key=natural_key)
        ['9.5', '10', 'a2', 'a10']
    """
    # A key starts with 0 for a number and 1 for any other name. It ends in the name, to break ties.
    value = _to_float(name)
    if np.isfinite(value):
        return [0, value, name]
    padded_name = _DIGITS.sub(lambda digits: digits[0].zfill(_SORT_DIGITS), name)
    return [1, padded_name, name]


# Matching labels to a model's outputs


def encode_labels(domain: Domain, schema: Schema, *, strict: bool) -> Tensor | None:
    """Return a domain's labels as a model takes them, or None if no row can be scored.

    Args:
        domain: The data, with its raw labels.
        schema: The model's task and the names of its outputs.
        strict: Whether labels that do not fit the model are an error, as they are in a source.
            Otherwise they get a warning, so that a target's own labels cannot stop a run, and a
            class that the model lacks gets the index after the last, which no prediction has. But
            some models have an output "unknown" for rows that fit no class. If such a model knows
            any of the domain's classes, the others count as that output, with no warning.

    Returns:
        Class indices (rows,) with -1 for an unlabelled row, or float64 values (rows, outputs) with
        NaN for one.

    Raises:
        InputError: If it is ``strict`` and the labels do not fit, or if a regression's labels have
            only some of the outputs' names.
    """
    if domain.labels is None:
        return None
    if schema.task.is_classification:
        return _encode_classes(domain, schema, strict)
    return _encode_values(domain, schema, strict)


def _encode_classes(domain: Domain, schema: Schema, strict: bool) -> Tensor | None:
    """Return each row's class index, or None if the model has none of the domain's classes."""
    assert domain.labels is not None
    index_of_key = {class_key(name): index for index, name in enumerate(schema.outputs)}

    index_of_name = {}
    unmatched_names = []
    for name in set(domain.labels) - {None}:
        key = class_key(name)
        if key in index_of_key:
            index_of_name[name] = index_of_key[key]
        elif strict or key != "-1":  # In a target, a -1 that is no class marks an unlabelled row.
            unmatched_names.append(name)
    has_matches = bool(index_of_name)

    # ``unknown_index`` is that of the output for rows that fit no class, if the model has one.
    if schema.unknown_index is not None and has_matches and not strict:
        index_of_name |= dict.fromkeys(unmatched_names, schema.unknown_index)
    elif unmatched_names:
        _report_unmatched_classes(domain, schema, sorted(unmatched_names), has_matches, strict)
        index_after_last = len(index_of_key)
        index_of_name |= dict.fromkeys(unmatched_names, index_after_last)

    if not has_matches:
        return None
    return torch.tensor([index_of_name.get(name, UNLABELLED) for name in domain.labels])


def _report_unmatched_classes(
    domain: Domain, schema: Schema, names: list[str], has_matches: bool, strict: bool
) -> None:
    """Report the classes that a model lacks. ``has_matches`` says that it knows some others."""
    hints = [f"'{name}'{did_you_mean(name, schema.outputs)}" for name in names[:_MAX_HINTS]]
    if domain.labels_are_folders and not has_matches and not strict:
        warn(
            f"No subfolder of {domain.name} names a class, so it is unlabelled: "
            f"{short_list(hints)}."
        )
        return

    effect = "Such rows cannot be scored"
    if has_matches and not strict:
        effect = "Their rows count as wrong"
    _refuse_or_warn(
        f"{domain.name} has {len(names)} class(es) that the model's source lacks: "
        f"{short_list(hints, limit=10)}. {effect}. Rename any that are misspelt.",
        strict,
    )


def _encode_values(domain: Domain, schema: Schema, strict: bool) -> Tensor | None:
    """Return a regression's labels, or None if their width is wrong or no row has all of them."""
    assert domain.labels is not None
    n_labels = domain.labels.shape[1]
    n_outputs = len(schema.outputs)
    if n_labels != n_outputs:
        _refuse_or_warn(
            f"{domain.name} has {n_labels} label(s) a row, but the model predicts {n_outputs}, "
            "so they cannot be used. Check the label columns.",
            strict,
        )
        return None

    values = values_in_output_order(domain, schema.outputs)
    is_row_labelled = np.isfinite(values).all(axis=1)
    if not is_row_labelled.any():
        return None
    return torch.tensor(values, dtype=torch.float64)


def values_in_output_order(domain: Domain, outputs: Sequence[str]) -> np.ndarray:
    """Return a regression's labels (rows, outputs), with their columns in the order of ``outputs``.

    The ``label_names`` match the outputs in any letter case. If none matches, as for an array
    whose columns have no names, the columns keep their order.

    Raises:
        InputError: If only some of the names match.
    """
    assert domain.labels is not None
    label_names = [name.casefold() for name in domain.label_names]
    output_names = [name.casefold() for name in outputs]
    if set(label_names).isdisjoint(output_names):
        return domain.labels
    if sorted(label_names) != sorted(output_names):
        raise InputError(
            f"{domain.name} has the labels {short_list(domain.label_names)}, and the source has "
            f"{short_list(outputs)}. They are matched by name: name them alike."
        )

    order = [label_names.index(name) for name in output_names]
    return domain.labels[:, order]


def _refuse_or_warn(message: str, strict: bool) -> None:
    if strict:
        raise InputError(message)
    warn(message)
