"""Whether a drift matters: does it leave a model clearly worse than it was on its fit's target?

Scores are compared as *losses*, for which higher is worse: the error rate, one minus the AUROC, or
the mean absolute error.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ckb_lightning.evaluation.diagnoses import adjusted_estimate
from ckb_lightning.evaluation.drift import Drift
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.evaluation.reference import Reference
from ckb_lightning.labelling import Diagnosis

#: A score on this many labelled rows counts as measured, so no further sample is asked for.
MIN_SCORED_ROWS = 100
#: A loss is clearly worse if it has grown by this factor.
_MIN_LOSS_RATIO = 1.2
#: An accuracy or an AUROC also has to fall by this much.
_MIN_SCORE_DROP = 0.02


def as_loss(score: float, score_name: str) -> float:
    """Return the loss that goes with an "accuracy", an "auroc" or an "mae", or the reverse."""
    return score if score_name == "mae" else 1 - score


def is_clearly_worse(loss: float, usual_loss: float, score_name: str) -> bool:
    """Return whether a loss exceeds the usual one by enough to matter, chance aside."""
    min_rise = 0 if score_name == "mae" else _MIN_SCORE_DROP
    return bool(loss > _MIN_LOSS_RATIO * usual_loss and loss - usual_loss > min_rise)


class Cost(NamedTuple):
    """Whether a batch's drift may have cost accuracy. Both are False if it has not drifted.

    Attributes:
        by_inputs: Whether its estimate is clearly worse, or it has rows of a kind that is new.
        by_labels: Whether its true score is clearly worse, or None if it has too few labels.
    """

    by_inputs: bool
    by_labels: bool | None


def weigh_drift(
    outcomes: Outcomes, reference: Reference, drift: Drift, diagnosis: Diagnosis
) -> Cost:
    """Compare a batch with what the fit expected. With no such figure, any drift may cost."""
    if drift.kind == "none":
        return Cost(by_inputs=False, by_labels=False)

    score_name = "accuracy" if outcomes.task.is_classification else "mae"
    usual_score = reference.error
    if fit_estimate := adjusted_estimate(outcomes, reference, confidence_gain=0.0):
        usual_score = fit_estimate.accuracy

    def may_be_worse(scores: Mapping[str, float]) -> bool:
        if usual_score is None or score_name not in scores:
            return True
        loss = as_loss(scores[score_name], score_name)
        return is_clearly_worse(loss, as_loss(usual_score, score_name), score_name)

    by_inputs = drift.is_novel or may_be_worse(diagnosis.estimates() or {})
    if outcomes.n_labelled < MIN_SCORED_ROWS:
        return Cost(by_inputs, by_labels=None)
    return Cost(by_inputs, by_labels=may_be_worse(outcomes.scores()))
