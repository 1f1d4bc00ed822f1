"""The diagnosis of a finished fit, whichever method and entry point it came from.

A ``Diagnosis`` holds the estimated accuracy on the target, how the target differs from the source,
and a list of ``Issue`` objects, which are warnings with a stable code. ``assess_fit`` makes it, for
the estimators and for a fit's report. The report adds the issues of the ``check_*`` functions.

The *recommended method* is the package's default: an ensemble of simple learners labels the target,
and estimates its own accuracy. Other methods, such as the conditional kernel Bures distance (CKB),
add terms to a network's loss and make no estimate. The split "val" is the source's held-out rows.
"""

import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from ckb_lightning.advice.embedding_checks import (
    estimate_by_ensemble,
    find_novel_rows,
    sample_embeddings,
)
from ckb_lightning.core.errors import Issue
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tensors import moved_to
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.evaluation.diagnoses import diagnose_fit
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.labelling import Diagnosis, Estimate
from ckb_lightning.labelling.diagnosis import (
    MIN_TARGET_ROWS,
    SMALL_TARGET,
    new_class_issue,
    unused_source_issues,
)
from ckb_lightning.networks.norms import has_running_statistics
from ckb_lightning.prediction.predictor import Predictor

#: At most this many target rows are predicted for a diagnosis, if the caller has predicted none.
_MAX_TALLIED_ROWS = 20_000

#: The source's accuracy has fallen only if it ends more than this far below its best.
_MIN_ACCURACY_DROP = 0.05
#: To stand out from sampling noise, a fall in accuracy must also exceed this factor divided by the
#: square root of the number of held-out rows.
_ACCURACY_NOISE_FACTOR = 0.7
#: The source's error has risen if it ends above this multiple of its best.
_MAX_ERROR_RATIO = 1.25

#: The check of batch norm takes one batch of this many held-out rows, if they are vectors.
_BATCH_NORM_VECTORS = 512
#: The check of batch norm takes one batch of this many rows, if they are larger, such as images.
_BATCH_NORM_LARGE_INPUTS = 64
#: Mixed batch statistics are reported if they cost the source more than this much accuracy.
_MAX_BATCH_NORM_COST = 0.15

#: Predicted values count as constant if their standard deviation is under this fraction of that of
#: the source's labels.
_MIN_RELATIVE_SPREAD = 0.05

#: The values that a fit logged: for each name, such as "val/source_accuracy", [step, value] pairs.
History = dict[str, list[list[float]]]


@dataclass(frozen=True)
class Training:
    """How a predictor was trained. The defaults describe the recommended method on fixed vectors.

    Attributes:
        steps: The number of optimisation steps.
        method: The method's name, such as "ckb_mmd".
        uses_recommended_method: Whether the recommended method adapted the predictor.
        has_loss_terms: Whether loss terms, such as CKB, adapted it.
        has_fixed_embeddings: Whether the backbone stayed as it was.
        mixes_statistics: Whether batch norm averages its statistics over both domains.
        has_source: Whether the fit had a labelled source.
        may_adapt: Whether the user left the recommended method free to adapt.
    """

    steps: int
    method: str = "recommended"
    uses_recommended_method: bool = True
    has_loss_terms: bool = False
    has_fixed_embeddings: bool = True
    mixes_statistics: bool = False
    has_source: bool = True
    may_adapt: bool = True

    @property
    def is_adapted_by_loss_terms_alone(self) -> bool:
        """Whether loss terms adapted the predictor without the recommended method."""
        return self.has_loss_terms and not self.uses_recommended_method


class Assessment(NamedTuple):
    """The result of ``assess_fit``.

    Attributes:
        diagnosis: The estimated accuracy, the shift between the domains, and any issues.
        novel_rows: The indices of the target rows that fit no class of the source. Only a sample
            of the target is searched.
        novel_fraction: The fraction of that sample that is novel.
    """

    diagnosis: Diagnosis
    novel_rows: np.ndarray
    novel_fraction: float = 0.0


def assess_fit(
    predictor: Predictor,
    data: DomainPair,
    training: Training,
    outcomes: Outcomes | None = None,
    runs_extra_checks: bool = True,
    unadapted: Predictor | None = None,
) -> Assessment:
    """Diagnose a predictor on the data of its fit.

    This also completes ``predictor.reference``, the summary of the fit's data that monitoring
    compares later data with. It is built if it is missing, and its ``estimate`` becomes the final
    estimate of the accuracy on the target. Neither happens if there is no target, or if the
    recommended method found the target too small.

    Args:
        predictor: The model that has just been fitted.
        data: The source and the target that it was fitted on.
        training: How it was fitted.
        outcomes: The tally of its predictions of the target. By default a sample is predicted.
        runs_extra_checks: Whether to embed a sample of both domains, in order to look for a new
            class, and to have an ensemble estimate the accuracy of a method that made no estimate.
        unadapted: The model that did not adapt, if the predictor's own estimates were not made
            beside it.

    Returns:
        The diagnosis, and the target rows that may belong to a new class.
    """
    # With several sources, this names any that the fit gave no weight.
    issues = unused_source_issues(source_weights(predictor, data))
    novel_rows = np.empty(0, int)
    novel_fraction = 0.0
    if data.target is None:
        return Assessment(Diagnosis(estimate=None, issues=issues), novel_rows)
    # ``adaptation`` is the adapted network's weight in a prediction. The recommended method leaves
    # it None only if the target was too small.
    if training.uses_recommended_method and predictor.estimates.adaptation is None:
        return Assessment(Diagnosis(estimate=None, issues=[*issues, SMALL_TARGET]), novel_rows)

    if predictor.reference is None:
        predictor.build_reference(data)
    reference = predictor.reference
    assert reference is not None

    # A model with an output for unknown rows has already set any new class aside.
    is_closed_set_classifier = predictor.is_classifier and predictor.schema.unknown is None
    sample = None
    if runs_extra_checks and is_closed_set_classifier:
        sample = sample_embeddings(predictor, data)  # It is None with no source or too few rows.

    if sample is not None and not training.uses_recommended_method:
        if training.has_loss_terms and not training.has_fixed_embeddings:
            # The embeddings have learnt the method's mistakes, and would vouch for them.
            reference.estimate = None
        else:
            reference.estimate = estimate_by_ensemble(sample, data, training.steps, unadapted)

    if sample is not None:
        novel_rows = find_novel_rows(predictor, sample, data)
        novel_fraction = len(novel_rows) / len(sample.target_rows)
    if novel_fraction:
        issues.append(new_class_issue(novel_fraction))

    if reference.estimate is not None:
        # Any novel rows lower the estimate, as their predictions may all be wrong.
        reference.estimate = reference.estimate.allowing_for(novel_fraction)
        if training.is_adapted_by_loss_terms_alone:
            issues += _check_negative_transfer(reference.estimate)

    if outcomes is None:
        outcomes = predictor.tally(data.split("target").sample(_MAX_TALLIED_ROWS))
    # This compares the two domains, and looks for doubts such as a collapse onto one class.
    diagnosis = diagnose_fit(outcomes, reference, predictor.schema)
    diagnosis = replace(diagnosis, issues=diagnosis.issues + issues)
    if training.has_fixed_embeddings:
        diagnosis = _with_unadapted_estimate(diagnosis, predictor, unadapted)
    elif diagnosis.shift != "inputs":
        # A backbone that learns may have removed the difference, so finding none says nothing.
        diagnosis = replace(diagnosis, shift=None)
    return Assessment(diagnosis, novel_rows, novel_fraction)


def _with_unadapted_estimate(
    diagnosis: Diagnosis, predictor: Predictor, unadapted: Predictor | None
) -> Diagnosis:
    """Add the accuracy or the error that the model which did not adapt is expected to have."""
    expected = dict(diagnosis.expected)
    if diagnosis.estimate is not None:
        expected["unadapted_accuracy"] = diagnosis.estimate.without_gain().accuracy
    elif unadapted is not None and unadapted.estimates.error is not None:
        expected["unadapted_mae"] = unadapted.estimates.error
    elif "mae" in expected and predictor.estimates.unadapted_error is not None:
        expected["unadapted_mae"] = predictor.estimates.unadapted_error
    return replace(diagnosis, expected=expected)


def source_weights(predictor: Predictor, data: DomainPair) -> dict[str, float]:
    """Return how much each of several sources counted in the fit, from 0 to 1, by its name.

    The weights are equal if the method recorded none. With a single source the result is empty.
    """
    if data.source_count < 2:
        return {}

    names = data.domain("source").source_names
    weights = predictor.estimates.source_weights
    if not weights:
        weights = [1 / len(names)] * len(names)

    # The last sources have no recorded weight if the fit sampled none of their rows.
    missing_weights = [0.0] * (len(names) - len(weights))
    return dict(zip(names, weights + missing_weights, strict=False))


def check_source_decline(history: History, held_out_rows: int) -> list[Issue]:
    """Return an issue if the score on the held-out source ended clearly worse than its best.

    Args:
        history: The [step, value] pairs of each name that the fit logged.
        held_out_rows: The number of rows that the score was measured on. With fewer rows, the
            accuracy has to fall further.
    """
    accuracies = [value for _, value in history.get("val/source_accuracy", [])]
    errors = [value for _, value in history.get("val/source_mae", [])]

    if accuracies and _has_accuracy_fallen(accuracies, held_out_rows):
        change = f"accuracy fell from {max(accuracies):.1%} to {accuracies[-1]:.1%}"
    elif errors and errors[-1] > _MAX_ERROR_RATIO * min(errors):
        change = f"error rose from {min(errors):.3g} to {errors[-1]:.3g}"
    else:
        return []

    remedy = "Lower --model.alignment_weight, and compare with method/source_only."
    return [Issue(code="source_score_fell", message=f"The source's {change}. {remedy}")]


@torch.no_grad()
def check_mixed_statistics(
    predictor: Predictor, data: DomainPair, source_accuracy: float
) -> list[Issue]:
    """Return an issue if batch norm's stored statistics, which mix both domains, suit neither.

    The test predicts one batch of the held-out source with that batch's own statistics, as in
    training. If that is far more accurate, the stored statistics are to blame.

    Args:
        predictor: A classifier whose batch norm averages both domains. It is left unchanged.
        data: The source and the target that it was fitted on.
        source_accuracy: Its accuracy on the held-out source with the stored statistics.
    """
    held_out = data.split("val")
    are_vectors = held_out.rows.are_vectors
    held_out = held_out.sample(_BATCH_NORM_VECTORS if are_vectors else _BATCH_NORM_LARGE_INPUTS)
    if len(held_out) < MIN_TARGET_ROWS:  # The target's minimum serves for the source here.
        return []
    # The seed fixes any random transforms in a user's own dataset.
    inputs, labels = held_out.fetch(np.arange(len(held_out)), seed=0)

    # A copy, because a layer in training mode also updates the statistics that it stores.
    network = copy.deepcopy(predictor.network).eval()
    for layer in network.modules():
        if has_running_statistics(layer):
            layer.train()

    inputs = moved_to(network.head.weight, inputs)  # They go to the network's device.
    logits = network(inputs)
    is_correct = logits.argmax(1).cpu() == labels
    training_accuracy = float(is_correct.float().mean())
    if training_accuracy <= source_accuracy + _MAX_BATCH_NORM_COST:
        return []

    message = (
        f"Source accuracy fell from {training_accuracy:.0%} in training to {source_accuracy:.0%} "
        "in the checkpoint, whose batch statistics mix two domains that lie far apart. The target "
        "suffers too. Use --model.batch_norm target, or method/recommended."
    )
    return [Issue(code="mixed_batch_statistics", message=message)]


def check_constant_predictions(schema: Schema, predictions: np.ndarray) -> list[Issue]:
    """Return an issue if any output of a regression hardly varies over the target.

    Args:
        schema: The model's description, which has the deviation of the source's labels. A
            classifier has none, and never gets this issue.
        predictions: The predicted values of the target, (rows, outputs).
    """
    label_std = np.array(schema.label_std)
    if not len(label_std) or len(predictions) < 2:
        return []

    is_constant = np.nanstd(predictions, 0) < _MIN_RELATIVE_SPREAD * label_std
    if not is_constant.any():
        return []

    message = (
        "The target's predictions are nearly constant. A few labels will show if that is right."
    )
    return [Issue(code="constant_predictions", message=message)]


def _check_negative_transfer(estimate: Estimate) -> list[Issue]:
    """Return an issue if the ensemble finds that adapting made the predictions worse."""
    # This is True if adapting changed many predictions and its estimated gain is below 0.
    if not estimate.suggests_negative_transfer:
        return []

    message = (
        f"Adapting may have done harm: it changed {estimate.changed:.0%} of the predictions, "
        "and the ensemble finds the changes to be for the worse. Try method/recommended."
    )
    return [Issue(code="negative_transfer", message=message)]


def _has_accuracy_fallen(accuracies: list[float], held_out_rows: int) -> bool:
    sampling_noise = _ACCURACY_NOISE_FACTOR / held_out_rows**0.5
    tolerance = max(_MIN_ACCURACY_DROP, sampling_noise)
    return accuracies[-1] < max(accuracies) - tolerance
