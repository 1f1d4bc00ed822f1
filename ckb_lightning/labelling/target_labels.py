"""A few true labels of the target: which rows to ask about, and how the answers spread.

Both see the consensus's error as a Gaussian process over the rows.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ckb_lightning.labelling.problem import Problem

#: An answer's noise, over the variance that rows share. Values are the noisier.
_CLASS_NOISE, _VALUE_NOISE = 0.3, 2.0
#: How much of the answers' log-likelihood goes into a learner's weight.
_LIKELIHOOD_WEIGHT = 0.2


def one_hot_answers(answers: Tensor, count: int) -> Tensor:
    """Class indices in the form that ``correct`` takes, with a row of NaN for each -1."""
    return torch.eye(count)[answers].where(answers[:, None] >= 0, torch.nan)


def correct(
    problem: Problem,
    votes: Mapping[str, Tensor],
    weights: Mapping[str, float],
    answers: Tensor,
    classes: bool,
    trust: float = 1.0,
) -> tuple[Tensor, dict[str, float], Tensor]:
    """The consensus and the learners' weights, given ``answers``: (m, k), NaN where unknown.

    The third result is what each answered row's consensus would be from the other answers alone.
    With no ``trust`` in the adapting learners, the weights were a guess, and answers count thrice.
    """
    rows = answers.isfinite().all(1).nonzero()[:, 0]
    known, stacked = answers[rows], torch.stack(list(votes.values()))
    if classes:
        fit = ((stacked[:, rows] * known).sum(2) + 0.1).log().sum(1)
    else:
        fit = -len(rows) * ((stacked[:, rows] - known).square().mean((1, 2)) + 1e-9).log()
    shares = (
        (torch.tensor([weights[name] for name in votes]) + 0.03).log()
        + _LIKELIHOOD_WEIGHT * (3 - 2 * trust) * fit
    ).softmax(0)
    consensus = torch.einsum("l,lmk->mk", shares, stacked)
    kernel = _kernel(problem.smoothed, list(stacked) if classes else [], rows) + (
        0 if classes else 1
    )
    system = kernel[rows] + (_CLASS_NOISE if classes else _VALUE_NOISE) * torch.eye(len(rows))
    pulls = (inverse := system.inverse()) @ (known - consensus[rows])
    consensus = consensus + kernel @ pulls
    consensus[rows] = known - pulls / inverse.diagonal()[:, None]
    consensus = normalize(consensus.clamp_min(1e-6), p=1) if classes else consensus
    foretold, consensus[rows] = consensus[rows], known
    return consensus, dict(zip(votes, shares.tolist(), strict=True)), foretold


def most_informative(
    embeddings: Tensor, probabilities: Tensor | None, known: int, count: int
) -> Tensor:
    """The rows whose answers would remove the most doubt from all rows, best first.

    They are uncertain, typical of many others, and unlike each other and the first ``known`` rows.
    """
    points = Problem(embeddings, embeddings[:, :0], embeddings).smoothed
    votes = [] if probabilities is None else [probabilities]
    doubt = (1 - votes[0].square().sum(1)).clamp_min(0.01) if votes else torch.ones(len(points))
    covariance = (
        _kernel(points, votes, torch.arange(len(points))) * torch.outer(doubt, doubt).sqrt()
    )
    noise = (_CLASS_NOISE if votes else _VALUE_NOISE) * doubt
    chosen: list[int] = []
    for turn in range(min(known + count, len(points))):
        row = turn
        if turn >= known:
            worth = covariance.square().sum(0) / (covariance.diagonal() + noise)
            row = int(worth.index_fill(0, torch.tensor(chosen, dtype=torch.long), -1).argmax())
        chosen.append(row)
        shared = covariance[row].clone()
        covariance.addr_(shared, -shared / (shared[row] + noise[row]))
    return torch.tensor(chosen[known:], dtype=torch.long)


def _kernel(points: Tensor, votes: list[Tensor], columns: Tensor) -> Tensor:
    """Rows err alike if they lie together, and if each learner says the same of them."""
    exponent = (points @ points[columns].T - 1) / 0.6
    for roots in (vote.clamp_min(0).sqrt() for vote in votes):
        exponent += (roots @ roots[columns].T - 1) / (0.4 * len(votes))
    return exponent.exp()
