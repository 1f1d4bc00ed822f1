"""What ``ckb fit`` prints as it starts: what it has read and chosen, and how long it will take.

A ``Run`` holds the fit's model, data and Trainer. Its backbone is *frozen* if it learns nothing.
The default method then fits in *one pass*, with no training loop.
"""

import time

import torch
from lightning import Callback, Trainer

from ckb_lightning.modules import AdaptationModule
from ckb_lightning.networks.embedding import FrozenBackbone
from ckb_lightning.readers.overview import format_overview
from ckb_lightning.runs.folders import is_first_process
from ckb_lightning.runs.one_pass import fits_in_one_pass
from ckb_lightning.runs.run import Run

#: The timing of training starts after this many steps, as the first ones are slow.
_TIMING_START_STEP = 2
#: The timing ends after this step of the training, and the forecast is printed.
_TIMING_END_STEP = 6
#: With self-training, later steps take about this many times as long as the timed ones, because
#: after the warm-up each step also computes its batch's pseudo-labels.
_SELF_TRAINING_SLOWDOWN = 2
#: A frozen backbone is timed on this many blank images for each thread.
_TIMED_IMAGES_PER_THREAD = 2

#: A duration of up to this many seconds is called "a few seconds".
_FEW_SECONDS_LIMIT = 30
#: A duration between ``_FEW_SECONDS_LIMIT`` and this many seconds is called "about a minute".
_ONE_MINUTE_LIMIT = 90
#: A duration of at least this many seconds is given in hours, and no longer in minutes.
_MINUTES_LIMIT = 7200


def print_data_summary(run: Run) -> None:
    """Print what was read of each domain, and on which devices and backbone the fit will run."""
    # Of several processes, only the first prints. In a fit in one pass the Trainer never sets up
    # the ranks, so ``is_first_process``, which does not depend on that, is asked as well.
    if not (run.trainer.is_global_zero and is_first_process()):
        return

    overview = run.data.overview()
    lines = []
    row_count = 0
    for role in ("source", "target"):
        if role in overview:  # A fit that starts from a trained model may have no source.
            lines += format_overview(role, overview[role])
            row_count += overview[role]["rows"]

    if run.trainer.world_size > 1:
        lines.append(_describe_devices(run))
    lines += _describe_backbone(run.model, row_count)
    print(*lines, sep="\n", flush=True)


class TimeForecast(Callback):
    """A callback that times a few steps, and prints how long the rest of the training will take.

    It prints nothing unless the backbone learns.
    """

    def __init__(self) -> None:
        self._steps_seen = 0
        self._start_time = 0.0

    def on_train_batch_end(self, trainer: Trainer, model: AdaptationModule, *_: object) -> None:  # type: ignore[override]
        self._steps_seen += 1
        if self._steps_seen == _TIMING_START_STEP:
            self._start_time = time.perf_counter()
        if self._steps_seen != _TIMING_END_STEP:
            return
        if model.has_fixed_backbone or not trainer.is_global_zero:
            return

        elapsed = time.perf_counter() - self._start_time
        seconds_per_step = elapsed / (_TIMING_END_STEP - _TIMING_START_STEP)
        if model.self_training is not None:
            seconds_per_step *= _SELF_TRAINING_SLOWDOWN
        steps_left = model.run_length() - trainer.global_step
        print(f"\nTraining will take {_format_duration(seconds_per_step * steps_left)}", flush=True)


def _describe_devices(run: Run) -> str:
    """Say how a fit uses its several devices."""
    device_count = run.trainer.world_size
    if fits_in_one_pass(run.model):
        return f"No network trains, so one of the {device_count} devices is enough"
    rows = device_count * run.data.batch_size
    return f"Training on {device_count} devices (--trainer.devices), {rows} rows a domain a step"


def _describe_backbone(model: AdaptationModule, row_count: int) -> list[str]:
    """Return lines that say whether a named backbone learns, and where it runs.

    For a large frozen backbone on a CPU, they also say how long it will take to embed the
    ``row_count`` images of both domains.
    """
    network = model.network
    name = network.backbone.description["name"]
    if name in ("none", "custom"):  # There is no backbone, or it is the user's own module.
        return []

    device = "the CPU" if model.device.type == "cpu" else "the GPU"
    if not network.frozen:
        return [
            f"Backbone: {name}, trained on {device} (--model.freeze_backbone true keeps it fixed)"
        ]

    lines = [f"Backbone: {name}, frozen, on {device} (--model.backbone)"]
    backbone = FrozenBackbone(network)
    if not backbone.uses_fast_copy:  # Only a large backbone on a CPU has such an optimised copy.
        return lines

    input_shape = model.predictor.schema.shape
    takes_images = len(input_shape) == 3  # (channels, height, width)
    if takes_images:
        seconds = _estimate_embedding_seconds(backbone, input_shape, row_count)
        lines.append(
            f"  Embedding {row_count:,} images in {backbone.precision} takes "
            f"{_format_duration(seconds)}, or less if they are cached. Training then takes about a "
            "minute."
        )
    return lines


def _estimate_embedding_seconds(
    backbone: FrozenBackbone, image_shape: list[int], image_count: int
) -> float:
    """Time a backbone on a few blank images, and scale that time up to ``image_count`` images."""
    sample_size = _TIMED_IMAGES_PER_THREAD * torch.get_num_threads()
    sample = torch.zeros(sample_size, *image_shape)
    backbone(sample[:1])  # The first call sets things up, and is not timed.

    start_time = time.perf_counter()
    backbone(sample)
    elapsed = time.perf_counter() - start_time
    return elapsed * image_count / sample_size


def _format_duration(seconds: float) -> str:
    """Return a rough duration in words.

    Example:
        >>> _format_duration(610)
        'about 10 minutes'
    """
    if seconds <= _FEW_SECONDS_LIMIT:
        return "a few seconds"
    if seconds < _ONE_MINUTE_LIMIT:
        return "about a minute"
    if seconds < _MINUTES_LIMIT:
        return f"about {seconds / 60:.0f} minutes"
    return f"about {seconds / 3600:.0f} hours"
