"""The score of a model before it adapts, which a fit's report compares the final score with.

It goes by the target's *own labels*, which its file happens to hold and no fit trains on. The split
"test" has every readable row of the target, unless a benchmark has a separate test set. It hides
the own label of any row that the model is trained on, as when the user gave a label for that row.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ckb_lightning.data.pair import DomainPair
from ckb_lightning.prediction.predictor import Predictor

#: At most this many labelled rows of the target score a model before it adapts.
_MAX_ROWS_SCORED_BEFORE = 2000


def score_before_adapting(predictor: Predictor, data: DomainPair) -> dict[str, float]:
    """Score a model that has not adapted yet on a sample of the target's own labels.

    The score is only ever reported, and steers nothing.

    Returns:
        The score as "before/accuracy" or "before/mae", or an empty dict if the target has no
        labels.
    """
    sample = data.split("test").labelled().sample(_MAX_ROWS_SCORED_BEFORE)
    if sample.labels is None or not len(sample):
        return {}

    # Batch norm may keep statistics for each domain, and using the target's is already a way of
    # adapting. So the rows pass as the source's.
    outputs = predictor.outputs_of(sample, is_source=True).scores  # Logits or values.
    return score_unadapted_outputs(predictor, outputs, sample.labels[sample.indices])


def score_earlier_outputs(
    predictor: Predictor, data: DomainPair, scores: Tensor
) -> dict[str, float]:
    """Do what ``score_before_adapting`` does, from the outputs that a model gave before its fit.

    Args:
        predictor: The model, which may have gained classes since.
        data: The target, with labels of its own.
        scores: Logits or values for every row of the target, (rows, earlier outputs).
    """
    labels = data.split("target").labels
    assert labels is not None
    n_added = len(predictor.classes) - scores.shape[1]
    scores = pad(scores, (0, n_added), value=torch.finfo(scores.dtype).min)  # Never predicted.
    return score_unadapted_outputs(predictor, scores, labels)


def score_unadapted_outputs(
    predictor: Predictor, scores: Tensor, labels: Tensor
) -> dict[str, float]:
    """Score the outputs of a model that has not adapted, by a predictor's decision rule.

    A fit with no training loop calls this afterwards, with outputs that it kept on the way.

    Args:
        predictor: The model whose rule turns the outputs into predictions.
        scores: Logits or values, (rows, outputs).
        labels: Class indices (rows,) or values (rows, outputs), with -1 or NaN for none.

    Returns:
        The score as "before/accuracy" or "before/mae", or an empty dict if no row has a label.
    """
    outcomes = predictor.new_outcomes()  # An empty tally, which ``count`` adds the rows to.
    predictor.count(outcomes, scores, labels)
    measured = outcomes.scores()  # Measures of quality by name, and not logits.

    score_name = predictor.schema.task.score_name  # It is "accuracy" or "mae".
    if score_name not in measured:
        return {}
    return {f"before/{score_name}": measured[score_name]}
