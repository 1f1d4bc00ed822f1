"""Fitting a ``Predictor`` by the recommended method, where no backbone learns.

Such a fit needs no Trainer: it embeds both domains, and adapts once. The estimators and ``ckb fit``
both come here, and so give the same model.

The method itself is ``labelling.adaptation.adapt``, which works on tensors. It has an ensemble of
*learners* give the target pseudo-labels, and distils a small network from those, the *student*. It
may blend that with the *stack*, a model of the source that does not adapt. This file chooses and
encodes the rows for it, and installs the result in the predictor.

The *source* is the labelled data, and the *target* the data to predict. *Embeddings* are the
backbone's output, or with no backbone the scaled inputs. To *encode* them is to pass them through
the layer ``network.vectors``, which may standardise them or project them onto fewer axes. The
results are the *vectors* that the method learns from. A ``Split`` is a selection of a domain's
rows: "train" is the part of the source to learn, and "val" the part that is held out.
"""

import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.spelling import setting
from ckb_lightning.core.tensors import is_labelled
from ckb_lightning.data.loaders import VECTORS_PER_BATCH
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.data.split import Split
from ckb_lightning.encoding import vectors
from ckb_lightning.encoding.encoder import Encoder
from ckb_lightning.encoding.scaling import MAX_UNPROJECTED_WIDTH
from ckb_lightning.evaluation.estimates import FitEstimates
from ckb_lightning.labelling import adaptation
from ckb_lightning.labelling.adaptation import Recipe
from ckb_lightning.labelling.adapted_model import Adaptation
from ckb_lightning.labelling.diagnosis import SMALL_TARGET
from ckb_lightning.labelling.ensemble import sample_sizes
from ckb_lightning.labelling.panel import default_panel, without_networks
from ckb_lightning.labelling.samples import choose_source_rows, choose_target_rows, max_source_rows
from ckb_lightning.labelling.source_model import Source
from ckb_lightning.labelling.stack_fit import HeldOut
from ckb_lightning.networks.calibration import Calibration
from ckb_lightning.networks.network import Network
from ckb_lightning.prediction.batching import embed_split
from ckb_lightning.prediction.forward_pass import to_label_units
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.sparse import SparseRows

#: A standardised floor is negative. This factor raises it a little, so that rounding cannot make a
#: prediction negative on its way back to the labels' units.
_FLOOR_FACTOR = 1 - 1e-6
#: This many target rows show how far the floor lifts the predictions.
_FLOOR_CHECK_ROWS = 1000


class FitResult(NamedTuple):
    """What a fit has found that its predictor does not keep.

    Attributes:
        learner_weights: Each learner's weight in the pseudo-labels, by name. It is empty if the fit
            had no source, or too few target rows.
        unadapted: The model that did not adapt, which shares the fitted one's backbone. It is None
            if the fit had no source.
    """

    learner_weights: dict[str, float]
    unadapted: Predictor | None


def adapt_predictor(
    predictor: Predictor, data: DomainPair, recipe: Recipe, class_weights: list[float] | None = None
) -> FitResult:
    """Give a predictor new layers above its fixed backbone, by the recommended method.

    With no target, it only learns the source. With no source, it improves a trained classifier by
    the target's own clusters. It warns if the target is too small to adapt to.

    Args:
        predictor: The model, which is changed in place. If ``data`` has no source, it must be
            trained already.
        data: The two domains. The caller has called ``predictor.attach(data)``, so that they are
            read in the model's form, and then ``data.begin_fit()``.
        recipe: The method's settings.
        class_weights: How much each class counts in a decision. By default all count equally.

    Returns:
        The learners' weights, and the model that did not adapt, for the fit's report.
    """
    random = np.random.RandomState(recipe.seed)
    target = _sample_target(data, len(predictor.classes), random)
    if data.source is None:
        assert target is not None
        result = _adapt_without_source(predictor, target, recipe)
    else:
        result = _adapt_with_source(predictor, data, target, recipe, random)

    _weigh_classes(predictor, class_weights)
    if result.unadapted is not None:
        _weigh_classes(result.unadapted, class_weights)
    predictor.eval()
    predictor.reference = None  # This summary of an earlier fit's data is now stale.
    if target is None:
        return result

    if predictor.estimates.adaptation is None:  # ``_install_model`` sets it if the model adapted.
        warn(SMALL_TARGET.message)
    # The model keeps digests of the target rows whose labels it learnt, so tests leave them out.
    predictor.trained_on |= data.labels_in_training
    predictor.build_reference(data)
    return result


def fit_unadapted_model(
    predictor: Predictor, data: DomainPair, seed: int, class_weights: list[float] | None
) -> Predictor:
    """Return the model that does not adapt, above the fixed backbone of another method's model.

    That model stays as it is. The arguments are those of ``adapt_predictor``, and there must be a
    source.
    """
    task = predictor.schema.task
    # The learners only weigh several sources here, so the slow ones are left out.
    learners = without_networks(default_panel(classes=task.is_classification), task)
    recipe = Recipe(learners, adapts=False, seed=seed)
    random = np.random.RandomState(seed)
    target = _sample_target(data, len(predictor.classes), random)

    unadapted = _copy_above_backbone(predictor)
    _adapt_with_source(unadapted, data, target, recipe, random)
    _weigh_classes(unadapted, class_weights)
    return unadapted


def _copy_above_backbone(predictor: Predictor) -> Predictor:
    """Return a copy whose layers can be replaced. It shares the backbone's weights."""
    backbone = predictor.network.backbone
    # ``deepcopy`` takes whatever is in this dict to be copied already.
    shared = {id(layer): layer for layer in backbone.children()}
    copied = Predictor(copy.deepcopy(predictor.network, shared), predictor.schema)
    copied.decision = predictor.decision
    return copied.eval()


def _weigh_classes(predictor: Predictor, class_weights: list[float] | None) -> None:
    if class_weights is not None:
        # The offsets are added to the logits, which multiplies each probability by its weight.
        predictor.network.calibration.class_offsets = np.log(class_weights).tolist()
        predictor.estimates.class_weights = class_weights


def _adapt_with_source(
    predictor: Predictor,
    data: DomainPair,
    target: Split | None,
    recipe: Recipe,
    random: np.random.RandomState,
) -> FitResult:
    """Learn the source from scratch, and adapt to the sample of the target if there is one."""
    network = predictor.network
    schema = predictor.schema

    # Encode the source. An earlier fit's encoder of the embeddings is dropped first.
    # A new encoder is the identity, and a persistent one is saved with the weights.
    network.vectors = Encoder(persistent=True).to(network.head.weight.device)
    source = _sample_source(predictor, data.split("train").weighted(), random)
    source_labels = _standardised_labels(source, schema)
    assert source_labels is not None
    source_vectors = _fit_encoder(network, schema, source, source_labels)

    # Encode the target in the same way. An absent one has no rows.
    target_vectors = source_vectors[:0]
    target_labels = None
    if target is not None:
        target_vectors = embed_split(network, target)
        target_labels = _standardised_labels(target, schema)

    # This zeroes any column that only tells the domains apart, in the encoder and in both tensors.
    vectors.ignore_domain_markers(network.vectors, source_vectors, target_vectors)

    if len(network.vectors.projection):  # Very wide embeddings were projected, and get no stack.
        recipe = replace(recipe, blend=False)
    # This says which of several sources each row is from. It is None if there is only one.
    source_ids = source.source_ids(np.arange(len(source))).get("source_ids")
    groups = source.groups_of(source.indices)
    result = adaptation.adapt(
        Source(source_vectors, source_labels, source_ids, groups, originals=source.indices),
        target_vectors,
        n_outputs=len(predictor.classes),
        recipe=recipe,
        target_labels=target_labels,
        label_zero=_standardised_zero(schema),
    )
    unadapted = _copy_above_backbone(predictor)
    _install_model(unadapted, result.unadapted)
    model = result.model if recipe.adapts else result.unadapted
    _install_model(predictor, model)
    predictor.estimates.unadapted_error = unadapted.estimates.error
    if _leans_on_floor(model, target_vectors):
        _withhold_expected_errors(predictor.estimates, unadapted.estimates)

    # If no row of the source was held out, only cross-validation can score the model on it.
    # The digest keeps a later validation from holding out rows that the model has learnt.
    predictor.learnt_source = None
    if not len(data.split("val")):
        predictor.learnt_source = data.digest("source")
        if model.held_out is not None:  # These are the stack's cross-validated predictions.
            _record_cross_validation(predictor, model.held_out, len(data.split("train")))
    return FitResult(model.learner_weights, unadapted)


def _adapt_without_source(predictor: Predictor, target: Split, recipe: Recipe) -> FitResult:
    """Improve a trained classifier by the target's clusters, if there are enough rows to do so."""
    if not recipe.adapts:
        raise InputError("With no source, the model that does not adapt is the one that you have.")
    calibration = predictor.network.calibration
    calibration.class_offsets = None  # An earlier fit's class weights must not tilt the logits.
    embeddings, _features, logits = predictor.outputs_of(target)
    target_labels = _standardised_labels(target, predictor.schema)

    # The predictor still holds two things from its earlier source. The class counts show how far
    # the target's predicted class shares have moved. Any stack is blended with the new student.
    model = adaptation.adapt_without_source(
        embeddings,
        logits,
        recipe,
        target_labels,
        class_counts=predictor.schema.counts,
        stack=calibration.stack,
    )
    predictor.estimates = FitEstimates()  # The earlier fit's go, even if nothing has adapted.
    if model is not None:  # It is None if the target has too few distinct rows.
        _install_model(predictor, model)
    return FitResult(learner_weights={}, unadapted=None)


def _sample_target(data: DomainPair, n_outputs: int, random: np.random.RandomState) -> Split | None:
    """Return no more of the target than the method can use, or None if there is no target.

    The labelled and the unlabelled rows are sampled apart, so that a few labels are never lost.
    """
    if data.target is None:
        return None

    # It has no outliers, and only the labels that the user gave to train on as ``target_labels``.
    target = data.training_target()
    has_label = np.zeros(len(target), bool)
    if target.labels is not None:
        has_label = is_labelled(target.labels)[target.indices]

    positions = np.sort(choose_target_rows(has_label, n_outputs, random))
    return replace(target, indices=target.indices[positions])


def _sample_source(predictor: Predictor, source: Split, random: np.random.RandomState) -> Split:
    """Return no more of the source than the method can use, with a row of every class."""
    assert source.labels is not None
    n_outputs = len(predictor.classes)
    # Two rows are embedded only to learn the width.
    width = embed_split(predictor.network, source.sample(2)).shape[1]
    if width > MAX_UNPROJECTED_WIDTH:  # There is then no stack, so only the ensemble needs rows.
        max_rows = sample_sizes(n_outputs).source
    else:
        max_rows = max_source_rows(width, n_outputs)

    labels = source.labels[source.indices]
    positions = np.sort(choose_source_rows(labels, max_rows, random))
    return replace(source, indices=source.indices[positions])


def _standardised_labels(split: Split, schema: Schema) -> Tensor | None:
    """Return a split's class indices, or its values standardised as the network's head gives them.

    A row with no label has -1 or NaN. The result is None if the split has no labels at all.
    """
    if split.labels is None:
        return None

    labels = split.labels[split.indices]
    if schema.task.is_classification:
        return labels

    if schema.label_mean:
        # This is done in double precision, so that a large mean costs no digits.
        mean = labels.new_tensor(schema.label_mean)
        std = labels.new_tensor(schema.label_std)
        labels = (labels - mean) / std
    return labels.float()


def _standardised_zero(schema: Schema) -> Tensor | None:
    """Return what ``_standardised_labels`` makes of a label of 0 in each output, if it scales."""
    if not schema.label_mean:
        return None
    return torch.from_numpy(-np.array(schema.label_mean) / schema.label_std).float()


def _fit_encoder(network: Network, schema: Schema, source: Split, labels: Tensor) -> Tensor:
    """Fit ``network.vectors`` to the source's embeddings, and return them encoded, (n, width).

    The encoder is changed in place. It projects very wide embeddings. It may standardise narrower
    ones, unless they are the input columns themselves and the network has standardised those
    already, as it does if ``schema.own_units`` is set.
    """
    encoder = network.vectors
    if isinstance(source.rows, SparseRows):
        is_wide = schema.shape[0] > MAX_UNPROJECTED_WIDTH
        if is_wide and not network.has_backbone:
            # The projection is fitted to the sparse matrix, so that it is never made dense.
            vectors.fit_projection(encoder, source.rows.matrix[source.indices], labels)
            return embed_split(network, source)

    embeddings = embed_split(network, source)
    if embeddings.shape[1] > MAX_UNPROJECTED_WIDTH:
        vectors.fit_projection(encoder, embeddings.numpy(), labels)
    elif network.has_backbone or not schema.own_units:
        vectors.standardise_if_needed(
            encoder, embeddings, labels, are_embeddings=network.has_backbone
        )

    encoded_batches = []
    for batch in embeddings.split(VECTORS_PER_BATCH):
        encoded = encoder(batch.to(network.head.weight))
        encoded_batches.append(encoded.float().cpu())
    return torch.cat(encoded_batches)


def _install_model(predictor: Predictor, model: Adaptation) -> None:
    """Give the predictor the adapted model's layers, its calibration and its estimates."""
    predictor.network.load_student(model.student)  # It replaces the bottleneck and the head.
    # The calibration divides the student's logits by the temperature, and blends in any stack.
    predictor.network.calibration = Calibration(
        model.temperature, model.stack, floor=_stored_floor(model.floor)
    )

    # ``model.estimate`` is a classifier's estimated accuracy on the target, or None.
    estimates = FitEstimates(
        estimate=model.estimate,
        has_temperature=model.is_calibrated,
        source_weights=model.source_weights,
        error_growth=model.error_growth,
    )
    if model.has_target:  # It is False if the target was absent or too small.
        estimates.adaptation = model.student_weight  # Its weight in the blend, from 0 to 1.
    if not predictor.is_classifier:
        _add_errors_in_label_units(estimates, model, predictor.schema)
    predictor.estimates = estimates


def _leans_on_floor(model: Adaptation, target: Tensor) -> bool:
    """Return whether keeping a regression's predictions at 0 moves them by over their error."""
    if model.floor is None or model.error is None:
        return False
    sample = target[:_FLOOR_CHECK_ROWS]
    lifts = model.scores(sample) - replace(model, floor=None).scores(sample)
    return bool((lifts.mean(0) > model.error).any())


def _withhold_expected_errors(*all_estimates: FitEstimates) -> None:
    """Drop a regression's estimates, which hold only if the target has no negative value."""
    warn(
        "Many predictions would be well below zero, and are set to zero, as no label of the source "
        "is negative. Only labels can show whether that is right, so there is no estimate and no "
        "interval. If the target's values can be negative, give some such as "
        f"{setting('target_labels')}."
    )
    for estimates in all_estimates:
        estimates.error = estimates.unadapted_error = None
        estimates.deviation = []
        estimates.error_profiles = []


def _stored_floor(floor: Tensor | None) -> list[float] | None:
    """Return a regression's standardised floor as plain data, or None if no output has one."""
    if floor is None or not floor.isfinite().any():
        return None
    return (floor * _FLOOR_FACTOR).tolist()


def _add_errors_in_label_units(estimates: FitEstimates, model: Adaptation, schema: Schema) -> None:
    """Give the estimates a regression's expected errors, which the model has standardised."""
    means = schema.label_mean or [0.0] * len(schema.outputs)
    stds = schema.label_std or [1.0] * len(schema.outputs)
    for profile, mean, std in zip(model.error_profiles, means, stds, strict=False):
        estimates.error_profiles.append(profile.in_units(mean, std))
    if model.deviation is not None and model.error is not None:
        estimates.deviation = (model.deviation.numpy() * stds).tolist()
        estimates.error = float((model.error.numpy() * stds).mean())


def _record_cross_validation(predictor: Predictor, held_out: HeldOut, n_source_rows: int) -> None:
    """Keep the stack's cross-validated accuracy or error in the predictor's ``estimates``."""
    schema = predictor.schema
    if held_out.class_indices is not None:  # It is None in regression.
        # The stack has columns only for the classes that it saw. The others get a probability of 0.
        probabilities = torch.zeros(len(held_out.labels), len(predictor.classes))
        probabilities[:, held_out.class_indices] = held_out.stack_predictions
        outputs = probabilities.log()  # ``count`` takes logits.
        labels = held_out.class_indices[held_out.labels.argmax(1)]  # They were one-hot.
    else:
        outputs = to_label_units(held_out.stack_predictions, schema)
        labels = to_label_units(held_out.labels, schema)

    outcomes = predictor.new_outcomes()  # An empty tally, which ``count`` adds the rows to.
    predictor.count(outcomes, outputs, labels)
    predictor.estimates.source_scores = outcomes.scores()  # Metrics by name, and not logits.
    # Weights take effect by repeating rows, so more may have been scored than the source has.
    predictor.estimates.source_rows = min(outcomes.n_labelled, n_source_rows)
