"""The commands that use a trained model: predict, test, suggest, monitor and export."""

import json
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from ckb_lightning import from_config
from ckb_lightning.readers import text_files
from tests import surface
from tests.helpers import PAPER, RELEASED, blobs, ckb, column, fit_command, refusal, rows, summary
from tests.processes import ckb_in_fresh_process
from tests.samples import town_table


@pytest.mark.slow
def test_a_checkpoint_alone_predicts_in_a_new_process(image_run):
    shutil.copy(image_run / "last.ckpt", "moved.ckpt")
    result = ckb_in_fresh_process("predict", "--ckpt_path", "moved.ckpt", "--output", "again.csv")
    assert (result.returncode, result.stderr) == (0, "")
    assert rows("again.csv") == rows(image_run / "predictions.csv")


@pytest.mark.parametrize(
    ("command", "name"), [("validate", "val/score"), ("test", "test/accuracy")]
)
def test_a_checkpoint_alone_gives_the_fits_scores(vector_run, command, name):
    scores = getattr(from_config(ckpt_path=vector_run / "last.ckpt"), command)()
    assert scores[name] == pytest.approx(summary(vector_run)["scores"][name])
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_predict_never_writes_over_its_input(vector_run, image_run, images, vector_files, capsys):
    path = vector_run / "last.ckpt"
    config = vector_run / "config.yaml"
    shutil.copy(vector_files[1], "new.npz")
    for output in (path, config, *vector_files, "new.npz"):
        args = "--ckpt_path", path, "--config", config, "--data.target", "new.npz"
        assert "one of the inputs" in refusal(capsys, "predict", *args, "--output", output)
    args = "--ckpt_path", image_run / "last.ckpt", "--output", images / "target/red/red_0.png"
    assert "is an image" in refusal(capsys, "predict", *args)


def test_predict_does_not_take_a_source_for_the_old_target(vector_run, vector_files, capsys):
    args = "--ckpt_path", vector_run / "last.ckpt", "--data.source", vector_files[0]
    assert "Give it as --data.target" in refusal(capsys, "predict", *args)


def test_extra_columns_and_formulas():
    features, labels = blobs(60)
    np.savez("data.npz", features=features, labels=np.array(["=1+1", "-1", "@x"])[labels])
    run = fit_command("data.npz", "data.npz", *PAPER, steps=30)
    extras = "--probabilities", "true", "--embeddings", "true"
    ckb("predict", "--ckpt_path", run / "last.ckpt", "--output", "out/p.csv", *extras)
    written = rows("out/p.csv")
    assert [row["prediction"] for row in written[:3]] == ["'=1+1", "-1", "'@x"]
    assert written[1]["probability_-1"] == written[1]["confidence"]
    assert len(written[0]) == 3 + 3 + 16


@pytest.mark.slow
def test_predict_keeps_the_rows_beside_a_bad_image(image_run, images, capsys):
    shutil.copytree(images / "target", "new")
    Path("new/=bad.jpg").write_text("not an image")
    ckb("predict", "--ckpt_path", image_run / "last.ckpt", "--data.target", "new")
    assert "=bad.jpg (not an image" in capsys.readouterr().err
    assert column("predictions.csv") == ["", *column(image_run / "predictions.csv")]
    assert column("predictions.csv", "item")[0] == "'=bad.jpg"


def test_every_later_command_takes_a_saved_estimator(town_estimator, serving_flags, capsys):
    rows, labels = town_table(120, 1)
    ckb("predict", *serving_flags)
    assert column("predictions.csv") == town_estimator.predict(rows).tolist()
    ckb("test", *serving_flags)
    assert f"{town_estimator.score(rows, labels):.1%} on 120" in capsys.readouterr().out
    ckb("suggest", *serving_flags, "--count", 7)
    assert len(column("suggested.csv", "item")) == 7
    ckb("monitor", *serving_flags)
    assert json.loads(Path("monitor/monitor.json").read_text())["batches"][0]["labelled"] == 120
    ckb("fit", "--init_from", *serving_flags[1:], "--pictures=false")
    assert summary(Path("runs/version_0"))["scores"]["test/accuracy"] > 0.9


@pytest.mark.slow
def test_serving_imports_no_lightning(serving_flags, vector_run):
    program = f"""
import sys
from ckb_lightning import Predictor
from ckb_lightning.cli import main
Predictor.load({str(vector_run / "last.ckpt")!r})
Predictor.load({str(RELEASED / "0.1.0/recommended/last.ckpt")!r})
for command in ("predict", "test", "suggest", "monitor"):
    main([command, *{serving_flags!r}])
main(["export", *{serving_flags[:2]!r}, "--output", "model.pt2"])
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()[-1]
    assert not {"lightning", "torchmetrics", "timm", "wandb"} & set(loaded.split())


def test_later_commands_offer_no_flag_of_training(serving_flags, capsys):
    of_the_fit = [x for x in surface.flags("monitor") if x.startswith(("--model", "--trainer"))]
    assert "torch.nn.Linear" not in surface.printed("monitor", "--help")
    own_code = ["--model.backbone", "--model.backbone.help", "--model_class"]
    assert of_the_fit == [*own_code, "--trainer.accelerator"]
    for command in ("predict", "test", "suggest", "monitor"):
        assert "no setting 'model.lr'" in refusal(capsys, command, *serving_flags, "--model.lr", 1)


@pytest.mark.parametrize("command", ["predict", "test", "suggest", "monitor", "export"])
def test_later_commands_take_a_runs_config(command, vector_run):
    output = () if command == "test" else ("--output", "out.pt2" if command == "export" else "out")
    config = "--config", vector_run / "config.yaml"
    ckb(command, "--ckpt_path", vector_run / "last.ckpt", *config, *output)
    assert command == "test" or Path(output[1]).exists()


def test_a_slip_in_a_config_is_named(serving_flags, capsys):
    Path("mine.yaml").write_text("data: {targte: new.csv}")
    message = refusal(capsys, "predict", *serving_flags, "--config", "mine.yaml")
    assert "did you mean 'data.target'" in message


def test_predict_keeps_labels_that_someone_typed(serving_flags, capsys):
    Path("labels.csv").write_text("item,label\n0,ant\n1,\n")
    assert "holds labels" in refusal(capsys, "predict", *serving_flags, "--output", "labels.csv")
    assert Path("labels.csv").read_text() == "item,label\n0,ant\n1,\n"


@pytest.mark.parametrize("command", ["predict", "suggest"])
def test_an_output_replaces_only_a_file_of_its_own_kind(serving_flags, capsys, command):
    shutil.copy("new.csv", "mine.csv")
    assert "would be lost" in refusal(capsys, command, *serving_flags, "--output", "mine.csv")
    assert Path("mine.csv").read_bytes() == Path("new.csv").read_bytes()
    for _ in range(2):
        ckb(command, *serving_flags, "--output", "out.csv")


@pytest.mark.slow
def test_predicts_memory_does_not_grow_with_the_rows(serving_flags, monkeypatch):
    monkeypatch.setattr(text_files, "PIECE_BYTES", 2**15)
    peaks = []
    for count in (2_000, 20_000):
        town_table(count, 1)[0].to_csv("new.csv", index=False)
        tracemalloc.start()
        ckb("predict", *serving_flags, "--output", f"{count}.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
    assert column("20000.csv", "item") == list(map(str, range(20_000)))
