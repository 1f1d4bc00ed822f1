"""The model that does not adapt, as plain tensors that a checkpoint and an export can hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from typing import Any, Self

import torch
from torch import Tensor

_NEVER = torch.finfo(torch.float32).max
#: The logit of a class that is never predicted.
_ABSENT = -1e4


@dataclass
class Trees:
    """Boosted trees, with their nodes in one list. A leaf leads to itself.

    Attributes:
        roots: The first node of each round's tree for each output, (rounds, outputs).
        columns: The column that each node tests.
        thresholds: A row that is above it goes on to ``children + 1``, and another to ``children``.
        values: What a leaf adds to its output.
        depth: The most tests on the way to a leaf.
    """

    roots: Tensor
    columns: Tensor
    thresholds: Tensor
    children: Tensor
    values: Tensor
    depth: int

    @classmethod
    def of(cls, boosters: Sequence[Any]) -> Self:
        """From a LightGBM model of columns with no gaps, or from one for each output."""
        lists = [[x["tree_structure"] for x in one.dump_model()["tree_info"]] for one in boosters]
        nodes = [(x, 0) for x in chain(*zip_longest(*lists, fillvalue={"leaf_value": 0.0}))]
        outputs = sum(one.num_model_per_iteration() for one in boosters)
        roots, found = torch.arange(len(nodes)).view(-1, outputs), []
        for place, (node, depth) in enumerate(nodes):  # The list grows on the way.
            if "leaf_value" in node:
                found.append((0, _NEVER, place, float(node["leaf_value"])))
            else:
                found.append((node["split_feature"], node["threshold"], len(nodes), 0.0))
                nodes += [(node[side], depth + 1) for side in ("left_child", "right_child")]
        columns, thresholds, children, values = map(torch.tensor, zip(*found, strict=True))
        return cls(roots, columns, thresholds, children, values, nodes[-1][1])

    def __call__(self, rows: Tensor) -> Tensor:
        tables = self.roots, self.columns, self.thresholds, self.children, self.values
        roots, columns, thresholds, children, values = (x.to(rows.device) for x in tables)
        shape, plain = (rows.shape[0], roots.numel()), rows.float()
        # An export repeats the loop for every level, so it has as few operators as it can.
        nodes = roots.flatten().repeat(shape[0])
        for _ in range(self.depth):
            tested = plain.gather(1, columns.index_select(0, nodes).view(shape)).view(-1)
            nodes = children.index_select(0, nodes) + (tested > thresholds.index_select(0, nodes))
        return values.index_select(0, nodes).to(rows.dtype).view(shape[0], *roots.shape).sum(1)


@dataclass
class Affine:
    """A linear model of centred columns, which are cut off at five times the ``spread``."""

    centre: Tensor
    weight: Tensor
    bias: Tensor
    spread: float

    def __call__(self, rows: Tensor) -> Tensor:
        scaled = ((rows - self.centre.to(rows)) / self.spread).clamp(-5, 5)
        return scaled @ self.weight.to(rows) + self.bias.to(rows)


@dataclass
class Stack:
    """A weighted mean of some models' probabilities or values.

    Attributes:
        members: For classes they give logits: of two classes, only the second's.
        weights: Each member's.
        outputs: Turns the mean's logarithm, or its values, into the outputs of the whole model.
        offset: It is then added to them.
        scale: Each input column is first divided by it. Only stored stacks have one.
        share: Its weight beside a network that has adapted.
        least_share: The weight that it would keep under a large shift.
    """

    members: list[Trees | Affine]
    weights: Tensor
    classes: bool
    outputs: Tensor
    offset: Tensor
    scale: Tensor = field(default_factory=lambda: torch.ones(1))
    share: float = 1.0
    least_share: float = 1.0

    def state(self) -> dict[str, Tensor]:
        parts = {"": self} | {f"{n}.": member for n, member in enumerate(self.members)}
        return {
            start + name: x if isinstance(x, Tensor) else torch.tensor(x, dtype=_TYPES[type(x)])
            for start, part in parts.items()
            for name, x in vars(part).items()
            if name != "members"
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> Self:
        parts: dict[str, dict[str, Any]] = {}
        for key, value in state.items():
            owner, _, name = key.rpartition(".")
            parts.setdefault(owner, {})[name] = value.cpu() if value.ndim else value.item()
        own = parts.pop("")
        return cls([(Trees if "roots" in x else Affine)(**x) for x in parts.values()], **own)

    def __call__(self, rows: Tensor) -> Tensor:
        """Logits, or values."""
        rows = rows / self.scale.to(rows)
        said = torch.stack([linked(member(rows), self.classes) for member in self.members], 2)
        mean = (said * self.weights.to(rows)).sum(2)
        scores = mean.clamp(min=1e-7).log() if self.classes else mean
        return scores @ self.outputs.to(rows) + self.offset.to(rows)

    def blend(self, rows: Tensor, adapted: Tensor) -> Tensor:
        """Its mean with a network's logits or values for the same rows."""
        if torch.is_autocast_enabled(rows.device.type):
            with torch.autocast(rows.device.type, enabled=False):
                return self.blend(rows, adapted)
        own = self(rows if rows.dtype == torch.float64 else rows.float())
        if not self.classes:
            return adapted.to(own).lerp(own, self.share)
        chances = adapted.to(own).softmax(1)
        others = chances * self.lacking.to(own)  # Only the network can find those classes.
        own = own.softmax(1) * (1 - others.sum(1, keepdim=True)) + others
        return chances.lerp(own, self.share).clamp(min=1e-30).log()

    @property
    def lacking(self) -> Tensor:
        """Whether each output is a class that it never learnt."""
        return self.offset < _ABSENT / 2

    def expand_classes(self, places: Any, outputs: int) -> Self:
        """Return a copy with so many ``outputs``, of which its own classes are at ``places``."""
        spread = torch.eye(outputs, dtype=torch.float32)[places]
        offset = self.offset @ spread + _ABSENT * (1 - spread.sum(0))
        return replace(self, outputs=self.outputs @ spread, offset=offset)


_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def linked(scores: Tensor, classes: bool) -> Tensor:
    """A member's outputs as probabilities or values."""
    if not classes:
        return scores
    return torch.cat([-scores, scores], 1).sigmoid() if scores.shape[1] == 1 else scores.softmax(1)
