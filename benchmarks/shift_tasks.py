"""The tasks of the many-shift benchmark, as arrays.

A task is ``set:source:target``. With ``:tail``, the share that the target keeps of each class falls
tenfold, in a random order. With ``:part``, it keeps a third of the classes.
"""

from pathlib import Path

import numpy as np
import pandas as pd

_OFFICE = {"office31_resnet50": "resnet50", "office31_dino": "dinov2-small"}
# Their columns have different units, so they are standardised by the source, as a CSV's are.
_TABLES = {"dsads_position", "dsads_subject", "gas_drift", "heart_disease"}
_TABLES |= {"bike_season", "housing_region", "wine"}


def task_list(name: str) -> list[str]:
    """A file with a task on each line, or the name of one in ``tasks``."""
    path = Path(name) if Path(name).is_file() else Path(__file__).parent / "tasks" / f"{name}.txt"
    return path.read_text().split()


def load(data: Path, task: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The source's features and labels, and the target's. Float labels are values to predict."""
    name, source, target, *change = task.split(":")
    (xs, ys), (xt, yt) = _domain(data, name, source), _domain(data, name, target)
    if name == "corn_nir":  # Each spectrometer measured the same samples.
        xs, ys, xt, yt = xs[::2], ys[::2], xt[1::2], yt[1::2]
    if change:
        rng, count = np.random.default_rng(11), ys.max() + 1
        if change == ["tail"]:
            kept = rng.random(len(yt)) < (0.1 ** (rng.permutation(count) / (count - 1)))[yt]
        else:
            kept = np.isin(yt, rng.permutation(count)[: max(2, round(count / 3))])
        xt, yt = xt[kept], yt[kept]
    if name in _TABLES:
        mean, spread = xs.mean(0), np.where(xs.std(0) == 0, 1, xs.std(0))
        xs, xt = (xs - mean) / spread, (xt - mean) / spread
    return xs, ys, xt, yt


def _domain(data: Path, name: str, domain: str) -> tuple[np.ndarray, np.ndarray]:
    if name == "wine":
        table = pd.read_csv(data / f"wine/winequality-{domain}.csv", sep=None, engine="python")
        labels = table.pop("quality").to_numpy("float32")
        return table.to_numpy("float32"), labels
    folder = (
        data / "office31-features" / _OFFICE[name] if name in _OFFICE else data / "shifts" / name
    )
    file = np.load(folder / f"{domain}.npz")
    return file["features"].astype("float32"), file["labels"]
