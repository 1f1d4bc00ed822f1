"""The estimate of a trained classifier's accuracy, whichever method trained it."""

import numpy as np
import torch

from ckb_lightning.advice.outputs import Samples
from ckb_lightning.labelling import default_panel, label
from ckb_lightning.labelling.diagnosis import Estimate, estimate_accuracy
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.readers.answers import Answers


def assess(
    model: AdaptationModule, some: Samples | None, answers: Answers | None
) -> Estimate | None:
    """Its teacher's, or else that of an ensemble that is fitted now to ``some`` embeddings."""
    objective = model.objective
    if model.teacher is not None and model.teacher.adapts:
        return model.teacher.estimate
    if some is None:
        return None
    if objective.terms and not objective.context.fixed_embeddings:
        return None  # The embeddings have learnt the method's mistakes, and would vouch for them.
    given = answers.labels[some.rows] if answers else torch.full((len(some.rows),), -1)
    panel = default_panel(steps=min(model.global_step, 400))
    vote = label(some.source, some.labels, some.target, panel, answers=given)
    if not (rows := given < 0).any():
        return None
    labels = torch.nn.functional.pad(vote.labels, (0, some.scores.shape[1] - vote.labels.shape[1]))
    return estimate_accuracy(labels[rows], vote.unadapted[rows], some.scores.argmax(1)[rows])


def is_calibrated(model: AdaptationModule, confidence: np.ndarray | None) -> bool:
    """Whether the temperature has brought the mean confidence to the teacher's estimate."""
    estimate = model.teacher.estimate if model.teacher else None
    if estimate is None or model.hparams["class_weights"]:
        return False
    return confidence is None or bool(abs(np.nanmean(confidence) - estimate.accuracy) < 0.05)
