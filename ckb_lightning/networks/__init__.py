"""The network as a plain ``nn.Module``, which runs and exports without Lightning.

Start at ``network.py``, which chains a backbone, a bottleneck and a head. ``backbones.py`` builds
the first of those.
"""

from ckb_lightning.networks.backbones import Backbone, build_backbone
from ckb_lightning.networks.network import Network, Outputs

__all__ = ["Backbone", "Network", "Outputs", "build_backbone"]
