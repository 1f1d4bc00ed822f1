"""The ensemble behind the estimators, as functions of tensors. Nothing here needs Lightning."""

from ckb_lightning.core.errors import Issue
from ckb_lightning.labelling.diagnosis import Diagnosis, Estimate
from ckb_lightning.labelling.ensemble import label
from ckb_lightning.labelling.learners import default_panel
from ckb_lightning.labelling.problem import Learner, Problem
from ckb_lightning.labelling.source_free import relabel
from ckb_lightning.labelling.votes import Labelling

__all__ = [
    "Diagnosis",
    "Estimate",
    "Issue",
    "Labelling",
    "Learner",
    "Problem",
    "default_panel",
    "label",
    "relabel",
]
