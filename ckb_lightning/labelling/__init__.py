"""What we believe about the target: a panel of simple learners, and their consensus.

Tensors go in and one ``Labelling`` comes out. Nothing here needs Lightning.
"""

from ckb_lightning.labelling.learners import Learner
from ckb_lightning.labelling.panel import default_panel, label
from ckb_lightning.labelling.polling import Labelling
from ckb_lightning.labelling.problem import Problem
from ckb_lightning.labelling.sourceless import relabel

__all__ = ["Labelling", "Learner", "Problem", "default_panel", "label", "relabel"]
