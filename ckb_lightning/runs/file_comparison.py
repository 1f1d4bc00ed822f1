"""The work of ``ckb compare``: how far apart two data sets are, starting from their files.

Each of the two *sides*, the source and the target, is turned into features. ``compare`` then gives
three distances, each with the p-value of a permutation test: the maximum mean discrepancy (MMD),
kernel Bures, and the Conditional Kernel Bures distance (CKB). CKB is conditioned on the files' own
labels, or else on a checkpoint's predictions. It is left out if there are neither.

With a checkpoint, a distance and its p-value rest on different vectors and rows. The distance is
between the model's *features*, which its head takes, over all usable rows. But a network treats the
rows that it was trained on differently, and a test would take that for a shift. So the tests use
the backbone's output, the *embeddings*, and only of rows whose embeddings owe nothing to the fit.

Every list of paths, sides, features, labels or masks here has the source first, then the target.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.comparison import compare
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tasks import UNLABELLED
from ckb_lightning.core.tensors import is_labelled
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.labels import class_key
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.runs.comparison_features import FeatureSettings, Side, load_sides
from ckb_lightning.storage.files import StrPath

LabelKind = Literal["true", "predicted"]

#: A side needs at least this many rows to be compared.
_MIN_ROWS = 2


@dataclass(frozen=True)
class ComparisonSettings:
    """The keyword arguments of ``compare``.

    Attributes:
        epsilon: CKB's regulariser ε.
        permutations: The number of permutations in each test.
        test_size: The maximum number of rows of each side that a test uses.
        seed: The seed of the sampled rows and of the permutations.
    """

    epsilon: float
    permutations: int
    test_size: int
    seed: int


@dataclass
class Distance:
    """One measure of the shift between the sides. Its fields are stored in the command's JSON.

    Attributes:
        value: The squared distance.
        p_value: The p-value of the hypothesis of no shift, or None if no fair test is possible.
    """

    value: float
    p_value: float | None


@dataclass
class FileComparison:
    """The result of comparing two files.

    Attributes:
        distances: ``mmd``, ``kernel_bures`` and, if there are labels, ``ckb``.
        source_rows: The number of the source's rows that were usable.
        target_rows: The number of the target's rows that were usable.
        label_kind: Which labels CKB is conditioned on, or None if there are none.
    """

    distances: dict[str, Distance]
    source_rows: int
    target_rows: int
    label_kind: LabelKind | None


def compare_files(
    paths: Sequence[StrPath],
    read_options: Sequence[ReadOptions],
    feature_settings: FeatureSettings,
    settings: ComparisonSettings,
) -> FileComparison:
    """Read two data sets, and measure and test the shift between them.

    A row is usable if its features are finite and, where labels are used, it has one.

    Args:
        paths: The source's path and the target's.
        read_options: How to read each of the two.
        feature_settings: How to turn their rows into features.
        settings: The settings of the distances and their tests.

    Raises:
        InputError: If a file cannot be read or does not suit the model, or has too few usable rows.
    """
    sides = load_sides(paths, read_options, feature_settings)
    labels, label_kind = _choose_labels(sides)

    features = [side.features for side in sides]
    usable = [side.features.isfinite().all(1) for side in sides]
    if labels is not None:
        # A row with no label has the class -1, or a value that is NaN.
        for index, side_labels in enumerate(labels):
            usable[index] &= torch.from_numpy(is_labelled(side_labels))
    source_rows, target_rows = _count_rows(usable)
    if min(source_rows, target_rows) < _MIN_ROWS:
        raise InputError("Each side needs two or more usable samples. Check the files.")

    if feature_settings.ckpt_path:
        # ``compare`` always tests. These p-values are replaced below, so one permutation will do.
        distances = _compare_rows(features, labels, usable, replace(settings, permutations=1))
        p_values = _p_values_on_unseen_rows(sides, labels, usable, settings)
        for name, distance in distances.items():
            distance.p_value = p_values.get(name)
    else:
        distances = _compare_rows(features, labels, usable, settings)
    return FileComparison(distances, source_rows, target_rows, label_kind)


def _p_values_on_unseen_rows(
    sides: list[Side],
    labels: list[Tensor] | None,
    usable: list[Tensor],
    settings: ComparisonSettings,
) -> dict[str, float | None]:
    """Return each distance's p-value, from the embeddings of the rows that are ``is_unseen``.

    Those rows are new data, the source's held-out rows, and the fit's target if the backbone learnt
    nothing. The result is empty if either side has too few of them.
    """
    embeddings = []
    testable = []
    for side, is_usable in zip(sides, usable, strict=True):
        assert side.model_outputs is not None
        embeddings.append(side.model_outputs.embeddings)
        testable.append(is_usable & side.model_outputs.is_unseen)
    if min(_count_rows(testable)) < _MIN_ROWS:
        return {}

    distances = _compare_rows(embeddings, labels, testable, settings)
    return {name: distance.p_value for name, distance in distances.items()}


def _compare_rows(
    vectors: list[Tensor],
    labels: list[Tensor] | None,
    masks: list[Tensor],
    settings: ComparisonSettings,
) -> dict[str, Distance]:
    """Compare the rows that the ``masks`` select. With no ``labels``, CKB is left out."""
    # ``compare`` takes both sides' vectors, and then both sides' labels.
    arguments = _select_rows(vectors, masks)
    if labels is not None:
        arguments += _select_rows(labels, masks)
    results = compare(*arguments, **asdict(settings))
    return {name: Distance(result.value, result.p_value) for name, result in results.items()}


def _select_rows(tensors: list[Tensor], masks: list[Tensor]) -> list[Tensor]:
    return [tensor[mask] for tensor, mask in zip(tensors, masks, strict=True)]


def _count_rows(masks: list[Tensor]) -> list[int]:
    return [int(mask.sum()) for mask in masks]


def _choose_labels(sides: list[Side]) -> tuple[list[Tensor] | None, LabelKind | None]:
    """Return both sides' labels and their kind: the files' own, the predicted ones, or None."""
    source, target = sides
    true_labels = _encode_labels(source.domain, target.domain)
    if true_labels is not None:
        return true_labels, "true"
    # Only a checkpoint gives ``model_outputs``. Its predictions then label both sides.
    if source.model_outputs is not None and target.model_outputs is not None:
        return [source.model_outputs.labels, target.model_outputs.labels], "predicted"
    return None, None


def _encode_labels(source: Domain, target: Domain) -> list[Tensor] | None:
    """Return the labels from both files as tensors, or None if they cannot be compared.

    A file's labels are class names (rows,), or a regression's values (rows, outputs).
    """
    if source.labels is None or target.labels is None:
        return None
    if source.labels.shape[1:] != target.labels.shape[1:]:  # Their tasks or their outputs differ.
        return None
    if source.has_class_labels:
        return _encode_classes(source.labels, target.labels)
    return [torch.tensor(values, dtype=torch.float32) for values in (source.labels, target.labels)]


def _encode_classes(source: np.ndarray, target: np.ndarray) -> list[Tensor] | None:
    """Return both sides' class indices, matched by name, or None if they share no class.

    A row with no label gets -1.
    """
    source_keys = _class_keys(source)
    target_keys = _class_keys(target)
    shared_keys = set(source_keys) & set(target_keys)
    if not shared_keys - {None}:
        return None

    # The classes are those of either side. None and an empty name are left out, and so get -1.
    classes = sorted({key for key in source_keys + target_keys if key})
    index_of: dict[str | None, int] = {key: index for index, key in enumerate(classes)}
    source_indices = [index_of.get(key, UNLABELLED) for key in source_keys]
    target_indices = [index_of.get(key, UNLABELLED) for key in target_keys]
    return [torch.tensor(source_indices), torch.tensor(target_indices)]


def _class_keys(names: np.ndarray) -> list[str | None]:
    """Return class names in a form in which 5 and 5.0 are equal. None stays, for no label."""
    return [None if name is None else class_key(name) for name in names]
