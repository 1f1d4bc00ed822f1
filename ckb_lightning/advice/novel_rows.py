"""The target's rows that fit no class of the source, after a fit by any method."""

import numpy as np
import torch
from torch.nn.functional import one_hot

from ckb_lightning.advice.outputs import Samples
from ckb_lightning.labelling import Problem
from ckb_lightning.labelling.diagnosis import FEWEST_ROWS
from ckb_lightning.labelling.ensemble import plain_float32
from ckb_lightning.labelling.novelty import novelty
from ckb_lightning.schema import Schema

#: A group has rows this far above the threshold. Known rows that are only hard lie just above it.
_CLEARLY = 0.6


def novel_group(samples: Samples, schema: Schema) -> np.ndarray:
    """Those of the sample that form a group, and that no added class has taken."""
    classes = samples.labels.unique(return_inverse=True)[1]
    if min(len(samples.source), len(samples.target)) < FEWEST_ROWS or not classes.any():
        return samples.rows[:0]
    with plain_float32(0):
        problem = Problem.scaled(samples.source, one_hot(classes).float(), samples.target)
        margins = novelty(problem, 0.1).margins
    margins[torch.isin(samples.scores.argmax(1), torch.tensor(schema.foreign))] = 0
    grouped = (margins > _CLEARLY).float().mean() > 0.05
    return samples.rows[(margins > 0).numpy() & bool(grouped)]
