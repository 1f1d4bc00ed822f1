"""The checks that turn a silent failure of training into an error, or prevent it."""

import copy
from types import SimpleNamespace

import pytest
import torch
from lightning import Callback
from lightning.pytorch.plugins import MixedPrecision, TorchSyncBatchNorm

from ckb_lightning import CKBClassifier, InputError, PairedDataModule
from tests.helpers import (
    PAPER,
    clusters,
    dataset,
    fit_args,
    fit_command,
    fitted,
    refusal,
    save,
    small_model,
)
from tests.samples import SOURCE, TARGET


def test_float16_that_skips_every_step_is_an_error_and_sgd_is_not_fused():
    model = small_model(optimizer="sgd")
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**60))
    with pytest.raises(InputError, match="All 4 steps overflowed"):
        fitted(model, PairedDataModule(dataset(60), dataset(50)), 4, plugins=plugin)
    assert not model.trainer.optimizers[0].defaults["fused"]


def test_synchronised_batch_norm_keeps_activations_and_both_statistics():
    model = CKBClassifier(3, "test_efficientnet", pretrained=False)
    images = torch.rand(2, 3, 32, 32)
    original = copy.deepcopy(model.eval())
    sync = TorchSyncBatchNorm()
    checks, _ = model.configure_callbacks()
    runner = SimpleNamespace(callbacks=[], optimizers=[], lr_scheduler_configs=[], global_step=1)
    checks.setup(runner, model, "fit")
    checks.on_fit_start(runner, sync.apply(model))  # In the order that Lightning has on GPUs.
    assert isinstance(model.network.backbone.module.bn1, torch.nn.SyncBatchNorm)
    torch.testing.assert_close(model.eval()(images), original(images), rtol=1e-4, atol=0)
    checks.on_fit_end(runner, sync.revert(model))
    torch.testing.assert_close(model.eval()(images), original(images), rtol=1e-4, atol=0)
    assert "network.backbone.module.bn1.running_var_source" in model.state_dict()


@pytest.mark.slow
def test_a_run_that_cannot_do_what_was_asked_is_an_error(cluster_files, capsys):
    other = save("other.npz", *clusters([30] * 4, 9))
    resume = fit_command(*cluster_files, *PAPER) / "last.ckpt"
    for args, message in (
        (
            fit_args(*cluster_files, *PAPER, "--trainer.limit_train_batches", 0),
            "No step was trained",
        ),
        (fit_args(*cluster_files, *PAPER, "--model.warmup", 50), "before adaptation"),
        (["fit", "--ckpt_path", resume, "--data.target", other], "--init_from"),
        (fit_args(*cluster_files, "--data.target", other), "given twice"),
    ):
        assert message in refusal(capsys, *args)

    class Stop(Callback):
        def on_train_batch_end(self, runner, *_):
            runner.should_stop = True

    with pytest.raises(InputError, match="stopped at step 1, before adaptation"):
        fitted(small_model(), PairedDataModule(SOURCE, TARGET[0]), 50, callbacks=[Stop()])
