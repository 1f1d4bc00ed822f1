"""How far to move from the model that does not adapt, towards the ensemble's consensus."""

import math
from dataclasses import replace

import torch
from scipy.stats import chi2
from torch import Tensor

from ckb_lightning.labelling.diagnosis import Estimate, half_width
from ckb_lightning.labelling.evidence import Evidence, offset_axes, ramp
from ckb_lightning.labelling.stack import Stack, linked
from ckb_lightning.labelling.stack_fit import HeldOut, loss

#: So many target labels set the stack's offset and share. Any further ones are trained on.
CALIBRATING = 200
#: The gain in their log-likelihood that it takes to change the share.
_CLEARLY = 4
_FEW_ROWS = 500


def shift(evidence: Evidence, source: Tensor, target: Tensor) -> float:
    """From 0 if both domains could be samples of one distribution, to 1 if they plainly are not."""
    statistic = evidence.offset**2 / (1 / len(source) + 1 / len(target))
    axes = min(offset_axes(len(source) + len(target)), source.shape[1])
    apart = 0 if evidence.overlap is None else 1 - ramp(evidence.overlap, 0.3, 0.4)
    return max(ramp(-chi2.logsf(statistic, axes) / math.log(10), 2, 4), apart)


def suitability(held_out: HeldOut, classes: bool, stake: float) -> float:
    """How far the adapting learners suit the source, from 0 to 1.

    They are about as strong as a linear model, and take classes to be even, separate clusters.

    Args:
        held_out: The stack's.
        classes: Whether the labels are classes, and not values.
        stake: The ``distance`` from the stack to the consensus, which is the most to be gained.
    """
    truth, said = held_out.truth, held_out.stacked
    error = distance(said, truth, classes)
    cost = distance(held_out.linear, truth, classes) - error
    if not classes:  # Their consensus has trees too. A gap far below the error is only noise.
        strong = 1 - ramp(cost / 2 / max(stake, 1e-12), 0.3, 0.7)
        return strong * ramp(stake / max(error, 1e-12), 0, 0.7)
    strong = 1 - ramp((cost - 2 / len(truth)) / max(stake, 1e-3), 0.3, 0.7)
    counts, count = truth.sum(0), truth.shape[1]
    # The rows that only the class shares decide, against all those outside the commonest class.
    swayed = distance(said / (counts + 1), said, True) / (1 - (counts.max() - 1) / len(truth))
    even = 1 - ramp(float(swayed) / (count / 2) ** 0.5, 0.35, 0.55)
    if len(truth) < _FEW_ROWS:  # Then the stack leans on those shares for want of rows alone.
        even = max(even, ramp(float(counts.min() * count / len(truth)), 0.35, 0.45))
    # Few classes that overlap look the same whether they have moved or their shares have changed.
    recalls = (torch.eye(count)[said.argmax(1)] * truth).sum(0) / counts
    separate = 1 - 2 / count**2 * (1 - ramp(float(recalls.nanmean()), 0.85, 0.95))
    return strong * even * separate


def distance(first: Tensor, second: Tensor, classes: bool) -> float:
    """The share of rows whose likeliest classes differ, or the mean gap between values."""
    gaps = first.argmax(1) != second.argmax(1) if classes else (first - second).abs()
    return float(gaps.float().mean())


def snap_weight(share: float) -> float:
    """Round a weight below 0.05 to 0, and one above 0.95 to 1."""
    return 0.0 if share < 0.05 else 1.0 if share > 0.95 else float(share)


def offset(scores: Tensor, answers: Tensor, classes: bool) -> Tensor:
    """What some true labels add to every row's logits or values. It leaves their order alone."""
    if not classes:
        return (answers - scores).quantile(0.5, 0) * len(answers) / (len(answers) + 3)
    found = torch.zeros(scores.shape[1])
    # Newton's method. The prior is Student's, as a few moves are huge.
    for _ in range(30):
        chances, pull = (scores + found).softmax(1), 2 / (1 + found.square().mean())
        curvature = (chances.sum(0) + pull).diag() - chances.T @ chances
        slope = (answers - chances).sum(0) - pull * found
        found += torch.linalg.solve(curvature, slope).clamp(-1, 1)
    return found


def calibrate_on_target_labels(
    stack: Stack, rows: Tensor, answers: Tensor, consensus: Tensor | None = None
) -> None:
    """Refit the offset to true labels. The stack yields to a consensus that they favour."""
    classes = stack.classes
    kept = ~answers[:, stack.lacking].any(1) if classes else answers.isfinite().all(1)
    if not kept.any():
        return
    rows = rows[kept]
    answers = answers[kept]
    consensus = None if consensus is None else consensus[kept]
    stack.offset = stack.offset + offset(stack(rows), answers, classes)
    if consensus is None:
        return
    own = linked(stack(rows), classes)
    shares = [stack.share * part / 4 for part in range(5)]
    costs = {share: loss(consensus.lerp(own, share), answers, classes) for share in shares}
    if costs[best := min(costs, key=costs.__getitem__)] < costs[stack.share] - _CLEARLY:
        stack.share = snap_weight(best)


def blended_estimate(
    adapted: Estimate,
    chances: Tensor,
    share: float,
    held_out: HeldOut,
    apart: float,
    disputed: float,
) -> Estimate:
    """With the ``share`` of a stack that gives the target those ``chances``.

    Clusters are found in noise too, so the held-out source limits what they can be worth.
    """
    truth, said = held_out.truth, held_out.stacked
    commonest, held = float(truth.mean(0).max()), 1 - distance(said, truth, True)
    ceiling = max(2 * held - commonest, held)
    accuracy = share * float(chances.amax(1).mean()) + (1 - share) * min(adapted.accuracy, ceiling)
    # A z-test of whether a class's probability is higher where it is the true one.
    terms = ((said - said.mean(0)) * (truth - truth.mean(0))).sum(1)
    if guessing := bool(terms.sum() <= 2.5 * terms.norm()):
        accuracy, disputed = min(accuracy, commonest), 0.0
    reach = half_width(accuracy, min(len(chances), len(truth)), apart)
    changed, gain = (1 - share) * adapted.changed, (1 - share) * adapted.gain
    return replace(Estimate.around(accuracy, reach, changed, gain, disputed), guessing=guessing)
