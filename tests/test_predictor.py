"""The model that every fit ends in."""

import json
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from torch import nn

from ckb_lightning import (
    AdaptiveClassifier,
    AdaptiveRegressor,
    CKBClassifier,
    InputError,
    PairedDataModule,
    Predictor,
    SelfTraining,
    from_config,
    monitor,
)
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.export import export, table_graph
from ckb_lightning.readers import text_files
from tests import surface
from tests.helpers import (
    ROOT,
    assert_same_weights,
    blobs,
    ckb,
    column,
    dataset,
    fit_command,
    fitted,
    refusal,
    small_model,
    summary,
    trainer,
)

RELEASED = ROOT / "tests/released"
TOWNS = ["Ростов-на-Дону", "İzmir", "None", "NA"]


def table(rows, shift=0.0):
    features, labels = blobs(rows, shift)
    frame = pd.DataFrame(features.astype(float).round(3), columns=list("abcdef"))
    towns = np.where(labels == 0, TOWNS[0], np.resize(TOWNS[1:] * 2 + TOWNS[:1], rows))
    return frame.assign(town=towns), pd.Series(np.array(["ant", "bee", "cat"])[labels], name="kind")


@pytest.fixture(scope="module")
def estimator():
    return AdaptiveClassifier(steps=30, random_state=0).fit(*table(150), X_target=table(90, 1)[0])


@pytest.fixture
def saved(estimator):
    estimator.predictor_.save("model.ckpt")
    rows, labels = table(120, 1)
    rows.assign(kind=labels).to_csv("new.csv", index=False)
    return "--ckpt_path", "model.ckpt", "--data.target", "new.csv"


def test_a_saved_estimator_is_plain_data_and_predicts_the_same(estimator, saved):
    rows = table(120, 1)[0]
    assert torch.load("model.ckpt", weights_only=True).keys() == {"ckb", "state_dict"}
    for model in (Predictor.load("model.ckpt"), CKBClassifier.load_from_checkpoint("model.ckpt")):
        found = model.predict("new.csv").probabilities
        np.testing.assert_allclose(found, estimator.predict_proba(rows), atol=1e-6)


def test_every_later_command_takes_a_saved_estimator(estimator, saved, capsys):
    rows, labels = table(120, 1)
    ckb("predict", *saved)
    assert column("predictions.csv") == estimator.predict(rows).tolist()
    ckb("test", *saved)
    assert f"{estimator.score(rows, labels):.1%} on 120" in capsys.readouterr().out
    ckb("suggest", *saved, "--count", 7)
    assert len(column("suggested.csv", "item")) == 7
    ckb("monitor", *saved)
    assert json.loads(Path("monitor/monitor.json").read_text())["batches"][0]["labelled"] == 120
    ckb("fit", "--init_from", *saved[1:], "--pictures=false")
    assert summary(Path("runs/version_0"))["scores"]["test/accuracy"] > 0.9


def test_a_loaded_predictor_diagnoses_later_rows(estimator, saved):
    predictor, rows = Predictor.load("model.ckpt"), table(120, 1)[0]
    assert predictor.diagnose(rows) == estimator.diagnose(rows)
    assert [predictor.diagnose(rows.assign(a=rows.a + x)).shift for x in (0, 9)] == [
        "none",
        "inputs",
    ]
    assert monitor(estimator, rows.assign(a=rows.a + 9))["batches"][0]["drift"]


def test_serving_imports_no_lightning(saved, vector_run):
    program = f"""
import sys
from ckb_lightning import Predictor
from ckb_lightning.cli import main
Predictor.load({str(vector_run / "last.ckpt")!r})
Predictor.load({str(RELEASED / "0.1.0/recommended/last.ckpt")!r})
for command in ("predict", "test", "suggest", "monitor"):
    main([command, *{saved!r}])
main(["export", *{saved[:2]!r}, "--output", "model.pt2"])
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()[-1]
    assert not {"lightning", "torchmetrics", "timm", "wandb"} & set(loaded.split())


def test_later_commands_offer_no_flag_of_training(saved, capsys):
    of_the_fit = [x for x in surface.flags("monitor") if x.startswith(("--model", "--trainer"))]
    assert of_the_fit == ["--model.backbone", "--model.backbone.help", "--trainer.accelerator"]
    for command in ("predict", "test", "suggest", "monitor"):
        assert "no setting 'model.lr'" in refusal(capsys, command, *saved, "--model.lr", 1)


@pytest.mark.parametrize("command", ["predict", "test", "suggest", "monitor", "export"])
def test_later_commands_take_a_runs_config(command, vector_run):
    output = () if command == "test" else ("--output", "out.pt2" if command == "export" else "out")
    config = "--config", vector_run / "config.yaml"
    ckb(command, "--ckpt_path", vector_run / "last.ckpt", *config, *output)
    assert command == "test" or Path(output[1]).exists()


def test_a_slip_in_a_config_is_named(saved, capsys):
    Path("mine.yaml").write_text("data: {targte: new.csv}")
    message = refusal(capsys, "predict", *saved, "--config", "mine.yaml")
    assert "did you mean 'data.target'" in message


def test_predict_keeps_labels_that_someone_typed(saved, capsys):
    Path("labels.csv").write_text("item,label\n0,ant\n1,\n")
    assert "holds labels" in refusal(capsys, "predict", *saved, "--output", "labels.csv")
    assert Path("labels.csv").read_text() == "item,label\n0,ant\n1,\n"


@pytest.mark.parametrize("command", ["predict", "suggest"])
def test_an_output_replaces_only_a_file_of_its_own_kind(saved, capsys, command):
    shutil.copy("new.csv", "mine.csv")
    assert "would be lost" in refusal(capsys, command, *saved, "--output", "mine.csv")
    assert Path("mine.csv").read_bytes() == Path("new.csv").read_bytes()
    for _ in range(2):
        ckb(command, *saved, "--output", "out.csv")


def test_predicts_memory_does_not_grow_with_the_rows(saved, monkeypatch):
    monkeypatch.setattr(text_files, "PIECE_BYTES", 2**15)
    peaks = []
    for rows in (2_000, 20_000):
        table(rows, 1)[0].to_csv("new.csv", index=False)
        tracemalloc.start()
        ckb("predict", *saved, "--output", f"{rows}.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
    assert column("20000.csv", "item") == list(map(str, range(20_000)))


class Doubled(CKBClassifier):
    def forward(self, inputs):
        return 2 * super().forward(inputs).flip(1)


def test_it_honours_a_subclasss_forward():
    runner, inputs = trainer(20), dataset(40).tensors[0]
    runner.fit(model := small_model(Doubled), PairedDataModule(dataset(96), dataset(81, 1.5), 16))
    runner.save_checkpoint("trainer.ckpt")
    model.predictor.save("predictor.ckpt")
    for path in ("trainer.ckpt", "predictor.ckpt"):
        found = Predictor.load(path).predict(inputs).probabilities
        torch.testing.assert_close(found, model.eval()(inputs).softmax(1))
        with pytest.raises(InputError, match="Load it with that class"):
            CKBClassifier.load_from_checkpoint(path)


def test_it_takes_the_users_own_backbone_again():
    data = PairedDataModule(dataset(96), dataset(81, 1.5), 16)
    model, inputs = fitted(small_model(backbone=nn.Linear(6, 5)), data), dataset(40).tensors[0]
    model.predictor.save("model.ckpt")
    with pytest.raises(InputError, match="Pass it again"):
        Predictor.load("model.ckpt")
    torch.testing.assert_close(
        Predictor.load("model.ckpt", nn.Linear(6, 5))(inputs), model.eval()(inputs)
    )


def test_self_training_is_the_same_as_an_argument_and_as_a_trainers_callback():
    def fit(model, **settings):
        return fitted(model, PairedDataModule(dataset(96), dataset(81, 1.5), 16), 15, **settings)

    as_argument = fit(small_model(self_training=SelfTraining()))
    assert_same_weights(as_argument, fit(small_model(losses={}), callbacks=[SelfTraining()]))
    assert as_argument.self_training.estimate.accuracy > 0.5


@pytest.mark.full_training
def test_a_default_fit_is_validated_by_cross_validation_and_never_on_rows_it_learnt():
    random = np.random.default_rng(0)
    np.savez("noise.npz", features=random.normal(size=(200, 40)), labels=random.integers(0, 2, 200))
    np.save("target.npy", random.normal(size=(50, 40)))
    run = fit_command("noise.npz", "target.npy", steps=200)
    found = summary(run)
    assert found["rows"]["held_out"] > 150 and found["scores"]["val/source_accuracy"] < 0.65
    model = CKBClassifier.load_from_checkpoint(run / "last.ckpt")
    data = PairedDataModule("noise.npz", "target.npy", val_fraction=0.5)
    scores = trainer().validate(model, data, verbose=False)[0]
    assert scores["val/source_accuracy"] == pytest.approx(found["scores"]["val/source_accuracy"])


def test_a_setting_that_the_default_fit_cannot_use_is_named(vectors):
    data = {"source": vectors / "source.npz", "target": vectors / "target.npz"}
    run = from_config(data=data, model={"lr": 0.1}, trainer={"max_steps": 5}, pictures=False)
    with pytest.warns(InputWarning, match="no effect: model.lr"):
        run.fit()


def test_values_with_a_large_offset_keep_their_digits_in_every_output(capsys):
    features = blobs(200)[0]
    seconds = 1.7e9 + 10 * features[:, :4].astype(float).sum(1)
    np.savez("s.npz", features=features[:150], labels=seconds[:150])
    np.savez("t.npz", features=features[150:], labels=seconds[150:])
    run = fit_command("s.npz", "t.npz", "--config", "regression", steps=100)
    written = pd.read_csv(run / "predictions.csv").prediction
    returned = Predictor.load(run / "last.ckpt").predict("t.npz").predictions[:, 0].numpy()
    errors = [np.abs(values - seconds[150:]).mean() for values in (written, returned)]
    scores = summary(run)["scores"]
    assert errors == pytest.approx([scores["test/mae"]] * 2) and errors[0] < 3
    assert scores["val/source_r2"] > 0.9


def run_onnx(path, rows):
    inputs = {
        name: cells.to_numpy(str if name == "town" else float) for name, cells in rows.items()
    }
    return onnxruntime.InferenceSession(path).run(None, inputs)[0]


def test_an_estimators_export_knows_its_categories_in_any_case(estimator):
    export(estimator, "model.onnx")
    rows = table(120, 1)[0]
    for towns in (rows.town, rows.town.str.upper(), rows.town.map(str.swapcase)):
        expected = estimator.predictor_.predict(rows.assign(town=towns)).probabilities
        np.testing.assert_allclose(
            run_onnx("model.onnx", rows.assign(town=towns)), expected, atol=1e-4
        )


def test_an_export_of_plain_numbers_fills_gaps_as_its_model_does():
    features = blobs(150)[0]
    model = AdaptiveRegressor(steps=30, random_state=0, missing_values=[-999])
    model.fit(features, np.abs(features).sum(1))
    features[::2, 0], features[::3, 1] = np.nan, -999
    program = torch.export.load(export(model, "model.pt2")[0]).module()
    np.testing.assert_allclose(program(torch.tensor(features))[:, 0], model.predict(features), 1e-4)


def test_an_export_that_differs_from_its_model_is_not_written(estimator, monkeypatch):
    monkeypatch.setattr(table_graph, "_in_any_case", lambda category: "never")
    with pytest.raises(InputError, match="ONNX cannot encode town="):
        export(estimator, "out")
    assert not Path("out").exists()


def test_an_export_of_a_random_forward_is_refused():
    class Noisy(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs + 5 * torch.randn_like(inputs))

    model = fitted(
        small_model(backbone=Noisy(6, 6)), PairedDataModule(dataset(96), dataset(81), 16)
    )
    with pytest.raises(InputError, match="predicts otherwise"):
        export(model, "model.pt2")


def test_an_estimator_that_release_0_3_pickled_opens_and_is_saved():
    folder = RELEASED / "0.3.0"
    expected = json.loads((folder / "estimators/expected.json").read_text())
    rows = pd.read_csv(folder / "target.csv").drop(columns="label")
    Predictor.load_pickled_estimator(folder / "estimators/table.pkl").save("table.ckpt")
    classifier = Predictor.load("table.ckpt")
    found = classifier.predict(rows.assign(site=2)).probabilities[:20]
    np.testing.assert_allclose(found, expected["table.pkl"], atol=1e-5)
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


def test_a_file_that_is_no_such_pickle_is_refused(estimator):
    Path("list.pkl").write_bytes(pickle.dumps([1]))
    Path("today.pkl").write_bytes(pickle.dumps(estimator))
    shutil.copy(RELEASED / "0.3.0/source.csv", "table.pkl")
    for name in ("list.pkl", "today.pkl", "table.pkl"):
        with pytest.raises(InputError, match=r"release 0\.3\.0"):
            Predictor.load_pickled_estimator(name)


@pytest.fixture
def labelled_run():
    """A run that was given the labels of its target's first nine rows. ``other.npz`` is new."""
    for name, (features, labels) in {
        "s": blobs(150),
        "t": blobs(90, 1),
        "other": blobs(61),
    }.items():
        order = slice(None, None, -1 if name == "other" else 1)
        np.savez(name, features=features[order], labels=labels[order])
    pd.DataFrame({"item": range(9), "label": blobs(90)[1][:9]}).to_csv("few.csv", index=False)
    return fit_command("s.npz", "t.npz", "--data.target_labels", "few.csv")


def test_a_configs_labels_are_not_matched_to_another_target(labelled_run, capsys):
    flags = "--config", labelled_run / "config.yaml", "--data.target", "other.npz"
    ckb("test", "--ckpt_path", labelled_run / "last.ckpt", *flags)
    assert "on 61 of 61 rows" in capsys.readouterr().out
    ckb("fit", *flags)
    assert "for another target" in capsys.readouterr().err
    assert not Predictor.load("runs/version_1/last.ckpt").trained_on


def test_a_model_that_starts_from_another_is_not_scored_on_what_that_learnt(labelled_run):
    run = from_config(init_from=labelled_run / "last.ckpt", target="t.npz", pictures=False)
    assert run.fit().summary["rows"]["scored"] == 81


def test_a_model_that_starts_from_another_is_not_validated_on_a_source_that_that_learnt(
    labelled_run,
):
    start = "--init_from", labelled_run / "last.ckpt", "--config", "method/ckb"
    for source, is_validated in (("s.npz", False), ("other.npz", True)):
        ckb("fit", *start, "--data.source", source, "--data.target", "t.npz", "--pictures=false")
        scores = summary(max(Path("runs").iterdir()))["scores"]
        assert ("val/source_accuracy" in scores) == is_validated


def test_a_finished_run_that_is_resumed_with_new_labels_learns_them(labelled_run):
    answers = dict(enumerate(blobs(90)[1][:20]))
    run = from_config(ckpt_path=labelled_run / "last.ckpt", data={"target_labels": answers})
    assert len(run.fit().model.predictor.trained_on) == 20


def test_a_failure_of_the_report_loses_no_fit(vectors, monkeypatch):
    monkeypatch.setattr("ckb_lightning.runs.run.write_report", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit_command(vectors / "source.npz", vectors / "target.npz")
    assert Predictor.load("runs/version_0/last.ckpt").classes == ["ant", "bee", "cat"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"open_set": True}, "to the model"), ({"exclude_columns": ["a"]}, "to the PairedDataModule")],
)
def test_an_argument_that_self_trainings_estimator_would_ignore_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        small_model(self_training=SelfTraining(AdaptiveClassifier(**arguments)))
