"""No file that is called safe to share holds anyone's cell."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import wandb
from hypothesis import given
from hypothesis import strategies as st

from ckb_lightning.core.privacy import shared_quantiles
from tests.helpers import PAPER, blobs, ckb

PLANTED = (48213.75, 91377.25, 73519.5)


def people(rows, payout):
    features, labels = blobs(rows)
    table = pd.DataFrame(features.round(3), columns=list("abcdef")).assign(label=labels)
    table["employer"] = np.resize(["acme", "globex", "initech", "acme"], rows)
    table["patient"] = [f"Canary {number // 3}" for number in range(rows)]
    table["ssn"] = [f"SSN-{rows}-{number:05d}" for number in range(rows)]
    table["payout"], table["bonus"] = 0.0, np.nan
    table.loc[9, "payout"] = payout
    return table


def fit(*flags):
    source, target = people(150, PLANTED[0]), people(120, PLANTED[1])
    source.loc[7, "employer"], source.loc[11, "bonus"] = "Zebediah Canary", PLANTED[2]
    source.to_csv("source.csv", index=False)
    target.to_csv("target.csv", index=False)
    files = "--data.source", "source.csv", "--data.target", "target.csv"
    ckb("fit", *files, "--data.exclude_columns", "ssn", "--trainer.max_steps", 10, *flags)
    return Path("runs/version_0")


def leaves(value):
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, torch.Tensor):
        value = value.flatten().tolist()
    if isinstance(value, list | tuple):
        return [leaf for part in value for leaf in leaves(part)]
    return [value]


def bytes_below(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize("method", [(), PAPER])
def test_checkpoints_and_exports_hold_no_cell_of_a_few_rows(method):
    checkpoint = fit(*method, "--pictures=false") / "last.ckpt"
    ckb("export", "--ckpt_path", checkpoint, "--output", "model.pt2")
    for content in (torch.load(checkpoint), json.loads(Path("model.json").read_text())):
        found = leaves(content)
        assert "globex" in found
        assert not [x for x in found if "canary" in str(x).lower() or x in PLANTED]


@given(st.lists(st.integers(0, 10**6), min_size=5, max_size=40, unique=True), st.floats(0, 1))
def test_a_quantile_of_distinct_values_is_none_of_them(values, level):
    (quantile,) = shared_quantiles(np.array(values, float), [level])
    assert min(values) < quantile < max(values) and quantile not in values


@pytest.mark.parametrize("others", [[0] * 59 + [100] * 60, [1, 2, 90, 100]])
def test_a_median_does_not_follow_the_one_row_that_has_it(others):
    medians = {shared_quantiles(np.array([*others, x]), [0.5])[0] for x in (37.25, 41.5)}
    assert len(medians) == 1


@pytest.mark.parametrize("log_report", [False, True])
def test_rows_reach_wandb_only_with_their_own_switch(log_report):
    run = fit("--config", "wandb", "--log_report", log_report)
    flags = "--data.target", "target.csv", "--by", "patient", "--log_report", log_report
    ckb("monitor", "--ckpt_path", run / "last.ckpt", "--config", "wandb", *flags)
    wandb.teardown()
    sent = bytes_below(run / "wandb"), bytes_below("wandb")
    assert b"val/score" in sent[0] and b"drift" in sent[1]
    assert [bool(re.search(rb"[Cc]anary \d", part)) for part in sent] == [log_report] * 2
    assert b"SSN-" not in bytes_below("runs") + bytes_below("monitor") + sent[1]
