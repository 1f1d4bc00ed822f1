"""The forward pass of a training step, from a batch to the tensors that the loss terms take.

Each domain's rows of a batch come as a ``DomainBatch`` (inputs and labels), and leave as a
``DomainOutput`` (features, scores and labels). The backbone gives *embeddings*, the bottleneck
turns those into *features*, and the head gives *scores*: logits, or standardised values in
regression. Dense labels have the scores' shape, (rows, outputs), and are one-hot for classes.

A target batch's only labels are *target labels*, true ones that the user gave for a few rows. The
other rows get *pseudo-labels*. Under self-training those come from the teacher, a second model that
the module reaches through its ``guidance``. Otherwise they are the network's own predictions.
After this pass, the module may replace those by the labels of a ``Labeller``, a loss term that
assigns its own.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ckb_lightning.core.distributed import gather_rows
from ckb_lightning.core.tensors import Inputs, at_least_float32, row_count
from ckb_lightning.data import batches
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.losses import DomainOutput
from ckb_lightning.modules.base import NetworkModule
from ckb_lightning.modules.tasks import training_task
from ckb_lightning.networks import Outputs
from ckb_lightning.networks.network import evaluating


class ForwardPass:
    """Runs a training batch through a module's network, each domain with its own batch statistics.

    Args:
        model: The module that is training.
        augment: Makes the random changes to a batch of inputs.
    """

    def __init__(self, model: NetworkModule, augment: Callable[[Inputs], Inputs]) -> None:
        self.model = model
        self.augment = augment
        self.task = training_task(model.task)  # It makes the dense labels and the pseudo-labels.

    def run(self, batch: Mapping[str, Any]) -> tuple[DomainOutput | None, DomainOutput | None]:
        """Return the source's output and the target's, or None for a domain that takes no part."""
        # Splitting drops the labels that came with the target's inputs, to hide them from training.
        source, target = batches.split_training_batch(batch, self.model.takes_several_inputs)
        # This sizes the network on a first batch, and refuses a batch that has neither domain.
        self.model.adopt_batch(source, target)
        source, target = self._with_dense_labels(source, target)

        # A model does not adapt if it has no method for that, or self-training found too few rows.
        trains_on_labels_alone = source is not None and not self.model.adapts
        if target is None or trains_on_labels_alone:
            return self._run_without_adapting(source, target), None
        if source is None:  # A trained model is adapting without its source.
            target_output = self._target_output(target, self.augment(target.inputs))
            return None, _gather_from_devices(target_output)
        return self._run_both_domains(source, target)

    def _with_dense_labels(
        self, source: DomainBatch | None, target: DomainBatch | None
    ) -> tuple[DomainBatch | None, DomainBatch | None]:
        """Return both batches with dense labels, in the head's precision but at least float32.

        A target row that has no target label gets a row of NaN.
        """
        network = self.model.network
        dtype = network.head.weight.dtype
        if source is not None:
            labels = self.task.dense_labels(source.labels, network)
            source = source._replace(labels=at_least_float32(labels.to(dtype)))
        if target is not None and target.labels is not None:
            labels = self.task.dense_partial_labels(target.labels, network)
            target = target._replace(labels=at_least_float32(labels.to(dtype)))
        return source, target

    def _run_without_adapting(
        self, source: DomainBatch | None, target: DomainBatch | None
    ) -> DomainOutput:
        """Run the source, with any target rows that have a target label as more source rows."""
        labelled = batches.append_labelled_target_rows(source, target)
        return self._source_output(labelled, self.augment(labelled.inputs))

    def _run_both_domains(
        self, source: DomainBatch, target: DomainBatch
    ) -> tuple[DomainOutput, DomainOutput]:
        """Run both domains, in one call of the backbone where that is faster and safe."""
        network = self.model.network
        source_inputs = self.augment(source.inputs)
        # This holds for images of one size on a GPU, unless the backbone is the user's own, or its
        # batch norm would mix the domains.
        can_share_a_pass = network.can_embed_together(source.inputs, target.inputs)
        if can_share_a_pass and not self.model.overrides_forward:
            target_inputs = self.augment(target.inputs)
            # The embeddings stand in for the inputs, and the network then skips its backbone.
            source_inputs, target_inputs = network.embed_together(source_inputs, target_inputs)
            source_output = self._source_output(source, source_inputs)
        else:
            # The target is augmented after the source's pass here, and before it above. Dropout
            # and augmentation both draw random numbers, so another order would change a seeded run.
            source_output = self._source_output(source, source_inputs)
            target_inputs = self.augment(target.inputs)

        source_output = _gather_from_devices(source_output)
        target_output = self._target_output(target, target_inputs)
        return source_output, _gather_from_devices(target_output)

    def _source_output(self, source: DomainBatch, augmented_inputs: Inputs) -> DomainOutput:
        """Return the source's features and scores, with its true labels."""
        # Self-training weighs the rows, so that batch norm sees the target's mix of classes.
        row_weights = self.model.guidance.batch_norm_weights(source.labels)
        # ``domain_stages`` calls ``_run_network``. If the network keeps running statistics for each
        # source, it swaps those in, and runs each source's rows by themselves.
        outputs = self.model.network.domain_stages(
            self._run_network,
            augmented_inputs,
            is_source=True,
            source_ids=source.source_ids,
            row_weights=row_weights,
        )
        # The labels are at least float32, so this undoes any half precision for the loss terms.
        features = outputs.features.to(source.labels.dtype)
        scores = outputs.scores.to(source.labels.dtype)
        return DomainOutput(features, scores, source.labels, origins=source.source_ids)

    def _target_output(self, target: DomainBatch, augmented_inputs: Inputs) -> DomainOutput:
        """Return the target's features and scores, with a pseudo-label for each unlabelled row."""
        # The norm layers themselves hold the target's running statistics, so none are swapped in.
        outputs = self._run_network(augmented_inputs, row_weights=None)
        features = at_least_float32(outputs.features)
        scores = at_least_float32(outputs.scores)

        labels = self.model.guidance.pseudo_labels(target)
        if labels is None:  # There is no teacher, so the network labels the rows itself.
            is_hard = self.model.hparams["hard_labels"]  # One-hot rows in place of probabilities.
            labels = self.task.pseudo_labels(scores.detach(), hard=is_hard)
        labels = labels.to(scores)

        target_labels = target.labels
        if target_labels is not None:
            labels = torch.where(target_labels.isnan(), labels, target_labels)
        return DomainOutput(features, scores, labels, answers=target_labels)

    def _run_network(self, inputs: Inputs, row_weights: Tensor | None) -> Outputs:
        """Return the embeddings, features and scores of some inputs.

        ``row_weights`` are each row's weight in batch norm's statistics, or None for equal ones. If
        a subclass of the module overrides ``forward``, the scores are that method's result, and the
        weights are not used.
        """
        model = self.model
        mode: AbstractContextManager[None] = nullcontext()
        if row_count(inputs) <= 1:  # Batch norm can take no statistics from a single row.
            mode = evaluating(model)

        with mode:
            if model.overrides_forward:
                return model.network.stages_through(model.forward, inputs)
            return model.network.stages(inputs, row_weights)


def _gather_from_devices(output: DomainOutput) -> DomainOutput:
    """Return a domain's output with the rows of every device, in a distributed run.

    The loss terms then compare whole batches. Gradients flow only through this device's rows.
    """
    gathered = {name: gather_rows(rows) for name, rows in vars(output).items() if rows is not None}
    return DomainOutput(**gathered)
