"""The network as a plain ``nn.Module``, which runs and exports without Lightning.

Start at ``network.py``, which chains a backbone, a bottleneck and a head. The *backbone* is the
feature extractor, the *head* is the last linear layer, and the *bottleneck* lies between them. The
backbone's output is called *embeddings*, and the bottleneck's is called *features*.
"""

from ckb_lightning.networks.backbones import Backbone, build_backbone
from ckb_lightning.networks.network import Network, Outputs

__all__ = ["Backbone", "Network", "Outputs", "build_backbone"]
