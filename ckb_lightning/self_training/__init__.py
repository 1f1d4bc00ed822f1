"""Self-training: a network that trains also learns a teacher's pseudo-labels for the target.

Start with ``teacher.py``, which serves a plain loop, and ``callback.py``, which serves a Trainer.
The pseudo-labels come from ``ensemble_teacher.py`` in classification and regression, from
``neighbour_teacher.py`` for several labels, and from ``mean_teacher.py`` in segmentation.
"""

from ckb_lightning.self_training.callback import SelfTraining
from ckb_lightning.self_training.teacher import Teacher

__all__ = ["SelfTraining", "Teacher"]
