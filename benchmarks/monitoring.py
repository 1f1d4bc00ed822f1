"""Drift alarms, the naming of damaged columns, and the estimate, on raw tables.

Usage: python benchmarks/monitoring.py FOLDER [--seeds 0 1 2] [--speed]
FOLDER is as for tables.py. A fit gets half of a target, and the batches come from the other half,
or from all of it if that half is too small. Run it again to resume.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from argparse import ArgumentParser
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from measuring import print_table
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from tables import index, load

from ckb_lightning import from_config, monitor
from ckb_lightning.storage.files import write_json

_OTHER = "Alarms on 500 rows of another domain"


def fit(xs: pd.DataFrame, ys: np.ndarray, xt: pd.DataFrame, seed: int, folder: str) -> Any:
    trainer = {"enable_progress_bar": False, "default_root_dir": folder, "devices": 1}
    settings: dict[str, Any] = {"trainer": trainer, "seed_everything": seed, "pictures": False}
    data = {"source": (xs, ys), "target": xt}
    return from_config(*["regression"] * (ys.dtype != bool), data=data, **settings).fit()


def damaged(
    rows: pd.DataFrame, xs: pd.DataFrame, ys: np.ndarray, random: np.random.Generator
) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """The two numbers that go most with the source's label, each spoilt in three ways."""
    numbers = [x for x in xs.select_dtypes("number") if rows[x].nunique() > 5]
    ranked = xs[numbers].corrwith(pd.Series(ys, xs.index).astype(float), method="spearman").abs()
    for name in ranked.nlargest(2).index:
        other = random.choice([x for x in numbers if x != name])
        yield "rescaled", name, rows.assign(**{name: rows[name] * random.choice([0.001, 2.54, 12])})
        yield "blanked", name, rows.assign(**{name: np.nan})
        yield "swapped", name, rows.rename(columns={name: other, other: name})


def mean_confidence_error(
    xs: pd.DataFrame, ys: np.ndarray, xt: pd.DataFrame, yt: np.ndarray
) -> float:
    """NannyML's method: that of boosted trees that are calibrated on the source."""
    codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    words = list(xs.select_dtypes(exclude="number"))
    trees = HistGradientBoostingClassifier(random_state=0, early_stopping=True)
    model = make_pipeline(
        make_column_transformer((codes, words), remainder="passthrough"),
        CalibratedClassifierCV(trees, method="isotonic", cv=3),
    ).fit(xs, ys)
    return abs(model.predict_proba(xt).max(1).mean() - model.score(xt, yt))


def measure(folder: Path, name: str, pair: str, seed: int) -> dict[str, float]:
    xs, ys, xt, yt = load(folder, name, pair)
    random = np.random.default_rng(seed)
    seen, fresh = np.array_split(random.permutation(len(xt)), 2)
    with tempfile.TemporaryDirectory() as root:
        run = fit(xs, ys, xt.iloc[seen].reset_index(drop=True), seed, root)

    def draw(rows: pd.DataFrame, size: int) -> pd.DataFrame:
        return rows.sample(min(size, len(rows)), random_state=random)

    batches = []
    for size in (size for size in (200, 2000) if size <= len(xt)):
        pool = xt.iloc[fresh] if len(fresh) >= size else xt
        batches += [
            (f"Alarms on {size:,} rows of the target", "", draw(pool, size)) for _ in range(20)
        ]
    domains = set(index(folder).pairs[name].replace(";", ">").split(">"))
    for domain in sorted(domains - {pair.split(">")[1]}):
        rows, labels = load(folder, name, f"{pair.split('>')[0]}>{domain}")[2:]
        batches += [(_OTHER, "", draw(rows.assign(label=labels), 500)) for _ in range(5)]
    spoilt = damaged(draw(xt.iloc[fresh], 500), xs, ys, random)
    batches += [(f"A {how} column is named first or second", *rest) for how, *rest in spoilt]  # type: ignore[misc]
    table = pd.concat([x.assign(batch=n) for n, (*_, x) in enumerate(batches)], ignore_index=True)
    found = monitor(run.model, table, by="batch", label_column="label")["batches"]
    hits = [
        column in x["columns"][:2] if column else x["drift"]
        for (_, column, _), x in zip(batches, found, strict=True)
    ]
    result = pd.Series(hits, dtype=float).groupby([kind for kind, *_ in batches]).mean().to_dict()
    if ys.dtype == bool:
        estimate, said = run.summary["estimate"], run.model.predict(xt.iloc[seen]).probabilities
        truth = float(np.mean(said.argmax(1).numpy() == yt[seen]))
        later = pd.DataFrame(
            [x["estimate"] | {"truth": x["scores"]["accuracy"]} for x in found if x["scores"]]
        )
        result |= {
            "In another domain, the estimate's error": (later.accuracy - later.truth).abs().mean(),
            "There, the interval covers the truth": later.truth.between(
                later.low, later.high
            ).mean(),
            "The estimate's error": abs(estimate["accuracy"] - truth),
            "That of calibrated trees": mean_confidence_error(xs, ys, xt.iloc[seen], yt[seen]),
            "The interval covers the truth": float(estimate["low"] <= truth <= estimate["high"]),
            "The interval's width": estimate["high"] - estimate["low"],
        }
    else:
        errors = run.model.predict(xt.iloc[seen]).predictions.numpy()[:, 0] - yt[seen]
        ratio = (
            run.summary["estimated_mae"] / np.abs(errors).mean()
            if run.summary["estimated_mae"]
            else np.nan
        )
        result["In regression, the estimate's relative error"] = abs(ratio - 1)
    codes = {issue["code"] for issue in run.summary["issues"]}
    return result | {
        f"A fit says {x}": float(x in codes)
        for x in ("new_class", "other_units", "swapped_columns", "no_signal")
    }


def cached(job: tuple[Any, str, str, int]) -> dict[str, Any]:
    options, name, pair, seed = job
    if not (path := options.output / f"{name}_{pair.replace('>', '-')}_{seed}.json").exists():
        warnings.simplefilter("ignore")
        logging.disable(logging.INFO)
        write_json(path, measure(options.folder, name, pair, seed))
    return json.loads(path.read_text())


def speed(folder: Path) -> None:
    """Of whole commands, each in a process of its own."""
    xs, ys, xt, _ = load(folder, "flights_airport", "EWR>JFK")
    rows = []
    with tempfile.TemporaryDirectory() as root:
        checkpoint = fit(xs, ys, xt, 0, root).folder / "last.ckpt"
        for count in (250_000, 1_000_000):
            part = xt.sample(50_000, replace=True, random_state=0)
            for number in range(count // len(part)):
                part.assign(batch=number).to_csv(
                    f"{root}/{count}.csv", mode="a", index=False, header=not number
                )
            for command, *flags in (["predict"], ["monitor", "--by", "batch"]):
                flags += ["--ckpt_path", str(checkpoint), "--data.target", f"{root}/{count}.csv"]
                args = [sys.executable, "-m", "ckb_lightning", command, *flags]
                start = time.perf_counter()
                process = subprocess.Popen(args, cwd=root, stdout=subprocess.DEVNULL)
                peak = os.wait4(process.pid, 0)[2].ru_maxrss / 2**20
                rows.append(
                    [
                        f"`ckb {command}`",
                        f"{count:,}",
                        f"{time.perf_counter() - start:.0f}",
                        f"{peak:.2f}",
                    ]
                )
    print_table(["Command", "Rows", "Seconds", "Peak GiB"], rows)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--jobs", type=int, default=os.cpu_count(), help="processes, of one thread each")
    add("--output", type=Path, default=Path("runs/monitoring"))
    add("--speed", action="store_true", help="time a million rows instead")
    options = parser.parse_args()
    if options.speed:
        return speed(options.folder)
    pairs = list(index(options.folder).pairs.str.split(";").explode().items())
    jobs = [(options, name, pair, seed) for seed in options.seeds for name, pair in pairs]
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        runs = pd.DataFrame(pool.map(cached, jobs))
    print_table(
        ["", "%", "Fits"],
        ([name, f"{100 * x.mean():.1f}", str(x.count())] for name, x in runs.items()),
    )


if __name__ == "__main__":
    main()
