"""Terms that train a domain discriminator, and the features against it, with one optimiser."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ckb_lightning.losses.term import Context, DomainOutput, LossTerm


def reverse_gradient(values: Tensor, strength: float) -> Tensor:
    """The same values, with the gradient multiplied by ``-strength``."""
    return values.detach() - strength * (values - values.detach())


class DANNTerm(LossTerm):
    """Domain-adversarial training (Ganin et al., 2016).

    The value is the discriminator's binary cross-entropy, with the source as class 1 and both
    domains weighted equally. The reversed gradient ramps up by tanh(5 progress), in place of a
    warm-up.
    """

    warmups = 0

    def setup(self, context: Context) -> None:
        super().setup(context)
        self.discriminator = self._discriminator(self._input_width())

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        inputs = torch.cat([self._inputs(source), self._inputs(target)])
        logits = self.discriminator(reverse_gradient(inputs, self.context.ramp))[:, 0]
        n = len(source.features)
        on_source = (self._shares(source) * softplus(-logits[:n])).sum()
        return (on_source + (self._shares(target) * softplus(logits[n:])).sum()) / 2

    def _discriminator(self, width: int) -> nn.Sequential:
        hidden = nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(256, 1))

    def _input_width(self) -> int:
        return self.context.width

    def _inputs(self, domain: DomainOutput) -> Tensor:
        return domain.features

    def _shares(self, domain: DomainOutput) -> Tensor:
        return torch.full_like(domain.scores[:, 0], 1 / len(domain.scores))


class CDANTerm(DANNTerm):
    """Conditional adversarial training with entropy weights, CDAN+E (Long et al., 2018).

    The discriminator sees the outer product of predictions and features. Past 4,096 entries it
    sees the product of two random projections of width 1,024.
    """

    needs_classes = True

    def setup(self, context: Context) -> None:
        self.projects = context.width * context.outputs > 4096
        super().setup(context)
        if self.projects:
            self.feature_map = nn.Buffer(torch.randn(context.width, 1024))
            self.class_map = nn.Buffer(torch.randn(context.outputs, 1024))

    def _input_width(self) -> int:
        return 1024 if self.projects else self.context.width * self.context.outputs

    def _inputs(self, domain: DomainOutput) -> Tensor:
        predictions = domain.scores.detach().softmax(1)
        if self.projects:
            return (domain.features @ self.feature_map) * (predictions @ self.class_map) / 32
        return (predictions[:, :, None] * domain.features[:, None]).flatten(1)

    def _shares(self, domain: DomainOutput) -> Tensor:
        entropy = torch.special.entr(domain.scores.detach().softmax(1)).sum(1)
        weights = 1 + torch.exp(-entropy)
        return weights / weights.sum()
