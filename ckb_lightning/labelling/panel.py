"""The learners' consensus. Each counts by the evidence for what it assumes."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from ckb_lightning import functional
from ckb_lightning.errors import InputError
from ckb_lightning.labelling.answers import heed, one_hot_answers
from ckb_lightning.labelling.clusters import Centres, Discriminant
from ckb_lightning.labelling.learners import (
    Boosting,
    CentredRidge,
    Learner,
    Linear,
    Network,
    Penalty,
    Side,
    source_error,
)
from ckb_lightning.labelling.novelty import strangers
from ckb_lightning.labelling.polling import Labelling, poll
from ckb_lightning.labelling.problem import Problem
from ckb_lightning.labelling.sources import poll_sources
from ckb_lightning.randomness import seeded_torch

#: Of the target, and twice as many of the source. Time and memory grow with its square.
MOST_ROWS = 4096
#: Past so many, principal axes miss what tells the classes apart. A fit then uses its bottleneck.
MOST_COLUMNS = 4096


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
    origins: Tensor | None = None,
    unknown: int | None = None,
) -> Labelling:
    """Label the target's vectors.

    Args:
        source: (n, width).
        labels: Integer class indices (n,), or float values (n,) or (n, k).
        target: (m, width). The limit is 16,384 rows.
        panel: By default ``default_panel``.
        seed: Of the learners' random choices.
        answers: True labels of some target rows, in the form of ``labels``. The rest are -1 or NaN.
            They may name classes that the source lacks.
        origins: With several sources, each source row's, numbered from 0.
        unknown: The index of a further class, for the rows that fit none of the source's.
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
    panel = default_panel(classes) if panel is None else panel
    with plain_float32(seed):
        centre, spread = torch.zeros(()), torch.ones(())
        if classes:
            answers = torch.full((len(target),), -1) if answers is None else answers.cpu()
            count = max(int(labels.max()), int(answers.max()), unknown or 0) + 1
            known, answers = torch.eye(count)[labels], one_hot_answers(answers, count)
        else:
            labels = labels.float().reshape(len(labels), -1)
            centre, spread = labels.mean(0), labels.std(0).clamp_min(1e-12)
            known = (labels - centre) / spread
        whole = problem = Problem.scaled(source, known, target)
        others = _other_classes(whole, answers, unknown) if classes else None  # type: ignore[arg-type]
        if others is not None:
            problem = Problem(whole.source, known, whole.target[~others.any(1)])
        if origins is not None and origins.any():
            found = poll_sources(problem, origins.cpu(), panel, classes, seed)
        else:
            found = poll(problem, panel, classes, seed)

        def widen(vote: Tensor) -> Tensor:
            vote = vote * spread + centre
            return vote if others is None else others.index_put((~others.any(1),), vote)

        found.labels, found.votes = (
            widen(found.labels),
            {n: widen(v) for n, v in found.votes.items()},
        )
        if answers is not None and answers.isfinite().any():
            answers = answers.cpu().float().reshape(found.labels.shape)
            found.labels, found.weights = heed(whole, found.votes, found.weights, answers, classes)
        if not classes:
            gaps = (found.weights[n] * (v - found.labels).square() for n, v in found.votes.items())
            if origins is not None and found.usage:
                used = torch.tensor(found.usage)[origins.cpu()] > 0
                whole = Problem(whole.source[used], known[used], whole.target)
            found.deviation = (source_error(whole) * spread**2 + sum(gaps).mean(0)).sqrt()  # type: ignore[union-attr]
    return found


def _other_classes(problem: Problem, answers: Tensor, unknown: int | None) -> Tensor | None:
    """Labels for the target rows that fit no source class, and zeros for the rest, if any do.

    They are ``unknown``, or else of the new classes that some of them were answered with.
    """
    present, answers = problem.labels.any(0), answers.nan_to_num()
    new = answers * ~present
    if (unknown is None and not new.any()) or present.sum() < 2:
        return None
    strange = strangers(problem.of_present_classes(), alone=True) & ~(answers - new).any(1)
    shares = new[strange].sum(0).sign() if unknown is None else torch.eye(len(present))[unknown]
    return torch.outer(strange / shares.sum(), shares) if strange.any() and shares.any() else None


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
