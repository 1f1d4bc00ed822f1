"""The ``target_labels`` file: a few true labels, as people leave them in a spreadsheet."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError, listing, suggestion, warn
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import UNLABELLED
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.formats import existing
from ckb_lightning.readers.labels import class_key
from ckb_lightning.readers.numbers import check_numbers, to_numbers
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.tables import read_frame
from ckb_lightning.readers.text_files import tidy


@dataclass
class Answers:
    """Matched to a target.

    Attributes:
        rows: Those that have a label.
        labels: For every row of the target, as the model takes them. The rest are -1 or NaN.
        chosen: How the file says that rows were chosen, such as "suggested" or "random".
    """

    rows: list[int]
    labels: Tensor
    chosen: dict[int, str]

    @property
    def picked(self) -> list[int]:
        """The rows that are known to be no random sample."""
        return [row for row, how in self.chosen.items() if how in ("suggested", "disagreement")]


def row_digests(domain: Domain, rows: Sequence[int]) -> list[str]:
    """Of each row's content."""
    batches = (domain.rows.take(np.array(rows[n : n + 256])) for n in range(0, len(rows), 256))
    contents = (row.tobytes() for batch in batches for row in batch.numpy())
    return [hashlib.sha256(content).hexdigest()[:32].encode().hex() for content in contents]


def fingerprints(domain: Domain, rows: Sequence[int]) -> list[str]:
    """For a file of rows to label. A row number alone would name another row after a sort."""
    if domain.items is not None or not (domain.rows.in_memory or domain.rows.kind == "texts"):
        return [""] * len(rows)
    return ["r" + bytes.fromhex(digest[:24]).decode() for digest in row_digests(domain, rows)]


def label_headers(schema: Schema) -> list[str]:
    several = schema.outputs[1:] if not schema.task.is_classification else []
    return ["label", *(f"label_{name}" for name in several)]


def read_answers(
    data: Any, target: Domain, schema: Schema, options: ReadOptions, lenient: bool = False
) -> Answers | None:
    """From a file, or a dict of labels by item. It is None if every label is blank.

    If it is ``lenient``, a class that the model lacks stands for its ``unknown``, if it has one.
    """
    headers = label_headers(schema)
    name, frame = _frame(data, headers, options)
    frame = frame.dropna(subset=headers, how="all")
    if frame.empty:
        warn(f"Every label of {name} is blank, so it is not used. Fill in its column 'label'.")
        return None
    frame = _followed(name, frame, target) if "fingerprint" in frame else frame
    items = {_key(target.item(row)).replace("\\", "/"): row for row in range(len(target))}
    if not schema.task.is_classification:
        values = to_numbers(Path(name), frame[headers], options.decimal)
        check_numbers(Path(name), frame[headers], values, "Correct it, or leave it blank.")
        labels = torch.full((len(target), len(headers)), torch.nan, dtype=torch.float64)
    else:
        classes = {_key(label): number for number, label in enumerate(schema.outputs)}
        cells = list(frame["label"].map(_unmarked).items())
        new = {_key(x) for _, x in cells if classes.keys().isdisjoint(_spellings(_key(x)))}
        if lenient and schema.unknown and new:
            warn(f"In {name}, these count as '{schema.unknown}': {listing(sorted(new))}.")
            classes |= dict.fromkeys(new, classes[schema.unknown])
        elif lenient and new:  # No prediction has that index, so such rows count as wrong.
            classes |= dict.fromkeys(lacking := new_classes(data, schema, options), len(classes))
            if lacking:
                warn(f"{name} has classes that the model cannot predict: {listing(lacking)}.")
        values = np.array([_find(f"{name}, row {n}", x, classes, "class") for n, x in cells])
        labels = torch.full((len(target),), UNLABELLED)
    lines: dict[int, Any] = {}
    for (line, item), value in zip(
        frame["item"].items(), torch.tensor(values).to(labels), strict=True
    ):
        row = _find(f"{name}, row {line}", str(item).replace("\\", "/"), items, "item")
        if lines.setdefault(row, line) != line and not torch.equal(labels[row], value):
            raise InputError(
                f"{name}, row {line} gives '{item}' another label than row {lines[row]} does. "
                "Remove the wrong one."
            )
        labels[row] = value
    marks = frame["chosen"] if "chosen" in frame else pd.Series(None, frame.index)
    return Answers(
        list(lines), labels, {r: marks[n] for r, n in lines.items() if pd.notna(marks[n])}
    )


def new_classes(data: Any, schema: Schema, options: ReadOptions) -> list[str]:
    """The labels that name a class that the model lacks, and that are not likely to be slips.

    That is so if two rows have it and it looks like no known name, or if it starts with ``new:``.
    """
    cells = _frame(data, ["label"], options)[1]["label"].dropna()
    known, found = {_key(name) for name in schema.outputs}, []
    for name, group in cells.groupby(cells.map(lambda cell: _key(_unmarked(cell))), sort=True):
        if not name or known & set(_spellings(name)):
            continue
        digits = re.sub(r"\D", "", name)
        rivals = [x.casefold() for x in known if re.sub(r"\D", "", x) == digits]
        slip = len(group) < 2 or get_close_matches(name.casefold(), rivals, cutoff=0.75)
        if not slip or any(_unmarked(cell) != str(cell) for cell in group):
            found.append(name)
    return found


def check_replaceable(output: Path) -> None:
    """Refuse to write over any table but our own, or over one whose labels have been filled in."""
    path = output.expanduser()
    if not path.is_file() or not path.stat().st_size:
        return
    options = ReadOptions(label_columns=["item", "label"])
    names = {name.casefold(): name for name in read_frame(path, options, rows=50)}
    if "label" in names and read_frame(path, options)[names["label"]].notna().any():
        raise InputError(f"{output} holds labels, which would be lost. Give --output another name.")
    if "item" not in names or names.keys().isdisjoint(("prediction", "label")):
        raise InputError(
            f"{output} holds other data than predictions or suggested rows, which would be lost. "
            "Give --output another name, or delete that file."
        )


def _followed(name: str, frame: pd.DataFrame, target: Domain) -> pd.DataFrame:
    """With the items that its rows have now, in case the target has been sorted or edited."""
    marks = frame["fingerprint"].dropna().map(_key)
    if marks.empty:
        return frame
    now = dict(enumerate(fingerprints(target, range(len(target)))))
    places = {mark: row for row, mark in now.items()}
    if target.items is not None or not marks.isin(places).any():
        raise InputError(
            f"No fingerprint in {name} is that of a row of {target.name}, so the file is for "
            "another target, or the source's columns have changed. If its items still name the "
            "right rows, delete its column 'fingerprint'."
        )
    items = frame["item"].astype(object).map(_key)
    stays = (
        pd.Series([x.isdigit() and now.get(int(x)) for x in items[marks.index]], marks.index)
        == marks
    )
    items.update(marks[~stays].map(places).dropna().astype(int).astype(str))
    if len(gone := marks.index[~marks.isin(places)]):
        warn(f"{target.name} no longer has what {name} labels in row(s) {listing(gone)}.")
    return frame.assign(item=items).drop(gone)


def _frame(data: Any, headers: list[str], options: ReadOptions) -> tuple[str, pd.DataFrame]:
    if isinstance(data, pd.Series):
        data = data.to_dict()
    if isinstance(data, Mapping):
        name = options.target_labels_name
        rows = [[item, *np.ravel(np.asarray(label, object))] for item, label in data.items()]
        if any(len(row) != 1 + len(headers) for row in rows):
            raise InputError(f"Each item of {name} needs {len(headers)} label(s).")
        items = pd.Index(list(data), tupleize_cols=False)
        return name, pd.DataFrame(rows, items, ["item", *headers], dtype=object)
    wanted = ["item", *headers]
    plain = ReadOptions(decimal=options.decimal, encoding=options.encoding, label_columns=wanted)
    frame = read_frame(existing(data), plain)
    spelling = {name.casefold(): name for name in [*wanted, "chosen", "fingerprint"]}
    frame = frame.rename(columns=lambda name: spelling.get(name.casefold(), name))
    if missing := [name for name in wanted if name not in frame]:
        raise InputError(
            f"{data} has no column '{missing[0]}'. Its first row must name the columns "
            f"{','.join(wanted)}, as in the file that 'ckb suggest' writes."
        )
    return str(data), frame


def _key(cell: Any) -> str:
    return class_key(tidy(str(cell)))


def _unmarked(cell: Any) -> str:
    return re.sub(r"^\s*new:", "", str(cell), flags=re.IGNORECASE)


def _spellings(key: str) -> list[str]:
    """Our files put an apostrophe before a formula, and spreadsheets write TRUE for True."""
    cases = [key.title(), key.lower(), key.upper()] if key.lower() in ("true", "false") else []
    return [key, key.removeprefix("'"), *cases]


def _find(place: str, cell: Any, known: Mapping[str, int], kind: str) -> int:
    key = _key(cell)
    for spelling in _spellings(key):
        if spelling in known:
            return known[spelling]
    hint = suggestion(key, list(known)[:5000]) if not key.isdigit() else ""
    owner = "the target" if kind == "item" else "the source"
    new = f" For a fit to add it as a class, write 'new:{key}'." * (kind == "class")
    raise InputError(
        f"{place}: {owner} has no {kind} '{key}'{hint}. It has {listing(known)}. Correct the "
        f"{kind}, or leave the label blank.{new}"
    )
