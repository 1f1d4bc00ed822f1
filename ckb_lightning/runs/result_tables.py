"""A benchmark's two tables: each variant's scores, and its difference from a baseline.

A *variant* is a method with its settings, and has a row. A *task* is a pair of a source and a
target, and has a column. ``val/score`` is the *label-free* score, which judges a classifier without
the target's own labels. The *published* figures are those of the CKB paper (Luo and Ren, 2021).
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ckb_lightning.runs.paired_differences import CONFIDENCE, Interval, paired_difference
from ckb_lightning.runs.published_results import PUBLISHED_RESULTS
from ckb_lightning.runs.results import Result
from ckb_lightning.runs.table_formats import Table
from ckb_lightning.runs.variants import Variant, labels_of

#: The method that the others are compared with by default, and whose row comes first.
DEFAULT_BASELINE = "source_only"
#: This follows a method's label in the row that chooses among its varied settings.
LABEL_FREE_SUFFIX = ", label-free choice"


class _Metric(NamedTuple):
    """A score that the tables can show.

    Attributes:
        key: The score's name in a result.
        title: What a caption calls it.
        scale: The factor by which it is multiplied, which is 100 for a percentage.
        decimals: The number of digits after the point.
        is_error: Whether a lower score is the better one.
    """

    key: str
    title: str
    scale: int
    decimals: int
    is_error: bool = False


#: The tables show the first of these that any run has. All but the last need the target's labels.
_METRICS = (
    _Metric("test/accuracy", "Target accuracy in %", scale=100, decimals=1),
    _Metric("test/mae", "Target mean absolute error", scale=1, decimals=3, is_error=True),
    _Metric("val/score", "Label-free score", scale=1, decimals=3),
)


def make_tables(
    results: Sequence[Result], benchmark: str | None = None, baseline: str | None = None
) -> list[Table]:
    """Return the table of scores and, with several rows, that of differences.

    There is no table until a run has a score.

    Args:
        results: Every result of the benchmark. Only the current ones are shown.
        benchmark: A data set such as ``"office31"`` whose published figures to show too, or None.
        baseline: The row that the others are compared with. By default it is the first.
    """
    current = [result for result in results if result.is_current]
    runs = pd.DataFrame([result.entries for result in current])
    metrics = [metric for metric in _METRICS if metric.key in runs]
    if not metrics:
        return []
    metric = metrics[0]

    runs["task"] = _task_names(runs)
    runs["value"] = metric.scale * runs[metric.key]
    scores = _scores_by_row(runs, variants=[result.variant for result in current])

    superseded_count = sum(result.has_succeeded and not result.is_current for result in results)
    tables = [_table_of_scores(scores, metric, benchmark, superseded_count)]
    baseline_row = find_row(scores, baseline)
    if len(scores) > 1 and baseline_row is not None:
        tables.append(_table_of_differences(scores, metric, baseline_row))
    return tables


def find_row(labels: Iterable[str], name: str | None) -> str | None:
    """Return the row with that label, or else the method's first row. None stands for any method.

    Example:
        >>> find_row(["source_only", "ckb, λ 0.1", "ckb, λ 1"], "ckb")
        'ckb, λ 0.1'
    """
    labels = list(labels)
    if name in labels:
        return name
    for label in labels:
        if name is None or label.startswith(f"{name}, "):
            return label
    return None


# From runs to rows


def _task_names(runs: pd.DataFrame) -> pd.Series:
    """Return "source → target" for each run.

    A domain goes by its file's stem. If two different paths share a stem, all go by whole paths.
    """
    paths = {*runs["source"], *runs["target"]}
    names = {path: Path(path).stem for path in paths}
    if len(set(names.values())) < len(paths):
        names = {path: path for path in paths}
    return runs["source"].map(names) + " → " + runs["target"].map(names)


def _scores_by_row(runs: pd.DataFrame, variants: list[Variant]) -> dict[str, pd.DataFrame]:
    """Return each row's scores as (seeds, tasks) by its label, in the order of the table.

    A method with varied settings gets a further row. For each task and seed, that row takes the run
    with the best ``val/score``, so that the target's own labels have no say in the choice.

    Args:
        runs: A row for each fit.
        variants: The variant of each fit.
    """
    methods = {variant.without_varied for variant in variants}
    labels = labels_of([*variants, *methods])
    runs = runs.assign(row=[labels[variant] for variant in variants])

    scores = {}
    for method in sorted(methods, key=lambda method: _method_order(labels[method])):
        own_variants = {variant for variant in variants if variant.without_varied == method}
        own_labels = [labels[variant] for variant in sorted(own_variants, key=_value_order)]
        for label in own_labels:
            scores[label] = _by_seed_and_task(runs[runs["row"] == label], runs)

        if len(own_labels) > 1 and "val/score" in runs:
            candidates = runs[runs["row"].isin(own_labels)].dropna(subset="val/score")
            chosen = candidates.groupby(["task", "seed"])["val/score"].idxmax()
            label = labels[method] + LABEL_FREE_SUFFIX
            scores[label] = _by_seed_and_task(runs.loc[chosen], runs)
    return scores


def _method_order(label: str) -> tuple[bool, str]:
    return label != DEFAULT_BASELINE, label


def _value_order(variant: Variant) -> list[tuple[str, float, str]]:
    """Return what sorts a method's variants: numbers by size, and any other values by name."""
    order = []
    for key, value in variant.varied:
        number = pd.to_numeric(value, errors="coerce")
        order.append((key, 0.0 if pd.isna(number) else float(number), value))
    return order


def _by_seed_and_task(row_runs: pd.DataFrame, all_runs: pd.DataFrame) -> pd.DataFrame:
    """Return one row's scores, with NaN for a run that failed or that only other rows have."""
    scores = row_runs.pivot_table(values="value", index="seed", columns="task", dropna=False)
    seeds = sorted(set(all_runs["seed"]))
    tasks = sorted(set(all_runs["task"]))
    return scores.reindex(index=seeds, columns=tasks)


# The table of scores


def _table_of_scores(
    scores: dict[str, pd.DataFrame], metric: _Metric, benchmark: str | None, superseded_count: int
) -> Table:
    """Return a table of variants by tasks, with each score as mean ± deviation over the seeds."""
    any_scores = next(iter(scores.values()))  # Every row has the same seeds and tasks.
    tasks = list(any_scores.columns)
    has_mean = len(tasks) > 1

    rows = []
    for label, row_scores in scores.items():
        columns = [row_scores[task] for task in tasks]
        if has_mean:  # A seed counts in the mean only when all its tasks have finished.
            columns.append(row_scores.mean(axis="columns", skipna=False))
        rows.append([label, *(_format_scores(column, metric.decimals) for column in columns)])

    seed_list = ", ".join(str(seed) for seed in any_scores.index)
    over_seeds = f"; mean ± standard deviation over seeds {seed_list}"
    if len(any_scores) == 1:
        over_seeds = f", with seed {seed_list}"
    sentences = [f"{metric.title} at the last step{over_seeds}."]
    if superseded_count:
        sentences.append(f"{superseded_count} runs with earlier settings are only in runs.csv.")

    published = PUBLISHED_RESULTS.get(benchmark or "")
    if published is not None and metric.key == "test/accuracy":
        rows += published.rows(tasks, has_mean)
        sentences.append(published.caption())

    header = ["method", *tasks]
    if has_mean:
        header.append("mean")
    return Table(header, rows, caption=" ".join(sentences))


def _format_scores(scores_by_seed: pd.Series, decimals: int) -> str:
    """Return the mean ± sample deviation of the seeds' scores, and say if some seeds have none."""
    scores = scores_by_seed.dropna()
    if scores.empty:
        return "no result"
    text = f"{scores.mean():.{decimals}f}"
    if len(scores) > 1:
        text += f" ± {scores.std():.{decimals}f}"
    if len(scores) < len(scores_by_seed):
        text += f" ({len(scores)} of {len(scores_by_seed)} seeds)"
    return text


# The table of differences


def _table_of_differences(scores: dict[str, pd.DataFrame], metric: _Metric, baseline: str) -> Table:
    """Return each row's mean difference from the baseline's row, with its intervals."""
    rows = []
    for label, row_scores in scores.items():
        if label == baseline:
            continue
        difference = paired_difference(row_scores, scores[baseline])
        if difference is None:
            rows.append([label, "no pair", "", "", ""])
            continue
        better_count = difference.lower if metric.is_error else difference.higher
        rows.append(
            [
                label,
                f"{difference.mean:+z.{metric.decimals}f}",
                _format_interval(difference.over_seeds, metric.decimals),
                _format_interval(difference.over_tasks, metric.decimals),
                f"{better_count} of {difference.pairs}",
            ]
        )

    header = ["method", f"minus {baseline}", "over seeds", "over tasks", "pairs better"]
    caption = (
        f"{metric.title}, as the mean difference between runs with the same task and seed. The "
        f"{CONFIDENCE:.0%} interval over seeds is for these tasks, and that over tasks is for "
        "others like them. Each needs two or more."
    )
    return Table(header, rows, caption)


def _format_interval(interval: Interval | None, decimals: int) -> str:
    if interval is None:
        return ""
    low, high = interval
    return f"[{low:+z.{decimals}f}, {high:+z.{decimals}f}]"
