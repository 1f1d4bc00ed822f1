"""Which learners make up the ensemble. A *panel* is a dict of learners by name.

To ship a learner, write its class beside the others and name it in ``default_panel``.
"""

from collections.abc import Mapping

from ckb_lightning.core.tasks import CLASSIFICATION, REGRESSION, Task
from ckb_lightning.labelling.classical_learners import (
    BoostingLearner,
    CentredRidgeLearner,
    DiscriminantLearner,
    LogisticLearner,
)
from ckb_lightning.labelling.cluster_learners import AlignedDiscriminant, NearestCentroids
from ckb_lightning.labelling.network_learner import (
    DEFAULT_STEPS,
    NetworkLearner,
    Penalty,
    ckb_penalty,
    mcc_penalty,
)
from ckb_lightning.labelling.problem import Learner

#: Past so many classes, the default steps do not train a network, and too few rows show each
#: class's share. The networks, the logistic regression and the stack are then left out.
MANY_CLASSES = 100


def default_panel(
    classes: bool = True,
    penalties: Mapping[str, Penalty] | None = None,
    steps: int = DEFAULT_STEPS,
) -> dict[str, Learner]:
    """Return the learners of ``method/recommended``, by name.

    Args:
        classes: Whether the labels are classes, and not values.
        penalties: Adaptation losses by name, each of which trains a network of its own. By default
            they are CKB, and for classes also MCC.
        steps: How many steps each network trains.

    Example:
        >>> list(default_panel(classes=False))
        ['source_only', 'ckb', 'boosting', 'centred']
    """
    if classes:
        if penalties is None:
            penalties = {"ckb": ckb_penalty, "mcc": mcc_penalty}
        return _networks(CLASSIFICATION, penalties, steps) | {
            "linear": LogisticLearner(),
            "columns": AlignedDiscriminant("columns"),
            "covariance": AlignedDiscriminant("covariance"),
            "equal_shares": NearestCentroids("shift"),
            "absent_classes": NearestCentroids("absent classes"),
        }

    if penalties is None:
        penalties = {"ckb": ckb_penalty}
    return _networks(REGRESSION, penalties, steps) | {
        "boosting": BoostingLearner(),
        "centred": CentredRidgeLearner(),
    }


def _networks(task: Task, penalties: Mapping[str, Penalty], steps: int) -> dict[str, Learner]:
    """Return one network that does not adapt, and one for each penalty."""
    networks: dict[str, Learner] = {"source_only": NetworkLearner(None, steps, task)}
    for name, penalty in penalties.items():
        networks[name] = NetworkLearner(penalty, steps, task)
    return networks


def without_networks(panel: Mapping[str, Learner], task: Task) -> dict[str, Learner]:
    """Return the quick learners of a panel.

    For classes, a linear discriminant takes the place of the ``source_only`` network. A regression
    panel that has only networks is returned whole.
    """
    quick_learners = _without_type(panel, NetworkLearner)
    if task.is_classification:
        return {"source_only": DiscriminantLearner(), **quick_learners}
    return quick_learners or dict(panel)


def for_many_classes(panel: Mapping[str, Learner]) -> dict[str, Learner]:
    """Return the learners of a panel that cope with more than ``MANY_CLASSES`` classes."""
    return _without_type(without_networks(panel, CLASSIFICATION), LogisticLearner)


def _without_type(panel: Mapping[str, Learner], excluded: type) -> dict[str, Learner]:
    return {name: learner for name, learner in panel.items() if not isinstance(learner, excluded)}
