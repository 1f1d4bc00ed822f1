"""Reading a folder of images, whose subfolders may name their classes.

The images may lie directly in the folder, or at any depth below one folder for each class. Above
the class folders there may be *wrappers*: single folders such as ``images`` in ``root/images/cat``.
An image's *item* is its path relative to the root, with forward slashes.

The folder is the *source*, whose labels are trained on, or other data such as the *target* to
predict. A target's subfolders may name no classes, so the domain is marked ``labels_are_folders``.
If the model knows none of those names, ``labels.py`` later treats the target as unlabelled.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ckb_lightning.core.errors import MULTI_LABEL_REMEDY, InputError, warn
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.images import ImageRows, is_image_name
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.text_files import normalise_text

#: What operating systems and tools leave in folders, in lower case. It is ignored in silence.
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir", "$recycle.bin"}
#: Folders with these names are the splits of a data set, and not its classes.
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
#: In a data set for segmentation, the images' folder has one of these names, in lower case.
_IMAGE_FOLDER_NAMES = {"image", "images", "img", "imgs", "img_dir", "jpegimages", "leftimg8bit"}
#: The masks' folder beside it has a name like this.
_MASK_FOLDER_NAME = re.compile(r"mask|label|^ann|^seg|^gt|truth")
#: A folder has no columns, so the setting ``label_column=0`` says instead that the top folders are
#: the classes, even if they look like splits or like separate data sets.
_TOP_FOLDERS_ARE_CLASSES = ["0"]
#: The error for a folder without images names this many of its other files.
_FILES_TO_NAME = 3
#: The suffixes of sound recordings, which are not read, but can be given as signals.
_AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aif", ".aiff")


def read_folder(root: Path, options: ReadOptions) -> Domain:
    """Return the images below a folder, labelled by their class folders if there are any.

    A source that has class folders loses the images outside them, with a warning.

    Raises:
        InputError: If the folder holds no images, if it is the source of a regression, or if it is
            a source whose subfolders look like masks, splits or separate data sets. The setting
            ``label_column=0`` turns off those checks of the subfolders.
    """
    if options.is_source and not options.task.is_classification:
        raise InputError(
            f"{root} is a folder, which cannot give values to regress on. Pass a list file or a "
            "CSV of image paths and values."
        )
    items = _find_images(root)
    split_paths = [item.split("/") for item in items]
    n_wrappers = _count_wrappers(split_paths)
    labels = _folder_labels(split_paths, n_wrappers)
    has_class_folders = any(label is not None for label in labels)

    if options.is_source and has_class_folders:
        user_confirmed_classes = list(options.label_columns) == _TOP_FOLDERS_ARE_CLASSES
        if not user_confirmed_classes:
            _check_not_masks(root, split_paths, n_wrappers)
            _check_not_splits(root, split_paths, n_wrappers)
            _check_not_several_data_sets(root, split_paths, n_wrappers)
        items, labels = _drop_unlabelled(root, items, labels)

    prefix = os.path.join(root, "")  # The root, with a separator at its end.
    # No file is opened here. Each is decoded and resized when it is fetched.
    rows = ImageRows([prefix + item for item in items], options.image_shape)
    domain = Domain(str(root), rows, items=items, labels_are_folders=True)
    if has_class_folders and options.task.is_classification:
        domain.labels = np.array(labels, dtype=object)
    return domain


def _find_images(root: Path) -> list[str]:
    """Return the items of the images below ``root`` in sorted order, and warn of other files."""
    images = []
    other_files = []
    for item, entry in _visible_files(str(root), prefix="", ancestors=frozenset()):
        # A broken link counts as an image, so that it is reported when it is read.
        if is_image_name(entry.name) and (entry.is_file() or not os.path.exists(entry.path)):
            images.append(item)
        else:
            other_files.append(item)

    if not images:
        raise _no_images_error(root, other_files)
    if other_files:
        warn(
            f"Skipped {len(other_files)} file(s) in {root} that are not images: "
            f"{short_list(other_files)}."
        )
    return images


def _no_images_error(root: Path, other_files: list[str]) -> InputError:
    """Return the error for a folder without images, which says what it holds instead."""
    recordings = [item for item in other_files if item.lower().endswith(_AUDIO_SUFFIXES)]
    if recordings:
        return InputError(
            f"{root} holds audio files, such as {short_list(recordings, _FILES_TO_NAME)}, and "
            "audio is not read. Save the recordings in one .npz file, as 'features' of shape "
            "(rows, channels, time) with their 'labels', or save their spectrograms as images."
        )
    detail = ""
    if other_files:
        detail = f", only other files such as {short_list(other_files, _FILES_TO_NAME)}"
    return InputError(f"{root} holds no images{detail}. Give a folder of images or a data file.")


def _visible_files(
    folder: str, prefix: str, ancestors: frozenset[str]
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield the item and the entry of each file below a folder, except hidden ones and clutter.

    Args:
        folder: The folder to walk. Links are followed.
        prefix: Its own path relative to the root, which is empty or ends in a slash.
        ancestors: The real paths of the folders above it, to which a link must not lead back.
    """
    real_path = os.path.realpath(folder)
    if real_path in ancestors:
        return
    with os.scandir(folder) as unsorted_entries:
        entries = sorted(unsorted_entries, key=lambda entry: entry.name)

    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
            continue
        item = prefix + entry.name
        if entry.is_dir():
            yield from _visible_files(entry.path, f"{item}/", ancestors | {real_path})
        else:
            yield item, entry


# Below, each item is split into its parts: ["images", "cat", "1.jpg"]. The last is the file's name,
# and the index of any other is that folder's depth.


def _count_wrappers(split_paths: list[list[str]]) -> int:
    """Return how many wrappers lie above the class folders, which is those folders' depth.

    A wrapper is the only folder at its depth, and has images in folders below it.
    """
    depth = 0
    while True:
        is_only_folder = len(_folders_at(split_paths, depth)) == 1
        has_subfolders = any(_has_folder_at(parts, depth + 1) for parts in split_paths)
        if not (is_only_folder and has_subfolders):
            return depth
        depth += 1


def _folders_at(split_paths: list[list[str]], depth: int) -> set[str]:
    """Return the names of the folders at a depth, where those directly in the root are at 0."""
    return {parts[depth] for parts in split_paths if _has_folder_at(parts, depth)}


def _has_folder_at(parts: list[str], depth: int) -> bool:
    return len(parts) > depth + 1


def _folder_labels(split_paths: list[list[str]], depth: int) -> list[str | None]:
    """Return each image's class, which is its folder at ``depth``, or None if it has none."""
    # macOS and Windows encode accents differently, so the names are brought to one spelling.
    class_of_folder = {folder: normalise_text(folder) for folder in _folders_at(split_paths, depth)}
    labels: list[str | None] = []
    for parts in split_paths:
        if _has_folder_at(parts, depth):
            labels.append(class_of_folder[parts[depth]])
        else:
            labels.append(None)
    return labels


def _drop_unlabelled(
    root: Path, items: list[str], labels: list[str | None]
) -> tuple[list[str], list[str | None]]:
    """Return the items and the labels of the images in class folders, and warn of the others."""
    kept_items = []
    dropped_items = []
    for item, label in zip(items, labels, strict=True):
        if label is None:
            dropped_items.append(item)
        else:
            kept_items.append(item)

    if dropped_items:
        warn(
            f"Skipped {len(dropped_items)} image(s) outside {root}'s class folders: "
            f"{short_list(dropped_items)}."
        )
    return kept_items, [label for label in labels if label is not None]


def _check_not_masks(root: Path, split_paths: list[list[str]], depth: int) -> None:
    """Refuse supposed class folders that are named like a segmentation's images and masks."""
    folder_of_name = {folder.lower(): folder for folder in _folders_at(split_paths, depth)}
    image_folders = folder_of_name.keys() & _IMAGE_FOLDER_NAMES
    mask_folders = [name for name in sorted(folder_of_name) if _MASK_FOLDER_NAME.search(name)]
    if image_folders and mask_folders:
        raise InputError(
            f"{root} holds images and their masks in '{folder_of_name[mask_folders[0]]}', not "
            f"classes. {MULTI_LABEL_REMEDY}"
        )


def _check_not_splits(root: Path, split_paths: list[list[str]], depth: int) -> None:
    """Refuse supposed class folders that are all named like splits, such as train and test."""
    folders = sorted(_folders_at(split_paths, depth))
    if len(folders) < 2 or not all(folder.lower() in _SPLIT_NAMES for folder in folders):
        return

    training_splits = [folder for folder in folders if "train" in folder.lower()]
    suggested_split = (training_splits or folders)[0]
    wrappers = split_paths[-1][:depth]  # The last image supplies the wrappers' names.
    raise InputError(
        f"{root} holds the splits {short_list(folders)}, not classes: give one of them, such as "
        f"{root.joinpath(*wrappers, suggested_split)}."
    )


def _check_not_several_data_sets(root: Path, split_paths: list[list[str]], depth: int) -> None:
    """Refuse supposed class folders that share two or more subfolders, as several data sets would.

    With ``amazon/{cat,dog}`` and ``webcam/{cat,dog}``, the classes are probably cat and dog.
    """
    subfolders_of: dict[str, set[str]] = {}
    for parts in split_paths:
        if _has_folder_at(parts, depth + 1):
            innermost_folder = parts[-2]
            subfolders_of.setdefault(parts[depth], set()).add(innermost_folder)
    if len(subfolders_of) < 2:
        return
    shared_subfolders = set.intersection(*subfolders_of.values())
    if len(shared_subfolders) < 2:
        return

    wrappers = split_paths[-1][:depth]  # The last image supplies the wrappers' names.
    example = root.joinpath(*wrappers, next(iter(subfolders_of)))
    raise InputError(
        f"The folders {short_list(subfolders_of)} of {root} each hold the same subfolders. If they "
        f"are separate data sets, give one as {setting('source')}, such as {example}, or several "
        f"as [A,B]. If they are the classes, add {setting('label_column', 0)}."
    )
