"""The estimate of a trained classifier's accuracy, whichever method trained it."""

from dataclasses import replace

import numpy as np
import torch

from ckb_lightning.advice.outputs import Samples
from ckb_lightning.labelling import default_panel, label
from ckb_lightning.labelling.diagnosis import Estimate, estimate_accuracy
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.modules.tasks import decided
from ckb_lightning.readers.answers import Answers


def assess(
    model: AdaptationModule, some: Samples | None, answers: Answers | None
) -> Estimate | None:
    """Its teacher's, or else that of an ensemble that is fitted now to ``some`` embeddings."""
    objective = model.objective
    if model.teacher is not None and model.teacher.adapts:
        estimate = model.teacher.estimate
        return _as_decided(estimate, model, some.scores) if estimate and some else estimate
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


def _as_decided(estimate: Estimate, model: AdaptationModule, scores: torch.Tensor) -> Estimate:
    """Less the accuracy that class weights or a threshold give up."""
    weights = model.objective.context.class_weights
    chances = (scores if weights is None else scores - weights.cpu().log()).softmax(1)
    chosen = decided(scores.softmax(1), model.positive, model.threshold)
    lost = float((chances.amax(1) - chances.gather(1, chosen[:, None])[:, 0]).mean())
    lower = {name: max(getattr(estimate, name) - lost, 0) for name in ("accuracy", "low", "high")}
    return replace(estimate, **lower)


def is_calibrated(model: AdaptationModule, confidence: np.ndarray | None) -> bool:
    """Whether the temperature has brought the mean confidence to the teacher's estimate."""
    if not (model.teacher and (estimate := model.teacher.estimate) and model.is_calibrated):
        return False
    return (
        confidence is None
        or model.threshold is not None
        or bool(abs(np.nanmean(confidence) - estimate.accuracy) < 0.05)
    )
