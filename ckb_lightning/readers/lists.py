"""Files that list images: ``path label`` lines, or a table of paths and labels."""

import functools
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.spelling import regression_setting, setting
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.images import SUFFIXES, ImageRows
from ckb_lightning.readers.labels import class_labels, natural_key, value_labels
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.text_files import read_text

_ENDINGS = "|".join(re.escape(suffix) for suffix in SUFFIXES)
_LINE = re.compile(rf"""["']?(.+(?:{_ENDINGS}))["']?(?:[\s,;]+(.*))?""", re.IGNORECASE)
_SEVERAL = re.compile(r"[01](\.0*)?([\s,;]+[01](\.0*)?)+|-?\d+(\s+-?\d+)+")


def is_list(text: str) -> bool:
    """Whether the text starts with ``path label`` lines, with no header above them."""
    lines = _lines(text[:20_000])
    return bool(lines) and _LINE.fullmatch(lines[0][1]) is not None


def read_list(path: Path, options: ReadOptions) -> Domain:
    entries, labels, numbers = [], [], []
    for number, line in _lines(read_text(path, options.encoding, options.notes)):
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
    if not options.task.is_classification:
        values = [label.split() for label in labels]
        width = max(map(len, values))
        padded = np.array([row + [""] * (width - len(row)) for row in values], dtype=object)
        domain.labels = value_labels(padded, str(path), options, numbers)
    else:
        if all(_SEVERAL.fullmatch(label) for label in labels if label):
            raise InputError(
                f"{path} gives each image several labels, such as '{max(labels)}'. Multi-label "
                f"data is not supported: keep one label, or use {regression_setting()} for values."
            )
        domain.labels = class_labels(labels)
        number_by_folders(domain, options)
    return domain


def listed_images(path: Path, entries: Sequence[str], options: ReadOptions) -> Domain:
    """The images that ``path`` names, with no labels yet."""
    paths = _locate(path, [entry.replace("\\", "/") for entry in entries], options)
    return Domain(str(path), ImageRows(paths, options.image_shape), list(entries))


def number_by_folders(domain: Domain, options: ReadOptions) -> None:
    """Where each class has a folder of its own, the folders order the classes and match them.

    A list then trains the same model as the folders that it describes, and two lists may number
    the same folders differently.
    """
    assert domain.labels is not None and domain.items is not None
    folders = [os.path.dirname(item.replace("\\", "/")) for item in domain.items]
    pairs = set(zip(folders, domain.labels, strict=True))
    if None in domain.labels or not len(pairs) == len(set(folders)) == len(set(domain.labels)):
        return
    named = sorted(
        ((os.path.basename(f), label) for f, label in pairs), key=lambda x: natural_key(x[0])
    )
    domain.classes = [label for _, label in named]
    if len(own := {_plain(folder): label for folder, label in named}) < len(named):
        return
    domain.folders, known = own, options.folders
    if own.keys() <= known.keys() and any(known[folder] != own[folder] for folder in own):
        warn(
            f"{domain.name} numbers its class folders unlike the source. They are matched by name."
        )
        domain.labels = class_labels(known[_plain(os.path.basename(folder))] for folder in folders)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name)).casefold()


def _lines(text: str) -> list[tuple[int, str]]:
    lines = enumerate((line.strip() for line in text.split("\n")), 1)
    return [(n, line) for n, line in lines if line and (line[0] != "#" or _LINE.fullmatch(line))]


def _locate(path: Path, entries: list[str], options: ReadOptions) -> list[str]:
    """Find the folder that the entries start from, dropping the fewest leading folders."""
    probes, image_root = entries[:: max(len(entries) // 20, 1)], options.image_root
    starts = [(str(path.parent), 0), (str(path.absolute().parent.parent), 0)]
    if image_root is not None:
        root = os.path.abspath(os.path.expanduser(image_root))
        # An absolute path loses at least its leading slash, so that it lands below the root.
        drops = range(os.path.isabs(probes[0]), max(entry.count("/") for entry in probes) + 1)
        # The root may be another domain's folder. Its neighbour is tried before that name is lost.
        starts[:0] = [(folder, drop) for drop in drops for folder in (root, os.path.dirname(root))]

    @functools.cache
    def folder_on_disk(folder: str) -> str:
        """Real_World may be Real World."""
        above, name = os.path.split(folder)
        if os.path.isdir(folder) or not name or not os.path.isdir(above := folder_on_disk(above)):
            return folder
        alike = [other for other in os.listdir(above) if _plain(other) == _plain(name)]
        return os.path.join(above, alike[0] if len(alike) == 1 else name)

    def place(entry: str, root: str, drop: int) -> str:
        folder, name = os.path.split(os.path.join(root, entry.split("/", drop)[-1]))
        return _on_disk(os.path.join(folder_on_disk(folder), name))

    def share(start: tuple[str, int]) -> float:
        """Any majority counts the same, so that one missing file cannot lead to another domain."""
        return min(
            sum(os.path.isfile(place(entry, *start)) for entry in probes) / len(probes), 0.51
        )

    if share(best := max(starts, key=share)):
        options.notes.append(
            f"its first image is {place(entries[0], *best)} ({setting('image_root')})"
        )
        return [place(entry, *best) for entry in entries]
    where = f" below {image_root}" if image_root else ""
    raise InputError(
        f"The images that {path} lists were not found{where}; the first is {entries[0]}. Set "
        f"{setting('image_root')} to the folder that holds them on this computer."
    )


def _on_disk(path: str) -> str:
    """The spelling of the path's accents that the file system has."""
    if path.isascii():
        return path
    forms = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next((form for form in forms if os.path.exists(form)), path)
