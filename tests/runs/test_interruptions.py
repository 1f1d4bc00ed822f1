"""Signals, full disks and requeued jobs."""

import os
import resource
import signal
from pathlib import Path

import pytest
import torch

from ckb_lightning import CKBClassifier
from tests.helpers import PAPER, assert_same_weights, blobs, ckb, fit_args, fit_command, save
from tests.processes import ckb_in_child_process, wait_for_file


@pytest.mark.slow
def test_sigterm_saves_and_says_how_to_go_on(blob_files):
    extra = *PAPER, "--data.steps_per_epoch", 1000, "--trainer.log_every_n_steps", 1
    with ckb_in_child_process(*fit_args(*blob_files, *extra, steps=200)) as child:
        wait_for_file("runs/version_0/metrics.csv", child)
        os.kill(child.pid, signal.SIGTERM)
    message = Path("stderr.txt").read_text()
    assert child.exitcode == 143
    assert "ckb fit --ckpt_path runs/version_0/last.ckpt" in message
    assert 0 < torch.load("runs/version_0/last.ckpt")["global_step"] < 200
    ckb("fit", "--ckpt_path", "runs/version_0/last.ckpt", "--pictures", "false")
    uninterrupted = fit_command(*blob_files, *extra, root="all", steps=200)
    assert_same_weights(Path("runs/version_1"), uninterrupted)


def limit_file_size():
    """Make any write past 9,000 bytes of a file fail, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))


@pytest.mark.parametrize("method", [(), PAPER])
def test_a_full_disk_is_a_plain_error_on_any_stream(method):
    inputs, labels = blobs(90)
    blob_files = 2 * [save("кот.npz", inputs, labels)]
    args = fit_args(*blob_files, *method)
    with ckb_in_child_process(*args, prepare=limit_file_size, encoding="cp1252") as child:
        child.join()
    printed = Path("stdout.txt").read_text("cp1252")
    message = Path("stderr.txt").read_text("cp1252")
    assert child.exitcode == 2
    assert "no room" in message
    assert "Traceback" not in message
    assert "Source: 90" in printed
    assert not list(Path().rglob("*.part"))


@pytest.mark.slow
def test_a_requeued_job_goes_on(blob_files, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    uninterrupted = fit_command(*blob_files, *PAPER, root="whole", steps=9)
    steps = []
    original = CKBClassifier.training_step

    def step(model, *batch):
        steps.append(model.global_step)
        if len(steps) == 7:
            raise KeyboardInterrupt
        return original(model, *batch)

    monkeypatch.setattr(CKBClassifier, "training_step", step)
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit):
        fit_command(*blob_files, *PAPER, "--save_every_n_steps", 2, steps=9)
    signal.signal(signal.SIGINT, handler)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    requeued = fit_command(*blob_files, *PAPER, "--save_every_n_steps", 2, steps=9)
    assert_same_weights(requeued, uninterrupted)
    assert steps == [0, 1, 2, 3, 4, 5, 6, 6, 7, 8]


def test_ctrl_c_exits_with_130_and_says_how_to_go_on(cluster_files, capsys, monkeypatch):
    original = CKBClassifier.training_step
    handler = signal.getsignal(signal.SIGINT)

    def step(model, *batch):
        if model.global_step == 3:
            raise KeyboardInterrupt
        return original(model, *batch)

    monkeypatch.setattr(CKBClassifier, "training_step", step)
    with pytest.raises(SystemExit) as stop:
        fit_command(*cluster_files, *PAPER, "--save_every_n_steps", 2)
    signal.signal(signal.SIGINT, handler)
    assert stop.value.code == 130
    assert "--ckpt_path runs/version_0/last" in capsys.readouterr().err
