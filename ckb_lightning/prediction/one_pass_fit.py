"""The recommended method where no backbone learns: embed both domains, and adapt once.

The estimators and ``ckb fit`` both come here, and so give the same model.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.errors import warn
from ckb_lightning.core.tensors import is_labelled
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.data.split import Split
from ckb_lightning.encoding import vectors
from ckb_lightning.encoding.encoder import Encoder
from ckb_lightning.encoding.scaling import MAX_UNPROJECTED_WIDTH
from ckb_lightning.evaluation.estimates import FitEstimates
from ckb_lightning.labelling import adaptation
from ckb_lightning.labelling.adaptation import Adaptation, Recipe
from ckb_lightning.labelling.diagnosis import SMALL_TARGET
from ckb_lightning.labelling.ensemble import sample_sizes
from ckb_lightning.labelling.samples import choose_source_rows, choose_target_rows, max_source_rows
from ckb_lightning.labelling.stack_fit import HeldOut
from ckb_lightning.networks.calibration import Calibration
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.sparse import SparseRows


class FitResult(NamedTuple):
    """What a fit knows beside its model.

    Attributes:
        learner_weights: Each learner's share of the pseudo-labels.
        target_rows: The rows of the target that were adapted to.
        unadapted: Their logits or values by a model that did not adapt, if there was one.
    """

    learner_weights: dict[str, float]
    target_rows: np.ndarray
    unadapted: Tensor | None


def adapt_predictor(
    predictor: Predictor, data: DomainPair, recipe: Recipe, class_weights: list[float] | None = None
) -> FitResult:
    """Give a predictor new layers above its fixed backbone, by the recommended method.

    Args:
        predictor: It is changed in place. If ``data`` has no source, it must be trained already.
        data: Attached to the predictor, and with its fit begun.
        recipe: The method's settings.
        class_weights: How much each class counts in a decision.
    """
    random = np.random.RandomState(recipe.seed)
    target = _target_sample(data, len(predictor.classes), random)
    if data.source is None:
        assert target is not None
        result = _adapt_without_source(predictor, target, recipe)
    else:
        result = _adapt_with_source(predictor, data, target, recipe, random)
    if class_weights is not None:
        predictor.network.calibration.class_offsets = np.log(class_weights).tolist()
        predictor.estimates.class_weights = class_weights
    predictor.eval()
    predictor.reference = None
    if target is None:
        return result
    if predictor.estimates.adaptation is None:
        warn(SMALL_TARGET.message)
    predictor.trained_on |= data.labels_in_training
    predictor.build_reference(data)
    return result


def _adapt_with_source(
    predictor: Predictor,
    data: DomainPair,
    target: Split | None,
    recipe: Recipe,
    random: np.random.RandomState,
) -> FitResult:
    network = predictor.network
    network.vectors = Encoder(persistent=True).to(network.head.weight.device)
    source = _source_sample(predictor, data.split("train"), random)
    labels = _standardised_labels(predictor, source)
    assert labels is not None
    source_vectors = _learn_encoder(predictor, source, labels)
    target_vectors, target_labels = source_vectors[:0], None
    if target is not None:
        target_vectors = predictor.embeddings_of(target)
        target_labels = _standardised_labels(predictor, target)
    vectors.ignore_domain_markers(network.vectors, source_vectors, target_vectors)

    model, rows, unadapted = adaptation.adapt(
        source_vectors,
        labels,
        target_vectors,
        len(predictor.classes),
        replace(recipe, blend=recipe.blend and not len(network.vectors.projection)),
        target_labels,
        source.source_ids(np.arange(len(source))).get("source_ids"),
    )
    _take_model(predictor, model)
    predictor.learnt_source = None
    if not len(data.split("val")):
        predictor.learnt_source = data.digest("source")
        _keep_cross_validation(predictor, model.held_out)
    if target is None or unadapted is None:
        return FitResult(model.learner_weights, rows[:0], None)
    return FitResult(model.learner_weights, target.indices[rows], predictor.in_units(unadapted))


def _adapt_without_source(predictor: Predictor, target: Split, recipe: Recipe) -> FitResult:
    calibration = predictor.network.calibration
    calibration.class_offsets = None
    embeddings, _, logits = predictor.outputs_of(target)
    labels = _standardised_labels(predictor, target)
    counts = predictor.schema.counts
    model = adaptation.adapt_without_source(
        embeddings, logits, recipe, labels, counts, calibration.stack
    )
    predictor.estimates = FitEstimates()
    if model is not None:
        _take_model(predictor, model)
    return FitResult({}, target.indices, logits)


def _target_sample(data: DomainPair, outputs: int, random: np.random.RandomState) -> Split | None:
    """Return no more of the target than the method can use, with its labelled rows among them."""
    if data.target is None:
        return None
    target = data.training_target()
    has_label = np.zeros(len(target), bool)
    if target.labels is not None:
        has_label = is_labelled(target.labels)[target.indices]
    places = np.sort(choose_target_rows(has_label, outputs, random))
    return replace(target, indices=target.indices[places])


def _source_sample(predictor: Predictor, source: Split, random: np.random.RandomState) -> Split:
    """Return no more of the source than the method can use, with a row of every class."""
    assert source.labels is not None
    width = predictor.embeddings_of(source.sample(2)).shape[1]
    outputs = len(predictor.classes)
    most = max_source_rows(width, outputs)
    if width > MAX_UNPROJECTED_WIDTH:  # There is then no stack.
        most, _ = sample_sizes(outputs)
    places = np.sort(choose_source_rows(source.labels[source.indices], most, random))
    return replace(source, indices=source.indices[places])


def _learn_encoder(predictor: Predictor, source: Split, labels: Tensor) -> Tensor:
    """Fit the encoder of the network's embeddings to the source, and return them encoded."""
    network, schema = predictor.network, predictor.schema
    is_wide_and_sparse = (
        isinstance(source.rows, SparseRows) and schema.shape[0] > MAX_UNPROJECTED_WIDTH
    )
    if is_wide_and_sparse and not network.has_backbone:
        assert isinstance(source.rows, SparseRows)
        vectors.fit_projection(network.vectors, source.rows.matrix[source.indices], labels)
        return predictor.embeddings_of(source)

    embeddings = predictor.embeddings_of(source)
    if embeddings.shape[1] > MAX_UNPROJECTED_WIDTH:
        vectors.fit_projection(network.vectors, embeddings.numpy(), labels)
    elif network.has_backbone or not schema.own_units:
        vectors.standardise_if_needed(network.vectors, embeddings, labels, network.has_backbone)
    encoded = [network.vectors(part.to(network.head.weight)) for part in embeddings.split(512)]
    return torch.cat([part.float().cpu() for part in encoded])


def _standardised_labels(predictor: Predictor, split: Split) -> Tensor | None:
    """Return a split's class indices, or its values as the network's head gives them."""
    if split.labels is None:
        return None
    labels, schema = split.labels[split.indices], predictor.schema
    if predictor.is_classifier:
        return labels
    if schema.label_mean:  # In double precision, which keeps a large offset.
        labels = (labels - labels.new_tensor(schema.label_mean)) / labels.new_tensor(
            schema.label_std
        )
    return labels.float()


def _take_model(predictor: Predictor, model: Adaptation) -> None:
    predictor.network.load_student(model.student)
    predictor.network.calibration = Calibration(model.temperature, model.stack)
    predictor.estimates = FitEstimates(
        estimate=model.estimate,
        has_temperature=model.estimate is not None,
        adaptation=model.student_weight if model.adapted else None,
        source_weights=model.source_weights,
    )
    if model.deviation is not None:
        label_std = np.array(predictor.schema.label_std or 1)
        predictor.estimates.deviation = (model.deviation.numpy() * label_std).tolist()


def _keep_cross_validation(predictor: Predictor, held_out: HeldOut | None) -> None:
    """Keep the stack's cross-validated scores, in place of those on held-out rows."""
    if held_out is None:
        return
    if held_out.class_indices is None:
        scores, labels = (
            predictor.in_units(held_out.stack_predictions),
            predictor.in_units(held_out.labels),
        )
    else:
        probabilities = torch.zeros(len(held_out.labels), len(predictor.classes))
        probabilities[:, held_out.class_indices] = held_out.stack_predictions
        scores, labels = probabilities.log(), held_out.class_indices[held_out.labels.argmax(1)]
    outcomes = predictor.new_outcomes()
    predictor.count(outcomes, scores, labels)
    predictor.estimates.source_scores = outcomes.scores()
    predictor.estimates.source_rows = outcomes.n_labelled
