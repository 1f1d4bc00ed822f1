"""The settings that change how a classifier turns probabilities into a class.

By default a classifier predicts the likeliest class. The user may name a *positive class*, the one
to find, which is then predicted wherever its probability reaches a threshold. The threshold is
either given, or chosen so as to get a *wanted rate*: a recall, a precision or a false-alarm rate.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, get_args

from ckb_lightning.advice.thresholds import Rate, choose_threshold
from ckb_lightning.core.distributed import broadcast_from_rank_zero
from ckb_lightning.core.errors import InputError, recording_warnings, warn
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.prediction.predictor import Predictor

#: The rate that each setting such as ``wanted_recall`` asks for.
_RATE_OF_SETTING: dict[str, Rate] = {f"wanted_{rate}": rate for rate in get_args(Rate)}
#: Each of these settings decides the threshold, so at most one may be given.
THRESHOLD_SETTINGS = ("threshold", *_RATE_OF_SETTING)


@dataclass(frozen=True)
class DecisionRequest:
    """What the user asks of a classifier's decision rule. By default that is nothing.

    Attributes:
        positive_class: The name of the class to find, if one was given.
        setting: Which of the ``THRESHOLD_SETTINGS`` was given, or None if none was.
        level: The value of that setting, between 0 and 1: a threshold, or a wanted rate. It is None
            if ``setting`` is.
    """

    positive_class: str | None = None
    setting: str | None = None
    level: float | None = None

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Read the request from a command's settings, in which None stands for "not given".

        Raises:
            InputError: If two settings decide the threshold, or if one is not between 0 and 1.
        """
        positive_class = settings.get("positive_class")
        given = sorted(name for name in THRESHOLD_SETTINGS if settings.get(name) is not None)
        if not given:
            return cls(positive_class)
        if len(given) > 1:
            raise InputError(f"--{given[0]} and --{given[1]} each set the threshold. Give one.")

        setting = given[0]
        level = settings[setting]
        if not 0 < level < 1:
            raise InputError(f"{setting} is {level}. Give a share above 0 and below 1.")
        return cls(positive_class, setting, level)

    @property
    def wanted_rate(self) -> dict[str, float | None]:
        """The wanted rate as a setting, such as ``{"wanted_recall": 0.9}``, or an empty dict."""
        if self.setting is None or self.setting == "threshold":
            return {}
        return {self.setting: self.level}

    def apply(self, predictor: Predictor, data: DomainPair | None = None) -> None:
        """Change a predictor's decision rule, in place, to the one that is requested.

        Args:
            predictor: The trained model.
            data: The data on which to choose the threshold for a wanted rate. Without it, such a
                request is only checked, and the predictor is left with no threshold.

        Raises:
            InputError: If the request does not suit the model, or no threshold gives the rate.
        """
        if self == DecisionRequest():  # Nothing is requested.
            return
        # ``decide_by`` refuses a regression, or a threshold with no positive class. An argument of
        # None asks for no change. A wanted rate is passed as if it were the threshold, so that it
        # gets the same checks. That false threshold is removed below.
        predictor.decide_by(self.positive_class, threshold=self.level)
        if not self.wanted_rate:
            return

        predictor.decision = replace(predictor.decision, threshold=None)
        if data is None:
            return
        assert self.setting is not None and self.level is not None
        # The rate is measured on true target labels that the model was not trained on, or else on
        # calibrated probabilities for the target, or else on the source's held-out rows.
        threshold = choose_threshold(predictor, data, _RATE_OF_SETTING[self.setting], self.level)
        # In a run on several devices, every process takes the first one's threshold.
        threshold = broadcast_from_rank_zero(threshold)
        predictor.decision = replace(predictor.decision, threshold=threshold)

    def apply_after_fit(self, predictor: Predictor, data: DomainPair) -> None:
        """Call ``apply``, and only warn if it fails, as the fit is still worth keeping."""
        try:
            self.apply(predictor, data)
        except InputError as error:
            with recording_warnings(data.warnings):  # The fit's report lists those warnings.
                warn(f"The model has no threshold, and predicts the likeliest class. {error}")
