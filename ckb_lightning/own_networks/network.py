"""A user's network, run in the ways that self-training needs.

*Scores* are its logits or values, in the layout of its task. Its *embeddings* are one vector for
each row, which is the first of these that applies:

1. the result of the user's ``embed`` function;
2. the inputs themselves, if they are vectors and the network has no convolution or recurrence;
3. the inputs of its *head*, which is the last linear or convolutional layer to run.

The first two are *fixed*, which means that training leaves them as they are. *Weights* are a copy
of the trainable parameters by name. The network can run with such a copy in place of its own.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line
from ckb_lightning.core.tensors import Inputs, row_count, tensors_in
from ckb_lightning.data.batches import DomainBatch, unpack_batch
from ckb_lightning.networks.network import evaluating
from ckb_lightning.own_networks import batch_statistics
from ckb_lightning.own_networks.calls import (
    call_network,
    find_inverse_activation,
    group_named_inputs,
    plain_tensor,
)
from ckb_lightning.own_networks.task_choice import choose_task
from ckb_lightning.own_networks.tasks import NetworkTask, Segmentation, Values

Weights = dict[str, Tensor]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class OwnNetwork:
    """Gives the scores and embeddings of any module. Call ``inspect`` before the other methods.

    Args:
        module: The user's module, which holds all the weights.
        forward: Gives the module's output for some inputs. None uses the module's own ``forward``.
        embed: Makes a fixed vector of each input. None chooses the embeddings automatically.

    Attributes:
        task: What the network predicts.
        has_fixed_embeddings: Whether training leaves the embeddings as they are.
        keeps_source_statistics: Whether batch norm treats the target by the source's statistics.
        is_running: Whether the module is being run from here, and not by the user's own code.
    """

    task: NetworkTask
    has_fixed_embeddings: bool

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any] | None = None,
        embed: Callable[[Inputs], Tensor] | None = None,
    ) -> None:
        self.module = module
        self.keeps_source_statistics = False
        self.is_running = False
        self._forward = module if forward is None else forward
        self._embed = embed
        self._to_logits: Callable[[Tensor], Tensor] | None = None
        self._min_rows_for_statistics = 2
        # Within ``keeping_target_statistics``, batch norm's statistics of the target so far.
        self._target_statistics = batch_statistics.SavedStatistics(norms=[])

    @torch.no_grad()
    def inspect(
        self,
        batches: Sequence[DomainBatch],
        task: str | None,
        ignore_index: int | None,
        one_hot_means: str | None = None,
    ) -> None:
        """Learn the task and the form of the network from a few batches.

        Args:
            batches: Batches of the source, or unlabelled ones of the target if there is no source.
            task: The task that the user named, or None.
            ignore_index: The void label of masks.
            one_hot_means: The task of one-hot labels if none was named. With None, it is an error.

        Raises:
            InputError: If the network fails on the inputs, or the labels do not settle its task.
        """
        inputs = batches[0].inputs
        labels = [batch.labels for batch in batches if batch.labels is not None]
        domain = "source" if labels else "target"
        with evaluating(self.module):
            outputs = self.trial_outputs(inputs, domain)
            labels = [as_tensor(batch_labels) for batch_labels in labels]
            self.task = choose_task(task, outputs, labels, ignore_index, one_hot_means)
            if not isinstance(self.task, Values):
                self._to_logits = find_inverse_activation(lambda: self.outputs(inputs))

        self.has_fixed_embeddings = self._embed is not None or self._takes_plain_vectors(inputs)
        # Batch norm takes no statistics from one row, unless it was meant to, as for large volumes.
        if isinstance(self.task, Segmentation) and row_count(inputs) == 1:
            self._min_rows_for_statistics = 1

    def with_module(self, module: nn.Module) -> "OwnNetwork":
        """Return a copy that runs another module of the same architecture, with the same task."""
        network = copy.copy(self)
        network.module = network._forward = module
        return network

    def regroup(self, batch: Any) -> Any:
        """Return a batch of both domains in which any dict of several inputs stays together."""
        if not isinstance(batch, Mapping):
            return batch
        return {name: group_named_inputs(part, self._forward) for name, part in batch.items()}

    def unpack(self, batch: Any, has_several_inputs: bool = False) -> DomainBatch:
        """Separate one domain's batch into its labels and all the inputs that the network takes."""
        return unpack_batch(group_named_inputs(batch, self._forward), has_several_inputs)

    # Running the network

    def outputs(self, inputs: Inputs) -> Tensor:
        """Return the network's main output as it is, in whatever mode the module is in."""
        self.is_running = True
        try:
            outputs = call_network(self._forward, inputs)
        finally:
            self.is_running = False
        # A network that squeezes its output gives a single row no axis of rows.
        if row_count(inputs) == 1 and outputs.shape[:1] != (1,):
            return outputs.unsqueeze(0)
        return outputs

    def trial_outputs(self, inputs: Inputs, domain: str) -> Tensor:
        """Return the ``outputs``, or raise an ``InputError`` that describes the domain's inputs."""
        try:
            return self.outputs(inputs)
        except InputError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            forms = [f"{tuple(tensor.shape)} of {tensor.dtype}" for tensor in tensors_in(inputs)]
            raise InputError(
                f"The network fails on the {domain}'s inputs, {' and '.join(forms)} "
                f"({first_line(error)}). Have the loaders give the inputs as the network's forward "
                "takes them, with several in one dict by the names of its parameters."
            ) from error

    def scores(self, inputs: Inputs) -> Tensor:
        """Return the scores, in whatever mode the module is in."""
        outputs = self.outputs(inputs)
        if self._to_logits is not None:
            outputs = self._to_logits(outputs)
        return self.task.as_scores(outputs)

    def target_scores(self, inputs: Inputs) -> Tensor:
        """Return a target batch's scores as in training, and update the target's statistics."""
        self._target_statistics.restore()  # The source's batch may have just moved them.
        with self._using_running_statistics(not self._gives_target_statistics(inputs)):
            scores = self.scores(inputs)
        self._target_statistics.save()
        return scores

    @torch.no_grad()
    def steady_scores(self, inputs: Inputs, weights: Weights | None = None) -> Tensor:
        """Return the scores with no dropout and no gradient, and change nothing in the module.

        Batch norm uses the batch's own statistics, which suits either domain.

        Args:
            inputs: A batch.
            weights: The weights to run with. By default they are the module's present ones.
        """
        # Autocast would cache its copies of the parameters themselves, without their gradient.
        replacements = {}
        for name, parameter in self.trainable_parameters().items():
            weight = (weights or {}).get(name, parameter)
            replacements[f"module.{name}"] = weight.detach().to(parameter)
        with self.steady(inputs):
            return functional_call(_Scorer(self), replacements, (inputs,))

    @torch.no_grad()
    def embed(self, inputs: Inputs, weights: Weights | None = None) -> tuple[Tensor, Tensor]:
        """Return a batch's embeddings (rows, width), and its ``steady_scores``."""
        if self.has_fixed_embeddings:
            return self.fixed_embeddings(inputs), self.steady_scores(inputs, weights)

        last_call: dict[str, Any] = {}

        def record_call(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            if arguments:  # A subclass may have been called by keywords.
                last_call.update(head=layer, inputs=arguments[0])

        with ExitStack() as hooks:
            for layer in self.module.modules():
                if isinstance(layer, (nn.Linear, *_CONVOLUTIONS)):
                    hooks.enter_context(layer.register_forward_pre_hook(record_call))
            scores = self.steady_scores(inputs, weights)

        if not last_call or len(last_call["inputs"]) != len(scores):
            raise InputError(
                "The network has no linear or convolutional head whose inputs describe each row. "
                "Give SelfTraining or Teacher an embed= that makes a vector of each input."
            )
        return _mean_over_positions(**last_call), scores

    def fixed_embeddings(self, inputs: Inputs) -> Tensor:
        """Return a batch's embeddings without running the module. They must be fixed."""
        if self._embed is not None:
            return self._embed(inputs).flatten(1)
        return inputs

    def trainable_parameters(self) -> Weights:
        """Return the parameters that are not frozen, by name."""
        return {
            name: value for name, value in self.module.named_parameters() if value.requires_grad
        }

    def copy_weights(self) -> Weights:
        """Return a copy of the trainable parameters as they are now."""
        parameters = self.trainable_parameters()
        return {name: parameter.detach().clone() for name, parameter in parameters.items()}

    # Batch norm

    def adapting_norms(self) -> list[Any]:
        """Return the norm layers that are to have the target's statistics."""
        if self.keeps_source_statistics:
            return []
        return batch_statistics.learning_norms(self.module)

    def source_pass(self, inputs: Inputs) -> AbstractContextManager[None]:
        """Return a context for a source batch, which may be too small for batch norm."""
        return self._using_running_statistics(row_count(inputs) < self._min_rows_for_statistics)

    @contextmanager
    def steady(self, inputs: Inputs) -> Iterator[None]:
        """Within the block, turn dropout off, and have batch norm use and forget each batch."""
        norms = []
        if self._gives_target_statistics(inputs):
            norms = batch_statistics.learning_norms(self.module)
        with (
            batch_statistics.evaluating_except(self.module, norms),
            batch_statistics.forgetting_batches(norms),
        ):
            yield

    @contextmanager
    def keeping_target_statistics(self) -> Iterator[None]:
        """Keep, of the block's changes to batch norm's statistics, only ``target_scores``'s."""
        with batch_statistics.forgetting_batches(self.adapting_norms()) as self._target_statistics:
            yield

    @torch.no_grad()
    def measure_statistics(self, batches: Iterable[Inputs]) -> None:
        """Replace batch norm's running statistics by their mean over some batches."""
        norms = self.adapting_norms()
        if not norms:
            return

        usable_batches = filter(self._gives_target_statistics, batches)
        with batch_statistics.evaluating_except(self.module, norms):
            for count, inputs in enumerate(usable_batches, start=1):
                with batch_statistics.with_momentum(norms, 1 / count):
                    self.outputs(inputs)

    def _gives_target_statistics(self, inputs: Inputs) -> bool:
        has_enough_rows = row_count(inputs) >= self._min_rows_for_statistics
        return has_enough_rows and not self.keeps_source_statistics

    @contextmanager
    def _using_running_statistics(self, is_needed: bool) -> Iterator[None]:
        with ExitStack() as modes:
            if is_needed:
                for layer in batch_statistics.learning_norms(self.module):
                    modes.enter_context(evaluating(layer))
            yield

    def _takes_plain_vectors(self, inputs: Inputs) -> bool:
        """Return whether inputs are features, and not a signal whose order the network reads."""
        are_vectors = isinstance(inputs, Tensor) and inputs.ndim == 2 and inputs.is_floating_point()
        sequence_layers = (*_CONVOLUTIONS, nn.RNNBase)
        reads_order = any(isinstance(layer, sequence_layers) for layer in self.module.modules())
        return are_vectors and not reads_order


class _Scorer(nn.Module):
    """Holds the user's module, so that ``functional_call`` can swap its weights for one call."""

    def __init__(self, network: OwnNetwork) -> None:
        super().__init__()
        self.module = network.module
        self.network = network

    def forward(self, inputs: Inputs) -> Tensor:
        return self.network.scores(inputs)


def as_tensor(labels: object) -> Tensor:
    """Return a batch's labels as a plain tensor.

    Raises:
        InputError: If they are anything else, such as names.
    """
    if not isinstance(labels, Tensor):
        raise InputError(
            f"The source's labels are a {type(labels).__name__}. Have its loader give one tensor "
            "of class indices, masks or values."
        )
    return plain_tensor(labels)


def _mean_over_positions(head: nn.Module, inputs: Tensor) -> Tensor:
    """Return what a head was given as (rows, width), averaged over any pixels or tokens."""
    inputs = plain_tensor(inputs)
    if isinstance(head, _CONVOLUTIONS):
        inputs = inputs.movedim(1, -1)
    return inputs.reshape(len(inputs), -1, inputs.shape[-1]).mean(1)
