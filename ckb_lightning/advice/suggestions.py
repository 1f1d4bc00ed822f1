"""Which target rows are worth labelling.

*Informative* rows are those whose labels should improve the model most. A *random* sample is for
measuring the model. Their labels come back to a fit or a test as ``target_labels``.

An *item* is a row's name in files, such as an image's path or a row number. The domain "target"
holds the rows that a fit adapts to, and "test" those that it predicts and scores. They are the same
rows, unless a benchmark has a separate test set.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from torch.utils.data import DataLoader

from ckb_lightning.advice.model_comparison import pair_predictions
from ckb_lightning.core.defaults import DEFAULT_SUGGESTED_ROWS
from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.randomness import seeded_float32
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.data.pair_reader import Role
from ckb_lightning.labelling.target_labels import most_informative
from ckb_lightning.prediction.predictor import Predictor, as_predictor

#: Informative rows are chosen from a random sample of this size, so no more can be asked for.
MAX_CANDIDATES = 1000


def suggest(
    model: object,
    data: DomainPair | DataLoader[object],
    count: int = DEFAULT_SUGGESTED_ROWS,
    random: bool = False,
    against: object = None,
) -> list[str]:
    """Return the target's items that are most worth labelling, best first.

    They are uncertain, typical of many other rows, and unlike each other. Rows that have
    ``target_labels``, or whose labels the model has learnt, are skipped. Labels that the target's
    file happens to hold are ignored.

    Args:
        model: A ``Predictor``, a checkpoint's path, or a fitted estimator or module.
        data: A ``PairedDataModule``, whose target and ``target_labels`` are used. For a loader of
            your own, the items are the indices of its dataset.
        count: How many items to return. The limit is 1,000, unless they are drawn at random.
        random: Draw a plain random sample instead, on which to measure the model.
        against: Another model, in any form that ``model`` may have. The items are then a random
            sample on which to compare the two. For classifiers, it is drawn from the rows on which
            they disagree.

    Returns:
        The items' names, as in ``predictions.csv``. If fewer than ``count`` are left, it warns.

    Raises:
        InputError: If ``count`` is out of range, or if the two models agree on every row.
    """
    is_random = bool(random or against)
    if count < 1 or (count > MAX_CANDIDATES and not is_random):
        raise InputError(f"count is {count}. Ask for 1 to {MAX_CANDIDATES:,} rows at a time.")

    predictor = as_predictor(model)
    if isinstance(data, DataLoader):
        data = DomainPair(target=data.dataset)
    predictor.attach(data)  # From here on, the data is read in the model's form.

    role: Role = "test" if is_random else "target"
    excluded_rows = _labelled_rows(data, role)
    if against is not None:
        excluded_rows |= _indecisive_rows(predictor, as_predictor(against), data)

    if is_random:
        rows = random_rows(data, excluded_rows, count)
    else:
        rows = informative_rows(predictor, data, excluded_rows, count)
    if len(rows) < count:
        warn(f"Only {len(rows)} row(s) of the target are left to label.")

    domain = data.domain(role)
    return [domain.item_name(row) for row in rows]


def random_rows(data: DomainPair, excluded_rows: Collection[int], count: int) -> list[int]:
    """Return up to ``count`` rows of the domain "test", in a random order that the seed fixes."""
    # The 1 makes this order independent of any other draw that starts from the seed alone.
    generator = np.random.default_rng([data.settings["seed"], 1])
    rows = generator.permutation(data.split("test").indices)
    is_excluded = np.isin(rows, list(excluded_rows))
    return rows[~is_excluded][:count].tolist()


def informative_rows(
    predictor: Predictor,
    data: DomainPair,
    labelled_rows: Collection[int],
    count: int,
    skipped_rows: Collection[int] = (),
) -> list[int]:
    """Return the rows of the domain "target" whose labels would teach a model most, best first.

    Args:
        predictor: The model to improve.
        data: The target. ``predictor.attach(data)`` must have been called.
        labelled_rows: Rows whose labels are known. The result avoids them, and rows like them.
        count: How many rows to return, at most.
        skipped_rows: Rows to leave out, with no effect on the rows like them.
    """
    target = data.unlabelled_target()  # All its rows but the outliers, with any labels hidden.
    is_labelled = np.isin(target.indices, list(labelled_rows))
    is_skipped = np.isin(target.indices, list(skipped_rows))
    is_candidate = ~is_labelled & ~is_skipped

    labelled = replace(target, indices=target.indices[is_labelled]).sample(MAX_CANDIDATES)
    candidates = replace(target, indices=target.indices[is_candidate]).sample(MAX_CANDIDATES)
    if len(candidates) < 2:  # There is nothing to choose between.
        return candidates.indices.tolist()

    # The selection expects the labelled rows to come first.
    rows = np.concatenate([labelled.indices, candidates.indices])
    outputs = predictor.outputs_of(replace(target, indices=rows))
    # These are the backbone's outputs. Any NaN becomes 0, here and in the logits below, so that one
    # failed row cannot spoil the choice among the others.
    embeddings = outputs.embeddings.nan_to_num()

    with seeded_float32(seed=0):
        probabilities = None  # Without them, rows are chosen for being typical and diverse alone.
        if _is_uncertainty_informative(predictor):
            probabilities = outputs.scores.nan_to_num().softmax(1)
        positions = most_informative(
            embeddings, probabilities, n_labelled=len(labelled), count=count
        )
    return rows[positions.numpy()].tolist()


def _labelled_rows(data: DomainPair, role: Role) -> set[int]:
    """Return the rows that have ``target_labels``, or whose labels the model was trained on."""
    target_labels = data.matched_target_labels(role)
    rows = set(data.trained_rows(role))
    if target_labels is not None:
        rows.update(target_labels.rows)
    return rows


def _indecisive_rows(predictor: Predictor, other: Predictor, data: DomainPair) -> set[int]:
    """Return the rows whose labels cannot show which of two models is better.

    Those are the rows that either was trained on, and any on which two classifiers agree.
    """
    pair = pair_predictions(predictor, other, data)
    if not pair.is_different.any():
        raise InputError("The two models agree on every row, so no label can tell them apart.")

    is_indecisive = ~pair.is_unseen  # "Unseen" rows are those that neither model was trained on.
    if predictor.is_classifier:
        is_indecisive |= ~pair.is_different
    return set(pair.rows[is_indecisive].tolist())


def _is_uncertainty_informative(predictor: Predictor) -> bool:
    """Return whether a model has probabilities that show where it is likely to be wrong."""
    if not predictor.is_classifier:
        return False

    # The fit's estimate of its accuracy is "disputed" if the shift has two explanations. The model
    # is then as likely to be wrong where it is sure.
    estimate = predictor.estimates.estimate
    return estimate is None or not estimate.disputed
