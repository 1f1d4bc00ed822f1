"""The command line, as users run it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.loggers import WandbLogger
from PIL import Image

from ckb_lightning.callbacks.findings import Findings, warning_signs
from ckb_lightning.cli.configs import FOLDER, shipped_names
from ckb_lightning.cli.program import Program
from ckb_lightning.cli.runs import default_precision
from ckb_lightning.schema import Schema
from tests.helpers import (
    assert_same_weights,
    blobs,
    ckb,
    ckb_process,
    column,
    fit_args,
    fit_command,
    refusal,
    rows,
)


@pytest.fixture
def pair(vectors):
    return vectors / "source.npz", vectors / "target.npz"


def summary(run):
    return json.loads((run / "summary.json").read_text())


def test_a_fit_is_quiet_and_leaves_its_files(pair):
    result = ckb_process(*fit_args(*pair, "--pictures", "true", steps=40))
    assert (result.returncode, result.stderr) == (0, "")
    assert "runs/version_0/last.ckpt" in result.stdout and "target accuracy" in result.stdout
    run = Path("runs/version_0")
    for name in ("curves", "domains", "class_shares", "confusion"):
        assert np.array(Image.open(run / f"{name}.png")).std() > 10
    found = rows(run / "predictions.csv")
    assert list(found[0]) == ["item", "prediction", "confidence"]
    assert [row["item"] for row in found] == [str(number) for number in range(101)]
    right = (
        np.array(column(run / "predictions.csv")) == np.array(["ant", "bee", "cat"])[blobs(101)[1]]
    )
    assert summary(run)["scores"]["test/accuracy"] == pytest.approx(right.mean())
    assert {"train/ckb", "train/entropy", "val/score"} <= rows(run / "metrics.csv")[0].keys()


def test_a_checkpoint_alone_predicts_in_a_new_process(image_run):
    shutil.copy(image_run / "last.ckpt", "moved.ckpt")
    result = ckb_process("predict", "--ckpt_path", "moved.ckpt", "--output", "again.csv")
    assert (result.returncode, result.stderr) == (0, "")
    assert rows("again.csv") == rows(image_run / "predictions.csv")


@pytest.mark.parametrize(
    ("command", "name"), [("validate", "val/score"), ("test", "test/accuracy")]
)
def test_a_checkpoint_alone_gives_the_fits_scores(vector_run, command, name):
    program = Program([command, "--ckpt_path", str(vector_run / "last.ckpt")])
    assert program.trainer.callback_metrics[name] == pytest.approx(
        summary(vector_run)["scores"][name]
    )
    assert not list(Path().iterdir())


def test_saved_config_repeats_a_run_and_keeps_the_checkpoint_flag(vector_run):
    config = "--config", vector_run / "config.yaml"
    for _ in range(2):
        ckb("fit", *config, "--trainer.default_root_dir", "again")
    assert_same_weights(Path("again/version_1"), vector_run)
    ckb("predict", "--ckpt_path", vector_run / "last.ckpt", *config)
    ckb("predict", "--ckpt_path", vector_run / "last.ckpt")
    assert (
        rows("predictions.csv") == rows("predictions_1.csv") == rows(vector_run / "predictions.csv")
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["predict", "--output", "x.csv"], "needs a trained model"),
        (["predict", "--ckpt_path", "gone.ckpt"], "no file at gone.ckpt"),
        (["fti"], "did you mean 'fit'"),
        (["fit"], "No source was given"),
        (["fit", "--config", "ckb"], "did you mean 'method/ckb'"),
        (["fit", "--data.source", "gone"], "'gone' does not exist"),
        (["fit", "--data.sorce", "x"], "did you mean 'data.source'"),
        (["fit", "--data.batch_size", "many"], "data.batch_size"),
        (["fit", "--model.epsilon", "0"], "epsilon must be above 0"),
        (["fit", "--trainer.accelerator", "abacus"], "abacus"),
        (["fit", "--config", "quickstart", "--model.backbone", "resnet5"], "no backbone 'resnet5'"),
    ],
)
def test_mistakes_get_a_short_message(capsys, args, message):
    text = refusal(capsys, *args)
    assert message in text and len(text) < 600
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model.bottleneck", "[8]"], "differs from the checkpoint's [16]"),
        (["--config", "method/mcc"], "model.losses"),
        (["--config", "regression"], "is for classification"),
        (["--data.image_size", "64"], "size 32"),
    ],
)
def test_flags_that_conflict_with_a_checkpoint_are_refused(image_run, capsys, flags, message):
    assert message in refusal(capsys, "predict", "--ckpt_path", image_run / "last.ckpt", *flags)


def test_predict_never_writes_over_its_input(vector_run, capsys):
    path = vector_run / "last.ckpt"
    assert "one of the inputs" in refusal(capsys, "predict", "--ckpt_path", path, "--output", path)


def test_extra_columns_and_formulas():
    features, labels = blobs(60)
    np.savez("data.npz", features=features, labels=np.array(["=1+1", "-1", "@x"])[labels])
    run = fit_command("data.npz", "data.npz", steps=30)
    extras = "--probabilities", "true", "--embeddings", "true"
    ckb("predict", "--ckpt_path", run / "last.ckpt", "--output", "out/p.csv", *extras)
    found = rows("out/p.csv")
    assert [row["prediction"] for row in found[:3]] == ["'=1+1", "-1", "'@x"]
    assert found[1]["probability_-1"] == found[1]["confidence"] and len(found[0]) == 3 + 3 + 16


def test_predict_keeps_the_rows_beside_a_bad_image(image_run, images, capsys):
    shutil.copytree(images / "target", "new")
    Path("new/=bad.jpg").write_text("not an image")
    ckb("predict", "--ckpt_path", image_run / "last.ckpt", "--data.target", "new")
    assert "=bad.jpg (not an image" in capsys.readouterr().err
    assert column("predictions.csv") == ["", *column(image_run / "predictions.csv")]
    assert column("predictions.csv", "item")[0] == "'=bad.jpg"


GENERAL = [name for name in shipped_names() if not name.startswith(("benchmark/", "wandb"))]


@pytest.mark.parametrize("name", [name for name in GENERAL if name not in ("quickstart", "frozen")])
def test_shipped_configs_train(name, pair):
    run = fit_command(*pair, "--config", name, "--data.batch_size", 16, "--trainer.max_steps", 30)
    scores = summary(run)["scores"]
    assert scores["val/source_mae"] < 0.8 if name == "regression" else scores["test/accuracy"] > 0.6
    if name.startswith("method/"):
        terms = yaml.safe_load((run / "config.yaml").read_text())["model"]["losses"]
        logged = {key[6:] for key in rows(run / "metrics.csv")[0] if key.startswith("train/")}
        assert logged == {"loss", "supervised", *terms}


def test_select_keeps_the_best_epoch(pair):
    run = fit_command(*pair, "--config", "select", "--data.steps_per_epoch", 3)
    assert (run / "checkpoints/best.ckpt").is_file()


def test_configs_stack(pair):
    flags = ["--config", "features", "--config", "method/ckb_mmd", "--config", "method/ckb"]
    flags += ["--model.losses.ckb.init_args.weight", "0.5", "--trainer.max_epochs", "2"]
    data = ["--data.source", str(pair[0]), "--data.target", str(pair[1]), "--pictures", "false"]
    program = Program(["fit", *flags, *data, "--data.steps_per_epoch", "3"])
    terms = program.model.objective.terms
    assert {name: term.weight for name, term in terms.items()} == {"entropy": 0.05, "ckb": 0.5}
    assert (program.trainer.max_steps, program.trainer.global_step) == (-1, 6)


def test_quick_start_learns():
    ckb("fit", "--config", "quickstart", "--trainer.max_steps", 60, "--pictures", "false")
    assert summary(Path("runs/version_0"))["scores"]["val/source_accuracy"] > 0.8


def test_precision_follows_the_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for supported, expected in ((True, "bf16-mixed"), (False, "16-mixed")):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda answer=supported, **_: answer)
        assert (default_precision("auto"), default_precision("cpu")) == (expected, "32-true")


def test_two_wandb_runs_from_one_folder(images, monkeypatch):
    seen, close = [], Program._close

    def record(self, failed):
        run = next(x for x in self.loggers if isinstance(x, WandbLogger)).experiment
        seen.append((run.id, dict(run.config), dict(run.summary)))
        close(self, failed)

    monkeypatch.setattr(Program, "_close", record)
    Path("config.yaml").write_text("mine")
    for pictures in ("true", "false"):
        extra = "--config", "wandb", "--pictures", pictures, "--trainer.log_every_n_steps", 1
        fit_command(images / "source", images / "target", *extra)
    (first, config, logged), (second, _, _) = seen
    assert first != second and Path("config.yaml").read_text() == "mine"
    assert config["trainer"]["max_steps"] == 6 and config["seed_everything"] == 0
    assert {"train/ckb", "val/score", "test/accuracy", "pictures/domains"} <= logged.keys()
    assert logged["least_confident"]["nrows"] == 18


@pytest.mark.parametrize(
    ("predictions", "accuracies", "expected"),
    [
        ([0, 1, 2] * 50, [0.9, 0.89], []),
        ([1] * 150, [0.9], ["Possible collapse: 100% of the target is predicted as 'b'"]),
        ([0, 0, 0, 1] * 50, [0.9], ["The target's predicted class shares are far"]),
        ([0, 1, 2] * 50, [0.9, 0.7], ["Source accuracy fell from 90.0% to 70.0%"]),
    ],
)
def test_summary_warnings(predictions, accuracies, expected):
    schema = Schema("classification", "vectors", [2], ["a", "b", "c"])
    history = {"val/source_accuracy": list(enumerate(accuracies))}
    findings = Findings(
        schema, {}, history, np.array(predictions), None, np.arange(30) % 3, None, {}
    )
    signs = warning_signs(findings)
    assert len(signs) == len(expected) and all(map(str.startswith, signs, expected))


def test_compare_on_vectors_a_checkpoint_and_a_backbone(pair, vector_run, images, capsys):
    np.save("bare.npy", blobs(80, 1.5)[0])
    quick = "--permutations", 19, "--output", "out.json"
    ckb("compare", "--data.source", pair[0], "--data.target", pair[1], *quick)
    found = json.loads(Path("out.json").read_text())
    # The target is only moved, which MMD sees.
    assert found["mmd"]["p_value"] == 0.05 and "true labels" in capsys.readouterr().out
    bare = "--data.source", pair[0], "--data.target", "bare.npy"
    ckb("compare", *bare, *quick)
    assert "CKB needs labels" in capsys.readouterr().out
    ckb("compare", *bare, "--ckpt_path", vector_run / "last.ckpt", *quick)
    assert "predicted labels" in capsys.readouterr().out
    same = "--data.source", images / "source", "--data.target", images / "source"
    ckb("compare", *same, "--model.backbone", "lenet", "--data.image_size", 28, *quick)
    assert json.loads(Path("out.json").read_text())["ckb"] == pytest.approx(
        {"value": 0, "p_value": 1}, abs=1e-4
    )


def test_the_sweep_config_names_real_flags_and_a_logged_score(pair):
    sweep = yaml.safe_load((FOLDER / "sweep.yaml").read_text())
    fixed = sweep["command"][sweep["command"].index("fit") + 1 : -1]
    ranges = {name: spec for name, spec in sweep["parameters"].items() if "values" in spec}
    flags = [f"--{name}={spec['values'][0]}" for name, spec in ranges.items()]
    assert sweep["metric"]["name"] in summary(fit_command(*pair, *fixed, *flags))["scores"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_in_any_encoding(pair, encoding):
    Path("mine.yaml").write_text("# Größe\r\nmodel:\r\n  epsilon: 1e-1\r\n", encoding=encoding)
    run = fit_command(*pair, "--config", "mine.yaml")
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["epsilon"] == 0.1


def test_resuming_shows_progress_and_keeps_its_seed(vector_run, capsys):
    resume = "fit", "--ckpt_path", vector_run / "last.ckpt", "--trainer.default_root_dir", "more"
    assert "checkpoint's 0" in refusal(capsys, *resume, "--seed_everything", 5)
    ckb(*resume, "--trainer.max_steps", 45, "--pictures", "false")
    assert "45/45" in capsys.readouterr().out
