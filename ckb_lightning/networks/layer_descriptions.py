"""Describes a user's module as plain data, so that a checkpoint can rebuild it without its code.

That works for one of torch's own layers, and for an ``nn.Sequential`` of them, which may be nested.
"""

import inspect
import json
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

#: The classes in ``torch.nn`` by name. A description of layers can build nothing else.
_TORCH_LAYERS = {
    name: member
    for name, member in vars(nn).items()
    if isinstance(member, type) and issubclass(member, nn.Module)
}
_TORCH_LAYER_NAMES = {layer_class: name for name, layer_class in _TORCH_LAYERS.items()}
#: The arguments of a layer's constructor that its description leaves out.
_UNDESCRIBED_ARGUMENTS = ("args", "kwargs", "device", "dtype")


def describe_layers(module: nn.Module) -> list[Any] | None:
    """Return plain data that rebuilds a module, or None if no such data would rebuild it exactly.

    It is None for any module that holds code that is not torch's.

    A layer is described as ``[class name, arguments]``. The arguments of a ``Sequential`` are the
    descriptions of its layers, by name. The weights are no part of it.

    Example:
        >>> describe_layers(nn.Sequential(nn.ReLU()))
        ['Sequential', {'0': ['ReLU', {'inplace': False}]}]
    """
    try:
        description = _describe_layer(module)
        with torch.device("meta"):  # No weights are allocated or drawn.
            rebuilt = rebuild_layers(description)
    except (TypeError, AttributeError, KeyError):  # ``_describe_layer`` says what each means.
        return None

    # A layer's attributes need not match its arguments, so the description is checked.
    if repr(rebuilt) != repr(module):
        return None
    if rebuilt.state_dict().keys() != module.state_dict().keys():
        return None
    return description


def rebuild_layers(description: Sequence[Any]) -> nn.Module:
    """Build the module that ``describe_layers`` described, with random weights."""
    class_name, arguments = description
    if class_name != "Sequential":
        return _TORCH_LAYERS[class_name](**arguments)

    layers = OrderedDict[str, nn.Module]()
    for name, layer_description in arguments.items():
        layers[name] = rebuild_layers(layer_description)
    return nn.Sequential(layers)


def _describe_layer(layer: nn.Module) -> list[Any]:
    """Describe a layer by reading each argument of its constructor from its attributes.

    Raises:
        KeyError: If the layer's class is not one of torch's.
        AttributeError: If the layer does not keep one of its arguments.
        TypeError: If an argument is not plain data.
    """
    class_name = _TORCH_LAYER_NAMES[type(layer)]
    if class_name == "Sequential":
        children = {name: _describe_layer(child) for name, child in layer.named_children()}
        return [class_name, children]

    arguments = {}
    for name in inspect.signature(type(layer)).parameters:
        if name == "bias":  # The argument is a bool, but the attribute is the parameter.
            arguments[name] = layer.bias is not None
        elif name not in _UNDESCRIBED_ARGUMENTS:
            arguments[name] = getattr(layer, name)
    json.dumps(arguments)  # This is only to raise the TypeError.
    return [class_name, arguments]
