"""Estimators that release 0.3.0 pickled."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ckb_lightning import InputError, Predictor
from tests.helpers import RELEASED


def test_an_estimator_that_release_0_3_pickled_opens_and_is_saved():
    folder = RELEASED / "0.3.0"
    expected = json.loads((folder / "estimators/expected.json").read_text())
    rows = pd.read_csv(folder / "target.csv").drop(columns="label")
    Predictor.load_pickled_estimator(folder / "estimators/table.pkl").save("table.ckpt")
    classifier = Predictor.load("table.ckpt")
    probabilities = classifier.predict(rows.assign(site=2)).probabilities[:20]
    np.testing.assert_allclose(probabilities, expected["table.pkl"], atol=1e-5)
    assert classifier.classes == ["ant", "bee", "cat"]
    assert classifier.diagnose(rows.assign(site=2)).shift == "none"

    regressor = Predictor.load_pickled_estimator(folder / "estimators/array.joblib")
    array = rows[[f"x{number}" for number in range(6)]].to_numpy() * [1, 1, 1000, 1, 1, 1]
    values = regressor.predict(array).predictions[:20].flatten()
    np.testing.assert_allclose(values, np.ravel(expected["array.joblib"]), rtol=1e-4)
    assert regressor.diagnose(array).shift == "none"


def test_unpickling_such_an_estimator_names_the_call_that_opens_it():
    with pytest.raises(InputError, match="load_pickled_estimator"):
        pickle.loads((RELEASED / "0.3.0/estimators/table.pkl").read_bytes())


def test_a_file_that_is_no_such_pickle_is_refused(town_estimator):
    Path("list.pkl").write_bytes(pickle.dumps([1]))
    Path("today.pkl").write_bytes(pickle.dumps(town_estimator))
    shutil.copy(RELEASED / "0.3.0/source.csv", "table.pkl")
    for name in ("list.pkl", "today.pkl", "table.pkl"):
        with pytest.raises(InputError, match=r"release 0\.3\.0"):
            Predictor.load_pickled_estimator(name)
