"""Says what ``adapt_model`` did, and how far the predictions for the target have changed."""

import textwrap
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ckb_lightning.core.tensors import moved_to
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.model_adaptation.module import OwnNetworkModule
from ckb_lightning.networks.network import evaluating
from ckb_lightning.own_networks.batch_statistics import learning_norms
from ckb_lightning.own_networks.network import OwnNetwork
from ckb_lightning.own_networks.tasks import Values

#: What made the pseudo-labels, by task.
_TEACHERS = {
    "classification": "the classes that an ensemble of simple models predicts",
    "regression": "the values that an ensemble of simple models predicts",
    "multilabel": "the labels of similar rows",
    "segmentation": "the masks of a mean teacher",
}
_LINE_WIDTH = 100


def describe_adaptation(
    original: nn.Module,
    adapted: nn.Module,
    module: OwnNetworkModule,
    batches: Sequence[DomainBatch],
) -> str:
    """Return a paragraph on a finished run.

    Args:
        original: The user's network.
        adapted: Its adapted copy.
        module: The module that trained.
        batches: The target's inputs on which the two networks are compared.
    """
    outcome = module.get_extra_state()
    task = module.inspected.task.name
    sentences = [
        f"Trained a copy of the {type(original).__name__} for {task}, in "
        f"{outcome['steps']:,} steps at a learning rate of {module.learning_rate:.2g}."
    ]
    if outcome["has_taught"]:
        sentences.append(f"For the target, it learnt {_TEACHERS[task]}.")
        if outcome["keeps_source_statistics"]:
            sentences.append(
                "The target seems to differ only in its shares of the classes, so batch norm keeps "
                "the source's statistics."
            )
        elif learning_norms(module.network):
            sentences.append("Its batch norm now has the target's statistics.")
    else:
        sentences.append("The target was too small to adapt to.")
    if module.source_loss.class_weights is not None:
        sentences.append("The network favoured rare classes, so their weights were kept.")
    sentences.append(_describe_change(original, adapted, module.inspected, batches))
    return textwrap.fill(" ".join(sentences), _LINE_WIDTH)


@torch.no_grad()
def _served_scores(module: nn.Module, like: OwnNetwork, batch: DomainBatch) -> Tensor:
    """Return a module's scores in evaluation mode. ``like`` is of the same architecture."""
    inputs = moved_to(next(module.parameters()), batch.inputs)
    with evaluating(module):
        return like.with_module(module).scores(inputs)


def _describe_change(
    original: nn.Module, adapted: nn.Module, like: OwnNetwork, batches: Sequence[DomainBatch]
) -> str:
    task = like.task

    def decide(module: nn.Module) -> Tensor:
        decisions = [task.decisions(_served_scores(module, like, batch)) for batch in batches]
        return torch.cat([batch_decisions.flatten() for batch_decisions in decisions])

    before = decide(original)
    after = decide(adapted)
    n_rows = sum(batch.n_rows for batch in batches)
    sample = f"On {n_rows:,} samples of the target"
    if isinstance(task, Values):
        change = float((after - before).abs().mean())
        return f"{sample}, the predictions changed by {change:.3g} on average."

    n_changed = int((after != before).sum())
    return (
        f"{sample}, {n_changed:,} of {len(before):,} predicted {task.predicted} changed "
        f"({n_changed / len(before):.1%})."
    )
