"""What ``ckb fit`` says before it trains: what it read and chose, and how long it will take."""

import time
from typing import Any

import torch
from lightning import Callback, Trainer

from ckb_lightning.modules import AdaptationModule
from ckb_lightning.networks.embedding import FrozenBackbone
from ckb_lightning.readers.overview import lines
from ckb_lightning.runs.folders import is_first_process
from ckb_lightning.runs.one_pass import adapts_once
from ckb_lightning.runs.run import Run

#: Steps that are left out of the timing, as the first are slow, and the step that ends it.
_TIMED = 2, 6


def print_opening(run: Run) -> None:
    """Say what was read, and where the model will be fitted."""
    if not (run.trainer.is_global_zero and is_first_process()):
        return
    overview = run.data.overview()
    roles = [role for role in ("source", "target") if role in overview]
    text = [line for role in roles for line in lines(role, overview[role])]
    if (count := run.trainer.world_size) > 1 and adapts_once(run.model):
        text.append(f"No network trains, so one of the {count} devices is enough")
    elif count > 1:
        rows = count * run.data.batch_size
        text.append(f"Training on {count} devices (--trainer.devices), {rows} rows a domain a step")
    text += _backbone(run.model, sum(overview[role]["rows"] for role in roles))
    print(*text, sep="\n", flush=True)


class TimeForecast(Callback):
    """Says after a few steps how long a backbone will take to train."""

    def __init__(self) -> None:
        self._steps, self._start = 0, 0.0

    def on_train_batch_end(self, trainer: Trainer, model: AdaptationModule, *_: Any) -> None:  # type: ignore[override]
        self._steps += 1
        first, last = _TIMED
        if self._steps == first:
            self._start = time.perf_counter()
        if self._steps != last or model.has_fixed_backbone or not trainer.is_global_zero:
            return
        pace = (time.perf_counter() - self._start) / (last - first)
        if model.self_training is not None:  # After the warm-up, each step also labels its batch.
            pace *= 2
        left = pace * (model.run_length() - trainer.global_step)
        print(f"\nTraining will take {_duration(left)}", flush=True)


def _backbone(model: AdaptationModule, rows: int) -> list[str]:
    network, device = model.network, model.device.type
    if (name := network.backbone.description["name"]) in ("none", "custom"):
        return []
    place = "the CPU" if device == "cpu" else "the GPU"
    if not network.frozen:
        return [f"Backbone: {name}, trained on {place} (--model.freeze_backbone)"]
    said = [f"Backbone: {name}, frozen, on {place} (--model.backbone)"]
    if (frozen := FrozenBackbone(network)).streamlines and len(model.predictor.schema.shape) == 3:
        sample = torch.zeros(2 * torch.get_num_threads(), *model.predictor.schema.shape)
        frozen(sample[:1])
        start = time.perf_counter()
        frozen(sample)
        needed = _duration((time.perf_counter() - start) * rows / len(sample))
        said.append(
            f"  Embedding {rows:,} images in {frozen.precision} takes {needed}, or less if they "
            "are cached. Training then takes about a minute."
        )
    return said


def _duration(seconds: float) -> str:
    if seconds < 90:
        return "about a minute" if seconds > 30 else "a few seconds"
    return (
        f"about {seconds / 60:.0f} minutes"
        if seconds < 7200
        else f"about {seconds / 3600:.0f} hours"
    )
