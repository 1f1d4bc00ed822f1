"""One round of votes on one problem, with the weight of each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import get_args

import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.labelling.clusters import Gaussian
from ckb_lightning.labelling.evidence import Evidence
from ckb_lightning.labelling.learners import Linear, Network
from ckb_lightning.labelling.problem import Assumption, Learner, Problem

#: Past so many, 400 steps do not train a network, and too few rows show each class's share.
MANY_CLASSES = 100
#: Learners differ on up to this share of the rows in any case.
_AMBIGUOUS = 0.3


@dataclass
class Labelling:
    """The ensemble's result.

    Attributes:
        labels: The consensus for each target row: class probabilities or values, (m, k).
        votes: Each learner's own, by its name.
        weights: Each learner's share of the consensus.
        evidence: What the weights rest on.
        deviation: In regression, the expected size of each value's error, (k,).
        usage: With several sources, each one's share of the consensus.
        leave_one_out_predictions: For each row with a true label, the consensus without that label.
    """

    labels: Tensor
    votes: dict[str, Tensor]
    weights: dict[str, float]
    evidence: Evidence
    deviation: Tensor | None = None
    usage: list[float] = field(default_factory=list)
    leave_one_out_predictions: Tensor | None = None

    @classmethod
    def of(
        cls, votes: dict[str, Tensor], weights: dict[str, float], evidence: Evidence
    ) -> "Labelling":
        consensus = torch.stack([weights[name] * vote for name, vote in votes.items()]).sum(0)
        return cls(consensus, votes, weights, evidence)

    @property
    def unadapted(self) -> Tensor:
        """The classes by ``source_only``, or in an ensemble without it by the consensus."""
        return self.votes.get("source_only", self.labels).argmax(1)

    def disputed(self, predictions: Tensor, adaptation: float = 1.0) -> float:
        """``Estimate.disputed``, where the consensus could have the share ``adaptation``.

        With no share at all, the source is of a kind whose classes do not move as clusters.
        """
        rival = self.votes.get("columns", self.labels).argmax(1)  # It takes out any offset.
        doubt = min(2 * (1 - adaptation * self.evidence.trust()), 2 * adaptation, 1)
        share = doubt * float((rival != predictions).float().mean())
        counts = [x.bincount(minlength=self.labels.shape[1]) for x in (rival, predictions)]
        moved = float((counts[0] - counts[1]).abs().sum()) / 2 / len(rival)
        return share if min(share, moved) > _AMBIGUOUS else 0.0


def take_votes(
    problem: Problem, panel: Mapping[str, Learner], classes: bool, seed: int
) -> Labelling:
    """The learners see only the classes that have source rows. The others get no probability."""
    undo = torch.eye(problem.labels.shape[1])
    if classes:
        problem, undo = problem.of_present_classes(), undo[problem.labels.any(0)]
    if classes and len(undo) == 1:
        sure = {"only_class": undo.expand(len(problem.target), -1)}
        return Labelling.of(sure, {"only_class": 1.0}, Evidence(0.0))
    if classes and len(undo) > MANY_CLASSES:
        panel = {
            n: x for n, x in without_networks(panel, True).items() if not isinstance(x, Linear)
        }
    if unknown := [x.assumes for x in panel.values() if x.assumes not in get_args(Assumption)]:
        raise InputError(f"A learner assumes '{unknown[0]}'. Choose one of {get_args(Assumption)}.")
    votes = {}
    for name, learner in panel.items():
        torch.default_generator.manual_seed(seed)  # No vote depends on who else votes.
        votes[name] = torch.as_tensor(learner.vote(problem)).float()
    assumes = {name: learner.assumes for name, learner in panel.items()}
    evidence = Evidence.gather(problem, votes, assumes, classes)
    votes = {name: vote @ undo for name, vote in votes.items()}
    return Labelling.of(votes, evidence.weights(assumes), evidence)


def without_networks(panel: Mapping[str, Learner], classes: bool) -> dict[str, Learner]:
    """The quick learners. For classes, a linear discriminant stands in for ``source_only``."""
    quick = {name: learner for name, learner in panel.items() if not isinstance(learner, Network)}
    return {"source_only": Gaussian(), **quick} if classes else quick or dict(panel)
