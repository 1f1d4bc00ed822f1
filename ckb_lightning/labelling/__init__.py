"""The recommended method, as functions of tensors. Nothing here needs Lightning.

It is the package's default method, and is not that of the CKB paper. Start at ``adaptation.py``,
which puts these parts together:

- The model that does not adapt: ``stack``, fitted by ``source_model`` and ``stack_fit``.
- The ensemble of simple learners, which gives the target pseudo-labels: ``ensemble``. Its learners
  are listed by ``default_panel``, and weighted by ``evidence``.
- The network that is distilled from those pseudo-labels: ``student``.
- How far to trust it: ``blend`` gives its weight, and ``expectations`` the accuracy or the error.
"""

from ckb_lightning.core.errors import Issue
from ckb_lightning.labelling.diagnosis import Diagnosis
from ckb_lightning.labelling.ensemble import label
from ckb_lightning.labelling.estimate import Estimate
from ckb_lightning.labelling.panel import default_panel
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
