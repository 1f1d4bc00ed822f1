"""The settings that name the positive class, and set a threshold for it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, get_args

from ckb_lightning.advice.thresholds import Rate, choose_threshold
from ckb_lightning.core.distributed import from_first
from ckb_lightning.core.errors import InputError, noting, warn
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.prediction.predictor import Predictor

#: Each of these sets the threshold.
THRESHOLD_SETTINGS = ("threshold", *(f"wanted_{rate}" for rate in get_args(Rate)))


@dataclass(frozen=True)
class DecisionRequest:
    """What the user asks of a classifier's decision rule. By default that is nothing.

    Attributes:
        positive_class: The class to find.
        setting: The one of ``THRESHOLD_SETTINGS`` that was given.
        level: Its value.
    """

    positive_class: Any = None
    setting: str | None = None
    level: float | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        given = sorted(name for name in THRESHOLD_SETTINGS if settings.get(name) is not None)
        if len(given) > 1:
            raise InputError(f"--{given[0]} and --{given[1]} each set the threshold. Give one.")
        if not given:
            return cls(settings.get("positive_class"))
        if not 0 < (level := settings[given[0]]) < 1:
            raise InputError(f"{given[0]} is {level}. Give a share above 0 and below 1.")
        return cls(settings.get("positive_class"), given[0], level)

    @property
    def wanted(self) -> dict[str, float | None]:
        """The wanted rate by the name of its setting, if there is one."""
        if self.setting is None or self.setting == "threshold":
            return {}
        return {self.setting: self.level}

    def apply(self, predictor: Predictor, data: DomainPair | None = None) -> None:
        """Give a predictor its rule. With no ``data``, a wanted rate is only checked."""
        if self == DecisionRequest():
            return
        predictor.decide_by(self.positive_class, self.level)
        if not self.wanted:
            return
        predictor.decision = replace(predictor.decision, threshold=None)
        if data is not None:
            assert self.setting is not None and self.level is not None
            rate: Any = self.setting.removeprefix("wanted_")
            threshold = from_first(choose_threshold(predictor, data, rate, self.level))
            predictor.decision = replace(predictor.decision, threshold=threshold)

    def apply_after_fit(self, predictor: Predictor, data: DomainPair) -> None:
        """Call ``apply``, and only warn if it fails, as the fit is still worth keeping."""
        try:
            self.apply(predictor, data)
        except InputError as error:
            with noting(data.warnings):
                warn(f"The model has no threshold, and predicts the likeliest class. {error}")
