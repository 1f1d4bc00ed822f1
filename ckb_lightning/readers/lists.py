"""Files that list images: ``path label`` lines, or a table of paths and labels."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ckb_lightning.errors import InputError
from ckb_lightning.readers.domain import Domain, ReadOptions
from ckb_lightning.readers.images import SUFFIXES, ImageRows
from ckb_lightning.readers.labels import class_labels, natural_key, value_labels
from ckb_lightning.readers.text import read_text

_ENDINGS = "|".join(re.escape(suffix) for suffix in SUFFIXES)
_LINE = re.compile(rf"""["']?(.+(?:{_ENDINGS}))["']?(?:[\s,;]+(.*))?""", re.IGNORECASE)
_SEVERAL = re.compile(r"[01](\.0*)?([\s,;]+[01](\.0*)?)+|-?\d+(\s+-?\d+)+")


def is_list(text: str) -> bool:
    """Whether the text starts with ``path label`` lines, with no header above them."""
    lines = _lines(text[:20_000])
    return bool(lines) and _LINE.fullmatch(lines[0][1]) is not None


def read_list(path: Path, options: ReadOptions) -> Domain:
    entries, labels, numbers = [], [], []
    for number, line in _lines(read_text(path)):
        if not (match := _LINE.fullmatch(line)):
            raise InputError(
                f"{path}, line {number}: '{line[:80]}' does not name an image. Write each line "
                "as an image path, then a space and its label if it has one."
            )
        entries.append(match[1])
        labels.append((match[2] or "").strip("\"'"))
        numbers.append(number)
    domain = listed_images(path, entries, options)
    if not any(labels):
        return domain
    if options.is_source and not all(labels):
        raise InputError(
            f"{path}, line {numbers[labels.index('')]} has no label. Every source image needs "
            "one: add it, or remove the line."
        )
    if options.regression:
        values = [label.split() for label in labels]
        width = max(map(len, values))
        padded = np.array([row + [""] * (width - len(row)) for row in values], dtype=object)
        domain.labels = value_labels(padded, str(path), options.is_source, numbers)
    else:
        if all(_SEVERAL.fullmatch(label) for label in labels if label):
            raise InputError(
                f"{path} gives each image several labels, such as '{max(labels)}'. Multi-label "
                "data is not supported: keep one label, or add --config regression for values."
            )
        domain.labels = class_labels(labels)
        domain.classes = folder_order(domain)
    return domain


def listed_images(path: Path, entries: Sequence[str], options: ReadOptions) -> Domain:
    """The images that ``path`` names, with no labels yet."""
    paths = _locate(path, [entry.replace("\\", "/") for entry in entries], options.image_root)
    return Domain(str(path), ImageRows(paths, options.image_shape), list(entries))


def folder_order(domain: Domain) -> list[str]:
    """The classes in the order of their folders, where each class has one of its own.

    A list then trains the same model as the folders that it describes.
    """
    assert domain.labels is not None and domain.items is not None
    folders = [os.path.dirname(item.replace("\\", "/")) for item in domain.items]
    pairs = set(zip(folders, domain.labels, strict=True))
    if None in domain.labels or not len(pairs) == len(set(folders)) == len(set(domain.labels)):
        return []
    ordered = sorted(pairs, key=lambda pair: natural_key(os.path.basename(pair[0])))
    return [label for _, label in ordered]


def _lines(text: str) -> list[tuple[int, str]]:
    lines = enumerate((line.strip() for line in text.split("\n")), 1)
    return [(n, line) for n, line in lines if line and (line[0] != "#" or _LINE.fullmatch(line))]


def _locate(path: Path, entries: list[str], image_root: str | None) -> list[str]:
    """Find the folder that the entries start from, dropping the fewest leading folders."""
    probes = entries[:: max(len(entries) // 20, 1)]
    starts = [(str(path.parent), 0), (os.getcwd(), 0)]
    if image_root is not None:
        # An absolute path loses at least its leading slash, so that it lands below the root.
        drops = range(os.path.isabs(probes[0]), max(entry.count("/") for entry in probes) + 1)
        starts[:0] = [(os.path.expanduser(image_root), drop) for drop in drops]

    def place(entry: str, root: str, drop: int) -> str:
        return _on_disk(os.path.join(root, entry.split("/", drop)[-1]))

    for root, drop in starts:
        if any(os.path.isfile(place(entry, root, drop)) for entry in probes):
            return [place(entry, root, drop) for entry in entries]
    where = f" below {image_root}" if image_root else ""
    raise InputError(
        f"The images that {path} lists were not found{where}; the first is {entries[0]}. Set "
        "--data.image_root to the folder that holds them on this computer."
    )


def _on_disk(path: str) -> str:
    """The spelling of the path's accents that the file system has."""
    if path.isascii():
        return path
    forms = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next((form for form in forms if os.path.exists(form)), path)
