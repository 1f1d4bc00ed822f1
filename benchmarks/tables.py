"""Default fits on raw tables, beside scikit-learn models that do not adapt.

Usage: python benchmarks/tables.py FOLDER [--labels 100] [--estimator] [--peers] [--by_task]
FOLDER holds index.csv (name, label, positive, pairs) and NAME.csv.gz with a column "domain".
Run it again to resume. With several --pull values, each table gets the best for the other tables.
"""

import itertools
import json
import logging
import os
import sys
import tempfile
import time
import warnings
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from measuring import print_table
from sklearn import ensemble, linear_model, metrics, preprocessing
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from ckb_lightning import AdaptiveClassifier, AdaptiveRegressor, from_config
from ckb_lightning.labelling import stack_fit
from ckb_lightning.storage.files import write_json

Task = tuple[pd.DataFrame, np.ndarray, pd.DataFrame, np.ndarray]


def index(folder: Path) -> pd.DataFrame:
    return pd.read_csv(folder / "index.csv", dtype=str, keep_default_na=False, index_col="name")


def load(folder: Path, name: str, pair: str) -> Task:
    """Each domain's columns and labels. Those of two classes are booleans."""
    about = index(folder).loc[name]
    types = {"domain": str, about.label: str if about.positive else float}
    gaps = {"keep_default_na": False, "na_values": ["", "NA", "?"]}
    table = pd.read_csv(folder / f"{name}.csv.gz", dtype=types, low_memory=False, **gaps)
    labels, domains = table.pop(about.label).to_numpy(), table.pop("domain").to_numpy()
    labels = labels == about.positive if about.positive else labels
    source, target = (domains == domain for domain in pair.split(">"))
    table = table[table[source].dropna(axis=1, how="all").columns]
    xs, xt = (table[rows].reset_index(drop=True) for rows in (source, target))
    return xs, labels[source], xt, labels[target]


def baselines(
    xs: pd.DataFrame, ys: np.ndarray, xt: pd.DataFrame, peers: bool
) -> dict[str, np.ndarray]:
    """scikit-learn's default boosted trees, a linear model, and as "plain" their mean.

    The ``peers`` are skada's adapters, before the linear model.
    """
    numbers, binary = list(xs.select_dtypes("number")), ys.dtype == bool
    words = [name for name in xs if name not in numbers]
    codes = preprocessing.OrdinalEncoder(
        handle_unknown="use_encoded_value", unknown_value=np.nan, max_categories=200
    )
    one_hot = preprocessing.OneHotEncoder(
        handle_unknown="ignore", min_frequency=5, sparse_output=False
    )
    scaled = make_pipeline(SimpleImputer(strategy="median"), preprocessing.StandardScaler())
    kind = getattr(ensemble, "HistGradientBoosting" + ("Classifier" if binary else "Regressor"))
    marked = list(range(len(words))) or None
    models = (
        make_pipeline(
            make_column_transformer((codes, words), ("passthrough", numbers)),
            kind(categorical_features=marked, random_state=0, early_stopping=True),
        ),
        make_pipeline(
            make_column_transformer((one_hot, words), (scaled, numbers)),
            linear_model.LogisticRegression(max_iter=500) if binary else linear_model.RidgeCV(),
        ),
    )
    trees, linear = (said(model.fit(xs, ys), xt, binary) for model in models)
    found = {"plain": (trees + linear) / 2, "trees": trees, "linear": linear}
    for name in ("CORAL", "LinearOTMapping", "SubspaceAlignment") if peers else ():
        import skada

        source, target = (models[1][0].transform(x) for x in (xs, xt))
        size = {"n_components": min(*source.shape, len(target))} if "Subspace" in name else {}
        size |= {"reg": 1e-3} if "OT" in name else {}  # With less, one-hot columns break it.
        domains = np.repeat([1, -2], [len(xs), len(xt)])
        adapter = getattr(skada, f"{name}Adapter")(**size)
        try:
            moved = adapter.fit_transform(np.vstack([source, target]), sample_domain=domains).real
            model = clone(models[1][1]).fit(moved[: len(xs)], ys)
            found[f"skada {name}"] = said(model, moved[len(xs) :], binary)
        except ValueError as error:  # A singular covariance can break its matrix roots.
            print(f"skada's {name} failed, and counts as not adapting: {error}", file=sys.stderr)
            found[f"skada {name}"] = linear
    return found


def said(model: Any, rows: pd.DataFrame, binary: bool) -> np.ndarray:
    return model.predict_proba(rows)[:, 1] if binary else model.predict(rows)


def ours(task: Task, answers: dict | None, seed: int, estimator: bool) -> np.ndarray:
    xs, ys, xt, _ = task
    binary = ys.dtype == bool
    if estimator:
        model: Any = (AdaptiveClassifier if binary else AdaptiveRegressor)(random_state=seed)
        return said(model.fit(xs, ys, X_target=xt, y_target=answers), xt, binary)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    with tempfile.TemporaryDirectory() as folder:
        model = (
            from_config(
                *["regression"] * (not binary),
                data={"source": (xs, ys), "target": xt, "target_labels": answers},
                trainer=quiet | {"default_root_dir": folder, "devices": 1},
                seed_everything=seed,
                pictures=False,
            )
            .fit()
            .model
        )
    found = model.predict(xt)
    return (found.probabilities[:, 1] if binary else found.predictions[:, 0]).numpy()


def scores(found: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    if truth.dtype != bool:
        return {"mae": float(np.abs(found - truth).mean())}
    return {
        "auroc": 100 * metrics.roc_auc_score(truth, found),
        "ap": 100 * metrics.average_precision_score(truth, found),
        "log_loss": metrics.log_loss(truth, found.clip(1e-4, 1 - 1e-4)),
    }


def run(job: tuple[Any, str, str, int, float]) -> dict[str, Any]:
    options, name, pair, seed, stack_fit.PULL = job
    method = "estimator" if options.estimator else "fit"
    parts = name, pair.replace(">", "-"), method, options.labels, stack_fit.PULL, seed
    if not (path := options.output / f"{'_'.join(map(str, parts))}.json").exists():
        warnings.simplefilter("ignore")
        logging.disable(logging.INFO)
        xs, ys, xt, yt = task = load(options.folder, name, pair)
        order = np.random.default_rng(seed).permutation(len(xt))
        given, rest = np.split(order, [options.labels])
        start = time.perf_counter()
        found = ours(task, {int(n): yt[n] for n in given} or None, seed, options.estimator)
        result = {"seconds": time.perf_counter() - start} | scores(found[rest], yt[rest])
        for other, found in baselines(xs, ys, xt, options.peers).items():
            result |= {f"{other}_{key}": x for key, x in scores(found[rest], yt[rest]).items()}
        write_json(path, result)
    return {"table": name, "pair": pair, "pull": stack_fit.PULL} | json.loads(path.read_text())


def report(runs: pd.DataFrame, by_task: bool) -> None:
    """Each pair's figure is its mean over the seeds."""
    means = runs.groupby(["pull", "table", "pair"]).mean()
    leads = {name: means[name] - means[f"plain_{name}"] for name in ("auroc", "ap")}
    ratios = {name: np.log(means[name] / means[f"plain_{name}"]) for name in ("log_loss", "mae")}
    every = pd.DataFrame(leads | ratios).reset_index()
    costs = every.assign(cost=every.log_loss.fillna(every.mae))
    best = {
        n: costs[costs.table != n].groupby("pull").cost.mean().idxmin() for n in set(runs.table)
    }
    pairs = every[every.pull == every.table.map(best)]
    if by_task:
        shown = pairs.assign(log_loss=np.exp(pairs.log_loss), mae=np.exp(pairs.mae))
        print_table(list(shown), shown.round(2).astype(object).fillna("").map(str).to_numpy())
    rows = [[f"{n} lead", f"{pairs[n].mean():+.2f}", f"{pairs[n].min():+.2f}"] for n in leads]
    for name in ratios:
        ends = np.exp([pairs[name].mean(), pairs[name].max()])
        rows.append([f"{name} ratio", *(f"{x:.3f}" for x in ends)])
    print_table([f"{len(pairs)} pairs, {runs.seconds.mean():.1f} s each", "mean", "worst"], rows)
    rows = []
    for start in (name.removesuffix("auroc") for name in means if name.endswith("auroc")):
        errors = np.exp(np.log(means[f"{start}mae"] / means["plain_mae"]).mean())
        figures = f"{means[f'{start}auroc'].mean():.1f}", f"{means[f'{start}log_loss'].mean():.3f}"
        rows.append([start[:-1] or "ours", *figures, f"{errors:.3f}"])
    print_table(["", "AUROC", "log loss", "MAE ratio"], rows)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--labels", type=int, default=0, help="random target labels to give, and not to score")
    add("--estimator", action="store_true", help="the scikit-learn estimators, and not a run")
    add("--peers", action="store_true", help="also skada's adapters: pip install skada==0.6.0")
    add("--pull", nargs="+", type=float, default=[stack_fit.PULL], help="of the stack's weights")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--jobs", type=int, default=os.cpu_count(), help="processes, of one thread each")
    add("--output", type=Path, default=Path("runs/tables"))
    add("--by_task", action="store_true", help="also print each pair")
    options = parser.parse_args()
    pairs = index(options.folder).pairs.str.split(";").explode().items()
    grid = itertools.product(options.seeds, options.pull, pairs)
    jobs = [(options, name, pair, seed, pull) for seed, pull, (name, pair) in grid]
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        report(pd.DataFrame(pool.map(run, jobs)), options.by_task)


if __name__ == "__main__":
    main()
