"""Fitting the stack's gradient-boosted trees with LightGBM.

The *stack* is the model of the source that does not adapt. It is a weighted mean of its *members*,
which are linear models and up to three kinds of boosted trees.

LightGBM is imported within the functions, as predicting with a saved model does without it.
"""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.privacy import MIN_SHARED_ROWS
from ckb_lightning.core.tasks import Task
from ckb_lightning.labelling.folds import Candidate, Fold
from ckb_lightning.labelling.stack_members import Trees, member_predictions

if TYPE_CHECKING:
    from lightgbm import Booster, Dataset

#: LightGBM's parameters, by name.
Parameters = dict[str, Any]

#: The three kinds of trees, in the order in which they are tried.
_DEEP: Parameters = {"learning_rate": 0.1, "max_depth": 10}
_SHALLOW: Parameters = {"learning_rate": 0.06, "max_depth": 4, "feature_fraction": 0.5}
_EXTREMELY_RANDOMISED: Parameters = {
    "learning_rate": 0.08,
    "num_leaves": 16,
    "feature_fraction": 0.5,
    "extra_trees": True,
}

#: The most rounds of boosting. A round has a tree for each output, so more outputs get fewer
#: rounds.
_MAX_ROUNDS = 400
#: ``_MAX_ROUNDS`` is divided by 2 from this many outputs on, by 3 from twice as many, and so on.
_OUTPUTS_PER_GROUP = 5
#: Boosting stops after this many rounds in which the held-out rows did not improve.
_PATIENCE = 20
#: The final model trains on more rows than a fold's does. So it gets this many times the folds'
#: best number of rounds, and one more.
_REFIT_FACTOR = 1.1

#: To bound the time, a source of more rows than this gets only deep trees, in few and large steps.
#: LightGBM also finds its histograms' bins from this many rows.
_MANY_ROWS = 50_000
_DEEP_FOR_MANY_ROWS: Parameters = _DEEP | {"learning_rate": 0.15}
_MAX_ROUNDS_FOR_MANY_ROWS = 150

#: To bound the time, a round looks at about this many columns, counted once for each of its trees.
_MAX_COLUMNS_PER_ROUND = 200
#: Each tree still sees at least this fraction of the columns.
_MIN_FEATURE_FRACTION = 0.2
#: The number of bins in each column's histogram, if a round can look at all the columns.
_FINE_BINS = 127
#: The number of bins in each column's histogram, if a round cannot look at all the columns.
_COARSE_BINS = 31


def fit_tree_members(
    rows: Tensor,
    labels: Tensor,
    task: Task,
    folds: list[Fold],
    seed: int,
    distinct_rows: Tensor | None,
) -> Iterator[Candidate]:
    """Yield each kind of boosted trees in turn. A kind is fitted only when it is asked for.

    Args:
        rows: The source's vectors, (n, width).
        labels: Their one-hot classes or standardised values, (n, outputs).
        task: Which of the two those are.
        folds: The cross-validation's folds, which decide when boosting stops.
        seed: LightGBM's seed.
        distinct_rows: If weights have repeated some of the rows, each of them once.

    Yields:
        The trees, with their cross-validated predictions for the folds' held-out rows. The trees
        have lost any leaf of so few rows that it would give their labels away. The folds' have not.
    """
    import lightgbm

    shared = _shared_parameters(rows.shape[1], labels.shape[1], task, seed)
    datasets = [
        lightgbm.Dataset(rows.numpy(), model_labels.numpy(), params=shared)
        for model_labels in _labels_by_model(labels, task)
    ]

    has_many_rows = len(rows) > _MANY_ROWS
    if has_many_rows:
        kinds = [_DEEP_FOR_MANY_ROWS]
        max_rounds = _MAX_ROUNDS_FOR_MANY_ROWS
    else:
        kinds = [_DEEP, _SHALLOW, _EXTREMELY_RANDOMISED]
        max_rounds = _MAX_ROUNDS // (1 + labels.shape[1] // _OUTPUTS_PER_GROUP)

    for kind in kinds:
        parameters = shared | kind
        # A kind may look at fewer columns than the time allows, but not at more.
        parameters["feature_fraction"] = min(
            parameters["feature_fraction"], shared["feature_fraction"]
        )

        boosters = []
        held_out_scores = []
        for dataset in datasets:
            fold_boosters, best_round = _cross_validate(parameters, dataset, max_rounds, folds)
            held_out_scores.append(_held_out_scores(fold_boosters, rows, folds))
            if has_many_rows:
                # ``make_folds`` gives a source of this size a single fold, which trains on four
                # fifths of the rows or more. Its model is kept, which saves a refit.
                boosters.append(fold_boosters[0])
            else:
                rounds = int(_REFIT_FACTOR * best_round) + 1
                boosters.append(lightgbm.train(parameters, dataset, rounds))

        # Logits become probabilities, and values stay. Two classes have only one logit.
        predictions = member_predictions(torch.cat(held_out_scores, 1), task)
        # ``Trees`` holds the models as plain tensors, so that predicting needs no LightGBM.
        trees = Trees.from_lightgbm(boosters, MIN_SHARED_ROWS, distinct_rows)
        yield Candidate(trees, predictions)


def _labels_by_model(labels: Tensor, task: Task) -> list[Tensor]:
    """Return the labels of each LightGBM model: one for all the classes, or one for each value."""
    if task.is_classification:
        return [labels.argmax(1)]
    return list(labels.T.contiguous())  # Each output's values become one unstrided vector.


def _shared_parameters(width: int, n_outputs: int, task: Task, seed: int) -> Parameters:
    """Return the parameters that all kinds of trees have. Wide rows get coarser, quicker trees."""
    columns_per_round = width
    if n_outputs > 2:  # Two classes need only one tree in a round.
        columns_per_round *= n_outputs
    is_wide = columns_per_round > _MAX_COLUMNS_PER_ROUND
    affordable_fraction = _MAX_COLUMNS_PER_ROUND / columns_per_round

    return _objective(n_outputs, task) | {
        "seed": seed,
        "deterministic": True,
        "force_col_wise": True,
        "verbose": -1,
        "lambda_l2": 1,
        "num_threads": _thread_count(),
        "max_bin": _COARSE_BINS if is_wide else _FINE_BINS,
        "bin_construct_sample_cnt": _MANY_ROWS,
        "feature_fraction": min(max(affordable_fraction, _MIN_FEATURE_FRACTION), 1),
    }


def _objective(n_outputs: int, task: Task) -> Parameters:
    if not task.is_classification:
        return {"objective": "regression"}
    if n_outputs > 2:
        return {"objective": "multiclass", "num_class": n_outputs}
    return {"objective": "binary"}


def _thread_count() -> int:
    """Return how many threads LightGBM may use, which is as many as torch does.

    On macOS the two each load an OpenMP runtime, and threads in both would crash.
    """
    if sys.platform == "darwin":
        return 1
    return torch.get_num_threads()


def _cross_validate(
    parameters: Parameters, dataset: "Dataset", max_rounds: int, folds: list[Fold]
) -> tuple[list["Booster"], int]:
    """Boost on all the folds in step, and return their models and the best number of rounds."""
    import lightgbm

    results: dict[str, Any] = lightgbm.cv(
        parameters,
        dataset,
        max_rounds,
        folds=folds,
        callbacks=[lightgbm.early_stopping(_PATIENCE, verbose=False)],
        return_cvbooster=True,
    )
    return results["cvbooster"].boosters, results["cvbooster"].best_iteration


def _held_out_scores(fold_boosters: list["Booster"], rows: Tensor, folds: list[Fold]) -> Tensor:
    """Return each fold's logits or values for its held-out rows, joined as (rows, outputs)."""
    parts = []
    for booster, fold in zip(fold_boosters, folds, strict=True):
        inputs = rows[fold.held_out].numpy()
        parts.append(booster.predict(inputs, raw_score=True, num_threads=_thread_count()))
    scores = torch.tensor(np.concatenate(parts)).float()
    # LightGBM gives a vector for a model with one output.
    return scores.view(len(scores), -1)
