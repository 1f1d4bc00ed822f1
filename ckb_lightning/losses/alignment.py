"""Terms that pull the two domains together, each by one distance from ``functional``.

A term gets a batch of each domain: the ``features`` that the network's last layer takes, the
``scores`` (logits or values) that it gives, and ``labels``, which for classes have a column each.
The target's labels are pseudo-labels, by default the model's own predictions. The kernels and the
regulariser ``epsilon`` are settings of the model, and reach the terms through their ``context``.

Every term takes a ``weight``, which is its factor in the objective, and a ``start``, which is when
it begins. With ``start=None`` it waits for the model's ``warmup``, in which the model trains on the
source alone.

Two flags of ``LossTerm`` are set here. ``needs_classes`` leaves a term out of a regression.
``conditional`` says that it reads the pseudo-labels. A ``Labeller``, defined elsewhere, assigns
pseudo-labels and rejects doubtful ones. The model withholds those rows from a conditional term,
unless fewer than two would remain.
"""

from torch import Tensor

from ckb_lightning import functional
from ckb_lightning.losses.term import DomainOutput, LossTerm


class CKBTerm(LossTerm):
    """The squared Conditional Kernel Bures distance between the domains (Luo and Ren, CVPR 2021).

    The term matches how the features vary given the labels, for which the target has
    pseudo-labels. It suits classes and continuous values alike, and uses the model's ``epsilon``
    and kernels. ``functional.conditional_kernel_bures`` has the formula.

    Args:
        weight: The term's factor in the objective.
        start: When the term begins: a share of the run if below 1, otherwise a step. By default
            it follows the model's ``warmup``.
        solver: How the nuclear norm is found. ``"exact"`` decomposes a matrix, and
            ``"iterative"`` uses matrix products alone, so a GPU never waits for the host.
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
    """The squared maximum mean discrepancy between source labels and target predictions.

    This is the MMD term of Luo and Ren (CVPR 2021). It pulls the target's predictions towards the
    source's class shares, so it assumes that those shares have not shifted. It uses the model's
    ``label_kernel``.
    """

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        # These are probabilities or values. Unlike ``target.labels``, they have a gradient.
        predictions = self.context.task.to_predictions(target.scores)
        return functional.mmd(source.labels, predictions, kernel=self.context.label_kernel)


class KernelBuresTerm(LossTerm):
    """The squared kernel Bures distance between features, which is CKB without the labels.

    The term uses the model's ``feature_kernel``. ``functional.kernel_bures`` has the formula.
    """

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        kernel = self.context.feature_kernel
        return functional.kernel_bures(source.features, target.features, kernel=kernel)


class BuresTerm(LossTerm):
    """The squared Bures distance between the features' covariance matrices, per feature.

    The distance is divided by the number of features, so that one weight suits any width.
    ``functional.bures`` has the formula.
    """

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        return functional.bures(source.features, target.features) / self.context.width


class MMDTerm(LossTerm):
    """The squared maximum mean discrepancy between features, which takes no account of labels.

    The term uses the model's ``feature_kernel``. ``functional.mmd`` has the formula.
    """

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        return functional.mmd(source.features, target.features, kernel=self.context.feature_kernel)


class CORALTerm(LossTerm):
    """The squared difference of the features' covariances, Deep CORAL (Sun and Saenko, 2016).

    ``functional.coral`` has the formula.
    """

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        return functional.coral(source.features, target.features)


class ClasswiseMMDTerm(LossTerm):
    """The squared maximum mean discrepancy between each class's features in the two domains.

    The target's classes come from its pseudo-labels. The term uses the model's ``feature_kernel``,
    and ``functional.classwise_mmd`` says how the classes are averaged.
    """

    needs_classes = True
    conditional = True

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        return functional.classwise_mmd(
            source.features,
            target.features,
            source.labels,
            target.labels,
            kernel=self.context.feature_kernel,
        )


class ClasswiseOTTerm(LossTerm):
    """The optimal transport cost between each class's features in the two domains.

    Each target row belongs to the likeliest class of its pseudo-label. ``functional.classwise_ot``
    says how the cost is found.
    """

    needs_classes = True
    conditional = True

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        return functional.classwise_ot(
            source.features, target.features, source.labels, target.labels
        )
