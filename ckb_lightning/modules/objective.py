"""A model's loss terms, with their weights and starts."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ckb_lightning.errors import InputError
from ckb_lightning.losses import Context, DomainOutput, LossTerm
from ckb_lightning.losses.term import CleanView


class Objective(nn.Module):
    """Knows which terms are active at a step, and sums them.

    Terms that need classes are left out of a regression, so that method configs suit both tasks.
    """

    def __init__(
        self,
        terms: Mapping[str, LossTerm],
        context: Context,
        alignment_weight: float,
        warmup: float,
    ) -> None:
        super().__init__()
        usable = {n: t for n, t in terms.items() if context.classification or not t.needs_classes}
        if terms and not usable:
            raise InputError(
                f"The loss terms {', '.join(terms)} need classes. For regression, choose a method "
                "such as ckb, kernel_bures, mmd, coral or dann."
            )
        # Copies, as terms hold state and one may be given to several models.
        self.terms: Mapping[str, LossTerm] = nn.ModuleDict(copy.deepcopy(usable))  # type: ignore
        self.context, self.alignment_weight, self.warmup = context, alignment_weight, warmup
        for term in self.terms.values():
            term.setup(context)
        self.plan(steps=1)

    def plan(self, steps: int) -> None:
        """Turn each start into a step, for a run of this length."""
        self.steps = steps
        self.starts = {}
        for name, term in self.terms.items():
            start, times = (self.warmup, term.warmups) if term.start is None else (term.start, 1)
            self.starts[name] = math.ceil(round(times * start * (steps if start < 1 else 1), 6))

    @property
    def first_step(self) -> int | None:
        """When adaptation starts, if there is any."""
        return min(self.starts.values(), default=None)

    def source_weights(self, labels: Tensor) -> Tensor | None:
        proposals = (term.source_weights(labels) for term in self.terms.values())
        return next((weights for weights in proposals if weights is not None), None)

    def forward(
        self,
        source: DomainOutput,
        target: DomainOutput,
        step: int,
        views: Callable[[], Sequence[CleanView]],
    ) -> tuple[Tensor | float, dict[str, Tensor]]:
        """The weighted sum of the active terms, and the value of each."""
        self.context.progress = min(step / self.steps, 1)
        for name, term in self.terms.items():
            lead, age = term.lead(len(target.scores)), step - self.starts[name]
            if lead is not None and age >= -lead:
                if target.clean is None:
                    source.clean, target.clean = views()
                with torch.no_grad(), torch.autocast(target.scores.device.type, enabled=False):
                    term.observe(source, target, age)
        total: Tensor | float = 0.0
        values = {}
        for name, term in self.terms.items():
            weight = term.weight * (self.alignment_weight if term.aligns else 1)
            if weight and step >= self.starts[name]:
                values[name] = term(source, target)
                # A suspended term still runs, so that every rank has the same backward pass.
                suspended = any(t.suspends_others for t in self.terms.values() if t is not term)
                total = total + (0 if suspended else weight) * values[name]
            else:  # DDP wants a gradient for every parameter.
                total = total + sum(0 * parameter.sum() for parameter in term.parameters())
        return total, values
