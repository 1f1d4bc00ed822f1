"""Labelling a target from a trained model's opinion of it, when the source is gone."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ckb_lightning.core.randomness import plain_float32
from ckb_lightning.labelling.clusters import Centres, Discriminant
from ckb_lightning.labelling.evidence import Evidence, Weighing, modularity_gap, ramp, skew, support
from ckb_lightning.labelling.problem import Problem
from ckb_lightning.labelling.target_labels import correct, one_hot_answers
from ckb_lightning.labelling.votes import Labelling

#: The most weight that the learners get. Without the source, no test of overlap is possible.
_ADAPTED = 0.5
#: The share of it that "absent classes" has without any gap in modularity.
_ABSENT = 0.35
#: Learners that all start from one model's labels agree more readily, so a skew asks for more.
_RULE = Weighing(support=(0.05, 0.15), skew=0.6)


def relabel(
    target: Tensor,
    logits: Tensor,
    answers: Tensor | None = None,
    seed: int = 0,
    shares: Tensor | None = None,
) -> Labelling:
    """Improve a classifier's predictions by the target's own clusters.

    The target stands in for the source, with the model's predictions as its labels.

    Args:
        target: The model's embeddings of the rows, (m, width).
        logits: Its scores for them, (m, k).
        answers: True class indices of some rows, and -1 for the rest.
        seed: Of the learners' random choices.
        shares: Of the classes in the model's source. By default they are equal.
    """
    with plain_float32(seed):
        logits = logits.detach().cpu().float()
        plain, given = logits.softmax(1), None
        if answers is not None and (answers := answers.cpu()).max() >= 0:
            given = one_hot_answers(answers, logits.shape[1])

        def as_labels(opinion: Tensor) -> Tensor:
            labels = normalize(opinion.square() + 1e-9, p=1)
            return labels if given is None else labels.where(given.isnan(), given)

        problem = Problem.scaled(target, as_labels(plain), target)
        problem.shares = torch.full((logits.shape[1],), 1 / logits.shape[1])
        votes = {"source_only": plain, "absent_classes": Centres("absent classes").vote(problem)}
        # A shift moves each class's logit by much the same in every row, and narrows them all.
        centred = logits - logits.mean(1, keepdim=True)
        centred = (centred - centred.mean(0)) / centred.std(0).clamp_min(1e-6)
        problem.labels = as_labels((2 * centred).softmax(1))
        votes["columns"] = Discriminant("columns").vote(problem)
        votes["covariance"] = Discriminant("covariance").vote(problem)
        votes["equal_shares"] = Centres("shift").vote(problem)
        adapted = {name: votes[name] for name in ("columns", "covariance", "equal_shares")}
        skewed = skew({"source_only": plain}, problem.shares if shares is None else shares)
        evidence = Evidence(
            0.0, None, skewed, support(problem, adapted), modularity_gap(problem, votes)
        )
        gap = ramp(evidence.modularity_gap, *_RULE.modularity_gap)
        absent, moved = _ABSENT + (_RULE.absent - _ABSENT) * gap, _ADAPTED * evidence.trust(_RULE)
        weights = dict.fromkeys(votes, moved * (1 - absent) / 3)
        weights |= {"source_only": 1 - moved, "absent_classes": moved * absent}
        found = Labelling.of(votes, weights, evidence)
        if given is not None:
            found.labels, found.weights, _ = correct(
                problem, votes, weights, given, True, evidence.trust(_RULE)
            )
    return found
