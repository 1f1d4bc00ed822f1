"""What a fit must get right without being asked: privacy, resumes, seeds and calibration."""

import functools
import http.server
import json
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import wandb
from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ckb_lightning import CKBClassifier, InputError, PairedDataModule, from_config
from ckb_lightning.advice import suggest
from ckb_lightning.core.tensors import tensors_in
from ckb_lightning.data import loaders
from ckb_lightning.export import export
from ckb_lightning.runs.decision_request import DecisionRequest
from ckb_lightning.runs.resumption import SavedRunSettings
from ckb_lightning.runs.settings import resolve
from tests.helpers import (
    PAPER,
    RECOMMENDED,
    ROOT,
    assert_same_weights,
    ckb,
    clusters,
    column,
    fit_args,
    fit_command,
    fitted,
    refusal,
    save,
    small_model,
    summary,
    trainer,
)

SOURCE, TARGET = clusters([40] * 4, 0), clusters([30] * 4, 1, offset=1)


@pytest.fixture
def pair():
    return save("s.npz", *SOURCE), save("t.npz", *TARGET)


def quiet_run(*configs, trainer=(), **settings):
    trainer = {"max_steps": 10, "enable_progress_bar": False, "accelerator": "cpu"} | dict(trainer)
    return from_config(*configs, trainer=trainer, **{"pictures": False} | settings)


def holds_a_row(path, *domains):
    stored = torch.cat([x.flatten().float() for x in tensors_in(torch.load(path))])
    is_stored = np.isin(torch.cat(domains), stored)
    return is_stored.all(1).any()


@pytest.mark.full_training
def test_no_checkpoint_holds_a_row(pair):
    saver = ModelCheckpoint("all", "{step}", save_top_k=-1, every_n_train_steps=1)
    data = {"source": pair[0], "target": pair[1], "target_labels": {0: 0, 40: 1}}
    learning = {"backbone": torch.nn.Linear(24, 7)}
    trained = quiet_run(model=learning, data=data, trainer={"callbacks": [saver]}, pictures=True)
    runs = trained.fit(), quiet_run(data=data, pictures=True).fit()
    for path in [*Path("all").iterdir(), *(run.folder / "last.ckpt" for run in runs)]:
        assert not holds_a_row(path, SOURCE[0], TARGET[0])
        # Nor anything that was computed from a row.
        assert not {144, 160, 120, 264} & {n for x in tensors_in(torch.load(path)) for n in x.shape}


def test_an_old_checkpoint_loses_its_rows_when_it_is_resumed():
    old, folder = (
        ROOT / "tests/released/0.2.0/regression/middle.ckpt",
        ROOT / "tests/released/0.1.0",
    )
    data = {"source": folder / "source.csv", "target": folder / "target.csv"}
    new = torch.load(
        from_config(ckpt_path=old, data=data, pictures=False).fit().folder / "last.ckpt"
    )
    assert any("_extra_state" in key for key in torch.load(old)["state_dict"])
    assert all(key.startswith("network.") for key in new["state_dict"])
    assert all("before" not in state for state in new["callbacks"].values())


def test_the_reference_has_aggregates_of_enough_rows_only():
    inputs, labels = clusters([200, 200, 3], 0)
    data = PairedDataModule((inputs, labels), TARGET[0], val_fraction=0)
    (runner := trainer(3)).fit(small_model(), data)
    runner.save_checkpoint("model.ckpt")
    predictor = CKBClassifier.load_from_checkpoint("model.ckpt").predictor
    found, embeddings = predictor.reference, predictor.network.embed(inputs[:400])
    assert found.source.rows.tolist() == [200, 200] and found.target.rows.sum() == pytest.approx(
        120
    )
    edges = found.columns[0].edges
    below = (inputs[200:400, :1].numpy() <= edges).sum(0)
    assert found.source.events[1, : len(edges)].tolist() == below.tolist()
    assert not np.isin(edges, inputs[:, 0].double()).any()
    np.testing.assert_allclose(found.centres, embeddings.view(2, 200, -1).mean(1), atol=1e-5)


@pytest.mark.parametrize(
    ("args", "terms", "batch_norm"),
    [
        ([], {}, "target"),
        (list(PAPER), {"entropy", "ckb", "label_mmd"}, "target"),
        ([*PAPER, "--config", "authors"], {"entropy", "ckb", "label_mmd"}, "mixed"),
        (["--config", "benchmark/office31"], None, "mixed"),
        (["--config", str(ROOT / "tests/released/0.1.0/lenet/config.yaml")], None, "mixed"),
    ],
)
def test_only_a_fit_that_names_no_method_gets_the_recommended_one(pair, args, terms, batch_norm):
    model = resolve("fit", [*args, "--data.source", pair[0]]).config.model
    assert (model.losses and set(model.losses), model.batch_norm) == (terms, batch_norm)
    assert (model.self_training is not None) == (not args)


def test_images_with_no_other_flag_get_a_frozen_backbone_on_a_cpu(images):
    flags = [f"--data.source={images / 'source'}", "--trainer.accelerator=cpu"]
    found = [resolve("fit", flags + extra).config.model.freeze_backbone for extra in ([], [*PAPER])]
    assert found == [True, False]


def test_labels_follow_their_rows_through_a_sort(capsys):
    files = save("s.csv", *SOURCE), save("t.csv", *TARGET)
    ckb("suggest", "--ckpt_path", fit_command(*files, *PAPER) / "last.ckpt", "--output", "few.csv")
    few = pd.read_csv("few.csv")
    few.assign(label=TARGET[1][few.item].numpy()).to_csv("few.csv", index=False)
    run = fit_command(*files, *PAPER, "--data.target_labels", "few.csv")
    table = pd.read_csv("t.csv", float_precision="round_trip")
    table.drop(few.item[0]).sort_values("x3").to_csv("t.csv", index=False)
    assert from_config(ckpt_path=run / "last.ckpt").test()["test/rows"] == 90
    data = PairedDataModule(*files, target_labels="few.csv")
    with pytest.warns(UserWarning, match=r"no longer has what few.csv labels in row\(s\) 2"):
        found = data.answers()
    assert len(found.rows) == 29
    assert found.labels[found.rows].tolist() == pd.read_csv("t.csv").label[found.rows].tolist()
    save("t.csv", *clusters([30] * 4, 7))
    assert "another target" in refusal(capsys, *fit_args(*files, "--data.target_labels", "few.csv"))


def test_a_benchmark_does_not_mix_runs_with_and_without_labels(pair, capsys):
    args = "benchmark", "--tasks", ":".join(pair), "--methods", "source_only", "--seeds", 0
    ckb(*args, "--trainer.max_steps", 2)
    Path("few.csv").write_text("item,label\n0,0\n")
    changed = "--trainer.max_steps", 2, "--data.target_labels", "few.csv"
    assert "other settings (data.target_labels)" in refusal(capsys, *args, *changed)


def test_whatever_is_saved_is_calibrated():
    saver = ModelCheckpoint(
        ".", "{step}", save_top_k=-1, every_n_train_steps=30, save_weights_only=True
    )
    source, (target, _) = clusters([100] * 4, 0, spread=3), clusters([100] * 4, 1, 0.5, 3)
    model = small_model(**RECOMMENDED)
    callbacks = {"callbacks": [saver, EMAWeightAveraging(decay=0.9)], "enable_checkpointing": True}
    fitted(model, PairedDataModule(source, target, 64), 100, **callbacks)
    saved = [CKBClassifier.load_from_checkpoint(f"step={step}.ckpt") for step in (30, 90)]
    for each in (model, *saved):
        confidence = float(each.predict(target).confidence.mean())
        assert confidence == pytest.approx(model.self_training.estimate.accuracy, abs=0.005)


def test_an_export_has_a_subclasss_forward_and_spares_the_users_json():
    class Reversed(CKBClassifier):
        def forward(self, inputs):
            return super().forward(inputs).flip(1)

    model = fitted(small_model(Reversed), PairedDataModule(SOURCE, TARGET[0]))
    for _ in range(2):
        program = torch.export.load(export(model, "model.pt2")[0]).module()
    torch.testing.assert_close(program(TARGET[0]), model.predict(TARGET[0]).probabilities)
    Path("mine.json").write_text("{}")
    with pytest.raises(InputError, match=r"would replace mine\.json"):
        export(model, "mine.pt2")
    assert Path("mine.json").read_text() == "{}" and not Path("mine.pt2").exists()


def test_a_run_that_cannot_do_what_was_asked_is_an_error(pair, capsys):
    other, resume = (
        save("other.npz", *clusters([30] * 4, 9)),
        fit_command(*pair, *PAPER) / "last.ckpt",
    )
    for args, message in (
        (fit_args(*pair, *PAPER, "--trainer.limit_train_batches", 0), "No step was trained"),
        (fit_args(*pair, *PAPER, "--model.warmup", 50), "before adaptation"),
        (["fit", "--ckpt_path", resume, "--data.target", other], "--init_from"),
        (fit_args(*pair, "--data.target", other), "given twice"),
    ):
        assert message in refusal(capsys, *args)

    class Stop(Callback):
        def on_train_batch_end(self, runner, *_):
            runner.should_stop = True

    with pytest.raises(InputError, match="stopped at step 1, before adaptation"):
        fitted(small_model(), PairedDataModule(SOURCE, TARGET[0]), 50, callbacks=[Stop()])


def test_labels_that_were_all_trained_on_are_no_test(capsys):
    np.save("bare.npy", TARGET[0])
    Path("few.csv").write_text("item,label\n0,0\n40,1\n")
    labels = "--data.target_labels", "few.csv"
    for target in ("bare.npy", save("t.npz", *TARGET)):
        run = fit_command(save("s.npz", *SOURCE), target, *PAPER, *labels)
        assert "trained on" in refusal(capsys, "test", "--ckpt_path", run / "last.ckpt", *labels)


def test_an_epoch_has_as_many_steps_on_any_number_of_devices(monkeypatch):
    monkeypatch.setattr(loaders, "rank_and_size", lambda: (0, 4))
    assert len(PairedDataModule(SOURCE, TARGET[0], 10).train_dataloader()) == 12


def test_ctrl_c_exits_with_130_and_says_how_to_go_on(pair, capsys, monkeypatch):
    original, handler = CKBClassifier.training_step, signal.getsignal(signal.SIGINT)

    def step(model, *batch):
        if model.global_step == 3:
            raise KeyboardInterrupt
        return original(model, *batch)

    monkeypatch.setattr(CKBClassifier, "training_step", step)
    with pytest.raises(SystemExit) as stop:
        fit_command(*pair, *PAPER, "--save_every_n_steps", 2)
    signal.signal(signal.SIGINT, handler)
    assert stop.value.code == 130 and "--ckpt_path runs/version_0/last" in capsys.readouterr().err


def test_a_run_in_epochs_ends_the_same_after_a_resume_or_with_reloaded_loaders(pair):
    def run(*callbacks, path=None, **settings):
        model, data = small_model(), PairedDataModule(*pair, 16, steps_per_epoch=4)
        settings |= {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
        trainer(-1, max_epochs=3, **settings).fit(model, data, ckpt_path=path)
        return model

    whole = run(ModelCheckpoint(".", "{epoch}", save_top_k=-1))
    assert_same_weights(whole, run(path="epoch=0.ckpt"))
    assert_same_weights(whole, run(reload_dataloaders_every_n_epochs=1))


def test_a_validation_loss_changes_nothing():
    def run(logs):
        class Own(CKBClassifier):
            def validation_step(self, batch, index):
                if logs:
                    self.log("val_loss", self.compute_loss(batch)[0], batch_size=1)

        both = {
            "source": DataLoader(TensorDataset(*SOURCE), 80),
            "target": DataLoader(TARGET[0], 60),
        }
        model = small_model(Own, num_classes=4, **RECOMMENDED)
        trainer(12).fit(model, both, CombinedLoader(both, "min_size"))
        return model

    assert_same_weights(run(True), run(False))


def test_a_finished_run_resumes_to_the_same_summary_from_any_url(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    runs = [quiet_run(source=pair[0], target=pair[1], seed_everything=n).fit() for n in (1, 2)]
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for run in runs:
            url = f"http://127.0.0.1:{server.server_port}/{run.folder}/last.ckpt"
            again = quiet_run(ckpt_path=url).fit()
            assert_same_weights(again.model, run.model)
            assert again.summary | {"data": 0, "commands": 0} == run.summary | {
                "data": 0,
                "commands": 0,
            }
        server.shutdown()


def test_every_rank_has_the_first_ones_drawn_seed(pair, monkeypatch):
    seeds = []
    for rank in "01":
        monkeypatch.setenv("LOCAL_RANK", rank)
        seeds.append(quiet_run(source=pair[0], seed_everything=True).data.hparams["seed"])
    assert seeds[0] == seeds[1] == int(os.environ["PL_GLOBAL_SEED"]) != 0


def test_a_list_of_devices_is_kept_for_a_resume():
    assert SavedRunSettings({"devices": [2]}, None, False, DecisionRequest()).settings[
        "devices"
    ] == [2]


def test_a_fit_takes_a_precision_plugin_and_leaves_the_seed_and_the_backbone_alone():
    backbone = nn.Sequential(nn.Linear(24, 8), nn.BatchNorm1d(8))
    before = {name: value.clone() for name, value in backbone.state_dict().items()}
    state, plugins = (
        torch.manual_seed(123).get_state(),
        {"plugins": [MixedPrecision("bf16-mixed", "cpu")]},
    )
    run = quiet_run(source=SOURCE, target=TARGET[0], model={"backbone": backbone}, trainer=plugins)
    assert run.fit().trainer.precision == "bf16-mixed" and torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
    backbone.load_state_dict(run.model.network.backbone.module.state_dict())
    assert not torch.equal(backbone[0].weight, before["0.weight"])
    assert len(set(suggest(run.model, DataLoader(TARGET[0], 64), 5))) == 5


def test_wandb_runs_can_be_compared(pair, monkeypatch):
    seen, finish = [], wandb.Run.finish

    def record(run, **options):
        seen.append((run.name, dict(run.config), dict(run.summary)))
        finish(run, **options)

    monkeypatch.setattr(wandb.Run, "finish", record)
    scores = summary(fit_command(*pair, "--config", "wandb", steps=20))["scores"]
    fit_command(*pair, "--config", "wandb", "--config", "method/mcc", steps=50)
    (name, config, logged), other = seen
    assert (name, config["method"]) == ("recommended: s → t", "recommended")
    assert (other[0], other[1]["method"]) == ("mcc: s → t", "mcc")
    assert logged["test/gain"] == pytest.approx(scores["test/accuracy"] - scores["before/accuracy"])
    recalls = [logged[f"class_recall/{number}"] for number in range(4)]
    assert np.mean(recalls) == pytest.approx(scores["test/mean_class_accuracy"])
    assert "estimate/gain" in logged and {"lr-Adam/head", "estimate/gain"} <= other[2].keys()
    assert [key for key in logged if key.endswith("source_accuracy")] == ["val/source_accuracy"]


def test_a_wandb_logger_of_the_users_own_is_remembered_and_outlives_the_fit(pair):
    logger = WandbLogger(project="mine", mode="offline")
    run = quiet_run("method/ckb", source=pair[0], target=pair[1], trainer={"logger": logger}).fit()
    assert run.predict().count == 120 and run.validate() and run.test()
    kept = torch.load(run.folder / "last.ckpt")["ckb_run"]["wandb"]
    assert (kept["project"], kept["id"], kept["offline"]) == ("mine", logger.version, True)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normed", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_a_weight_normalised_classifier_adapts_and_opens_at_the_command_line(pair, normed):
    own = nn.Sequential(nn.Linear(24, 8), nn.BatchNorm1d(8), nn.ReLU(), normed(nn.Linear(8, 4)))
    expected, model = own.eval()(TARGET[0]), CKBClassifier.from_classifier(own)
    torch.testing.assert_close(model(TARGET[0]), expected)
    (runner := trainer(5)).fit(model, PairedDataModule(target=pair[1]))
    runner.save_checkpoint("own.ckpt")
    ckb("predict", "--ckpt_path", "own.ckpt")
    ckb("export", "--ckpt_path", "own.ckpt", "--output", "own.pt2")
    assert column("predictions.csv") == model.predict(pair[1]).predictions
    assert json.loads(Path("own.json").read_text())["classes"] == list("0123")


def test_the_command_line_takes_a_custom_backbone_by_its_class(pair):
    (runner := trainer(5)).fit(
        model := small_model(backbone=nn.Linear(24, 8)), PairedDataModule(*pair)
    )
    runner.save_checkpoint("own.ckpt")
    backbone = {
        "class_path": "torch.nn.Linear",
        "init_args": {"in_features": 24, "out_features": 8},
    }
    flags = "--ckpt_path", "own.ckpt", "--model.backbone", json.dumps(backbone)
    ckb("predict", *flags)
    ckb("export", *flags, "--output", "own.pt2")
    assert column("predictions.csv") == model.predict(pair[1]).predictions
    assert Path("own.pt2").is_file()


@pytest.mark.parametrize("forwards", [True, False])
def test_a_wrapper_self_trains_with_our_callbacks_and_is_told_if_it_lacks_them(forwards):
    class Wrapper(LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = small_model(**RECOMMENDED)

        def configure_callbacks(self):
            return self.inner.configure_callbacks() if forwards else []

        def training_step(self, batch, index):
            return self.inner.compute_loss(batch)[0]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    data = PairedDataModule(SOURCE, TARGET[0])
    if not forwards:
        with pytest.raises(InputError, match="configure_callbacks"):
            fitted(Wrapper(), data, 40, limit_val_batches=0)
        return
    model = fitted(Wrapper(), data, 40, limit_val_batches=0).inner
    assert model.self_training.estimate and model.predict(TARGET[0]).predictions == list(
        map(str, TARGET[1].tolist())
    )


def test_an_average_of_the_weights_with_own_loaders_and_an_unknown_width():
    both = {
        "source": DataLoader(TensorDataset(*SOURCE), 80, True),
        "target": DataLoader(TARGET[0], 60, True),
    }
    model = fitted(small_model(num_classes=4), both, 40, callbacks=[EMAWeightAveraging(decay=0.5)])
    assert (model.eval()(TARGET[0]).argmax(1) == TARGET[1]).float().mean() > 0.9
