"""Whether a drift matters: does it leave a model clearly worse than it was on its fit's target?

Scores are compared as *losses*, for which higher is worse: the error rate, one minus the AUROC, or
the mean absolute error.
"""

from ckb_lightning.core.tasks import Task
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


def score_at_fit(outcomes: Outcomes, reference: Reference) -> float | None:
    """Return the accuracy or the error that the fit expected, by a batch's rule of decision."""
    if not outcomes.task.is_classification:
        return reference.error
    estimate = adjusted_estimate(outcomes, reference, confidence_gain=0.0)
    return None if estimate is None else estimate.accuracy


def is_risky(drift: Drift, diagnosis: Diagnosis, fit_score: float | None, task: Task) -> bool:
    """Return whether a batch has drifted, and its inputs do not show that to be harmless.

    They do if its rows are of a known kind, and its estimate is not clearly worse than the fit's.
    """
    if drift.kind == "none":
        return False
    score_name = task.score_name
    estimate = (diagnosis.estimates() or {}).get(score_name)
    if drift.is_novel or estimate is None or fit_score is None:
        return True
    estimated_loss = as_loss(estimate, score_name)
    fit_loss = as_loss(fit_score, score_name)
    return is_clearly_worse(estimated_loss, fit_loss, score_name)
