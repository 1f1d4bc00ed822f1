"""The learners' consensus. Each counts by the evidence for what it assumes."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ckb_lightning import functional
from ckb_lightning.errors import InputError
from ckb_lightning.labelling.answers import heed
from ckb_lightning.labelling.clusters import Centres, Discriminant, Gaussian
from ckb_lightning.labelling.evidence import Evidence
from ckb_lightning.labelling.learners import (
    Assumption,
    Boosting,
    CentredRidge,
    Learner,
    Linear,
    Network,
    Penalty,
    Side,
    source_error,
)
from ckb_lightning.labelling.problem import Problem
from ckb_lightning.randomness import seeded_torch

#: Of the target, and twice as many of the source. Time and memory grow with its square.
MOST_ROWS = 4096
#: Past so many, principal axes miss what tells the classes apart. A fit then uses its bottleneck.
MOST_COLUMNS = 4096
#: Past so many, 400 steps do not train a network, and too few rows show each class's share.
MANY_CLASSES = 100


@dataclass
class Labelling:
    """What the panel believes.

    Attributes:
        labels: The consensus for each target row: class probabilities or values, (m, k).
        votes: Each learner's own, by its name.
        weights: Each learner's share of the consensus.
        evidence: What the weights rest on.
        deviation: In regression, the expected size of each value's error, (k,).
    """

    labels: Tensor
    votes: dict[str, Tensor]
    weights: dict[str, float]
    evidence: Evidence
    deviation: Tensor | None = None

    @property
    def unadapted(self) -> Tensor:
        """The classes by ``source_only``, or in a panel without it by the consensus."""
        return self.votes.get("source_only", self.labels).argmax(1)


def default_panel(
    classes: bool = True, penalties: Mapping[str, Penalty] | None = None, steps: int = 400
) -> dict[str, Learner]:
    """The learners of ``method/recommended``, by name.

    Args:
        classes: Whether the labels are classes, and not values.
        penalties: Each trains a network of its own. By default CKB, and for classes MCC.
        steps: How long each network trains.
    """
    if penalties is None:
        penalties = {"ckb": _ckb, "mcc": _mcc} if classes else {"ckb": _ckb}
    panel: dict[str, Learner] = {"source_only": Network(None, steps, classes)}
    panel |= {name: Network(penalty, steps, classes) for name, penalty in penalties.items()}
    if not classes:
        return panel | {"boosting": Boosting(), "centred": CentredRidge()}
    return panel | {
        "linear": Linear(),
        "columns": Discriminant("columns"),
        "covariance": Discriminant("covariance"),
        "equal_shares": Centres("shift"),
        "absent_classes": Centres("absent classes"),
    }


def label(
    source: Tensor,
    labels: Tensor,
    target: Tensor,
    panel: Mapping[str, Learner] | None = None,
    seed: int = 0,
    answers: Tensor | None = None,
) -> Labelling:
    """Label the target's vectors.

    Args:
        source: (n, width).
        labels: Integer class indices (n,), or float values (n,) or (n, k).
        target: (m, width). The limit is 16,384 rows.
        panel: By default ``default_panel``.
        seed: Of the learners' random choices.
        answers: True labels of some target rows, in the form of ``labels``. The rest are -1 or NaN.
    """
    if source.ndim != 2 or source.shape[1:] != target.shape[1:] or len(labels) != len(source):
        shapes = [tuple(x.shape) for x in (source, labels, target)]
        raise InputError(f"Expected (n, width), n labels and (m, width), got {shapes}.")
    if min(len(source), len(target)) < 2 or len(target) > 4 * MOST_ROWS:
        raise InputError(
            f"Each domain needs 2 rows or more, and the target at most {4 * MOST_ROWS:,}. For a "
            "larger one, fit method/recommended."
        )
    if not all(x.isfinite().all() for x in (source, labels, target)):
        raise InputError("The inputs hold NaN or infinite values. Replace them.")
    classes, labels = not labels.is_floating_point(), labels.cpu()
    answers = torch.full((len(target),), -1) if answers is None and classes else answers
    with plain_float32(seed):
        source, target = (x.detach().cpu().float() for x in (source, target))
        scale = (source - source.mean(0)).square().mean().sqrt().clamp_min(1e-30)
        if answers is not None and classes:
            present, indices = labels.unique(return_inverse=True)
            codes = torch.eye(int(max(present.max(), answers.max())) + 1)
            known, undo, centre = one_hot(indices).float(), codes[present], torch.zeros(())
            answers = torch.where(answers.cpu()[:, None] < 0, torch.nan, codes[answers.cpu()])
        else:
            labels = labels.float().reshape(len(labels), -1)
            centre, spread = labels.mean(0), labels.std(0).clamp_min(1e-12)
            known, undo = (labels - centre) / spread, spread.diag()
        problem = Problem(source / scale, known, target / scale)
        panel = default_panel(classes) if panel is None else panel
        panel = {"only_class": _OnlyClass()} if classes and known.shape[1] == 1 else panel
        if classes and known.shape[1] > MANY_CLASSES:
            direct = {n: x for n, x in panel.items() if not isinstance(x, Network | Linear)}
            panel = {"source_only": Gaussian(), **direct}
        votes = {}
        for name, learner in panel.items():
            torch.default_generator.manual_seed(seed)  # No vote depends on who else votes.
            votes[name] = torch.as_tensor(learner.vote(problem)).float()
        assumes = {name: learner.assumes for name, learner in panel.items()}
        evidence = Evidence.gather(problem, votes, assumes, classes)
        weights = evidence.weights(assumes)
        votes = {name: vote @ undo + centre for name, vote in votes.items()}
        consensus = torch.stack([weights[name] * vote for name, vote in votes.items()]).sum(0)
        if answers is not None and answers.isfinite().any():
            answers = answers.cpu().float().reshape(consensus.shape)
            consensus, weights = heed(problem, votes, weights, answers, classes)
        found = Labelling(consensus, votes, weights, evidence)
        if not classes:
            gaps = sum(
                weights[n] * (vote - consensus).square().mean(0) for n, vote in votes.items()
            )
            found.deviation = (source_error(problem) * spread**2 + gaps).sqrt()
    return found


class _OnlyClass:
    assumes: Assumption = "no shift"

    def vote(self, problem: Problem) -> Tensor:
        return torch.ones(len(problem.target), 1)


@contextmanager
def plain_float32(seed: int) -> Iterator[None]:
    """Seeded, and free of the precision that a Trainer may have set."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with seeded_torch(seed), torch.autocast("cpu", enabled=False), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="sklearn")
            yield
    finally:
        torch.set_default_dtype(dtype)


def _ckb(s: Side, t: Side) -> Tensor:
    return functional.conditional_kernel_bures(s.features, t.features, s.labels, t.labels)


def _mcc(s: Side, t: Side) -> Tensor:
    return functional.class_confusion(t.scores)
