"""The command line, as users run it."""

import functools
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import wandb
import yaml
from lightning.pytorch.accelerators import CUDAAccelerator
from PIL import Image

from ckb_lightning import CKBClassifier, from_config
from ckb_lightning.advice.assessment import source_decline
from ckb_lightning.cli.training_commands import run_command
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.evaluation.diagnoses import diagnose_fit
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.evaluation.reference import Reference
from ckb_lightning.runs.precision import default_precision
from ckb_lightning.storage.shipped_configs import FOLDER, shipped_names
from tests.helpers import (
    PAPER,
    assert_same_weights,
    blobs,
    ckb,
    column,
    dataset,
    fit_args,
    fit_command,
    refusal,
    rows,
    summary,
    weights,
)
from tests.processes import ckb_in_fresh_process


@pytest.fixture
def pair(vectors):
    return vectors / "source.npz", vectors / "target.npz"


@pytest.mark.parametrize(
    ("method", "extra_pictures", "logged"),
    [((), [], "val/score"), (PAPER, ["curves"], "train/ckb")],
)
def test_a_fit_is_quiet_and_leaves_its_files(pair, method, extra_pictures, logged):
    result = ckb_in_fresh_process(*fit_args(*pair, *method, "--pictures", "true", steps=40))
    assert (result.returncode, result.stderr) == (0, "")
    assert "runs/version_0/last.ckpt" in result.stdout and "target accuracy" in result.stdout
    run = Path("runs/version_0")
    for name in ("domains", "class_shares", "confusion", *extra_pictures):
        assert np.array(Image.open(run / f"{name}.png")).std() > 10
    found = rows(run / "predictions.csv")
    assert list(found[0]) == ["item", "prediction", "confidence"]
    assert [row["item"] for row in found] == [str(number) for number in range(101)]
    right = (
        np.array(column(run / "predictions.csv")) == np.array(["ant", "bee", "cat"])[blobs(101)[1]]
    )
    assert summary(run)["scores"]["test/accuracy"] == pytest.approx(right.mean())
    assert {logged, "val/score"} <= rows(run / "metrics.csv")[0].keys()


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
        (["fit", "--seed", "1"], "did you mean 'seed_everything'"),
        (["fit", "--trainer.default_root_dir", "memory://runs"], "a local folder"),
        (["fit", "--seed_everything", "-1"], "seed_everything must be from 0"),
        (["fit", "--data.source", "[a,[b]]"], "no list of names"),
        (["fit", "--model.losses.ckb.init_args.weight", "2"], "after a --config method/NAME"),
        (
            ["fit", "--config", "method/ckb", "--model.losses.entropi.init_args.weight", "2"],
            "no loss term 'entropi'",
        ),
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
    assert message in refusal(capsys, "validate", "--ckpt_path", image_run / "last.ckpt", *flags)


def test_predict_never_writes_over_its_input(vector_run, image_run, images, pair, capsys):
    path, config = vector_run / "last.ckpt", vector_run / "config.yaml"
    shutil.copy(pair[1], "new.npz")
    for output in (path, config, *pair, "new.npz"):
        args = "--ckpt_path", path, "--config", config, "--data.target", "new.npz"
        assert "one of the inputs" in refusal(capsys, "predict", *args, "--output", output)
    args = "--ckpt_path", image_run / "last.ckpt", "--output", images / "target/red/red_0.png"
    assert "is an image" in refusal(capsys, "predict", *args)


def test_predict_does_not_take_a_source_for_the_old_target(vector_run, pair, capsys):
    args = "--ckpt_path", vector_run / "last.ckpt", "--data.source", pair[0]
    assert "Give it as --data.target" in refusal(capsys, "predict", *args)


@pytest.mark.parametrize(
    "flags",
    [
        ["--data.exclude_columns", "[patient,", "site]"],
        ["--data.exclude_columns", "patient", "--data.exclude_columns", "site"],
    ],
)
def test_flags_as_people_type_them(flags):
    features, labels = blobs(60)
    table = pd.DataFrame(features, columns=list("abcdef"))
    table.assign(patient=range(60), site="x", label=labels).to_csv("data.csv", index=False)
    flags = [*flags, *PAPER, "--model.bottleneck", 12, "--data.steps_per_epoch", 2]
    run = fit_command("data.csv", "data.csv", *flags, "--trainer.val_check_interval", 5, steps=11)
    model = CKBClassifier.load_from_checkpoint(run / "last.ckpt")
    assert (model.schema.columns, model.network.head.in_features) == (list("abcdef"), 12)
    assert [r["step"] for r in rows(run / "metrics.csv") if r["val/score"]] == ["4", "9", "11"]


def test_a_config_from_python_gives_the_command_lines_model(pair):
    data = "--data.source", pair[0], "--data.target", pair[1]
    ckb(
        "fit",
        "--config",
        "method/recommended",
        *data,
        "--trainer.max_steps",
        12,
        "--pictures=false",
    )
    settings = {"trainer": {"max_steps": 12}, "pictures": False}
    run = from_config("method/recommended", source=pair[0], target=pair[1], **settings)
    torch.rand(3)
    assert run.fit().summary | {"commands": 0} == summary(Path("runs/version_0")) | {"commands": 0}
    assert_same_weights(run.model, Path("runs/version_0"))
    assert (run.folder / "config.yaml").read_text() == Path(
        "runs/version_0/config.yaml"
    ).read_text()
    assert run.test()["test/accuracy"] == pytest.approx(run.summary["scores"]["test/accuracy"])
    objects = from_config("method/recommended", source=dataset(50), target=dataset(40), **settings)
    assert objects.model.hparams == run.model.hparams


def test_extra_columns_and_formulas():
    features, labels = blobs(60)
    np.savez("data.npz", features=features, labels=np.array(["=1+1", "-1", "@x"])[labels])
    run = fit_command("data.npz", "data.npz", *PAPER, steps=30)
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


OTHER_INPUTS = (
    "images",
    "multilingual",
    "quickstart",
    "frozen",
    "signals",
    "texts",
)  # Each has a test of its own.
GENERAL = [name for name in shipped_names() if not name.startswith(("benchmark/", "wandb"))]


@pytest.fixture(scope="module")
def fit_shifted(tmp_path_factory):
    """Fits a config to a target in which one class has moved onto another."""
    folder = tmp_path_factory.mktemp("shifted")
    for name, count, shift in (("source", 150, 0), ("target", 120, np.array([5, -5, 0, 0, 0, 0]))):
        np.savez(
            folder / name, **dict(zip(("features", "labels"), blobs(count, shift), strict=True))
        )

    @functools.cache
    def fit(name, *flags):
        short = "--model.bottleneck", 16, "--data.batch_size", 16, "--trainer.max_steps", 30
        pair = folder / "source.npz", folder / "target.npz"
        return fit_command(*pair, "--config", name, *short, "--model.lr", 0.01, *flags, root=folder)

    return fit


@pytest.mark.parametrize(
    "name", [name for name in GENERAL if name not in (*OTHER_INPUTS, "method/source_only")]
)
@pytest.mark.accuracy
def test_shipped_configs_adapt(name, fit_shifted):
    run, task = fit_shifted(name), ("--config", name) * (name == "regression")
    now, plain = (summary(x)["scores"] for x in (run, fit_shifted("method/source_only", *task)))
    if name == "regression":
        assert now["test/mae"] < 0.9 * plain["test/mae"]
    else:
        assert now["test/accuracy"] > plain["test/accuracy"] + 0.15
    if name.startswith("method/") and name != "method/recommended":
        terms = yaml.safe_load((run / "config.yaml").read_text())["model"]["losses"]
        logged = {key[6:] for key in rows(run / "metrics.csv")[0] if key.startswith("train/")}
        own = set() if "symnets" in terms else {"supervised"}  # That term includes it.
        assert logged == {"loss", *own, *terms}
        # Batch norm alone gains much of that, so the terms must also be seen to pull.
        off = fit_shifted(name, *(f"--model.losses.{term}.init_args.weight=0" for term in terms))
        assert not torch.equal(*(weights(x)["network.bottleneck.0.weight"] for x in (run, off)))


def test_select_keeps_the_best_epoch(pair):
    run = fit_command(*pair, *PAPER, "--config", "select", "--data.steps_per_epoch", 3)
    assert (run / "checkpoints/best.ckpt").is_file()


def test_configs_stack(pair):
    flags = ["--config", "features", "--config", "method/ckb_mmd", "--config", "method/ckb"]
    flags += ["--model.losses.ckb.init_args.weight", "0.5", "--trainer.max_epochs", "2"]
    data = ["--data.source", str(pair[0]), "--data.target", str(pair[1]), "--pictures", "false"]
    program = run_command("fit", [*flags, *data, "--data.steps_per_epoch", "3"])
    terms = program.model.objective.terms
    assert {name: term.weight for name, term in terms.items()} == {"entropy": 0.05, "ckb": 0.5}
    assert (program.trainer.max_steps, program.trainer.global_step) == (-1, 6)


@pytest.mark.accuracy
def test_quick_start_gains_on_the_target():
    def accuracy(*configs):
        run = from_config("quickstart", *configs, trainer={"max_steps": 200}, pictures=False)
        return run.fit().summary["scores"]["test/accuracy"]

    assert accuracy("method/ckb_mmd") > accuracy("method/source_only") + 0.05


def test_precision_follows_the_device(monkeypatch):
    monkeypatch.setattr(CUDAAccelerator, "is_available", lambda: True)
    for capabilities, expected in (("8.6\n9.0", "bf16-mixed"), ("8.6\n7.5", "16-mixed")):
        monkeypatch.setattr(subprocess, "check_output", lambda *_, text, x=capabilities: x)
        assert default_precision("auto") == expected and not torch.cuda.is_initialized()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for supported, expected in ((True, "bf16-mixed"), (False, "16-mixed")):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda answer=supported, **_: answer)
        assert (default_precision("auto"), default_precision("cpu")) == (expected, "32-true")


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
    assert first != second and Path("config.yaml").read_text() == "mine"
    assert config["trainer"]["max_steps"] == 6 and config["seed_everything"] == 0
    assert {"train/supervised", "val/score", "test/accuracy", "pictures/domains"} <= logged.keys()
    assert "report" not in logged


@pytest.mark.parametrize(
    ("counts", "chances", "expected"),
    [
        ([50, 50], [0.02, 0.98], ["one_class"]),
        ([8, 92], [0.02, 0.98], []),
        ([50, 50], [0.3, 0.7], []),
    ],
)
def test_one_class_is_an_issue_only_where_the_source_has_more(counts, chances, expected):
    schema = Schema(CLASSIFICATION, "vectors", [2], ["a", "b"], counts=counts)
    (outcomes := Outcomes(schema)).add(np.ones(100), np.tile(chances, (100, 1)), None)
    found = diagnose_fit(outcomes, Reference([], None, None, np.empty(0)), schema)
    assert [issue.code for issue in found.issues] == expected


def test_a_source_score_that_falls_is_an_issue():
    falls, stays = ({"val/source_accuracy": [[0, 0.9], [1, last]]} for last in (0.7, 0.89))
    assert "fell from 90.0% to 70.0%" in source_decline(falls, 100)[
        0
    ].message and not source_decline(stays, 100)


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
    # Only the 15 held-out rows are tested, and as the network gets them: it has learnt the others.
    np.save("same.npy", blobs(400)[0])
    ckb("compare", *bare[:3], "same.npy", "--ckpt_path", vector_run / "last.ckpt", *quick)
    assert all(
        json.loads(Path("out.json").read_text())[n]["p_value"] > 0.05 for n in ("mmd", "ckb")
    )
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
