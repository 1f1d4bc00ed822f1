"""A user's own classifier: copying it, taking off its head, and saving its layers as data."""

import copy
import inspect
import json
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from ckb_lightning.core.errors import InputError, listing
from ckb_lightning.core.spherical_layer import SphericalLinear
from ckb_lightning.core.tensors import tensors_in

_LAYERS = {n: x for n, x in vars(nn).items() if isinstance(x, type) and issubclass(x, nn.Module)}


def find_head(classifier: nn.Module, name: str | None) -> tuple[str, nn.Linear]:
    """The linear layer of that name, or by default the last."""
    if not isinstance(classifier, nn.Module):
        raise InputError(
            f"The classifier is a {type(classifier).__name__}. Pass the nn.Module itself."
        )
    layers = {n: layer for n, layer in classifier.named_modules() if isinstance(layer, nn.Linear)}
    name = next(reversed(layers), "") if name is None else name
    if name not in layers:
        raise InputError(
            "The classifier must end in an nn.Linear, which head= may name. Its linear layers are: "
            f"{listing(layers) or 'none'}."
        )
    return name, layers[name]


def copied(module: nn.Module, replaced: dict[int, Any] | None = None) -> nn.Module:
    """The user's own is left alone. Weight norm keeps a computed tensor, which cannot be copied."""
    values = (value for layer in module.modules() for value in vars(layer).values())
    computed = {
        id(x): x.detach().clone() for x in values if isinstance(x, Tensor) and not x.is_leaf
    }
    return copy.deepcopy(module, computed | (replaced or {}))


class Headless(nn.Module):
    """A copy of a classifier that gives what its head would be given."""

    def __init__(self, classifier: nn.Module, head: str) -> None:
        super().__init__()
        self.place = f"0.{head}".rstrip(".")
        layer = find_head(classifier, head)[1]
        self.model = nn.Sequential(copied(classifier, {id(layer): _Gap(layer.out_features)}))

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        seen: list[Tensor] = []
        gap = self.model.get_submodule(self.place)
        with gap.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            logits = tensors_in(self.model[0](*inputs, **named))
        last = any(x.shape[1:] == (gap.outputs,) for x in logits)
        if len(seen) != 1 or seen[0].ndim != 2 or not last:
            raise InputError(
                f"The layer '{self.place[2:]}' is no head. Name the right one as head=."
            )
        return seen[0]


class _Gap(nn.Module):
    """Lets whatever follows the head, such as a softmax, run."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs

    def forward(self, features: Tensor) -> Tensor:
        return features.new_zeros(*features.shape[:-1], self.outputs)


@torch.no_grad()
def grown(head: nn.Linear, outputs: int) -> nn.Linear:
    """A plain copy. Further outputs start as the mean of the others, and so never win."""
    head = copied(head)  # type: ignore[assignment]
    head(head.weight.new_zeros(head.in_features))  # Weight norm computes its weight in a call.
    wider = nn.utils.skip_init(nn.Linear, head.in_features, outputs)
    bias = head.weight.new_zeros(head.out_features) if head.bias is None else head.bias
    for name, values in (("weight", head.weight), ("bias", bias)):
        extra = values.mean(0, keepdim=True).repeat_interleave(outputs - len(values), 0)
        setattr(wider, name, nn.Parameter(torch.cat([values, extra])))
    return wider


def of_kind(head: nn.Linear, kind: str | None) -> nn.Linear:
    """With the same parameters. The one other ``kind`` is "spherical"."""
    if kind is None or isinstance(head, SphericalLinear):
        return head
    other = nn.utils.skip_init(SphericalLinear, head.in_features, head.out_features)
    other.weight, other.bias = head.weight, head.bias
    return other


def describe_layers(module: nn.Module) -> Any:
    """A sequence of torch's own layers as plain data, or None if it holds other code."""
    try:
        described = _described(module)
        with torch.device("meta"):
            rebuilt = rebuild_layers(described)
    except (TypeError, AttributeError, KeyError):
        return None
    same = (
        repr(rebuilt) == repr(module) and rebuilt.state_dict().keys() == module.state_dict().keys()
    )
    return described if same else None


def rebuild_layers(described: Any) -> nn.Module:
    name, arguments = described
    if name == "Sequential":
        return nn.Sequential(OrderedDict((n, rebuild_layers(x)) for n, x in arguments.items()))
    return _LAYERS[name](**arguments)


def _described(module: nn.Module) -> Any:
    name = {cls: name for name, cls in _LAYERS.items()}[type(module)]
    if name == "Sequential":
        return [name, {key: _described(layer) for key, layer in module.named_children()}]
    names = inspect.signature(type(module)).parameters.keys() - {
        "args",
        "kwargs",
        "device",
        "dtype",
    }
    arguments = {n: module.bias is not None if n == "bias" else getattr(module, n) for n in names}
    json.dumps(arguments)  # It raises unless they are plain.
    return [name, arguments]
