"""Signals, full disks, requeues and resumes, and what several devices and float16 can spoil."""

import copy
import os
import resource
import shutil
import signal
import zipfile
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
import torch
import wandb
from lightning.pytorch.plugins import MixedPrecision, TorchSyncBatchNorm

from ckb_lightning import CKBClassifier, InputError, PairedDataModule
from ckb_lightning import export as exporting
from ckb_lightning.runs.benchmark import _split_task
from tests.helpers import (
    PAPER,
    assert_same_weights,
    blobs,
    ckb,
    dataset,
    fit_args,
    fit_command,
    fitted,
    refusal,
    save,
    small_model,
)
from tests.processes import ckb_in_child_process, wait_for_file


@pytest.fixture
def pair():
    return save("s.npz", *blobs(90)), save("t.npz", *blobs(80, 1))


def test_sigterm_saves_and_says_how_to_go_on(pair):
    extra = *PAPER, "--data.steps_per_epoch", 1000, "--trainer.log_every_n_steps", 1
    with ckb_in_child_process(*fit_args(*pair, *extra, steps=300)) as child:
        wait_for_file("runs/version_0/metrics.csv", child)
        os.kill(child.pid, signal.SIGTERM)
    message = Path("stderr.txt").read_text()
    assert child.exitcode == 143 and "ckb fit --ckpt_path runs/version_0/last.ckpt" in message
    assert 0 < torch.load("runs/version_0/last.ckpt")["global_step"] < 300
    ckb("fit", "--ckpt_path", "runs/version_0/last.ckpt", "--pictures", "false")
    assert_same_weights(Path("runs/version_1"), fit_command(*pair, *extra, root="all", steps=300))


def limit_file_size():
    """Make any write past 9,000 bytes of a file fail, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))


@pytest.mark.parametrize("method", [(), PAPER])
def test_a_full_disk_is_a_plain_error_on_any_stream(method):
    inputs, labels = blobs(90)
    pair = 2 * [save("кот.npz", inputs, labels)]
    args = fit_args(*pair, *method)
    with ckb_in_child_process(*args, prepare=limit_file_size, encoding="cp1252") as child:
        child.join()
    printed = Path("stdout.txt").read_text("cp1252")
    message = Path("stderr.txt").read_text("cp1252")
    assert child.exitcode == 2 and "no room" in message and "Traceback" not in message
    assert "Source: 90" in printed and not list(Path().rglob("*.part"))


def test_a_checkpoint_with_zeroed_bytes_is_refused(vector_run, capsys):
    content = (vector_run / "last.ckpt").read_bytes()
    weights = (
        torch.load(vector_run / "last.ckpt")["state_dict"]["network.head.weight"].numpy().tobytes()
    )
    Path("bad.ckpt").write_bytes(content.replace(weights, bytes(len(weights))))
    assert "checksum" in refusal(capsys, "predict", "--ckpt_path", "bad.ckpt")


def test_a_resume_refuses_changed_data_and_allows_moved_data(pair, capsys):
    resume = "fit", "--ckpt_path", fit_command(*pair) / "last.ckpt", "--pictures", "false"
    shutil.move("t.npz", "moved.npz")
    save("t.npz", *blobs(80, 2))
    assert "t.npz has changed" in refusal(capsys, *resume)
    ckb(*resume, "--data.target", "moved.npz", "--trainer.max_steps", 8)
    assert "not the one" not in capsys.readouterr().err


def test_a_resume_keeps_its_wandb_run_and_its_settings(pair, monkeypatch):
    seen, stored, finish, log = [], [], wandb.Run.finish, wandb.Run.log_artifact
    monkeypatch.setattr(
        wandb.Run, "finish", lambda r, **k: (seen.append((r.id, dict(r.summary))), finish(r, **k))
    )
    flags = (
        "--config",
        "wandb",
        "--trainer.logger.init_args.log_model",
        "true",
        "--config",
        "select",
    )
    run = fit_command(*pair, *PAPER, *flags, "--save_every_n_steps", 2)
    monkeypatch.setattr(
        wandb.Run, "log_artifact", lambda *a, **k: stored.append(x := log(*a, **k)) or x
    )
    ckb("fit", "--ckpt_path", run / "last.ckpt", "--trainer.max_steps", 9, "--log_report")
    (first, _), (second, logged) = seen
    assert first == second and {"estimate/accuracy", "report", "verdict"} <= logged.keys()
    assert any(x.type == "model" and "model.ckpt" in x.manifest.entries for x in stored)
    kept = torch.load("runs/version_1/last.ckpt")["ckb_run"]
    assert (kept["save_every_n_steps"], kept["best"][0]["monitor"]) == (2, "val/score")


def test_a_requeued_job_goes_on(pair, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    whole, steps, original = (
        fit_command(*pair, *PAPER, root="whole", steps=9),
        [],
        CKBClassifier.training_step,
    )

    def step(model, *batch):
        steps.append(model.global_step)
        if len(steps) == 7:
            raise KeyboardInterrupt
        return original(model, *batch)

    monkeypatch.setattr(CKBClassifier, "training_step", step)
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit):
        fit_command(*pair, *PAPER, "--save_every_n_steps", 2, steps=9)
    signal.signal(signal.SIGINT, handler)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert_same_weights(fit_command(*pair, *PAPER, "--save_every_n_steps", 2, steps=9), whole)
    assert steps == [0, 1, 2, 3, 4, 5, 6, 6, 7, 8]


def test_float16_that_skips_every_step_is_an_error_and_sgd_is_not_fused():
    model = small_model(optimizer="sgd")
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**60))
    with pytest.raises(InputError, match="All 4 steps overflowed"):
        fitted(model, PairedDataModule(dataset(60), dataset(50)), 4, plugins=plugin)
    assert not model.trainer.optimizers[0].defaults["fused"]


def test_synchronised_batch_norm_keeps_activations_and_both_statistics():
    model, images = (
        CKBClassifier(3, "test_efficientnet", pretrained=False),
        torch.rand(2, 3, 32, 32),
    )
    plain, sync, (upkeep, _) = (
        copy.deepcopy(model.eval()),
        TorchSyncBatchNorm(),
        model.configure_callbacks(),
    )
    runner = SimpleNamespace(callbacks=[], lr_scheduler_configs=[], global_step=1)
    upkeep.setup(runner, model, "fit")
    upkeep.on_fit_start(runner, sync.apply(model))  # In the order that Lightning has on GPUs.
    assert isinstance(model.network.backbone.module.bn1, torch.nn.SyncBatchNorm)
    torch.testing.assert_close(model.eval()(images), plain(images), rtol=1e-4, atol=0)
    upkeep.on_fit_end(runner, sync.revert(model))
    torch.testing.assert_close(model.eval()(images), plain(images), rtol=1e-4, atol=0)
    assert "network.backbone.module.bn1.running_var_source" in model.state_dict()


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


def test_exports_hold_no_paths_and_split_large_weights(monkeypatch):
    model = fitted(small_model(bottleneck=[200]), PairedDataModule(dataset(60), dataset(50)))
    monkeypatch.setattr(exporting.writer, "_MOST_ONNX_BYTES", 100)
    assert Path("out/model.onnx.data") in exporting.export(model, "out")
    found = onnxruntime.InferenceSession("out/model.onnx").run(None, {"inputs": blobs(5)[0]})[0]
    torch.testing.assert_close(torch.tensor(found), model.predict(blobs(5)[0]).probabilities)
    with zipfile.ZipFile("out/model.pt2") as archive:
        assert not any(
            b".py" in archive.read(name) for name in archive.namelist() if "json" in name
        )
