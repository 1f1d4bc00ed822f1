"""Functions that turn a module's settings into its network and its loss terms.

The network is a backbone that turns inputs into *embeddings*, a bottleneck of dense layers that
turns those into *features*, and a linear head. A backbone's ``description`` is the plain data from
which a checkpoint rebuilds it. The setting ``unfreeze`` is the fraction of the run for which the
backbone is held fixed before it learns, and 0 turns that off. With self-training, a second model
gives the target its pseudo-labels.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import Task
from ckb_lightning.losses import Context
from ckb_lightning.modules.arguments import ObjectArguments, as_widths
from ckb_lightning.modules.objective import Objective
from ckb_lightning.networks import Backbone, Network, build_backbone
from ckb_lightning.networks.embedding import resolve_precision
from ckb_lightning.networks.heads import convert_head


def build_network(
    backbone_argument: str | nn.Module | None,
    settings: Mapping[str, Any],
    output_count: int,
    *,
    schema: Schema | None,
    saved_backbone: dict[str, Any] | None,
    embeds_only: bool,
) -> Network:
    """Build a backbone, with a bottleneck and a head on top of it.

    Args:
        backbone_argument: The backbone's name, the user's own module, or None for vectors.
        settings: The module's ``hparams``.
        output_count: The number of classes, or of predicted values.
        schema: The description of the data, if it is known. It gives the shape of an input.
        saved_backbone: A checkpoint's description of the backbone, or None for a new one. With it,
            nothing is downloaded.
        embeds_only: Whether to freeze the backbone and put mere placeholders above it. That is for
            a fit with no Trainer, which replaces them by a small network of its own.
    """
    backbone = _backbone_for_data(backbone_argument, settings["pretrained"], schema, saved_backbone)

    description = backbone.description
    is_frozen = settings["freeze_backbone"]
    # If neither gives the embeddings' width, it stays None until the network sees data.
    description["width"] = description["width"] or settings["in_features"]
    if is_frozen and saved_backbone is None:  # A saved backbone keeps the precision that it had.
        # "auto" becomes "bfloat16" if this CPU has it, and otherwise "float32".
        description["precision"] = resolve_precision(settings["embedding_precision"])
    if settings["unfreeze"] and settings["pretrained"]:
        # Only the last third of a timm vision transformer is ever unfrozen: even at a rate of 1e-5,
        # training the early blocks wrecks DINOv2's embeddings. Other backbones stay as they are.
        backbone.freeze_early_blocks()

    if embeds_only:
        return Network.for_embedding(backbone, output_count)
    widths = as_widths(settings["bottleneck"])
    return Network(backbone, widths, output_count, settings["layer_order"], is_frozen)


def build_objective(
    network: Network, task: Task, objects: ObjectArguments, settings: Mapping[str, Any]
) -> Objective:
    """Set up the loss terms for a network, and change the network in place as they need.

    Args:
        network: The network that the terms will train.
        task: Classification or regression.
        objects: The module's loss terms, kernels, backbone and self-training callback.
        settings: The module's ``hparams``.
    """
    uses_target = bool(objects.losses) or objects.self_training is not None
    if uses_target and settings["batch_norm"] == "target":
        # Each domain gets its own running statistics, so that predictions can use the target's.
        network.enable_domain_specific_batch_norm()
    _convert_head(network, task, objects)

    context = Context(  # All loss terms share it.
        width=network.head.in_features,
        outputs=network.head.out_features,
        classification=task.is_classification,
        epsilon=settings["epsilon"],
        feature_kernel=objects.feature_kernel,
        label_kernel=objects.label_kernel,
        fixed_embeddings=not has_trainable_parameters(network.backbone),
        fine_tunes=_uses_fine_tuning_rates(network.backbone, objects, settings),
        head=network.head,
    )
    objective = Objective(objects.losses, context, settings)
    return objective.to(network.head.weight)  # It takes the network's device and dtype.


def has_trainable_parameters(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _backbone_for_data(
    backbone_argument: str | nn.Module | None,
    pretrained: bool,
    schema: Schema | None,
    saved_backbone: dict[str, Any] | None,
) -> Backbone:
    """Build the backbone with what the schema says of the inputs, if there is a schema."""
    image_size = None
    channel_count = None
    extra_column_count = 0
    if schema is not None:
        if len(schema.shape) == 3:  # Images are (channels, height, width).
            image_size = schema.shape[1:]
        if len(schema.shape) > 1:  # Signals have their channels first too.
            channel_count = schema.shape[0]
        if schema.kind == "texts":  # A table's other columns are appended to its text's embedding.
            extra_column_count = len(schema.columns)

    return build_backbone(
        backbone_argument,
        pretrained=pretrained,
        size=image_size,
        saved=saved_backbone,
        channels=channel_count,
        columns=extra_column_count,
    )


def _convert_head(network: Network, task: Task, objects: ObjectArguments) -> None:
    """Give the network the special kind of last layer that a loss term asks for, if any does.

    The kind is recorded in the backbone's description. A model that is loaded without that term
    therefore keeps the layer, for which its weights were trained.
    """
    description = network.backbone.description
    for term in objects.losses.values():
        if term.head and task.is_classification:  # ``head`` is a kind's name, such as "spherical".
            description["classifier"] = term.head
    # The new layer shares the old one's weights. With no kind, the head stays as it is.
    network.head = convert_head(network.head, kind=description.get("classifier"))


def _uses_fine_tuning_rates(
    backbone: Backbone, objects: ObjectArguments, settings: Mapping[str, Any]
) -> bool:
    """Return whether Adam's default rates are this package's own for fine-tuning.

    That is so for a named, pretrained backbone that learns, if it is unfrozen mid-run or
    self-trains with batch norm. Any other run has the rates of the CKB paper (Luo and Ren, 2021),
    even if it trains a pretrained backbone. Self-training also goes by this: if it is True, the
    pseudo-labels have their full weight from the start.
    """
    is_pretrained = isinstance(objects.backbone, str) and settings["pretrained"]
    if not (is_pretrained and has_trainable_parameters(backbone)):
        return False

    is_unfrozen_mid_run = settings["unfreeze"] > 0
    self_trains = objects.self_training is not None
    return is_unfrozen_mid_run or (self_trains and backbone.has_running_statistics)
