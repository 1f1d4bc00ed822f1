"""Terms that pull the two domains together. The formulas are in ``functional``."""

from torch import Tensor

from ckb_lightning import functional
from ckb_lightning.losses.term import DomainOutput, LossTerm


class CKBTerm(LossTerm):
    """The Conditional Kernel Bures distance between features given labels.

    Args:
        weight: The term's factor in the objective.
        start: When the term begins.
        solver: ``"iterative"`` uses matrix products alone, so a GPU never waits for the host.
    """

    conditional = True

    def __init__(
        self, weight: float = 1.0, start: float | None = None, solver: functional.Solver = "exact"
    ) -> None:
        super().__init__(weight, start)
        self.solver = solver

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        return functional.conditional_kernel_bures(
            source.features,
            target.features,
            source.labels,
            target.labels,
            epsilon=self.context.epsilon,
            feature_kernel=self.context.feature_kernel,
            label_kernel=self.context.label_kernel,
            solver=self.solver,
        )


class LabelMMDTerm(LossTerm):
    """The paper's MMD: between source labels and target predictions."""

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        predictions = target.scores.softmax(1) if self.context.classification else target.scores
        return functional.mmd(source.labels, predictions, kernel=self.context.label_kernel)


class KernelBuresTerm(LossTerm):
    """CKB without the conditioning on labels."""

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        kernel = self.context.feature_kernel
        return functional.kernel_bures(source.features, target.features, kernel=kernel)


class BuresTerm(LossTerm):
    """The Bures distance divided by the feature width, so that one weight suits any width."""

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        return functional.bures(source.features, target.features) / self.context.width


class MMDTerm(LossTerm):
    """MMD between features."""

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        return functional.mmd(source.features, target.features, kernel=self.context.feature_kernel)


class CORALTerm(LossTerm):
    """The difference between the feature covariances."""

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        return functional.coral(source.features, target.features)


class ClasswiseMMDTerm(LossTerm):
    """MMD between features, class by class."""

    needs_classes = conditional = True

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        return functional.classwise_mmd(
            source.features,
            target.features,
            source.labels,
            target.labels,
            kernel=self.context.feature_kernel,
        )


class ClasswiseOTTerm(LossTerm):
    """Optimal transport between features, class by class."""

    needs_classes = conditional = True

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        return functional.classwise_ot(
            source.features, target.features, source.labels, target.labels
        )
