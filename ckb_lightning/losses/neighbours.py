"""Self-training on pseudo-labels that the target's own structure has corrected."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from ckb_lightning.losses._memory import Memory
from ckb_lightning.losses.term import DomainOutput, LossTerm

X = dict(
    a=0.5,
    cen=0.3,
    tmax=0.5,
    tmin=-0.3,
    g0=0.15,
    gw=0.1,
    gd=0.8,
    gn=0,
    eta=0.15,
    shrink=0.003,
    wbn=1,
    lead=80,
    k=5,
    mem=4096,
    T=2,
    src=0.3,
)
STATS = {}


class NeighbourTerm(LossTerm):
    aligns = False
    needs_classes = True

    def __init__(self, weight: float = 0.1, start: float | None = None) -> None:
        super().__init__(weight, start)
        self.state: dict[str, Tensor] = {}

    def get_extra_state(self) -> Any:
        return self.state

    def set_extra_state(self, state: Any) -> None:
        self.state = {name: tensor.clone() for name, tensor in state.items()}

    def lead(self, batch_size: int) -> int:
        return max(X["lead"], -(-5 * self._slots(batch_size) // (4 * batch_size)))

    def source_weights(self, labels: Tensor) -> Tensor | None:
        if not self.state or not X["wbn"]:
            return None
        prior = normalize(self.state["source_counts"] + 1, p=1, dim=0)
        return (labels * (self.state["mix"] / prior + 0.02).to(labels)).sum(1)

    def _slots(self, batch_size: int) -> int:
        return max(min(self.context.target_size or X["mem"], X["mem"]), batch_size)

    def observe(self, source: DomainOutput, target: DomainOutput, age: int) -> None:
        view = target.clean
        assert view is not None
        classes = source.labels.shape[1]
        if not self.state:
            self.state = Memory.empty(self._slots(len(view.keys)), view).tensors
            for name in ("source_counts", "source_predicted"):
                self.state[name] = view.scores.new_zeros(classes)
            self.state["source_centres"] = view.features.new_zeros(classes, view.features.shape[1])
            self.state["mix"] = normalize(source.labels.sum(0).float() + 1, p=1, dim=0)
            self.state["source_conf"] = view.scores.new_zeros(2)
        state = self.state = {k: v.to(view.keys.device) for k, v in self.state.items()}
        memory = Memory(state)
        slots, first = memory.write(view)
        own = view.scores.softmax(1).nan_to_num(1 / classes)[first]
        state["source_counts"] += source.labels.sum(0)
        state["source_centres"].lerp_(
            source.labels.T @ normalize(source.features.float()).nan_to_num(), 0.1
        )
        if age <= 0:
            state["labels"][slots] = own
            sp = source.scores.softmax(1)
            state["source_predicted"] += normalize(sp**2, p=1).sum(0)
            state["source_conf"].lerp_(
                torch.stack(
                    [sp.amax(1).mean() - target.scores.softmax(1).amax(1).mean(), sp.new_ones(())]
                ),
                0.1,
            )
        prior = normalize(state["source_counts"] + 1, p=1, dim=0)
        if age < 0:
            w = normalize(source.labels @ (state["mix"] / prior + 0.02), p=1, dim=0)
            hard = lambda s: torch.nn.functional.one_hot(s.argmax(1), classes).float()
            gap = hard(target.scores).mean(0) - w @ hard(source.scores)
            state["mix"] = normalize((state["mix"] + X["eta"] * gap).clamp_min(0), p=1, dim=0).lerp(
                prior, X["shrink"]
            )
            return
        if age % 100 == 0 or "shift" not in state:
            memory.refit()
        if "shift" not in state:
            near = torch.cat(
                [
                    memory.neighbours(s, X["k"])
                    for s in torch.arange(len(state["keys"]))[memory.filled].split(512)
                ]
            )
            P = state["labels"][memory.filled]
            shares = normalize(P**2, p=1).mean(0)
            tv = (state["mix"] - prior).abs().sum() / 2
            doc = state["source_conf"][0] / state["source_conf"][1]
            dis = (state["labels"].argmax(1)[near] != P.argmax(1)[:, None]).float().mean()
            STATS.update(
                tv=float(tv),
                tvp=float((shares - prior).abs().sum() / 2),
                doc=float(doc),
                dis=float(dis),
            )
            state["shift"] = (
                (tv - X["g0"] - X["gd"] * doc.clamp_min(0) - X["gn"] * dis) / X["gw"]
            ).clamp(0, 1)
        shift, labels, points = state["shift"], state["labels"], state["points"]
        shares = normalize(labels.sum(0), p=1, dim=0) + 1e-4
        width = view.features.shape[1]
        sums = labels.T @ points
        anchor = (
            X["src"] * normalize(state["source_centres"]) * memory.filled.sum() / classes / 2**0.5
        )
        centres = (
            torch.cat([normalize(sums[:, :width] + anchor), normalize(sums[:, width:])], 1) / 2**0.5
        )
        own = own.lerp((points[slots] @ centres.T / 0.05).softmax(1), X["cen"])
        votes = own.lerp(labels[memory.neighbours(slots, X["k"])].mean(1), X["a"])
        power = X["tmax"] + (X["tmin"] - X["tmax"]) * shift
        labels[slots] = votes = normalize(votes * (prior / shares).clamp(0.1, 10) ** power, p=1)
        target.labels = normalize(votes ** X["T"], p=1).to(target.labels.dtype)
        target.class_weights = state["mix"] = prior.lerp(shares, shift)

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        losses = cross_entropy(target.scores, target.labels, reduction="none")
        return (losses * target.labels.amax(1)).mean()
