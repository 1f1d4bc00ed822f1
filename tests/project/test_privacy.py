"""No file that is called safe to share holds anyone's cell."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import wandb
from lightning.pytorch.callbacks import ModelCheckpoint

from ckb_lightning import AdaptiveClassifier, CKBClassifier, PairedDataModule, from_config, monitor
from ckb_lightning.core.tensors import tensors_in
from ckb_lightning.labelling.stack_members import Trees
from tests.helpers import PAPER, ROOT, blobs, ckb, clusters, quiet_run, small_model, trainer
from tests.samples import SOURCE, TARGET

PLANTED = (48213.75, 91377.25, 73519.5)


def people(rows, payout):
    """Return a table of patients, in which one row has a payout."""
    features, labels = blobs(rows)
    table = pd.DataFrame(features.round(3), columns=list("abcdef")).assign(label=labels)
    table["employer"] = np.resize(["acme", "globex", "initech", "acme"], rows)
    table["patient"] = [f"Canary {number // 3}" for number in range(rows)]
    table["ssn"] = [f"SSN-{rows}-{number:05d}" for number in range(rows)]
    table["payout"] = 0.0
    table["bonus"] = np.nan
    table.loc[9, "payout"] = payout
    return table


def fit(*flags):
    """Fit tables that hold the ``PLANTED`` values and rare names, and return the run's folder."""
    source = people(150, PLANTED[0])
    target = people(120, PLANTED[1])
    source.loc[7, "employer"] = "Zebediah Canary"
    source.loc[11, "bonus"] = PLANTED[2]
    source.to_csv("source.csv", index=False)
    target.to_csv("target.csv", index=False)
    files = "--data.source", "source.csv", "--data.target", "target.csv"
    ckb("fit", *files, "--data.exclude_columns", "ssn", "--trainer.max_steps", 10, *flags)
    return Path("runs/version_0")


def leaves(value):
    """Return every key and scalar in nested dicts, lists and tensors."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, torch.Tensor):
        value = value.flatten().tolist()
    if isinstance(value, list | tuple):
        return [leaf for part in value for leaf in leaves(part)]
    return [value]


def bytes_below(folder):
    """Return the joined contents of every file below a folder."""
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.slow
@pytest.mark.parametrize("method", [(), PAPER])
def test_checkpoints_and_exports_hold_no_cell_of_a_few_rows(method):
    checkpoint = fit(*method, "--pictures=false") / "last.ckpt"
    ckb("export", "--ckpt_path", checkpoint, "--output", "model.pt2")
    for content in (torch.load(checkpoint), json.loads(Path("model.json").read_text())):
        stored = leaves(content)
        assert "globex" in stored
        assert not [x for x in stored if "canary" in str(x).lower() or x in PLANTED]


@pytest.mark.slow
@pytest.mark.parametrize("log_report", [False, True])
def test_rows_reach_wandb_only_with_their_own_switch(log_report):
    wandb.teardown()  # With the service of an earlier test, the run's log may not be written.
    run = fit("--config", "wandb", "--log_report", log_report)
    flags = "--data.target", "target.csv", "--by", "patient", "--log_report", log_report
    ckb("monitor", "--ckpt_path", run / "last.ckpt", "--config", "wandb", *flags)
    wandb.teardown()
    sent = bytes_below(run / "wandb"), bytes_below("wandb")
    assert b"val/score" in sent[0]
    assert b"drift" in sent[1]
    assert [bool(re.search(rb"[Cc]anary \d", part)) for part in sent] == [log_report] * 2
    assert b"SSN-" not in bytes_below("runs") + bytes_below("monitor") + sent[1]


@pytest.mark.parametrize("groups", ["visitor", np.arange(150) // 6], ids=["column", "array"])
def test_a_category_that_one_group_has_is_not_stored(groups):
    table = people(150, 0)[["a", "b", "employer", "label"]]
    labels = table.pop("label")
    table["name"] = [f"Canary {row // 6}" for row in range(150)]
    table.loc[:5, "employer"] = "Canary and Sons"
    if isinstance(groups, str):
        table[groups] = np.arange(150) // 6
    model = AdaptiveClassifier(random_state=0).fit(table, labels, X_target=table, groups=groups)
    model.predictor_.save("model.ckpt")

    stored = leaves(torch.load("model.ckpt"))
    assert "globex" in stored
    assert not [x for x in stored if "canary" in str(x).lower()]
    assert model.score(table, labels) > 0.6


@pytest.mark.parametrize("heavy_weight", [1, 60])
def test_every_leaf_of_a_tree_has_five_rows(heavy_weight):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(1500, 4)).astype("float32")
    labels = 4 * inputs[:, 0] * inputs[:, 1] + 3 * inputs[:, 2] + rng.normal(size=1500) > 0
    labels[0] = not labels[0]
    weights = np.where(np.arange(1500) == 0, heavy_weight, 1)
    network = AdaptiveClassifier(random_state=0).fit(inputs, labels, weights).predictor_.network
    rows = network.embed(torch.tensor(inputs))

    forests = [member for member in network.calibration.stack.members if isinstance(member, Trees)]
    assert forests
    for trees in forests:
        nodes = trees.roots.flatten().expand(len(rows), -1)
        for _ in range(trees.depth):
            goes_right = rows.gather(1, trees.columns[nodes]) > trees.thresholds[nodes]
            nodes = trees.children[nodes] + goes_right
        assert nodes.unique(return_counts=True)[1].min() >= 5


def test_a_tiny_monitored_batch_gets_no_histogram():
    inputs, labels = blobs(150)
    table = pd.DataFrame(inputs).add_prefix("x")
    model = AdaptiveClassifier(random_state=0).fit(table, labels, X_target=table + 0.01)
    tiny, large = (monitor(model, table[:rows] + 9)["batches"][0] for rows in (15, 60))
    assert tiny["columns"]
    assert not tiny["histograms"]
    assert large["histograms"]


def holds_a_row(path, *domains):
    """Return whether a checkpoint's tensors contain all the values of any row of the domains."""
    stored = torch.cat([x.flatten().float() for x in tensors_in(torch.load(path))])
    is_stored = np.isin(torch.cat(domains), stored)
    return is_stored.all(1).any()


@pytest.mark.slow
@pytest.mark.full_training
def test_no_checkpoint_holds_a_row(cluster_files):
    saver = ModelCheckpoint("all", "{step}", save_top_k=-1, every_n_train_steps=1)
    data = {"source": cluster_files[0], "target": cluster_files[1], "target_labels": {0: 0, 40: 1}}
    learning = {"backbone": torch.nn.Linear(24, 7)}
    trained = quiet_run(model=learning, data=data, trainer={"callbacks": [saver]}, pictures=True)
    runs = trained.fit(), quiet_run(data=data, pictures=True).fit()
    for path in [*Path("all").iterdir(), *(run.folder / "last.ckpt" for run in runs)]:
        assert not holds_a_row(path, SOURCE[0], TARGET[0])
        # Nor anything that was computed from a row.
        assert not {144, 160, 120, 264} & {n for x in tensors_in(torch.load(path)) for n in x.shape}


def test_an_old_checkpoint_loses_its_rows_when_it_is_resumed():
    old = ROOT / "tests/released/0.2.0/regression/middle.ckpt"
    folder = ROOT / "tests/released/0.1.0"
    data = {"source": folder / "source.csv", "target": folder / "target.csv"}
    run = from_config(ckpt_path=old, data=data, pictures=False).fit()
    new = torch.load(run.folder / "last.ckpt")
    assert any("_extra_state" in key for key in torch.load(old)["state_dict"])
    assert all(key.startswith("network.") for key in new["state_dict"])
    assert all("before" not in state for state in new["callbacks"].values())


def test_the_reference_has_aggregates_of_enough_rows_only():
    inputs, labels = clusters([200, 200, 3], 0)
    data = PairedDataModule((inputs, labels), TARGET[0], val_fraction=0)
    runner = trainer(3)
    runner.fit(small_model(), data)
    runner.save_checkpoint("model.ckpt")
    predictor = CKBClassifier.load_from_checkpoint("model.ckpt").predictor
    reference = predictor.reference
    embeddings = predictor.network.embed(inputs[:400])
    assert reference.source.rows.tolist() == [200, 200]
    assert reference.target.rows.sum() == pytest.approx(120)
    edges = reference.columns[0].edges
    below = (inputs[200:400, :1].numpy() <= edges).sum(0)
    assert reference.source.events[1, : len(edges)].tolist() == below.tolist()
    assert not np.isin(edges, inputs[:, 0].double()).any()
    np.testing.assert_allclose(reference.centres, embeddings.view(2, 200, -1).mean(1), atol=1e-5)
