"""What ``ckb fit`` says before it trains: what it read and chose, and how long it will take."""

import time
from typing import Any

import torch
from lightning import Callback

from ckb_lightning.networks.embedding import FrozenBackbone
from ckb_lightning.readers.overview import lines

#: Steps that are left out of the timing, as the first are slow, and the step that ends it.
_TIMED = 2, 6


class Opening(Callback):
    def __init__(self) -> None:
        self._steps, self._start = 0, 0.0

    def on_fit_start(self, trainer: Any, model: Any) -> None:
        if not trainer.is_global_zero:
            return
        found, data = trainer.datamodule.overview(), trainer.datamodule
        roles = [role for role in ("source", "target") if role in found]
        said = [line for role in roles for line in lines(role, found[role])]
        if (count := trainer.world_size) > 1:
            rows = count * data.batch_size
            said.append(
                f"Training on {count} devices (--trainer.devices), {rows} rows a domain a step"
            )
        print(
            *said,
            *_backbone(model, sum(found[role]["rows"] for role in roles)),
            sep="\n",
            flush=True,
        )

    def on_train_batch_end(self, trainer: Any, model: Any, *_: Any) -> None:  # type: ignore[override]
        self._steps += 1
        if self._steps == _TIMED[0]:
            self._start = time.perf_counter()
        learns = not model.objective.context.fixed_embeddings
        if self._steps == _TIMED[1] and learns and trainer.is_global_zero:
            pace = (time.perf_counter() - self._start) / (_TIMED[1] - _TIMED[0])
            # After the warm-up, each step of self-training also labels its target batch.
            pace *= 2 if model.objective.self_training else 1
            left = pace * (model.run_length() - trainer.global_step)
            print(f"\nTraining will take {_duration(left)}", flush=True)


def _backbone(model: Any, rows: int) -> list[str]:
    network, device = model.network, model.device.type
    if (name := network.backbone.description["name"]) in ("none", "custom"):
        return []
    place = "the CPU" if device == "cpu" else "the GPU"
    if not network.frozen:
        return [f"Backbone: {name}, trained on {place} (--model.freeze_backbone)"]
    said = [f"Backbone: {name}, frozen, on {place} (--model.backbone)"]
    if (frozen := FrozenBackbone(network)).streamlines and len(model.schema.shape) == 3:
        sample = torch.zeros(2 * torch.get_num_threads(), *model.schema.shape)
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
