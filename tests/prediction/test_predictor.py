"""The model that every fit ends in."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from ckb_lightning import CKBClassifier, InputError, PairedDataModule, Predictor, monitor
from tests.helpers import blobs, column, dataset, fit_command, fitted, small_model, summary, trainer
from tests.samples import town_table


def test_a_saved_estimator_is_plain_data_and_predicts_the_same(town_estimator, serving_flags):
    rows = town_table(120, 1)[0]
    assert torch.load("model.ckpt", weights_only=True).keys() == {"ckb", "state_dict"}
    for model in (Predictor.load("model.ckpt"), CKBClassifier.load_from_checkpoint("model.ckpt")):
        probabilities = model.predict("new.csv").probabilities
        np.testing.assert_allclose(probabilities, town_estimator.predict_proba(rows), atol=1e-6)


def test_a_loaded_predictor_diagnoses_later_rows(town_estimator, serving_flags):
    predictor = Predictor.load("model.ckpt")
    rows = town_table(120, 1)[0]
    assert predictor.diagnose(rows) == town_estimator.diagnose(rows)
    assert predictor.diagnose(rows).shift == "none"
    assert predictor.diagnose(rows.assign(a=rows.a + 9)).shift == "inputs"
    assert monitor(town_estimator, rows.assign(a=rows.a + 9))["batches"][0]["drift"]


class Doubled(CKBClassifier):
    """A subclass whose ``forward`` doubles the logits and reverses their order."""

    def forward(self, inputs):
        return 2 * super().forward(inputs).flip(1)


def test_it_honours_a_subclasss_forward():
    runner = trainer(20)
    inputs = dataset(40).tensors[0]
    model = small_model(Doubled)
    runner.fit(model, PairedDataModule(dataset(96), dataset(81, 1.5), 16))
    runner.save_checkpoint("trainer.ckpt")
    model.predictor.save("predictor.ckpt")
    for path in ("trainer.ckpt", "predictor.ckpt"):
        probabilities = Predictor.load(path).predict(inputs).probabilities
        torch.testing.assert_close(probabilities, model.eval()(inputs).softmax(1))
        with pytest.raises(InputError, match="Load it with that class"):
            CKBClassifier.load_from_checkpoint(path)


def test_it_takes_the_users_own_backbone_again():
    data = PairedDataModule(dataset(96), dataset(81, 1.5), 16)
    model = fitted(small_model(backbone=nn.Linear(6, 5)), data)
    inputs = dataset(40).tensors[0]
    model.predictor.save("model.ckpt")
    with pytest.raises(InputError, match="Pass it again"):
        Predictor.load("model.ckpt")
    loaded = Predictor.load("model.ckpt", nn.Linear(6, 5))
    torch.testing.assert_close(loaded(inputs), model.eval()(inputs))


def test_values_with_a_large_offset_keep_their_digits_in_every_output(capsys):
    features = blobs(200)[0]
    seconds = 1.7e9 + 10 * features[:, :4].astype(float).sum(1)
    np.savez("s.npz", features=features[:150], labels=seconds[:150])
    np.savez("t.npz", features=features[150:], labels=seconds[150:])
    run = fit_command("s.npz", "t.npz", "--config", "regression", steps=100)
    written = pd.read_csv(run / "predictions.csv", float_precision="round_trip").prediction
    returned = Predictor.load(run / "last.ckpt").predict("t.npz").predictions[:, 0].numpy()
    errors = [np.abs(values - seconds[150:]).mean() for values in (written, returned)]
    scores = summary(run)["scores"]
    assert errors == pytest.approx([scores["test/mae"]] * 2)
    assert errors[0] < 3
    assert scores["val/source_r2"] > 0.9


@pytest.mark.slow
def test_python_predicts_on_paths_and_tensors(image_run, images):
    model = CKBClassifier.load_from_checkpoint(image_run / "last.ckpt")
    paths = sorted((images / "target").rglob("*.png"))
    tensors = torch.tensor(np.stack([Image.open(path) for path in paths])).permute(0, 3, 1, 2)
    expected = column(image_run / "predictions.csv")
    for data in (images / "target", paths, tensors, tensors / 255):
        assert model.predict(data).predictions == expected
    assert model.predict(paths[0]).predictions == expected[:1]
    with pytest.raises(InputError, match=r"floats in \[0, 1\]"):
        model.predict(tensors.float())
