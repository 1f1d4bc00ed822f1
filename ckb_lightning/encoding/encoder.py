"""The layer that applies a learnt scaling to a batch, in a network and in an export."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn

from ckb_lightning.core.schema import Schema

_BUFFERS = ("mean", "std", "knees", "ignored", "projection")


class Encoder(nn.Module):
    """Scales rows column by column, or images and signals channel by channel.

    In order, it takes the logarithm of skewed columns, standardises, zeroes the ignored columns
    and projects. A step with no entries is skipped, so a new ``Encoder`` is the identity.

    Args:
        persistent: Whether its entries belong to the ``state_dict``. Otherwise a ``Schema`` keeps
            them.

    Attributes:
        mean: What is subtracted from each column.
        std: What each column is then divided by.
        knees: For each column, the size from which it is read as a logarithm, or 0.
        ignored: Whether each column becomes 0.
        projection: For very wide rows, (width, axes).
    """

    mean: Tensor
    std: Tensor
    knees: Tensor
    ignored: Tensor
    projection: Tensor

    def __init__(self, persistent: bool = False) -> None:
        super().__init__()
        self.persistent = persistent
        for name in _BUFFERS:
            self.register_buffer(name, torch.empty(0), persistent=False)
        if persistent:
            self.register_load_state_dict_pre_hook(_make_room)

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> Self:
        """Return the persistent encoder that has this ``state_dict``."""
        encoder = cls(persistent=True)
        encoder.load_state_dict(state)
        return encoder

    def set(self, trailing_axes: int = 0, **entries: Any) -> None:
        """Replace some of the attributes, which are given as lists, arrays or tensors.

        Args:
            trailing_axes: How many axes follow the one that is scaled: 2 for images.
            entries: The new values, by the attributes' names.
        """
        for name, values in entries.items():
            dtype = torch.bool if name == "ignored" else torch.get_default_dtype()
            tensor = torch.as_tensor(values).to(getattr(self, name).device, dtype)
            tensor = tensor.reshape(*tensor.shape, *[1] * trailing_axes)
            self.register_buffer(name, tensor, persistent=self.persistent and len(tensor) > 0)

    def set_columns(self, schema: Schema, rescales: bool) -> None:
        """Take on a schema's scaling of vectors, or of the columns beside a text.

        With ``rescales``, vectors that share one unit are brought to a moderate size.
        """
        if schema.own_units:
            self.set(mean=schema.mean, std=schema.std, knees=schema.knees)
        elif rescales and schema.scale != 1:
            self.set(mean=[], std=[schema.scale], knees=[])
        else:
            self.set(mean=[], std=[], knees=[])
        self.set(ignored=[])
        if schema.ignored:
            self.ignore(np.isin(np.arange(len(schema.columns) or schema.shape[0]), schema.ignored))

    def ignore(self, columns: np.ndarray) -> None:
        """Also zero the columns for which this mask is true."""
        if len(self.ignored):
            columns = columns | self.ignored.cpu().numpy()
        self.set(ignored=columns)

    def forward(self, values: Tensor) -> Tensor:
        if len(self.knees):
            is_skewed = self.knees > 0
            relative_size = values.abs() / self.knees.where(is_skewed, 1)
            values = torch.where(is_skewed, values.sign() * relative_size.log1p(), values)
        if len(self.mean):
            values = values - self.mean
        if len(self.std):
            values = values / self.std
        if len(self.ignored):
            values = values.masked_fill(self.ignored, 0)
        if len(self.projection):
            values = values @ self.projection
        return values

    def undo(self, values: Tensor) -> Tensor:
        """Return standardised labels in their own units."""
        if not len(self.mean):
            return values
        return values * self.std + self.mean

    def project_sparse(self, rows: scipy.sparse.csr_matrix) -> Tensor:
        """Apply the projection alone, to rows that are too wide to be made dense first."""
        return torch.from_numpy(rows @ self.projection.cpu().numpy()).to(self.projection)


def _make_room(encoder: Encoder, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Give the buffers the stored shapes, as ``load_state_dict`` only copies into them."""
    encoder.set(0, **{name: state.get(prefix + name, []) for name in _BUFFERS})
