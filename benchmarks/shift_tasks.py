"""The tasks of the many-shift benchmark, as arrays.

A task is ``set:source:target``. With ``:tail``, the share that the target keeps of each class falls
tenfold, in a random order. With ``:part``, it keeps a third of the classes, with ``:half`` half,
and with ``:one`` one. With ``:open``, the source lacks a random third. ``:0-9/20-30`` names the
known classes, and any further ones that the target has. Several sources are joined by ``+``.
"""

from pathlib import Path

import numpy as np
import pandas as pd

Pair = tuple[np.ndarray, np.ndarray]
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
    sources, xt, yt = load_several(data, task)
    xs, ys = map(np.concatenate, zip(*sources, strict=True))
    return xs, ys, xt, yt


def load_several(data: Path, task: str) -> tuple[list[Pair], np.ndarray, np.ndarray]:
    name, names, target, *change = task.split(":")
    sources = [_domain(data, name, source) for source in names.split("+")]
    (xt, yt), rng = _domain(data, name, target), np.random.default_rng(11)
    if change in (["half"], ["one"]):
        rng = np.random.default_rng(list(task.encode()))
    if name == "corn_nir":  # Each spectrometer measured the same samples.
        sources, xt, yt = [(x[::2], y[::2]) for x, y in sources], xt[1::2], yt[1::2]
    if change:
        known, kept = _changed(change[0], sources[0][1].max() + 1, yt, rng)
        sources = [(x[np.isin(y, known)], y[np.isin(y, known)]) for x, y in sources]
        xt, yt = xt[kept], yt[kept]
    if name in _TABLES:
        xs = np.concatenate([x for x, _ in sources])
        mean, spread = xs.mean(0), np.where(xs.std(0) == 0, 1, xs.std(0))
        sources, xt = [((x - mean) / spread, y) for x, y in sources], (xt - mean) / spread
    return sources, xt, yt


def _changed(change: str, count: int, yt: np.ndarray, rng: np.random.Generator) -> Pair:
    """The source's classes, and whether each target row is kept."""
    every = np.arange(count)
    if change == "tail":
        return every, rng.random(len(yt)) < (0.1 ** (rng.permutation(count) / (count - 1)))[yt]
    if change == "part":
        return every, np.isin(yt, rng.permutation(count)[: max(2, round(count / 3))])
    if change in ("half", "one"):  # Of those that have 20 rows, or else of the largest.
        sizes = np.bincount(yt, minlength=count)[:count]
        chosen = rng.permutation(every[sizes >= (min(20, sizes.max()) if change == "one" else 1)])
        return every, np.isin(yt, chosen[: 1 if change == "one" else round(len(chosen) / 2)])
    if change == "open":
        return rng.permutation(count)[round(count / 3) :], yt >= 0
    ends = [list(map(int, part.split("-"))) for part in change.split("/")]
    ranges = [np.arange(first, last + 1) for first, last in ends]
    return ranges[0], np.isin(yt, np.concatenate(ranges))


def _domain(data: Path, name: str, domain: str) -> Pair:
    if name == "wine":
        table = pd.read_csv(data / f"wine/winequality-{domain}.csv", sep=None, engine="python")
        labels = table.pop("quality").to_numpy("float32")
        return table.to_numpy("float32"), labels
    folder = (
        data / "office31-features" / _OFFICE[name] if name in _OFFICE else data / "shifts" / name
    )
    file = np.load(folder / f"{domain}.npz")
    return file["features"].astype("float32"), file["labels"]
