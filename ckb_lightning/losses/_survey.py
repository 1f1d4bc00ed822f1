"""How the target differs from the source, judged from backbone embeddings alone."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from ckb_lightning.losses._clusters import Clusters, Prior
from ckb_lightning.losses._space import Space


class Survey(NamedTuple):
    """What a survey finds. Each float lies between 0 and 1.

    Attributes:
        labels: Class probabilities for the target's rows.
        matched_shares: The class shares to assume if the labels cannot be trusted.
        shift: How far the class shares can be taken to differ from the source's.
        apart: 0 if the target lies among the source, so that its clusters teach nothing new.
        centre_accuracy: How well class centres separate the source.
        alike: Whether the domains show no difference, other than in their class shares.
    """

    labels: Tensor
    matched_shares: Tensor
    shift: float
    apart: float
    centre_accuracy: float
    alike: bool


def survey(source: Tensor, classes: Tensor, target: Tensor, source_shares: Tensor) -> Survey:
    """From the embeddings of both domains, and the source's classes."""
    space = Space(source, target)
    clusters = Clusters(space, classes, len(source_shares))
    apart, accuracy = 1 - ramp(space.closeness, 0.25, 0.4), clusters.source_accuracy()
    matched, closed, left = _match_means(source, classes, target, source_shares)
    alike = apart < 0.5 and left < 4 * int((source.amax(0) > source.amin(0)).sum())
    if alike:
        belief = ramp(closed / max(len(source_shares) - 1, 1), 2, 5)
    else:
        belief = ramp(closed / max(closed + left, 1e-12), 0.5, 0.7)
    free = clusters.label(Prior(source_shares))
    expected = _expected_shares(free.mean(0), source_shares)
    shift, fading = _label_shift(space, free, clusters.label(Prior(expected, balance=1)), expected)
    if shift:
        recentred = clusters.label(Prior(expected, balance=1), expected.expand_as(free))
        # A target of one class cannot be told from an offset, and an offset is the commoner.
        single = not alike and free.argmax(1).bincount().max() > 0.99 * len(free)
        if single or _is_offset(space, clusters, free, recentred):
            return Survey(recentred, source_shares, 0, 1, accuracy, alike=False)
    labels = clusters.label(Prior(expected, 0.85 * (1 - shift), fading), free if fading else None)
    return Survey(labels, source_shares.lerp(matched, belief), shift, apart, accuracy, alike)


def ramp(value: float, start: float, end: float) -> float:
    return min(max((value - start) / (end - start), 0), 1)


def _label_shift(
    space: Space, free: Tensor, forced: Tensor, expected: Tensor
) -> tuple[float, float]:
    """Predicted shares are uneven for two reasons: mistakes, and label shift.

    Forcing them even corrects mistakes by moving whole clusters, but under label shift it must cut
    through clusters. So the loss of agreement between neighbours, the strain, tells the two apart.

    Returns:
        How far the shares can be taken to differ, and whole classes to be absent.
    """
    strain = space.graph.agreement(free) - space.graph.agreement(forced)
    found = free.argmax(1).bincount(minlength=len(expected)) / len(free)
    # Across a wide gap many rows move, so some strain comes of mistakes alone.
    moved = max(float((found - expected).abs().sum() / 2), 1e-6)
    shift = 0.45 * ramp(strain, 0.02, 0.045) + 0.55 * ramp(strain, 0.07, 0.11)
    shift *= ramp(strain / moved, 0.12, 0.2)
    # A target of many tight clusters can be cut with little strain. Its empty classes still show.
    missing = float((expected - 2 * found).clamp_min(0).sum())
    fading = max(ramp(strain, 0.11, 0.14), ramp(missing, 0.35, 0.45))
    return shift + (1 - shift) * fading, fading


def _is_offset(space: Space, clusters: Clusters, free: Tensor, recentred: Tensor) -> bool:
    """An offset towards some classes looks like label shift, until all of it is taken out.

    Even shares then fit better. If they cut through clusters, they must do so by more than the
    extra classes would by chance, which is more in few dimensions.
    """
    cuts = space.graph.agreement(free) - space.graph.agreement(recentred) > 0.07
    chance = min(max(1.5 * (free.shape[1] - 1) / space.target.shape[1], 0.1), 0.35)
    return clusters.misfit(recentred) < (1 - chance if cuts else 0.95) * clusters.misfit(free)


def _expected_shares(found: Tensor, source: Tensor) -> Tensor:
    """Between equal shares and the source's, by how far the target follows the source's."""
    logs = source.log() - source.log().mean()
    slope = (logs * (found + 1e-3).log()).sum() / (logs.square().sum() + 1e-6)
    return normalize(source ** slope.clamp(0, 1), p=1, dim=0)


def _match_means(
    source: Tensor, classes: Tensor, target: Tensor, shares: Tensor
) -> tuple[Tensor, float, float]:
    """Needs no predictions, so it also works where classes overlap.

    Returns:
        The class shares that move the source's mean closest to the target's, the squared gap that
        they close, and the gap that is left. Sampling alone gives a gap of about 1 a dimension.
    """
    members = one_hot(classes, len(shares)).T.to(source)
    variances = torch.cat([source, target]).var(0)
    gaps = (normalize(members, p=1) @ source - target.mean(0)) / variances.clamp_min(1e-12).sqrt()
    gram = gaps @ gaps.T
    step, matched = 1 / gram.diagonal().max().clamp_min(1e-12), shares
    for _ in range(200):  # Mirror descent on the simplex.
        matched = (matched.log() - step * gram @ matched).softmax(0)
    before, after = (float(x @ gram @ x) for x in (shares, matched))
    noise = float((matched.square() / members.sum(1).clamp_min(1)).sum()) + 1 / len(target)
    return matched, (before - after) / noise, after / noise
