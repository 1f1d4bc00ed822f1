"""What to expect on the target of the recommended method's two models, without its labels.

One model is adapted, and the other is not. The adapted one *blends* the *stack*, which learns only
the source, with the *student*. That network is distilled from the *consensus*, the pseudo-labels of
an ensemble. Both functions here complete the models in place.
"""

import torch
from torch import Tensor

from ckb_lightning.labelling.adapted_model import Adaptation, AdaptResult
from ckb_lightning.labelling.estimate import (
    calibrate,
    estimate_accuracy,
    estimate_blend_accuracy,
    inverse_temperature,
)
from ckb_lightning.labelling.intervals import MEAN_NORMAL_ERROR, ErrorProfile, error_sizes
from ckb_lightning.labelling.ramp import Ramp
from ckb_lightning.labelling.samples import TargetSample
from ckb_lightning.labelling.stack import Stack
from ckb_lightning.labelling.votes import Labelling

#: A stack's errors on the target grow beyond its held-out ones over this range of the Mahalanobis
#: distance between the domains' means.
_GROWING_OFFSET = Ramp(0.25, 2.0)
#: At the end of that range they are taken to have grown by this fraction.
_ERROR_GROWTH = 0.6


def add_accuracy_estimates(
    result: AdaptResult,
    ensemble: Labelling,
    stack: Stack | None,
    shift: float,
    target: TargetSample,
) -> None:
    """Set both classifiers' estimates for the unlabelled rows, and the student's temperature.

    Args:
        result: The two models.
        ensemble: The pseudo-labels of the target's sample.
        stack: The stack with its weight in the blend, even if that is 0, or None.
        shift: How clearly the domains differ, from 0 to 1.
        target: The target's sample. If all its rows are labelled, there is nothing to estimate.
    """
    if target.is_labelled.all():
        return
    model, unadapted = result
    _estimate_and_calibrate(model, ensemble, stack, shift, target)
    assert model.estimate is not None

    # The adapted model is the best guess at the true classes, so it judges the other one too.
    vectors = target.vectors[~target.is_labelled]
    logits = model.scores(vectors)
    probabilities = calibrate(logits, model.estimate.accuracy)
    if stack is not None:
        unadapted.temperature = model.temperature  # The two then share the student.
    unadapted_classes = unadapted.scores(vectors).argmax(1)
    model.estimate = model.estimate.compared_with(
        probabilities, logits.argmax(1), unadapted_classes
    )
    model.is_calibrated = True

    unadapted.estimate = model.estimate.without_gain()
    # It is calibrated on the source, which holds only if there was no shift to adapt to.
    unadapted.is_calibrated = not model.adapted


def _estimate_and_calibrate(
    model: Adaptation, ensemble: Labelling, stack: Stack | None, shift: float, target: TargetSample
) -> None:
    """Set the model's estimate for the unlabelled rows, and the student's temperature.

    The temperature makes the student's mean confidence equal to its estimated accuracy. A
    *disputed* row is one whose class depends on whether the class shares changed or the whole
    target moved. Such rows lower the estimate.
    """
    is_unlabelled = ~target.is_labelled
    consensus = ensemble.labels[is_unlabelled]
    unadapted_classes = ensemble.unadapted_classes[is_unlabelled]  # By the learner "source_only".

    def disputed_fraction(probabilities: Tensor, max_consensus_weight: float) -> float:
        if target.is_labelled.any():  # Target labels have settled the dispute.
            return 0.0
        return ensemble.disputed_fraction(probabilities.argmax(1), max_consensus_weight)

    # This is the estimate for the consensus alone, whose accuracy the student is taken to have.
    disputed = disputed_fraction(ensemble.labels, max_consensus_weight=1.0)
    model.estimate = estimate_accuracy(consensus, unadapted_classes, disputed=disputed)
    student_accuracy = model.estimate.accuracy

    if stack is not None and model.held_out is not None:
        stack_probabilities = stack(target.vectors).softmax(1)
        blended = ensemble.labels.lerp(stack_probabilities, stack.blend_weight)
        # This is the weight that the consensus would get if it disagreed strongly with the stack.
        max_consensus_weight = 1.0
        if stack.blend_weight:
            max_consensus_weight = shift * (1 - stack.min_blend_weight)

        model.estimate = estimate_blend_accuracy(
            # No rows count as disputed here, as the blend's own are passed below.
            estimate_accuracy(consensus, unadapted_classes).accuracy,
            stack_probabilities[is_unlabelled],
            stack.blend_weight,
            model.held_out,
            shift,
            disputed_fraction(blended, max_consensus_weight),
        )
        # The blend's estimate is the student's too, if the student predicts alone or if the inputs
        # say nothing of the label.
        if not stack.blend_weight or model.estimate.guessing:
            student_accuracy = model.estimate.accuracy

    # With an estimate of 0, the temperature stays 1.
    if student_accuracy:
        logits = model.student(target.vectors[is_unlabelled])
        model.temperature = 1 / inverse_temperature(logits, confidence=student_accuracy)


def add_error_estimates(
    result: AdaptResult, ensemble: Labelling | None, target: TargetSample
) -> None:
    """Set both regressions' expected errors, and the profiles from which their intervals follow.

    With no ensemble there is no target to speak of, and only the source's profiles are set.
    """
    model, unadapted = result
    model.error_profiles = _held_out_profiles(model)
    unadapted.error_profiles = model.error_profiles
    if ensemble is None:
        return

    predictions = model.scores(target.vectors)
    _set_expected_errors(model, ensemble, predictions)
    assert model.error is not None and model.deviation is not None

    # The adapted model is the best guess at the true values. So the other has its errors, and also
    # its own distance from it.
    differences = unadapted.scores(target.vectors) - predictions
    unadapted.error = model.error.hypot(differences.abs().mean(0))
    unadapted.error_growth = model.error_growth
    unadapted.deviation = model.deviation.hypot(differences.square().mean(0).sqrt())
    unadapted.error_profiles = _scale_profiles(model.error_profiles, unadapted.error, model.error)


def _held_out_profiles(model: Adaptation) -> list[ErrorProfile]:
    """Return the profile of the stack's cross-validated errors for each output, if there is one."""
    if model.held_out is None:
        return []
    predictions = model.held_out.stack_predictions.double().numpy()
    errors = abs(predictions - model.held_out.labels.double().numpy())
    return list(map(ErrorProfile.from_errors, predictions.T, errors.T))


def _set_expected_errors(model: Adaptation, ensemble: Labelling, predictions: Tensor) -> None:
    """Set a model's ``deviation`` and ``error`` on the target, and scale its profiles to them."""
    assert ensemble.deviation is not None
    if model.held_out is None:
        model.deviation = ensemble.deviation
        model.error = MEAN_NORMAL_ERROR * ensemble.deviation
        return

    held_out_errors = model.held_out.stack_predictions - model.held_out.labels
    held_out_deviation = held_out_errors.square().mean(0).sqrt()
    growth = 1 + _ERROR_GROWTH * _GROWING_OFFSET(ensemble.evidence.offset)
    model.error_growth = float(growth)
    model.deviation = growth * held_out_deviation.lerp(ensemble.deviation, model.student_weight)
    model.error_profiles = _scale_profiles(
        model.error_profiles, model.deviation, held_out_deviation
    )
    model.error = error_sizes(model.error_profiles, predictions).mean(0)


def _scale_profiles(
    profiles: list[ErrorProfile], new_errors: Tensor, old_errors: Tensor
) -> list[ErrorProfile]:
    """Return profiles whose sizes have grown as each output's error has. There may be none."""
    factors = (new_errors / old_errors).where(old_errors > 0, torch.ones_like(old_errors))
    return [
        profile.scaled(factor) for profile, factor in zip(profiles, factors.tolist(), strict=False)
    ]
