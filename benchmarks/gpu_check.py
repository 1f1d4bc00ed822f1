"""Checks a GPU with no download: each precision, the loss's speed, a fit, a resume and an export.

Usage: python benchmarks/gpu_check.py [DEVICE]
It prints a table for docs/gpus.md, and fails if a check does. DEVICE is cuda, or cpu to try it out.
"""

import logging
import sys
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from measuring import median_times, print_table

from ckb_lightning import CKBLoss, from_config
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


def main(device: str = "cuda") -> None:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no CUDA GPU. To try the checks on the CPU, pass cpu.")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        rows = [*losses(device), *fits(device, folder)]
    title = torch.cuda.get_device_name() if device == "cuda" else device
    print_table([title, "found", "passed"], ([a, b, "yes" if ok else "NO"] for a, b, ok in rows))
    sys.exit(not all(ok for *_, ok in rows))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    main(*sys.argv[1:])
