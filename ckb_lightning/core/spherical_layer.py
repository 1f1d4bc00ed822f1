"""The spherical classifier of Gu, Sun and Xu (CVPR 2020)."""

from torch import Tensor, nn
from torch.nn.functional import linear, normalize

RADIUS = 10.0


class SphericalLinear(nn.Linear):
    """Logits wᵀz + b, with z on a sphere, ‖w‖ = 1, and b within plus or minus the radius."""

    def forward(self, inputs: Tensor) -> Tensor:
        points = normalize(inputs.to(self.weight.dtype), dim=-1)
        return RADIUS * linear(points, normalize(self.weight), self.bias.tanh())
