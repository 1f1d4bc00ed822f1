"""Config files: how they stack, and how a saved one repeats its run."""

from pathlib import Path

import pytest
import torch
import yaml

from ckb_lightning import from_config
from ckb_lightning.cli.training_commands import run_command
from tests.helpers import assert_same_weights, ckb, dataset, fit_command, rows, summary


@pytest.mark.slow
def test_saved_config_repeats_a_run_and_keeps_the_checkpoint_flag(vector_run):
    config = "--config", vector_run / "config.yaml"
    for _ in range(2):
        ckb("fit", *config, "--trainer.default_root_dir", "again")
    assert_same_weights(Path("again/version_1"), vector_run)
    ckb("predict", "--ckpt_path", vector_run / "last.ckpt", *config)
    ckb("predict", "--ckpt_path", vector_run / "last.ckpt")
    expected = rows(vector_run / "predictions.csv")
    assert rows("predictions.csv") == rows("predictions_1.csv") == expected


@pytest.mark.slow
def test_a_config_from_python_gives_the_command_lines_model(vector_files):
    data = "--data.source", vector_files[0], "--data.target", vector_files[1]
    short = "--trainer.max_steps", 12, "--pictures=false"
    ckb("fit", "--config", "method/recommended", *data, *short)
    settings = {"trainer": {"max_steps": 12}, "pictures": False}
    source, target = vector_files
    run = from_config("method/recommended", source=source, target=target, **settings)
    torch.rand(3)
    assert run.fit().summary | {"commands": 0} == summary(Path("runs/version_0")) | {"commands": 0}
    assert_same_weights(run.model, Path("runs/version_0"))
    config = Path("runs/version_0/config.yaml").read_text()
    assert (run.folder / "config.yaml").read_text() == config
    assert run.test()["test/accuracy"] == pytest.approx(run.summary["scores"]["test/accuracy"])
    objects = from_config("method/recommended", source=dataset(50), target=dataset(40), **settings)
    assert objects.model.hparams == run.model.hparams


def test_configs_stack(vector_files):
    flags = ["--config", "features", "--config", "method/ckb_mmd", "--config", "method/ckb"]
    flags += ["--model.losses.ckb.init_args.weight", "0.5", "--trainer.max_epochs", "2"]
    data = [
        "--data.source",
        str(vector_files[0]),
        "--data.target",
        str(vector_files[1]),
        "--pictures",
        "false",
    ]
    program = run_command("fit", [*flags, *data, "--data.steps_per_epoch", "3"])
    terms = program.model.objective.terms
    assert {name: term.weight for name, term in terms.items()} == {"entropy": 0.05, "ckb": 0.5}
    assert (program.trainer.max_steps, program.trainer.global_step) == (-1, 6)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_in_any_encoding(vector_files, encoding):
    Path("mine.yaml").write_text("# Größe\r\nmodel:\r\n  epsilon: 1e-1\r\n", encoding=encoding)
    run = fit_command(*vector_files, "--config", "mine.yaml")
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["epsilon"] == 0.1
