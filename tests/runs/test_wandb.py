"""What a run sends to Weights & Biases, which is offline here."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
import wandb
from lightning.pytorch.loggers import WandbLogger

from ckb_lightning.runs.loggers import keep_console_private
from tests.helpers import PAPER, ckb, fit_command, quiet_run, summary


@pytest.mark.slow
def test_two_wandb_runs_from_one_folder(images, monkeypatch):
    seen, finish = [], wandb.Run.finish

    def record(run, **options):
        seen.append((run.id, dict(run.config), dict(run.summary)))
        finish(run, **options)

    monkeypatch.setattr(wandb.Run, "finish", record)
    Path("config.yaml").write_text("mine")
    for pictures in ("true", "false"):
        extra = "--config", "wandb", "--pictures", pictures, "--trainer.log_every_n_steps", 1
        fit_command(images / "source", images / "target", *extra)
    (first, config, logged), (second, _, _) = seen
    assert first != second
    assert Path("config.yaml").read_text() == "mine"
    assert config["trainer"]["max_steps"] == 6
    assert config["seed_everything"] == 0
    assert {"train/supervised", "val/score", "test/accuracy", "pictures/domains"} <= logged.keys()
    assert "report" not in logged


@pytest.mark.slow
def test_a_resume_keeps_its_wandb_run_and_its_settings(blob_files, monkeypatch):
    seen = []
    stored = []
    finish = wandb.Run.finish
    log = wandb.Run.log_artifact

    def record_run(run, **options):
        seen.append((run.id, dict(run.summary)))
        finish(run, **options)

    def record_artifact(*args, **options):
        artifact = log(*args, **options)
        stored.append(artifact)
        return artifact

    monkeypatch.setattr(wandb.Run, "finish", record_run)
    flags = "--config", "wandb", "--trainer.logger.init_args.log_model", "all"
    flags += "--config", "select"
    run = fit_command(*blob_files, *PAPER, *flags, "--save_every_n_steps", 2)
    monkeypatch.setattr(wandb.Run, "log_artifact", record_artifact)
    ckb("fit", "--ckpt_path", run / "last.ckpt", "--trainer.max_steps", 9, "--log_report")
    (first, _), (second, logged) = seen
    assert first == second
    assert {"estimate/accuracy", "report", "verdict"} <= logged.keys()
    assert any(x.type == "model" and "model.ckpt" in x.manifest.entries for x in stored)
    kept = torch.load("runs/version_1/last.ckpt")["ckb_run"]
    assert (kept["save_every_n_steps"], kept["best"][0]["monitor"]) == (2, "val/score")
    assert kept["wandb"]["log_model"] == "all"


@pytest.mark.slow
def test_wandb_runs_can_be_compared(cluster_files, monkeypatch):
    seen, finish = [], wandb.Run.finish

    def record(run, **options):
        seen.append((run.name, dict(run.config), dict(run.summary)))
        finish(run, **options)

    monkeypatch.setattr(wandb.Run, "finish", record)
    scores = summary(fit_command(*cluster_files, "--config", "wandb", steps=20))["scores"]
    fit_command(*cluster_files, "--config", "wandb", "--config", "method/mcc", steps=50)
    (name, config, logged), other = seen
    assert (name, config["method"]) == ("recommended: s → t", "recommended")
    assert (other[0], other[1]["method"]) == ("mcc: s → t", "mcc")
    assert logged["test/gain"] == pytest.approx(scores["test/accuracy"] - scores["before/accuracy"])
    recalls = [logged[f"class_recall/{number}"] for number in range(4)]
    assert np.mean(recalls) == pytest.approx(scores["test/mean_class_accuracy"])
    assert "estimate/gain" in logged
    assert {"lr-Adam/head", "estimate/gain"} <= other[2].keys()
    assert [key for key in logged if key.endswith("source_accuracy")] == ["val/source_accuracy"]


def test_a_wandb_logger_of_the_users_own_is_remembered_and_outlives_the_fit(cluster_files):
    # W&B's service keeps the working folder of the test that started it.
    logger = WandbLogger(project="mine", mode="offline", save_dir=Path.cwd())
    source, target = cluster_files
    run = quiet_run("method/ckb", source=source, target=target, trainer={"logger": logger}).fit()
    assert run.predict().count == 120
    assert run.validate()
    assert run.test()
    kept = torch.load(run.folder / "last.ckpt")["ckb_run"]["wandb"]
    assert (kept["project"], kept["id"], kept["offline"]) == ("mine", logger.version, True)


@pytest.mark.slow
@pytest.mark.parametrize("bands", [5, 6])
def test_a_fit_on_images_of_many_bands_sends_its_pictures(bands, monkeypatch):
    for number in range(48):
        path = Path(("source", "target")[number % 2], str(number // 2 % 2), f"{number}.tif")
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 4000, (32, 32, bands), dtype=np.uint16)
        tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig")
    sent = []
    monkeypatch.setattr(WandbLogger, "log_image", lambda _, name, images: sent.append(name))
    fit_command(Path("source"), Path("target"), *PAPER, "--config=wandb", "--pictures=true")
    assert any(name.startswith("pictures/") for name in sent)


@pytest.mark.parametrize(
    ("settings", "console"),
    [
        (None, "off"),
        (wandb.Settings(quiet=True), "off"),
        ({"console": "wrap"}, "wrap"),
        (wandb.Settings(console="wrap"), "wrap"),
    ],
    ids=range(4),
)
def test_a_logger_object_captures_the_console_only_on_request(settings, console):
    logger = WandbLogger(settings=settings)
    keep_console_private([logger])
    assert logger._wandb_init["settings"]["console"] == console


@pytest.mark.slow
@pytest.mark.parametrize("method", ["method/recommended", "method/ckb"])
def test_wandb_gets_no_cell_without_log_report(method, monkeypatch):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 3)), columns=["a", "b", "label"])
    table.to_csv("s.csv", index=False)
    (table + 0.1).assign(who="Ada Lovelace").to_csv("t.csv", index=False)
    monkeypatch.setattr("sys.argv", ["fit.py", "--data.filter_values", "Ada Lovelace"])
    pictures = []
    monkeypatch.setattr(WandbLogger, "log_image", lambda _, name, images: pictures.append(name))

    logger = WandbLogger(mode="offline", save_dir=Path.cwd())
    data = {"filter_column": "who", "filter_values": ["Ada Lovelace"]}
    settings = {"source": "s.csv", "target": "t.csv", "data": data, "pictures": True}
    quiet_run("regression", method, trainer={"logger": logger}, **settings).fit()
    console = logger.experiment.settings.console
    wandb.finish()

    (record,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert console == "off"
    assert set(pictures) - {"pictures/curves"} == {"pictures/domains"}
    assert b"Ada Lovelace" not in record.read_bytes()
