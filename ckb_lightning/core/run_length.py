"""Places in a training run."""

import math

from lightning import Trainer

#: A run with no set length is scheduled as if it had so many steps.
OPEN_ENDED = 3000


def run_length(trainer: Trainer) -> int:
    """Return the number of steps that a Trainer's fit is scheduled for."""
    steps = trainer.estimated_stepping_batches
    return int(steps) if 0 < steps < math.inf else OPEN_ENDED


def step_of(time: float, steps: int, multiple: int = 1) -> int:
    """Return the step at a ``multiple`` of a time: a share of the run if below 1, else a step."""
    length = steps if time < 1 else 1
    return math.ceil(round(multiple * time * length, 6))
