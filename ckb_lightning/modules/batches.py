"""The forms in which a batch may come, from our DataModule or from the user's loaders."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from lightning import Trainer
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ckb_lightning.errors import InputError, listing, warn

_DOMAINS = ("source", "target")
_INPUT_KEYS = ("inputs", "input", "image", "images", "img", "pixel_values", "features", "x")
_LABEL_KEYS = ("labels", "label", "y", "target", "targets", "class")


class Part(NamedTuple):
    """One domain's share of a batch. The inputs are a tensor, or a list or dict of them."""

    inputs: Any
    labels: Tensor | None = None
    origins: Tensor | None = None

    @property
    def rows(self) -> int:
        return len(tree_leaves(self.inputs)[0])


def unpack(part: Any, several: bool = False) -> Part:
    """From ``inputs``, ``(inputs, labels)`` or a dict. ``several`` if a sample has such inputs."""
    if isinstance(part, Mapping):
        label = next((key for key in _LABEL_KEYS if key in part), None)
        rest = {
            k: v for k, v in part.items() if k != label and isinstance(tree_leaves(v)[0], Tensor)
        }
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


def is_sourceless(batch: Any) -> bool:
    return isinstance(batch, Mapping) and {"target"} <= set(batch) <= {"target", "target_labels"}


def training_parts(batch: Any, several: bool = False) -> tuple[Part | None, Part | None]:
    """The source and the target. A loader that ran out is None.

    Labels beside the target's inputs are dropped here. Only the batch's ``target_labels`` count.
    """
    if is_sourceless(batch):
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


def evaluation_parts(
    batch: Any, index: int, trainer: Trainer | None, several: bool, default: str = "source"
) -> list[tuple[str, Part]]:
    """A validation or test batch by domain. ``index`` is its loader's, if they take turns."""
    evaluating = trainer is not None and (trainer.evaluating or trainer.sanity_checking)
    combined = trainer._evaluation_loop._combined_loader if trainer and evaluating else None
    loaders = getattr(combined, "iterables", None)
    if combined is None or not isinstance(loaders, Mapping | Sequence):
        return list(by_domain(batch, default, several).items())
    if combined._mode in ("min_size", "max_size_cycle") and len(loaders) > 1:
        warn(f"The mode '{combined._mode}' may drop or repeat rows in scores. Use 'sequential'.")
    keys = list(loaders) if isinstance(loaders, Mapping) else list(range(len(loaders)))
    pieces = (
        {index: batch}
        if combined._mode == "sequential"
        else dict(enumerate(batch[k] for k in keys))
    )
    parts: list[tuple[str, Part]] = []
    for position, piece in pieces.items():
        names = [name for name in _DOMAINS if name in str(keys[position]).lower()]
        # Only one unnamed loader can be the source's, or a target's labels could steer the run.
        domain = names[-1] if names else "target" if position else default
        if not names and domain != default:
            warn(
                "The validation loaders are not named, so the first is scored as the source and "
                "the rest as the target. To choose, return {'source': ..., 'target': ...}."
            )
        parts += by_domain(piece, domain, several).items()
    return parts


def fingerprints(inputs: Any) -> Tensor:
    """An integer for each row, the same for equal rows in any batch."""
    flat = [leaf.detach().reshape(len(leaf), -1).float() for leaf in tree_leaves(inputs)]
    bits = torch.cat(flat, 1).view(torch.int32)
    positions = torch.arange(1, bits.shape[1] + 1, device=bits.device)
    return (bits * (positions.pow(3) * 2654435761 % 2147483647)).sum(1)


def like(weight: Tensor, inputs: Any) -> Any:
    """On the weight's device, and if they are floats in its precision."""
    return tree_map_only(
        Tensor, lambda x: x.to(weight if x.is_floating_point() else weight.device), inputs
    )


def are_images(inputs: Any) -> bool:
    return isinstance(inputs, Tensor) and inputs.ndim == 4
