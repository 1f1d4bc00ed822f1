"""Folders of images: class folders, flat or nested, with or without a wrapper level."""

import os
from pathlib import Path

import numpy as np

from ckb_lightning.core.errors import InputError, listing, warn
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.images import ImageRows, is_image_name
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.text_files import tidy

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir", "$recycle.bin"}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def read_folder(root: Path, options: ReadOptions) -> Domain:
    if not options.task.is_classification and options.is_source:
        raise InputError(
            f"{root} is a folder, which cannot give values to regress on. Pass a list file or a "
            "CSV of image paths and values."
        )
    items, skipped = scan(root)
    if not items:
        others = f", only other files such as {listing(skipped, 3)}" if skipped else ""
        raise InputError(f"{root} holds no images{others}. Give a folder of images or a data file.")
    if skipped:
        warn(f"Skipped {len(skipped)} file(s) in {root} that are not images: {listing(skipped)}.")
    parts = [item.split("/") for item in items]
    level = _class_level(parts)
    names = {part[level]: tidy(part[level]) for part in parts if len(part) > level + 1}
    labels = [names[part[level]] if len(part) > level + 1 else None for part in parts]
    if options.is_source and names:
        if list(options.label_columns) != ["0"]:
            _check_one_set(root, parts, level)
        if loose := [item for item, label in zip(items, labels, strict=True) if label is None]:
            warn(f"Skipped {len(loose)} image(s) outside {root}'s class folders: {listing(loose)}.")
            items = [item for item, label in zip(items, labels, strict=True) if label is not None]
            labels = [label for label in labels if label is not None]
    prefix = os.path.join(root, "")
    return Domain(
        str(root),
        ImageRows([prefix + item for item in items], options.image_shape),
        items,
        np.array(labels, dtype=object) if names and options.task.is_classification else None,
        labels_are_folders=True,
    )


def scan(root: Path) -> tuple[list[str], list[str]]:
    """The sorted relative paths of the images below ``root``, and of the other visible files."""
    images: list[str] = []
    others: list[str] = []

    def visit(folder: str, prefix: str, ancestors: frozenset[str]) -> None:
        real = os.path.realpath(folder)
        if real in ancestors:  # A link back to a parent.
            return
        with os.scandir(folder) as found:
            entries = sorted(found, key=lambda entry: entry.name)
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
                continue
            if entry.is_dir():
                visit(entry.path, f"{prefix}{entry.name}/", ancestors | {real})
            elif is_image_name(entry.name) and (entry.is_file() or not os.path.exists(entry.path)):
                images.append(prefix + entry.name)  # A broken link is reported when it is read.
            else:
                others.append(prefix + entry.name)

    visit(str(root), "", frozenset())
    return images, others


def _class_level(parts: list[list[str]]) -> int:
    """How many wrapper folders, such as ``images``, lie above the class folders."""
    level = 0
    while True:
        folders = {part[level] for part in parts if len(part) > level + 1}
        if len(folders) != 1 or all(len(part) <= level + 2 for part in parts):
            return level
        level += 1


def _check_one_set(root: Path, parts: list[list[str]], level: int) -> None:
    """Notice a parent of several splits or domains, whose names would be taken for classes."""
    top = sorted({part[level] for part in parts if len(part) > level + 1})
    if len(top) > 1 and {name.lower() for name in top} <= _SPLITS:
        first = root.joinpath(
            *parts[-1][:level], min(top, key=lambda name: "train" not in name.lower())
        )
        raise InputError(
            f"{root} holds the splits {listing(top)}, not classes: give one of them, such as "
            f"{first}."
        )
    below: dict[str, set[str]] = {}
    for part in parts:
        if len(part) > level + 2:
            below.setdefault(part[level], set()).add(part[-2])
    if len(below) < 2 or len(set.intersection(*below.values())) < 2:
        return
    first = root.joinpath(*parts[-1][:level], next(iter(below)))
    raise InputError(
        f"The folders {listing(below)} of {root} each hold the same subfolders. If they are "
        f"separate data sets, give one as {setting('source')}, such as {first}, or several as "
        "[A,B]. If "
        f"they are the classes, add {setting('label_column', 0)}."
    )
