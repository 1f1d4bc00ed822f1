"""Terms that train a domain discriminator, and the features against it, with one optimiser.

The discriminator is a small network that learns to tell source rows from target rows. Its gradient
is reversed on the way back to the features, so they learn to make the domains look alike. In the
docstrings, *progress* is the fraction of the run that has passed. The factor ``context.ramp`` is
tanh(5 progress).

Each class is a ``LossTerm``. The model calls its ``setup`` once the sizes are known, and its
``forward`` on a batch of each domain in every training step. In a batch, the ``features`` are what
the model's last layer takes, (n, ``context.width``), and the ``scores`` are the logits or values
that it gives, (n, ``context.outputs``).
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ckb_lightning.losses.term import Context, DomainOutput, LossTerm

#: The width of the discriminator's two hidden layers.
DISCRIMINATOR_WIDTH = 256
#: CDAN's discriminator sees the outer product itself up to this many entries.
_MAX_OUTER_PRODUCT_SIZE = 4096
#: The width of the random projections that stand in for a larger outer product.
_PROJECTION_WIDTH = 1024


class DANNTerm(LossTerm):
    """Domain-adversarial training, DANN (Ganin et al., 2016).

    A discriminator learns to tell the domains' features apart, and the features get its gradient
    reversed. The value is the discriminator's binary cross-entropy, with the source as class 1 and
    both domains weighted equally. It is $log(2)$ if the discriminator only guesses.

    By default the term starts at the first step. In place of a warm-up, the reversed gradient ramps
    up by $tanh(5 progress)$.
    """

    warmups = 0  # The default start, as a multiple of the model's warm-up.

    def setup(self, context: Context) -> None:
        super().setup(context)
        self.discriminator = self._build_discriminator(self._input_width())

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        inputs = torch.cat([self._discriminator_inputs(source), self._discriminator_inputs(target)])
        inputs = reverse_gradient(inputs, self.context.ramp)
        logits = self.discriminator(inputs)[:, 0]

        # The cross-entropy of a logit z is softplus(-z) for class 1, and softplus(z) for class 0.
        n_source = len(source.features)
        source_loss = (self._row_weights(source) * softplus(-logits[:n_source])).sum()
        target_loss = (self._row_weights(target) * softplus(logits[n_source:])).sum()
        return (source_loss + target_loss) / 2

    def _build_discriminator(self, input_width: int) -> nn.Sequential:
        """Return a network that gives each row one logit, which is high for the source."""
        return nn.Sequential(
            nn.Linear(input_width, DISCRIMINATOR_WIDTH),
            nn.ReLU(),
            nn.Linear(DISCRIMINATOR_WIDTH, DISCRIMINATOR_WIDTH),
            nn.ReLU(),
            nn.Linear(DISCRIMINATOR_WIDTH, 1),
        )

    def _input_width(self) -> int:
        """Return the width of ``_discriminator_inputs``."""
        return self.context.width

    def _discriminator_inputs(self, domain: DomainOutput) -> Tensor:
        """Return what the discriminator sees of each row."""
        return domain.features

    def _row_weights(self, domain: DomainOutput) -> Tensor:
        """Return each row's weight in its domain's loss, (n,). The weights sum to 1."""
        # The column of scores gives only the shape, the dtype and the device.
        return torch.full_like(domain.scores[:, 0], 1 / len(domain.scores))


class CDANTerm(DANNTerm):
    """Conditional adversarial training with entropy weights, CDAN+E (Long et al., 2018).

    This is ``DANNTerm`` with a discriminator that sees the outer product of predictions and
    features, so that the domains are matched class by class. Past 4,096 entries it sees the product
    of two fixed random projections of width 1,024 instead. Each row is weighted by
    $1 + exp(-entropy)$, so sure predictions count more.
    """

    needs_classes = True  # A regression leaves the term out.

    def setup(self, context: Context) -> None:
        # ``DANNTerm.setup`` builds the discriminator, whose width depends on this.
        self.uses_projections = context.width * context.outputs > _MAX_OUTER_PRODUCT_SIZE
        super().setup(context)
        if self.uses_projections:
            self.feature_map = nn.Buffer(torch.randn(context.width, _PROJECTION_WIDTH))
            self.class_map = nn.Buffer(torch.randn(context.outputs, _PROJECTION_WIDTH))

    def _input_width(self) -> int:
        if self.uses_projections:
            return _PROJECTION_WIDTH
        return self.context.width * self.context.outputs

    def _discriminator_inputs(self, domain: DomainOutput) -> Tensor:
        # The predictions only condition the discriminator, and get no gradient from it.
        probabilities = domain.scores.detach().softmax(1)
        if self.uses_projections:
            projected_features = domain.features @ self.feature_map
            projected_classes = probabilities @ self.class_map
            # With this divisor, inner products between rows approximate those of outer products.
            return projected_features * projected_classes / math.sqrt(_PROJECTION_WIDTH)
        outer_products = probabilities[:, :, None] * domain.features[:, None]
        return outer_products.flatten(1)

    def _row_weights(self, domain: DomainOutput) -> Tensor:
        probabilities = domain.scores.detach().softmax(1)
        entropies = torch.special.entr(probabilities).sum(1)
        weights = 1 + torch.exp(-entropies)
        return weights / weights.sum()


def reverse_gradient(values: Tensor, strength: float) -> Tensor:
    """Return ``values`` unchanged, but with their gradient multiplied by ``-strength``."""
    # The difference is 0 in the forward pass, and carries the whole gradient.
    return values.detach() - strength * (values - values.detach())
