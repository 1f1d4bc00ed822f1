"""A memory of target samples, in which to look for neighbours."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ckb_lightning.losses.term import CleanView
from ckb_lightning.randomness import seeded_torch

MOST_SLOTS = 4096
_COMPONENTS = 256


class Memory:
    """A fixed number of slots. A sample that comes again keeps its slot, else the oldest goes.

    A sample's point joins two unit vectors: its bottleneck features, which follow the classes, and
    its half-whitened backbone embedding, which keeps the structure that the source cannot teach.
    All state is in ``tensors``. Nothing but ``refit`` makes a GPU wait for the host.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors

    @staticmethod
    def initial(size: int, like: CleanView) -> dict[str, Tensor]:
        zeros, width = like.features.new_zeros, like.embeddings.shape[1]
        components = min(_COMPONENTS, width, size)
        return {
            "keys": like.keys.new_zeros(size),
            "written": like.keys.new_zeros(()),
            "embeddings": zeros(size, width, dtype=torch.float16),
            "centre": zeros(width),
            "projection": zeros(width, components),
            "points": zeros(size, like.features.shape[1] + components),
            "radii": zeros(size),
            "labels": zeros(size, like.scores.shape[1]),
        }

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    @property
    def filled(self) -> Tensor:
        return torch.arange(len(self["keys"]), device=self["keys"].device) < self["written"]

    def write(self, view: CleanView) -> tuple[Tensor, Tensor]:
        """Store a batch. Returns each row's slot, and its first equal row in the batch."""
        first = (view.keys[:, None] == view.keys).byte().argmax(1)
        found, slots = ((view.keys[:, None] == self["keys"]) & self.filled).byte().max(1)
        new = (found == 0) & (first == torch.arange(len(first), device=first.device))
        fresh = (self["written"] + new.cumsum(0) - 1) % len(self["keys"])
        slots = torch.where(new, fresh, slots)[first]
        self["written"].add_(new.sum())
        embeddings = rooted(view.embeddings).half()
        points = torch.cat([normalize(view.features) / 2**0.5, self._projected(embeddings)], 1)
        for name, rows in (("keys", view.keys), ("embeddings", embeddings), ("points", points)):
            self[name][slots] = rows[first].nan_to_num()
        return slots, first

    def refit(self) -> None:
        """Fit the embeddings' projection to what the memory holds now."""
        rows = self["embeddings"][self.filled].float()
        self["centre"].copy_(rows.mean(0))
        axes, values = principal_axes(rows - self["centre"])
        self["projection"][:, : len(values)] = axes / values.sqrt()
        self["points"][:, -self["projection"].shape[1] :] = self._projected(self["embeddings"])

    def neighbours(self, slots: Tensor, count: int) -> Tensor:
        """The nearest other slots. One that is near to everything counts as further away."""
        similarity = self["points"][slots] @ self["points"].T
        penalty = torch.where(self.filled, self["radii"] / 2, 9)
        ranked = (similarity - penalty).scatter_(1, slots[:, None], -9)
        nearest = ranked.topk(min(count, len(penalty))).indices
        self["radii"][slots] = similarity.gather(1, nearest).mean(1)
        return nearest

    def _projected(self, embeddings: Tensor) -> Tensor:
        return normalize((embeddings.float() - self["centre"]) @ self["projection"]) / 2**0.5


def rooted(embeddings: Tensor) -> Tensor:
    """Unit vectors. The root evens out the few large coordinates of rectified features."""
    return normalize(embeddings * embeddings.abs().add_(1e-12).rsqrt_())


def principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The leading axes as columns, and their singular values, kept above 1% of the largest."""
    with seeded_torch(0, rows.device):  # The same on every rank.
        _, values, axes = torch.svd_lowrank(rows, min(_COMPONENTS, *rows.shape), niter=1)
    return axes, values.clamp_min(1e-2 * values[0] + 1e-12)
