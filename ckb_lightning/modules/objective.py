"""A model's loss terms, with their weights and starts."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ckb_lightning.errors import InputError
from ckb_lightning.functional._arguments import no_autocast
from ckb_lightning.losses import (
    CKBTerm,
    Context,
    DomainOutput,
    Labeller,
    LossTerm,
    MCCTerm,
    NeighbourTerm,
)


class Objective(nn.Module):
    """Knows which terms are active at a step. ``settings`` are the model's ``hparams``.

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
        labellers = [n for n, t in usable.items() if isinstance(t, Labeller | NeighbourTerm)]
        if any(isinstance(t, Labeller) for t in usable.values()) and labellers[1:]:
            raise InputError(f"{' and '.join(labellers)} each label the target. Keep one.")
        # Copies, as a term may have parameters, and one may be given to several models.
        self.terms: Mapping[str, LossTerm] = nn.ModuleDict(copy.deepcopy(usable))  # type: ignore
        self.context, self.settings = context, settings
        for term in self.terms.values():
            term.setup(context)

    @staticmethod
    def pseudo_label_term(terms: Mapping[str, LossTerm]) -> NeighbourTerm | None:
        return next((t for t in terms.values() if isinstance(t, NeighbourTerm) and t.weight), None)

    @property
    def self_training(self) -> NeighbourTerm | None:
        return self.pseudo_label_term(self.terms)

    @property
    def labeller(self) -> Labeller | None:
        return next((t for t in self.terms.values() if isinstance(t, Labeller)), None)

    def labelled(
        self, source: DomainOutput, target: DomainOutput, given: tuple[Tensor, Tensor] | None
    ) -> DomainOutput:
        """With the labeller's labels: the classes and weights that were ``given``, or new ones."""
        assert self.labeller is not None
        if given is None:
            with torch.no_grad(), no_autocast(target.features):
                found = self.labeller.assign(source, target)
        else:
            found = torch.zeros_like(target.labels)
            found.scatter_(1, given[0][:, None], given[1][:, None].to(found))
        if target.answers is not None:
            found = found.where(target.answers.isnan(), target.answers)
        weights = found.sum(1)
        labels = normalize(found, 1).where(weights[:, None] > 0, target.labels)
        return replace(target, labels=labels, weights=weights)

    def weight(self, term: LossTerm) -> float:
        return term.weight * (self.settings["alignment_weight"] if term.aligns else 1)

    def start(self, term: LossTerm, steps: int) -> int:
        """The term's first step in a run of this length. With no source, there is no warm-up."""
        start, times = (
            (self.settings["warmup"], term.warmups) if term.start is None else (term.start, 1)
        )
        step = math.ceil(round(times * start * (steps if start < 1 else 1), 6))
        return 0 if self.context.sourceless else step

    def first_step(self, steps: int) -> int | None:
        """When adaptation starts, if there is any."""
        return min((self.start(t, steps) for t in self.terms.values()), default=None)

    def has_started(self, term: LossTerm, step: int | None) -> bool:
        return step is None or step >= self.start(term, self.context.steps)

    def members(self) -> dict[str, tuple[float, LossTerm]]:
        """Under self-training, the terms that train members of the ensemble, with their weights."""
        terms = self.terms.items() if self.self_training else ()
        return {n: (self.weight(t), t) for n, t in terms if isinstance(t, CKBTerm | MCCTerm)}

    def active(
        self, step: int | None, steps: int | None, has_teacher: bool
    ) -> list[tuple[str, float, LossTerm]]:
        """Each one's name and weight. With no step, every term has started."""
        self.context.epsilon, self.context.steps = self.settings["epsilon"], steps or 1
        self.context.progress = 1.0 if step is None else min(step / self.context.steps, 1)
        members = self.members()
        return [
            (name, self.weight(term), term)
            for name, term in self.terms.items()
            if self.weight(term) and name not in members
            if self.has_started(term, step)
            if has_teacher or not isinstance(term, NeighbourTerm)
        ]

    def rows_for(self, term: LossTerm, target: DomainOutput) -> DomainOutput:
        """Rows of classes that the source lacks have nothing to align with."""
        filtered = term.conditional and target.weights is not None
        if not (filtered or (term.aligns and self.context.foreign)):
            return target
        rows = target.labels[:, self.context.foreign].sum(1) < 0.5
        rows &= target.weights > 0 if filtered else True  # type: ignore[operator]
        return target.only(rows) if rows.sum() > 1 else target

    def zero(self) -> Tensor | float:
        """With the gradient that DDP wants for the parameters of a term that has not started."""
        return sum(0 * parameter.sum() for parameter in self.parameters())
