"""Run by ``test_distributed`` as one process and as two. It saves what each rank saw."""

import torch
from lightning import Callback
from torch import nn

from ckb_lightning import ConditionalKernelBures, PairedDataModule, adapt_model
from ckb_lightning.callbacks import PredictionWriter
from ckb_lightning.losses import CKBTerm, DANNTerm, LabelMMDTerm, MCCTerm
from tests.helpers import RECOMMENDED, dataset, small_model, trainer
from tests.own_tasks import problem


class Seen(Callback):
    """A callback that keeps the last batch of the target."""

    def on_train_batch_start(self, trainer, model, batch, index):
        self.last = batch["target"]


def main(size):
    """Train as one of ``size`` processes, and save the results as ``SIZE_RANK.pt``."""
    losses = {"ckb": CKBTerm(), "mmd": LabelMMDTerm(), "mcc": MCCTerm(), "dann": DANNTerm(start=3)}
    model = small_model(num_classes=3, in_features=6, losses=losses, optimizer="sgd")
    model.network.bottleneck[1] = nn.Identity()
    # 1,100 rows make three evaluation batches, which two ranks cannot share evenly.
    data = PairedDataModule(dataset(130), dataset(1100, 3.0), 32 // size)
    seen = Seen()
    writer = PredictionWriter(f"predictions{size}.csv")
    strategy = "ddp" if size > 1 else "auto"
    runner = trainer(8, devices=size, strategy=strategy, callbacks=[seen, writer])
    runner.fit(model, data)
    scores = runner.validate(model, data, verbose=False)[0]
    scores |= runner.test(model, data, verbose=False)[0]
    runner.predict(model, data, return_predictions=False)
    s, ys = dataset(601).tensors
    t, yt = dataset(500, 1.0).tensors
    for name, landmarks in (("exact", 2048), ("sketched", 200)):
        metric = ConditionalKernelBures(landmarks=landmarks)
        metric.update(*(part[runner.global_rank :: size] for part in (s, 2 * t, ys, yt)))
        scores[name] = float(metric.compute())
    recipe = small_model(num_classes=3, in_features=6, **RECOMMENDED, optimizer="sgd")
    recipe.network.bottleneck[1] = nn.Identity()
    few = {row: row % 3 for row in range(7)}
    with_labels = PairedDataModule(dataset(90), dataset(60, 1.0), 32 // size, target_labels=few)
    trainer(20, devices=size, strategy=strategy).fit(recipe, with_labels)
    later = small_model(num_classes=3, in_features=6, **RECOMMENDED, optimizer="sgd")
    later.network.bottleneck[1] = nn.Identity()
    for sources, target in (([dataset(60), dataset(45, 0.5)], 1.0), (None, 1.5)):
        paired = PairedDataModule(sources, dataset(60, target), 32 // size)
        trainer(15, devices=size, strategy=strategy).fit(later, paired)
    own_weights = {}
    for task in ("segmentation", "multilabel") if size > 1 else ():
        case = problem(task)
        case.network.register_parameter("unused", nn.Parameter(torch.ones(1)))
        settings = {"accelerator": "cpu", "devices": size, "strategy": strategy}
        adapted = adapt_model(case.network, *case.loaders(), steps=6, trainer=settings)
        own_weights[task] = adapted.state_dict()
    result = {
        "own networks": own_weights,
        "several sources, then none": later.predict(dataset(60, 1.5)).probabilities,
        "recipe": recipe.predict(dataset(60, 1.0)).probabilities,
        "weights": model.state_dict(),
        "scores": scores,
        "batch": seen.last,
    }
    torch.save(result, f"{size}_{runner.global_rank}.pt")
