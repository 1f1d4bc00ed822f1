"""Spares a frozen vision transformer work whose result it never reads.

Such a backbone's embedding is often its *class token*, which is the first of its tokens. In the
last block, the other tokens are needed for the attention, but not for the MLP that follows it.
"""

from torch import Tensor, nn

from ckb_lightning.networks.folding import is_same_output


def skip_unread_tokens(backbone: nn.Module, sample: Tensor) -> None:
    """Have the last MLP of a timm vision transformer work on the class token alone, in place.

    Any other backbone stays as it is, and so does one whose output the shortcut would change.

    Args:
        backbone: A module in evaluation mode, which is or holds the transformer.
        sample: A batch of inputs, on which the result is checked.
    """
    from timm.models.vision_transformer import Block

    blocks = [layer for layer in backbone.modules() if type(layer) is Block]
    if not blocks:
        return

    last_block = blocks[-1]
    original_mlp = last_block.mlp
    expected = backbone(sample)
    last_block.mlp = _OnFirstToken(original_mlp)
    if not is_same_output(backbone(sample), expected):
        last_block.mlp = original_mlp


class _OnFirstToken(nn.Module):
    """Applies a layer to the first token. The block then adds that result to every token."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layer(tokens[:, :1])
