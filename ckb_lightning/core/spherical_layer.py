"""The last layer of the spherical classifier of Gu, Sun and Xu (CVPR 2020).

Their method is Robust Spherical Domain Adaptation (RSDA). Both ``networks`` and ``losses`` need the
layer, and neither package imports the other.
"""

from torch import Tensor, nn
from torch.nn.functional import linear, normalize

#: The radius of the sphere that the features are put on. It bounds the logits.
SPHERE_RADIUS = 10.0


class SphericalLinear(nn.Linear):
    """A linear layer that scales its inputs onto a sphere, and its weight vectors to unit length.

    Its logits are wᵀz + b, where ‖z‖ is the radius, ‖w‖ = 1, and b is within ± the radius.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        directions = normalize(inputs.to(self.weight.dtype), dim=-1)
        return SPHERE_RADIUS * linear(directions, normalize(self.weight), self.bias.tanh())
