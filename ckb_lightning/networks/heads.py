"""Taking the head off a user's own classifier, and giving a head more outputs."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ckb_lightning.errors import InputError, listing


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


class Headless(nn.Module):
    """A copy of a classifier that gives what its head would be given."""

    def __init__(self, classifier: nn.Module, head: str) -> None:
        super().__init__()
        self.place = f"0.{head}".rstrip(".")
        self.model = nn.Sequential(copy.deepcopy(classifier))
        self.model.set_submodule(self.place, _Gap(find_head(classifier, head)[1].out_features))

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        seen: list[Tensor] = []
        gap = self.model.get_submodule(self.place)
        with gap.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            logits = tree_leaves(self.model[0](*inputs, **named))
        last = any(isinstance(x, Tensor) and x.shape[1:] == (gap.outputs,) for x in logits)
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
    """With further outputs, which start as the mean of the others and so never win."""
    wider = copy.deepcopy(head)
    for name, values in head.named_parameters():
        extra = values.mean(0, keepdim=True).repeat_interleave(outputs - len(values), 0)
        setattr(wider, name, nn.Parameter(torch.cat([values, extra])))
    wider.out_features = outputs
    return wider
