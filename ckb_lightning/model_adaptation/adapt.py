"""The steps of ``adapt_model``: inspect the network, train a copy of it, and hand that back."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from lightning import Trainer
from torch import Tensor, nn

from ckb_lightning.core.defaults import DEFAULT_IGNORE_INDEX
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.randomness import seeded
from ckb_lightning.model_adaptation.checks import check_loaders
from ckb_lightning.model_adaptation.learning_rate import choose_learning_rate
from ckb_lightning.model_adaptation.loaders import first_batches, shuffled_loaders
from ckb_lightning.model_adaptation.module import OwnNetworkModule
from ckb_lightning.model_adaptation.source_loss import SourceLoss, infer_class_weights
from ckb_lightning.model_adaptation.summary import describe_adaptation
from ckb_lightning.model_adaptation.trainers import as_trainer, quiet_lightning
from ckb_lightning.networks.heads import copy_module
from ckb_lightning.own_networks.augmentation import Augmentation
from ckb_lightning.own_networks.network import OwnNetwork
from ckb_lightning.own_networks.task_choice import check_task_name
from ckb_lightning.own_networks.tasks import NetworkTaskName

NetworkT = TypeVar("NetworkT", bound=nn.Module)


def adapt_model(
    network: NetworkT,
    source: Any,
    target: Any,
    task: NetworkTaskName | None = None,
    steps: int | None = None,
    *,
    trainer: Trainer | Mapping[str, Any] | None = None,
    learning_rate: float | None = None,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    ignore_index: int | None = DEFAULT_IGNORE_INDEX,
    augment: bool | Augmentation = True,
    verbose: bool = True,
) -> NetworkT:
    """Return a copy of your trained network that is adapted to unlabelled data.

    The copy has the same class, ``state_dict`` keys, device and mode, so you save and serve it as
    you did the original. It goes on learning the source, and also learns a teacher's pseudo-labels
    for the target. Its batch norm gets the target's statistics. Frozen parameters stay as they are.

    Args:
        network: Your module, which is left as it is. It returns logits, probabilities or values:
            as a tensor, as the first of several, or under ``logits`` or ``out``.
        source: A loader or dataset of the labelled data, whose batches are ``(inputs, labels)`` or
            dicts. With None, the network adapts from the target alone, which a regression cannot.
        target: A loader, dataset or tensor of the data to adapt to. Any labels in it are ignored.
        task: ``"classification"``, ``"multilabel"``, ``"regression"`` or ``"segmentation"``. By
            default it follows from the source's labels, and it is an error if they leave a doubt.
        steps: The number of training steps. By default it is 400, or the Trainer's length if you
            set one. Of both, the shorter counts.
        trainer: A Lightning Trainer, or a dict of its arguments such as ``precision``, ``devices``
            or ``logger``. By default one device is used, and no file is written.
        learning_rate: Adam's highest rate. By default it is measured, so that one step changes the
            network's outputs by a set amount.
        loss: Your loss on the source, as ``loss(outputs, labels)``. By default it is the task's
            usual one. If the network was trained to favour rare classes, that keeps their weights.
        ignore_index: The label of a mask's void pixels, or None if there is none.
        augment: Whether the network sees images warped, or in segmentation recoloured, or a
            function that changes a batch's inputs in your own way. In segmentation it must move no
            pixel. A regression gets only such a function.
        verbose: Whether to show progress, and to say what was done and how much changed.

    Raises:
        InputError: If the batches do not suit the network or the task, if the task is in doubt, or
            if training diverges.

    Example:
        >>> network = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 2, 1))
        >>> images, masks = torch.randn(2, 8, 3, 16, 16), torch.randint(2, (8, 16, 16))
        >>> source, target = [(images[0], masks)], [images[1] + 1]
        >>> adapted = adapt_model(network, source, target, steps=5, verbose=False)
        >>> network.load_state_dict(adapted.state_dict())
        <All keys matched successfully>
    """
    _check_arguments(network, steps, learning_rate, loss)
    check_task_name(task)
    loaders = shuffled_loaders(source, target)
    inspected = OwnNetwork(_trainable_copy(network))

    with seeded(0):  # Looking at the data leaves the user's random numbers as they were.
        source_batches, target_batches = first_batches(loaders, inspected)
        inspected.inspect(source_batches or target_batches, task, ignore_index)
        check_loaders(inspected, source_batches, target_batches)
        if learning_rate is None:
            learning_rate = choose_learning_rate(inspected, target_batches[0].inputs)
        class_weights = None
        if loss is None and source is not None:
            class_weights = infer_class_weights(inspected, loaders["source"])

    source_loss = SourceLoss(loss, class_weights, augment)
    module = OwnNetworkModule(inspected, source_loss, learning_rate, ignore_index, augment)
    with quiet_lightning():
        trainer, module.steps = as_trainer(trainer, steps, verbose)
        trainer.fit(module, loaders)

    adapted = _with_weights(network, module.network)
    if verbose and trainer.is_global_zero:
        print(describe_adaptation(network, adapted, module, target_batches))
    return adapted


def _check_arguments(
    network: object, steps: int | None, learning_rate: float | None, loss: object
) -> None:
    if not isinstance(network, nn.Module):
        raise InputError(f"The network is a {type(network).__name__}. Pass the nn.Module itself.")
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in network.modules()):
        raise InputError(
            "A scripted module cannot be adapted. Pass the nn.Module that it came from."
        )
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise InputError(
            "All the network's parameters are frozen. Call requires_grad_() on the part to adapt."
        )
    if isinstance(loss, type):
        raise InputError(f"The loss is a class. Pass an instance, as loss={loss.__name__}().")
    if steps is not None and not (isinstance(steps, int) and steps >= 1):
        raise InputError(f"steps must be a whole number from 1 up, got {steps!r}.")
    if learning_rate is not None and not learning_rate > 0:
        raise InputError(f"learning_rate must be above 0, got {learning_rate}.")


def _trainable_copy(network: nn.Module) -> nn.Module:
    """Return a copy in training mode. Adam needs more than half precision, so that is widened."""
    trainable = copy_module(network).train()
    trainable.zero_grad()
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in trainable.parameters()):
        trainable.float()
    return trainable


def _with_weights(network: NetworkT, trained: nn.Module) -> NetworkT:
    """Return a copy of the user's network, on its device and in its modes, with new weights."""
    if not all(weight.isfinite().all() for weight in trained.parameters()):
        raise InputError(
            "Training diverged. Check the inputs for NaN, or pass a lower learning_rate."
        )
    adapted = copy_module(network)
    adapted.load_state_dict(trained.state_dict())
    return adapted
