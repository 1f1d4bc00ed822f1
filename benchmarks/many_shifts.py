"""Runs methods over a list of tasks, in parallel, and compares them with source only.

Usage: python benchmarks/many_shifts.py DATA [--tasks development] [--methods ckb recommended]
Run it again to resume. The skada methods need: pip install skada==0.6.0
"""

import itertools
import json
import logging
import os
import re
import sys
import tempfile
import time
import warnings
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import print_table
from shift_tasks import load, task_list
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from ckb_lightning import AdaptiveClassifier, AdaptiveRegressor, from_config
from ckb_lightning.runs.run import Run
from ckb_lightning.storage.files import write_json

_SKADA = {
    "coral": "CORALAdapter",
    "linear_ot": "LinearOTMappingAdapter",
    "subspace": "SubspaceAlignmentAdapter",
}


def fit(method: str, seed: int, folder: str, regression: bool, answers: dict | None = None) -> Run:
    """As ``ckb fit`` does with default settings."""
    configs = [method if os.path.isfile(method) else f"method/{method}"] + [
        "regression"
    ] * regression
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    data = {"source": f"{folder}/source.npz", "target": f"{folder}/target.npy"}
    return from_config(
        *configs,
        data=data | {"target_labels": answers},
        trainer=quiet | {"default_root_dir": folder, "devices": 1},
        seed_everything=seed,
        pictures=False,
    ).fit()


def ours(method: str, seed: int, *task: np.ndarray) -> dict[str, float]:
    """A method such as ``recommended+30`` fits again, with the labels of 30 suggested rows."""
    (xs, ys, xt, yt), (method, _, count) = task, method.partition("+")
    regression, rows = ys.dtype.kind == "f", []
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/source.npz", features=xs, labels=ys)
        np.save(f"{folder}/target.npy", xt)
        run = fit(method, seed, folder, regression)
        if count:
            rows = list(map(int, run.suggest(min(int(count), len(xt) // 2))))
            answers = {row: yt[row] for row in rows if regression or yt[row] in ys}
            run = fit(method, seed, folder, regression, answers)
    xt, yt, model = np.delete(xt, rows, 0), np.delete(yt, rows), run.model
    found = model.predict(xt)
    if found.probabilities is None:
        errors = np.abs(found.predictions.numpy()[:, 0] - yt)
        covered = np.nan
        if model.predictor.estimates.deviation:
            covered = (errors <= model.predictor.radius(0.9).item()).mean()
        return {"mae": float(errors.mean()), "covered": float(covered)}
    classes = np.eye(ys.max() + 1)[list(map(int, run.data.schema.outputs))]
    return scores(found.probabilities.numpy() @ classes, yt, run.summary["estimate"])


def estimator(seed: int, *task: np.ndarray) -> dict[str, float]:
    xs, ys, xt, yt = task
    if ys.dtype.kind == "f":
        values = AdaptiveRegressor(random_state=seed).fit(xs, ys, X_target=xt).predict(xt)
        return {"mae": float(np.abs(values - yt).mean())}
    model = AdaptiveClassifier(random_state=seed).fit(xs, ys, X_target=xt)
    found = model.predict_proba(xt) @ np.eye(ys.max() + 1)[model.classes_]
    return scores(found, yt, model.diagnosis_.estimates())


def peer(name: str, xs: np.ndarray, ys: np.ndarray, xt: np.ndarray) -> np.ndarray:
    """One of skada's adapters with its defaults, before logistic regression."""
    import skada

    xs, xt = xs.astype(float), xt.astype(float)  # In float32 its matrix roots fail.
    # By default it asks for more components than a small target has rows.
    size = {"n_components": min(*xs.shape, len(xt))} if name == "subspace" else {}
    model = skada.make_da_pipeline(
        getattr(skada, _SKADA[name])(**size), LogisticRegression(max_iter=300)
    )
    domains = np.repeat([1, -2], [len(xs), len(xt)])
    try:
        model.fit(np.vstack([xs, xt]), np.append(ys, [-1] * len(xt)), sample_domain=domains)
    except ValueError as error:  # A singular covariance can break its matrix roots.
        print(f"skada's {name} failed, and counts as not adapting: {error}", file=sys.stderr)
        model = LogisticRegression(max_iter=300).fit(xs, ys)
    return model.predict_proba(xt) @ np.eye(ys.max() + 1)[np.unique(ys)]


def scores(found: np.ndarray, truth: np.ndarray, estimate: dict | None = None) -> dict[str, float]:
    right, confidence = found.argmax(1) == truth, found.max(1)
    ranking = roc_auc_score(right, confidence) if 0 < right.mean() < 1 else np.nan
    gap = 100 * abs(confidence.mean() - right.mean())
    result = {"accuracy": 100 * right.mean(), "gap": float(gap), "auroc": float(ranking)}
    if estimate:
        result["error"] = 100 * abs(estimate["accuracy"] - right.mean())
        result["covers"] = 100.0 * (estimate["low"] <= right.mean() <= estimate["high"])
        result["width"] = 100 * (estimate["high"] - estimate["low"])
    return result


def run(job: tuple[Path, Path, str, str, int]) -> dict[str, object]:
    data, output, task, method, seed = job
    seed = 0 if method.startswith("skada:") else seed  # They draw no random numbers.
    path = output / re.sub(r"[^\w.-]+", "_", method) / f"{task.replace(':', '-')}_{seed}.json"
    if not path.exists():
        warnings.simplefilter("ignore")
        logging.disable(logging.INFO)
        xs, ys, xt, yt = load(data, task)
        start = time.perf_counter()
        if method.startswith("skada:"):
            found = scores(peer(method[6:], xs, ys, xt), yt)
        elif method == "estimator":
            found = estimator(seed, xs, ys, xt, yt)
        else:
            found = ours(method, seed, xs, ys, xt, yt)
        write_json(path, found | {"seconds": time.perf_counter() - start})
    return {"task": task, "method": method, "seed": job[-1], **json.loads(path.read_text())}


def report(runs: pd.DataFrame, by_task: bool) -> None:
    """Each task's figure is its mean over the seeds."""
    metric = "mae" if "mae" in runs else "accuracy"
    tasks = runs.pivot_table(metric, "task", "method", sort=False)
    if by_task:
        print_table(
            ["task", *tasks], ([n, *(f"{x:.3g}" for x in row)] for n, row in tasks.iterrows())
        )
    rows = []
    for method, group in runs.groupby("method", sort=False):
        if metric == "mae":
            ratio = tasks[method] / tasks["source_only"]
            cells = [f"{np.exp(np.log(ratio).mean()):.2f}", f"{ratio.max():.2f}"]
            covered = group.get("covered", pd.Series()).dropna()
            cells += [f"{covered.mean():.0%}, at worst {covered.min():.0%}" if len(covered) else ""]
        else:
            change = tasks[method] - tasks["source_only"]
            means = group.groupby("seed").accuracy.mean()
            cells = [
                f"{means.mean():.1f}" + (f" ± {means.std():.1f}" if means.nunique() > 1 else "")
            ]
            cells += [str((change < -2).sum()), f"{change.min():+.1f}"]
            cells += [f"{group.gap.mean():.1f}", f"{group.auroc.mean():.2f}"]
            judged = group.reindex(columns=["error", "covers", "width"]).mean()
            cells.append("{:.1f}, {:.0f}%, {:.0f}".format(*judged) if judged.notna().all() else "")
        rows.append([method, *cells, f"{group.seconds.mean():.1f}"])
    header = ["accuracy, %", "harmed", "worst change", "confidence error", "AUROC"]
    header.append("estimate's error, coverage, width")
    header = (
        ["error over source only's", "worst", "90% interval covers"] if metric == "mae" else header
    )
    print_table([f"{len(tasks)} tasks", *header, "seconds"], rows)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="holds shifts/SET/DOMAIN.npz; see docs/results.md")
    add("--tasks", default="development", help="a file, or a name in benchmarks/tasks")
    add(
        "--methods",
        nargs="+",
        default=["recommended"],
        help="names, files, estimator, NAME+30 to add 30 suggested labels, or skada:"
        + ", ".join(_SKADA),
    )
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--jobs", type=int, default=os.cpu_count(), help="processes, of one thread each")
    add("--output", type=Path, default=Path("runs/many_shifts"))
    add("--by_task", action="store_true", help="also print each task")
    options = parser.parse_args()
    methods = dict.fromkeys(["source_only", *options.methods])
    grid = itertools.product(options.seeds, task_list(options.tasks), methods)
    jobs = [(options.data, options.output, task, method, seed) for seed, task, method in grid]
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        report(pd.DataFrame(pool.map(run, jobs)), options.by_task)


if __name__ == "__main__":
    main()
