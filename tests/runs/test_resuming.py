"""A resumed run ends as an uninterrupted one does, and notices changed data."""

import functools
import http.server
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image

from ckb_lightning import PairedDataModule
from ckb_lightning.callbacks import LastCheckpoint
from ckb_lightning.data import preparation
from ckb_lightning.runs.decision_request import DecisionRequest
from ckb_lightning.runs.resumption import SavedRunSettings
from tests.helpers import (
    assert_same_weights,
    blobs,
    ckb,
    fit_args,
    fit_command,
    quiet_run,
    refusal,
    save,
    small_model,
    trainer,
)
from tests.processes import ckb_in_child_process, wait_for_file

AUGMENTED = "--config=method/recommended", "--data.steps_per_epoch=4", "--model.schedule=decay"
PLAIN_ON_CPU = "--pictures", "false", "--trainer.accelerator", "cpu"


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 2])
def test_resume_from_any_step_is_exact(images, monkeypatch, accumulate):
    save = LastCheckpoint._save

    def keep_each(self, trainer):
        save(self, trainer)
        shutil.copy(self.path, f"step{trainer.global_step}.ckpt")

    monkeypatch.setattr(LastCheckpoint, "_save", keep_each)
    extra = *AUGMENTED, "--save_every_n_steps", 1, "--trainer.accumulate_grad_batches", accumulate
    uninterrupted = fit_command(images / "source", images / "target", *extra, steps=10)
    monkeypatch.setattr(LastCheckpoint, "_save", save)
    for step in (1, 4, 7, 10):
        root = "--trainer.default_root_dir", f"r{step}"
        ckb("fit", "--ckpt_path", f"step{step}.ckpt", *root, *PLAIN_ON_CPU)
        assert_same_weights(Path(f"r{step}/version_0"), uninterrupted)


def keep_no_images_in_memory():
    """Make the DataLoader's workers load every image from its file."""
    preparation._MAX_BYTES_IN_MEMORY = 0


@pytest.mark.slow
@pytest.mark.full_training
def test_a_killed_run_with_workers_resumes_exactly(images):
    extra = *AUGMENTED, "--save_every_n_steps", 1
    args = fit_args(images / "source", images / "target", *extra, "--data.num_workers", 1, steps=20)
    with ckb_in_child_process(*args, prepare=keep_no_images_in_memory) as child:
        wait_for_file("runs/version_0/last.ckpt", child)
        time.sleep(0.15)
        os.killpg(child.pid, signal.SIGKILL)
    assert torch.load("runs/version_0/last.ckpt")["global_step"] < 20
    ckb("fit", "--ckpt_path", "runs/version_0/last.ckpt", *PLAIN_ON_CPU)
    uninterrupted = fit_command(
        images / "source", images / "target", *extra, root="whole", steps=20
    )
    assert_same_weights(Path("runs/version_1"), uninterrupted)


def test_resuming_shows_progress_and_keeps_its_seed(vector_run, capsys):
    resume = "fit", "--ckpt_path", vector_run / "last.ckpt", "--trainer.default_root_dir", "more"
    assert "checkpoint's 0" in refusal(capsys, *resume, "--seed_everything", 5)
    ckb(*resume, "--trainer.max_steps", 45, "--pictures", "false")
    assert "45/45" in capsys.readouterr().out


@pytest.mark.slow
def test_a_resume_notices_another_image_of_the_same_size(images, capsys):
    shutil.copytree(images / "target", "t")
    Image.new("RGB", (8, 8), "red").save("t/red/plain.bmp")
    run = fit_command(images / "source", "t", "--config", "method/ckb")
    Image.new("RGB", (8, 8), "blue").save("t/red/plain.bmp")
    assert "has changed" in refusal(capsys, "fit", "--ckpt_path", run / "last.ckpt")


@pytest.mark.slow
def test_a_resume_refuses_changed_data_and_allows_moved_data(blob_files, capsys):
    resume = "fit", "--ckpt_path", fit_command(*blob_files) / "last.ckpt", "--pictures", "false"
    shutil.move("t.npz", "moved.npz")
    save("t.npz", *blobs(80, 2))
    assert "t.npz has changed" in refusal(capsys, *resume)
    ckb(*resume, "--data.target", "moved.npz", "--trainer.max_steps", 8)
    assert "not the one" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_in_epochs_ends_the_same_after_a_resume_or_with_reloaded_loaders(cluster_files):
    def run(*callbacks, path=None, **settings):
        model = small_model()
        data = PairedDataModule(*cluster_files, 16, steps_per_epoch=4)
        settings |= {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
        trainer(-1, max_epochs=3, **settings).fit(model, data, ckpt_path=path)
        return model

    uninterrupted = run(ModelCheckpoint(".", "{epoch}", save_top_k=-1))
    assert_same_weights(uninterrupted, run(path="epoch=0.ckpt"))
    assert_same_weights(uninterrupted, run(reload_dataloaders_every_n_epochs=1))


@pytest.mark.slow
def test_a_finished_run_resumes_to_the_same_summary_from_any_url(
    cluster_files, tmp_path, monkeypatch
):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    runs = [
        quiet_run(source=cluster_files[0], target=cluster_files[1], seed_everything=n).fit()
        for n in (1, 2)
    ]
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for run in runs:
            url = f"http://127.0.0.1:{server.server_port}/{run.folder}/last.ckpt"
            again = quiet_run(ckpt_path=url).fit()
            assert_same_weights(again.model, run.model)
            ignored = {"data": None, "commands": None}
            assert again.summary | ignored == run.summary | ignored
        server.shutdown()


def test_a_list_of_devices_is_kept_for_a_resume():
    saved = SavedRunSettings({"devices": [2]}, None, False, DecisionRequest())
    assert saved.settings["devices"] == [2]
