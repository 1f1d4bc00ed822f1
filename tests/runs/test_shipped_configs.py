"""Each shipped config does what it is for."""

import functools

import numpy as np
import pytest
import torch
import yaml

from ckb_lightning import from_config
from ckb_lightning.storage.shipped_configs import CONFIG_FOLDER, shipped_names
from tests.helpers import PAPER, blobs, fit_command, rows, save, summary, weights

#: Each of these configs has a test of its own.
OTHER_INPUTS = "images", "multilingual", "quickstart", "frozen", "signals", "texts"
GENERAL = [name for name in shipped_names() if not name.startswith(("benchmark/", "wandb"))]
ADAPTING = [name for name in GENERAL if name not in (*OTHER_INPUTS, "method/source_only")]


def config_parameter(name):
    """Return a config's name as a parameter, marked ``accuracy`` if the ensemble may predict.

    Beside another method, the ensemble only makes the estimate, which is not checked here.
    """
    if name.startswith("method/") and name != "method/recommended":
        return name
    return pytest.param(name, marks=pytest.mark.accuracy)


@pytest.fixture(scope="module")
def fit_shifted(tmp_path_factory):
    """Return a cached function that fits a config to a target with one class moved onto another."""
    folder = tmp_path_factory.mktemp("shifted")
    for name, count, shift in (("source", 150, 0), ("target", 120, np.array([5, -5, 0, 0, 0, 0]))):
        save(f"{folder}/{name}.npz", *blobs(count, shift))

    @functools.cache
    def fit(name, *flags):
        short = "--model.bottleneck", 16, "--data.batch_size", 16, "--trainer.max_steps", 30
        vector_files = folder / "source.npz", folder / "target.npz"
        flags = "--config", name, *short, "--model.lr", 0.01, *flags
        return fit_command(*vector_files, *flags, root=folder)

    return fit


@pytest.mark.slow
@pytest.mark.parametrize("name", [config_parameter(name) for name in ADAPTING])
def test_shipped_configs_adapt(name, fit_shifted):
    run = fit_shifted(name)
    task = ("--config", "regression") if name == "regression" else ()
    scores = summary(run)["scores"]
    baseline = summary(fit_shifted("method/source_only", *task))["scores"]
    if name == "regression":
        assert scores["test/mae"] < 0.9 * baseline["test/mae"]
    else:
        assert scores["test/accuracy"] > baseline["test/accuracy"] + 0.15
    if name.startswith("method/"):
        assert summary(run)["method"] == name.removeprefix("method/")
    has_no_weighted_term = name in ("method/recommended", "method/target_statistics")
    if name.startswith("method/") and not has_no_weighted_term:
        terms = yaml.safe_load((run / "config.yaml").read_text())["model"]["losses"]
        logged = {key[6:] for key in rows(run / "metrics.csv")[0] if key.startswith("train/")}
        built_in = set() if "symnets" in terms else {"supervised"}  # That term includes it.
        assert logged == {"loss", *built_in, *terms}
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
    sweep = yaml.safe_load((CONFIG_FOLDER / "sweep.yaml").read_text())
    fixed = sweep["command"][sweep["command"].index("fit") + 1 : -1]
    ranges = {name: spec for name, spec in sweep["parameters"].items() if "values" in spec}
    flags = [f"--{name}={spec['values'][0]}" for name, spec in ranges.items()]
    assert sweep["metric"]["name"] in summary(fit_command(*vector_files, *fixed, *flags))["scores"]
