"""Labels for the whole target at once, from class centres and the neighbour graph."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize, one_hot

from ckb_lightning.losses._space import Space


@dataclass
class Prior:
    """What is assumed of the target's class shares.

    Attributes:
        shares: The expected shares.
        balance: From 0 to 1, how hard the labels are pulled to them.
        fading: From 0 to 1, how hard classes that fall short of them are pushed out.
    """

    shares: Tensor
    balance: float = 0.0
    fading: float = 0.0


class Clusters:
    """Alternates between labelling the target and fitting a discriminant to both domains.

    It takes out an offset between the domains that the class shares do not explain. So, unlike
    separate batch statistics, it does not hide label shift.
    """

    def __init__(self, space: Space, classes: Tensor, count: int) -> None:
        source, self._graph = space.source, space.graph
        self._target = space.target.lerp(self._graph.mean(space.target), 0.35)
        self._source, self._classes = normalize(source), classes
        members = one_hot(classes, count).to(source)
        self._unseen = members.sum(0) == 0
        averages = normalize(members.T, p=1)
        self._raw_means, self._means = averages @ source, averages @ self._source
        residuals = self._source - self._means[classes]
        self._scatter = residuals.T @ residuals / len(source)

    def source_accuracy(self) -> float:
        """How well the source's own class centres separate it."""
        whiten, middle = self._whitening(self._scatter, self._means), self._means.mean(0)
        rows, centres = (normalize((x - middle) @ whiten) for x in (self._source, self._means))
        return float(((rows @ centres.T).argmax(1) == self._classes).float().mean())

    def misfit(self, labels: Tensor) -> float:
        """The share of the target's variance that the source's means of these classes leave."""
        rows, means = (x - x.mean(0) for x in (self._target, self._raw_means[labels.argmax(1)]))
        return 1 - float(cosine_similarity(rows.flatten(), means.flatten(), 0).clamp_min(0)) ** 2

    def label(self, prior: Prior, start: Tensor | None = None) -> Tensor:
        """Class probabilities for the target's rows."""
        labels, bias = start, torch.zeros_like(prior.shares)
        for _ in range(10):
            members = None if labels is None else normalize(labels**3, p=1)
            logits = self._logits(members).masked_fill(self._unseen, -30)
            if members is not None:
                # Only a shortfall counts. Rewarding large classes would let one swallow the rest.
                shortfall = ((members.mean(0) + 1e-4) / prior.shares).clamp_max(1).log()
                logits += 4 * prior.fading * shortfall
            for _ in range(10 if prior.balance else 0):  # Sinkhorn with a soft constraint.
                found = (logits + bias).softmax(1).mean(0).clamp_min(1e-9)
                bias = prior.balance * (bias - (found / prior.shares).log())
            labels = own = (logits + bias).softmax(1)
            for _ in range(8):
                labels = own.lerp(self._graph.mean(labels), 0.7)
        assert labels is not None
        return labels

    def _logits(self, members: Tensor | None) -> Tensor:
        """Each row's closeness to class centres that the other rows and the source place."""
        target, scatter, means = self._target, self._scatter, self._means
        offset, rows, count = target.mean(0), len(target), len(means)
        if members is None:
            # Along the class means, an offset may be label shift. Until labels tell, it stays.
            span = _span(self._raw_means)
            target = normalize(target - offset + offset @ span @ span.T)
            members = target.new_zeros(rows, count)
        else:
            shares = members.mean(0)
            target = normalize(target - offset + shares @ self._raw_means)
            own_means = normalize(members.T, p=1) @ target
            scatter = scatter + target.T @ target / rows - (own_means.T * shares) @ own_means
            means = means.lerp(own_means, (shares / (shares + 1 / count))[:, None])
        whiten, middle = self._whitening(scatter, means), means.mean(0)
        target, anchors = (normalize((x - middle) @ whiten) for x in (target, self._means))
        centres = 0.6 * rows / count * anchors + members.T @ target
        products = target @ centres.T
        squares = centres.square().sum(1) - 2 * members * products + members.square()
        return (products - members) / squares.clamp_min(1e-9).sqrt() / 0.045

    @staticmethod
    def _whitening(scatter: Tensor, means: Tensor) -> Tensor:
        """Evens out the spread within classes, and shrinks what does not tell them apart."""
        identity = torch.eye(len(scatter), device=scatter.device, dtype=scatter.dtype)
        factor = torch.linalg.cholesky(scatter + (2 * scatter.diagonal().mean() + 1e-5) * identity)
        whiten = torch.linalg.solve_triangular(factor, identity, upper=False).T
        span = _span((means - means.mean(0)) @ whiten)
        return whiten.lerp(whiten @ span @ span.T, 0.9)


def _span(rows: Tensor) -> Tensor:
    """Orthonormal columns that span the rows, and zero columns where the rows are dependent."""
    _, values, axes = torch.linalg.svd(rows, full_matrices=False)
    return axes.T * (values > 1e-4 * values[0])
