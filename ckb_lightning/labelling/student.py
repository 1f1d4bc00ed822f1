"""Distillation: one small network that extends the ensemble's pseudo-labels to any row."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from ckb_lightning.labelling.problem import principal_axes

_AXES, _HIDDEN, _BATCH, _RATE = 256, 256, 192, 5e-3
#: Beside a target, the source counts so little that it only decides where no target row lies.
_SOURCE_WEIGHT = 0.05


class Student(nn.Module):
    """A projection, then one hidden layer. It gives logits, or values."""

    def __init__(self, width: int, axes: int, outputs: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, axes).requires_grad_(False)
        self.hidden, self.head = nn.Linear(axes, _HIDDEN), nn.Linear(_HIDDEN, outputs)

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> Self:
        axes, width = state["project.weight"].shape
        with torch.device("meta"):
            student = cls(width, axes, len(state["head.bias"]))
        student.load_state_dict(state, assign=True)
        return student.requires_grad_(False)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.scores(self.project(inputs))

    def scores(self, projected: Tensor) -> Tensor:
        return self.head(self.hidden(projected).relu())


@torch.enable_grad()
def distil(
    rows: Tensor,
    labels: Tensor,
    classes: bool,
    steps: int,
    source: tuple[Tensor, Tensor] | None = None,
) -> Student:
    """Fit ``rows`` to class probabilities or values, (n, k), and less closely the ``source``."""
    centre, axes = rows.mean(0), torch.eye(min(rows.shape[1], _AXES))
    if rows.shape[1] > _AXES:
        both = rows if source is None else torch.cat([rows, source[0]])
        axes = principal_axes(both - both.mean(0), _AXES)[0]
    axes = axes / (float(((rows - centre) @ axes).square().mean().sqrt()) or 1)
    student = Student(len(axes), axes.shape[1], labels.shape[1])
    student.project.load_state_dict({"weight": axes.T, "bias": -centre @ axes})

    mean, spread = torch.zeros(labels.shape[1]), torch.ones(labels.shape[1])
    if not classes:
        mean, spread = labels.mean(0), labels.std(0, correction=0).clamp_min(1e-12)
    parts = [(rows, labels, 1.0)] + ([] if source is None else [(*source, _SOURCE_WEIGHT)])
    parts = [(student.project(x), (y - mean) / spread, weight) for x, y, weight in parts]
    optimizer = torch.optim.AdamW(student.parameters(), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - step / steps))
        optimizer.zero_grad()
        for inputs, wanted, weight in parts:
            batch = torch.randint(len(inputs), (_BATCH,))
            loss = (cross_entropy if classes else mse_loss)(
                student.scores(inputs[batch]), wanted[batch]
            )
            (weight * loss).backward()
        optimizer.step()
    student.requires_grad_(False).zero_grad()
    student.head.weight.mul_(spread[:, None])
    student.head.bias.mul_(spread).add_(mean)
    return student
