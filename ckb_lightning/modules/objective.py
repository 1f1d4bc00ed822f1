"""A model's loss terms, with their weights and starts."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.run_length import step_of
from ckb_lightning.functional._arguments import no_autocast
from ckb_lightning.losses import Context, DomainOutput, Labeller, LossTerm


class Objective(nn.Module):
    """Knows which terms are active at a step, and with what weights.

    Terms that need classes are left out of a regression, so that method configs suit both tasks.

    Args:
        terms: By name. They are copied, as one may have parameters and be given to several models.
        context: What the terms share.
        settings: The model's ``hparams``, which may change later.
    """

    def __init__(
        self, terms: Mapping[str, LossTerm], context: Context, settings: Mapping[str, Any]
    ) -> None:
        super().__init__()
        usable = {
            name: term
            for name, term in terms.items()
            if context.classification or not term.needs_classes
        }
        if terms and not usable:
            raise InputError(
                f"The loss terms {', '.join(terms)} need classes. For regression, choose a method "
                "such as ckb, kernel_bures, mmd, coral or dann."
            )
        self.terms: Mapping[str, LossTerm] = nn.ModuleDict(copy.deepcopy(usable))  # type: ignore
        self.context, self.settings = context, settings
        for term in self.terms.values():
            term.setup(context)

    def active(self, step: int | None, steps: int | None) -> list[tuple[str, float, LossTerm]]:
        """Return the name and the weight of each term that has started. With no step, all have."""
        context = self.context
        context.epsilon, context.steps = self.settings["epsilon"], steps or 1
        context.progress = 1.0 if step is None else min(step / context.steps, 1)
        return [
            (name, self.weight(term), term)
            for name, term in self.terms.items()
            if self.weight(term) and self.has_started(term, step)
        ]

    def weight(self, term: LossTerm) -> float:
        if term.aligns:
            return term.weight * self.settings["alignment_weight"]
        return term.weight

    def start(self, term: LossTerm, steps: int) -> int:
        """Return a term's first step in a run of so many."""
        if term.start is not None:
            return step_of(term.start, steps)
        return step_of(self.settings["warmup"], steps, term.warmups)

    def has_started(self, term: LossTerm, step: int | None) -> bool:
        return step is None or step >= self.start(term, self.context.steps)

    @property
    def labeller(self) -> Labeller | None:
        """The term that gives the target its pseudo-labels, if there is one."""
        return next((term for term in self.terms.values() if isinstance(term, Labeller)), None)

    def labelled(
        self, source: DomainOutput, target: DomainOutput, given: tuple[Tensor, ...] | None
    ) -> DomainOutput:
        """Return the target with the labeller's labels.

        Args:
            source: The batch's.
            target: The batch's.
            given: Each row's class and weight, if the whole target has been labelled already.
        """
        assert self.labeller is not None
        if given is None:
            with torch.no_grad(), no_autocast(target.features):
                assigned = self.labeller.assign(source, target)
        else:
            classes, weights = given
            assigned = torch.zeros_like(target.labels)
            assigned.scatter_(1, classes[:, None], weights[:, None].to(assigned))
        if target.answers is not None:
            assigned = assigned.where(target.answers.isnan(), target.answers)
        weights = assigned.sum(1)
        labels = normalize(assigned, 1).where(weights[:, None] > 0, target.labels)
        return replace(target, labels=labels, weights=weights)

    def rows_for(self, term: LossTerm, target: DomainOutput) -> DomainOutput:
        """Return the target without the rows that a term has nothing to align with.

        Those are the rows of classes that the source lacks, and any that a labeller has rejected.
        """
        weights = target.weights if term.conditional else None
        if weights is None and not (term.aligns and self.context.foreign):
            return target
        rows = target.labels[:, self.context.foreign].sum(1) < 0.5
        if weights is not None:
            rows &= weights > 0
        return target.only(rows) if rows.sum() > 1 else target

    def zero(self) -> Tensor | float:
        """Return 0, with the gradient that DDP wants for the parameters of a term yet to start."""
        return sum(0 * parameter.sum() for parameter in self.parameters())
