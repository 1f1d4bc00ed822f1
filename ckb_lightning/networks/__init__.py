"""The network as a plain ``nn.Module``, which runs and exports without Lightning."""

from ckb_lightning.networks.backbones import Backbone, build_backbone
from ckb_lightning.networks.network import Network, Outputs

__all__ = ["Backbone", "Network", "Outputs", "build_backbone"]
