"""Each shipped config does what it is for."""

import functools

import numpy as np
import pytest
import torch
import yaml

from ckb_lightning import from_config
from ckb_lightning.storage.shipped_configs import FOLDER, shipped_names
from tests.helpers import PAPER, blobs, fit_command, rows, summary, weights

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
        vector_files = folder / "source.npz", folder / "target.npz"
        return fit_command(
            *vector_files, "--config", name, *short, "--model.lr", 0.01, *flags, root=folder
        )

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


def test_select_keeps_the_best_epoch(vector_files):
    run = fit_command(*vector_files, *PAPER, "--config", "select", "--data.steps_per_epoch", 3)
    assert (run / "checkpoints/best.ckpt").is_file()


@pytest.mark.accuracy
def test_quick_start_gains_on_the_target():
    def accuracy(*configs):
        run = from_config("quickstart", *configs, trainer={"max_steps": 200}, pictures=False)
        return run.fit().summary["scores"]["test/accuracy"]

    assert accuracy("method/ckb_mmd") > accuracy("method/source_only") + 0.05


def test_the_sweep_config_names_real_flags_and_a_logged_score(vector_files):
    sweep = yaml.safe_load((FOLDER / "sweep.yaml").read_text())
    fixed = sweep["command"][sweep["command"].index("fit") + 1 : -1]
    ranges = {name: spec for name, spec in sweep["parameters"].items() if "values" in spec}
    flags = [f"--{name}={spec['values'][0]}" for name, spec in ranges.items()]
    assert sweep["metric"]["name"] in summary(fit_command(*vector_files, *fixed, *flags))["scores"]
