"""Training towards the consensus of ``labelling``'s panel."""

import statistics
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from ckb_lightning.errors import warn
from ckb_lightning.labelling import Learner, default_panel
from ckb_lightning.labelling.learners import Side
from ckb_lightning.labelling.panel import MOST_COLUMNS
from ckb_lightning.labelling.trust import sharpness
from ckb_lightning.labelling.tutor import FEWEST_ROWS, Tutor, Verdict
from ckb_lightning.losses.term import DomainOutput, LossTerm

#: The consensus counts so much more than the source's labels that the network follows it.
_EMPHASIS = 4
#: The share of the run by which the panel votes on what it has, and between later votes.
_LATEST, _PERIOD = 0.5, 0.2


class NeighbourTerm(LossTerm):
    """The loss of the target's predictions against a panel's consensus.

    The term remembers the backbone's embeddings of the batches that it sees. When it starts, the
    panel labels the target from them. A ``CKBTerm`` or ``MCCTerm`` beside this one trains a network
    of its own for the panel. Every other term gets the consensus as the target's labels.

    If the backbone learns, the panel votes again as it does, and the network's own prediction on
    the image without augmentation is half of each label.
    """

    aligns = False
    polls = True

    def __init__(self, weight: float = 1.0, start: float | None = None) -> None:
        super().__init__(weight, start)
        self._known: Tensor | None = None
        self._tutor, self._unchecked, self._fixed = Tutor(), False, False

    def panel(self, steps: int) -> dict[str, Learner]:
        """The learners by name. Override this to add or remove one."""
        penalties = {name: partial(_penalty, *pair) for name, pair in self.context.voters.items()}
        return default_panel(self.context.classification, penalties, steps)

    @property
    def verdict(self) -> Verdict | None:
        """Of the panel's last vote."""
        return self._tutor.verdict

    def begin(self, resumed: bool) -> None:
        self._tutor, self._unchecked = self._tutor if resumed else Tutor(), resumed

    def finish(self) -> float:
        """Brings the mean confidence on the target to the estimate of its accuracy."""
        found, self._tutor.sharpness = self._tutor.sharpness, []
        latest = [float(factor) for factor in found[len(found) // 2 :]]
        return statistics.geometric_mean(latest) if len(latest) > 1 else 1.0

    def get_extra_state(self) -> Any:
        return self._tutor.state()

    def set_extra_state(self, state: Any) -> None:
        self._tutor = Tutor.from_state(state)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        state.setdefault(f"{prefix}_extra_state", {})  # Release 0.1.0 had none in a regression.
        super()._load_from_state_dict(state, prefix, *rest)

    def lead(self, batch_size: int) -> int:
        return max(16384 // batch_size, 1)

    @property
    def suspends_others(self) -> bool:
        """Whether the target was too small to adapt to."""
        return self._tutor.voted_at is not None and self._tutor.verdict is None

    @property
    def keeps_source_statistics(self) -> bool:
        return self.suspends_others

    def source_weights(self, labels: Tensor) -> Tensor | None:
        """Gives a source batch the target's class shares, or batch norm would hide label shift."""
        if (verdict := self._tutor.verdict) is None or not self.context.classification:
            return None
        ratios = verdict.labels.mean(0).to(labels) / verdict.source_moments[0].to(labels).clamp_min(
            1e-6
        )
        return (labels * ratios.clamp(0.02, 10)).sum(1)

    def source_scores(self, scores: Tensor) -> Tensor:
        """Batch norm gives both domains' values one mean, which has to be the target's."""
        if (verdict := self._tutor.verdict) is None or self.context.classification:
            return scores
        mean, spread = verdict.source_moments.to(scores)
        scale = (spread / verdict.labels.std(0).to(scores).clamp_min(1e-6)).clamp(0.5, 2)
        return (scores - verdict.labels.mean(0).to(scores)) * scale + mean

    @torch.compiler.disable
    def observe(self, source: DomainOutput, target: DomainOutput, age: int) -> None:
        seen, view, context = source.clean, target.clean, self.context
        assert seen is not None and view is not None
        self._fixed = context.fixed_embeddings and view.embeddings.shape[1] <= MOST_COLUMNS
        if view.embeddings.shape[1] > MOST_COLUMNS:
            seen, view = (replace(x, embeddings=x.features) for x in (seen, view))
        if self._unchecked and not self._tutor.suits(view.keys, context.target_size):
            self._tutor = Tutor()
        tutor, self._known, self._unchecked = self._tutor, None, False
        tutor.target_size = context.target_size
        if self.weight and self._will_vote:
            if not context.sourceless:
                tutor.remember_source(seen.keys, seen.embeddings, source.labels, source.origins)
            opinions = view.scores if context.sourceless else view.scores[:, :0]
            tutor.remember_target(view.keys, view.embeddings, opinions, target.answers)
            if age >= 0 and self._is_due:
                self._vote()
        if tutor.verdict is None:
            return
        classes = context.classification
        labels, self._known = tutor.verdict.labels_for(view.keys, view.embeddings, classes)
        if context.class_weights is not None:  # The user's costs move the decisions.
            labels = normalize(labels * context.class_weights.to(labels), p=1)
        elif tutor.verdict.trust and 0.8 <= context.progress < 1:
            scores = view.scores
            if target.answers is not None:
                scores = torch.where(target.answers.isnan(), scores, torch.nan)
            tutor.sharpness.append(sharpness(scores, tutor.verdict.trust["accuracy"]))
        if classes and not self._fixed:
            labels = normalize(labels.lerp(view.scores.softmax(1).nan_to_num(), 0.5) ** 2, p=1)
        target.labels = torch.where(self._known[:, None], labels.to(target.labels), target.labels)

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        if self._known is None:
            return 0 * target.scores.sum()
        if self.context.classification:
            losses = cross_entropy(target.scores, target.labels, reduction="none")
        else:
            losses = (target.scores - target.labels).square().mean(1)
        # A backbone that starts from nothing would learn the first vote's mistakes.
        emphasis = 1 if self.context.fine_tunes else 0.1 + 0.9 * self.context.progress**3
        emphasis = _EMPHASIS if self._fixed else emphasis
        return emphasis * (losses * self._known).mean()

    @property
    def _will_vote(self) -> bool:
        last = self._tutor.voted_at
        return last is None or (not self._fixed and last + _PERIOD < 0.9)

    @property
    def _is_due(self) -> bool:
        progress, last = self.context.progress, self._tutor.voted_at
        if last is not None:
            return progress >= last + _PERIOD
        return progress >= _LATEST or self._tutor.has_seen_enough()

    def _vote(self) -> None:
        tutor, context = self._tutor, self.context
        steps = min(context.steps, 400) if context.steps > 1 else 400
        steps = steps if self._fixed else min(steps, 150)
        tutor.vote(self.panel(steps), context.classification, context.seed, steps, context.unknown)
        tutor.voted_at = context.progress
        if tutor.verdict is None:
            outcome = "stays as it was" if context.sourceless else "trains on the source alone"
            warn(
                f"The target has fewer than {FEWEST_ROWS} distinct rows, which is too few to adapt "
                f"to. The model {outcome}."
            )
        if not self._will_vote:
            tutor.forget_rows()


def _penalty(weight: float, term: LossTerm, source: Side, target: Side) -> Tensor:
    return weight * term(DomainOutput(*source), DomainOutput(*target))
