"""A model's loss terms, with their weights and starts."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ckb_lightning.errors import InputError
from ckb_lightning.labelling.tutor import Verdict
from ckb_lightning.losses import Context, DomainOutput, LossTerm, NeighbourTerm
from ckb_lightning.losses.term import CleanView


class Objective(nn.Module):
    """Knows which terms are active at a step, and sums them.

    Terms that need classes are left out of a regression, so that method configs suit both tasks.
    """

    def __init__(
        self, terms: Mapping[str, LossTerm], context: Context, settings: Mapping[str, Any]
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
        self.context, self.steps, self.planned = context, 1, False
        self.configure(settings)
        for term in self.terms.values():
            term.setup(context)

    def configure(self, settings: Mapping[str, Any]) -> None:
        """Take on the model's settings that may change at any time."""
        self.alignment_weight, self.warmup = settings["alignment_weight"], settings["warmup"]
        for name in ("epsilon", "feature_kernel", "label_kernel"):
            setattr(self.context, name, settings[name])
        self.plan(self.steps)

    def plan(self, steps: int) -> None:
        """Turn each start into a step, for a run of this length."""
        self.steps = self.context.steps = steps
        voters = {name: term for name, term in self.terms.items() if self.polls and term.votes}
        self.context.voters = {
            n: (self._weight(t), t) for n, t in voters.items() if self._weight(t)
        }
        self.starts = {}
        for name, term in self.terms.items():
            start, times = (self.warmup, term.warmups) if term.start is None else (term.start, 1)
            self.starts[name] = math.ceil(round(times * start * (steps if start < 1 else 1), 6))

    @property
    def first_step(self) -> int | None:
        """When adaptation starts, if there is any."""
        return min(self.starts.values(), default=None)

    @property
    def verdict(self) -> Verdict | None:
        """The panel's last, if a term consults one."""
        polling = (term for term in self.terms.values() if isinstance(term, NeighbourTerm))
        return next((term.verdict for term in polling), None)

    @property
    def polls(self) -> bool:
        return any(term.polls and term.weight for term in self.terms.values())

    @property
    def waits(self) -> bool:
        """With no source, the network must stay as it is until the panel has voted."""
        return self.context.sourceless and self.verdict is None

    def usage(self, origins: Tensor | None) -> Tensor | None:
        """How much each source row's label counts, about 1, once the sources are judged."""
        if origins is None or (verdict := self.verdict) is None or not verdict.usage:
            return None
        shares = torch.tensor([*verdict.usage, 0], device=origins.device)
        return len(verdict.usage) * shares[origins.clamp_max(len(verdict.usage))]

    def source_weights(self, labels: Tensor) -> Tensor | None:
        proposals = (term.source_weights(labels) for term in self.terms.values())
        return next((weights for weights in proposals if weights is not None), None)

    def source_scores(self, scores: Tensor) -> Tensor:
        for term in self.terms.values():
            scores = term.source_scores(scores)
        return scores

    def _weight(self, term: LossTerm) -> float:
        return term.weight * (self.alignment_weight if term.aligns else 1)

    def forward(
        self,
        source: DomainOutput,
        target: DomainOutput,
        step: int | None,
        views: Callable[[], Sequence[CleanView]],
    ) -> tuple[Tensor | float, dict[str, Tensor]]:
        """The weighted sum of the active terms, and the value of each. With no step, all are."""
        if step is None:
            step = max(self.steps, *self.starts.values())
        self.context.progress = min(step / self.steps, 1)
        target.heed_answers()
        for name, term in self.terms.items():
            lead, age = term.lead(len(target.scores)), step - self.starts[name]
            if lead is not None and age >= -lead:
                if target.clean is None:
                    source.clean, target.clean = views()
                with torch.no_grad(), torch.autocast(target.scores.device.type, enabled=False):
                    term.observe(source, target, age)
                    target.heed_answers()
        total: Tensor | float = 0.0
        values = {}
        for name, term in self.terms.items():
            weight = self._weight(term)
            if weight and step >= self.starts[name] and name not in self.context.voters:
                values[name] = term(source, self._shared(target) if term.aligns else target)
                # A suspended term still runs, so that every rank has the same backward pass.
                suspended = any(t.suspends_others for t in self.terms.values() if t is not term)
                total = total + (0 if suspended else weight) * values[name]
            else:
                total = total + self.idle(term)
        return total, values

    def _shared(self, target: DomainOutput) -> DomainOutput:
        """Without the rows of classes that the source lacks, which have nothing to align with."""
        if not self.context.foreign:
            return target
        rows = target.labels[:, self.context.foreign].sum(1) < 0.5
        return target.only(rows) if rows.sum() > 1 else target

    def idle(self, term: nn.Module | None = None) -> Tensor | float:
        """Zero, with the gradient that DDP wants for every parameter of an inactive term."""
        return sum(0 * parameter.sum() for parameter in (term or self).parameters())
