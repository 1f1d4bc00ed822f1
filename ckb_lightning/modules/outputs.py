"""A model's outputs for the rows of a split, without a Trainer."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.data import PairedDataModule
from ckb_lightning.data.loaders import Split
from ckb_lightning.modules.batches import Part
from ckb_lightning.networks import Outputs

#: The bottleneck's features stand in for wider embeddings.
_WIDEST = 4096


def outputs(model: Any, split: Split, source: bool = False) -> Outputs:
    """On the CPU. In regression, the scores are in the labels' own units.

    With ``source``, batch norm uses the source's statistics.
    """
    size = 512 if len(split.rows.shape) == 1 else 32
    parts = []
    for positions in np.split(np.arange(len(split)), range(size, len(split), size)):
        origins = split.source_ids(positions).get("source_ids")
        found = model.infer(Part(split.fetch(positions, seed=0)[0], None, origins), source)
        found = found._replace(scores=model.network.labels.undo(found.scores))
        parts.append([part.float().cpu() for part in found])
    return Outputs(*map(torch.cat, zip(*parts, strict=True)))


class Samples(NamedTuple):
    """Embeddings of some of each domain, with the target's ``scores`` and ``rows``."""

    source: Tensor
    labels: Tensor
    target: Tensor
    scores: Tensor
    rows: np.ndarray


def samples(model: Any, data: PairedDataModule) -> Samples | None:
    """It is None if there is no source, or too little to judge."""
    if data.source is None:
        return None
    most = 2000 if len(data.split("train").rows.shape) == 1 else 800
    source, target = data.split("train").sample(2 * most), data.unlabelled().sample(most)
    if min(len(source), len(target)) < 2 or source.labels is None:
        return None
    known, found = outputs(model, source, source=True), outputs(model, target)
    wide = found.embeddings.shape[1] > _WIDEST
    seen, unseen = (x.features if wide else x.embeddings for x in (known, found))
    if not all(x.isfinite().all() for x in (seen, unseen)):
        return None
    return Samples(seen, source.labels[source.indices], unseen, found.scores, target.indices)
