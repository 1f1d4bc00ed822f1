"""The layer that applies a learnt scaling to a batch, in a network and in an export.

``scaling.py`` learns the scaling of a model's inputs and labels, and stores it in the model's
``Schema``, the plain description of what it takes and gives. ``vectors.py`` learns a further one
for the *embeddings*, which are the backbone's output. No schema holds the embeddings' scaling, so
its encoder is *persistent*: it keeps the scaling in its own ``state_dict``.
"""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn

from ckb_lightning.core.schema import Schema
from ckb_lightning.readers.numbers import USUAL_CODES

#: For each of an encoder's attributes, the name of its buffer, which checkpoints store. Existing
#: checkpoints call the log scales "knees", so a property gives that buffer its name in the code.
_STORED_NAMES = {
    "gap_rules": "gap_rules",
    "mean": "mean",
    "std": "std",
    "log_scales": "knees",
    "ignored": "ignored",
    "projection": "projection",
}


class Encoder(nn.Module):
    """A layer that scales rows column by column, or images and signals channel by channel.

    In order, it fills gap codes, takes the logarithm of skewed columns, standardises, zeroes the
    ignored columns and projects. A step whose buffer is empty is skipped, so a new ``Encoder`` is
    the identity.

    Args:
        persistent: Whether the buffers that are not empty belong to the ``state_dict``. Otherwise
            a ``Schema`` keeps their values.

    Attributes:
        gap_rules: Which codes such as -9999 are gaps, as (columns, 4). See ``Schema``.
        mean: What is subtracted from each column.
        std: What each column is then divided by.
        log_scales: Each column's log scale s, by which x becomes sign(x) log(1 + |x| / s). A column
            with 0 stays linear.
        ignored: Whether each column becomes 0, because it only marks the domain, or because its
            statistics would give a few rows away.
        projection: The matrix that narrows very wide rows, (width, axes).

    Example:
        >>> encoder = Encoder()
        >>> encoder.set(mean=[1.0, 10.0], std=[2.0, 5.0])
        >>> encoder(torch.tensor([[3.0, 0.0]])).tolist()
        [[1.0, -2.0]]
    """

    gap_rules: Tensor
    mean: Tensor
    std: Tensor
    ignored: Tensor
    projection: Tensor

    def __init__(self, persistent: bool = False) -> None:
        super().__init__()
        self.persistent = persistent
        for name in _STORED_NAMES.values():
            self.register_buffer(name, torch.empty(0), persistent=False)
        # An empty buffer stays out of the ``state_dict``. ``set`` puts it in once it has values.
        if persistent:
            self.register_load_state_dict_pre_hook(_make_room)

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> Self:
        """Return the persistent encoder that has this ``state_dict``."""
        encoder = cls(persistent=True)
        encoder.load_state_dict(state)
        return encoder

    @property
    def log_scales(self) -> Tensor:
        return self.get_buffer(_STORED_NAMES["log_scales"])

    def forward(self, values: Tensor) -> Tensor:
        """Return the scaled batch."""
        if len(self.gap_rules):
            values = self._fill_gap_codes(values)
        if len(self.log_scales):
            values = self._log_skewed_columns(values)
        if len(self.mean):
            values = values - self.mean
        if len(self.std):
            values = values / self.std
        if len(self.ignored):
            values = values.masked_fill(self.ignored, 0)
        if len(self.projection):
            values = values @ self.projection
        return values

    def inverse_transform(self, values: Tensor) -> Tensor:
        """Undo the standardisation, which is the only step that a regression's labels get."""
        if not len(self.mean):
            return values
        return values * self.std + self.mean

    def project_sparse(self, rows: scipy.sparse.csr_matrix) -> Tensor:
        """Apply only the projection, which must be set, to rows too wide to be made dense first."""
        projected = rows @ self.projection.cpu().numpy()
        return torch.from_numpy(projected).to(self.projection)

    def set(self, trailing_axes: int = 0, **entries: Sequence[float] | np.ndarray | Tensor) -> None:
        """Replace some of the buffers. An empty value turns its step off.

        Args:
            trailing_axes: How many axes follow the one that is scaled: 2 for images, 1 for signals.
            entries: The new values, by the names of the class's attributes.
        """
        for name, values in entries.items():
            dtype = torch.bool if name == "ignored" else torch.get_default_dtype()
            device = getattr(self, name).device
            buffer = torch.as_tensor(values).to(device, dtype)

            broadcast_shape = buffer.shape + (1,) * trailing_axes
            buffer = buffer.reshape(broadcast_shape)
            is_stored = self.persistent and len(buffer) > 0
            self.register_buffer(_STORED_NAMES[name], buffer, persistent=is_stored)

    def set_from_schema(self, schema: Schema, rescales: bool) -> None:
        """Take on a schema's scaling of vectors, or of the table columns that come with a text.

        Columns are standardised one by one only if the schema's ``own_units`` is true, which means
        that they are in different units, as in a table.

        Args:
            schema: The model's schema, with its scaling learnt.
            rescales: Whether vectors whose columns share one unit, and so are not standardised,
                are divided by the schema's ``scale``. That is their typical deviation, or 1 if
                their size is moderate already.
        """
        self.set(gap_rules=np.array(schema.gap_rules))
        if schema.own_units:
            self.set(mean=schema.mean, std=schema.std, log_scales=schema.log_scales)
        elif rescales and schema.scale != 1:
            self.set(mean=[], std=[schema.scale], log_scales=[])
        else:
            self.set(mean=[], std=[], log_scales=[])

        self.set(ignored=[])  # ``ignore`` adds to the mask, so any earlier one is cleared.
        if schema.ignored:  # These are indices, and the buffer is a mask.
            # ``columns`` names a table's numbers, and is empty for an array. ``shape`` is that of
            # one input row, which for a table with a text would count the text's bytes too.
            n_columns = len(schema.columns) or schema.shape[0]
            self.ignore(np.isin(np.arange(n_columns), schema.ignored))

    def ignore(self, columns: np.ndarray) -> None:
        """Zero the columns for which this mask is true, as well as those already ignored."""
        if len(self.ignored):
            columns = columns | self.ignored.cpu().numpy()
        self.set(ignored=columns)

    def _fill_gap_codes(self, values: Tensor) -> Tensor:
        low_code, high_code, fill, is_flag = self.gap_rules.unbind(1)
        is_far = (values <= low_code) | (values >= high_code)
        is_code = torch.zeros_like(is_far)
        for code in USUAL_CODES:  # An export has no operator that tests them all at once.
            is_code = is_code | (values == float(code))
        is_gap = is_code & is_far

        follows_gap = torch.cat([is_gap[..., -1:], is_gap[..., :-1]], dim=-1)
        values = values.masked_fill(follows_gap & (is_flag > 0), 1)
        return torch.where(is_gap, fill, values)

    def _log_skewed_columns(self, values: Tensor) -> Tensor:
        is_skewed = self.log_scales > 0
        # The other columns are divided by 1 rather than by 0, and their logarithms go unused.
        relative_size = values.abs() / self.log_scales.where(is_skewed, 1)
        logarithms = values.sign() * relative_size.log1p()
        return torch.where(is_skewed, logarithms, values)


def _make_room(encoder: Encoder, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Give the buffers the stored shapes, before ``load_state_dict`` copies into them."""
    for name, stored_name in _STORED_NAMES.items():
        # ``trailing_axes`` is 0, as a stored buffer already has its full shape.
        encoder.set(trailing_axes=0, **{name: state.get(prefix + stored_name, torch.empty(0))})
