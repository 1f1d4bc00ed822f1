"""The setting ``seed_everything``, which is a seed, True to draw one, or False to seed nothing."""

import os
from contextlib import AbstractContextManager, nullcontext

from ckb_lightning.core.randomness import seeded
from ckb_lightning.runs.folders import is_first_process


def draw_seed() -> int:
    """Return a random seed that the processes of a run share.

    The first process draws it, and puts it in its environment, with which Lightning starts the
    others. A process that another launcher started lacks that variable, and gets 0 here. A fit
    later replaces that with the first process's seed.
    """
    # ``is_first_process`` looks at the global rank and the node. LOCAL_RANK is the process's number
    # on its own node, which Lightning sets for each process that it starts.
    if is_first_process() and os.environ.get("LOCAL_RANK", "0") == "0":
        seed = int.from_bytes(os.urandom(4))
        os.environ["PL_GLOBAL_SEED"] = str(seed)
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def seeding(seed: int | bool) -> AbstractContextManager[object]:
    """Return a context that seeds its block, or that does nothing if ``seed`` is False.

    After a seeded block, the caller's own random generators are as they were.
    """
    if seed is False:
        return nullcontext()
    return seeded(seed)
