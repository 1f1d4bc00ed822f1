"""Reading a file that lists images, with a line ``path label`` for each.

An *entry* is an image's path as the list writes it, which ``listed_paths.py`` finds on this
computer. For a table with a column of image paths, ``tables.py`` calls ``images_from_entries`` and
``match_classes_by_folder``.

The *source* is the data that a model learns from, so each of its lines needs a label. In other
data, such as the target to predict, labels are optional and only score the model. A ``Domain`` is
one data set as a reader returns it, and its ``items`` are the names of its rows.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ckb_lightning.core.errors import MULTI_LABEL_REMEDY, InputError, warn
from ckb_lightning.core.spelling import regression_setting
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.images import SUFFIXES, ImageRows
from ckb_lightning.readers.labels import class_key, class_labels, natural_key, value_labels
from ckb_lightning.readers.listed_paths import folder_key, locate_images
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.text_files import read_text

#: A pattern for the suffix of any image file, such as ".jpg".
_IMAGE_SUFFIX = "|".join(re.escape(suffix) for suffix in SUFFIXES)
#: Matches an image's path, perhaps in quotes, and then any label: '"my cats/1.jpg", tabby cat'.
_IMAGE_LINE = re.compile(
    rf"""["']?(?P<entry>.+(?:{_IMAGE_SUFFIX}))["']?(?:[\s,;]+(?P<label>.*))?""", re.IGNORECASE
)
#: Finds the end of an image's name that is followed by another name.
_TWO_IMAGES = re.compile(rf"""(?:{_IMAGE_SUFFIX})["']?[\s,;]+\S""", re.IGNORECASE)
#: Matches what gives one image several classes.
_MULTI_LABEL = re.compile(
    r"[01](\.0*)?([\s,;]+[01](\.0*)?)+"  # A 0 or a 1 for each class, as in "0, 1.0, 1".
    r"|-?\d+(\s+-?\d+)+"  # Several class numbers, as in "3 17".
)

#: A list is recognised from this many characters at the start of a file.
_SNIFFED_CHARACTERS = 20_000
#: An error quotes at most this many characters of a line.
_QUOTED_CHARACTERS = 80


def is_image_list(text: str) -> bool:
    """Return whether a text starts with a line ``path label``, with no header above it.

    Example:
        >>> is_image_list("cats/1.jpg tabby")
        True
        >>> is_image_list("path,label\\ncats/1.jpg,tabby")
        False
    """
    lines = _numbered_lines(text[:_SNIFFED_CHARACTERS])
    if not lines:
        return False
    _, first_line = lines[0]
    return _IMAGE_LINE.fullmatch(first_line) is not None


def read_image_list(path: Path, options: ReadOptions) -> Domain:
    """Return the images that a file lists, with their classes or values if it gives any.

    Raises:
        InputError: If a line names no image, the images cannot be found, a source's line lacks its
            label, or the labels do not suit the task.
    """
    entries, labels, line_numbers = _parse_lines(path, options)
    domain = images_from_entries(path, entries, options)
    if not any(labels):  # A source with no labels at all is refused later, in ``schemas.py``.
        return domain
    if options.is_source and not all(labels):
        line_number = line_numbers[labels.index("")]
        raise InputError(
            f"{path}, line {line_number} has no label. Every source image needs "
            "one: add it, or remove the line."
        )

    if options.task.is_classification:
        _check_one_class_each(path, labels)
        domain.labels = class_labels(labels)  # A "" becomes None.
        match_classes_by_folder(domain, options)
    else:
        # A value that is missing, or is a code such as -999, is refused in a source and else NaN.
        domain.labels = value_labels(
            _split_into_values(labels), str(path), options, row_numbers=line_numbers
        )
    return domain


def images_from_entries(path: Path, entries: Sequence[str], options: ReadOptions) -> Domain:
    """Return the images that a list or a table names, as a domain with no labels yet.

    Args:
        path: The file that names them. Relative entries start at its folder, or the one above.
        entries: The images' paths as the file writes them. They become the names of the rows.
        options: ``image_root`` may say where the images are on this computer.

    Raises:
        InputError: If none of a sample of the images can be found. Single files may be missing.
    """
    portable_entries = [_with_forward_slashes(entry) for entry in entries]
    image_paths = locate_images(path, portable_entries, options)
    return Domain(str(path), ImageRows(image_paths, options.image_shape), items=list(entries))


def match_classes_by_folder(domain: Domain, options: ReadOptions) -> None:
    """Use the folders of listed images to order their classes, and to match them to the source's.

    This applies only where each class has a folder of its own. The classes are put in the order of
    their folders, so that a list trains the same model as the folders themselves would. And if the
    source's list says ``cat/1.jpg 0`` but this one says ``cat/9.jpg 1``, the source's label wins.
    This list's own labels then mean nothing to the model, so a folder that the source lacks becomes
    a class under the folder's name.

    Args:
        domain: Listed images with class labels. Its ``classes`` and ``folders`` are set, and its
            ``labels`` are replaced if the source's list gave any of its folders another label.
        options: Their ``folders`` hold the source's label for each folder, by its ``folder_key``:
            its name without regard to letter case and separators. They are empty while the first
            source is read.

    Raises:
        InputError: If the folders do not show which of the source's classes a label means.
    """
    assert domain.labels is not None and domain.items is not None
    image_folders = [_folder_name(item) for item in domain.items]
    label_of_folder = _class_folders(image_folders, domain.labels)
    if not label_of_folder:
        return

    if _disagrees_with_source(label_of_folder, options.folders):
        matched = _labels_by_source(domain.name, list(label_of_folder), options.folders)
        warn(
            f"{domain.name} numbers its class folders unlike the source. They are matched by name."
        )
        new_labels = {label: matched[folder] for folder, label in label_of_folder.items()}
        domain.labels = class_labels(new_labels.get(label) for label in domain.labels)
        label_of_folder = matched
    else:
        _check_no_number_is_reused(domain.name, label_of_folder, options.folders)

    domain.classes = list(label_of_folder.values())
    domain.folders = {folder_key(folder): label for folder, label in label_of_folder.items()}


def _folder_name(entry: str) -> str:
    """Return the name of the folder that directly holds a listed image."""
    folder = os.path.dirname(_with_forward_slashes(entry))
    return os.path.basename(folder)


def _class_folders(image_folders: list[str], labels: np.ndarray) -> dict[str, str]:
    """Return the label of each folder, in the order of the folders' names.

    It is empty unless the folders and labels of the labelled images correspond one to one.
    """
    pairs = set(zip(image_folders, labels, strict=True))
    labelled_pairs = [(folder, label) for folder, label in pairs if label is not None]
    n_folders = len({folder_key(folder) for folder, _ in labelled_pairs})
    n_classes = len({label for _, label in labelled_pairs})
    if not len(labelled_pairs) == n_folders == n_classes:
        return {}
    # "a2" comes before "a10", as it does among the classes of a folder of images.
    return dict(sorted(labelled_pairs, key=lambda pair: natural_key(pair[0])))


def _disagrees_with_source(
    label_of_folder: Mapping[str, str], source_folders: Mapping[str, str]
) -> bool:
    """Return whether the source has any of a list's folders under another label."""
    for folder, label in label_of_folder.items():
        source_label = source_folders.get(folder_key(folder), label)
        if class_key(source_label) != class_key(label):
            return True
    return False


def _labels_by_source(
    list_name: str, folders: list[str], source_folders: Mapping[str, str]
) -> dict[str, str]:
    """Return the source's label for each folder, or the folder's own name if the source lacks it.

    Raises:
        InputError: If a folder would then share its label with another class.
    """
    taken_labels = {class_key(label) for label in source_folders.values()}
    label_of_folder: dict[str, str] = {}
    for folder in folders:
        label = source_folders.get(folder_key(folder))
        if label is None and class_key(folder) not in taken_labels:
            label = folder
        if not label or label in label_of_folder.values():
            raise InputError(
                f"{list_name} numbers its class folders unlike the source, and its folder "
                f"'{folder}' cannot be matched by name. Give each class one label in every list."
            )
        label_of_folder[folder] = label
    return label_of_folder


def _check_no_number_is_reused(
    list_name: str, label_of_folder: Mapping[str, str], source_folders: Mapping[str, str]
) -> None:
    """Refuse a list that shares folders with the source, and gives a new folder a source's number.

    The folder may be a new class, or the source's under another name. A list that shares no folder
    has its own way of naming them, so its labels stand.
    """
    new_folders = [folder for folder in label_of_folder if folder_key(folder) not in source_folders]
    if len(new_folders) == len(label_of_folder):
        return

    source_folder_of_label = {class_key(label): key for key, label in source_folders.items()}
    for folder in new_folders:
        label = class_key(label_of_folder[folder])
        if label.isdigit() and label in source_folder_of_label:
            raise InputError(
                f"{list_name} gives the label {label} to the folder '{folder}', and the source "
                f"gives it to '{source_folder_of_label[label]}'. If they are one class, name the "
                "folders alike. If not, give this one a label that the source does not use."
            )


def _parse_lines(path: Path, options: ReadOptions) -> tuple[list[str], list[str], list[int]]:
    """Return the entry, the label and the line number of each image. A missing label is ""."""
    text = read_text(path, options.encoding, options.notes)
    entries = []
    labels = []
    line_numbers = []
    for line_number, line in _numbered_lines(text):
        match = _IMAGE_LINE.fullmatch(line)
        if not match:
            raise InputError(
                f"{path}, line {line_number}: '{line[:_QUOTED_CHARACTERS]}' does not name an "
                "image. Write each line as an image path, then a space and its label if it has one."
            )
        label = match["label"] or ""
        entries.append(match["entry"])
        labels.append(label.strip("\"'"))
        line_numbers.append(line_number)

    if entries and all(_TWO_IMAGES.search(entry) for entry in entries):
        raise InputError(
            f"{path} names two images on each line, as a list of masks does. {MULTI_LABEL_REMEDY}"
        )
    return entries, labels, line_numbers


def _numbered_lines(text: str) -> list[tuple[int, str]]:
    """Return the stripped lines with their numbers from 1, without blank lines and comments."""
    numbered_lines = []
    for line_number, raw_line in enumerate(text.split("\n"), start=1):
        line = raw_line.strip()
        is_comment = line.startswith("#") and not _IMAGE_LINE.fullmatch(line)  # "#1.jpg" is none.
        if line and not is_comment:
            numbered_lines.append((line_number, line))
    return numbered_lines


def _check_one_class_each(path: Path, labels: list[str]) -> None:
    """Refuse a list in which every label is several numbers, which would be taken for one name."""
    if all(_MULTI_LABEL.fullmatch(label) for label in labels if label):
        # The example is taken by ``max``, which never picks the "" of a line with no label.
        raise InputError(
            f"{path} gives each image several labels, such as '{max(labels)}'. Keep one label, "
            f"or use {regression_setting()} for values. {MULTI_LABEL_REMEDY}"
        )


def _split_into_values(labels: list[str]) -> np.ndarray:
    """Split a regression's labels at spaces into texts (rows, outputs). Short rows end in ""."""
    rows = [label.split() for label in labels]
    n_outputs = max(len(row) for row in rows)
    for row in rows:
        row += [""] * (n_outputs - len(row))
    return np.array(rows, dtype=object)


def _with_forward_slashes(entry: str) -> str:
    return entry.replace("\\", "/")
