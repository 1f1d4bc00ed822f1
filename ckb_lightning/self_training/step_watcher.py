"""Watches the first steps of a user's own training, for what a teacher has to agree with.

A teacher runs the network on batches as the loaders give them. If the user's step prepares the
inputs first, the teacher would label inputs that the network never sees, so that is an error. And
if the user's loss weighs the classes, pseudo-labels without those weights would undo them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.randomness import seeded_torch
from ckb_lightning.core.tensors import Inputs, tensors_in
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.own_networks.calls import plain_tensor
from ckb_lightning.own_networks.network import OwnNetwork

#: The inputs must differ in this many steps in a row, as an augmentation may make them differ once.
_PATIENCE = 3
#: A channel differs if its deviation has changed by more than this factor, or its mean by more
#: than its deviation. Scaling pixels to the range from -1 to 1 doubles it.
_MAX_DEVIATION_RATIO = 1.7
#: Two batches differ if more than this fraction of their channels do.
_MAX_CHANGED_CHANNELS = 1 / 3


class StepWatcher:
    """Checks how the user's step prepares its inputs, and notes how its loss weighs the classes.

    Attributes:
        class_weights: The ``weight`` of the step's cross-entropy, or 1 and the ``pos_weight`` of
            its binary cross-entropy. It is None if there was neither.
    """

    def __init__(self, network: OwnNetwork) -> None:
        self.network = network
        self.class_weights: Tensor | None = None
        self._is_done = False
        self._mismatches = 0
        self._target: DomainBatch | None = None  # The target of the step that is being watched.
        self._is_target_changed = False

    @contextmanager
    def watching(self, source: DomainBatch | None, target: DomainBatch | None) -> Iterator[None]:
        """Watch the step that runs within the block, unless an earlier step has settled all."""
        if self._is_done:
            yield
            return

        self._target = target
        self._is_target_changed = False
        with _LossWeights() as loss, self._comparing_first_layer(source) as comparisons:
            yield
        self._target = None

        self.class_weights = loss.class_weights
        is_source_changed = bool(comparisons) and not any(comparisons)
        if is_source_changed or self._is_target_changed:
            self._mismatches += 1
        else:
            self._is_done = True

    def note_target(self, inputs: Inputs) -> None:
        """Compare the inputs that the user asks a loss for with those of the step's batch."""
        if self._target is not None:
            pairs = zip(tensors_in(inputs), tensors_in(self._target.inputs), strict=False)
            self._is_target_changed = not all(_look_alike(*pair) for pair in pairs)

    def check(self, is_last_step: bool) -> None:
        """Refuse a run whose steps have all prepared their inputs otherwise than the teacher."""
        if self._is_done or (self._mismatches < _PATIENCE and not is_last_step):
            return
        raise InputError(
            "Your step changes the inputs' mean or scale before the network gets them, and the "
            "teacher would not. Prepare them in the dataset or in the network's forward. Or pass "
            "forward=lambda inputs: network(prepare(inputs)), and give loss the target unprepared."
        )

    @contextmanager
    def _comparing_first_layer(self, source: DomainBatch | None) -> Iterator[list[bool]]:
        """Note, for each of the user's passes, whether the first layer gets what we give it."""
        comparisons: list[bool] = []
        first_call = None if source is None else self._first_call(source.inputs)
        if first_call is None:
            yield comparisons
            return
        first_layer, expected = first_call

        def compare(_layer: nn.Module, arguments: tuple[Any, ...]) -> None:
            if self.network.is_running or not arguments:
                return
            # A step may join both domains into one batch, in either order.
            n_rows = len(expected)
            parts = arguments[0][:n_rows], arguments[0][-n_rows:]
            comparisons.append(any(_look_alike(part, expected) for part in parts))

        with first_layer.register_forward_pre_hook(compare):
            yield comparisons

    def _first_call(self, inputs: Inputs) -> tuple[nn.Module, Tensor] | None:
        """Return the first layer that has weights or buffers, and what ``forward`` gives it.

        The pass stops there, so it can run in training mode as the user's does, and change nothing.
        """

        def stop(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
            raise _FirstLayerReached(layer, *arguments[:1])

        module = self.network.module
        with ExitStack() as contexts:
            for layer in module.modules():
                is_leaf = next(layer.children(), None) is None
                if is_leaf and layer.state_dict():
                    contexts.enter_context(layer.register_forward_pre_hook(stop))
            contexts.enter_context(seeded_torch(0, next(module.parameters()).device))
            try:
                self.network.outputs(inputs)
            except _FirstLayerReached as reached:
                layer, *arguments = reached.args
                if arguments and isinstance(arguments[0], Tensor):
                    return layer, arguments[0].detach()
        return None


class _FirstLayerReached(Exception):
    """Ends a forward pass. Its arguments are the layer, and any first input of that layer."""


class _LossWeights(TorchFunctionMode):
    """Notes the classes' weights in any of torch's classification losses that is computed."""

    class_weights: Tensor | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # These functions pass all their options on to this method by name.
        options = kwargs or {}
        weight = options.get("weight")
        positive_weight = options.get("pos_weight")
        if func in (functional.cross_entropy, functional.nll_loss) and weight is not None:
            self.class_weights = weight.detach()
        if func is functional.binary_cross_entropy_with_logits and positive_weight is not None:
            self.class_weights = functional.pad(positive_weight.detach().flatten(), (1, 0), value=1)
        return func(*args, **options)


def _look_alike(first: Tensor, second: Tensor) -> bool:
    """Return whether two forms of one batch have about the same mean and spread in each channel."""
    if not (first.is_floating_point() or second.is_floating_point()):  # They are tokens.
        return True

    has_same_channels = first.ndim > 1 and first.shape[1:2] == second.shape[1:2]
    if not has_same_channels or first[:, 0].numel() < 2:
        first = first.reshape(-1, 1)
        second = second.reshape(-1, 1)
    first_mean, first_std = _channel_moments(first)
    second_mean, second_std = _channel_moments(second.to(first.device))

    larger_std = first_std.maximum(second_std)
    smaller_std = first_std.minimum(second_std)
    is_moved = (first_mean - second_mean).abs() > larger_std
    is_scaled = larger_std > _MAX_DEVIATION_RATIO * smaller_std
    varies = smaller_std > 0  # Any noise would change a constant channel beyond all limits.
    n_changed = (varies & (is_moved | is_scaled)).sum()
    return bool(n_changed <= _MAX_CHANGED_CHANNELS * varies.sum())


def _channel_moments(values: Tensor) -> tuple[Tensor, Tensor]:
    by_channel = plain_tensor(values).detach().float().transpose(0, 1).flatten(1)
    return by_channel.mean(1), by_channel.std(1, correction=0)
