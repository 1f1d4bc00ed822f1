"""Parses a batch, whether it comes from ``PairedDataModule`` or from the user's own loaders.

Loaders give tensors, tuples or dicts, for one domain or for both. The functions here bring all of
those to one form for the training and evaluation steps: a ``DomainBatch`` for the labelled source,
and a ``DomainBatch`` for the target that the model is adapted to.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collections
from torch import Tensor
from torch.nn.functional import one_hot

from ckb_lightning.core.errors import MULTI_LABEL_REMEDY, InputError
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.tasks import task_of
from ckb_lightning.core.tensors import Inputs, row_count, select_rows, tensors_in

#: The keys under which a batch that is a dict may hold its inputs.
_INPUT_KEYS = ("inputs", "input", "image", "images", "img", "pixel_values", "features", "x")
#: The keys under which a batch that is a dict may hold its labels, in order of preference.
LABEL_KEYS = ("labels", "label", "y", "target", "targets", "class")
#: These keys hold the labels only beside a single input, by ``_INPUT_KEYS``. Beside several, or
#: beside a text's tokens, a mask is an input too.
_MASK_KEYS = ("mask", "masks", "seg")
#: How far the class probabilities of a soft label may be from summing to 1.
PROBABILITY_SUM_TOLERANCE = 0.02


class DomainBatch(NamedTuple):
    """The rows of a batch that belong to one domain.

    Attributes:
        inputs: A tensor, or a list or dict of tensors if each sample has several inputs.
        labels: A label for each row, or None if the batch has none. A target's are the *target
            labels* in training, which the user gave for a few rows to learn from. In evaluation
            they are labels that only score the model.
        source_ids: If there are several sources, the index of each row's source, (rows,).
    """

    inputs: Inputs
    labels: Any = None
    source_ids: Tensor | None = None

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return row_count(self.inputs)

    def unlabelled_rows(self) -> "DomainBatch":
        """Return the inputs of the rows with no label: -1 in integer labels, or NaN in floats."""
        if self.labels is None:
            return self

        # A row with no label has the mark in every column, so one column is enough.
        first_column = self.labels.reshape(self.n_rows, -1)[:, 0]
        # ``task_of`` calls only integers classification, so class probabilities are tested for NaN.
        if task_of(first_column).is_classification:
            is_unlabelled = first_column < 0
        else:
            is_unlabelled = first_column.isnan()
        return DomainBatch(select_rows(self.inputs, is_unlabelled))


def split_training_batch(
    batch: Any, has_several_inputs: bool = False
) -> tuple[DomainBatch | None, DomainBatch | None]:
    """Split a training batch into its source and its target.

    The target's own labels, which may come beside its inputs, are dropped so that training cannot
    see them. The target's part gets only the labels under the batch's key ``"target_labels"``.

    Args:
        batch: ``{"source": (inputs, labels), "target": inputs}``. A fit with no source leaves
            ``"source"`` out. A loader that has run out gives None in place of its part.
        has_several_inputs: Whether each sample has several inputs. It is read only if the batch has
            no source, as the source's inputs show it otherwise.

    Returns:
        The source's part and the target's. A domain is None if it is absent or its loader has run
        out, and the target is also None once the source's loader has.

    Raises:
        InputError: If the batch has another form, or the source has no labels.
    """
    keys = _keys_of(batch)
    if keys in ({"target"}, {"target", "target_labels"}):
        return None, _training_target(batch, has_several_inputs)
    if not keys >= {"source", "target"}:
        raise _malformed_training_batch()
    if batch["source"] is None:
        return None, None

    source = unpack_batch(batch["source"])
    if source.labels is None:
        raise _malformed_training_batch()
    source = source._replace(source_ids=batch.get("source_ids"))
    if batch["target"] is None:
        return source, None

    has_several_inputs = not isinstance(source.inputs, Tensor)
    return source, _training_target(batch, has_several_inputs)


def split_evaluation_batch(
    batch: Any, default: str, has_several_inputs: bool = False
) -> dict[str, DomainBatch]:
    """Split an evaluation batch into a part for each domain that it holds.

    Args:
        batch: A dict with the key ``"source"``, ``"target"`` or both, or one domain's batch.
        default: The domain of a batch that names none.
        has_several_inputs: Whether each sample has several inputs.

    Returns:
        The parts, under ``"source"`` and ``"target"``. A domain that is absent or None is left out.
    """
    if not _is_keyed_by_domain(batch):
        batch = {default: batch}

    parts = {}
    if batch.get("source") is not None:
        source = unpack_batch(batch["source"], has_several_inputs)
        parts["source"] = source._replace(source_ids=batch.get("source_ids"))
    if batch.get("target") is not None:
        parts["target"] = unpack_batch(batch["target"], has_several_inputs)
    return parts


def unpack_batch(batch: Any, has_several_inputs: bool = False) -> DomainBatch:
    """Separate the inputs of one domain's batch from its labels.

    Args:
        batch: The inputs alone, a sequence that starts with the inputs and the labels, or a dict.
        has_several_inputs: Whether each sample has several inputs. A sequence of tensors is then
            the inputs alone, and not ``(inputs, labels)``.

    Raises:
        InputError: If a dict holds no tensor apart from its labels.

    Example:
        >>> part = unpack_batch({"image": torch.zeros(2, 3), "label": torch.tensor([0, 1])})
        >>> part.inputs.shape, part.labels
        (torch.Size([2, 3]), tensor([0, 1]))
    """
    if isinstance(batch, Mapping):
        return _unpack_dict(batch)
    if isinstance(batch, Tensor):
        return DomainBatch(batch)
    # With labels beside them, several inputs would be nested as a list or dict in ``batch[0]``.
    if has_several_inputs and isinstance(batch[0], Tensor):
        return DomainBatch(batch)
    return DomainBatch(*batch[:2])


def domain_of_loader(loaders: object, index: int, default: str) -> str:
    """Return the domain that one of the Trainer's evaluation loaders stands for.

    A loader in a dict goes by its key, if that contains "target" or "source". Otherwise the first
    loader has the default domain, and every later one is the target's.

    Args:
        loaders: One loader, or a list or dict of them.
        index: The position of the loader in question.
        default: The domain of a first loader whose name says nothing.
    """
    if isinstance(loaders, Mapping):
        name = str(list(loaders)[index]).lower()
        if "target" in name:
            return "target"
        if "source" in name:
            return "source"
    if index == 0:
        return default
    return "target"


def class_probabilities(labels: Tensor, n_classes: int) -> Tensor:
    """Return a batch's labels as class probabilities, (rows, classes). Indices become one-hot.

    Args:
        labels: A class index for each row, or probabilities (rows, classes).
        n_classes: The number of classes.

    Raises:
        InputError: If the labels are neither.
    """
    has_one_number_a_row = labels.numel() == len(labels)
    if not has_one_number_a_row:
        _check_probabilities(labels, n_classes)
        return labels

    has_fractions = labels.is_floating_point() and (labels % 1).any()
    if not has_fractions:
        with suppress(RuntimeError):  # An index is out of range.
            return one_hot(labels.reshape(-1).long(), n_classes)
    raise InputError(
        f"Labels must be class indices from 0 to {n_classes - 1}. For values, use CKBRegressor."
    )


def append_labelled_target_rows(source: Any, target: DomainBatch | None) -> DomainBatch:
    """Return the source's rows, followed by those of the target's rows that have a label.

    A step that does not adapt trains on these rows as one batch. If the target has labels, the
    result has no ``source_ids``.

    Args:
        source: The source's ``DomainBatch``, with class probabilities or values (rows, outputs). It
            is never None, and is typed ``Any`` only because the caller's variable is optional.
        target: The target's ``DomainBatch`` or None. Its labels are the target labels in the same
            form, with NaN in each row that has none.
    """
    if target is None or target.labels is None:
        return source

    is_labelled = target.labels.isfinite().all(1)

    def join(source_rows: Tensor, target_rows: Tensor) -> Tensor:
        return torch.cat([source_rows, target_rows[is_labelled]])

    # If a sample has several inputs, this joins each of the source's tensors with the target's.
    inputs = apply_to_collections(source.inputs, target.inputs, dtype=Tensor, function=join)
    return DomainBatch(inputs, join(source.labels, target.labels))


def _keys_of(batch: object) -> set[str]:
    """Return the keys of a batch that is a dict. Any other batch has none."""
    if isinstance(batch, Mapping):
        return set(batch)
    return set()


def _is_keyed_by_domain(batch: object) -> bool:
    keys = _keys_of(batch)
    if "source" in keys:
        return True
    # Beside a key such as "image", "target" means the labels and not the domain.
    return "target" in keys and keys.isdisjoint(_INPUT_KEYS)


def _training_target(batch: Mapping[str, Any], has_several_inputs: bool) -> DomainBatch:
    """Return the target's inputs with any ``"target_labels"``, and without its own labels."""
    inputs = unpack_batch(batch["target"], has_several_inputs).inputs
    return DomainBatch(inputs, batch.get("target_labels"))


def _unpack_dict(batch: Mapping[Any, object]) -> DomainBatch:
    """Take the labels by their key, and the inputs from the other entries that hold tensors.

    If exactly one of those entries has a key in ``_INPUT_KEYS``, or there is only one entry, its
    value is the input. Otherwise the inputs are a dict of all those entries.
    """
    label_keys: tuple[str, ...] = LABEL_KEYS
    if sum(key in batch for key in _INPUT_KEYS) == 1:
        label_keys += _MASK_KEYS
    label_key = next((key for key in label_keys if key in batch), None)
    labels = batch.get(label_key)

    candidates = {}
    for key, value in batch.items():
        if key != label_key and tensors_in(value):
            candidates[key] = value
    if not candidates:
        raise InputError(f"A batch has no tensors to take as inputs, only {short_list(batch)}.")

    input_keys = [key for key in candidates if key in _INPUT_KEYS]
    if not input_keys:
        input_keys = list(candidates)
    if len(input_keys) == 1:
        return DomainBatch(candidates[input_keys[0]], labels)
    return DomainBatch(candidates, labels)


def _check_probabilities(labels: Tensor, n_classes: int) -> None:
    """Refuse labels unless each row has a number for each class, and sums to 1 or to NaN.

    NaN marks a target row that has no label.
    """
    if labels.shape[1:] == (n_classes,):
        distances_from_one = (labels.sum(1) - 1).abs()
        # The test is negated so that NaN passes, as any comparison with NaN is false.
        if not (distances_from_one > PROBABILITY_SUM_TOLERANCE).any():
            return
    raise InputError(
        f"Each sample needs one class index, or {n_classes} probabilities that sum to 1. "
        f"{MULTI_LABEL_REMEDY}"
    )


def _malformed_training_batch() -> InputError:
    return InputError(
        "A training batch must be {'source': (inputs, labels), 'target': inputs}. Use "
        "PairedDataModule, or return a dict of two loaders with those keys."
    )
