"""The panel's view of a trained classifier, whichever method trained it."""

import numpy as np
import torch

from ckb_lightning.advice.outputs import outputs
from ckb_lightning.data import PairedDataModule
from ckb_lightning.labelling import default_panel, label
from ckb_lightning.labelling.panel import MOST_COLUMNS
from ckb_lightning.labelling.trust import Trust, judge
from ckb_lightning.modules import AdaptationModule


def assess(
    model: AdaptationModule, data: PairedDataModule | None, own: bool = True
) -> Trust | None:
    """From the model's ``own`` panel, or else from one that votes now on some embeddings."""
    if own and (verdict := model.objective.verdict) is not None:
        return Trust(**verdict.trust) if verdict.trust else None
    if data is None or model.task == "regression":
        return None
    if model.objective.terms and not model.objective.context.fixed_embeddings:
        return None  # The embeddings have learnt the method's mistakes, and would vouch for them.
    most = 2000 if len(data.split("train").rows.shape) == 1 else 800
    source, target = data.split("train").sample(2 * most), data.unlabelled().sample(most)
    if min(len(source), len(target)) < 2:
        return None
    with model.network.on_source():
        known = outputs(model, source)
    found, given = outputs(model, target), data.answers("target")
    wide = found.embeddings.shape[1] > MOST_COLUMNS
    seen, unseen = (x.features if wide else x.embeddings for x in (known, found))
    if not all(x.isfinite().all() for x in (seen, unseen)):
        return None
    assert source.labels is not None
    answers = given.labels[target.indices] if given else torch.full((len(target),), -1)
    panel = default_panel(steps=min(model.objective.steps, 400))
    vote = label(seen, source.labels[source.indices], unseen, panel, answers=answers)
    if not (rows := answers < 0).any():
        return None
    labels = torch.nn.functional.pad(vote.labels, (0, found.scores.shape[1] - vote.labels.shape[1]))
    return judge(labels[rows], vote.unadapted[rows], found.scores.argmax(1)[rows])


def is_calibrated(
    model: AdaptationModule, trust: Trust | None, confidence: np.ndarray | None
) -> bool:
    """A run that stops early, or averages its weights, misses the last step's calibration."""
    if trust is None or confidence is None or model.objective.verdict is None:
        return False
    plain = model.objective.context.class_weights is None
    return plain and bool(abs(np.nanmean(confidence) - trust.accuracy) < 0.05)
