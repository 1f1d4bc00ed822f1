"""Soft pseudo-labels for a target: the weighted mean of an ensemble of simple learners."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.randomness import plain_float32
from ckb_lightning.labelling.learners import default_panel, source_error
from ckb_lightning.labelling.novelty import Novelty, novelty
from ckb_lightning.labelling.problem import Learner, Problem
from ckb_lightning.labelling.several_sources import vote_by_source
from ckb_lightning.labelling.target_labels import correct, one_hot_answers
from ckb_lightning.labelling.votes import Labelling, take_votes

#: Of the target, and twice as many of the source. Time and memory grow with its square.
MOST_ROWS = 4096


def sample_sizes(outputs: int) -> tuple[int, int]:
    """How many rows of the source and of the target the ensemble is given."""
    return max(2 * MOST_ROWS, 16 * outputs), min(max(MOST_ROWS, 8 * outputs), 2 * MOST_ROWS)


def label(
    source: Tensor,
    labels: Tensor,
    target: Tensor,
    panel: Mapping[str, Learner] | None = None,
    seed: int = 0,
    answers: Tensor | None = None,
    origins: Tensor | None = None,
    unknown: int | None = None,
    false_unknown_rate: float = 0.1,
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
        false_unknown_rate: About what share of the known rows may get that class.
    """
    if source.ndim != 2 or source.shape[1:] != target.shape[1:] or len(labels) != len(source):
        shapes = [tuple(x.shape) for x in (source, labels, target)]
        raise InputError(f"Expected (n, width), n labels and (m, width), got {shapes}.")
    if min(len(source), len(target)) < 2 or len(target) > 4 * MOST_ROWS:
        raise InputError(
            f"Each domain needs 2 rows or more, and the target at most {4 * MOST_ROWS:,}. For a "
            "larger one, use AdaptiveClassifier or AdaptiveRegressor."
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
        others = classes and _other_classes(whole, answers, unknown, false_unknown_rate)  # type: ignore[arg-type]
        if others:
            problem = Problem(whole.source, known, whole.target[~others[0].rows])
        if origins is not None and origins.any():
            found = vote_by_source(problem, origins.cpu(), panel, classes, seed)
        else:
            found = take_votes(problem, panel, classes, seed)

        def widen(part: Tensor) -> Tensor:
            part = part * spread + centre
            if not others:
                return part
            novel, shares = others
            return novel.with_unknown(novel.classes.index_put((~novel.rows,), part), shares)

        found.labels = widen(found.labels)
        found.votes = {n: widen(v) for n, v in found.votes.items()}
        if answers is not None and answers.isfinite().any():
            answers = answers.cpu().float().reshape(found.labels.shape)
            found.labels, found.weights, found.leave_one_out_predictions = correct(
                whole, found.votes, found.weights, answers, classes, found.evidence.trust()
            )
        if not classes:
            gaps = (found.weights[n] * (v - found.labels).square() for n, v in found.votes.items())
            if origins is not None and found.usage:
                used = torch.tensor(found.usage)[origins.cpu()] > 0
                whole = Problem(whole.source[used], known[used], whole.target)
            found.deviation = (source_error(whole) * spread**2 + sum(gaps).mean(0)).sqrt()  # type: ignore[union-attr]
    return found


def _other_classes(
    problem: Problem, answers: Tensor, unknown: int | None, rate: float
) -> tuple[Novelty, Tensor] | None:
    """How far each target row is from the source's classes, and the classes for those beyond.

    That is ``unknown``, or else the new classes that some such rows were answered with.
    """
    present, answers = problem.labels.any(0), answers.nan_to_num()
    new, every = answers * ~present, torch.eye(len(present))
    if (unknown is None and not new.any()) or present.sum() < 2:
        return None
    margins, classes = novelty(problem.of_present_classes(), rate)
    found = Novelty(
        margins.masked_fill((answers - new).any(1), -torch.inf), classes @ every[present]
    )
    shares = new[found.rows].sum(0).sign() if unknown is None else every[unknown]
    return (found, shares / shares.sum()) if shares.any() else None
