"""Two processes on gloo over loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, ckb, column, fit_args, rows
from tests.processes import ckb_in_fresh_process
from tests.project import distributed_job

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def test_two_processes_match_one():
    distributed_job.main(1)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT)}
    subprocess.run(
        [*launch, "-m", "tests.project.distributed_job"], env=environment, check=True, timeout=280
    )
    one, first, second = (torch.load(f"{name}.pt") for name in ("1_0", "2_0", "2_1"))
    torch.testing.assert_close(first["weights"], one["weights"], rtol=0, atol=2e-5)
    for name in ("recipe", "several sources, then none"):
        torch.testing.assert_close(first[name], one[name], rtol=0, atol=1e-3)
    both = torch.cat([first["batch"], second["batch"]])
    assert torch.equal(both, one["batch"])
    assert len(both.unique(dim=0)) == 32
    assert first["scores"] == second["scores"]
    assert first["scores"].pop("sketched") == pytest.approx(one["scores"]["exact"], rel=0.05)
    del one["scores"]["sketched"]
    assert first["scores"] == pytest.approx(one["scores"], abs=1e-5)
    assert column("predictions2.csv") == column("predictions1.csv")


def test_the_command_line_on_two_devices(images):
    extra = "--config", "method/recommended", "--trainer.devices", 2, "--pictures", "true"
    args = fit_args(images / "source", images / "target", *extra)
    result = ckb_in_fresh_process(*args, env=os.environ | LOOPBACK)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Finished") == 1
    assert os.listdir("runs") == ["version_0"]
    assert "Training on 2 devices" in result.stdout
    ckb("predict", "--ckpt_path", "runs/version_0/last.ckpt")
    assert rows("predictions.csv") == rows(Path("runs/version_0/predictions.csv"))
