"""Tools for taking a classifier apart at its *head*, the linear layer that gives the logits.

They let a user's own trained classifier be adapted. All that comes before its head becomes the
*backbone*, or feature extractor, whose output is called *embeddings*. The head is copied, and grown
if there are new classes.
"""

import copy
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.spherical_layer import SphericalLinear
from ckb_lightning.core.tensors import tensors_in

_ModuleT = TypeVar("_ModuleT", bound=nn.Module)


# Taking the head off


def find_head(classifier: nn.Module, name: str | None) -> tuple[str, nn.Linear]:
    """Return the name and the layer of a classifier's head.

    Args:
        classifier: The user's module.
        name: The head's name in ``named_modules``. With None, it is the last linear layer listed
            there, which need not be the last to run.

    Raises:
        InputError: If the classifier is no module, or has no such linear layer.
    """
    if not isinstance(classifier, nn.Module):
        raise InputError(
            f"The classifier is a {type(classifier).__name__}. Pass the nn.Module itself."
        )

    linear_layers = {}
    for layer_name, layer in classifier.named_modules():
        if isinstance(layer, nn.Linear):
            linear_layers[layer_name] = layer

    if name is None:
        name = next(reversed(linear_layers), "")
    if name not in linear_layers:
        raise InputError(
            "The classifier must end in an nn.Linear, which head= may name. Its linear layers are: "
            f"{short_list(linear_layers) or 'none'}."
        )
    return name, linear_layers[name]


class Headless(nn.Module):
    """A copy of a classifier that returns its embeddings, which are what its head would be given.

    The classifier's own ``forward`` runs unchanged, with a placeholder where the head was. A hook
    on the placeholder catches the embeddings.

    Args:
        classifier: The user's module, which is left as it is.
        head: The name of its head in ``named_modules``.
        needs_check: Whether the first batch in evaluation mode has to show that the head alone
            makes the classifier's predictions. A model that was trained in this form needs none.
    """

    def __init__(self, classifier: nn.Module, head: str, needs_check: bool = False) -> None:
        super().__init__()
        self.needs_check = needs_check
        self.head_name = head
        _, head_layer = find_head(classifier, head)
        placeholder = _Gap(head_layer.out_features)
        without_head = copy_module(classifier, replacements={id(head_layer): placeholder})
        # The ``Sequential`` only adds "0." to the names of the weights. Checkpoints store them so.
        self.model = nn.Sequential(without_head)

    @property
    def classifier(self) -> nn.Module:
        """The copy of the user's module, with the placeholder in it."""
        return self.model[0]

    def forward(self, *inputs: object, **named_inputs: object) -> Tensor:
        """Return the embeddings, (rows, width).

        Raises:
            InputError: If the layer that was taken off does not act as a head.
        """
        caught: list[Tensor] = []

        def catch_embeddings(layer: nn.Module, layer_inputs: tuple[Tensor, ...]) -> None:
            caught.append(layer_inputs[0])

        placeholder = self.classifier.get_submodule(self.head_name)
        with placeholder.register_forward_pre_hook(catch_embeddings):
            # The classifier may return a tensor, a tuple or a dict. This lists all their tensors.
            outputs = tensors_in(self.classifier(*inputs, **named_inputs))

        ran_once_on_vectors = len(caught) == 1 and caught[0].ndim == 2
        # Some output of the classifier has to be as wide as the head was.
        logits = [output for output in outputs if output.shape[1:] == (placeholder.outputs,)]
        if not (ran_once_on_vectors and logits):
            raise InputError(
                f"The layer '{self.head_name}' is no head. Name the right one as head=."
            )
        if self.needs_check and not self.training and not torch.compiler.is_compiling():
            self._check_head_decides_alone(logits[0])
        return caught[0]

    def _check_head_decides_alone(self, logits: Tensor) -> None:
        """Refuse a classifier that prefers some class although the placeholder gave only zeros."""
        if (logits.amax(1) > logits.amin(1)).any():
            raise InputError(
                f"The classifier's predictions do not come from the layer '{self.head_name}' "
                "alone, as when it averages two heads. A copy with that one head would predict "
                "otherwise. Use adapt_model, which keeps the whole network, or name the last "
                "layer as head=."
            )
        self.needs_check = False


class _Gap(nn.Module):
    """Stands in for a head and gives zeros, so that whatever follows, such as a softmax, runs.

    Renaming this class would change the name of the cache of embeddings on disk.
    """

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs

    def forward(self, embeddings: Tensor) -> Tensor:
        return embeddings.new_zeros(*embeddings.shape[:-1], self.outputs)


def copy_module(module: _ModuleT, replacements: Mapping[int, nn.Module] | None = None) -> _ModuleT:
    """Return a deep copy of a module, even of one that uses weight norm.

    Args:
        module: The module, which is left as it is.
        replacements: Layers to put into the copy, by the ``id`` of the layers that they replace.
    """
    # ``deepcopy`` takes whatever its memo holds for an object's id to be that object's copy.
    memo: dict[int, object] = {}
    for layer in module.modules():
        for value in vars(layer).values():
            # Weight norm keeps a computed tensor, which ``deepcopy`` refuses.
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    if replacements:
        memo.update(replacements)
    return copy.deepcopy(module, memo)


# Changing a head


@torch.no_grad()
def grow_head(head: nn.Linear, n_outputs: int) -> nn.Linear:
    """Return a copy of a head as an ordinary ``nn.Linear`` with ``n_outputs`` outputs and a bias.

    Each further output starts as the mean of the old ones. Its logit then never exceeds their
    largest, so it changes no predicted class.
    """
    head = copy_module(head)
    # Under weight norm, ``weight`` may be stale until the layer is called. The output is not used.
    head(head.weight.new_zeros(head.in_features))
    bias = head.bias
    if bias is None:
        bias = head.weight.new_zeros(head.out_features)

    wider = nn.utils.skip_init(nn.Linear, head.in_features, n_outputs)
    wider.weight = nn.Parameter(_pad_with_mean(head.weight, n_outputs))
    wider.bias = nn.Parameter(_pad_with_mean(bias, n_outputs))
    return wider


def convert_head(head: nn.Linear, kind: str | None) -> nn.Linear:
    """Return a head of the kind that a loss term needs, which shares this head's parameters.

    Args:
        head: The present head.
        kind: "spherical" for a ``SphericalLinear``, which normalises its inputs and its weights, or
            None to leave the head as it is.
    """
    if kind is None or isinstance(head, SphericalLinear):
        return head

    spherical = nn.utils.skip_init(SphericalLinear, head.in_features, head.out_features)
    spherical.weight = head.weight
    spherical.bias = head.bias
    return spherical


def _pad_with_mean(values: Tensor, length: int) -> Tensor:
    """Lengthen the first axis with copies of its mean."""
    mean = values.mean(0, keepdim=True)
    padding = mean.repeat_interleave(length - len(values), 0)
    return torch.cat([values, padding])
