"""The flags that name the positive class, and set a threshold for it."""

from typing import Any, get_args

from lightning import Callback, Trainer

from ckb_lightning.advice.thresholds import Rate, choose_threshold
from ckb_lightning.distributed import from_first
from ckb_lightning.errors import InputError, warn

FLAGS = ("positive_class", "threshold", *(f"wanted_{rate}" for rate in get_args(Rate)))


class Deciding(Callback):
    """Gives a model what ``FLAGS`` ask for: in a fit by itself, and otherwise through ``apply``."""

    def __init__(self, settings: Any) -> None:
        self.given = {name: settings[name] for name in FLAGS if settings.get(name) is not None}
        self.wanted = {name[7:]: x for name, x in self.given.items() if name.startswith("wanted_")}
        if len(levels := sorted(self.given.keys() - {"positive_class"})) > 1:
            raise InputError(f"--{levels[0]} and --{levels[1]} each set the threshold. Give one.")
        for name in (name for name in levels if not 0 < self.given[name] < 1):
            raise InputError(f"{name} is {self.given[name]}. Give a share above 0 and below 1.")

    def apply(self, model: Any, data: Any = None) -> None:
        """With no ``data``, a wanted rate is only checked."""
        if not self.given:
            return
        threshold = 0.5 if self.wanted else self.given.get("threshold")
        model.decide_by(self.given.get("positive_class"), threshold)
        for rate, level in self.wanted.items():
            model.threshold = None
            if data is not None:
                model.threshold = from_first(choose_threshold(model, data, rate, level))  # type: ignore[arg-type]

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        self.apply(model)

    def on_save_checkpoint(self, trainer: Trainer, model: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["ckb_wanted"] = {f"wanted_{rate}": x for rate, x in self.wanted.items()}

    def on_fit_end(self, trainer: Any, model: Any) -> None:
        try:
            self.apply(model.to(trainer.strategy.root_device), trainer.datamodule)
        except InputError as error:  # The fit is still worth keeping.
            warn(f"The model has no threshold, and predicts the likeliest class. {error}")
            trainer.datamodule.warnings.append(f"The model has no threshold. {error}")
