"""Seeding for a block of code, which leaves the caller's random generators as they were.

A fit derives each step's seed from the run's seed and the step's number. So a resumed run draws
the same numbers as one that was never stopped.
"""

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

#: NumPy takes only seeds below this, and torch's may be larger.
SEED_LIMIT = 2**32


def derive_seed(*numbers: int) -> int:
    """Return one 32-bit seed that depends on all the numbers, such as a run's seed and a step."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


@contextmanager
def seeded_torch(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Within the block, seed torch's CPU generator, and that of ``device`` if it is a CUDA GPU."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])

    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python, NumPy and torch within the block, as a user's dataset may draw from any."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with seeded_torch(seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def seeded_float32(seed: int) -> Iterator[None]:
    """Set up the block for fitting small models on the CPU, whatever a Trainer has set around it.

    Torch is seeded, the default dtype is float32, and autocast and inference mode are off.
    scikit-learn's warnings about those inner models are hidden, as the user cannot act on them.
    """
    callers_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with (
            seeded_torch(seed),
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", module="sklearn")
            yield
    finally:
        torch.set_default_dtype(callers_dtype)
