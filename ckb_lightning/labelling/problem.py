"""The interface of the ensemble's learners.

The *ensemble* labels a target by a weighted mean of several simple models, its learners. A
``Learner`` is given a ``Problem``, which holds a labelled source and an unlabelled target. It
returns its *vote*: soft pseudo-labels for the target. The ``Problem`` also caches the transformed
views of the data that several learners need.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ckb_lightning.labelling.graph import NeighbourGraph
from ckb_lightning.labelling.subspaces import class_means, joint_pca, principal_axes

#: What a learner takes the target to be: like the source, moved, without some of the classes, or
#: in regression displaced by a constant.
Assumption = Literal["no shift", "shift", "absent classes", "offset"]

#: Wider vectors are reduced to this many principal axes, which bounds the learners' time.
MAX_AXES = 256
#: Dividing each axis by its spread to the power 1 would whiten it. This power whitens a little, and
#: is used where rows are compared with class centres.
WEAK_WHITENING = 0.25
#: Dividing each axis by its spread to this power whitens it nearly all the way. That is done where
#: nearest neighbours are looked for.
STRONG_WHITENING = 0.85
#: No axis counts as narrower than this fraction of the widest, or whitening would magnify noise.
_MIN_RELATIVE_SPREAD = 0.01


class Learner(Protocol):
    """A member of the ensemble: any object with an attribute ``assumes`` and a method ``vote``.

    ``assumes`` is ``"no shift"``, ``"shift"`` or ``"absent classes"``, and in regression
    ``"no shift"``, ``"shift"`` or ``"offset"``. The learner may draw from torch's random generator,
    which is seeded for it.
    """

    @property
    def assumes(self) -> Assumption:
        """What the learner takes the target to be like. The evidence for that sets its weight."""

    def vote(self, problem: "Problem") -> Tensor:
        """Return class probabilities or values for the target's rows, (m, k)."""


class Domains(NamedTuple):
    """One view of both domains' rows."""

    source: Tensor
    target: Tensor


class Directions(NamedTuple):
    """Both domains on shared principal axes.

    Attributes:
        source: The source's coordinates, (n, axes).
        target: The target's coordinates, (m, axes).
        spread: Each axis's singular value as a fraction of the largest, (axes,).
    """

    source: Tensor
    target: Tensor
    spread: Tensor

    def weakly_whitened(self) -> Domains:
        """Return both domains with the differences between the axes' spreads a little reduced."""
        scale = self.spread**WEAK_WHITENING
        return Domains(self.source / scale, self.target / scale)


@dataclass
class Problem:
    """What a learner is given: both domains' vectors, in float32 on the CPU.

    Attributes:
        source: The source's vectors, (n, width).
        labels: The source's labels, (n, k). They are one-hot classes or standardised values. The
            ensemble drops any class that has no row before its learners vote. In a fit with no
            source, the target stands in for it, with a classifier's soft predictions as the labels.
        target: The target's vectors, (m, width).
    """

    source: Tensor
    labels: Tensor
    target: Tensor

    @classmethod
    def scaled(cls, source: Tensor, labels: Tensor, target: Tensor) -> "Problem":
        """Return a problem in which both domains are divided by the source's typical deviation."""
        source = source.detach().cpu().float()
        target = target.detach().cpu().float()
        variance = (source - source.mean(0)).square().mean()
        scale = variance.sqrt().clamp_min(1e-30)
        return cls(source / scale, labels, target / scale)

    def with_source_rows(self, rows: Tensor) -> "Problem":
        """Return the problem with only those rows of the source, given as a mask or as indices."""
        return Problem(self.source[rows], self.labels[rows], self.target)

    def without_empty_classes(self) -> "Problem":
        """Return the problem without the columns of the classes that have no source row."""
        has_rows = self.labels.any(0)
        if has_rows.all():
            return self
        return Problem(self.source, self.labels[:, has_rows], self.target)

    @cached_property
    def class_shares(self) -> Tensor:
        """Each class's fraction of the source's rows, (k,)."""
        return self.labels.mean(0)

    @cached_property
    def reduced(self) -> Domains:
        """Both domains about their joint mean, and on ``MAX_AXES`` principal axes if wider."""
        return Domains(*joint_pca(self.source, self.target, MAX_AXES))

    @cached_property
    def target_looks_like_one_class(self) -> bool:
        """Whether the target is spread more like one class of the source than like all of them.

        The spread is measured along the directions in which the source's class means differ.
        """
        source, target = self.reduced
        means = class_means(source, self.labels)  # They are (k, width).
        # The axes are not unit vectors, so a class that lies further out counts more.
        axes = (means - means.mean(0)).T

        def variance(rows: Tensor) -> float:
            return float((rows @ axes).var(0).sum())

        of_all_classes = variance(source)
        of_one_class = variance(source - self.labels @ means)  # Each row less its class's mean.
        # The target looks like one class if its variance is nearer to the smaller of the two.
        return variance(target) < (of_all_classes + of_one_class) / 2

    @cached_property
    def power_normalised(self) -> Domains:
        """Both domains' signed square roots, which even out a row's few large coordinates."""
        return Domains(_signed_root(self.source), _signed_root(self.target))

    @cached_property
    def directions(self) -> Directions:
        """The power-normalised rows as unit vectors, on principal axes about the source's mean."""
        source = normalize(self.power_normalised.source)
        target = normalize(self.power_normalised.target)

        # Dividing by the root of its size gives each domain the same say in the axes.
        middle = (source.mean(0) + target.mean(0)) / 2
        balanced = [(rows - middle) / len(rows) ** 0.5 for rows in (source, target)]
        axes, singular_values = principal_axes(torch.cat(balanced), MAX_AXES)
        spread = singular_values / singular_values[0].clamp_min(1e-12)

        origin = source.mean(0)
        return Directions(
            source=(source - origin) @ axes,
            target=(target - origin) @ axes,
            spread=spread.clamp_min(_MIN_RELATIVE_SPREAD),
        )

    @cached_property
    def whitened(self) -> Domains:
        """Strongly whitened unit vectors about the target's mean, to find neighbours in."""
        source, target, spread = self.directions
        centre = target.mean(0)
        scale = spread**STRONG_WHITENING
        return Domains(normalize((source - centre) / scale), normalize((target - centre) / scale))

    @cached_property
    def graph(self) -> NeighbourGraph:
        """The graph of the target's nearest neighbours."""
        return NeighbourGraph(self.whitened.target)

    @cached_property
    def smoothed_target(self) -> Tensor:
        """The target's directions, each drawn towards its neighbours', as unit vectors."""
        _, target, spread = self.directions
        centred = (target - target.mean(0)) / spread**WEAK_WHITENING
        return normalize(self.graph.propagate(centred))  # ``propagate`` smooths over neighbours.


def _signed_root(rows: Tensor) -> Tensor:
    return rows.sign() * rows.abs().sqrt()
