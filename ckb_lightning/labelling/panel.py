"""Which learners make up the ensemble. The argument ``panel`` is a dict of them by name.

A *learner* is a simple model that gives the target pseudo-labels, and the ensemble takes their
weighted mean. To ship a learner, write its class beside the others and name it in
``default_panel``.

"source_only", "linear" and "boosting" assume no shift. "ckb" and "mcc" are networks with an
adaptation loss. "columns" and "covariance" align the domains' moments and then cluster the target.
"equal_shares" and "absent_classes" cluster it with and without a pull towards equal class shares.
"centred" is a ridge regression that takes out an offset.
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

#: With more classes than this, the default steps are too few to train a network, and the rows are
#: too few to show each class's share. The networks and the logistic regression are then left out,
#: and so is the stack, the boosted trees and linear models that otherwise have a part in each
#: prediction.
MANY_CLASSES = 100


def default_panel(
    classes: bool = True,
    penalties: Mapping[str, Penalty] | None = None,
    steps: int = DEFAULT_STEPS,
) -> dict[str, Learner]:
    """Return the learners of the config ``method/recommended``, by name.

    Args:
        classes: Whether the labels are classes, and not values.
        penalties: Adaptation losses by name, each of which trains a network of its own. By default
            they are the Conditional Kernel Bures distance (CKB), and for classes also minimum class
            confusion (MCC).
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
            "columns": AlignedDiscriminant(matches="columns"),
            "covariance": AlignedDiscriminant(matches="covariance"),
            "equal_shares": NearestCentroids(assumes="shift"),
            "absent_classes": NearestCentroids(assumes="absent classes"),
        }

    if penalties is None:
        penalties = {"ckb": ckb_penalty}
    return _networks(REGRESSION, penalties, steps) | {
        "boosting": BoostingLearner(),
        "centred": CentredRidgeLearner(),
    }


def _networks(task: Task, penalties: Mapping[str, Penalty], steps: int) -> dict[str, Learner]:
    """Return one network that does not adapt, and one for each penalty."""
    source_only = NetworkLearner(penalty=None, steps=steps, task=task)
    networks: dict[str, Learner] = {"source_only": source_only}
    for name, penalty in penalties.items():
        networks[name] = NetworkLearner(penalty, steps, task)
    return networks


def without_networks(panel: Mapping[str, Learner], task: Task) -> dict[str, Learner]:
    """Return the ensemble's quick learners, which are those that train no network.

    For classes, a linear discriminant takes the place of the ``source_only`` network. In
    regression, an ensemble that has only networks is returned whole, or none would be left.
    """
    quick_learners = _without_type(panel, NetworkLearner)
    if task.is_classification:
        return {"source_only": DiscriminantLearner(), **quick_learners}
    return quick_learners or dict(panel)


def for_many_classes(panel: Mapping[str, Learner]) -> dict[str, Learner]:
    """Return the ensemble's learners that cope with more than ``MANY_CLASSES`` classes."""
    return _without_type(without_networks(panel, CLASSIFICATION), LogisticLearner)


def _without_type(panel: Mapping[str, Learner], excluded: type) -> dict[str, Learner]:
    return {name: learner for name, learner in panel.items() if not isinstance(learner, excluded)}
