"""pytorch-adapt and skada on Office-31 features, with our network, optimiser and schedule.

Install them for this script only:
    pip install --no-deps pytorch-adapt==0.0.83 pytorch-metric-learning==1.6.3 \
        skada==0.6.0 skorch tabulate
Usage: python benchmarks/peers.py FEATURES [METHOD WEIGHT]...
With no method, it searches methods and weights on two tasks.
"""

import sys
from collections.abc import Callable
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measuring import print_table
from torch import Tensor, nn

STEPS, BATCH = 400, 128
Fit = Callable[[Tensor, Tensor, Tensor, str, float, int], nn.Module]


def network(width: int) -> nn.Sequential:
    body = nn.Sequential(nn.Linear(width, 256), nn.BatchNorm1d(256), nn.Tanh())
    return nn.Sequential(body, nn.Linear(256, 31))


def rate(step: int, steps: int) -> float:
    return 1e-3 * min(1, 2 * (1 - step / steps))


def pytorch_adapt(
    x: Tensor, y: Tensor, t: Tensor, name: str, weight: float, steps: int
) -> nn.Module:
    from pytorch_adapt import hooks, layers, weighters

    model = network(x.shape[1])
    optimizer = torch.optim.Adam(model.parameters(), weight_decay=0.01, fused=True)
    term = hooks.MCCHook(layers.MCCLoss(T=2.5)) if name == "mcc" else hooks.BNMHook()
    phases = [
        hooks.ClassifierHook(
            [optimizer], weighters.SumWeighter(weights={f"{name}_loss": w}), post=[term]
        )
        for w in (0, weight)
    ]
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate(step, steps)
        i, j = torch.randperm(len(x))[:BATCH], torch.randperm(len(t))[:BATCH]
        batch = {"src_imgs": x[i], "src_labels": y[i], "target_imgs": t[j]}
        phases[step >= steps // 5]({"G": model[0], "C": model[1], **batch})
    return model


def skada(x: Tensor, y: Tensor, t: Tensor, name: str, weight: float, steps: int) -> nn.Module:
    from skada import deep
    from skorch.callbacks import Callback

    class Schedule(Callback):
        step = 0

        def on_batch_begin(self, net: Any, **_: Any) -> None:
            if self.step == steps:
                raise KeyboardInterrupt  # How skorch is told to stop.
            net.criterion_.reg = weight * (self.step >= steps // 5)
            net.optimizer_.param_groups[0]["lr"] = rate(self.step, steps)
            self.step += 1

    class Module(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body, self.head = network(x.shape[1])

        def forward(self, inputs: Tensor, sample_weight: Any = None) -> Tensor:
            return self.head(self.body(inputs))

    model = Module()
    method = {"mcc": partial(deep.MCC, T=2.5), "dan": deep.DAN, "jdot": deep.DeepJDOT}[name]
    options: dict[str, Any] = {
        "optimizer": partial(torch.optim.Adam, weight_decay=0.01, fused=True)
    }
    options |= {"batch_size": BATCH, "max_epochs": steps, "train_split": None, "verbose": 0}
    labels = np.concatenate([y, np.full(len(t), -1)])
    domains = np.concatenate([np.ones(len(x), int), np.full(len(t), -2)])
    net = method(model, layer_name="body", callbacks=[Schedule()], **options)
    net.fit(torch.cat([x, t]).numpy(), labels, sample_domain=domains)
    return model


def accuracy(folder: Path, task: tuple[str, ...], method: str, weight: float, seed: int) -> float:
    library, name = method.split(":")
    fit: Fit = {"pytorch-adapt": pytorch_adapt, "skada": skada}[library]
    source, target = (np.load(folder / f"{domain}.npz") for domain in task)
    x, t = (torch.tensor(data["features"]).float() for data in (source, target))
    torch.manual_seed(seed)
    np.random.seed(seed)
    model = fit(x, torch.tensor(source["labels"]), t, name, weight, STEPS).eval()
    return 100 * float((model(t).argmax(1).numpy() == target["labels"]).mean())


def search(folder: Path) -> None:
    methods = ["pytorch-adapt:mcc", "pytorch-adapt:bnm", "skada:mcc", "skada:dan", "skada:jdot"]
    tasks, weights = [("amazon", "webcam"), ("dslr", "amazon")], (0.3, 1, 3)

    def mean(method: str, weight: float) -> str:
        return f"{np.mean([accuracy(folder, task, method, weight, 0) for task in tasks]):.1f}"

    rows = ([method, *(mean(method, weight) for weight in weights)] for method in methods)
    print_table(["method", *(f"weight {weight}" for weight in weights)], rows)


def final(folder: Path, method: str, weight: float) -> list[str]:
    tasks = list(permutations(("amazon", "dslr", "webcam"), 2))
    means = [
        np.mean([accuracy(folder, t, method, weight, seed) for t in tasks]) for seed in range(3)
    ]
    return [f"{method}, weight {weight:g}", f"{np.mean(means):.1f} ± {np.std(means, ddof=1):.1f}"]


def main(folder: str, *choices: str) -> None:
    if not choices:
        return search(Path(folder))
    pairs = zip(choices[::2], map(float, choices[1::2]), strict=True)
    print_table(["method", "six tasks"], (final(Path(folder), *pair) for pair in pairs))


if __name__ == "__main__":
    main(*sys.argv[1:])
