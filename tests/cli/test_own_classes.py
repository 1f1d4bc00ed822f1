"""The user's own optimiser, scheduler, loss term and subclass at the command line."""

import importlib.util
from pathlib import Path

import pytest
import torch
import yaml

from ckb_lightning import from_config
from ckb_lightning.runs.lightning_forms import translate_flags
from tests.helpers import (
    PAPER,
    assert_same_weights,
    blobs,
    ckb,
    fit_args,
    fit_command,
    forget_module,
    refusal,
    rows,
    save,
    summary,
)

OWN_CODE = """
import torch

from ckb_lightning import CKBClassifier, CKBRegressor


class Penalised(CKBClassifier):
    def __init__(self, strength: float = 1.0, **settings):
        super().__init__(**settings)
        self.strength = strength

    def compute_loss(self, batch):
        loss, losses = super().compute_loss(batch)
        losses["strength"] = torch.tensor(self.strength)
        return loss, losses


class Settled(CKBClassifier):
    def __init__(self, width: int = 4):
        super().__init__(backbone=None, bottleneck=[width])

    def forward(self, inputs):
        return 2 * super().forward(inputs)


class Opinionated(CKBClassifier):
    def __init__(self, lr: float = 0.5, **settings):
        settings.setdefault("epsilon", 0.25)
        super().__init__(lr=lr, **settings)


class Values(CKBRegressor):
    pass
"""


@pytest.fixture(autouse=True)
def own_code(isolated):
    Path("own_models.py").write_text(OWN_CODE)
    forget_module("own_models")


def saved(run):
    return torch.load(run / "last.ckpt", weights_only=True)


ADAMW = {"class_path": "torch.optim.AdamW", "init_args": {"lr": 0.03, "eps": 0.001}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--optimizer", "AdamW", "--optimizer.lr", 0.03, "--optimizer.eps", 0.001],
        ["--model.optimizer=AdamW", "--model.optimizer.init_args.eps=0.001", "--model.lr=0.03"],
        ["--optimizer", yaml.safe_dump(ADAMW)],
        ["--config", "adamw.yaml"],
    ],
)
def test_every_form_of_an_optimiser_overrides_the_presets_rate(blob_files, flags):
    Path("adamw.yaml").write_text(yaml.safe_dump({"optimizer": ADAMW, "lr_scheduler": None}))
    run = fit_command(*blob_files, *PAPER, *flags, "--model.schedule", "constant")
    (group,) = saved(run)["optimizer_states"][0]["param_groups"]
    assert (group["lr"], group["eps"], group["weight_decay"]) == (0.03, 0.001, 0.01)


@pytest.mark.slow
def test_a_runs_config_repeats_its_optimiser_and_scheduler_and_a_resume_keeps_them(blob_files):
    flags = "--optimizer", "RMSprop", "--lr_scheduler", "StepLR", "--lr_scheduler.step_size", 3
    flags += "--model.schedule_interval", "step", "--model.warmup", 1
    whole = fit_command(*blob_files, *PAPER, *flags, steps=8)
    assert saved(whole)["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(1e-4)

    ckb("fit", "--config", whole / "config.yaml", "--trainer.max_steps", 4)
    half = whole.with_name("version_1")
    ckb("fit", "--ckpt_path", half / "last.ckpt", "--trainer.max_steps", 8, "--pictures=false")
    assert_same_weights(whole.with_name("version_2"), whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--model", "own_models.Penalised", "--model.strength", 3],
        ["--model.class_path=own_models.Penalised", "--model.init_args.strength=3"],
        ["--config", "subclass.yaml"],
    ],
)
def test_a_subclass_trains_by_its_own_step_and_default_method(blob_files, flags):
    model = {"class_path": "own_models.Penalised", "init_args": {"strength": 3}}
    Path("subclass.yaml").write_text(yaml.safe_dump({"model": model}))
    run = fit_command(*blob_files, *flags, steps=10)
    assert "3.0" in {row["train/strength"] for row in rows(run / "metrics.csv")}
    assert summary(run)["method"] == "ckb_mmd"


@pytest.mark.slow
def test_a_subclasss_fit_resumes_only_as_that_class(blob_files, capsys):
    run = fit_command(*blob_files, "--model", "own_models.Penalised", "--model.strength", 3)
    resume = "fit", "--ckpt_path", run / "last.ckpt", "--trainer.max_steps", 12, "--pictures=false"
    assert "--model own_models.Penalised" in refusal(capsys, *resume)
    changed = "--model", "own_models.Penalised", "--model.strength", 4
    assert "model.strength is 4" in refusal(capsys, *resume, *changed)

    ckb("fit", "--config", run / "config.yaml", *resume[1:])
    assert "3.0" in {row["train/strength"] for row in rows("runs/version_1/metrics.csv")}


@pytest.mark.slow
def test_a_subclass_with_few_arguments_and_its_own_forward_fits_and_predicts(blob_files, capsys):
    run = fit_command(*blob_files, "--model", "own_models.Settled", "--model.width", 5)
    assert saved(run)["ckb"]["network"]["widths"] == [5]

    forget_module("own_models")
    predict = "predict", "--ckpt_path", run / "last.ckpt"
    assert "--model own_models.Settled" in refusal(capsys, *predict)
    ckb(*predict, "--model", "own_models.Settled")
    assert rows("predictions.csv") == rows(run / "predictions.csv")


def test_a_subclass_keeps_its_own_defaults_and_gets_the_presets_others(blob_files):
    source, target = blob_files
    settings = from_config(source=source, target=target, model_class="own_models.Opinionated").model
    assert (settings.hparams.lr, settings.hparams.epsilon) == (0.5, 0.25)
    assert settings.hparams.backbone == "none"


def test_an_optimiser_keeps_its_own_rate_under_an_implied_preset(blob_files):
    source, target = blob_files
    run = from_config("method/ckb", source=source, target=target, optimizer="Adadelta")
    assert run.settings["model"]["lr"] is None


def test_only_a_named_module_is_imported_from_the_working_folder(blob_files):
    Path("some_optional_library.py").write_text("1 / 0")
    fit_command(*blob_files, "--model", "own_models.Penalised")
    assert importlib.util.find_spec("some_optional_library") is None


@pytest.mark.slow
def test_a_subclass_of_the_regressor_sets_the_task():
    inputs, _ = blobs(90)
    files = save("s.npz", inputs, inputs.sum(1)), save("t.npz", inputs + 1, inputs.sum(1))
    assert "test/mae" in summary(fit_command(*files, "--model", "own_models.Values"))["scores"]


@pytest.mark.slow
def test_a_benchmark_compares_a_subclass_and_an_optimiser_with_a_method(blob_files):
    subclass = "mine=ckb --model own_models.Penalised --model.strength 2"
    args = "benchmark", "--tasks", ":".join(blob_files), "--seeds", 0, "--trainer.max_steps", 4
    ckb(*args, "--methods", subclass, "rms=ckb --optimizer RMSprop")
    configs = [yaml.safe_load(path.read_text()) for path in sorted(Path().rglob("config.yaml"))]
    assert [config["model_class"] for config in configs] == ["own_models.Penalised", None]
    assert configs[1]["model"]["optimizer"]["class_path"].endswith("RMSprop")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "own_models.Absent"], "own_models.py"),
        (["--model", "absent.Model"], "the folder that holds absent.py"),
        (["--model", "broken.Model"], "ZeroDivisionError"),
        (["--model", "torch.nn.Linear"], "no subclass of CKBClassifier"),
        (["--model", "own_models.Penalised", "--config", "regression"], "is for classification"),
        (["--model", "own_models.Settled", "--config", "method/ckb"], "model.bottleneck"),
        (["--model.losses", "{mine: {class_path: absent.Term}}"], "holds absent.py"),
        (["--optimizer", "absent.Lion"], "holds absent.py"),
        (["--optimizer", "Adamw"], "Nor is a class Adamw known"),
        (["--lr_scheduler", "StepLR"], "step_size"),
        (["--config", "two_rates.yaml"], "one setting"),
    ],
)
def test_a_wrong_class_is_refused_with_its_cause(blob_files, capsys, flags, cause):
    Path("broken.py").write_text("1 / 0")
    Path("two_rates.yaml").write_text(yaml.safe_dump({"optimizer": ADAMW, "model": {"lr": 1}}))
    message = refusal(capsys, *fit_args(*blob_files, *flags))
    assert cause in message
    assert "Union" not in message


@pytest.mark.slow
def test_a_plateau_scheduler_goes_by_its_bare_name_and_watches_the_validation_loss(blob_files):
    flags = "--lr_scheduler", "ReduceLROnPlateau", "--lr_scheduler.patience", 0
    flags += "--lr_scheduler.threshold", 0.99, "--data.steps_per_epoch", 2
    (group,) = saved(fit_command(*blob_files, *PAPER, *flags))["optimizer_states"][0][
        "param_groups"
    ]
    assert group["lr"] < 0.01


def test_translating_flags_twice_changes_nothing_more():
    once = translate_flags(["--optimizer", yaml.safe_dump(ADAMW), "--model", "own.Model"])
    assert translate_flags(once) == once
