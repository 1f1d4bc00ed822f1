"""Comparing two models' predictions of one target."""

import copy

import torch

from ckb_lightning.advice.model_comparison import pair_predictions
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
