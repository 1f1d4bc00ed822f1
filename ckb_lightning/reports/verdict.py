"""The verdict of a fit: the sentences that the console prints, and that open its report.

They say how good the predictions are, whether adapting helped, and what differs between the
domains. This module chooses and orders them from the fit's review, and ``messages`` words them.

The *recommended method* is the package's default. It blends an adapted network with models that
learnt the source alone, and ``estimates.adaptation`` is the adapted network's weight. That is 0 if
it chose not to adapt. It is None if the method did not run, or if the target had too few rows.

The review counts two kinds of labelled target rows. ``rows.labelled`` have ``target_labels``, which
the user gave for the fit to train on. ``rows.scored`` have the target's own labels, which its file
happens to hold and which only score the model.
"""

import numpy as np

from ckb_lightning.advice.assessment import Training
from ckb_lightning.advice.next_steps import FitStep
from ckb_lightning.advice.review import FitReview
from ckb_lightning.evaluation.costs import MIN_SCORED_ROWS
from ckb_lightning.evaluation.diagnoses import describe_drift
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.reports import messages
from ckb_lightning.reports.findings import Findings


def make_verdict(predictor: Predictor, review: FitReview, findings: Findings) -> list[str]:
    """Return the results of a fit as lines of text.

    Args:
        predictor: The fitted model.
        review: The judgement of the fit.
        findings: How the model was trained, and what it predicted.
    """
    lines = _describe_quality(predictor, review, findings)

    unknown_fraction = review.data.unknown_fraction
    if unknown_fraction is not None:  # The model has an output for rows that fit no class.
        total_rows = review.data.rows.target
        unknown_rows = round(unknown_fraction * total_rows)
        unknown_class = str(predictor.schema.unknown)
        lines.append(messages.describe_unknown_rows(unknown_class, unknown_rows, total_rows))

    lines += _describe_effect_of_adapting(predictor, review, findings)
    # This is one line on how the target differs from the source, or none if they were not compared.
    lines += describe_drift(review.diagnosis, old_name="the source", task=predictor.schema.task)

    lines += messages.describe_importances(review.importances)

    if review.comparison is not None:
        # The second model is the one that the fit started from.
        lines += messages.describe_comparison(review.comparison, other="earlier")
    if review.data.source_weights:
        lines.append(messages.describe_source_weights(review.data.source_weights))

    threshold = predictor.decision.threshold
    if predictor.positive_index is not None and threshold is not None:
        positive_class = predictor.classes[predictor.positive_index]
        lines.append(messages.describe_threshold(positive_class, threshold))
    if predictor.is_classifier:
        lines.append(messages.describe_calibration(review.is_confidence_calibrated))

    # A user whose target has many labels of its own would wonder why the next step asks for some.
    refitting_steps = (FitStep.FIT_ON_SUGGESTED_ROWS, FitStep.FIT_ON_RANDOM_SAMPLE)
    if review.next_step in refitting_steps and review.data.rows.scored >= MIN_SCORED_ROWS:
        lines.append(messages.UNUSED_LABELS)
    return lines


def _describe_quality(predictor: Predictor, review: FitReview, findings: Findings) -> list[str]:
    """Give the accuracy or error by any own labels, and then its estimate or why there is none."""
    outcomes = findings.outcomes  # Sums over the target's predictions, and over its own labels.
    rare_class = predictor.rare_class  # The name of the class to find if it is rare, or None.
    measured = messages.describe_measured_scores(outcomes.scores(), outcomes.n_labelled, rare_class)
    estimated = messages.describe_estimated_scores(
        review.diagnosis, rare_class, follows_measured_scores=bool(measured)
    )
    if estimated:
        return measured + estimated

    reason = _reason_for_missing_estimate(predictor, findings.record.training)
    return [*measured, messages.describe_missing_estimate(reason)]


def _reason_for_missing_estimate(predictor: Predictor, training: Training) -> str:
    """Return the likely reason why the diagnosis has no estimate, to follow "because"."""
    if predictor.schema.unknown is not None:  # ``open_set`` added an output for unknown rows.
        return "with open_set nothing shows how many of the unknown rows were missed"
    if not training.has_source:
        return "with no source there are no labelled rows to check the model on"
    has_judged_target = predictor.estimates.adaptation is not None  # A tiny one is not judged.
    if training.uses_recommended_method and not has_judged_target:
        return "the target has too few rows without a label"
    if training.uses_recommended_method:  # A column looks damaged, or the floor at 0 is in doubt.
        return "the target gives cause for doubt, as the warnings say"
    if training.has_loss_terms and not training.has_fixed_embeddings:
        return "a backbone that has learnt by this method would vouch for its own mistakes"
    return "this method gave none, though method/recommended usually does"


def _describe_effect_of_adapting(
    predictor: Predictor, review: FitReview, findings: Findings
) -> list[str]:
    """Compare the fitted model with the one that did not adapt, or say why that was not done."""
    adapted_weight = predictor.estimates.adaptation
    labelled_rows = review.data.rows.labelled
    is_unadapted_classifier = predictor.is_classifier and adapted_weight == 0
    # ``counts`` has the source's rows in each class. A model that was trained elsewhere has none.
    knows_source_shares = sum(predictor.schema.counts) > 0
    if is_unadapted_classifier and labelled_rows and knows_source_shares:
        # Such a model uses the ``target_labels`` to set how common each class is.
        return [_describe_most_grown_class(predictor, findings, labelled_rows)]

    training = findings.record.training
    if not training.may_adapt:
        return [messages.NOT_ADAPTED_ON_REQUEST]

    task = predictor.schema.task
    baseline = messages.describe_unadapted_model(*review.unadapted, task)
    has_tried_to_adapt = adapted_weight is not None or training.is_adapted_by_loss_terms_alone
    if not has_tried_to_adapt:
        return baseline
    if training.has_source and not training.has_fixed_embeddings:
        return [messages.COMPARISON_NEEDS_SECOND_FIT]

    estimate = review.diagnosis.estimate  # Of the accuracy, and of what adapting changed.
    measured_gain = review.scores.get("test/gain")  # It is by the target's own labels, if any.
    effect = messages.describe_adaptation(estimate, adapted_weight, measured_gain, task)
    if adapted_weight == 0 and labelled_rows:
        return [messages.NOT_ADAPTED_BUT_FOR_LABELS]
    if adapted_weight == 0:  # The fitted model is the one that did not adapt.
        return [effect]
    return [*baseline, effect]


def _describe_most_grown_class(predictor: Predictor, findings: Findings, labelled_rows: int) -> str:
    """Name the class whose expected share of the target most exceeds its share of the source."""
    source_counts = np.array(predictor.schema.counts)
    source_shares = source_counts / source_counts.sum()
    target_shares = findings.outcomes.mean_probabilities()

    index = int(np.argmax(target_shares - source_shares))
    return messages.describe_class_share_update(
        labelled_rows, predictor.classes[index], target_shares[index], source_shares[index]
    )
