"""Leaks of the label are found at any width, and chance is not taken for one."""

import warnings

import numpy as np
import pytest
import scipy.sparse

from ckb_lightning import InputError
from ckb_lightning.core.tasks import task_named
from tests.readers.helpers import read_source, small_table

REGRESSION = task_named("regression")
FORMS = pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])


def wide_noise(rows=100, columns=3000):
    return np.random.default_rng(0).normal(size=(rows, columns)).astype(np.float32)


def test_a_code_for_the_class_is_found_beside_many_categories():
    random = np.random.default_rng(0)
    shops = {f"shop{i}": [f"s{n}" for n in random.integers(0, 100, 1500)] for i in range(6)}
    with pytest.raises(InputError, match="read off from outcome,"):
        read_source(small_table(1500, **shops, outcome=["paid", "lost"] * 750))


def test_a_copy_of_a_label_with_very_many_classes_is_found():
    names = [f"c{row % 150}" for row in range(1500)]
    with pytest.raises(InputError, match="read off from copy,"):
        read_source(small_table(1500, copy=names).assign(label=names))


@FORMS
def test_a_code_for_the_class_is_found_among_more_columns_than_rows(form):
    inputs = wide_noise()
    labels = np.arange(100) % 3
    inputs[:, 2500] = labels
    with pytest.raises(InputError, match="read off from column 2500,"):
        read_source((form(inputs), labels))


@pytest.mark.parametrize("task", [task_named(None), REGRESSION], ids=["classes", "values"])
def test_a_copy_of_a_label_that_is_seldom_set_is_found_in_any_order(task):
    inputs = wide_noise(50_000, 3)
    labels = (np.arange(50_000) < 20).astype(int)
    inputs[:, 1] = labels
    for order in (slice(None), slice(None, None, -1)):
        with pytest.raises(InputError, match="read off from column 1,"):
            read_source((inputs[order], labels[order]), task=task)


@FORMS
@pytest.mark.parametrize("terms", [[7], [7, 900], [7, 900, 2999]])
def test_a_sum_is_found_among_more_columns_than_rows(form, terms):
    inputs = wide_noise()
    names = ", ".join(f"column {term}" for term in terms)
    with pytest.raises(InputError, match=f"read off from {names}, so"):
        read_source((form(inputs), inputs[:, terms].sum(1)), task=REGRESSION)


def test_two_terms_that_cancel_are_found_among_columns_that_vary_more():
    inputs = wide_noise()
    durations = inputs[:, 900] / 50
    inputs[:, 7] /= 2
    inputs[:, 900] = inputs[:, 7] + durations
    with pytest.raises(InputError, match="read off from column 7, column 900, so"):
        read_source((inputs, durations), task=REGRESSION)


def test_three_large_terms_that_cancel_are_found():
    inputs = wide_noise()
    profits = inputs[:, 2].copy()
    inputs[:, :2] *= 100
    inputs[:, 2] += inputs[:, :2].sum(1)
    with pytest.raises(InputError, match="read off from column 0, column 1, column 2, so"):
        read_source((inputs, profits), task=REGRESSION)


def test_another_exact_formula_only_gets_a_warning():
    inputs = wide_noise()
    with pytest.warns(UserWarning, match="read off from column 7, column 900"):
        read_source((inputs, 2 * inputs[:, 7] + 3 * inputs[:, 900]), task=REGRESSION)


@FORMS
def test_chance_among_many_columns_is_no_leak(form):
    rare_words = (wide_noise(40, 20_000) > 2).astype(np.float32)
    values = np.random.default_rng(1).normal(size=40)
    with warnings.catch_warnings(action="error"):
        read_source((form(rare_words), values > 0))
        for labels in (values, np.r_[10_000, values[1:]], np.r_[1.0, 1.0, np.zeros(38)]):
            read_source((form(rare_words), labels), task=REGRESSION)
