"""``ckb benchmark``, which runs tasks, methods and seeds and tabulates them."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import wandb

from ckb_lightning.runs.benchmark import _split_task
from ckb_lightning.runs.results import markdown_table
from tests.helpers import blobs, ckb, refusal, rows


@pytest.mark.slow
def test_benchmark_survives_a_failure_and_resumes(vectors, capsys):
    shutil.copy(vectors / "source.npz", "a.npz")
    shutil.copy(vectors / "target.npz", "b.npz")
    args = ["benchmark", "--tasks", "a.npz:c.npz", "a.npz:b.npz", "--methods", "ckb"]
    args += ["--seeds", 0, "--lambdas", 0.1, 1, "--trainer.max_steps", 8, "--output", "out"]
    assert "2 of 4 runs failed" in refusal(capsys, *args)
    assert sorted(row["status"] for row in rows("out/runs.csv")) == ["failed"] * 2 + ["ok"] * 2
    np.savez("c.npz", features=blobs(40)[0])
    ckb(*args)
    assert [row["status"] for row in rows("out/runs.csv")] == ["ok"] * 4
    assert len(list(Path("out").rglob("summary.json"))) == 4
    assert "ckb, label-free choice" in Path("out/table.md").read_text()
    assert "other settings (model.lr)" in refusal(capsys, *args, "--model.lr", 0.1)


@pytest.mark.slow
def test_an_interrupted_run_continues_and_wandb_groups_runs(vectors, monkeypatch):
    groups, finish = [], wandb.Run.finish

    def interrupt_once(run, **options):
        groups.append(run.group)
        finish(run, **options)
        if len(groups) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(wandb.Run, "finish", interrupt_once)
    data = "--data.source", vectors / "source.npz", "--data.target", vectors / "target.npz"
    args = "benchmark", *data, "--methods", "mcc", "--seeds", 0, "--trainer.max_steps", 8
    for expected in ([], ["ok"]):
        with pytest.raises(SystemExit) if not expected else contextlib.nullcontext():
            ckb(*args, "--config", "wandb", "--output", "study")
        results = [json.loads(path.read_text()) for path in Path().rglob("result.json")]
        assert [result["status"] for result in results] == expected
    assert groups == ["study", "study"]


def test_table_gives_mean_deviation_and_the_label_free_choice():
    runs = pd.DataFrame(
        [
            {"source": "a", "target": "b", "method": "ckb", "alignment_weight": weight}
            | {"epsilon": None, "seed": seed, "test/accuracy": accuracy, "val/score": score}
            for weight, seed, accuracy, score in [
                (1, 0, 0.9, 0.5),
                (1, 1, 0.8, 0.5),
                (9, 0, 0.5, 0.6),
                (9, 1, None, None),
            ]
        ]
    )
    assert markdown_table(runs).splitlines()[2:5] == [
        "| ckb, label-free choice | 65.0 ± 21.2 |",
        "| ckb, λ 1 | 85.0 ± 7.1 |",
        "| ckb, λ 9 | 50.0 (1 of 2 seeds) |",
    ]


def test_a_benchmark_takes_one_device_and_drive_letters(capsys):
    assert "one device" in refusal(capsys, "benchmark", "--tasks", "a:b", "--trainer.devices", 2)
    for names in (
        ["C:/a", "D:\\b"],
        ["a", "w"],
        ["demo:mnist", "demo:uci"],
        ["a.npz", "/b"],
        ["a", "/b"],
    ):
        assert _split_task(":".join(names)) == names


def test_a_benchmark_does_not_mix_runs_with_and_without_labels(cluster_files, capsys):
    args = "benchmark", "--tasks", ":".join(cluster_files), "--methods", "source_only", "--seeds", 0
    ckb(*args, "--trainer.max_steps", 2)
    Path("few.csv").write_text("item,label\n0,0\n")
    changed = "--trainer.max_steps", 2, "--data.target_labels", "few.csv"
    assert "other settings (data.target_labels)" in refusal(capsys, *args, *changed)
