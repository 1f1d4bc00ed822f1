"""A model's outputs for the rows of a split, without a Trainer."""

import numpy as np
import torch

from ckb_lightning.data.loaders import Split
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.networks import Outputs


@torch.no_grad()
def outputs(model: AdaptationModule, split: Split) -> Outputs:
    """On the CPU. In regression, the scores are in the labels' own units."""
    size = 512 if len(split.rows.shape) == 1 else 32
    parts = []
    with model.evaluating():
        for positions in np.split(np.arange(len(split)), range(size, len(split), size)):
            found = model.infer(split.fetch(positions, seed=0)[0])
            found = found._replace(scores=model.network.labels.undo(found.scores))
            parts.append([part.float().cpu() for part in found])
    return Outputs(*map(torch.cat, zip(*parts, strict=True)))
