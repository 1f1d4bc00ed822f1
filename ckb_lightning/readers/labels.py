"""Labels as users write them, and their match with a model's classes."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.errors import InputError, listing, suggestion, warn
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.text import tidy
from ckb_lightning.schema import Schema

#: The index of a row whose label is absent or unknown. No score counts such a row.
UNLABELLED = -1


def class_labels(values: Iterable[Any]) -> np.ndarray:
    """Class names as text, with None where there is none."""
    values = values.tolist() if hasattr(values, "iloc") else list(values)  # type: ignore[attr-defined]
    names = {value: _name(value) for value in dict.fromkeys(values)}
    spellings: dict[str, str] = {}
    for value, name in names.items():
        if name is not None:
            names[value] = spellings.setdefault(class_key(name), name)
    return np.array([names[value] for value in values], dtype=object)


def value_labels(
    values: np.ndarray, name: str, strict: bool, row_numbers: Sequence[int] | None = None
) -> np.ndarray:
    """Regression labels as floats (n, k), with NaN where there is no number."""
    values = values.reshape(len(values), -1)
    if values.dtype.kind in "OUS":
        numbers = np.vectorize(_number, otypes=[float])(values)
    else:
        numbers = values.astype(float)
    bad = ~np.isfinite(numbers)
    if strict and bad.any():
        row, column = np.argwhere(bad)[0]
        raise InputError(
            f"{name}, row {row if row_numbers is None else row_numbers[row]}: the label "
            f"'{values[row, column]}' is not a number. Regression needs one in every source row."
        )
    return np.where(bad, np.nan, numbers)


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
    if np.isfinite(numbers).all() and (numbers % 1).any() and len(names) > 20:
        raise InputError(
            f"The labels of {source.name} look continuous ({listing(names, 3)}). To predict a "
            "number, add --config regression, or use CKBRegressor."
        )
    if np.isfinite(numbers).all() and len(names) > max(20, len(source) / 4):
        warn(
            f"The labels of {source.name} are {len(names)} different numbers, and each is taken "
            "for a class. To predict a number, add --config regression."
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

    With ``strict``, a label that the model lacks is an error. Otherwise its rows go unscored, so
    that a target's labels cannot stop a run.
    """
    if domain.labels is None:
        return None
    report = _refuse if strict else warn
    if schema.task == "regression":
        if domain.labels.shape[1] != len(schema.outputs):
            report(
                f"{domain.name} has {domain.labels.shape[1]} label(s) a row, but the model "
                f"predicts {len(schema.outputs)}, so they cannot be used. Check the label columns."
            )
            return None
        scored = np.isfinite(domain.labels).all(1).any()
        return torch.tensor(domain.labels, dtype=torch.float32) if scored else None
    index = {class_key(name): number for number, name in enumerate(schema.outputs)}
    found = {name: index.get(class_key(name)) for name in set(domain.labels) - {None}}
    if schema.unknown and not strict and set(found.values()) != {None}:
        found = {name: schema.unknown_index if n is None else n for name, n in found.items()}
    unknown = sorted(name for name, number in found.items() if number is None)
    hints = [f"'{name}'{suggestion(name, schema.outputs)}" for name in unknown[:20]]
    if unknown and len(unknown) == len(found) and domain.labels_are_folders and not strict:
        warn(f"No subfolder of {domain.name} names a class, so it is unlabelled: {listing(hints)}.")
    elif unknown:
        report(
            f"{domain.name} has {len(unknown)} class(es) that the model's source lacks: "
            f"{listing(hints, 10)}. Such rows cannot be scored. Rename any that are misspelt."
        )
    if len(unknown) == len(found):
        return None
    numbers = [found.get(name) for name in domain.labels]
    return torch.tensor([UNLABELLED if number is None else number for number in numbers])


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


def class_key(name: str) -> str:
    """5, 5.0 and 5,0 are one class."""
    whole = re.fullmatch(r"(-?\d+)[.,]0+", name)
    return whole[1] if whole else name


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return np.nan
