"""Learners that take each class to be a cluster of the target, and refit to their own labels."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ckb_lightning.labelling.problem import Assumption, Graph, Problem, reduce

_ROUNDS = 10


@dataclass
class Gaussian:
    """The source's linear discriminant, as it stands."""

    assumes: Assumption = "no shift"

    def vote(self, problem: Problem) -> Tensor:
        source, target = problem.reduced
        means, scatter = moments(source, problem.labels)
        project = discriminant(scatter, means, 0, ridge=0.5)
        distances = torch.cdist(target @ project, means @ project)
        return (problem.shares.log() - distances.square() / 2).softmax(1)


@dataclass
class Discriminant:
    """Aligns the domains' moments, then self-trains a linear discriminant with label propagation.

    Matching the covariance is CORAL (Sun, Feng and Saenko, 2016).

    Attributes:
        matches: Besides the mean: each column's spread, or the whole covariance.
    """

    matches: Literal["columns", "covariance"]
    assumes: Assumption = "shift"

    def vote(self, problem: Problem) -> Tensor:
        parts = [x - x.mean(0) for x in problem.rooted]
        if self.matches == "columns":
            parts = [x / (x.std(0) + 0.1 * x.std(0).mean() + 1e-12) for x in parts]
        source, target = reduce(normalize(parts[0]), normalize(parts[1]), 128)
        if self.matches == "covariance":
            source, target = (
                normalize(x @ _inverse_root(x.T @ x / len(x))) for x in (source, target)
            )
        left, values, _ = torch.linalg.svd(target - target.mean(0), full_matrices=False)
        graph, count = Graph(normalize(left * values.sqrt())), problem.labels.shape[1]
        anchors, known = moments(source, problem.labels)
        labels, pull = target.new_zeros(len(target), count), 0.2 * len(target) / count
        for trust in torch.linspace(0, 1, _ROUNDS).tolist():
            own, scatter = moments(target, labels)
            sizes = trust * labels.sum(0)[:, None]
            means = anchors.lerp(own, sizes / (sizes + pull))
            project = discriminant(known + trust * scatter, means, 0.8)
            rows, centres = (normalize((x - means.mean(0)) @ project) for x in (target, means))
            # With two classes, the cosines lie at the ends of their range.
            logits = rows @ centres.T / (0.06 if count > 2 else 0.3)
            labels = normalize(graph.spread(logits.softmax(1)).square(), p=1)
        return labels


@dataclass
class Centres:
    """Self-trains a leave-one-out nearest-centroid classifier, with label propagation.

    It takes out only that offset between the domains which the class shares do not explain.

    Attributes:
        assumes: With ``"shift"``, the labels are pulled towards equal shares. With
            ``"absent classes"``, a class that falls short of its share in the source fades out.
    """

    assumes: Assumption = "shift"

    def vote(self, problem: Problem) -> Tensor:
        *parts, spread = problem.directions
        source, target = (x / spread**0.25 for x in parts)
        target, even = target.lerp(problem.graph.mean(target), 0.35), self.assumes == "shift"
        plain, count = normalize(problem.labels.T, p=1) @ source, problem.labels.shape[1]
        anchors, known = moments(normalize(source), problem.labels)
        offset, bias = target.mean(0), torch.zeros(count)
        # Along the class means, an offset may be label shift. Until labels tell, it stays.
        span = _span(plain)
        kept = plain.mean(0) if even else offset @ span @ span.T
        members = target.new_zeros(len(target), count)
        for number in range(_ROUNDS * (1 if even else 2)):
            logits = _centroid_logits(normalize(target - offset + kept), members, anchors, known)
            if number >= _ROUNDS:
                # Only a shortfall counts. Rewarding large classes would let one swallow the rest.
                logits += 4 * ((members.mean(0) + 1e-4) / problem.shares).clamp_max(1).log()
            for _ in range(10 * even):  # Sinkhorn, with a soft constraint.
                found = (logits + bias).softmax(1).mean(0).clamp_min(1e-9)
                bias = 0.85 * (bias - (found * count).log())
            labels = problem.graph.spread((logits + bias).softmax(1))
            members = normalize(labels**3, p=1)
            kept = members.mean(0) @ plain
        return labels


def _centroid_logits(rows: Tensor, members: Tensor, anchors: Tensor, known: Tensor) -> Tensor:
    """Logits from each row's cosine to the class centres, with its own part of them left out."""
    (own, scatter), shares, count = moments(rows, members), members.mean(0), len(anchors)
    means = anchors.lerp(own, (shares / (shares + 1 / count))[:, None])
    project = discriminant(known + scatter, means, 0.9, ridge=2)
    rows, anchors = (normalize((x - means.mean(0)) @ project) for x in (rows, anchors))
    centres = 0.6 * len(rows) / count * anchors + members.T @ rows
    products = rows @ centres.T
    squares = centres.square().sum(1) - 2 * members * products + members.square()
    return (products - members) / squares.clamp_min(1e-9).sqrt() / 0.045


def moments(rows: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """The class means, and the covariance within classes."""
    means = normalize(members.T, p=1) @ rows
    total = (rows.T * members.sum(1)) @ rows / len(rows)
    return means, total - (means.T * members.mean(0)) @ means


def discriminant(scatter: Tensor, means: Tensor, focus: float, ridge: float = 1) -> Tensor:
    """Evens out the spread within classes, and shrinks by ``focus`` what does not separate them."""
    identity = torch.eye(len(scatter))
    factor = torch.linalg.cholesky(scatter + (ridge * scatter.diagonal().mean() + 1e-5) * identity)
    whiten = torch.linalg.solve_triangular(factor, identity, upper=False).T
    if len(means) > len(scatter):
        return whiten
    span = _span((means - means.mean(0)) @ whiten)
    return whiten.lerp(whiten @ span @ span.T, focus)


def _inverse_root(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance.double())  # Float32 may not converge.
    return (vectors * (values + values.mean()).clamp_min(1e-12).rsqrt() @ vectors.T).float()


def _span(rows: Tensor) -> Tensor:
    """Orthonormal columns that span the rows, and zero columns where the rows are dependent."""
    _, values, axes = torch.linalg.svd(rows, full_matrices=False)
    return axes.T * (values > 1e-4 * values[0])
