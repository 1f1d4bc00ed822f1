"""The adapter through which ``SelfTraining`` teaches a LightningModule that it knows nothing of.

Self-training fits a teacher, a model that turns embeddings into pseudo-labels for the target. For a
user's own module, the embeddings are the first of these that applies:

1. the result of the user's ``embed`` function;
2. the inputs themselves, if they are vectors;
3. the inputs of the module's last ``nn.Linear``.

The first two are *fixed*, which means that training leaves them as they are. The third changes as
the module learns. Scores are the module's logits, or in regression its values.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn.functional import pad

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.run_length import step_of
from ckb_lightning.core.tasks import Task
from ckb_lightning.core.tensors import Inputs
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.networks.heads import find_head
from ckb_lightning.networks.network import evaluating
from ckb_lightning.networks.norms import has_running_statistics
from ckb_lightning.self_training.teacher import Teacher
from ckb_lightning.self_training.trainee import Trainee

#: By default, the module learns the source alone for this fraction of the run.
_DEFAULT_WARMUP = 0.2


class GenericTrainee(Trainee):
    """Gives self-training the embeddings and scores of any LightningModule.

    Once adapting has begun, the module's batch norm keeps the target's running statistics (AdaBN).
    For that, its momentum is 0 throughout a step, except while the target passes through.

    The public methods override those of ``Trainee``, and ``SelfTraining`` calls them. In a step it
    calls ``begin_step``, then ``pseudo_labels`` and ``target_scores`` for its loss, and then
    ``end_step``. It calls ``embed`` to fit a teacher, and ``resume`` on loading a checkpoint.

    Args:
        module: The user's module.
        task: Classification or regression.
        embed: Makes a fixed vector of each input. None chooses the embeddings automatically.
        forward: Gives the logits or values of some inputs. None uses the module's ``forward``.
    """

    def __init__(
        self,
        module: LightningModule,
        task: Task,
        embed: Callable[[Inputs], Tensor] | None,
        forward: Callable[[Inputs], Tensor] | None,
    ) -> None:
        self.module = module
        self.task = task
        self._embed = embed
        self._forward = forward or module
        self._has_fixed_embeddings = True  # Until the first batch shows otherwise.
        # During an adapting step, each norm layer with the momentum that the user gave it. At other
        # times it is empty, so that freezing and unfreezing the statistics do nothing.
        self._original_momenta: dict[Any, float | None] = {}

    @property
    def has_fixed_embeddings(self) -> bool:
        return self._has_fixed_embeddings

    def resume(self, has_fixed_embeddings: bool) -> None:
        self._has_fixed_embeddings = has_fixed_embeddings

    def first_step(self, start: float | None, total_steps: int) -> int:
        """Return the step at which adapting begins.

        ``start`` is a fraction of the run if below 1, otherwise a step, or None for the default.
        """
        if start is None:
            start = _DEFAULT_WARMUP
        return step_of(start, run_steps=total_steps)

    @torch.no_grad()
    def embed(self, batch: DomainBatch, is_source: bool) -> tuple[Tensor, Tensor]:
        """Return a batch's embeddings and scores, with no dropout.

        Batch norm uses the batch's own statistics. That suits either domain, so ``is_source`` is
        not needed. The batch also settles ``has_fixed_embeddings``.
        """
        # Batch norm can take no statistics from a single row, and then uses its running ones.
        normalisation = _using_batch_statistics(self.module) if batch.n_rows > 1 else nullcontext()
        # ``evaluating`` sets evaluation mode, and afterwards restores each layer's own mode.
        with evaluating(self.module), normalisation:
            embeddings = self._fixed_embeddings(batch.inputs)
            self._has_fixed_embeddings = embeddings is not None
            if embeddings is None:
                return self._head_inputs_and_scores(batch.inputs)
            return embeddings, self._scores(batch.inputs)

    def target_scores(self, batch: DomainBatch) -> Tensor:
        """Return a target batch's scores as in training, and update the running statistics."""
        self._unfreeze_statistics()
        if batch.n_rows == 1:  # Batch norm can take no statistics from a single row.
            with evaluating(self.module):
                scores = self._scores(batch.inputs)
        else:
            scores = self._scores(batch.inputs)
        self._freeze_statistics()
        return scores

    @torch.no_grad()
    def pseudo_labels(self, teacher: Teacher, batch: DomainBatch) -> Tensor:
        """Return the teacher's labels for a target batch, (rows, outputs).

        If the embeddings are not fixed, a classifier's own probabilities are averaged in.
        """
        embeddings = self._fixed_embeddings(batch.inputs)
        # This is set here too, because a resumed run has its teacher without a call of ``embed``.
        self._has_fixed_embeddings = embeddings is not None
        if embeddings is not None:
            return teacher.predict(embeddings)

        embeddings, scores = self.embed(batch, is_source=False)
        return teacher.predict(embeddings, trainee_logits=scores)

    def begin_step(self, teacher: Teacher) -> None:
        """Keep the source's batch out of the running statistics."""
        if teacher.adapts:  # It does not if the target was too small.
            self._original_momenta = {layer: layer.momentum for layer in _norm_layers(self.module)}
            self._freeze_statistics()

    def end_step(self, teacher: Teacher | None) -> None:
        """Leave the module's norm layers as the user made them."""
        self._unfreeze_statistics()
        self._original_momenta = {}

    def _freeze_statistics(self) -> None:
        for layer in self._original_momenta:
            layer.momentum = 0.0

    def _unfreeze_statistics(self) -> None:
        for layer, momentum in self._original_momenta.items():
            layer.momentum = momentum

    def _fixed_embeddings(self, inputs: Inputs) -> Tensor | None:
        """Return embeddings that do not depend on the module, or None if there are none."""
        if self._embed is not None:
            return self._embed(inputs).flatten(1)
        if isinstance(inputs, Tensor) and inputs.ndim == 2 and inputs.is_floating_point():
            return inputs
        return None

    def _head_inputs_and_scores(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Run the module, and return what its last ``nn.Linear`` was given, and the scores."""
        head_inputs: list[Tensor] = []

        def record_input(_head: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            head_inputs.append(arguments[0])

        # With no name, it finds the last nn.Linear to be registered, and raises if there is none.
        _, head = find_head(self.module, name=None)
        with head.register_forward_pre_hook(record_input):
            scores = self._scores(inputs)
        if not head_inputs:
            raise InputError(
                "The module's last nn.Linear is not used. Give SelfTraining an embed=."
            )
        return head_inputs[-1].flatten(1), scores  # The layer may have run more than once.

    def _scores(self, inputs: Inputs) -> Tensor:
        """Return the module's logits or values as float32, (rows, outputs)."""
        scores = self._forward(inputs)
        if not isinstance(scores, Tensor):
            raise InputError("The module's output is no tensor. Give SelfTraining a forward=.")

        scores = scores.reshape(len(scores), -1).float()
        if self.task.is_classification and scores.shape[1] == 1:
            # A single logit is that of the second class, against 0 for the first.
            return pad(scores, (1, 0))
        return scores


def _norm_layers(module: nn.Module) -> list[Any]:
    """Return the layers that have running statistics. They need not have a class in common."""
    return [layer for layer in module.modules() if has_running_statistics(layer)]


@contextmanager
def _using_batch_statistics(module: nn.Module) -> Iterator[None]:
    """Have batch norm use each batch's statistics within the block, and keep nothing of them.

    The layers are left in training mode, so use this within ``evaluating``, which restores modes.
    """
    layers = [layer for layer in _norm_layers(module) if layer.track_running_stats]
    for layer in layers:
        layer.training = True
        layer.track_running_stats = False
    try:
        yield
    finally:
        for layer in layers:
            layer.track_running_stats = True
