"""What a release stored. Never regenerate the files in ``released``."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import yaml
from lightning import LightningModule
from torch import nn

from ckb_lightning import CKBClassifier, PairedDataModule, SelfTraining, from_config, monitor
from ckb_lightning.data import pair
from ckb_lightning.networks import Backbone
from tests.helpers import RELEASED, ckb, column, rows, trainer
from tests.pin import BENCHMARK

pytestmark = pytest.mark.full_training


DATA = {
    "recommended": ("source.npz", "target.npz"),
    "regression": ("source.csv", "target.csv"),
    "lenet": ("source_images", "target_images"),
    "format_1": ("format_1/source.csv", "format_1/target.csv"),
}


@pytest.fixture(autouse=True)
def stored(isolated):
    """Copy the files of the first release, and of the first format, into the working folder."""
    shutil.copytree(RELEASED / "0.1.0", ".", dirs_exist_ok=True)
    shutil.copytree(RELEASED / "format_1", "format_1")


def fit(name, *args):
    """Run ``ckb fit`` on the data of a stored run, and return the new run's folder."""
    data = "--data.source", DATA[name][0], "--data.target", DATA[name][1]
    ckb("fit", *args, *data, "--pictures", "false", "--trainer.default_root_dir", "runs")
    return Path("runs/version_0")


def assert_same_predictions(now, then, tolerance):
    """Assert that two CSV files are equal, with their numbers within ``tolerance``."""
    pd.testing.assert_frame_equal(pd.read_csv(now), pd.read_csv(then), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", DATA)
def test_checkpoints_predict_the_same(name):
    ckb("predict", "--ckpt_path", f"{name}/last.ckpt", "--data.target", DATA[name][1])
    assert_same_predictions("predictions.csv", f"{name}/predictions.csv", 1e-4)


def assert_same_result(run, name):
    """Assert that a run predicts as a stored one did, or for the recommended method as well."""
    if name != "recommended":
        return assert_same_predictions(run / "predictions.csv", f"{name}/predictions.csv", 0.02)
    target = np.load("target.npz")
    true_labels = target["classes"][target["labels"]]
    now, then = ((true_labels == column(Path(x, "predictions.csv"))).mean() for x in (run, name))
    assert now >= then > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("name", ["recommended", "regression"])
def test_an_interrupted_run_ends_as_the_release_did(name):
    assert_same_result(fit(name, "--ckpt_path", f"{name}/middle.ckpt"), name)


@pytest.mark.parametrize("name", ["recommended", "format_1"])
def test_a_finished_run_of_the_recommended_method_is_kept_as_it_is(name):
    run = fit(name, "--ckpt_path", f"{name}/last.ckpt")
    ckb("predict", "--ckpt_path", run / "last.ckpt")
    for path in (run / "predictions.csv", "predictions.csv"):
        assert_same_predictions(path, f"{name}/predictions.csv", 1e-4)


@pytest.mark.parametrize("name", ["regression", "lenet"])
def test_a_finished_run_goes_on_from_its_weights_and_its_optimiser(name):
    old = torch.load(f"{name}/last.ckpt")
    steps = old["global_step"] + 2
    args = "--config", f"{name}/config.yaml", "--ckpt_path", f"{name}/last.ckpt"
    new = torch.load(fit(name, *args, "--trainer.max_steps", steps) / "last.ckpt")
    assert new["global_step"] == new["optimizer_states"][0]["state"][0]["step"] == steps
    moved = new["state_dict"]["network.head.weight"] - old["state_dict"]["network.head.weight"]
    assert 0 < moved.abs().max() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("name", ["recommended", "regression", "lenet"])
def test_a_saved_config_repeats_its_run(name, monkeypatch):
    """But for the scaling, which those releases learnt from the held-out rows too."""
    learn = pair.learn_scaling

    def learn_from_all_rows(schema, source, _held_out, raw_arrays):
        return learn(schema, source, [], raw_arrays)

    monkeypatch.setattr(pair, "learn_scaling", learn_from_all_rows)
    assert_same_result(fit(name, "--config", f"{name}/config.yaml"), name)


def test_a_custom_backbone_keeps_both_domains_statistics():
    backbone = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5))
    model = CKBClassifier.load_from_checkpoint("custom/last.ckpt", backbone=backbone)
    expected = json.loads(Path("custom/expected.json").read_text())
    confidence = model.predict("target.npz").confidence.tolist()
    assert confidence == pytest.approx(expected["confidence"], abs=1e-5)
    scores = trainer().validate(model, PairedDataModule(*DATA["recommended"], 16), verbose=False)
    kept = {name: scores[0][name] for name in expected["scores"]}
    assert kept == pytest.approx(expected["scores"], abs=1e-4)
    torch.testing.assert_close(model.state_dict(), torch.load("custom/last.ckpt")["state_dict"])


def test_the_feature_cache_is_still_found(monkeypatch):
    monkeypatch.setenv("CKB_CACHE_DIR", "cache")
    monkeypatch.setattr(Backbone, "forward", lambda *_: pytest.fail("An image was embedded."))
    run = fit("lenet", "--ckpt_path", "lenet/last.ckpt")
    assert_same_predictions(run / "predictions.csv", "lenet/predictions.csv", 1e-4)


def test_the_export_agrees_with_the_checkpoint():
    inputs = pd.read_csv("target.csv").drop(columns="yield").to_numpy("float32")
    outputs = onnxruntime.InferenceSession("regression/model.onnx").run(None, {"inputs": inputs})
    ckb("predict", "--ckpt_path", "regression/last.ckpt", "--data.target", "target.csv")
    np.testing.assert_allclose(outputs[0][:, 0], np.array(column("predictions.csv"), float), 1e-5)


@pytest.mark.slow
def test_a_benchmark_folder_keeps_its_runs_and_takes_more():
    before = rows("benchmark/runs.csv")
    ckb(
        *("benchmark", "--tasks", "source.npz:target.npz", "--methods", "source_only", "ckb"),
        *("--seeds", 0, 1, "--output", "benchmark", "--config", "features"),
        *("--model.bottleneck", "[8]", "--trainer.max_steps", 10, "--data.batch_size", 16),
    )
    after = rows("benchmark/runs.csv")
    assert len(after) == 4
    configs = [yaml.safe_load(x.read_text()) for x in Path("benchmark").rglob("config.yaml")]
    assert [config["model"]["batch_norm"] for config in configs] == ["mixed"] * 4
    assert [{key: row[key] for key in before[0]} for row in after if row["seed"] == "0"] == before


@pytest.mark.slow
@pytest.mark.parametrize("start", [None, "middle.ckpt", "last.ckpt"])
def test_a_run_with_several_sources_and_unknown_rows_opens(start):
    """From its config, from its middle, or only to predict."""
    shutil.copytree(RELEASED / "0.2.0", "later")
    then = Path("later/open_set")
    target = ("--data.target", "later/target.csv")
    if start == "last.ckpt":
        ckb("predict", "--ckpt_path", then / start, *target)
        return assert_same_predictions("predictions.csv", then / "predictions.csv", 1e-4)
    first = ("--ckpt_path", then / start) if start else ("--config", then / "config.yaml")
    sources = "--data.source", "[later/a.csv,later/b.csv]"
    ckb("fit", *first, *sources, *target, "--pictures=false", "--trainer.default_root_dir=runs")
    assert column("runs/version_0/predictions.csv") == column(then / "predictions.csv")


@pytest.mark.parametrize("start", ["middle", "last"])
@pytest.mark.parametrize(("name", "suffix"), [("labelled", "npz"), ("regression", "csv")])
def test_the_recommended_method_keeps_what_it_found(name, suffix, start):
    """Its estimate, its intervals, and the rows whose labels it was trained on."""
    then = RELEASED / "0.2.0" / name
    expected = json.loads((then / "expected.json").read_text())
    target = np.load("target.npz")
    data = {"source": f"source.{suffix}", "target": f"target.{suffix}"}
    if name == "labelled":
        data["target_labels"] = dict(enumerate(target["classes"][target["labels"][:6]]))
    run = from_config(ckpt_path=then / f"{start}.ckpt", data=data, pictures=False).fit()
    assert run.summary["rows"] == expected["rows"]
    for score in {"test/accuracy", "test/mae"} & expected["scores"].keys():
        found, stored = run.summary["scores"][score], expected["scores"][score]
        # An unfinished run adapts afresh, so its error may be any amount lower.
        is_better = (score, start) == ("test/mae", "middle") and found < stored
        assert is_better or found == pytest.approx(stored, rel=0.15)
    if start == "last":
        assert (run.summary.get("estimate") or {}).items() >= (expected["estimate"] or {}).items()
        run.predict("now.csv", interval=0.9 if name == "regression" else None)
        assert_same_predictions("now.csv", then / "predictions.csv", 1e-3)


class Subclass(CKBClassifier):
    """The user's subclass that ``0.2.0/own/subclass.ckpt`` was saved from."""

    def __init__(self, width, notes=Path("notes.txt"), **settings):
        super().__init__(backbone=None, bottleneck=[width], **settings)
        self.notes = notes


class Wrapper(LightningModule):
    """The user's module that ``0.2.0/own/wrapper.ckpt`` was saved from."""

    def __init__(self):
        super().__init__()
        settings = {"batch_norm": "target", "self_training": SelfTraining()}
        self.inner = CKBClassifier(3, None, in_features=6, bottleneck=[8], **settings)

    def forward(self, inputs):
        return self.inner(inputs)


def test_checkpoints_of_the_users_own_classes_open():
    then = RELEASED / "0.2.0/own"
    inputs = torch.tensor(np.load("target.npz")["features"][:3])
    backbone = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    models = {
        "subclass": Subclass.load_from_checkpoint(then / "subclass.ckpt"),
        "wrapper": Wrapper.load_from_checkpoint(then / "wrapper.ckpt"),
        "classifier": CKBClassifier.load_from_checkpoint(
            then / "classifier.ckpt", backbone=backbone
        ),
    }
    for name, expected in json.loads((then / "expected.json").read_text()).items():
        torch.testing.assert_close(models[name].eval()(inputs.float()), torch.tensor(expected))
    assert (models["subclass"].notes, models["subclass"].hparams.lr) == (Path("mine.txt"), 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.3.0", "0.4.0"])
@pytest.mark.parametrize("name", ["recommended", "rsda"])
def test_a_table_with_categories_dates_and_gaps_opens_and_is_monitored(release, name):
    shutil.copytree(RELEASED / release, "later")
    then = Path("later", name)
    data = ("--data.target", "later/target.csv")
    ckb("predict", "--ckpt_path", then / "last.ckpt", *data)
    assert_same_predictions("predictions.csv", then / "predictions.csv", 1e-4)
    (old,) = json.loads((then / "monitor.json").read_text())["batches"]
    monitored = monitor(
        then / "last.ckpt", pd.read_csv("later/later.csv"), output=then, append=True
    )
    assert monitored["batches"][0] == old | {"new": False}
    assert [monitored["batches"][1][x] for x in ("drift", "columns")] == [True, old["columns"]]
    start = ["--config", then / "config.yaml"]
    if (then / "middle.ckpt").exists():  # A method that runs once has no middle.
        start += ["--ckpt_path", then / "middle.ckpt"]
    ckb(
        "fit", *start, *data, "--data.source", "later/source.csv", "--trainer.default_root_dir=runs"
    )
    now, before = (pd.read_csv(x / "predictions.csv") for x in (Path("runs/version_0"), then))
    assert (now.prediction == before.prediction).mean() > 0.95


def test_an_earlier_releases_checkpoint_is_monitored_through_its_files():
    stored = torch.load("recommended/last.ckpt")
    stored["datamodule_hyper_parameters"] |= {"source": "source.npz", "target": "target.npz"}
    torch.save(stored, "here.ckpt")
    rows = np.load("target.npz")["features"]
    assert [monitor("here.ckpt", rows + x)["batches"][0]["drift"] for x in (0, 5)] == [False, True]


def test_a_model_of_texts_from_the_third_release_finds_blank_texts():
    folder = RELEASED / "0.3.0/texts"
    rows = pd.read_csv(folder / "target.csv")
    assert not monitor(folder / "last.ckpt", rows)["batches"][0]["drift"]
    (batch,) = monitor(folder / "last.ckpt", rows.assign(review=rows.review[:60]))["batches"]
    assert batch["damaged"] == ["review"]
    (batch,) = monitor(folder / "last.ckpt", rows.assign(shop="a"))["batches"]
    assert batch["columns"] == ["shop"]


@pytest.mark.slow
def test_a_benchmark_of_variants_keeps_its_run_and_takes_more(monkeypatch):
    shutil.copytree(RELEASED / "0.4.0", "later")
    monkeypatch.chdir("later")
    (before,) = rows("benchmark/runs.csv")
    ckb(*BENCHMARK, "--seeds", 0, 1)
    kept, added = rows("benchmark/runs.csv")
    assert kept == before
    assert added["seed"] == "1"


def test_a_saved_predictor_gives_the_same_values_and_intervals():
    then = RELEASED / "0.4.0"
    data = "--data.target", then / "target.csv", "--data.exclude_columns", "x1", "--interval", 0.9
    ckb("predict", "--ckpt_path", then / "estimator.ckpt", *data)
    assert_same_predictions("predictions.csv", then / "estimator.csv", 1e-4)
