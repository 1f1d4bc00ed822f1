"""Which rows a run's summary scores, and what its verdict says."""

import re

import numpy as np
import pytest
import torch

from ckb_lightning import from_config
from tests.helpers import ckb, clusters, fit_command, messages, save, summary


def test_labels_that_belie_the_estimate_come_first():
    inputs, labels = clusters([50] * 4, 1)
    files = save("s.npz", *clusters([50] * 4, 0)), save("t.npz", inputs, (labels + 1) % 4)
    run_summary = summary(fit_command(*files, steps=40))
    assert run_summary["verdict"][0].startswith("By 200 labels, 0.0%")
    assert run_summary["estimate"]["low"] > 0.8
    assert [x["code"] for x in run_summary["issues"]] == ["estimate_missed"]
    assert not run_summary["confidence_is_calibrated"]


def test_copied_rows_are_not_scored_and_a_new_class_counts_as_wrong(capsys):
    source = clusters([50] * 3, 0)
    new = clusters([25] * 4, 1)
    target = (torch.cat([x[::3], y]) for x, y in zip(source, new, strict=True))
    flags = "--config", "method/source_only", "--trainer.limit_val_batches", 0
    run = fit_command(save("s.npz", *source), save("t.npz", *target), *flags, steps=40)
    run_summary = summary(run)
    assert run_summary["rows"]["scored"] == 100
    assert run_summary["scores"]["test/accuracy"] == 0.75
    texts = messages(run_summary)
    assert sum("in the source too" in text or "count as wrong" in text for text in texts) == 2
    ckb("test", "--ckpt_path", run / "last.ckpt")
    assert "75.0% on 100 of 150 rows" in capsys.readouterr().out


def test_a_backbone_that_has_learnt_does_not_vouch_that_the_domains_are_alike():
    source, target = torch.rand(2, 60, 3, 8, 8)
    backbone = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 8))
    data = {"source": (source, torch.arange(60) % 2), "target": target}
    shifts = []
    for is_frozen in (True, False):
        model = {"backbone": backbone, "freeze_backbone": is_frozen}
        run = from_config("method/ckb", model=model, data=data, trainer={"max_steps": 6})
        shifts.append(run.fit().summary.get("shift", {}).get("kind"))
    assert shifts == ["none", None]


def test_rows_that_repeat_by_chance_are_scored():
    rng = np.random.default_rng(0)
    tables = rng.integers(0, 3, (2, 300, 4))
    files = []
    for name, table in zip(("s.csv", "t.csv"), tables, strict=True):
        labels = table.sum(1) + rng.normal(size=300) > 4
        files.append(save(name, table, labels.astype(int)))
    assert summary(fit_command(*files, "--config", "method/source_only"))["rows"]["scored"] == 300


def test_a_score_says_how_many_rows_it_covers(capsys):
    inputs, labels = clusters([50] * 4, 1)
    few = np.where(np.arange(200) % 10, np.nan, labels)
    fit_command(save("s.csv", *clusters([50] * 4, 0)), save("t.csv", inputs, few))
    assert "on 20 of 200 rows" in capsys.readouterr().out


def test_a_fit_that_does_not_adapt_says_what_the_labels_taught_it():
    random = np.random.default_rng(0)
    source, target = random.normal(size=(2, 600, 3)).astype("float32")
    known = (source[:, 0] + random.logistic(size=600) > 2.5).astype(int)
    true_labels = (target[:, 0] + random.logistic(size=600) > 0.5).astype(int)
    run = from_config(
        source=(source, known),
        target=target,
        data={"target_labels": dict(enumerate(true_labels[:150]))},
        trainer={"max_steps": 30},
        pictures=False,
    ).fit()
    (sentence,) = [line for line in run.summary["verdict"] if "your 150 labels" in line]
    now, before = (int(x) / 100 for x in re.findall(r"(\d+)%", sentence))
    assert "'1'" in sentence
    assert (now, before) == pytest.approx((true_labels.mean(), known.mean()), abs=0.07)
