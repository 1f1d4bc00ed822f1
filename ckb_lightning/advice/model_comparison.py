"""Two models on one target: where they disagree, and which of them is better.

``ckb test --against`` and ``ckb suggest --against`` use this module, and so does the report of a
fit that started from an earlier model. Throughout, ``predictor`` is the model in question and
``other`` is the one that it is compared with.

Two kinds of labels can decide: the ``target_labels`` that the user gives for a few rows, or else
the target's *own labels*, which its file happens to hold. The split "test" has every readable row
of the target. Only the digits benchmark has a separate test set, which then takes its place.
"""

from typing import Literal, NamedTuple, NotRequired, TypedDict

import numpy as np
from scipy import stats
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.groups import design_effect
from ckb_lightning.core.tensors import is_labelled
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.prediction.source_copies import SourceCopies
from ckb_lightning.readers.labels import class_key

#: Two predicted values differ if they are further apart than this fraction of the standard
#: deviation of the source's labels.
_VALUE_TOLERANCE = 0.1
#: The index of a class that only the other model has. It equals no prediction, and no label.
_UNSHARED_CLASS = -2
#: The quantile at the lower end of a 95% interval.
_LOW_QUANTILE = 0.025
#: The quantile at the upper end of a 95% interval.
_HIGH_QUANTILE = 0.975


class ModelComparison(TypedDict):
    """How a model differs from another. The keys from ``score`` on are there only with labels.

    Attributes:
        rows: How many target rows both models could read, with any that gave no prediction.
        changed: On how many of those they disagree.
        score: The measure that they are compared by.
        labelled: How many labelled rows the comparison rests on.
        difference: The model's score less the other's. An accuracy is a fraction.
        low: The lower end of the difference's 95% interval.
        high: The upper end of the difference's 95% interval.
    """

    rows: int
    changed: int
    score: NotRequired[Literal["accuracy", "mae"]]
    labelled: NotRequired[int]
    difference: NotRequired[float]
    low: NotRequired[float]
    high: NotRequired[float]


class PairedPredictions(NamedTuple):
    """The predictions of two models for the n target rows that both can read.

    Attributes:
        rows: The indices of those rows in the target, (n,).
        predictions: The first model's class indices (n,), or its values (n, outputs).
        other_predictions: The other model's, with classes numbered as the first numbers them.
        is_different: Whether the two disagree on each row, (n,).
        is_unseen: Whether neither model was trained on each row's label, (n,).
    """

    rows: np.ndarray
    predictions: np.ndarray
    other_predictions: np.ndarray
    is_different: np.ndarray
    is_unseen: np.ndarray


def compare_models(predictor: Predictor, other: Predictor, data: DomainPair) -> ModelComparison:
    """Count the predictions on which two models differ, and with labels tell which is better.

    Two classifiers score the same wherever they agree, so only the rows on which they disagree
    need labels.

    Args:
        predictor: The model in question. ``predictor.attach(data)`` must have been called, so that
            the data is read in its form.
        other: The model to compare it with. It is moved to the first one's device.
        data: The target, with labels of its own or ``target_labels`` if there are any.

    Returns:
        The counts. The difference in the score is there too if the models disagree anywhere, and
        at least two labelled rows bear on it.

    Raises:
        InputError: If the models do not predict the same thing.
    """
    pair = pair_predictions(predictor, other, data)
    comparison = ModelComparison(rows=len(pair.rows), changed=int(pair.is_different.sum()))

    labels = _labels_to_compare_by(data)
    if labels is None or not pair.is_different.any():
        return comparison

    # A row that a model has learnt, or that was suggested for being hard, would bias the result.
    is_suggested = np.isin(pair.rows, _suggested_rows(data))
    is_scored = is_labelled(labels)[pair.rows] & pair.is_unseen & ~is_suggested
    if predictor.is_classifier:
        is_scored &= pair.is_different
    else:  # A row that either model fails on has NaN, and so no error to compare.
        is_scored &= np.isfinite(pair.predictions + pair.other_predictions).all(1)
    scored_count = int(is_scored.sum())
    if scored_count < 2:  # One row is too few for an interval.
        return comparison

    scored_labels = labels.numpy()[pair.rows[is_scored]]
    groups = data.split("test").groups_of(pair.rows[is_scored])
    if predictor.is_classifier:
        comparison["score"] = "accuracy"
        difference, low, high = _accuracy_difference(pair, is_scored, scored_labels, groups)
    else:
        comparison["score"] = "mae"
        difference, low, high = _error_difference(pair, is_scored, scored_labels, groups)

    comparison["labelled"] = scored_count
    comparison["difference"] = difference
    comparison["low"] = low
    comparison["high"] = high
    return comparison


def pair_predictions(predictor: Predictor, other: Predictor, data: DomainPair) -> PairedPredictions:
    """Predict the target with both models, and line the results up row by row.

    Args:
        predictor: The model in question, which ``data`` is attached to.
        other: The model to compare it with. It is moved to the first one's device.
        data: The target.

    Raises:
        InputError: If the tasks differ, two classifiers share no class, or two regressions have
            different outputs.
    """
    _check_comparable(predictor, other)

    # Each model reads the target in its own way, as their columns or backbones may differ.
    other_data = _copy_target(data)
    other.to(predictor.network.head.weight.device)
    other.attach(other_data)  # Attached data is read in that model's form.

    rows, predictions = _predict_target(predictor, data)
    other_rows, other_predictions = _predict_target(other, other_data)
    rows, positions, other_positions = np.intersect1d(rows, other_rows, return_indices=True)
    predictions = predictions[positions]
    other_predictions = other_predictions[other_positions]

    if predictor.is_classifier:
        translated = _class_translation(predictor, other)[other_predictions]
        has_prediction = other_predictions >= 0  # A row that a model fails on has -1.
        other_predictions = np.where(has_prediction, translated, other_predictions)
        is_different = predictions != other_predictions
    else:
        tolerance = _VALUE_TOLERANCE * np.array(predictor.schema.label_std or 1)
        distances = np.abs(predictions - other_predictions)
        is_different = (distances > tolerance).any(1)

    # Each ``DomainPair`` knows the rows whose labels its own attached model has learnt.
    trained_rows = [*data.trained_rows(), *other_data.trained_rows()]
    trained_rows += SourceCopies(other).find(other_data.domain("test"))
    is_unseen = ~np.isin(rows, trained_rows)
    return PairedPredictions(rows, predictions, other_predictions, is_different, is_unseen)


def _accuracy_difference(
    pair: PairedPredictions, is_scored: np.ndarray, labels: np.ndarray, groups: np.ndarray | None
) -> list[float]:
    """Return the difference in accuracy, and the ends of its interval.

    It holds for all the rows that neither model was trained on, and not only for the scored ones.
    Each scored row is one on which the models disagree, and counts as a win or a loss for the first
    model. A row that both get wrong is half a win. The rate of wins gets Clopper and Pearson's
    interval.
    """
    is_correct = pair.predictions[is_scored] == labels
    is_other_correct = pair.other_predictions[is_scored] == labels
    row_wins = (1.0 + is_correct - is_other_correct) / 2
    effect = design_effect(row_wins, groups)  # Rows that come in ``groups`` count for less.
    count = len(labels) / effect
    wins = row_wins.sum() / effect
    losses = count - wins

    low = 0
    if wins:
        low = stats.beta.ppf(_LOW_QUANTILE, wins, losses + 1)
    high = 1
    if losses:
        high = stats.beta.ppf(_HIGH_QUANTILE, wins + 1, losses)
    win_rates = np.array([wins / count, low, high])

    # Where the models disagree, the difference is wins less losses. Everywhere else it is 0.
    differences_where_disagreeing = 2 * win_rates - 1
    disagreement_rate = pair.is_different[pair.is_unseen].mean()
    return (differences_where_disagreeing * disagreement_rate).tolist()


def _error_difference(
    pair: PairedPredictions, is_scored: np.ndarray, labels: np.ndarray, groups: np.ndarray | None
) -> list[float]:
    """Return the difference in mean absolute error, and the ends of its paired t-interval."""
    errors = np.abs(pair.predictions[is_scored] - labels)
    other_errors = np.abs(pair.other_predictions[is_scored] - labels)
    differences = (errors - other_errors).mean(1)
    n_rows = len(differences) / design_effect(differences, groups)  # The effective number.
    standard_error = differences.std(ddof=1) / n_rows**0.5
    reach = stats.t.ppf(_HIGH_QUANTILE, max(n_rows - 1, 1)) * standard_error
    mean = differences.mean()
    return [float(mean), float(mean - reach), float(mean + reach)]


def _labels_to_compare_by(data: DomainPair) -> Tensor | None:
    """Return the ``target_labels`` unless all were trained on, or else the target's own labels.

    Either has an entry for every row, with -1 or NaN for no label. With neither, it is None.
    """
    target_labels = data.unseen_target_labels()
    if target_labels is not None:
        return target_labels.labels
    return data.split("test").labels


def _suggested_rows(data: DomainPair) -> list[int]:
    """Return the rows that the file of ``target_labels`` marks as suggested for being hard."""
    target_labels = data.matched_target_labels()
    if target_labels is None:
        return []
    # 'ckb suggest' marks how it chose each row. The mark "disagreement" is not returned, as such
    # rows are a random sample for this comparison.
    return [row for row, method in target_labels.choice_methods.items() if method == "suggested"]


def _check_comparable(predictor: Predictor, other: Predictor) -> None:
    """Raise unless two classifiers share a class, or two regressions have the same outputs."""
    names = _output_names(predictor)
    other_names = _output_names(other)
    if predictor.is_classifier:
        do_outputs_match = not set(names).isdisjoint(other_names)
    else:
        do_outputs_match = names == other_names

    if other.schema.task != predictor.schema.task or not do_outputs_match:
        raise InputError("The two models predict different things. Give two for the same label.")


def _class_translation(predictor: Predictor, other: Predictor) -> np.ndarray:
    """Return the index that ``predictor`` gives to each of the other model's classes."""
    names = _output_names(predictor)
    indices = []
    for name in _output_names(other):
        if name in names:
            indices.append(names.index(name))
        else:
            indices.append(_UNSHARED_CLASS)
    return np.array(indices)


def _output_names(predictor: Predictor) -> list[str]:
    """Return a model's classes or outputs in one spelling, so that "5.0" matches "5"."""
    return [class_key(name) for name in predictor.classes]


def _copy_target(data: DomainPair) -> DomainPair:
    """Return a ``DomainPair`` in which a second model can read the same target in the same way.

    It has no source and no ``target_labels``, as it serves only to predict. The labels to compare
    by come from the original.
    """
    # A DataModule's settings are its ``hparams``, to which Lightning may add private entries.
    settings = {name: value for name, value in data.settings.items() if not name.startswith("_")}
    settings.update(source=None, target=data.target, target_labels=None)
    return DomainPair(**settings)


def _predict_target(predictor: Predictor, data: DomainPair) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the target's readable rows, and the class or the values of each."""
    split = data.split("test")
    batches = []
    for outputs in predictor.batches_of(split):
        predictions = predictor.decode(outputs.scores).predictions
        batches.append(predictions.cpu().numpy())
    return split.indices, np.concatenate(batches)


def is_first_model_better(comparison: ModelComparison) -> bool | None:
    """Return which model labels favour, or None unless the difference's interval excludes 0."""
    if "difference" not in comparison or comparison["low"] <= 0 <= comparison["high"]:
        return None
    is_score_higher = comparison["low"] > 0
    return is_score_higher == (comparison["score"] == "accuracy")
