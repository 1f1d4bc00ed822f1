"""Several sources as one domain, whose rows remember where they came from."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ckb_lightning.core.errors import InputError, listing
from ckb_lightning.core.schema import Field
from ckb_lightning.readers import formats
from ckb_lightning.readers.domain import ArrayRows, Domain, Rows
from ckb_lightning.readers.images import ImageRows
from ckb_lightning.readers.labels import class_key, class_labels, natural_key, values_in_order
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.sparse import SparseRows
from ckb_lightning.readers.texts import TextRows

MOST_SOURCES = 64


class Sources(list[Any]):
    """A list that is known to hold several sources, whatever their form."""


def as_sources(data: Any) -> list[Any]:
    """A list of paths, DataFrames, datasets or pairs is several. Anything else is one."""
    if isinstance(data, Sources):
        return data
    several = isinstance(data, list) and data and all(map(_is_source, data[: MOST_SOURCES + 1]))
    return data if several else [] if data is None else [data]


def _is_source(item: Any) -> bool:
    """A pair is one if it has a label for each of several rows. Otherwise it is a sample."""
    if not isinstance(item, tuple) or len(item) != 2:
        return isinstance(item, str | os.PathLike | pd.DataFrame | Dataset)
    rows, labels = (np.shape(x)[:1] if not isinstance(x, list) else (len(x),) for x in item)
    if not rows or rows != labels or rows[0] < 4:
        return False
    first = item[0] if hasattr(item[0], "toarray") or np.ndim(item[0]) > 1 else next(iter(item[0]))
    return isinstance(first, str | os.PathLike) or np.ndim(first) > 0


def read_sources(
    sources: Sequence[Any], options: ReadOptions, reader: Callable[[Any, ReadOptions], Domain]
) -> Domain:
    """Each is read in the form of the first, unless ``options`` already has a model's."""
    if len(sources) > MOST_SOURCES:
        raise InputError(
            f"The source is a list of {len(sources):,}, and the limit is {MOST_SOURCES} sources. "
            "Merge some, or for one source of texts or images give a pair (inputs, labels)."
        )
    parts = [reader(sources[0], options)]
    if len(sources) > 1 and not options.fields:
        form = formats.form_of(parts[0], options.task)
        if any(field.kind != "text" for field in form.fields):
            others = [field for data in sources[1:] for field in reader(data, options).fields]
            form.fields, parts = [_widened(field, others) for field in form.fields], []
        options = replace(options.for_model(form), is_source=True)
    parts += [reader(data, options) for data in sources[len(parts) :]]
    for part in parts:
        formats.check_labelled(part)
    return parts[0] if len(parts) == 1 else _joined(parts)


def _widened(field: Field, others: Sequence[Field]) -> Field:
    """With the categories and the missing cells of every source."""
    same = [x for x in others if (x.name.casefold(), x.kind) == (field.name.casefold(), field.kind)]
    categories = sorted({name for x in (field, *same) for name in x.categories})
    return replace(field, categories=categories, flagged=any(x.flagged for x in (field, *same)))


def _joined(parts: list[Domain]) -> Domain:
    first, names = parts[0], [part.name for part in parts]
    if len(set(names)) < len(names):  # Objects from Python have only their type's name.
        if repeated := [name for name in names if names.count(name) > 1 and os.path.exists(name)]:
            raise InputError(f"{repeated[0]} is given twice as a source. Leave one out.")
        names = [f"{name} {number}" for number, name in enumerate(names, 1)]
    for name, part in zip(names, parts, strict=True):
        texts = {part.rows.kind == "texts", first.rows.kind == "texts"}
        labels = {x.labels.shape[1:] for x in (part, first) if x.labels is not None}
        if part.rows.shape != first.rows.shape or len(texts) > 1 or len(labels) > 1:
            raise InputError(
                f"{name} holds {part.rows.kind} of shape {part.rows.shape}, and {names[0]} holds "
                f"{first.rows.kind} of shape {first.rows.shape}, or their labels differ in form. "
                "Prepare every source in the same way."
            )
    whole = replace(first, name=", ".join(names), rows=_rows([part.rows for part in parts]))
    pairs = list(zip(names, parts, strict=True))
    whole.items = [
        f"{part.item(row)} of {name}" for name, part in pairs for row in range(len(part))
    ]
    whole.notes = [f"{os.path.basename(name)}: {note}" for name, x in pairs for note in x.notes]
    whole.sources = names
    whole.gaps = {}  # A source's are among its encoded columns.
    whole.origins = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    whole.labels = np.concatenate([_labels(part, first) for part in parts])
    if whole.labels.dtype == object:
        whole.labels = class_labels(whole.labels)
        whole.classes = _classes(whole, [name for part in parts for name in part.classes])
    return whole


def _labels(part: Domain, first: Domain) -> np.ndarray:
    assert part.labels is not None
    return part.labels if part.labels.ndim == 1 else values_in_order(part, first.label_names)


def _classes(whole: Domain, ordered: list[str]) -> list[str]:
    """All sources' classes, matched by name. Those that have an order keep it."""
    assert whole.labels is not None
    for number, name in enumerate(whole.sources):
        own, rest = (set(whole.labels[(whole.origins == number) == x]) for x in (True, False))
        digits = [all(label.isdigit() for label in labels) for labels in (own, rest)]
        if own.isdisjoint(rest) and digits[0] != digits[1]:
            raise InputError(
                f"{name} has the classes {listing(sorted(own))}, and the other sources "
                f"{listing(sorted(rest))}. Classes are matched by name: name them alike."
            )
    names = [*ordered, *sorted(set(whole.labels), key=natural_key)]
    found = list({class_key(name): name for name in names}.values())
    return sorted(found, key=natural_key) if all(map(str.isdigit, found)) else found


def _rows(parts: list[Any]) -> Rows:
    kinds = {type(part) for part in parts}
    if kinds == {ImageRows}:
        return ImageRows([path for part in parts for path in part.paths], parts[0].shape)
    if kinds == {TextRows}:
        return TextRows(
            [text for part in parts for text in part.texts],
            np.concatenate([part.columns for part in parts]),
        )
    if kinds == {ArrayRows}:
        return ArrayRows(np.concatenate([part.array for part in parts]))
    if kinds == {SparseRows}:
        return SparseRows(scipy.sparse.vstack([part.matrix for part in parts]))
    return _ChainedRows(parts)


class _ChainedRows(Rows):
    def __init__(self, parts: list[Rows]) -> None:
        self.parts, self.starts = parts, np.cumsum([0, *map(len, parts)])
        self.kind, self.shape = parts[0].kind, parts[0].shape
        self.in_memory = all(part.in_memory for part in parts)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, indices: np.ndarray) -> Tensor:
        owners = np.searchsorted(self.starts, indices, "right") - 1
        taken = [
            self.parts[n].take(indices[owners == n] - self.starts[n]) for n in np.unique(owners)
        ]
        return torch.cat(taken)[owners.argsort(kind="stable").argsort()]
