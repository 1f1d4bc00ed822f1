"""The rules that choose what the user should do next after a fit.

They read a ``Diagnosis``: its estimate of the accuracy, and the codes of its issues, which
``docs/issues.md`` explains. ``reports.messages`` has the sentence for each step.

*Suggested* rows are those whose labels should improve a model most. Only a *random* sample can
measure a model, or show how common each class is.
"""

from enum import Enum, auto

from ckb_lightning.evaluation.costs import MIN_SCORED_ROWS
from ckb_lightning.labelling import Diagnosis

#: A measured or estimated accuracy above this is good enough to need no labels to train on, unless
#: an issue casts doubt on it.
_GOOD_ACCURACY = 0.9

#: The kinds of damage that should be mended before anything else is done about a fit.
_MISREAD_COLUMN_ISSUES = {"other_units", "swapped_columns"}
#: The issues that leave two explanations open, between which a few labels decide. "one_class" says
#: that the predictions have collapsed onto one class.
_AMBIGUITY_ISSUES = {"ambiguous_shift", "one_class"}
#: The issues that cast doubt on a model, however good its estimate is. "estimate_missed" says that
#: true labels contradict the estimate, and "negative_transfer" that adapting may have done harm.
_DOUBT_ISSUES = {"estimate_missed", "negative_transfer", "new_class"}


class FitStep(Enum):
    """What to do after a fit."""

    MEND_COLUMNS = auto()
    SETTLE_AMBIGUITY = auto()
    FIT_ON_SUGGESTED_ROWS = auto()
    FIT_ON_RANDOM_SAMPLE = auto()
    TEST_ON_RANDOM_SAMPLE = auto()
    KEEP_EARLIER_MODEL = auto()
    USE_MODEL = auto()

    @property
    def needs_random_sample(self) -> bool:
        """Whether the step is to label rows that are drawn at random."""
        return self in (FitStep.FIT_ON_RANDOM_SAMPLE, FitStep.TEST_ON_RANDOM_SAMPLE)

    @property
    def needs_suggested_rows(self) -> bool:
        """Whether the step is to label the rows that the model suggests."""
        return self in (FitStep.SETTLE_AMBIGUITY, FitStep.FIT_ON_SUGGESTED_ROWS)


def choose_fit_step(
    diagnosis: Diagnosis,
    measured_accuracy: float,
    scored_rows: int,
    labelled_rows: int,
    is_unadapted_classifier: bool,
    is_earlier_model_better: bool,
) -> FitStep:
    """Return the most useful thing to do after a fit.

    Args:
        diagnosis: The fit's estimate and issues.
        measured_accuracy: The accuracy by the labels that the target's file holds, which are never
            trained on. It is 0 without such labels, and in regression.
        scored_rows: How many of those labels scored the model.
        labelled_rows: How many ``target_labels`` the user gave for the model to train on.
        is_unadapted_classifier: Whether the fit chose not to adapt a classifier. Such a model uses
            labels to set how common each class is, and so needs a random sample.
        is_earlier_model_better: Whether labels favour the model that the fit started from.
    """
    codes = {issue.code for issue in diagnosis.issues}
    is_measured = scored_rows >= MIN_SCORED_ROWS

    if is_earlier_model_better:
        return FitStep.KEEP_EARLIER_MODEL
    if codes & _MISREAD_COLUMN_ISSUES:
        return FitStep.MEND_COLUMNS
    if is_measured and measured_accuracy > _GOOD_ACCURACY and "one_class" not in codes:
        return FitStep.USE_MODEL
    if codes & _AMBIGUITY_ISSUES and not labelled_rows:
        return FitStep.SETTLE_AMBIGUITY

    estimate = diagnosis.estimate
    has_good_estimate = estimate is not None and estimate.accuracy > _GOOD_ACCURACY
    # A model that has learnt some target labels is tested next, before more labels are asked for.
    is_promising = labelled_rows > 0 or has_good_estimate
    if is_promising and not codes & _DOUBT_ISSUES:
        if is_measured:
            return FitStep.USE_MODEL
        return FitStep.TEST_ON_RANDOM_SAMPLE

    if is_unadapted_classifier:
        return FitStep.FIT_ON_RANDOM_SAMPLE
    return FitStep.FIT_ON_SUGGESTED_ROWS
