"""The diagnosis of a finished fit. What takes the model itself is added to its ``Reference``'s."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import one_hot, pad

from ckb_lightning.data import PairedDataModule
from ckb_lightning.errors import Issue
from ckb_lightning.labelling import Diagnosis, Estimate, Problem, default_panel, label
from ckb_lightning.labelling.diagnosis import FEWEST_ROWS, estimate_accuracy, new_class
from ckb_lightning.labelling.ensemble import plain_float32
from ckb_lightning.labelling.novelty import novelty
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.modules.outputs import Samples, samples
from ckb_lightning.modules.referencing import reference_of
from ckb_lightning.monitoring.diagnosing import diagnose_fit
from ckb_lightning.monitoring.outcomes import Outcomes
from ckb_lightning.networks.norms import has_statistics
from ckb_lightning.schema import Schema
from ckb_lightning.tensors import moved_to

#: A group has rows this far above the threshold. Known rows that are only hard lie just above it.
_CLEARLY = 0.6


def assess(
    model: AdaptationModule, data: PairedDataModule, outcomes: Outcomes, thorough: bool
) -> tuple[Diagnosis, np.ndarray, float]:
    """With the sampled rows that fit no class of the source, and their share of the sample.

    Unless it is ``thorough``, no row goes through the model again.
    """
    reference = model.reference = model.reference or reference_of(model, data)
    closed = model.task == "classification" and model.objective.context.unknown is None
    some = samples(model, data) if thorough and closed else None
    self_trained = model.teacher is not None and model.teacher.adapts
    if some is not None and not self_trained:
        reference.estimate = _voted(model, data, some)
    stack, rows, share = model.network.stack, np.empty(0, int), 0.0
    if some is not None and (stack is None or stack.least_share < 1):  # Classes are clusters.
        rows, answers = novel_group(some, data.schema), data.answers("target")
        if answers and np.isin(answers.rows, rows).sum() >= 3:  # It has learnt what they are.
            rows = rows[:0]
        share = len(rows) / len(some.rows)
    issues = [new_class(share)] if share else []
    estimate = reference.estimate = reference.estimate and reference.estimate.doubted(share)
    if estimate and model.adapts and not self_trained and estimate.suggests_negative_transfer:
        message = (
            f"Adapting may have done harm: it changed {estimate.changed:.0%} of the predictions, "
            "and other methods find the changes to be for the worse. Try method/recommended."
        )
        issues.append(Issue("negative_transfer", message))
    found = diagnose_fit(outcomes, reference, data.schema)
    return replace(found, issues=found.issues + issues), rows, share


def _voted(model: AdaptationModule, data: PairedDataModule, some: Samples) -> Estimate | None:
    """For another method: an ensemble is fitted now, and judges its predictions."""
    if model.objective.terms and not model.objective.context.fixed_embeddings:
        return None  # The embeddings have learnt the method's mistakes, and would vouch for them.
    answers = data.answers("target")
    given = answers.labels[some.rows] if answers else torch.full((len(some.rows),), -1)
    panel = default_panel(steps=min(model.global_step, 400))
    vote = label(some.source, some.labels, some.target, panel, answers=given)
    if not (rows := given < 0).any():
        return None
    labels = pad(vote.labels, (0, some.scores.shape[1] - vote.labels.shape[1]))
    return estimate_accuracy(labels[rows], vote.unadapted[rows], some.scores.argmax(1)[rows])


def novel_group(samples: Samples, schema: Schema) -> np.ndarray:
    """The rows that form a group far from every class, and that no added class has taken."""
    classes = samples.labels.unique(return_inverse=True)[1]
    if min(len(samples.source), len(samples.target)) < FEWEST_ROWS or not classes.any():
        return samples.rows[:0]
    with plain_float32(0):
        problem = Problem.scaled(samples.source, one_hot(classes).float(), samples.target)
        margins = novelty(problem, 0.1).margins
    margins[torch.isin(samples.scores.argmax(1), torch.tensor(schema.foreign))] = 0
    grouped = (margins > _CLEARLY).float().mean() > 0.05
    return samples.rows[(margins > 0).numpy() & bool(grouped)]


def source_decline(history: dict[str, list[list[float]]], rows: int) -> list[Issue]:
    """Whether the score on so many held-out ``rows`` got clearly worse during the run."""
    accuracies, errors = (
        [x for _, x in history.get(f"val/source_{n}", [])] for n in ("accuracy", "mae")
    )
    if accuracies and accuracies[-1] < max(accuracies) - max(0.05, 0.7 / rows**0.5):
        found = f"accuracy fell from {max(accuracies):.1%} to {accuracies[-1]:.1%}"
    elif errors and errors[-1] > 1.25 * min(errors):
        found = f"error rose from {min(errors):.3g} to {errors[-1]:.3g}"
    else:
        return []
    remedy = "Lower --model.alignment_weight, and compare with method/source_only."
    return [Issue("source_score_fell", f"The source's {found}. {remedy}")]


@torch.no_grad()
def mixed_statistics(
    model: AdaptationModule, data: PairedDataModule, saved: float | None
) -> list[Issue]:
    """Whether the held-out source does much better than ``saved`` with its own batch statistics."""
    if saved is None or not (model.hparams["batch_norm"] == "mixed" and model.adapts):
        return []
    held_out = data.split("val").sample(512 if len(data.split("val").rows.shape) == 1 else 64)
    if len(held_out) < FEWEST_ROWS:
        return []
    inputs, labels = held_out.fetch(np.arange(len(held_out)), seed=0)
    network = copy.deepcopy(model.network).eval()
    for layer in filter(has_statistics, network.modules()):
        layer.train()
    predictions = network(moved_to(network.head.weight, inputs)).argmax(1).cpu()
    trained = float((predictions == labels).float().mean())
    message = (
        f"Source accuracy fell from {trained:.0%} in training to {saved:.0%} in the checkpoint, "
        "whose batch statistics mix two domains that lie far apart. The target suffers too. Use "
        "--model.batch_norm target, or method/recommended."
    )
    return [Issue("mixed_batch_statistics", message)] if trained > saved + 0.15 else []
