"""The panel's view of a trained classifier, whichever method trained it."""

import numpy as np
import torch

from ckb_lightning.advice.outputs import Samples
from ckb_lightning.labelling import default_panel, label
from ckb_lightning.labelling.trust import Trust, judge
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.readers.answers import Answers


def assess(
    model: AdaptationModule, some: Samples | None, answers: Answers | None, own: bool = True
) -> Trust | None:
    """From the model's ``own`` panel, or else from one that votes now on ``some`` embeddings."""
    objective = model.objective
    if own and objective.verdict is not None:
        return Trust(**objective.verdict.trust) if objective.verdict.trust else None
    if some is None:
        return None
    if objective.terms and not objective.context.fixed_embeddings:
        return None  # The embeddings have learnt the method's mistakes, and would vouch for them.
    given = answers.labels[some.rows] if answers else torch.full((len(some.rows),), -1)
    panel = default_panel(steps=min(objective.steps, 400))
    vote = label(some.source, some.labels, some.target, panel, answers=given)
    if not (rows := given < 0).any():
        return None
    labels = torch.nn.functional.pad(vote.labels, (0, some.scores.shape[1] - vote.labels.shape[1]))
    return judge(labels[rows], vote.unadapted[rows], some.scores.argmax(1)[rows])


def is_calibrated(
    model: AdaptationModule, trust: Trust | None, confidence: np.ndarray | None
) -> bool:
    """A run that stops early, or averages its weights, misses the last step's calibration."""
    if trust is None or confidence is None or model.objective.verdict is None:
        return False
    plain = model.objective.context.class_weights is None
    return plain and bool(abs(np.nanmean(confidence) - trust.accuracy) < 0.05)
