"""The *stack*: the model of the source that does not adapt.

It is a weighted mean of its *members*, which are boosted trees and linear models (Wolpert, 1992). A
fitted model's prediction is a *blend* of the stack's and that of a network which has adapted to the
target.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from ckb_lightning.core.tasks import CLASSIFICATION, REGRESSION, Task
from ckb_lightning.labelling.label_scales import undo_logarithms
from ckb_lightning.labelling.stack_members import LinearModel, Member, Trees, member_predictions

#: Smaller probabilities are clamped to this before their logarithm is taken.
MIN_PROBABILITY = 1e-7
#: The logit of a class that the stack never learnt.
_UNLEARNT_LOGIT = -1e4

#: The attributes of a stack that a checkpoint stores as they are, with their names there.
_STORED_NAMES = {
    "member_weights": "weights",
    "output_map": "outputs",
    "offset": "offset",
    "input_scale": "scale",
    "blend_weight": "share",
    "min_blend_weight": "least_share",
    "log_deviation": "log_deviation",
    "log_limit": "log_limit",
}
#: A plain number is stored as a tensor with no axes, in a dtype that loses none of it.
_STORED_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclass
class Stack:
    """A weighted mean of some models' class probabilities or values.

    Attributes:
        members: The models.
        member_weights: Their weights. They sum to 1, except that trees which correct a linear
            model add their own weight to that model's.
        task: Whether they predict classes or values.
        output_map: A matrix that turns the members' mean, or for classes its logarithm, into the
            outputs of the whole model. It holds the inverse temperature or the labels' scale, and
            puts each class that the members learnt in its column.
        offset: What is then added to each output. For a class that the members never learnt, it is
            hugely negative.
        input_scale: What each input column is first divided by. It is 1, except in some stacks that
            earlier releases stored.
        blend_weight: The stack's weight beside the network that has adapted, from 0 to 1.
        min_blend_weight: The weight that the stack would keep under a large shift. Predicting does
            not use it. ``adaptation.py`` makes it the ``blend_weight`` when a model later adapts
            with no source, and uses it in the estimate of accuracy. The search for new classes in
            ``advice`` takes 1 to mean that the classes are not clusters.
        log_deviation: In regression, for each output whose members predict a standardised
            logarithm, that logarithm's deviation, and 0 for the others. It may be empty.
        log_limit: The highest standardised logarithm that each such output may have.
    """

    members: list[Member]
    member_weights: Tensor
    task: Task
    output_map: Tensor
    offset: Tensor
    input_scale: Tensor = field(default_factory=lambda: torch.ones(1))
    blend_weight: float = 1.0
    min_blend_weight: float = 1.0
    log_deviation: Tensor = field(default_factory=lambda: torch.empty(0))
    log_limit: Tensor = field(default_factory=lambda: torch.empty(0))

    def __call__(self, rows: Tensor) -> Tensor:
        """Return the stack's own logits or values for vectors (n, width)."""
        rows = rows / self.input_scale.to(rows)
        # A member gives logits, which become probabilities here, or values.
        predictions = [member_predictions(member(rows), self.task) for member in self.members]
        scores = (torch.stack(predictions, 2) * self.member_weights.to(rows)).sum(2)
        if self.task.is_classification:
            scores = scores.clamp(min=MIN_PROBABILITY).log()
        if len(self.log_deviation):
            scores = undo_logarithms(scores, self.log_deviation.to(rows), self.log_limit.to(rows))
        return scores @ self.output_map.to(rows) + self.offset.to(rows)

    def blend(self, rows: Tensor, adapted_scores: Tensor) -> Tensor:
        """Return the weighted mean of the stack's and an adapted network's predictions.

        It is computed in float32 or better, as the trees' thresholds need that.

        Args:
            rows: The vectors, (n, width).
            adapted_scores: The network's logits or values for them, (n, outputs).

        Returns:
            Log-probabilities or values, (n, outputs).
        """
        # Autocast would lower the precision again, so the call is repeated without it.
        if torch.is_autocast_enabled(rows.device.type):
            with torch.autocast(rows.device.type, enabled=False):
                return self.blend(rows, adapted_scores)

        if rows.dtype != torch.float64:
            rows = rows.float()
        stack_scores = self(rows)
        adapted_scores = adapted_scores.to(stack_scores)
        if self.task.is_classification:
            return self._blend_logits(stack_scores, adapted_scores)
        return adapted_scores.lerp(stack_scores, self.blend_weight)

    def _blend_logits(self, stack_logits: Tensor, adapted_logits: Tensor) -> Tensor:
        adapted = adapted_logits.softmax(1)

        # Only the network can find the classes that the stack never learnt. So it alone sets their
        # probability, and the stack divides the rest.
        of_unlearnt = adapted * self.is_unlearnt.to(stack_logits)
        unadapted = stack_logits.softmax(1) * (1 - of_unlearnt.sum(1, keepdim=True)) + of_unlearnt

        blended = adapted.lerp(unadapted, self.blend_weight)
        return blended.clamp(min=1e-30).log()

    @property
    def is_unlearnt(self) -> Tensor:
        """Whether each output is a class that the stack never learnt. It is for classes only."""
        # Calibration moves the offsets a little, so they are not compared exactly.
        return self.offset < _UNLEARNT_LOGIT / 2

    def expand_classes(self, indices: Tensor | slice, n_classes: int) -> Self:
        """Return a copy with ``n_classes`` outputs, for a model with classes that the stack lacks.

        The stack's present outputs go to ``indices``, and the others count as never learnt.
        """
        placement = torch.eye(n_classes, dtype=torch.float32)[indices]
        is_new = 1 - placement.sum(0)
        offset = self.offset @ placement + _UNLEARNT_LOGIT * is_new
        return replace(self, output_map=self.output_map @ placement, offset=offset)

    def state(self) -> dict[str, Tensor]:
        """Return the stack as named tensors. A member's names start with its number and a dot."""
        entries = {stored: getattr(self, name) for name, stored in _STORED_NAMES.items()}
        entries["classes"] = self.task.is_classification
        for number, member in enumerate(self.members):
            for name, value in vars(member).items():
                entries[f"{number}.{name}"] = value
        return {key: _as_tensor(value) for key, value in entries.items()}

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> Self:
        """Undo ``state``."""
        entries_by_owner: dict[str, dict[str, Any]] = {}
        for key, tensor in state.items():
            owner, _, name = key.rpartition(".")
            entries_by_owner.setdefault(owner, {})[name] = _from_tensor(tensor)

        own_entries = entries_by_owner.pop("")  # The stack's own names have no dot.
        task = CLASSIFICATION if own_entries["classes"] else REGRESSION
        # An attribute that an earlier release did not store keeps its default.
        attributes = {
            name: own_entries[stored]
            for name, stored in _STORED_NAMES.items()
            if stored in own_entries
        }

        members: list[Member] = []
        for entries in entries_by_owner.values():
            if "roots" in entries:  # Only trees have that field.
                members.append(Trees(**entries))
            else:
                members.append(LinearModel(**entries))
        return cls(members, task=task, **attributes)


def _as_tensor(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.tensor(value, dtype=_STORED_DTYPES[type(value)])


def _from_tensor(tensor: Tensor) -> Tensor | float:
    if tensor.ndim == 0:
        return tensor.item()
    return tensor.cpu()
