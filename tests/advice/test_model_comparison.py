"""Comparing two models' predictions of one target."""

import copy

import numpy as np
import torch

from ckb_lightning import AdaptiveRegressor
from ckb_lightning.advice.model_comparison import compare_models, pair_predictions
from ckb_lightning.data.pair import DomainPair
from tests.samples import town_table


def test_a_row_that_the_other_model_fails_on_gets_none_of_its_classes(town_estimator):
    predictor = town_estimator.predictor_
    broken = copy.deepcopy(predictor)
    broken.network.calibration.temperature = torch.nan
    rows, _ = town_table(30, 1)
    data = DomainPair(target=rows)
    predictor.attach(data)

    pair = pair_predictions(predictor, broken, data)
    assert (pair.other_predictions == -1).all()
    assert pair.is_different.all()


def test_a_row_with_no_prediction_does_not_spoil_the_difference_in_error(monkeypatch):
    inputs = np.random.default_rng(0).normal(size=(60, 3))
    values = inputs.sum(1) + np.abs(inputs[:, 0])
    predictor = AdaptiveRegressor(random_state=0).fit(inputs, values).predictor_
    other = AdaptiveRegressor(random_state=0).fit(inputs, values + 10).predictor_
    decode = other.decode
    monkeypatch.setattr(
        other, "decode", lambda scores: decode(scores.index_fill(0, torch.tensor(0), torch.nan))
    )
    data = DomainPair(target=(inputs, values))
    predictor.attach(data)

    comparison = compare_models(predictor, other, data)
    assert comparison["labelled"] == 59
    assert comparison["low"] < comparison["difference"] < comparison["high"] < 0
