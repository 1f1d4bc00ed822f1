"""Synchronised batch norm that keeps what a layer does besides normalising."""

from lightning.pytorch.plugins import LayerSync
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


class KeepingLayerSync(LayerSync):
    """Lightning's own conversion drops the activation that timm builds into its norm layers."""

    def __init__(self) -> None:
        self._originals: dict[str, nn.Module] = {}

    def apply(self, model: nn.Module) -> nn.Module:
        from timm.layers import convert_sync_batchnorm

        self._originals = {n: m for n, m in model.named_modules() if isinstance(m, _BatchNorm)}
        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        for name, original in self._originals.items():
            for key, buffer in model.get_submodule(name).named_buffers(recurse=False):
                setattr(original, key, buffer)
            model.set_submodule(name, original)
        return model
