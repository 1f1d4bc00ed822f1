"""An optimiser or a scheduler of the user's choice, from Python and under a stock LightningCLI."""

import copy
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.cli import LightningCLI
from torch.optim import SGD, AdamW, RMSprop
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, ReduceLROnPlateau, StepLR

from ckb_lightning import CKBClassifier, PairedDataModule
from ckb_lightning.core.errors import InputError
from tests.helpers import assert_same_weights, dataset, fitted, small_model, trainer


def data():
    return PairedDataModule(dataset(90), dataset(60, 1), batch_size=16, steps_per_epoch=2)


def with_backbone(**settings):
    torch.manual_seed(0)
    return small_model(backbone=torch.nn.Linear(6, 8), **{"lr": None} | settings)


def rates_by_step(model, steps):
    """Train a model, and return the backbone's and the head's rate at the start of each step."""
    rates = []

    def record(running, *_):
        rates.append([group["lr"] for group in running.optimizers[0].param_groups])

    fitted(model, data(), steps, callbacks=LambdaCallback(on_train_batch_start=record))
    return torch.tensor(rates, dtype=torch.float64)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"optimizer": RMSprop}, [0.001, 0.01]),
        ({"optimizer": partial(AdamW, lr=0.02)}, [0.002, 0.02]),
        ({"optimizer": partial(AdamW, lr=0.001), "lr": 0.5}, [0.0001, 0.001]),
        ({"optimizer": lambda groups: AdamW(groups, lr=0.02)}, [0.002, 0.02]),
        ({"optimizer": AdamW, "lr": 0.1, "backbone_lr_scale": 0.5}, [0.05, 0.1]),
    ],
)
def test_any_optimiser_keeps_the_rates_of_backbone_and_head_apart(settings, expected):
    assert rates_by_step(with_backbone(**settings), 2)[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("interval", "factors"), [(None, [1, 1, 0.5, 0.5]), ("step", [1, 0.5, 0.25, 0.125])]
)
def test_a_scheduler_counts_epochs_unless_told_to_count_steps(interval, factors):
    halving = partial(StepLR, step_size=1, gamma=0.5)
    model = with_backbone(optimizer=RMSprop, schedule=halving, schedule_interval=interval)
    assert (rates_by_step(model, 4)[:, 1] / 0.01).tolist() == pytest.approx(factors)


def test_a_rate_among_a_schedulers_arguments_is_scaled_for_the_backbone():
    one_cycle = partial(OneCycleLR, max_lr=0.05, total_steps=10)
    rates = rates_by_step(with_backbone(optimizer=AdamW, schedule=one_cycle), 10)
    assert rates.amax(0).tolist() == pytest.approx([0.005, 0.05])


def test_a_plateau_scheduler_watches_the_validation_loss():
    impatient = partial(ReduceLROnPlateau, patience=0, threshold=0.99, factor=0.5)
    rates = rates_by_step(with_backbone(optimizer=RMSprop, schedule=impatient), 6)
    assert rates[-1].tolist() == pytest.approx([0.0005, 0.005])


def test_a_scheduler_that_would_never_step_is_refused():
    with pytest.raises(InputError, match="schedule_interval"):
        fitted(with_backbone(schedule=partial(StepLR, step_size=1)), data(), steps=2)


class NestedSGD(SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("optimizer", ["adam", NestedSGD])
def test_unfreeze_holds_the_backbone_under_any_scheduler(optimizer):
    SGD([torch.zeros(1)])  # From now on, the parent's step runs the hooks too.
    schedule = partial(StepLR, step_size=1, gamma=0.9)
    model = with_backbone(optimizer=optimizer, schedule=schedule, unfreeze=0.5)
    weights = []

    def record(*_):
        weights.append(model.network.backbone.module.weight.clone())

    fitted(model, data(), 8, callbacks=LambdaCallback(on_train_batch_start=record))
    has_moved = [not torch.equal(weight, weights[0]) for weight in weights]
    assert has_moved == [False] * 6 + [True] * 2


def test_a_fit_with_its_own_optimiser_and_scheduler_resumes_exactly():
    settings = {"optimizer": partial(AdamW, betas=(0.5, 0.9)), "warmup": 1, "lr": 0.01}
    settings["schedule"] = partial(StepLR, step_size=1)
    whole = fitted(small_model(**settings), data(), 8)
    first_half = trainer(4)
    first_half.fit(small_model(**settings), data())
    first_half.save_checkpoint("half.ckpt")

    resumed = CKBClassifier.load_from_checkpoint("half.ckpt")
    trainer(8).fit(resumed, data(), ckpt_path="half.ckpt")
    assert_same_weights(resumed, whole)


@pytest.mark.parametrize("stored", ["custom", {"class_path": "not_installed.Lion"}])
def test_a_model_predicts_without_its_optimiser_and_says_how_to_train(stored):
    checkpoint = fitted(small_model(), data(), 2).to_checkpoint()
    checkpoint["ckb"]["settings"]["optimizer"] = stored
    del checkpoint["hyper_parameters"]["optimizer"]
    model = CKBClassifier.from_checkpoint(copy.deepcopy(checkpoint), changes={})
    assert len(model.predict(torch.zeros(2, 6)).predictions) == 2
    with pytest.raises(InputError, match="Give optimizer again"):
        fitted(model, data(), 2)


def test_a_scheduler_with_a_function_trains_and_saves():
    schedule = partial(LambdaLR, lr_lambda=lambda epoch: 0.5**epoch)
    model = with_backbone(optimizer=RMSprop, schedule=schedule)
    assert rates_by_step(model, 4)[-1, 1] == pytest.approx(0.005)
    assert model.to_checkpoint()["ckb"]["settings"]["schedule"] == "custom"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter", "ignore:.*will be overridden")
@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer SGD --optimizer.lr 0.01 --lr_scheduler StepLR --lr_scheduler.step_size 1",
        "--optimizer SGD --model.num_classes 3 --data.target_labels new_class.csv",
        "--model.optimizer SGD --model.lr 0.01",
    ],
)
def test_a_stock_cli_trains_every_parameter_with_its_optimiser(flags, blob_files, tmp_path):
    (tmp_path / "new_class.csv").write_text("item,label\n0,3\n1,3\n")
    args = "fit --model.backbone none --model.bottleneck [8] --trainer.max_steps 4"
    args += " --data.source {} --data.target {} ".format(*blob_files) + flags
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    cli = LightningCLI(
        CKBClassifier,
        PairedDataModule,
        args=args.split(),
        trainer_defaults=dict.fromkeys(quiet, False) | {"accelerator": "cpu"},
        save_config_callback=None,
        seed_everything_default=0,
    )
    (optimizer,) = cli.trainer.optimizers
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    assert type(optimizer) is SGD
    assert held == set(cli.model.parameters())
