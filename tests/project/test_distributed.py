"""Two processes on gloo over loopback."""

import os
import socket
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import ckb, column, fit_args, rows
from tests.processes import child_process, ckb_in_fresh_process
from tests.project import distributed_job

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    """Return a port on the loopback interface that nothing listens on."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_as_rank(rank, port):
    """Run the job as one of two processes, in the environment that ``torchrun`` would give it."""
    os.environ |= LOOPBACK | {
        "TORCHELASTIC_RUN_ID": "test",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "GROUP_RANK": "0",
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
    }
    distributed_job.main(2)


@pytest.mark.slow
@pytest.mark.full_training  # A child that cannot be forked would train in full in any case.
def test_two_processes_match_one():
    distributed_job.main(1)
    port = free_port()
    with (
        child_process(run_as_rank, 0, port) as rank_0,
        child_process(run_as_rank, 1, port) as rank_1,
    ):
        pass
    assert (rank_0.exitcode, rank_1.exitcode) == (0, 0)
    one, first, second = (torch.load(f"{name}.pt") for name in ("1_0", "2_0", "2_1"))
    torch.testing.assert_close(first["weights"], one["weights"], rtol=0, atol=2e-5)
    for name in ("recipe", "several sources, then none"):
        torch.testing.assert_close(first[name], one[name], rtol=0, atol=1e-3)
    torch.testing.assert_close(first["own networks"], second["own networks"], rtol=0, atol=0)
    both = torch.cat([first["batch"], second["batch"]])
    assert torch.equal(both, one["batch"])
    assert len(both.unique(dim=0)) == 32
    assert first["scores"] == second["scores"]
    assert first["scores"].pop("sketched") == pytest.approx(one["scores"]["exact"], rel=0.05)
    del one["scores"]["sketched"]
    assert first["scores"] == pytest.approx(one["scores"], abs=1e-5)
    assert column("predictions2.csv") == column("predictions1.csv")


@pytest.mark.slow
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
