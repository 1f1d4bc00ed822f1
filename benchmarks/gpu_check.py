"""Checks a GPU with no download: each precision, the loss's speed, fits, a resume and an export.

Usage: python benchmarks/gpu_check.py [DEVICE]
It prints a table for docs/gpus.md, and fails if a check does. DEVICE is cuda, or cpu to try it out.
"""

import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from measuring import median_times, print_table
from torch.nn.functional import cross_entropy, one_hot

from ckb_lightning import CKBClassifier, CKBLoss, PairedDataModule, from_config, functional
from ckb_lightning.export import export

Row = tuple[str, str, bool]


def losses(device: str) -> Iterator[Row]:
    source, target = torch.randn(2, 128, 512, device=device).tanh()
    labels, soft = torch.arange(128, device=device) % 31, torch.randn(128, 31, device=device)

    def gradient(solver: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        moved = target.clone().requires_grad_()
        with torch.autocast(device, dtype, enabled=dtype is not None):
            value = CKBLoss(solver=solver)(source, moved, labels, soft.softmax(1))
        return torch.autograd.grad(value, moved)[0]

    exact = gradient("exact")
    for solver in ("exact", "iterative"):
        for dtype in (torch.bfloat16, torch.float16):
            error = float((gradient(solver, dtype) - exact).norm() / exact.norm())
            yield f"Gradient's error, {solver} solver under {dtype}", f"{error:.0e}", error < 1e-3
    runs = {solver: partial(gradient, solver) for solver in ("exact", "iterative")}
    for solver, seconds in median_times(runs, 20, device).items():
        yield f"The loss at 128 samples, {solver} solver", f"{1000 * seconds:.1f} ms", True


def fits(device: str, folder: str) -> Iterator[Row]:
    labels, centres = torch.arange(600) % 5, torch.randn(5, 32)
    source, target = (centres[labels] + torch.randn(600, 32) + offset for offset in (0, 2))

    def fit(precision: str, **settings: Any) -> Any:
        trainer = {"accelerator": device, "devices": 1, "precision": precision, "max_steps": 100}
        trainer |= {"default_root_dir": folder, "enable_progress_bar": False}
        trainer |= {"callbacks": [ModelCheckpoint(folder, precision, every_n_train_steps=60)]}
        data = {"source": (source, labels), "target": (target, labels)}
        return from_config(
            "method/recommended", data=data, trainer=trainer, pictures=False, **settings
        ).fit()

    runs = {precision: fit(precision) for precision in ("32-true", "bf16-mixed", "16-mixed")}
    plain = runs["32-true"].summary["scores"]["test/accuracy"]
    for precision, run in runs.items():
        accuracy = run.summary["scores"]["test/accuracy"]
        yield f"Accuracy in {precision}", f"{accuracy:.1%}", accuracy > max(plain - 0.02, 0.9)
    model = runs["32-true"].model
    expected = model.predict(target).probabilities
    resumed = fit("32-true", ckpt_path=f"{folder}/32-true.ckpt").model.predict(target).probabilities
    exported = torch.export.load(export(model, f"{folder}/model.pt2")[0]).module()(target)
    for name, found in (("A resumed run", resumed), ("The export", exported)):
        gap = float((found - expected).abs().max())
        yield f"{name}, largest gap in a probability", f"{gap:.0e}", gap < 0.01


def speed(device: str) -> Iterator[Row]:
    """The paper's step on a ResNet-50 with random weights, from images that are held in memory."""
    batch, size, steps = (40, 224, 60) if device == "cuda" else (2, 32, 4)
    images, labels = torch.rand(10 * batch, 3, size, size), torch.arange(10 * batch) % 10
    times: list[float] = []

    def tick(*_: Any) -> None:
        times.append(time.perf_counter())

    def pace() -> float:
        found, times[:] = times[steps // 3 :], []
        return (found[-1] - found[0]) / (len(found) - 1)

    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    settings: dict[str, Any] = dict.fromkeys(quiet, False) | {"limit_val_batches": 0, "devices": 1}
    settings |= {"accelerator": device, "precision": "bf16-mixed", "max_steps": steps}
    pixels = (255 * images).byte().numpy()
    data = PairedDataModule((pixels, labels), pixels[::-1], batch, image_size=size)
    model = CKBClassifier(backbone="resnet50", pretrained=False, warmup=0, batch_norm="mixed")
    Trainer(callbacks=LambdaCallback(on_train_batch_end=tick), **settings).fit(model, data)
    ours = pace()

    network = model.network.to(device).train()
    optimizer = torch.optim.Adam(network.parameters(), 1e-4, fused=True)
    images, labels = images.to(device), labels.to(device)
    for _ in range(steps):
        i, j = torch.randint(len(images), (2, batch), device=device)
        with torch.autocast(device, torch.bfloat16):
            (_, source, scores), (_, target, logits) = map(network.stages, (images[i], images[j]))
        known, guessed = one_hot(labels[i], 10).float(), logits.float().softmax(1)
        loss = cross_entropy(scores.float(), labels[i]) + 0.05 * functional.entropy(logits)
        loss += functional.conditional_kernel_bures(source, target, known, guessed)
        optimizer.zero_grad()
        (loss + functional.mmd(known, guessed)).backward()
        optimizer.step()
        tick()
    bare = pace()
    yield "ResNet-50, images a second", f"{2 * batch / ours:.0f}", True
    yield "The same in a bare loop, from images on the device", f"{2 * batch / bare:.0f}", True


def main(device: str = "cuda") -> None:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no CUDA GPU. To try the checks on the CPU, pass cpu.")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        rows = [*losses(device), *fits(device, folder), *speed(device)]
    title = torch.cuda.get_device_name() if device == "cuda" else device
    print_table([title, "found", "passed"], ([a, b, "yes" if ok else "NO"] for a, b, ok in rows))
    sys.exit(not all(ok for *_, ok in rows))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    main(*sys.argv[1:])
