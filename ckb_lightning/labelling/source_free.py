"""Labelling a target when the source is gone, and only a trained classifier is left.

The target stands in for the source, with the classifier's predictions as its labels. Some simple
*learners*, which take each class to be a cluster, then correct those labels. Each learner's
probabilities are its *vote*. The result is a weighted mean of the votes and the classifier's
predictions, in which the learners count as far as the evidence supports them, and at most half. Any
true labels of the target then correct it.

There are three measures of evidence. The *support* is how clearly the learners find clusters. The
*skew* is how far the classifier leans towards one class, and lowers the trust that support earns.
The *modularity gap* is how much better the clusters are followed if classes may be absent.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ckb_lightning.core.randomness import seeded_float32
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.labelling.cluster_learners import AlignedDiscriminant, NearestCentroids
from ckb_lightning.labelling.evidence import (
    Evidence,
    WeightingRule,
    class_skew,
    cluster_support,
    modularity_gap,
)
from ckb_lightning.labelling.problem import Learner, Problem
from ckb_lightning.labelling.ramp import Ramp
from ckb_lightning.labelling.target_labels import apply_target_labels
from ckb_lightning.labelling.votes import Labelling

#: The learners that assume that the classes have moved.
_SHIFT_LEARNERS: dict[str, Learner] = {
    "columns": AlignedDiscriminant(matches="columns"),
    "covariance": AlignedDiscriminant(matches="covariance"),
    "equal_shares": NearestCentroids(assumes="shift"),
}
#: The most weight that all the learners get beside the classifier. It is fixed, as the overlap of
#: the domains cannot be measured without the source.
_MAX_LEARNER_WEIGHT = 0.5
#: The learner "absent_classes" lets classes fade out of the target. It has this fraction of all the
#: learners' weight even with no evidence that a class is absent.
_MIN_ABSENT = 0.35
#: The thresholds that turn evidence into weights. Learners that all start from one model's labels
#: agree more readily, so they need more support than they do with a source.
_RULE = WeightingRule(support=Ramp(0.05, 0.15), skew_penalty=0.6)
#: The deviation that each class's logits are given when they are standardised.
_LOGIT_DEVIATION = 2


def relabel(
    target: Tensor,
    logits: Tensor,
    answers: Tensor | None = None,
    seed: int = 0,
    shares: Tensor | None = None,
) -> Labelling:
    """Improve a classifier's predictions by the target's own clusters, without the source.

    Args:
        target: The target's embeddings, which are the classifier's backbone's output, (m, width).
        logits: The classifier's logits for them, (m, k).
        answers: True class indices of some rows, and -1 for the rest.
        seed: The seed of the learners' random choices.
        shares: Each class's fraction of the classifier's source, which the skew is measured from.
            By default they are equal.

    Returns:
        The improved probabilities, with each learner's vote and weight. The vote "source_only" is
        the classifier's own.
    """
    with seeded_float32(seed):
        logits = logits.detach().cpu().float()
        n_classes = logits.shape[1]
        equal_shares = torch.full((n_classes,), 1 / n_classes)
        target_labels = None
        if answers is not None and answers.max() >= 0:
            target_labels = CLASSIFICATION.dense_labels(answers.cpu(), n_classes)

        # If classes are absent, the classifier's predictions are the best start as they stand.
        probabilities = logits.softmax(1)
        problem = Problem.scaled(target, _as_labels(probabilities, target_labels), target)
        # "absent_classes" lets a class fade out if it falls short of these shares. They would
        # otherwise be the predicted ones, in which an absent class is already rare.
        problem.class_shares = equal_shares
        votes = {"source_only": probabilities}
        votes["absent_classes"] = NearestCentroids(assumes="absent classes").vote(problem)

        # If the classes have moved, that move is first taken out of the logits. The problem is
        # reused, as the views that it has cached do not depend on the labels.
        problem.labels = _as_labels(_standardise(logits).softmax(1), target_labels)
        shift_votes = {name: learner.vote(problem) for name, learner in _SHIFT_LEARNERS.items()}
        votes |= shift_votes

        source_shares = equal_shares if shares is None else shares
        evidence = Evidence(
            offset=0.0,  # There is no source to measure it against.
            skew=class_skew({"source_only": probabilities}, source_shares),
            support=cluster_support(problem, shift_votes),
            modularity_gap=modularity_gap(problem, votes),
        )
        labelling = Labelling.from_votes(votes, _learner_weights(evidence), evidence)

        if target_labels is not None:
            # The true labels reweigh the votes, and correct the rows that are like theirs.
            trust = evidence.trust(_RULE)
            correction = apply_target_labels(
                problem, votes, labelling.weights, target_labels, CLASSIFICATION, trust
            )
            labelling.labels = correction.consensus
            labelling.weights = correction.weights
    return labelling


def _as_labels(probabilities: Tensor, target_labels: Tensor | None) -> Tensor:
    """Sharpen probabilities by squaring them, and put in any true labels that are not NaN."""
    labels = normalize(probabilities.square() + 1e-9, p=1)
    if target_labels is None:
        return labels
    return labels.where(target_labels.isnan(), target_labels)


def _standardise(logits: Tensor) -> Tensor:
    """Give every class's logits the same mean and deviation over the rows.

    A shift moves a class's logit by much the same amount in every row, and narrows its range.
    """
    # A constant in a row's logits means nothing to a softmax, so it is taken out first.
    centred = logits - logits.mean(1, keepdim=True)
    standardised = (centred - centred.mean(0)) / centred.std(0).clamp_min(1e-6)
    return _LOGIT_DEVIATION * standardised


def _learner_weights(evidence: Evidence) -> dict[str, float]:
    """Return the weight of each vote. What the learners do not earn stays with the classifier."""
    learner_weight = _MAX_LEARNER_WEIGHT * evidence.trust(_RULE)
    absence = _RULE.modularity_gap(evidence.modularity_gap)  # A soft threshold, from 0 to 1.
    absent = _MIN_ABSENT + (_RULE.max_absent - _MIN_ABSENT) * absence

    weights = {"source_only": 1 - learner_weight, "absent_classes": learner_weight * absent}
    for name in _SHIFT_LEARNERS:
        weights[name] = learner_weight * (1 - absent) / len(_SHIFT_LEARNERS)
    return weights
