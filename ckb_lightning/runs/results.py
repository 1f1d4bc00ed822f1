"""A benchmark's results as a CSV of runs and a Markdown table."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.storage.files import as_text, replacing

FORMAT_VERSION = 1
_GRID = ["alignment_weight", "epsilon"]

# Accuracy in %, from Luo and Ren (CVPR 2021). Refurbished Office-31 is from the supplement, and
# the rest from secondary summaries of the paper.
_OFFICE_TASKS = [
    f"{s} → {t}"
    for s in ("amazon", "dslr", "webcam")
    for t in ("amazon", "dslr", "webcam")
    if s != t
]
_TABLE_1 = {
    "source_only": [79.2, 76.8, 73.5, 96.3, 74.1, 99.1, 83.2],
    "rsda_dann": [90.9, 91.8, 87.3, 98.8, 90.5, 99.9, 93.2],
    "rsda": [93.2, 92.2, 91.7, 99.1, 93.0, 100.0, 94.9],
    "symnets": [92.4, 91.0, 90.6, 98.0, 89.2, 99.8, 93.5],
    "can": [94.4, 92.8, 92.3, 98.5, 90.9, 99.7, 94.8],
    "ckb": [93.0, 92.3, 88.9, 99.3, 86.2, 100.0, 93.3],
    "ckb_mmd": [92.8, 91.8, 88.9, 99.3, 86.0, 100.0, 93.1],
}
_PUBLISHED: dict[str, tuple[list[str], dict[str, list[float]]]] = {
    "office31_refurbished": ([*_OFFICE_TASKS, "mean"], _TABLE_1),
    "office31": ([*_OFFICE_TASKS, "mean"], _TABLE_1),
    "office_home": (["mean"], {"ckb": [68.5], "ckb_mmd": [68.7]}),
    "imageclef": (["mean"], {"ckb": [90.2], "ckb_mmd": [89.7]}),
    "office10": (["mean"], {"ckb": [91.8], "ckb_mmd": [91.9]}),
    "digits": (["mnist → usps", "usps → mnist"], {"ckb": [96.3, 96.6], "ckb_mmd": [96.6, 96.3]}),
}


def read_results(folder: Path) -> list[dict[str, Any]]:
    results = []
    for path in sorted(folder.rglob("result.json")):
        try:
            results.append(json.loads(path.read_text()))
        except ValueError as error:
            raise InputError(f"{path} is damaged. Delete it, and that run is repeated.") from error
        if results[-1]["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} is from a later release. Upgrade ckb-lightning.")
    return results


def write_tables(output: Path, benchmark: str | None) -> str:
    """Write ``runs.csv`` and ``table.md`` from every result so far, and return the latter."""
    runs = pd.DataFrame(read_results(output))
    with replacing(output / "runs.csv") as path:
        runs.map(lambda cell: as_text(cell) if isinstance(cell, str) else cell).to_csv(
            path, index=False
        )
    text = markdown_table(runs, benchmark)
    with replacing(output / "table.md") as path:
        path.write_text(text, encoding="utf-8")
    return text


def markdown_table(runs: pd.DataFrame, benchmark: str | None = None) -> str:
    """Methods by tasks, as mean ± sample deviation over the seeds."""
    metric = next(
        (name for name in ("test/accuracy", "test/mae", "val/score") if name in runs), None
    )
    if metric is None:
        return "No run has a score yet.\n"
    scale, digits = (100, 1) if "accuracy" in metric else (1, 3)
    paths = sorted({*runs.source, *runs.target})
    short = {path: Path(path).stem for path in paths}
    names = short if len(set(short.values())) == len(paths) else {path: path for path in paths}
    runs = runs.assign(
        task=runs.source.map(names) + " → " + runs.target.map(names),
        value=scale * runs[metric],
        row=[_row_name(run) for _, run in runs.iterrows()],
    )
    columns = sorted(set(runs.task)) + ["mean"] * (runs.task.nunique() > 1)
    rows = {str(name): _cells(group, columns, digits) for name, group in runs.groupby("row")}
    for method, group in runs.groupby("method"):
        if group.row.nunique() > 1 and "val/score" in group:
            best = group.dropna(subset="val/score").groupby(["task", "seed"])["val/score"].idxmax()
            rows[f"{method}, label-free choice"] = _cells(group.loc[best], columns, digits)
    tasks, published = _PUBLISHED.get(benchmark or "", ([], {}))
    for method, figures in published.items():
        known = dict(zip(tasks, map(str, figures), strict=True))
        if "mean" in known and "mean" not in columns:
            columns.append("mean")
        rows[f"{method}, published"] = [known.get(column, "") for column in columns]
    order = sorted(rows, key=lambda name: (not name.startswith("source_only"), name))
    lines = [["method", *columns], ["---"] + ["---:"] * len(columns)]
    lines += [[name, *rows[name], *[""] * (len(columns) - len(rows[name]))] for name in order]
    seeds = ", ".join(map(str, sorted(set(runs.seed))))
    what = {"test/accuracy": "Target accuracy in %", "test/mae": "Target mean absolute error"}
    note = what.get(metric, "Label-free score")
    note += f" at the last step; mean ± deviation over seeds {seeds}."
    if published:
        note += " Published figures are for the paper's own backbone and all its tasks."
    if benchmark == "office31":
        note += " They are for Refurbished Office-31, whose Amazon images are cleaner."
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{note}\n"


def _row_name(run: pd.Series) -> str:
    grid = [
        f"{symbol} {run[name]:g}"
        for symbol, name in zip("λε", _GRID, strict=True)
        if pd.notna(run[name])
    ]
    return ", ".join([Path(run.method).stem, *grid])


def _cells(runs: pd.DataFrame, columns: list[str], digits: int) -> list[str]:
    """A seed counts in the mean only when all its tasks have finished."""
    tasks = [column for column in columns if column != "mean"]
    values = runs.pivot_table("value", "seed", "task", dropna=False).reindex(columns=tasks)
    values["mean"] = values.mean(axis=1, skipna=False)
    cells = []
    for column in columns:
        done = values[column].dropna()
        text = f"{done.mean():.{digits}f}" if len(done) else "no result"
        text += f" ± {done.std():.{digits}f}" if len(done) > 1 else ""
        partial = 0 < len(done) < runs.seed.nunique()
        cells.append(text + (f" ({len(done)} of {runs.seed.nunique()} seeds)" if partial else ""))
    return cells
