"""Labels that come as an array of their own, beside the inputs of a feature file or from Python.

Class labels may be names, numbers, one-hot rows, or indices into a second array of class names. All
become names, because the classes of the labelled source and of later data are matched by name. A
*feature file* holds arrays, as a ``.npz`` or a ``.mat`` file does. The *source* is the labelled
data that a model learns from, and a ``Domain`` is one data set as a reader returns it.
"""

from pathlib import Path

import numpy as np

from ckb_lightning.core.errors import MULTI_LABEL_REMEDY, InputError
from ckb_lightning.core.spelling import regression_setting, setting
from ckb_lightning.core.tasks import UNLABELLED
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.labels import class_labels, value_labels
from ckb_lightning.readers.numbers import NUMERIC_KINDS
from ckb_lightning.readers.options import ReadOptions


def add_labels(
    domain: Domain, labels: np.ndarray, classes: np.ndarray | None, options: ReadOptions
) -> None:
    """Check an array of labels, and store it in the domain.

    Args:
        domain: The inputs that the labels belong to. It is changed in place.
        labels: One row for each row of the domain, or one row vector of the shape (1, rows).
        classes: The class names that numeric labels index. With None, or if the labels are text,
            each label is itself the name of its class.
        options: Their ``task`` says whether the labels are classes or values.

    Raises:
        InputError: If there is not one label for each row, or if the labels do not suit the task.
    """
    n_rows = len(domain)
    is_row_vector = labels.ndim == 2 and len(labels) == 1
    if is_row_vector and n_rows != 1:
        labels = labels.T
    if labels.shape[:1] != (n_rows,):
        raise InputError(
            f"{domain.name} has features of shape {(n_rows, *domain.rows.shape)} and labels "
            f"of shape {labels.shape}. Save one row of each per sample."
        )

    if options.task.is_classification:
        _add_class_labels(domain, labels, classes, options)
    else:
        # A value that is missing, or is a code such as -999, is refused in a source and else NaN.
        domain.labels = value_labels(labels, domain.name, options)


def _add_class_labels(
    domain: Domain, labels: np.ndarray, classes: np.ndarray | None, options: ReadOptions
) -> None:
    """Store each row's class name: the label itself, or the one of ``classes`` that it indexes."""
    path = Path(domain.name)
    were_one_hot = labels.size > len(labels)
    labels = _one_label_per_row(path, labels)
    labels_are_text = labels.dtype.kind in "US"
    if classes is None or labels_are_text:
        domain.labels = class_labels(labels)  # Each becomes text, or None if it is blank or NaN.
        return

    names = class_labels(classes.ravel())
    first_label = 0  # The index of a one-hot row's 1 counts from 0, whatever wrote the file.
    if not were_one_hot:
        first_label = _infer_first_label(path, labels, len(names), options)
    # A label of NaN becomes a negative index, which marks an unlabelled row.
    indices = np.nan_to_num(labels.astype(float), nan=UNLABELLED) - first_label

    indices_are_invalid = indices.max() >= len(names) or (indices % 1).any()
    names_are_distinct = len(set(names) - {None}) == len(names)  # A blank name has become None.
    if indices_are_invalid or not names_are_distinct:
        raise InputError(
            f"{path} has labels from {labels.min()} to {labels.max()} and {len(set(names))} "
            "distinct 'classes'. Each label must be the position of its name in 'classes'."
        )

    # Every negative index is raised to ``UNLABELLED``, -1, which picks the None after the names.
    indices = np.maximum(indices, UNLABELLED).astype(int)
    domain.labels = np.array([*names, None])[indices]
    domain.classes = list(names)
    domain.first_label = first_label  # The model keeps this, to count later data's labels alike.


def _one_label_per_row(path: Path, labels: np.ndarray) -> np.ndarray:
    """Return class labels as (rows,). One-hot rows become indices, and other rows are refused."""
    labels = labels.reshape(len(labels), -1)
    if labels.shape[1] <= 1:
        return labels.ravel()

    is_numeric = labels.dtype.kind in NUMERIC_KINDS
    is_one_hot = is_numeric and (np.count_nonzero(labels, axis=1) == 1).all()
    if not is_one_hot:
        raise InputError(
            f"{path} has labels of shape {labels.shape}. Save one class per sample, or use "
            f"{regression_setting()} to predict several numbers. {MULTI_LABEL_REMEDY}"
        )
    return labels.argmax(1)


def _infer_first_label(path: Path, labels: np.ndarray, n_classes: int, options: ReadOptions) -> int:
    """Return the label of the first class, 0 or 1.

    The labels settle it if they include 0, or if their highest is ``n_classes``: it is then 1 if
    all are positive, and else 0. Otherwise ``options.first_label`` decides, which is the user's
    setting or else how the source counted. If that option is None, the count starts at 1 only in a
    MATLAB file whose labels are all positive.

    The user gets a note if the count starts at 1, or starts at 0 although all labels are positive.
    """
    all_are_positive = np.nanmin(labels) >= 1
    reaches_class_count = np.nanmax(labels) == n_classes
    is_matlab = path.suffix.lower() == ".mat"
    labels_settle_it = (labels == 0).any() or reaches_class_count

    if options.first_label is not None and not labels_settle_it:
        first_label = options.first_label
    elif all_are_positive and (reaches_class_count or is_matlab):
        first_label = 1
    else:
        first_label = 0

    if first_label or all_are_positive:
        options.notes.append(
            f"its labels count the classes from {first_label} ({setting('first_label')})"
        )
    return first_label
