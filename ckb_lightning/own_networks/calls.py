"""Calls a user's network on a batch, and finds its logits or values in whatever it returns."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.tensors import Inputs, tensors_in
from ckb_lightning.data.batches import LABEL_KEYS

#: The keys of the logits in an output that is a dict: Hugging Face's, and then torchvision's.
_OUTPUT_KEYS = ("logits", "out")


def call_network(forward: Callable[..., Any], inputs: Inputs) -> Tensor:
    """Run a network, or a function around one, and return its main output as a plain tensor.

    A dict or a list of inputs is unpacked if the network has parameters for its parts. Entries
    of such a dict that it cannot take, such as ids, are left out.

    Raises:
        InputError: If the network returns no tensor that could be its logits or values.
    """
    if isinstance(inputs, Tensor):
        return _main_output(forward(inputs))

    parameters = _parameters_of(forward)
    if isinstance(inputs, Mapping):
        named_inputs = _named_inputs(inputs, parameters)
        if named_inputs:
            return _main_output(forward(**named_inputs))
    elif isinstance(inputs, Sequence) and _count_required(parameters) != 1:
        return _main_output(forward(*inputs))
    return _main_output(forward(inputs))


def group_named_inputs(batch: Any, forward: Callable[..., Any]) -> Any:
    """Return a dict as ``(inputs, labels)`` if several of its keys name a network's parameters.

    A key such as "x" would otherwise be taken for the only input. Other batches stay as they are.
    """
    if not isinstance(batch, Mapping):
        return batch
    inputs = {key: value for key, value in batch.items() if key not in LABEL_KEYS}
    if len(inputs.keys() & _parameters_of(forward).keys()) < 2:
        return batch
    labels = next((batch[key] for key in LABEL_KEYS if key in batch), None)
    return {key: value for key, value in inputs.items() if tensors_in(value)}, labels


def plain_tensor(tensor: Tensor) -> Tensor:
    """Return a tensor without its subclass, such as MONAI's, whose metadata would follow it."""
    return tensor.as_subclass(Tensor)


def _parameters_of(forward: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    function = forward.forward if isinstance(forward, nn.Module) else forward
    return inspect.signature(function).parameters


def _named_inputs(
    inputs: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter]
) -> dict[str, Any]:
    """Return the entries that a function takes by name. There are none if it wants the dict."""
    named_inputs = {name: value for name, value in inputs.items() if name in parameters}
    takes_any_name = any(part.kind is part.VAR_KEYWORD for part in parameters.values())
    if takes_any_name and len(named_inputs) >= _count_required(parameters):
        return dict(inputs)
    return named_inputs


def _count_required(parameters: Mapping[str, inspect.Parameter]) -> int:
    """Return how many arguments a function cannot do without."""
    return sum(
        part.default is part.empty and part.kind not in (part.VAR_POSITIONAL, part.VAR_KEYWORD)
        for part in parameters.values()
    )


def _main_output(output: Any) -> Tensor:
    """Return the logits of a dict or an object, or the first of several outputs."""
    if isinstance(output, Tensor):
        return plain_tensor(output)
    if isinstance(output, Mapping):
        for key in _OUTPUT_KEYS:
            if key in output:
                return _main_output(output[key])
        if len(output) == 1:
            return _main_output(*output.values())
        raise InputError(
            f"The network returns {short_list(output)}, and none of them is 'logits'. Use a model "
            "that has a head for the task, or have its forward return the logits alone."
        )
    if hasattr(output, "logits"):
        return _main_output(output.logits)
    if isinstance(output, tuple | list) and output:
        return _main_output(output[0])
    raise InputError(
        f"The network returns a {type(output).__name__}. Have its forward return its logits or "
        "values as a tensor."
    )


def find_inverse_activation(run: Callable[[], Tensor]) -> Callable[[Tensor], Tensor] | None:
    """Run a network, and return what turns its output into logits if that is probabilities.

    It is None unless the output is the very result of a sigmoid or a softmax.
    """
    with _LastActivation() as last:
        output = run()
    if last.result is None or not torch.equal(last.result.flatten(), output.flatten()):
        return None
    if last.name == "sigmoid":
        return _logit
    return _logarithm


class _LastActivation(TorchFunctionMode):
    """Notes the name and the result of the last sigmoid or softmax that torch computes."""

    name: str | None = None
    result: Tensor | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", None)
        if name in ("sigmoid", "softmax"):
            self.name = name
            self.result = plain_tensor(result)
        return result


def _logit(probabilities: Tensor) -> Tensor:
    return probabilities.float().logit(eps=1e-7)


def _logarithm(probabilities: Tensor) -> Tensor:
    return probabilities.float().clamp_min(1e-30).log()
