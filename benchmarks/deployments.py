"""Unknown classes, several sources, and a trained model with no source.

Usage: python benchmarks/deployments.py DATA PART [--tasks LIST] [--seeds 0]
PART is open_set, several or no_source. Run it again to resume.
"""

import json
import logging
import os
import re
import tempfile
import warnings
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from measuring import print_table
from shift_tasks import Pair, load_several, task_list
from sklearn.neighbors import NearestNeighbors

from ckb_lightning import from_config
from ckb_lightning.runs.run import Run
from ckb_lightning.storage.files import write_json

RECIPE = "method/recommended"


class Task:
    """Fits with default settings. The target's labels are never passed."""

    def __init__(self, data: Path, name: str, seed: int, folder: str) -> None:
        self.sources, self.inputs, self.truth = load_several(data, name)
        self.seed, self.folder = seed, folder

    def fit(self, sources: list[Pair], *configs: str, save: bool = False, **flags: Any) -> Run:
        quiet = {"enable_checkpointing": save, "enable_progress_bar": False, "limit_val_batches": 0}
        return from_config(
            *configs,
            source=sources or None,
            target=self.inputs,
            trainer=quiet | {"default_root_dir": self.folder, "devices": 1},
            seed_everything=self.seed,
            pictures=False,
            **flags,
        ).fit()

    def predictions(self, run: Run) -> np.ndarray:
        """With -1 for unknown."""
        names = run.model.predict(self.inputs).predictions
        return np.array([-1 if name == "unknown" else int(name) for name in names])

    def accuracy(self, run: Run) -> float:
        return 100 * float((self.predictions(run) == self.truth).mean())


def open_set(task: Task) -> dict[str, float]:
    """Ours, and two plain scores with the threshold that a tenth of held-out source rows exceed."""
    run, (inputs, labels) = task.fit(task.sources, "open_set"), task.sources[0]
    found, new = task.predictions(run), ~np.isin(task.truth, labels)
    model = (plain := task.fit(task.sources, "method/source_only")).model
    seen, held_out = (inputs[plain.data.split(name).indices] for name in ("train", "val"))
    nearest = NearestNeighbors(n_neighbors=1, metric="cosine").fit(seen - seen.mean(0))
    rivals = {
        "neighbour": lambda x: nearest.kneighbors(x - seen.mean(0))[0][:, 0],
        "logit": lambda x: -model.eval()(torch.tensor(x)).detach().amax(1).numpy(),
    }
    decisions = {"": found}
    for name, score in rivals.items():
        far = score(task.inputs) > np.quantile(score(held_out), 0.9)
        decisions[f", {name}"] = np.where(far, -1, task.predictions(plain))
    scores = {}
    for name, said in decisions.items():
        right = np.mean([(said[task.truth == c] == c).mean() for c in set(task.truth[~new])])
        recall = (said[new] == -1).mean() if new.any() else np.nan
        scores[f"H-score{name}"] = 2 * right * recall / (right + recall)
        scores[f"false unknowns{name}"] = np.nan if new.any() else (said == -1).mean()
    return {name: 100 * float(value) for name, value in scores.items()}


def several(task: Task) -> dict[str, float]:
    alone = [task.accuracy(task.fit([source], RECIPE)) for source in task.sources]
    merged: Any = tuple(map(np.concatenate, zip(*task.sources, strict=True)))
    inputs, labels = task.sources[0]
    shuffled = inputs, np.random.default_rng(0).permutation(labels)
    ours = task.accuracy(run := task.fit(task.sources, RECIPE))
    return {
        "mean single": float(np.mean(alone)),
        "best single": max(alone),
        "merged": task.accuracy(task.fit([merged], RECIPE)),
        "several": ours,
        "with a shuffled one": task.accuracy(task.fit([*task.sources, shuffled], RECIPE)),
        "the estimate's error": abs(100 * run.summary["estimate"]["accuracy"] - ours),
    }


def no_source(task: Task) -> dict[str, float]:
    start = task.fit(task.sources, "method/source_only", save=True)
    before = task.accuracy(start)
    after = task.accuracy(task.fit([], init_from=start.folder / "last.ckpt"))
    return {"source only": before, "adapted": after, "gain": after - before}


PARTS = {part.__name__: part for part in (open_set, several, no_source)}


def run(job: tuple[Path, Path, str, str, int]) -> dict[str, Any]:
    data, output, part, name, seed = job
    if not (path := output / part / f"{re.sub(r'[:/]', '_', name)}_{seed}.json").exists():
        warnings.simplefilter("ignore")
        logging.disable(logging.INFO)
        with tempfile.TemporaryDirectory() as folder:
            write_json(path, PARTS[part](Task(data, name, seed, folder)))
    fields = name.split(":")
    group = ":".join(fields[:1] + fields[3:])
    return {"task": name, "group": group, "seed": seed, **json.loads(path.read_text())}


def report(runs: pd.DataFrame, by_task: bool) -> None:
    scores = list(runs.columns[3:])
    table = runs.groupby("task" if by_task else "group", sort=False)[scores].mean()
    table.loc["mean"] = runs[scores].mean()
    rows = ([name, *(f"{x:.1f}" if x == x else "" for x in row)] for name, row in table.iterrows())
    print_table(["%", *scores], rows)
    if "gain" in runs:
        gains = runs.groupby("task").gain.mean()
        print(f"Harmed: {(gains < -2).sum()} of {len(gains)}. Worst change: {gains.min():+.1f}.")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="as for many_shifts.py")
    add("part", choices=PARTS)
    add("--tasks", help="by default the part's own list, or for no_source, development")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--jobs", type=int, default=os.cpu_count(), help="processes, of one thread each")
    add("--output", type=Path, default=Path("runs/deployments"))
    add("--by_task", action="store_true")
    options = parser.parse_args()
    names = task_list(options.tasks or options.part.replace("no_source", "development"))
    where = options.data, options.output, options.part
    jobs = [(*where, name, seed) for seed in options.seeds for name in names]
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        report(pd.DataFrame(pool.map(run, jobs)), options.by_task)


if __name__ == "__main__":
    main()
