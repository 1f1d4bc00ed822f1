"""Labels as users write them, and their match with a model's classes."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError, listing, suggestion, warn
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.spelling import regression_setting, setting
from ckb_lightning.core.tasks import UNLABELLED
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.numbers import is_code
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.text_files import tidy

#: What people write for a value that they do not have.
_USUAL_CODES = [-99, *(sign * (10**digits - 1) for sign in (-1, 1) for digits in range(3, 10))]


def class_labels(values: Iterable[Any]) -> np.ndarray:
    """Class names as text, with None where there is none."""
    if not isinstance(values, pd.Series):
        values = pd.Series(list(values), dtype=object)
    codes, distinct = pd.factorize(values)
    spellings: dict[str, str] = {}
    names = [name and spellings.setdefault(class_key(name), name) for name in map(_name, distinct)]
    return np.array([*names, None], dtype=object)[codes]


def value_labels(
    values: np.ndarray, name: str, options: ReadOptions, row_numbers: Sequence[int] | None = None
) -> np.ndarray:
    """Regression labels as floats (n, k). A target's are NaN where there is no number."""
    values = values.reshape(len(values), -1)
    rows = np.arange(len(values)) if row_numbers is None else np.asarray(row_numbers)
    if values.dtype.kind in "OUS":
        numbers = np.vectorize(_number, otypes=[float])(values)
    else:
        numbers = values.astype(float)
    bad = ~np.isfinite(numbers)
    if options.is_source and bad.any():
        row, column = np.argwhere(bad)[0]
        raise InputError(
            f"{name}, row {rows[row]}: the label '{values[row, column]}' is not a number. "
            "Regression needs one in every source row."
        )
    coded = is_code(numbers, options.missing_values)
    if options.missing_values is None:
        coded = np.column_stack([_stray_codes(column) for column in numbers.T])
    if coded.any():
        found = f"the label {numbers[coded][0]:.0f} of row(s) {listing(rows[coded.any(1)])}"
        remedy = f"If it is a true value, add {setting('missing_values', [])}."
        if options.is_source:
            raise InputError(f"In {name}, {found} stands for none. Remove those rows. {remedy}")
        options.notes.append(f"{found} stands for none ({setting('missing_values')})")
    return np.where(bad | coded, np.nan, numbers)


def _stray_codes(values: np.ndarray) -> np.ndarray:
    """Where a code such as -999 lies further from the other values than those span."""
    codes = np.isin(values, _USUAL_CODES)
    rest = values[~codes & np.isfinite(values)]
    if len(rest) < 10:
        return np.zeros_like(codes)
    return codes & (np.maximum(rest.min() - values, values - rest.max()) > np.ptp(rest))


def settle_missing_classes(domain: Domain, options: ReadOptions) -> None:
    """Unlabel the ``missing_values``. Without any, ask what a source's -1 beside 0, 1, 2 means."""
    if domain.labels is None or not options.task.is_classification or domain.labels_are_folders:
        return
    if options.missing_values is not None:
        domain.labels[pd.Series(domain.labels).isin(options.missing_values).to_numpy()] = None
        return
    classes = {class_key(name) for name in pd.unique(domain.labels) if name}
    counting = all(name.isdigit() for name in classes - {"-1"})
    if options.is_source and "-1" in classes and counting and classes - {"-1", "0", "1"}:
        raise InputError(
            f"{domain.name} has the label -1 beside {listing(sorted(classes - {'-1'}))}. If it "
            "marks rows without a label, remove them from the source. If it is a class, add "
            f"{setting('missing_values', [])}."
        )


def values_in_order(domain: Domain, outputs: Sequence[str]) -> np.ndarray:
    """Regression labels, matched to ``outputs`` by name unless they share none."""
    assert domain.labels is not None
    names, wanted = ([x.casefold() for x in found] for found in (domain.label_names, outputs))
    if set(names).isdisjoint(wanted):
        return domain.labels
    if sorted(names) != sorted(wanted):
        raise InputError(
            f"{domain.name} has the labels {listing(domain.label_names)}, and the source has "
            f"{listing(outputs)}. They are matched by name: name them alike."
        )
    return domain.labels[:, [names.index(name) for name in wanted]]


def natural_key(name: str) -> list[Any]:
    """Sorts 2 before 10, and numbers by value."""
    if np.isfinite(value := _number(name)):
        return [0, value, name]
    return [1, re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name]


def class_names(source: Domain) -> list[str]:
    """The source's classes, in the order of the model's outputs."""
    assert source.labels is not None
    present = set(source.labels)
    if len(present) < 2:
        raise InputError(
            f"{source.name} has only one class, '{source.labels[0]}'. A classifier needs two or "
            "more: check the labels, or give the folder that holds one subfolder per class."
        )
    names = source.classes or sorted(present, key=natural_key)
    numbers = np.array([_number(name.replace(",", ".")) for name in names])
    if np.isfinite(numbers).all() and len(present) > 20:
        with_gaps = np.ptp(numbers) >= len(names)
        if (numbers % 1).any() or len(present) > len(source) / (4 if with_gaps else 2):
            raise InputError(
                f"The labels of {source.name} look continuous: they are {len(present):,} different "
                f"numbers ({listing(names, 3)}). To predict a number, use {regression_setting()}. "
                "If they are classes, write them as names, such as c17."
            )
    folded: dict[str, str] = {}
    for name in names:
        if (other := folded.setdefault(name.casefold(), name)) != name:
            warn(
                f"{source.name} has both '{other}' and '{name}'. Rename one if they are one class."
            )
    return names


def encode(domain: Domain, schema: Schema, *, strict: bool) -> Tensor | None:
    """Labels as the model takes them, or None when no row can be scored.

    With ``strict``, a label that the model lacks is an error. Otherwise it gets the index after the
    last class, which no prediction has, so that a target's labels cannot stop a run.
    """
    if domain.labels is None:
        return None
    report = _refuse if strict else warn
    if not schema.task.is_classification:
        if domain.labels.shape[1] != len(schema.outputs):
            report(
                f"{domain.name} has {domain.labels.shape[1]} label(s) a row, but the model "
                f"predicts {len(schema.outputs)}, so they cannot be used. Check the label columns."
            )
            return None
        values = values_in_order(domain, schema.outputs)
        scored = np.isfinite(values).all(1).any()
        return torch.tensor(values, dtype=torch.float64) if scored else None
    index = {class_key(name): number for number, name in enumerate(schema.outputs)}
    found = {name: index.get(class_key(name)) for name in set(domain.labels) - {None}}
    if not strict:  # Unless it is a class, -1 marks a row without a label.
        found = {name: n for name, n in found.items() if n is not None or class_key(name) != "-1"}
    if schema.unknown and not strict and set(found.values()) != {None}:
        found = {name: schema.unknown_index if n is None else n for name, n in found.items()}
    unknown = sorted(name for name, number in found.items() if number is None)
    hints = [f"'{name}'{suggestion(name, schema.outputs)}" for name in unknown[:20]]
    if unknown and len(unknown) == len(found) and domain.labels_are_folders and not strict:
        warn(f"No subfolder of {domain.name} names a class, so it is unlabelled: {listing(hints)}.")
    elif unknown:
        counted = len(unknown) < len(found) and not strict
        effect = "Their rows count as wrong" if counted else "Such rows cannot be scored"
        report(
            f"{domain.name} has {len(unknown)} class(es) that the model's source lacks: "
            f"{listing(hints, 10)}. {effect}. Rename any that are misspelt."
        )
    if len(unknown) == len(found):
        return None
    found = {name: len(index) if number is None else number for name, number in found.items()}
    return torch.tensor([found.get(name, UNLABELLED) for name in domain.labels])


def _refuse(message: str) -> None:
    raise InputError(message)


def _name(value: Any) -> str | None:
    if isinstance(value, bytes):
        value = value.decode("utf-8", errors="replace")
    if isinstance(value, str) and re.fullmatch(r"-?\d\.\d{6,}e[-+]\d\d", value):  # np.savetxt
        value = float(value)
    if isinstance(value, float | np.floating):
        if not np.isfinite(value):
            return None
        return str(int(value)) if value == int(value) else str(value)
    return None if value is None else tidy(str(value)) or None


def class_named(name: str, classes: Sequence[str]) -> str:
    """As the source wrote it. Letter case does not matter, unless it tells two classes apart."""
    alike = [x for x in classes if class_key(x).casefold() == class_key(name).casefold()]
    if name not in classes and len(alike) != 1:
        raise InputError(f"No class is called '{name}'. Choose one of {listing(classes, 12)}.")
    return name if name in classes else alike[0]


def class_key(name: str) -> str:
    """5, 5.0 and 5,0 are one class."""
    whole = re.fullmatch(r"(-?\d+)[.,]0+", name)
    return whole[1] if whole else name


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return np.nan
