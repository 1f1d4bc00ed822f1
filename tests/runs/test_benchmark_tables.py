"""A benchmark's tables: scores, paired differences, published figures, Markdown and LaTeX."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ckb_lightning.data.benchmarks import BENCHMARKS
from ckb_lightning.runs.paired_differences import paired_difference
from ckb_lightning.runs.published_results import PUBLISHED_RESULTS
from ckb_lightning.runs.result_tables import make_tables
from ckb_lightning.runs.results import Result, result_header
from ckb_lightning.runs.table_formats import Table
from ckb_lightning.runs.variants import LAMBDA_KEY, Variant


def result(variant, accuracy, seed=0, task=("a", "b"), score=None):
    entries = result_header(variant, "key", task, seed)
    return Result(Path(), entries | {"status": "ok", "test/accuracy": accuracy, "val/score": score})


def test_a_table_gives_mean_deviation_and_the_label_free_choice():
    runs = [(1, 0, 0.9, 0.5), (1, 1, 0.8, 0.5), (9, 0, 0.5, 0.6), (9, 1, None, None)]
    results = [
        result(Variant("ckb", varied=((LAMBDA_KEY, str(weight)),)), accuracy, seed, score=score)
        for weight, seed, accuracy, score in runs
    ]
    assert make_tables(results)[0].rows == [
        ["ckb, λ 1", "85.0 ± 7.1"],
        ["ckb, λ 9", "50.0 (1 of 2 seeds)"],
        ["ckb, label-free choice", "65.0 ± 21.2"],
    ]


def test_differences_are_from_source_only_and_pair_runs_by_seed():
    results = [result(Variant("ckb"), value, seed) for seed, value in enumerate([0.52, 0.94])]
    results += [result(Variant("source_only"), 0.9, 1), result(Variant("source_only"), 0.5, 0)]
    differences = make_tables(results)[1]
    assert differences.header[1] == "minus source_only"
    assert differences.rows == [["ckb", "+3.0", "[-9.7, +15.7]", "", "2 of 2"]]


@pytest.mark.parametrize("seed", range(3))
def test_the_intervals_are_those_of_a_paired_t_test(seed):
    scores, baseline = np.random.default_rng(seed).normal(size=(2, 4, 6))
    difference = paired_difference(pd.DataFrame(scores), pd.DataFrame(baseline))
    for interval, other_axis in [(difference.over_seeds, 1), (difference.over_tasks, 0)]:
        test = stats.ttest_rel(scores.mean(other_axis), baseline.mean(other_axis))
        assert interval == pytest.approx(tuple(test.confidence_interval(0.95)))


def test_a_seed_that_lacks_a_task_is_left_out_of_a_difference():
    scores = pd.DataFrame([[1, 3, np.nan], [50, np.nan, np.nan]])
    difference = paired_difference(scores, pd.DataFrame(np.zeros((2, 3))))
    assert (difference.mean, difference.pairs, difference.over_seeds) == (2, 2, None)


@pytest.mark.parametrize("benchmark", PUBLISHED_RESULTS)
def test_published_figures_are_for_the_benchmarks_tasks_and_give_the_published_mean(benchmark):
    published = PUBLISHED_RESULTS[benchmark]
    assert set(published.tasks) == {" → ".join(task) for task in BENCHMARKS[benchmark].tasks}
    means = {"ckb_mmd": 93.1, "ckb": 93.3} if "31" in benchmark else published.means
    for method in means.keys() & published.accuracies.keys():
        assert np.mean(published.accuracies[method]) == pytest.approx(means[method], abs=0.051)


@pytest.mark.parametrize(
    ("benchmark", "tasks", "expected"),
    [
        ("office_home", [("art", "clipart"), ("real_world", "art")], ["54.2", "72.6", "63.4"]),
        ("imageclef", [("i", "p"), ("p", "c")], ["80.7", "96.7", "88.7"]),
        ("office10", [("dslr", "caltech")], ["83.4"]),
    ],
)
def test_the_published_row_has_the_tasks_that_were_run_and_their_mean(benchmark, tasks, expected):
    results = [result(Variant("ckb"), 0.5, task=task) for task in tasks]
    assert make_tables(results, benchmark)[0].rows[-1] == ["ckb_mmd, published", *expected]


def test_names_stay_text_in_markdown_and_latex():
    table = Table(["method", "a → b"], [["<b>a|b</b> 5% _x_ \\input{y}", "-1.0 ± 2"]], "λ_a")
    markdown_row = r"| \<b\>a\|b\</b\> 5% \_x\_ \\input{y} | -1.0 ± 2 |"
    assert table.as_markdown().splitlines()[2] == markdown_row

    latex = table.as_latex()
    assert r"5\% \_x\_ \textbackslash{}input\{y\} & $-$1.0 $\pm$ 2 \\" in latex
    assert latex.isascii()
