"""What a fit notes while it runs, because the finished model can no longer show it.

The callback ``FitReport`` keeps this record under a Trainer, and ``runs.one_pass`` makes one for a
fit that has no training loop. ``review_fit`` and the report read it afterwards.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from ckb_lightning.advice.assessment import History, Training
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.prediction.predictor import Predictor

#: A snapshot has at most this many rows of each domain.
_SNAPSHOT_ROWS = 400


class Snapshot(NamedTuple):
    """How a model sees a sample of both domains at one moment. The report draws it.

    Attributes:
        features: The model's representation of each row, (rows, width). By default it is the output
            of the bottleneck, which lies between the backbone and the head.
        labels: The true labels of the source's rows and the predicted ones of the target's, as
            floats. They are class indices (rows,), or values (rows, outputs).
        is_target: Whether each row is from the target, (rows,).
    """

    features: np.ndarray
    labels: np.ndarray
    is_target: np.ndarray


@dataclass
class FitRecord:
    """What a fit has noted on the way, for its report.

    Attributes:
        training: How the model was trained.
        history: The [step, value] pairs of each logged name. Names start with "train/" for losses,
            "val/" for validation scores, and "before/" for the score that the target's own labels
            give the model that did not adapt.
        snapshot_before: A snapshot from before adapting, if one was taken.
        previous_model: A model to compare the fitted one with, such as the one that it started
            from.
        unadapted_model: The model that did not adapt, if a fit that trained has also made that. A
            fit in one pass has compared its model with that one already.
        runs_extra_checks: Whether the report may pass further rows through the model for extra
            checks, such as the search for a new class. It is off if the user has turned validation
            off.
        is_one_pass: Whether the model was fitted in one pass with no Trainer, so that there
            are no training curves.
    """

    training: Training
    history: History = field(default_factory=dict)
    snapshot_before: Snapshot | None = None
    previous_model: Predictor | None = None
    unadapted_model: Predictor | None = None
    runs_extra_checks: bool = True
    is_one_pass: bool = False


def take_snapshot(predictor: Predictor, data: DomainPair, of_embeddings: bool = False) -> Snapshot:
    """Pass a sample of each domain through a model. Every call takes the same rows.

    Args:
        predictor: The model as it stands.
        data: The target, and the source if there is one.
        of_embeddings: Whether to keep the backbone's embeddings, in place of the bottleneck's
            features. A fit in one pass leaves its backbone as it was, so the embeddings show how
            the domains lay before adapting.

    Returns:
        The rows of the source, followed by those of the target.
    """
    splits = {"target": data.split("target")}
    if data.source is not None:
        splits = {"source": data.split("train"), **splits}  # The source's training rows.

    features = []
    labels = []
    is_target = []
    for role, split in splits.items():
        sample = split.sample(_SNAPSHOT_ROWS)
        is_source = role == "source"
        outputs = predictor.outputs_of(sample, is_source=is_source)

        features.append(outputs.embeddings if of_embeddings else outputs.features)
        is_target.append(np.full(len(sample), not is_source))
        if is_source and sample.labels is not None:
            labels.append(sample.labels[sample.indices])
        else:
            labels.append(predictor.schema.task.to_labels(outputs.scores))

    return Snapshot(
        features=torch.cat(features).float().numpy(),
        labels=torch.cat(labels).float().numpy(),
        is_target=np.concatenate(is_target),
    )
