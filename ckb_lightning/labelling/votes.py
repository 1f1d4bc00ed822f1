"""One round of voting: each learner labels the target, and their weighted mean is the consensus.

A *learner* is a simple model that gives the target soft pseudo-labels, which are its *vote*. The
*ensemble* is all of them together. Each learner says what it ``assumes`` of the target, such as
"shift" or "no shift", and the ``Evidence`` for that sets its weight. Those that assume a shift are
the *adapting* learners, and the evidence's ``trust`` in them goes from 0 to 1.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import get_args

import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tasks import Task
from ckb_lightning.labelling.evidence import Evidence
from ckb_lightning.labelling.panel import MANY_CLASSES, for_many_classes
from ckb_lightning.labelling.problem import Assumption, Learner, Problem

#: Learners differ on up to this fraction of the rows in any case, so a smaller dispute is ignored.
_USUAL_DISAGREEMENT = 0.3


@dataclass
class Labelling:
    """The ensemble's pseudo-labels for a target, and how they came about.

    Attributes:
        labels: The consensus for each target row: class probabilities or values, (m, k). It is the
            votes' weighted mean, unless true labels of the target have corrected it.
        votes: Each learner's own probabilities or values, by its name.
        weights: Each learner's weight in the consensus. They sum to 1.
        evidence: The measures of the shift that the weights rest on.
        deviation: In regression, the expected size of each output's error, (k,).
        usage: With several sources, each one's weight in the consensus. With one, it is empty.
        leave_one_out_predictions: For each row that was given a true label, the consensus without
            that label. It is None if no row was.
    """

    labels: Tensor
    votes: dict[str, Tensor]
    weights: dict[str, float]
    evidence: Evidence
    deviation: Tensor | None = None
    usage: list[float] = field(default_factory=list)
    leave_one_out_predictions: Tensor | None = None

    @classmethod
    def from_votes(
        cls, votes: dict[str, Tensor], weights: dict[str, float], evidence: Evidence
    ) -> "Labelling":
        """Return the labelling whose consensus is the weighted mean of the votes."""
        weighted_votes = [weights[name] * vote for name, vote in votes.items()]
        return cls(torch.stack(weighted_votes).sum(0), votes, weights, evidence)

    @property
    def unadapted_classes(self) -> Tensor:
        """The classes by the learner "source_only", which does not adapt, or else the consensus."""
        return self.votes.get("source_only", self.labels).argmax(1)

    def disputed_fraction(self, predicted_classes: Tensor, adaptation: float = 1.0) -> float:
        """Return the fraction of predictions that depend on what kind of shift this is.

        Either the class shares changed, or the whole target moved, and the data cannot always
        tell which. The learner "columns" takes out any offset, so its classes are those under a
        move. The result is 0 unless they differ from the ``predicted_classes`` on more rows than
        learners usually do.

        Args:
            predicted_classes: A model's classes for the target's rows, (m,).
            adaptation: The weight that the consensus could have in that model, from 0 to 1. With
                0, the source is of a kind whose classes do not move as clusters, and nothing is
                in doubt.
        """
        # An ensemble with no learner "columns" has only its consensus to compare with.
        rival_classes = self.votes.get("columns", self.labels).argmax(1)

        # There is no doubt if the model trusts the adapting learners fully, or has no use for them.
        # The doubt is whole where both ``distrust`` and ``adaptation`` reach a half.
        distrust = 1 - adaptation * self.evidence.trust()
        doubt = min(2 * distrust, 2 * adaptation, 1)
        disputed = doubt * float((rival_classes != predicted_classes).float().mean())

        # The class shares must differ too. A row that moves changes two counts, hence the half.
        n_classes = self.labels.shape[1]
        rival_counts = rival_classes.bincount(minlength=n_classes)
        predicted_counts = predicted_classes.bincount(minlength=n_classes)
        moved_rows = float((rival_counts - predicted_counts).abs().sum()) / 2
        change_in_shares = moved_rows / len(rival_classes)

        if min(disputed, change_in_shares) > _USUAL_DISAGREEMENT:
            return disputed
        return 0.0


def take_votes(problem: Problem, panel: Mapping[str, Learner], task: Task, seed: int) -> Labelling:
    """Have each learner of the ensemble label the target, and weigh the votes by the evidence.

    The learners see only the classes that have source rows. The other classes get a probability
    of 0. This reseeds torch's global generator.

    Raises:
        InputError: If a learner names an assumption that does not exist.
    """
    # This matrix puts the learners' outputs back into the columns of the caller's labels.
    to_all_outputs = torch.eye(problem.labels.shape[1])
    if task.is_classification:
        to_all_outputs = to_all_outputs[problem.labels.any(0)]
        problem = problem.without_empty_classes()
        n_classes = len(to_all_outputs)
        if n_classes == 1:  # There is nothing to vote on.
            vote = to_all_outputs.repeat(len(problem.target), 1)
            no_evidence = Evidence(offset=0.0)  # Nothing is measured, so it shows no shift.
            return Labelling.from_votes({"only_class": vote}, {"only_class": 1.0}, no_evidence)
        if n_classes > MANY_CLASSES:
            panel = for_many_classes(panel)  # The networks and the logistic regression drop out.

    _check_assumptions(panel)
    votes = {}
    for name, learner in panel.items():
        torch.default_generator.manual_seed(seed)  # No vote depends on who else votes.
        # A user's learner may return an array, or another dtype.
        votes[name] = torch.as_tensor(learner.vote(problem)).float()

    assumptions = {name: learner.assumes for name, learner in panel.items()}
    evidence = Evidence.gather(problem, votes, assumptions, task)
    votes = {name: vote @ to_all_outputs for name, vote in votes.items()}
    return Labelling.from_votes(votes, evidence.learner_weights(assumptions), evidence)


def _check_assumptions(panel: Mapping[str, Learner]) -> None:
    choices = get_args(Assumption)
    for learner in panel.values():
        if learner.assumes not in choices:
            raise InputError(f"A learner assumes '{learner.assumes}'. Choose one of {choices}.")
