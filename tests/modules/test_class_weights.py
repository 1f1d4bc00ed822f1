"""Class weights."""

import numpy as np
import pytest

from ckb_lightning import InputError, PairedDataModule, from_config
from tests.helpers import blobs, fitted, small_model


@pytest.mark.slow
@pytest.mark.parametrize("method", ["source_only", "recommended"])
def test_class_weights_find_more_of_a_rare_class(method):
    labels = 1 * (np.arange(1200) % 12 == 0)
    inputs = np.random.default_rng(0).normal(size=(1200, 4)) + 0.6 * labels[:, None]

    def recall(weights):
        data = {"source": (inputs[:600], labels[:600]), "target": inputs[600:]}
        quick = {"trainer": {"max_steps": 150, "limit_val_batches": 0}, "pictures": False}
        run = from_config(f"method/{method}", data=data, model={"class_weights": weights}, **quick)
        return (np.array(run.fit().model.predict(inputs[600::12]).predictions) == "1").mean()

    assert recall("balanced") > recall(None) + 0.25
    with pytest.raises(InputError, match="among 0, 1, 2, got rare"):
        fitted(small_model(class_weights={"rare": 2}), PairedDataModule(blobs(60), blobs(45, 1)[0]))
