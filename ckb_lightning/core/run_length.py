"""The length of a training run, and the steps at which its schedules fall."""

import math

from lightning import Trainer

#: A run with no set length is scheduled as if it had this many steps.
OPEN_ENDED_STEPS = 3000


def run_length(trainer: Trainer) -> int:
    """Return the number of optimiser steps that a Trainer's fit is scheduled for."""
    steps = trainer.estimated_stepping_batches
    if 0 < steps < math.inf:  # Lightning gives -1 or infinity if the run has no set length.
        return int(steps)
    return OPEN_ENDED_STEPS


def step_of(time: float, run_steps: int, multiple: int = 1) -> int:
    """Return the first step at or after a point in a run.

    Args:
        time: A fraction of the run if it is below 1, and otherwise a number of steps.
        run_steps: The length of the run.
        multiple: A factor on ``time``, such as 2 for twice a warm-up. A fraction stays a fraction,
            even if the factor takes it to 1 or more.

    Example:
        >>> step_of(0.2, 1000), step_of(50, 1000), step_of(0.2, 1000, multiple=3)
        (200, 50, 600)
    """
    steps = multiple * time
    if time < 1:
        steps *= run_steps
    return math.ceil(round(steps, 6))  # Rounding keeps 600.0000000001 from becoming 601.
