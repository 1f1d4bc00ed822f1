"""Distillation: a small network, the *student*, that learns the ensemble's pseudo-labels.

The *ensemble* is a set of simple learners that label the target together. It labels only the sample
that it was given. The student extends those pseudo-labels to any row, and is what a checkpoint
keeps.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ckb_lightning.core.tasks import Task
from ckb_lightning.labelling.network_learner import decay_factor
from ckb_lightning.labelling.problem import MAX_AXES
from ckb_lightning.labelling.subspaces import principal_axes

_HIDDEN_WIDTH = 256
_BATCH_SIZE = 192
_LEARNING_RATE = 5e-3
#: Beside a target, the source counts so little that it only decides where no target row lies.
_SOURCE_WEIGHT = 0.05


class LabelledRows(NamedTuple):
    """Vectors, (n, width), with their class probabilities or values, (n, outputs)."""

    vectors: Tensor
    labels: Tensor


class Student(nn.Module):
    """A fixed projection, followed by a network of one hidden layer. It gives logits, or values.

    Args:
        width: The width of its input.
        n_axes: The width after the projection.
        n_outputs: The number of classes or of values.
    """

    def __init__(self, width: int, n_axes: int, n_outputs: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, n_axes).requires_grad_(False)
        self.hidden = nn.Linear(n_axes, _HIDDEN_WIDTH)
        self.head = nn.Linear(_HIDDEN_WIDTH, n_outputs)

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> Self:
        """Return the frozen student that has this ``state_dict``."""
        n_axes, width = state["project.weight"].shape
        with torch.device("meta"):  # No random weights are drawn.
            student = cls(width, n_axes, len(state["head.bias"]))
        student.load_state_dict(state, assign=True)
        return student.requires_grad_(False)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.forward_projected(self.project(inputs))

    def forward_projected(self, projected: Tensor) -> Tensor:
        """Apply the layers that follow the projection."""
        return self.head(self.hidden(projected).relu())


@torch.enable_grad()  # The caller may have turned gradients off.
def distil(
    rows: LabelledRows, task: Task, steps: int, source: LabelledRows | None = None
) -> Student:
    """Train a student.

    Args:
        rows: What it has to learn, which is usually the target with its pseudo-labels.
        task: Whether the labels are class probabilities or values.
        steps: How many batches it trains on.
        source: The source's rows, if it should learn them too with a small weight.

    Returns:
        The frozen student. In regression it gives values in the labels' own units.
    """
    student = _new_student(rows, source)
    # For classes they are 0 and 1. With no correction, a single row's deviation is not NaN.
    mean, deviation = task.label_scale(rows.labels, correction=0)

    def prepare(part: LabelledRows) -> LabelledRows:
        """Standardise the labels, and project the vectors once, as the projection never learns."""
        return LabelledRows(student.project(part.vectors), (part.labels - mean) / deviation)

    weighted_parts = [(prepare(rows), 1.0)]
    if source is not None:
        weighted_parts.append((prepare(source), _SOURCE_WEIGHT))

    optimizer = torch.optim.AdamW(student.parameters(), fused=True)
    for step in range(steps):
        # The factor is 1 for half of the steps, and then falls linearly to 0.
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * decay_factor(step, steps)
        optimizer.zero_grad()
        for part, weight in weighted_parts:
            batch = torch.randint(len(part.vectors), (_BATCH_SIZE,))
            scores = student.forward_projected(part.vectors[batch])
            loss = weight * task.loss(scores, part.labels[batch])
            loss.backward()  # The parts' gradients add up.
        optimizer.step()
    student.requires_grad_(False).zero_grad()  # This also frees the last step's gradients.

    # The labels' scale is folded into the last layer.
    student.head.weight.mul_(deviation[:, None])
    student.head.bias.mul_(deviation).add_(mean)
    return student


def _new_student(rows: LabelledRows, source: LabelledRows | None) -> Student:
    """Return an untrained student whose projection centres the rows and gives them unit size.

    Rows that are wider than ``MAX_AXES`` are also reduced to the principal axes of both domains.
    """
    width = rows.vectors.shape[1]
    if width > MAX_AXES:
        vectors = rows.vectors
        if source is not None:
            vectors = torch.cat([vectors, source.vectors])
        axes, _ = principal_axes(vectors - vectors.mean(0), MAX_AXES)
    else:
        axes = torch.eye(width)

    centre = rows.vectors.mean(0)
    projected = (rows.vectors - centre) @ axes
    size = float(projected.square().mean().sqrt())
    axes = axes / (size or 1)  # The size is 0 if all the rows are equal.

    student = Student(width, axes.shape[1], rows.labels.shape[1])
    student.project.load_state_dict({"weight": axes.T, "bias": -centre @ axes})
    return student
