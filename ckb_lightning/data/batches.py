"""The forms in which a batch may come, from our DataModule or from the user's loaders."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collections
from torch import Tensor
from torch.nn.functional import one_hot

from ckb_lightning.core.errors import InputError, listing
from ckb_lightning.core.tensors import row_count, select, tensors_in

_DOMAINS = ("source", "target")
_INPUT_KEYS = ("inputs", "input", "image", "images", "img", "pixel_values", "features", "x")
_LABEL_KEYS = ("labels", "label", "y", "target", "targets", "class")


class Part(NamedTuple):
    """One domain's share of a batch. The inputs are a tensor, or a list or dict of them."""

    inputs: Any
    labels: Any = None
    origins: Tensor | None = None

    @property
    def rows(self) -> int:
        return row_count(self.inputs)

    def unlabelled(self) -> "Part":
        """Its rows whose label is -1 or NaN."""
        if self.labels is None:
            return self
        labels = self.labels.reshape(self.rows, -1)[:, 0]
        return Part(
            select(self.inputs, labels.isnan() if labels.is_floating_point() else labels < 0)
        )


def unpack(part: Any, several: bool = False) -> Part:
    """From ``inputs``, ``(inputs, labels)`` or a dict. ``several`` if a sample has such inputs."""
    if isinstance(part, Mapping):
        label = next((key for key in _LABEL_KEYS if key in part), None)
        rest = {key: value for key, value in part.items() if key != label and tensors_in(value)}
        if not rest:
            raise InputError(f"A batch has no tensors to take as inputs, only {listing(part)}.")
        named = [key for key in rest if key in _INPUT_KEYS] or list(rest)
        return Part(rest[named[0]] if len(named) == 1 else rest, part.get(label))
    if isinstance(part, Tensor) or (several and isinstance(part[0], Tensor)):
        return Part(part)
    return Part(*part[:2])


def by_domain(batch: Any, default: str, several: bool = False) -> dict[str, Part]:
    """A batch that names no domain is taken to be ``default``. An absent part is left out."""
    keys = set(batch) if isinstance(batch, Mapping) else set()
    if "source" not in keys and ("target" not in keys or keys & set(_INPUT_KEYS)):
        batch = {default: batch}
    parts = {name: unpack(batch[name], several) for name in _DOMAINS if batch.get(name) is not None}
    if "source" in parts:
        parts["source"] = parts["source"]._replace(origins=batch.get("source_ids"))
    return parts


def training_parts(batch: Any, several: bool = False) -> tuple[Part | None, Part | None]:
    """The source and the target. A loader that ran out is None.

    Labels beside the target's inputs are dropped here. Only the batch's ``target_labels`` count.
    """
    if isinstance(batch, Mapping) and {"target"} <= set(batch) <= {"target", "target_labels"}:
        return None, Part(unpack(batch["target"], several).inputs, batch.get("target_labels"))
    named = isinstance(batch, Mapping) and batch.keys() >= set(_DOMAINS)
    source = unpack(batch["source"]) if named and batch["source"] is not None else None
    if not named or (source is not None and source.labels is None):
        raise InputError(
            "A training batch must be {'source': (inputs, labels), 'target': inputs}. Use "
            "PairedDataModule, or return a dict of two loaders with those keys."
        )
    source = None if source is None else source._replace(origins=batch.get("source_ids"))
    if source is None or batch["target"] is None:
        return source, None
    inputs = unpack(batch["target"], not isinstance(source.inputs, Tensor)).inputs
    return source, Part(inputs, batch.get("target_labels"))


def class_probabilities(labels: Tensor, classes: int) -> Tensor:
    """Return a batch's class indices (n,) or probabilities (n, classes) in the latter form.

    Raises:
        InputError: If the labels are neither.
    """
    if labels.numel() != len(labels):
        if labels.shape[1:] != (classes,) or ((labels.sum(1) - 1).abs() > 0.02).any():
            raise InputError(
                f"Each sample needs one class index, or {classes} probabilities that sum to 1. "
                "Multi-label data is not supported: train one classifier for each label."
            )
        return labels
    are_whole = not labels.is_floating_point() or not (labels % 1).any()
    if are_whole:
        with suppress(RuntimeError):  # An index is out of range.
            return one_hot(labels.reshape(-1).long(), classes)
    raise InputError(
        f"Labels must be class indices from 0 to {classes - 1}. For values, use CKBRegressor, or "
        "SelfTraining(AdaptiveRegressor())."
    )


def with_labelled_rows(source: Any, target: Part | None) -> Part:
    """The source, joined by the target's rows that have a label. Labels here are dense."""
    if target is None or target.labels is None:
        return source
    rows = target.labels.isfinite().all(1)
    inputs = apply_to_collections(
        source.inputs, target.inputs, Tensor, lambda s, t: torch.cat([s, t[rows]])
    )
    return Part(inputs, torch.cat([source.labels, target.labels[rows]]))


def domain_of(loaders: Any, index: int, default: str) -> str:
    """Of an evaluation loader, by its name. Only the first unnamed one can be the source's."""
    name = str(list(loaders)[index]).lower() if isinstance(loaders, Mapping) else ""
    named = [domain for domain in _DOMAINS if domain in name]
    return named[-1] if named else "target" if index else default
