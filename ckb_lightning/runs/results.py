"""Collecting a benchmark's results into ``runs.csv`` and the Markdown table ``table.md``.

Each fit of a benchmark leaves a ``result.json`` with its source, target, method, grid point, seed,
status and scores. The CSV file has a row for each. The table has a row for each method and grid
point, and a column for each *task*, which here is a pair of a source and a target.

``val/score`` is the *label-free* score, which judges a classifier without the target's own labels.
The *published* figures are those of the CKB paper (Luo and Ren, 2021).
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.runs.published_results import PUBLISHED_TABLES, PublishedTable
from ckb_lightning.storage.csv_files import escape_formula
from ckb_lightning.storage.files import atomic_write

#: The version of the format of ``result.json`` and ``runs.csv``.
FORMAT_VERSION = 1
#: The hyperparameters that a benchmark may search over, with their symbols in a row's name.
_GRID_SYMBOLS = {"alignment_weight": "λ", "epsilon": "ε"}


class _Metric(NamedTuple):
    """A score that the table can show.

    Attributes:
        key: The score's name in a result.
        title: What the table's caption calls it.
        scale: The factor by which it is multiplied, which is 100 for a percentage.
        decimals: The number of digits after the point.
    """

    key: str
    title: str
    scale: int
    decimals: int


#: The table shows the first of these that any run has. All but the last need the target's labels.
_METRICS = (
    _Metric("test/accuracy", "Target accuracy in %", scale=100, decimals=1),
    _Metric("test/mae", "Target mean absolute error", scale=1, decimals=3),
    _Metric("val/score", "Label-free score", scale=1, decimals=3),
)


def write_tables(output: Path, benchmark: str | None) -> str:
    """Write ``runs.csv`` and ``table.md`` from every result so far, and return the table's text.

    Args:
        output: The benchmark's folder.
        benchmark: A data set such as ``"office31"`` whose published figures to show too, or None.
    """
    runs = pd.DataFrame(read_results(output))
    with atomic_write(output / "runs.csv") as path:
        runs.map(_escape_formula).to_csv(path, index=False)

    table = markdown_table(runs, benchmark)
    with atomic_write(output / "table.md") as path:
        path.write_text(table, encoding="utf-8")
    return table


def read_results(folder: Path) -> list[dict[str, Any]]:
    """Return the content of every ``result.json`` at any depth below a folder.

    Raises:
        InputError: If a file is damaged, or from a later release.
    """
    results = []
    for path in sorted(folder.rglob("result.json")):
        try:
            result = json.loads(path.read_text())
        except ValueError as error:
            raise InputError(f"{path} is damaged. Delete it, and that run is repeated.") from error
        if result["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} is from a later release. Upgrade ckb-lightning.")
        results.append(result)
    return results


def has_success(folder: Path) -> bool:
    """Return whether any fit below a folder has finished without an error."""
    return any(result["status"] == "ok" for result in read_results(folder))


def markdown_table(runs: pd.DataFrame, benchmark: str | None = None) -> str:
    """Return a table of methods by tasks, with each score as mean ± deviation over the seeds.

    Args:
        runs: A row for each fit, with the entries of its ``result.json`` as columns.
        benchmark: A data set such as ``"office31"`` whose published figures to show too, or None.
    """
    metrics = [metric for metric in _METRICS if metric.key in runs]
    if not metrics:
        return "No run has a score yet.\n"
    metric = metrics[0]

    runs = runs.assign(
        task=_task_names(runs),
        value=metric.scale * runs[metric.key],
        row=[_row_name(run) for _, run in runs.iterrows()],
    )
    columns = sorted(set(runs["task"]))
    if len(columns) > 1:
        columns.append("mean")
    rows = _measured_rows(runs, columns, metric.decimals)

    published = PUBLISHED_TABLES.get(benchmark or "")
    if published is not None:
        if "mean" in published.columns and "mean" not in columns:
            columns.append("mean")
        rows |= _published_rows(published, columns)

    return f"{_format_table(columns, rows)}\n{_caption(runs, metric, benchmark)}\n"


def _escape_formula(cell: object) -> object:
    """Mark a cell as text if a spreadsheet would otherwise run it as a formula."""
    if isinstance(cell, str):
        return escape_formula(cell)
    return cell


def _task_names(runs: pd.DataFrame) -> pd.Series:
    """Return "source → target" for each run.

    A domain goes by its file's stem. If two different paths share a stem, all go by whole paths.
    """
    paths = {*runs["source"], *runs["target"]}
    names = {path: Path(path).stem for path in paths}
    if len(set(names.values())) < len(paths):
        names = {path: path for path in paths}
    return runs["source"].map(names) + " → " + runs["target"].map(names)


def _row_name(run: pd.Series) -> str:
    """Return the table's row for a run: its method and any grid point, as in "ckb, λ 0.1"."""
    parts = [Path(run["method"]).stem]
    for name, symbol in _GRID_SYMBOLS.items():
        if pd.notna(run[name]):  # It is missing if the benchmark has no grid for it.
            parts.append(f"{symbol} {run[name]:g}")
    return ", ".join(parts)


def _measured_rows(runs: pd.DataFrame, columns: list[str], decimals: int) -> dict[str, list[str]]:
    """Return the cells of each row of our own results, by the row's name.

    A method with several grid points gets a further row. For each task and seed, that row takes the
    run with the best ``val/score``, so that the target's own labels have no say in the choice.
    """
    rows = {}
    for name, row_runs in runs.groupby("row"):
        rows[str(name)] = _format_cells(row_runs, columns, decimals)

    for method, method_runs in runs.groupby("method"):
        has_grid = method_runs["row"].nunique() > 1
        if has_grid and "val/score" in method_runs:
            scored_runs = method_runs.dropna(subset="val/score")
            best_indices = scored_runs.groupby(["task", "seed"])["val/score"].idxmax()
            best_runs = method_runs.loc[best_indices]
            rows[f"{method}, label-free choice"] = _format_cells(best_runs, columns, decimals)
    return rows


def _format_cells(runs: pd.DataFrame, columns: list[str], decimals: int) -> list[str]:
    """Return the cells of one row of the table, from that row's runs."""
    tasks = [column for column in columns if column != "mean"]
    # This has a line for each seed and a column for each task, with NaN where a score is missing.
    # ``reindex`` adds the tasks for which this row has no run at all.
    scores = runs.pivot_table(values="value", index="seed", columns="task", dropna=False)
    scores = scores.reindex(columns=tasks)
    # A seed counts in the mean only when all its tasks have finished.
    scores["mean"] = scores.mean(axis=1, skipna=False)

    seed_count = runs["seed"].nunique()
    return [_format_cell(scores[column].dropna(), seed_count, decimals) for column in columns]


def _format_cell(scores: pd.Series, seed_count: int, decimals: int) -> str:
    """Return the mean ± sample deviation of the seeds' scores, and say if some seeds have none."""
    if scores.empty:
        return "no result"
    text = f"{scores.mean():.{decimals}f}"
    if len(scores) > 1:
        text += f" ± {scores.std():.{decimals}f}"
    if len(scores) < seed_count:
        text += f" ({len(scores)} of {seed_count} seeds)"
    return text


def _published_rows(published: PublishedTable, columns: list[str]) -> dict[str, list[str]]:
    """Return the cells of each row of published figures, with blanks where the paper has none."""
    rows = {}
    for method, accuracies in published.accuracies.items():
        by_column = dict(zip(published.columns, accuracies, strict=True))
        rows[f"{method}, published"] = [str(by_column.get(column, "")) for column in columns]
    return rows


def _format_table(columns: list[str], rows: dict[str, list[str]]) -> str:
    """Return a Markdown table. The baseline ``source_only`` comes first, and the rest by name."""
    header = ["method", *columns]
    alignments = ["---"] + ["---:"] * len(columns)
    lines = [header, alignments]

    for name in sorted(rows, key=lambda name: (not name.startswith("source_only"), name)):
        # Our results on a single task have no cell under the published mean.
        blanks = [""] * (len(columns) - len(rows[name]))
        lines.append([name, *rows[name], *blanks])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _caption(runs: pd.DataFrame, metric: _Metric, benchmark: str | None) -> str:
    """Return the sentences below the table, which say what its figures are."""
    seeds = ", ".join(str(seed) for seed in sorted(set(runs["seed"])))
    caption = f"{metric.title} at the last step; mean ± deviation over seeds {seeds}."
    if benchmark in PUBLISHED_TABLES:
        caption += " Published figures are for the paper's own backbone and all its tasks."
    if benchmark == "office31":
        caption += " They are for Refurbished Office-31, whose Amazon images are cleaner."
    return caption
