"""Compare default fits on raw tables with scikit-learn models that do not adapt.

Usage: python benchmarks/tables.py FOLDER [--labels 100] [--estimator] [--peers] [--by_task]

FOLDER holds index.csv (name, label, positive, pairs) and NAME.csv.gz with a column "domain". The
baseline, which the results call "plain", is the mean of boosted trees and a linear model. Run the
script again to resume.

A fit on a table averages boosted trees and linear models, called the stack. --pull sets how
strongly their weights are drawn towards equal ones, counted in rows. With several values, each
table is compared with the baseline at the pull that is best on the other tables.
"""

import itertools
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from common.domains import LabelledDomain
from common.fits import fit_on_one_device, predict_probabilities, predict_values
from common.markdown import print_table
from common.peer_libraries import skada_domains
from common.pool import add_pool_arguments, load_or_measure, run_jobs
from common.raw_tables import TableShift, list_shifts, load_shift
from sklearn.base import BaseEstimator, clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

from ckb_lightning import AdaptiveClassifier, AdaptiveRegressor
from ckb_lightning.labelling import stack_fit

#: The scores on which higher is better. Ours is reported as a lead over the baseline's, in points.
LEAD_SCORES = ("auroc", "ap")
#: The scores on which lower is better. Ours is reported as a ratio to the baseline's.
RATIO_SCORES = ("log_loss", "mae")
#: The log loss takes a probability to be at least this far from 0 and from 1.
PROBABILITY_MARGIN = 1e-4

#: The most categories that the trees tell apart in one column.
MAX_TREE_CATEGORIES = 200
#: The linear model pools the categories that have fewer rows than this.
MIN_CATEGORY_ROWS = 5
#: The most iterations that logistic regression takes.
LOGISTIC_ITERATIONS = 500
#: The adapters of skada that ``--peers`` puts before the linear model.
SKADA_ADAPTERS = ("CORAL", "LinearOTMapping", "SubspaceAlignment")
#: The regularisation of skada's linear optimal transport. With less, one-hot columns break it.
LINEAR_OT_REGULARISATION = 1e-3

TableDomain = LabelledDomain[pd.DataFrame]


class Job(NamedTuple):
    """One fit on one pair of domains, with one value of ``--pull``."""

    seed: int
    pull: float
    shift: TableShift


def main() -> None:
    options = parse_arguments()
    grid = itertools.product(options.seeds, options.pull, list_shifts(options.folder))
    jobs = [Job(seed, pull, shift) for seed, pull, shift in grid]
    results = run_jobs(partial(run_job, options), jobs, options.jobs)
    print_report(results, options.by_task)


def parse_arguments() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--labels", type=int, default=0, help="random target labels to give, and not to score"
    )
    parser.add_argument(
        "--estimator", action="store_true", help="the scikit-learn estimators, and not a run"
    )
    parser.add_argument(
        "--peers", action="store_true", help="also skada's adapters: pip install skada==0.6.0"
    )
    parser.add_argument(
        "--pull",
        nargs="+",
        type=float,
        default=[stack_fit.EQUAL_WEIGHT_PRIOR],
        help="of the stack's weights",
    )
    add_pool_arguments(parser, output="runs/tables")
    parser.add_argument("--by_task", action="store_true", help="also print each pair")
    return parser.parse_args()


def run_job(options: Namespace, job: Job) -> dict[str, object]:
    """Return a job's row of the results, from its file if an earlier run wrote one."""
    method = "estimator" if options.estimator else "fit"
    file_name = f"{job.shift.file_stem}_{method}_{options.labels}_{job.pull}_{job.seed}.json"
    figures = load_or_measure(options.output / file_name, partial(measure, options, job))
    return {"table": job.shift.table, "pair": job.shift.pair, "pull": job.pull, **figures}


def measure(options: Namespace, job: Job) -> dict[str, float]:
    """Return our time and scores, and each baseline's scores under keys such as ``trees_auroc``.

    The target rows whose labels we are given count in nobody's scores.
    """
    # The pull is not a setting of a fit, so this process changes the package's constant.
    stack_fit.EQUAL_WEIGHT_PRIOR = job.pull

    source, target = load_shift(options.folder, job.shift)
    shuffled_rows = np.random.default_rng(job.seed).permutation(target.n_rows)
    labelled_rows, scored_rows = np.split(shuffled_rows, [options.labels])
    given_labels = {int(row): target.labels[row] for row in labelled_rows}
    scored_labels = target.labels[scored_rows]

    predict = predict_with_estimator if options.estimator else predict_with_run
    start = time.perf_counter()
    predictions = predict(source, target.inputs, given_labels or None, job.seed)
    figures = {"seconds": time.perf_counter() - start}
    figures |= score(predictions[scored_rows], scored_labels)

    baselines = predict_with_baselines(source, target.inputs, options.peers)
    for baseline, predictions in baselines.items():
        for name, value in score(predictions[scored_rows], scored_labels).items():
            figures[f"{baseline}_{name}"] = value
    return figures


def score(predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Score the positive class's probabilities against bools, or values against values.

    The AUROC and the average precision, ``ap``, are in %.
    """
    if labels.dtype == bool:
        clipped = predictions.clip(PROBABILITY_MARGIN, 1 - PROBABILITY_MARGIN)
        return {
            "auroc": 100 * roc_auc_score(labels, predictions),
            "ap": 100 * average_precision_score(labels, predictions),
            "log_loss": log_loss(labels, clipped),
        }
    errors = np.abs(predictions - labels)
    return {"mae": float(errors.mean())}


# The models. For each target row they predict the positive class's probability, or the value.


def predict_with_run(
    source: TableDomain, target: pd.DataFrame, target_labels: dict[int, float] | None, seed: int
) -> np.ndarray:
    """Predict the target as ``ckb fit`` does, given any of its labels by their row numbers."""
    configs = [] if source.is_classification else ["regression"]  # A shipped config sets the task.
    data = {"source": source, "target": target, "target_labels": target_labels}
    with tempfile.TemporaryDirectory() as folder:
        run = fit_on_one_device(*configs, folder=folder, seed=seed, data=data)

    if source.is_classification:
        return predict_probabilities(run, target)[:, 1].numpy()  # The classes are False and True.
    return predict_values(run, target)


def predict_with_estimator(
    source: TableDomain, target: pd.DataFrame, target_labels: dict[int, float] | None, seed: int
) -> np.ndarray:
    """Predict the target with the package's scikit-learn estimator."""
    estimator_class = AdaptiveClassifier if source.is_classification else AdaptiveRegressor
    model = estimator_class(random_state=seed)
    model.fit(source.inputs, source.labels, X_target=target, y_target=target_labels)
    return predict_rows(model, target, source.is_classification)


def predict_with_baselines(
    source: TableDomain, target: pd.DataFrame, with_peers: bool
) -> dict[str, np.ndarray]:
    """Return the predictions of trees, a linear model, their mean, and optionally skada's."""
    trees = build_trees(source).fit(source.inputs, source.labels)
    tree_predictions = predict_rows(trees, target, source.is_classification)
    linear = build_linear_model(source).fit(source.inputs, source.labels)
    linear_predictions = predict_rows(linear, target, source.is_classification)
    predictions = {
        "plain": (tree_predictions + linear_predictions) / 2,
        "trees": tree_predictions,
        "linear": linear_predictions,
    }
    if not with_peers:
        return predictions

    for name in SKADA_ADAPTERS:
        try:
            predictions[f"skada {name}"] = predict_with_skada(name, linear, source, target)
        except ValueError as error:  # A singular covariance can break its matrix roots.
            print(f"skada's {name} failed, and counts as not adapting: {error}", file=sys.stderr)
            predictions[f"skada {name}"] = linear_predictions
    return predictions


def build_trees(source: TableDomain) -> Pipeline:
    """Return scikit-learn's default boosted trees, which take text columns as categories."""
    text_columns, numeric_columns = split_columns(source.inputs)
    encoder = OrdinalEncoder(
        handle_unknown="use_encoded_value", unknown_value=np.nan, max_categories=MAX_TREE_CATEGORIES
    )
    preprocessor = make_column_transformer(
        (encoder, text_columns), ("passthrough", numeric_columns)
    )

    if source.is_classification:
        trees_class = HistGradientBoostingClassifier
    else:
        trees_class = HistGradientBoostingRegressor
    # The preprocessor puts the text columns first.
    categorical = list(range(len(text_columns))) or None
    trees = trees_class(categorical_features=categorical, random_state=0, early_stopping=True)
    return make_pipeline(preprocessor, trees)


def build_linear_model(source: TableDomain) -> Pipeline:
    """Return logistic or ridge regression on one-hot categories and standardised numbers."""
    text_columns, numeric_columns = split_columns(source.inputs)
    encoder = OneHotEncoder(
        handle_unknown="ignore", min_frequency=MIN_CATEGORY_ROWS, sparse_output=False
    )
    scaler = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    preprocessor = make_column_transformer((encoder, text_columns), (scaler, numeric_columns))

    if source.is_classification:
        return make_pipeline(preprocessor, LogisticRegression(max_iter=LOGISTIC_ITERATIONS))
    return make_pipeline(preprocessor, RidgeCV())


def predict_with_skada(
    name: str, linear: Pipeline, source: TableDomain, target: pd.DataFrame
) -> np.ndarray:
    """Put one of skada's adapters between the two steps of the fitted linear model, and refit."""
    import skada

    preprocessor, linear_model = linear
    source_features = preprocessor.transform(source.inputs)
    target_features = preprocessor.transform(target)

    arguments: dict[str, float] = {}
    if name == "SubspaceAlignment":
        arguments["n_components"] = min(*source_features.shape, len(target_features))
    elif name == "LinearOTMapping":
        arguments["reg"] = LINEAR_OT_REGULARISATION
    adapter = getattr(skada, f"{name}Adapter")(**arguments)

    features = np.vstack([source_features, target_features])
    domains = skada_domains(source.n_rows, len(target))
    adapted = adapter.fit_transform(features, sample_domain=domains).real
    adapted_source, adapted_target = np.split(adapted, [source.n_rows])

    model = clone(linear_model).fit(adapted_source, source.labels)
    return predict_rows(model, adapted_target, source.is_classification)


def split_columns(table: pd.DataFrame) -> tuple[list[str], list[str]]:
    """Return the names of a table's text columns, and those of its numeric columns."""
    numeric_columns = list(table.select_dtypes("number"))
    text_columns = [name for name in table if name not in numeric_columns]
    return text_columns, numeric_columns


def predict_rows(
    model: BaseEstimator, rows: pd.DataFrame | np.ndarray, is_classification: bool
) -> np.ndarray:
    """Return a fitted estimator's probability of the positive class, or its value, for each row."""
    if is_classification:
        return model.predict_proba(rows)[:, 1]
    return model.predict(rows)


# The report


def print_report(results: pd.DataFrame, by_task: bool) -> None:
    """Print how we compare with the baseline, and then every model's own scores.

    A pair's figure is its mean over the seeds.
    """
    means = results.groupby(["pull", "table", "pair"]).mean()
    comparison = keep_held_out_pull(compare_with_baseline(means))
    if by_task:
        print_each_pair(comparison)
    print_mean_and_worst(comparison, results.seconds.mean())
    print_each_model(means)


def compare_with_baseline(means: pd.DataFrame) -> pd.DataFrame:
    """Return our lead or our log ratio in each score, with a row for each pull and pair."""
    columns = {}
    for name in LEAD_SCORES:
        columns[name] = means[name] - means[f"plain_{name}"]
    for name in RATIO_SCORES:
        columns[name] = np.log(means[name] / means[f"plain_{name}"])
    return pd.DataFrame(columns).reset_index()


def keep_held_out_pull(comparison: pd.DataFrame) -> pd.DataFrame:
    """Keep, for each table, the rows of the pull that has the lowest loss on the other tables."""
    # A pair has either a log loss or a mean absolute error.
    losses = comparison.assign(loss=comparison.log_loss.fillna(comparison.mae))
    best_pulls = {}
    for table in set(comparison.table):
        other_tables = losses[losses.table != table]
        best_pulls[table] = other_tables.groupby("pull").loss.mean().idxmin()
    return comparison[comparison.pull == comparison.table.map(best_pulls)]


def print_each_pair(comparison: pd.DataFrame) -> None:
    with_ratios = comparison.assign(
        log_loss=np.exp(comparison.log_loss), mae=np.exp(comparison.mae)
    )
    cells = with_ratios.round(2).astype(object).fillna("").map(str)
    print_table(list(cells), cells.to_numpy())


def print_mean_and_worst(comparison: pd.DataFrame, seconds: float) -> None:
    """Print the mean and the worst of our leads and ratios. A ratio's mean is geometric."""
    rows = []
    for name in LEAD_SCORES:
        leads = comparison[name]
        rows.append([f"{name} lead", f"{leads.mean():+.2f}", f"{leads.min():+.2f}"])
    for name in RATIO_SCORES:
        mean_ratio = np.exp(comparison[name].mean())
        worst_ratio = np.exp(comparison[name].max())
        rows.append([f"{name} ratio", f"{mean_ratio:.3f}", f"{worst_ratio:.3f}"])
    print_table([f"{len(comparison)} pairs, {seconds:.1f} s each", "mean", "worst"], rows)


def print_each_model(means: pd.DataFrame) -> None:
    """Print each model's mean AUROC and log loss, and its error relative to the baseline's.

    With several values of ``--pull``, ours is the mean over all of them.
    """
    # A baseline's columns start with its name, as in "trees_auroc". Ours have no prefix.
    prefixes = [column.removesuffix("auroc") for column in means if column.endswith("auroc")]
    rows = []
    for prefix in prefixes:
        model = prefix.removesuffix("_") or "ours"
        auroc = means[f"{prefix}auroc"].mean()
        loss = means[f"{prefix}log_loss"].mean()
        error_ratios = means[f"{prefix}mae"] / means["plain_mae"]
        geometric_mean = np.exp(np.log(error_ratios).mean())
        rows.append([model, f"{auroc:.1f}", f"{loss:.3f}", f"{geometric_mean:.3f}"])
    print_table(["", "AUROC", "log loss", "MAE ratio"], rows)


if __name__ == "__main__":
    main()
