"""Several sources. Half of the consensus is from all of them together, and half from each alone."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from ckb_lightning.labelling.clusters import Gaussian
from ckb_lightning.labelling.evidence import ramp
from ckb_lightning.labelling.learners import CentredRidge
from ckb_lightning.labelling.problem import Learner, Problem
from ckb_lightning.labelling.votes import Labelling, take_votes, without_networks

#: As a share of the best source's, the skill or the agreement over which a source comes to count.
_RELIABLE = (0.25, 0.5)


def vote_by_source(
    problem: Problem, origins: Tensor, panel: Mapping[str, Learner], classes: bool, seed: int
) -> Labelling:
    """``origins`` numbers each source row's source from 0."""
    members = [origins == number for number in range(int(origins.max()) + 1)]
    parts = [Problem(problem.source[x], problem.labels[x], problem.target) for x in members]

    def together(quality: Tensor) -> Labelling:
        rows = quality[origins] > 0.5
        pool = Problem(problem.source[rows], problem.labels[rows], problem.target)
        return take_votes(pool, panel, classes, seed)

    skill = _reliability([held_out_score(part, classes) for part in parts]) * (
        origins.bincount() > 1
    )
    skill = skill if skill.max() > 0.5 else torch.ones_like(skill)
    pooled, quick = together(skill), without_networks(panel, classes)
    alone = [
        _alone(part, pooled.labels, quick, classes, seed) if sound else pooled.labels
        for part, sound in zip(parts, skill, strict=True)
    ]
    agreements = [
        _correlation(vote, pooled.labels) * bool(s) for vote, s in zip(alone, skill, strict=True)
    ]
    quality = skill * _reliability(agreements)
    quality = quality if quality.max() > 0.5 else skill
    if not torch.equal(quality > 0.5, skill > 0.5):  # Its labels can be learnt, but mean otherwise.
        pooled = together(quality)
    own = quality * (_nearness(problem, origins) + 1e-3) ** 2
    joint = (quality > 0.5) * origins.bincount()
    own, joint = own / own.sum() / 2, joint / joint.sum() / 2
    names = [f"source_{number}" for number in range(len(parts))]
    weights = {name: weight / 2 for name, weight in pooled.weights.items()}
    weights |= dict(zip(names, own.tolist(), strict=True))
    found = Labelling.of(
        pooled.votes | dict(zip(names, alone, strict=True)), weights, pooled.evidence
    )
    found.usage = (own + joint).tolist()
    return found


def _alone(
    part: Problem, pooled: Tensor, panel: Mapping[str, Learner], classes: bool, seed: int
) -> Tensor:
    """One source's consensus. Of the classes that it lacks, it repeats the pool's."""
    if not classes:
        return take_votes(part, panel, classes, seed).labels
    present, vote = part.labels.any(0), pooled.clone()
    if (rows := present[pooled.argmax(1)]).sum() > 1:
        own = take_votes(Problem(part.source, part.labels, part.target[rows]), panel, classes, seed)
        vote[rows] = pooled[rows].where(
            ~present, own.labels * pooled[rows][:, present].sum(1, True)
        )
    return vote


def held_out_score(part: Problem, classes: bool) -> float | None:
    """How well half of a source predicts the other half. It is None if that cannot be told."""
    if len(part.source) < 20 or not part.labels.std(0).any():
        return None
    seen, unseen = torch.randperm(len(part.source)).chunk(2)
    halves = Problem(part.source[seen], part.labels[seen], part.source[unseen])
    vote = (Gaussian() if classes else CentredRidge()).vote(halves)
    return _correlation(vote.float(), part.labels[unseen])


def _reliability(scores: list[float | None] | list[float]) -> Tensor:
    best = max((score for score in scores if score is not None), default=0)
    return torch.tensor(
        [1.0 if x is None or best <= 0 else ramp(x / best, *_RELIABLE) for x in scores]
    )


def _correlation(first: Tensor, second: Tensor) -> float:
    """The correlation of two sets of labels, each column about its own mean."""
    first, second = ((x - x.mean(0)).flatten() for x in (first, second))
    return float(cosine_similarity(first, second, dim=0))


def _nearness(problem: Problem, origins: Tensor) -> Tensor:
    """How often a row of each source is among a target row's five nearest."""
    source, target = problem.whitened
    nearest = origins[(target @ source.T).topk(min(5, len(source))).indices].flatten()
    rates = nearest.bincount(minlength=int(origins.max()) + 1) / origins.bincount().clamp_min(1)
    return rates / rates.sum()
