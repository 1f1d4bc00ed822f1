"""The loss terms that a model adds to its supervised loss, with their weights and first steps.

Each term maps the source's and the target's batch, after the forward pass, to a scalar. A
``Labeller`` is a term that also assigns the target's pseudo-labels, for itself and for the others.
By default the terms start after the *warm-up*, in which the model trains on the source alone.

A model may have classes that its source lacks: those of the *target labels*, true labels that the
user gave for a few target rows, and the class "unknown". The ``Context``, which holds the settings
that all terms share, calls those classes *foreign*.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.run_length import step_of
from ckb_lightning.functional._arguments import no_autocast
from ckb_lightning.losses import Context, DomainOutput, Labeller, LossTerm

#: A target row is aligned only if its label gives less than this probability to the classes that
#: the source lacks. Any other row has no source rows to be aligned with.
_MAX_FOREIGN_PROBABILITY = 0.5


class ActiveTerm(NamedTuple):
    """A loss term that has started, with its name and its factor in the loss."""

    name: str
    weight: float
    term: LossTerm


class Objective(nn.Module):
    """Holds a model's loss terms, and knows which are active at a step and with what weights.

    Terms that need classes are left out of a regression, so that method configs suit both tasks.

    Args:
        terms: The loss terms by name. They are copied, because a term may have parameters and be
            given to several models.
        context: The sizes and settings that all terms share.
        settings: The model's ``hparams``. They are read at each step, as they may change.

    Raises:
        InputError: If the task is a regression and every term needs classes.
    """

    def __init__(
        self, terms: Mapping[str, LossTerm], context: Context, settings: Mapping[str, Any]
    ) -> None:
        super().__init__()
        usable_terms = {
            name: term
            for name, term in terms.items()
            if context.classification or not term.needs_classes
        }
        if terms and not usable_terms:
            raise InputError(
                f"The loss terms {', '.join(terms)} need classes. For regression, choose a method "
                "such as ckb, kernel_bures, mmd, coral or dann."
            )

        copies = copy.deepcopy(usable_terms)
        self.terms: Mapping[str, LossTerm] = nn.ModuleDict(copies)  # type: ignore[assignment]
        self.context = context
        self.settings = settings
        for term in self.terms.values():
            term.setup(context)

    def active_terms(self, step: int | None, total_steps: int | None) -> list[ActiveTerm]:
        """Tell the terms how far the run has come, and return those that count at this step.

        Args:
            step: The current step, or None outside a run. Every term has then started.
            total_steps: The number of steps in the run, or None outside one.
        """
        self._update_context(step, total_steps)
        active = []
        for name, term in self.terms.items():
            weight = self._weight_of(term)
            if weight and self.has_started(term, step):
                active.append(ActiveTerm(name, weight, term))
        return active

    def first_step(self, term: LossTerm, total_steps: int) -> int:
        """Return a term's first step: its own ``start``, or else ``warmups`` times the warm-up.

        ``start`` and ``warmup`` are each a fraction of the run if below 1, and otherwise a step.
        """
        if term.start is not None:
            return step_of(term.start, total_steps)
        return step_of(self.settings["warmup"], total_steps, multiple=term.warmups)

    def has_started(self, term: LossTerm, step: int | None) -> bool:
        """Return whether a term has reached its first step. If ``step`` is None, every term has.

        The run's length is the one that ``active_terms`` was last given.
        """
        return step is None or step >= self.first_step(term, self.context.steps)

    @property
    def labeller(self) -> Labeller | None:
        """The term that gives the target its pseudo-labels, if there is one."""
        for term in self.terms.values():
            if isinstance(term, Labeller):
                return term
        return None

    def label_target(
        self,
        source: DomainOutput,
        target: DomainOutput,
        stored_labels: tuple[Tensor, Tensor] | None,
    ) -> DomainOutput:
        """Return the target's batch with the labeller's labels, and a weight for each row.

        A target label takes precedence, and has the weight 1. A row that the labeller rejects keeps
        the pseudo-label that it had, and has the weight 0.

        Args:
            source: The source's batch after the forward pass.
            target: The target's batch after the forward pass.
            stored_labels: Each row's class and weight, if the whole target has been labelled
                already. With None, the labeller labels this batch by itself.
        """
        assert self.labeller is not None
        if stored_labels is None:
            with torch.no_grad(), no_autocast(target.features):
                # Each row has its weight in its class's column. A rejected row is all 0.
                weighted_one_hot = self.labeller.assign(source, target)
        else:
            classes, stored_weights = stored_labels
            weighted_one_hot = torch.zeros_like(target.labels)
            stored_weights = stored_weights[:, None].to(weighted_one_hot)
            weighted_one_hot.scatter_(1, classes[:, None], stored_weights)

        target_labels = target.answers  # The rows that the user did not label are NaN.
        if target_labels is not None:
            weighted_one_hot = weighted_one_hot.where(target_labels.isnan(), target_labels)

        weights = weighted_one_hot.sum(1)
        is_accepted = weights[:, None] > 0
        labels = normalize(weighted_one_hot, p=1).where(is_accepted, target.labels)
        return replace(target, labels=labels, weights=weights)

    def usable_rows(self, term: LossTerm, target: DomainOutput) -> DomainOutput:
        """Return the target's batch without the rows that a term has nothing to align with.

        A term that aligns the domains loses the rows of foreign classes. Under a labeller, a term
        that reads the pseudo-labels loses both the foreign rows and the rejected ones. If fewer
        than two rows would remain, which is too few to have a spread, all are kept.
        """
        foreign_outputs = self.context.foreign
        label_weights = None
        if term.conditional:  # It reads the pseudo-labels.
            label_weights = target.weights  # They are None unless a labeller has set them.
        drops_foreign_rows = term.aligns and bool(foreign_outputs)
        if label_weights is None and not drops_foreign_rows:
            return target

        foreign_probability = target.labels[:, foreign_outputs].sum(1)
        is_usable = foreign_probability < _MAX_FOREIGN_PROBABILITY
        if label_weights is not None:
            is_usable &= label_weights > 0
        if is_usable.sum() < 2:
            return target
        return target.select_rows(is_usable)

    def zero_with_gradients(self) -> Tensor | float:
        """Return a 0 that depends on every term's parameters, or a plain 0 if there are none.

        DDP wants a gradient for each parameter, even for those of a term that has yet to start.
        """
        return sum(0 * parameter.sum() for parameter in self.parameters())

    def _weight_of(self, term: LossTerm) -> float:
        """Return a term's own weight, times ``alignment_weight`` if the term aligns the domains."""
        if term.aligns:
            return term.weight * self.settings["alignment_weight"]
        return term.weight

    def _update_context(self, step: int | None, total_steps: int | None) -> None:
        """Update the context that all terms share. Outside a run, the run counts as finished."""
        context = self.context
        context.epsilon = self.settings["epsilon"]
        context.steps = total_steps or 1  # It is never None or 0, as it is divided by.
        if step is None:
            context.progress = 1.0
        else:
            context.progress = min(step / context.steps, 1)
