"""Logging through the module that the Trainer runs, which may be one that wraps ours."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_ON_THE_BAR = ("loss", "score", "source_accuracy", "source_mae")


def log_scores(trainer: Any, prefix: str, values: Mapping[str, Tensor]) -> None:
    if (host := _host(trainer)) is not None:
        for name, value in values.items():
            host.log(f"{prefix}/{name}", value, prog_bar=name in _ON_THE_BAR, sync_dist=True)


@torch.compiler.disable
def log_step(trainer: Any, values: Mapping[str, Tensor]) -> None:
    """``log`` costs a tenth of a small step, so a name that it knows only gets its new value."""
    if (host := _host(trainer)) is None:
        return
    for name, value in values.items():
        known = trainer._results.get(f"{host._current_fx_name}.train/{name}")
        if known is None or known.has_reset or known.meta.on_epoch:
            host.log(f"train/{name}", value, prog_bar=name in _ON_THE_BAR, batch_size=1)
        else:
            known._forward_cache = value.detach().clone()


def _host(trainer: Any) -> Any:
    host = trainer and trainer.lightning_module
    return host if host and host._current_fx_name else None
